"""Whether one linear fit lies within another: on the same rows, with columns in the other's span."""

from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.inference.bread.cases import positions
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.testing.likelihood_ratio import IN_SPAN
from jaxreg.inputs.data import Data
from jaxreg.inputs.sources import Source
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.proportional_odds import Ordinal
from jaxreg.rows import Block

_SAME = 1e-12  # Relative to the largest: two ways to work out one target or weight differ by no more.
_NOT_NESTED = "The smaller model is not nested in this one"
_WAY_OUT = "Call lr_test on the larger fit, or compare the two by their aic."


def _matching_rows(larger: Source, smaller: Source) -> np.ndarray:
    """For each of the larger fit's rows, its position in the smaller. It raises if the rows differ."""
    own, other = (np.flatnonzero(_per_row(source, "weights", 1)) for source in (larger, smaller))
    advice = " Drop the rows with missing values before either fit." * bool(larger.dropped or smaller.dropped)
    if len(own) != len(other):
        raise ValueError(
            f"The fits must be on the same rows, but this one has {len(own):,} and the smaller has "
            f"{len(other):,}.{advice}"
        )
    for part, name in {"y": "target", "frequencies": "frequency", "weights": "weight"}.items():
        first = _per_row(larger, part, 1)[own].reshape(len(own), -1)
        second = _per_row(smaller, part, 1)[other].reshape(len(own), -1)
        differs = np.ones((1, 1), bool)
        if first.shape == second.shape:
            differs = abs(first - second) > _SAME * abs(first).max()
        for row in np.flatnonzero(differs.any(axis=1))[:1]:
            raise ValueError(
                f"The fits must be on the same rows in the same order, but the {name} differs in row "
                f"{larger.position(own[row])}.{advice}"
            )
    matches = np.zeros(len(larger.y), np.intp)
    matches[own] = other
    return matches


def _per_row(source: Source, part: str, default: float) -> np.ndarray:
    values = getattr(source, part)
    return (
        np.broadcast_to(float(default), len(source.y)) if values is None else np.asarray(values, np.float64)
    )


def lacking_axes(
    larger: Optimum, smaller: Optimum, data: Data, other_data: Data, names: list[str]
) -> np.ndarray:
    """The directions of the larger fit that the smaller lacks, in the coordinates of its bread.

    It raises if the smaller, whose columns have these `names`, can make predictions that the larger cannot.
    """
    if _absorbed_levels(larger) != _absorbed_levels(smaller):
        raise ValueError(
            "The fits must absorb the same factors, on the same rows. To test one, write it before the bar."
        )
    source, other_source, count = data.resident, other_data.resident, larger.loss.n_predictors
    matches, x = _matching_rows(source, other_source), other_data.encoder.matrix(other_source.inputs)
    # The rows of an absorbed fit have its effects partialled out, which the other's `x` has not.
    given = data.encoder.matrix(source.inputs) if larger.n_absorbed else None

    def triangle(block: Block) -> np.ndarray:
        rows = positions(block)
        own_x = block.x if given is None else np.asarray(given[rows], np.float64)
        parts = [
            np.ones((len(rows), int(given is not None))),
            larger.problem.columns.scaling.matrix(own_x),
            smaller.problem.columns.scaling.matrix(np.asarray(x[matches[rows]], np.float64)),
            _offsets(other_source, matches[rows], count) - _offsets(source, rows, count),
        ]
        return _triangle(np.hstack(parts) * np.sqrt(block.weights)[:, None])

    # These few rows have the same products as all, and unlike those they keep their digits.
    root = larger.rows.reduce(triangle, merge=lambda a, b: _triangle(np.vstack([a, b])))
    if given is not None:
        root = root[1:, 1:]  # Less the constant, which the effects hold.
    own_columns, other_columns, offsets = np.split(root, [len(larger.problem.columns.metric), -count], axis=1)
    own, own_fit = _predictions(larger, own_columns)
    other, other_fit = _predictions(smaller, other_columns)
    within, factor = np.linalg.qr(own)
    directions = np.linalg.qr(other)[0]
    if _distances(directions, within).max(initial=0) > IN_SPAN:
        raise ValueError(f"{_NOT_NESTED}: {_blame(own_columns, other_columns, names)}. {_WAY_OUT}")
    # With an offset or constraints, a model is a plane that need not pass through zero.
    gap = other_fit + _visible(larger, offsets.T) - own_fit
    if _distances(gap, within) > IN_SPAN * sum(map(np.linalg.norm, (own_fit, other_fit, offsets))):
        raise ValueError(f"{_NOT_NESTED}: their offsets or constraints differ. {_WAY_OUT}")
    return scipy.linalg.null_space(scipy.linalg.solve_triangular(factor, within.T @ other).T)


def _triangle(matrix: np.ndarray) -> Any:
    return np.linalg.qr(matrix, mode="r")


def _absorbed_levels(optimum: Any) -> set[bytes]:
    """Each absorbed factor's codes."""
    return {codes.tobytes() for codes in optimum.indicators.codes} if optimum.n_absorbed else set()


def _offsets(source: Source, rows: np.ndarray, n_predictors: int) -> np.ndarray:
    """With a column for each predictor. A single one is the first's."""
    offsets = np.zeros((len(rows), n_predictors))
    if source.offset is not None:
        given = np.reshape(source.offset[rows], (len(rows), -1))
        offsets[:, : given.shape[1]] = given
    return offsets


def _predictions(optimum: Optimum, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their changes along each direction that the fit could take, and their fitted values."""
    points = np.column_stack([optimum.observed.whitened.basis, optimum.point])
    stacked = _visible(optimum, np.array([columns @ part for part in optimum.problem.in_union(points)]))
    return stacked[:, :-1], stacked[:, -1]


def _visible(optimum: Optimum, predictions: np.ndarray) -> np.ndarray:
    """The predictors' end to end, less any shift of all alike that the loss would ignore."""
    loss = optimum.loss
    if isinstance(loss, VectorLoss) and (
        loss.is_shift_invariant or loss.is_multinomial or isinstance(loss, Ordinal)
    ):
        predictions = predictions - predictions.mean(axis=0)
    return np.concatenate(predictions)


def _distances(vectors: np.ndarray, orthonormal: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors - orthonormal @ (orthonormal.T @ vectors), axis=0)


def _blame(own: np.ndarray, other: np.ndarray, names: list[str]) -> str:
    shares = _distances(other, scipy.linalg.orth(own)) / np.maximum(np.linalg.norm(other, axis=0), 1e-300)
    if shares.max() > IN_SPAN:
        return f"its column {names[shares.argmax()]!r} is no combination of this one's"
    return "it can make predictions that this one cannot"

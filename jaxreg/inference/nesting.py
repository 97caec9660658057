"""Whether one linear fit lies within another: on the same rows, with columns in the other's span."""

from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.inference.cases import positions
from jaxreg.inference.curvature import Optimum
from jaxreg.inference.likelihood_ratio import IN_SPAN
from jaxreg.inputs.sources import Source
from jaxreg.rows import Block

_SAME = 1e-12  # Relative to the largest: two ways to work out one offset or weight differ by no more.


def matching_rows(larger: Source, smaller: Source) -> np.ndarray:
    """For each of the larger fit's rows, its position in the smaller. It raises if the rows differ."""
    own, other = (np.flatnonzero(_per_row(source, "weights", 1)) for source in (larger, smaller))
    advice = " Drop the rows with missing values before either fit." * bool(larger.dropped or smaller.dropped)
    if len(own) != len(other):
        raise ValueError(
            f"The fits must be on the same rows, but this one has {len(own):,} and the smaller has "
            f"{len(other):,}.{advice}"
        )
    parts = {
        "y": ("target", 0),
        "frequencies": ("frequency", 1),
        "weights": ("weight", 1),
        "offset": ("offset", 0),
    }
    for part, (name, default) in parts.items():
        first = _per_row(larger, part, default)[own].reshape(len(own), -1)
        second = _per_row(smaller, part, default)[other].reshape(len(own), -1)
        is_comparable = first.shape == second.shape or part == "offset"
        differs = abs(first - second) > _SAME * abs(first).max() if is_comparable else np.ones((1, 1), bool)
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
    larger: Optimum, smaller: Optimum, x: Any, matches: np.ndarray, names: list[str]
) -> np.ndarray:
    """The directions of the larger fit that the smaller lacks, in the coordinates of its bread.

    `x` and `names` are the smaller's columns. It raises if they can give predictions that the larger cannot.
    """

    def triangle(block: Block) -> np.ndarray:
        rows = np.asarray(x[matches[positions(block)]], np.float64)
        both = np.hstack([larger.problem.scaling.matrix(block.x), smaller.problem.scaling.matrix(rows)])
        return np.linalg.qr(both * np.sqrt(block.weights)[:, None], mode="r")

    # These few rows have the same products as all, and unlike those they keep their digits.
    root = larger.rows.reduce(triangle, merge=lambda a, b: np.linalg.qr(np.vstack([a, b]), mode="r"))
    own_columns, other_columns = np.split(root, [larger.problem.width], axis=1)
    own, own_fit = _predictions(larger, own_columns)
    other, other_fit = _predictions(smaller, other_columns)
    within, factor = np.linalg.qr(own)
    directions = np.linalg.qr(other)[0]
    # Under constraints a model is a plane that need not pass through zero, so its fit is checked too.
    size = np.linalg.norm(own_fit) + np.linalg.norm(other_fit)
    tested = np.column_stack([directions, (other_fit - own_fit) / (size or 1)])
    if _distances(tested, within).max() > IN_SPAN:
        raise ValueError(
            f"The smaller model is not nested in this one: {_blame(own_columns, other_columns, names)}"
        )
    return scipy.linalg.null_space(scipy.linalg.solve_triangular(factor, within.T @ other).T)


def _predictions(optimum: Optimum, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their changes along each direction that the fit could take, and their fitted values."""
    points = np.column_stack([optimum.observed.whitened.basis, optimum.point])
    stacked = np.vstack([columns @ part for part in np.split(points, optimum.loss.n_predictors)])
    return stacked[:, :-1], stacked[:, -1]


def _distances(vectors: np.ndarray, orthonormal: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors - orthonormal @ (orthonormal.T @ vectors), axis=0)


def _blame(own: np.ndarray, other: np.ndarray, names: list[str]) -> str:
    shares = _distances(other, scipy.linalg.orth(own)) / np.maximum(np.linalg.norm(other, axis=0), 1e-300)
    if shares.max() > IN_SPAN:
        cause = f"its column {names[shares.argmax()]!r} is no combination of this one's"
    else:
        cause = "it can make predictions that this one cannot"
    return f"{cause}. Call lr_test on the larger fit, or compare the two by their aic."

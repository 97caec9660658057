"""The default strengths of a path: from the empty model to nearly the unpenalised one, whatever the units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import trust_radius
from jaxreg.objectives.whitening import whitening
from jaxreg.solvers.base import Start
from jaxreg.solvers.pipeline import find_minimum

_PER_DECADE, _FEWEST, _MOST = 8, 50, 100
# At the low end, the penalty moves the predictions by this share of what the columns explain.
_SHARE_WITH_GRAM, _SHARE_IF_TALL, _SHARE_IF_WIDE = 1e-4, 1e-3, 1e-2
_SHARE_OF_NOISE, _LEAST_SHARE = 0.03, 1e-8  # Under least squares, also by less than the estimate's own error.
_RIDGE_SHRINKAGE = 1e3  # At the high end, since no ridge empties a model.
_LEAST_RANGE = 100


def default_strengths(unit: LinearProblem, names: Sequence[str], count: int | None) -> np.ndarray:
    """A falling geometric grid. `unit` is the problem at a strength of 1, under l1 and l2 terms."""
    columns, is_tall = unit.columns, unit.columns.n_rows > unit.width
    l1, l2 = unit.column_penalty.threshold, unit.column_penalty.curvature
    if not unit.column_penalty.penalized.any():
        raise ValueError("The penalty acts on no column, so there is no path.")
    unit, point, at = _empty_model(unit, names)
    gradient = unit.shaped(at.gradient)[..., columns.intercept :]
    if is_tall and columns.full:
        basis = whitening(LinearProblem.of(columns, unit.loss))
        inflation, signal, share = np.vecdot(basis, basis), np.linalg.norm(gradient @ basis), _SHARE_WITH_GRAM
        if unit.loss.is_squared and signal:
            noise = np.sqrt(max(at.slope**2 - signal**2, 0) * unit.size / columns.n_rows)
            share = np.clip(_SHARE_OF_NOISE * noise / signal, _LEAST_SHARE, share)
    else:
        inflation = np.where(columns.spreads > columns.noise, columns.spreads, np.inf) ** -2.0
        signal, share = (
            np.sqrt(np.sum(gradient**2 @ inflation)),
            _SHARE_IF_TALL if is_tall else _SHARE_IF_WIDE,
        )

    ends = []
    if l1.any():
        top = _emptying_strength(unit, point, np.max(abs(gradient[..., l1 > 0]) / l1[l1 > 0]), names)
        ends.append((top, share * signal / l1.max() / np.sqrt((l1 / l1.max()) ** 2 @ inflation)))
    if l2.any():
        curvature = (at.slope or 1) / trust_radius(unit, at)
        top = _RIDGE_SHRINKAGE * curvature * np.sum(columns.spreads[l2 > 0] ** 2 / l2[l2 > 0])
        # With more columns than rows, the columns' variance is shared among only `n_rows` directions.
        crowding = 1 if is_tall else unit.width**2 / columns.n_rows / 10
        ends.append((top, share * crowding * curvature / (l2 @ inflation)))
    top = ends[0][0] if 0 < ends[0][0] < np.inf else 1.0
    bottom = min([top / _LEAST_RANGE, *(low for _, low in ends if low > 0)])
    count = count or int(np.clip(_PER_DECADE * np.log10(top / bottom), _FEWEST, _MOST))
    return np.geomspace(top, bottom, count)


def _empty_model(unit: LinearProblem, names: Sequence[str]) -> tuple[LinearProblem, np.ndarray, Evaluation]:
    """The problem with any threshold estimated, the fit without the penalised columns, and the loss there."""
    skip, point = int(unit.scaling.intercept), np.zeros(unit.size)
    kept = np.flatnonzero(~unit.predictor_penalty.penalized)
    among = kept[skip:] - skip
    if unit.loss.is_squared and not len(among):
        point[:skip] = unit.columns.response_center
    else:
        inner = LinearProblem.with_penalty(
            unit.columns.subset(among), unit.loss, unit.user_penalty.take(kept)
        )
        minimum = find_minimum(inner, None, None, [names[j] for j in among])
        unit.shaped(point)[..., kept] = inner.shaped(minimum.solution.point)
        unit = replace(unit, loss=minimum.problem.loss)
    bare, point = LinearProblem.of(unit.columns, unit.loss), unit.penalty.project(point)
    at = gram.cheaply(bare, point) if unit.loss.is_squared else bare.evaluate(point, hessian=False)
    return unit, point, at


def _emptying_strength(
    unit: LinearProblem, point: np.ndarray, estimate: float, names: Sequence[str]
) -> float:
    """The strength at which l1 holds every coefficient at zero. On a kink, slopes only estimate it."""
    strength, has_l1 = estimate * (1 + 1e-6), unit.penalty.in_nonsmooth_term
    if unit.loss.family.smooth or not strength > 0:
        return strength
    for attempt in range(12):
        trial = replace(unit, penalty=unit.penalty.times(strength))
        found = find_minimum(trial, None, Start(point), names).solution.point
        if np.array_equal(found[has_l1], point[has_l1]):
            break
        strength *= 1 + 0.02 * 2**attempt
    return strength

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


def default_strengths(unit: LinearProblem, names: Sequence[str], count: int | None) -> np.ndarray:
    """A falling geometric grid. `unit` is the problem at a strength of 1."""
    skip, columns = int(unit.scaling.intercept), unit.columns
    l1, l2 = unit.column_penalty.threshold, unit.column_penalty.curvature
    if not np.any(l1 + l2):
        raise ValueError("The penalty acts on no column, so there is no path.")
    empty, point, at = _empty_model(unit, names)
    slopes, tall = at.gradient[skip:], columns.full and columns.n_rows > unit.size
    if tall:
        basis = whitening(LinearProblem.of(columns, unit.loss))
        inflation, signal = np.vecdot(basis, basis), np.linalg.norm(slopes @ basis)
    else:
        inflation = np.where(columns.spreads > columns.noise, columns.spreads, np.inf) ** -2.0
        signal = np.sqrt(slopes**2 @ inflation)

    # Each low end lets the penalty move the predictions by a small share of what the columns explain.
    share, ends = 1e-4 if tall else 1e-3 if columns.n_rows > unit.size else 1e-2, []
    if tall and unit.loss.is_squared and signal:
        noise = np.sqrt(max(at.slope**2 - signal**2, 0) * unit.size / columns.n_rows)
        share = np.clip(0.03 * noise / signal, 1e-8, share)
    if l1.any():
        top = _emptying_strength(empty, point, np.max(np.abs(slopes[l1 > 0]) / l1[l1 > 0]), names)
        ends.append((top, share * signal / l1.max() / np.sqrt((l1 / l1.max()) ** 2 @ inflation)))
    if l2.any():
        curvature = (at.slope or 1) / trust_radius(empty, at)
        top = 1e3 * curvature * np.sum(columns.spreads[l2 > 0] ** 2 / l2[l2 > 0])
        # With more columns than rows, the columns' variance is shared among only `n_rows` directions.
        crowding = 1 if columns.n_rows > unit.size else unit.size**2 / columns.n_rows / 10
        ends.append((top, share * crowding * curvature / (l2 @ inflation)))
    top = ends[0][0] if 0 < ends[0][0] < np.inf else 1.0
    bottom = min([top * 1e-2, *(low for _, low in ends if low > 0)])
    count = count or int(np.clip(_PER_DECADE * np.log10(top / bottom), _FEWEST, _MOST))
    return np.geomspace(top, bottom, count)


def _empty_model(unit: LinearProblem, names: Sequence[str]) -> tuple[LinearProblem, np.ndarray, Evaluation]:
    """The problem with any threshold estimated, the fit without the penalised columns, and the loss there."""
    skip, terms = int(unit.scaling.intercept), unit.penalty
    kept = np.flatnonzero(terms.threshold + terms.curvature == 0)
    among, point = kept[skip:] - skip, np.zeros(unit.size)
    if unit.loss.is_squared and not len(among):
        point[:skip] = unit.columns.response_center
    else:
        inner = replace(LinearProblem.of(unit.columns.subset(among), unit.loss), penalty=terms.take(kept))
        inner = replace(inner, constrained=bool(inner.penalty.constrained.any()))
        minimum = find_minimum(inner, None, None, [names[j] for j in among])
        point[kept], unit = minimum.solution.point, replace(unit, loss=minimum.problem.loss)
    bare, point = LinearProblem.of(unit.columns, unit.loss), terms.project(point)
    at = gram.cheaply(bare, point) if unit.loss.is_squared else bare.evaluate(point, hessian=False)
    return unit, point, at


def _emptying_strength(
    unit: LinearProblem, point: np.ndarray, estimate: float, names: Sequence[str]
) -> float:
    """The strength at which l1 holds every coefficient at zero. On a kink, slopes only estimate it."""
    strength, l1 = estimate * (1 + 1e-6), unit.penalty.threshold
    if unit.loss.family.smooth or not strength > 0:
        return strength
    for attempt in range(12):
        trial = replace(unit, penalty=unit.penalty.times(strength))
        if np.array_equal(
            find_minimum(trial, None, Start(point), names).solution.point[l1 > 0], point[l1 > 0]
        ):
            break
        strength *= 1 + 0.02 * 2**attempt
    return strength

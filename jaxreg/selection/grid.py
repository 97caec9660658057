"""The default strengths of a path: from the empty model to nearly the unpenalised one, whatever the units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxreg.penalties import Terms
from jaxreg.problem import Evaluation, Problem, least_squares
from jaxreg.problem.start import reach
from jaxreg.problem.whitening import whitening
from jaxreg.solvers.host.minimum import find_minimum
from jaxreg.solvers.skeleton import Start

_PER_DECADE, _FEWEST, _MOST = 8, 50, 100


def default_strengths(unit: Problem, names: Sequence[str], count: int | None) -> np.ndarray:
    """A falling geometric grid. `unit` is the problem at a strength of 1."""
    skip, columns = int(unit.frame.intercept), unit.columns
    l1, l2, _, _ = unit.penalty.take(slice(skip, None))
    if not np.any(l1 + l2):
        raise ValueError("The penalty acts on no column, so there is no path.")
    empty, point, at = _empty_model(unit, names)
    slopes, tall = at.gradient[skip:], columns.full and columns.n_rows > unit.size
    if tall:
        basis = whitening(Problem.of(columns, unit.loss))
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
        curvature = (at.slope or 1) / reach(empty, at)
        top = 1e3 * curvature * np.sum(columns.spreads[l2 > 0] ** 2 / l2[l2 > 0])
        # With more columns than rows, the columns' variance is shared among only `n_rows` directions.
        crowding = 1 if columns.n_rows > unit.size else unit.size**2 / columns.n_rows / 10
        ends.append((top, share * crowding * curvature / (l2 @ inflation)))
    top = ends[0][0] if 0 < ends[0][0] < np.inf else 1.0
    bottom = min([top * 1e-2, *(low for _, low in ends if low > 0)])
    count = count or int(np.clip(_PER_DECADE * np.log10(top / bottom), _FEWEST, _MOST))
    return np.geomspace(top, bottom, count)


def _empty_model(unit: Problem, names: Sequence[str]) -> tuple[Problem, np.ndarray, Evaluation]:
    """The problem with any threshold estimated, the fit without the penalised columns, and the loss there."""
    skip, terms = int(unit.frame.intercept), unit.penalty
    kept = np.flatnonzero(terms.l1 + terms.l2 == 0)
    among, point = kept[skip:] - skip, np.zeros(unit.size)
    if unit.loss.is_squared and not len(among):
        point[:skip] = unit.columns.response_center
    else:
        inner = replace(Problem.of(unit.columns.subset(among), unit.loss), penalty=terms.take(kept))
        inner = replace(inner, constrained=bool(inner.penalty.constrained.any()))
        minimum = find_minimum(inner, None, None, [names[j] for j in among])
        point[kept], unit = minimum.solution.point, replace(unit, loss=minimum.problem.loss)
    bare, point = Problem.of(unit.columns, unit.loss), terms.clip(point)
    at = least_squares.cheaply(bare, point) if unit.loss.is_squared else bare.evaluate(point, hessian=False)
    return unit, point, at


def _emptying_strength(unit: Problem, point: np.ndarray, estimate: float, names: Sequence[str]) -> float:
    """The strength at which l1 holds every coefficient at zero. On a kink, slopes only estimate it."""
    strength, (l1, l2, low, high) = estimate * (1 + 1e-6), unit.penalty
    if unit.loss.family.smooth or not strength > 0:
        return strength
    for attempt in range(12):
        trial = replace(unit, penalty=Terms(strength * l1, strength * l2, low, high))
        if np.array_equal(
            find_minimum(trial, None, Start(point), names).solution.point[l1 > 0], point[l1 > 0]
        ):
            break
        strength *= 1 + 0.02 * 2**attempt
    return strength

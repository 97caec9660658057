"""The default strengths of a path: from the empty model to nearly the unpenalised one, whatever the units.

Both ends have formulas under l1 and l2 terms. Any other penalty is first taken for the l1 term of like
slopes, and fits then correct the strong end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import trust_radius
from jaxreg.objectives.whitening import whitening
from jaxreg.penalties.group_lasso import GroupRegularizer
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.selection.emptying import emptying_strength
from jaxreg.solvers.base import Start
from jaxreg.solvers.pipeline import find_minimum

_PER_DECADE, _FEWEST, _MOST = 8, 50, 100
# At the low end, the penalty moves the predictions by this share of what the columns explain.
_SHARE_WITH_GRAM, _SHARE_IF_TALL, _SHARE_IF_WIDE = 1e-4, 1e-3, 1e-2
_SHARE_OF_NOISE, _LEAST_SHARE = 0.03, 1e-8  # Under least squares, also by less than the estimate's own error.
_RIDGE_SHRINKAGE = 1e3  # At the high end, since no ridge empties a model.
_CLEAR_OF_KINK = 1 + 1e-6  # So that rounding releases no coefficient at the high end.
_LEAST_RANGE = 100


class _EmptyModel(NamedTuple):
    """The fit without the penalised columns."""

    problem: LinearProblem
    """At a strength of 1, with any threshold of the loss estimated."""
    point: np.ndarray
    at: Evaluation
    """Of the loss alone."""

    @property
    def gradient(self) -> np.ndarray:
        """In the columns' coefficients, by any predictor."""
        return self.problem.shaped(self.at.gradient)[..., self.problem.scaling.intercept :]

    @property
    def curvature(self) -> float:
        """The loss's typical one, which a loss with kinks has too."""
        return (self.at.slope or 1) / trust_radius(self.problem, self.at)

    @property
    def spreads(self) -> np.ndarray:
        """The columns', with infinity for one that is constant."""
        problem = self.problem
        return np.where(problem.spreads > problem.noise, problem.spreads, np.inf)

    @property
    def explained(self) -> float:
        """About how far the best penalised column would move the predictions."""
        slopes = abs(self.gradient) / self.spreads * self.problem.column_penalty.penalized
        return slopes.max() / self.curvature


def default_strengths(
    unit: LinearProblem, problem_at: Callable[[float], LinearProblem], names: Sequence[str], count: int | None
) -> np.ndarray:
    """A falling geometric grid. `unit` is the problem at a strength of 1, without any linear constraints."""
    if not unit.column_penalty.penalized.any():
        raise ValueError("The penalty acts on no column, so there is no path.")
    empty = _empty_model(unit, names)
    top, bottom = _estimated_ends(empty)
    if empty.explained > 0 and not _has_formula(unit, problem_at(top).penalty, top):
        estimate, top = top, emptying_strength(_fitter(empty, problem_at, names), top)
        bottom *= min(top / estimate, 1)
    bottom = min(bottom, top / _LEAST_RANGE)
    count = count or int(np.clip(_PER_DECADE * np.log10(top / bottom), _FEWEST, _MOST))
    return np.geomspace(top, bottom, count)


def _empty_model(unit: LinearProblem, names: Sequence[str]) -> _EmptyModel:
    skip, point = int(unit.scaling.intercept), np.zeros(unit.size)
    penalty = unit.user_penalty
    kept = np.flatnonzero(~penalty.penalized)
    among = kept[skip:] - skip
    if unit.loss.is_squared and not len(among):
        point[:skip] = unit.columns.response_center
    elif unit.loss.has_layout:
        low, high = (np.where(penalty.penalized, 0, end) for end in (penalty.low, penalty.high))
        params = find_minimum(
            unit.with_penalty(unit.columns, unit.loss, box_regularizer(low, high)), None, None, names
        ).params
        point = unit.scaling.to_inner(params)
    else:
        bounds = box_regularizer(penalty.low[kept], penalty.high[kept])
        inner = LinearProblem.with_penalty(unit.columns.subset(among), unit.loss, bounds)
        minimum = find_minimum(inner, None, None, [names[j] for j in among])
        unit.shaped(point)[..., kept] = inner.shaped(minimum.solution.point)
        unit = replace(unit, loss=minimum.problem.loss)
    bare, point = unit.of(unit.columns, unit.loss), unit.penalty.project(point)
    at = gram.cheaply(bare, point) if unit.loss.is_squared else bare.evaluate(point, hessian=False)
    return _EmptyModel(unit, point, at)


def _estimated_ends(empty: _EmptyModel) -> tuple[float, float]:
    """The strongest and the weakest strength, if the penalty were l1 and l2 terms."""
    unit, l1, l2 = empty.problem, _slopes(empty), empty.problem.column_penalty.curvature
    inflation, signal, share = _sensitivity(empty)
    ends = []
    if l1.any():
        top = _CLEAR_OF_KINK * np.max(abs(empty.gradient[..., l1 > 0]) / l1[l1 > 0])
        ends.append((top, share * signal / l1.max() / np.sqrt((l1 / l1.max()) ** 2 @ inflation)))
    if l2.any():
        top = _RIDGE_SHRINKAGE * empty.curvature * np.sum(unit.spreads[l2 > 0] ** 2 / l2[l2 > 0])
        # With more columns than rows, the columns' variance is shared among only `n_rows` directions.
        crowding = 1 if unit.n_rows > unit.width else unit.width**2 / unit.n_rows / 10
        ends.append((top, share * crowding * empty.curvature / (l2 @ inflation)))
    top = ends[0][0] if ends and 0 < ends[0][0] < np.inf else 1.0
    return top, min([top, *(bottom for _, bottom in ends if bottom > 0)])


def _sensitivity(empty: _EmptyModel) -> tuple[np.ndarray, float, float]:
    """Each column's variance inflation, what all explain, and the share of it that a penalty may move."""
    unit, columns = empty.problem, empty.problem.columns
    is_tall = columns.n_rows > unit.width
    if not (is_tall and columns.full) or unit.loss.has_layout:
        inflation = empty.spreads**-2.0
        signal = np.sqrt(np.sum(empty.gradient**2 @ inflation))
        return inflation, signal, _SHARE_IF_TALL if is_tall else _SHARE_IF_WIDE
    basis = whitening(LinearProblem.of(columns, unit.loss))
    signal, share = np.linalg.norm(empty.gradient @ basis), _SHARE_WITH_GRAM
    if unit.loss.is_squared and signal:
        noise = np.sqrt(max(empty.at.slope**2 - signal**2, 0) * unit.size / columns.n_rows)
        share = np.clip(_SHARE_OF_NOISE * noise / signal, _LEAST_SHARE, share)
    return np.vecdot(basis, basis), float(signal), share


def _slopes(empty: _EmptyModel) -> np.ndarray:
    """The nonsmooth term's slope in each column, on a typical move of that coefficient alone."""
    penalty, skip = empty.problem.predictor_penalty, int(empty.problem.scaling.intercept)
    lengths = np.append(np.zeros(skip), empty.explained / empty.spreads)
    if isinstance(penalty, GroupRegularizer):
        return penalty.threshold[skip:]
    if penalty.is_separable:
        return np.maximum(penalty.threshold, abs(penalty.nonsmooth_gradient(lengths)))[skip:]
    zeros, slopes = np.zeros((2, penalty.size))
    for j in np.flatnonzero(lengths):
        move = np.where(np.arange(penalty.size) == j, lengths, 0)
        slopes[j] = max(abs(penalty.nonsmooth_change(zeros, side * move)) for side in (1, -1)) / lengths[j]
    return slopes[skip:]


def _has_formula(unit: LinearProblem, penalty: Regularizer, strength: float) -> bool:
    """Whether this `penalty` is that multiple of l1 and l2 terms. A loss's kinks spoil the formula for l1."""
    if not penalty.piecewise_linear or (penalty.in_nonsmooth_term.any() and not unit.loss.family.smooth):
        return False
    multiple = unit.penalty.times(strength)
    return np.allclose(
        [penalty.threshold, penalty.curvature], [multiple.threshold, multiple.curvature], atol=0
    )


def _fitter(
    empty: _EmptyModel, problem_at: Callable[[float], LinearProblem], names: Sequence[str]
) -> Callable[[float], np.ndarray]:
    """From a strength to the penalised coefficients of its fit, in units of what one column explains."""
    unit = empty.problem
    units = np.sqrt(unit.units) * unit.penalty.penalized / empty.explained

    def coefs_at(strength: float) -> np.ndarray:
        problem = replace(problem_at(strength), loss=unit.loss)
        start = Start(problem.penalty.project(empty.point))
        coefs = unit.shaped(units * find_minimum(problem, None, start, names).solution.point)
        # Minimisers may differ by a shift of all predictors, if the loss ignores it.
        is_shift_invariant = isinstance(unit.loss, VectorLoss) and unit.loss.is_shift_invariant
        return coefs - coefs.mean(axis=0) if is_shift_invariant else coefs

    return coefs_at

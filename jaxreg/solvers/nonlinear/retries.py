"""A curve's best minimum from one start: after a doubtful end or a poor fit, descend again in other ways."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxreg.objectives.curve import CurveProblem
from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.curves import NUDGE
from jaxreg.solvers.nonlinear.curve import ILL_CONDITIONED, RANK_DEFICIENT, CurveSolver, is_rank_deficient
from jaxreg.solvers.nonlinear.curve_descent import PILOT_TOL, descend_curve, linear_parameters, pilot
from jaxreg.solvers.nonlinear.restarts import joined

_STEPS_FOR_RETRIES = 100  # A user who allows fewer steps wants a quick answer, and gets one attempt.
_LINEAR_STEPS = 30  # For the linear parameters alone.
_NUDGES = 3
_TIE = 1e-9  # Values that differ by a smaller share belong to the same minimum.
_POOR_ACROSS_ZERO = 0.1  # The unexplained share of variance that is suspect after a parameter changed sign.
_VARIANCE_ROWS = 5000  # A rough variance will do.


def best_minimum(
    solver: CurveSolver, start: np.ndarray, names: Sequence[str], is_warm: bool = False
) -> Solution:
    """The lowest certified solution. A warm start gets one attempt."""
    problem = solver.problem

    def descent(point: np.ndarray, even: bool = False) -> Solution:
        # A step into overflow is best refused, unless the start itself lies there.
        return replace(solver, problem=problem.finite_at(point)).descend(point, even)

    def is_suspect(found: Solution, limit: float) -> bool:
        return not found.converged or is_rank_deficient(problem, found, limit)

    def better(old: Solution, new: Solution) -> Solution:
        """Of a certified solution and an untested one. The test can be dear, so a sure loser is spared it."""
        margin = _TIE * abs(old.value) + np.nan_to_num(problem.evaluate(old.point).rounding)
        if old.converged and not new.value < old.value - margin:
            return old
        new = solver.certified(new, start, names)
        # Where the values tie, a flat minimum is likely to be the same asymptote, only farther out.
        wins_ties = not old.converged and not is_suspect(new, RANK_DEFICIENT)
        wins = new.value < old.value + (margin if wins_ties else -margin)
        return new if wins or not np.isfinite(old.value) else old

    best = solver.certified(descent(start), start, names)
    if is_warm:
        return best
    if (rough := pilot(problem)) is not None:
        first = best_minimum(replace(solver, problem=rough), start, names)
        best = better(best, joined(first, descent(first.point)))
    if solver.max_steps < _STEPS_FOR_RETRIES:
        return best
    if not is_suspect(best, ILL_CONDITIONED) and not _fits_poorly(problem, best, start):
        return best

    best = better(best, descent(start, even=True))
    linear = linear_parameters(problem, start)
    if linear.any() and not linear.all():
        fitted = descend_curve(replace(problem, moving=linear), start, PILOT_TOL, _LINEAR_STEPS)
        best = better(best, descent(fitted.state.point))
    # Equal or zero starting values can hold the steps on a ridge of symmetry; a nudge breaks it.
    for noise in np.random.default_rng(0).standard_normal((_NUDGES, len(start))):
        if not is_suspect(best, RANK_DEFICIENT):
            break
        point = problem.penalty.project(start + NUDGE * noise * np.where(start == 0, 1, start))
        if np.isfinite(problem.evaluate(point).value):
            best = better(best, descent(point))
    return best


def _fits_poorly(problem: CurveProblem, found: Solution, start: np.ndarray) -> bool:
    """Whether the fit looks like a local minimum that a long step reached, as across a pole of the model."""
    if not problem.loss.is_squared:
        return False
    y, weights = np.asarray(problem.curve.targets), problem.curve.weights
    if weights is None:
        y = y[:: max(len(y) // _VARIANCE_ROWS, 1)]
    unexplained = 2 * found.value / np.cov(y, aweights=weights, ddof=0)
    changed_sign = np.any(found.point * start < 0)
    return bool((_POOR_ACROSS_ZERO if changed_sign else 1) < unexplained < np.inf)

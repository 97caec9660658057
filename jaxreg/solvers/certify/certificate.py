"""`certify`: the one check of a linear model's solution, whichever solver found it.

First the KKT conditions, or a duality gap. A small gradient proves nothing on separated classes, where it
tends to zero, so then the flat directions of the Hessian are searched for a direction of recession.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.linalg.rank import flat_part
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.solvers.base import Solution, Start, Status
from jaxreg.solvers.certify import kkt, recession, vector_recession

FLAT = 1e-4
"""Below this share of the usual curvature, the objective's rounding may hide a direction's minimum."""
Reference = Callable[[LinearProblem, Start], Solution]
"""The default solver, with its own certificate."""

_LOST_IN_ROUNDING = (
    "Some columns are too nearly dependent for float64 to tell which of them the l1 penalty leaves out. "
    "Centre them, fit an intercept, or add a small l2 penalty."
)
_MESSAGES = {
    Status.STEP_LIMIT: "{} had not converged when its steps ran out.",
    Status.NOT_OPTIMAL: "{} stopped at a point that fails the optimality test.",
}


def certify(
    problem: LinearProblem, solution: Solution, tol: float, reference: Reference | None = None
) -> Solution:
    """The solution with `converged` and `flat` set. It raises `RecessionError` if there is no minimum.

    It reuses the solver's last evaluation, and then makes a pass only if it sees a flat direction.
    """
    model = solution.model
    if model is None and solution.duality is None:
        is_optimal = _passes_afresh(problem, solution, tol, reference)
    else:
        is_optimal = solution.duality is None or kkt.has_small_gap(problem, solution, tol)
        if is_optimal and model is not None:
            is_optimal = kkt.is_stationary(problem, solution.point, model.at, tol)
    flat = is_flat(problem, solution)
    if flat or solution.failed or not is_optimal:
        check_for_recession(problem, solution)

    if is_optimal and not solution.failed:
        if model and not solution.duality and kkt.is_lost_in_rounding(problem, solution.point, model.at, tol):
            return solution.failing(Status.ILL_CONDITIONED, _LOST_IN_ROUNDING)
        return replace(solution, converged=True, flat=flat)
    status = solution.status if solution.failed else Status.NOT_OPTIMAL
    message = solution.message or _MESSAGES.get(status, "{} did not converge.").format(solution.plan.solver)
    return solution.failing(status, message)


def is_flat(problem: LinearProblem, solution: Solution, share: float = FLAT) -> bool:
    """Whether a second-order run ended with less than this share of its curvature along some direction."""
    model = solution.model
    if model is None or model.first is None:
        return False
    return flat_projection(problem, model.at, share * _usual_curvature(solution)) is not None


def check_for_recession(problem: LinearProblem, solution: Solution) -> None:
    """Raise `RecessionError` if a second-order run was following a direction of recession."""
    if solution.model is None or not may_lack_minimum(problem):
        return
    point = solution.point
    at, first, step = solution.model
    if first is None:
        return
    if problem.loss.is_vector:
        if not solution.failed and first.curvature < FLAT:
            # A start far along a direction of recession has no curvature to compare with.
            first = problem.evaluate(starts(problem)[0], hessian=False)
        vector_recession.check(problem, point, at, first)
        return
    projection = flat_projection(problem, at, vector_recession.VANISHED * _usual_curvature(solution))
    if projection is None and not solution.failed:
        return
    # A long step can land where the slopes have underflowed, without the slow phase that `monitor` sees.
    for suspect in (point - solution.history.point[0], point, step):
        if suspect is not None:
            recession.check(problem, point, suspect if projection is None else projection @ suspect)


def flat_projection(problem: LinearProblem, at: Evaluation, least: float) -> np.ndarray | None:
    """The projection on the unpenalised directions with less than this curvature, if there are any."""
    penalty = problem.penalty
    return flat_part(at.hessian, problem.metric, least, ~penalty.coercive & (penalty.low < penalty.high))


def may_lack_minimum(problem: LinearProblem) -> bool:
    return not (problem.loss.family.attained or problem.has_minimum)


def _usual_curvature(solution: Solution) -> float:
    """The rows' mean at the run's start or end. That of a smoothed loss grows as its width shrinks."""
    assert solution.model is not None and solution.model.first is not None
    return max(solution.model.first.curvature, 0 if solution.duality else solution.model.at.curvature)


def _passes_afresh(
    problem: LinearProblem, solution: Solution, tol: float, reference: Reference | None
) -> bool:
    """For a solver that leaves no evaluation. One pass decides, unless it leaves a doubt."""
    may_recede = may_lack_minimum(problem) and not problem.penalty.coercive.all()
    if solution.failed and not may_recede:
        return False
    point = solution.point
    if not np.all(np.isfinite(point) & (problem.penalty.project(point) == point)):
        return False
    has_hessian = problem.columns.full and not problem.columns.stays_sparse
    if problem.loss.is_squared:
        at = gram.cheaply(problem, point, has_hessian)
    else:
        at = problem.evaluate(point, hessian=has_hessian)
    if not solution.failed and kkt.is_near_minimum(problem, point, at, tol):
        if not may_recede:
            return True
        if has_hessian and at.curvature > 0 and flat_projection(problem, at, FLAT * at.curvature) is None:
            return True
    # At a kink or along a flat direction, only a second-order run can tell whether a lower point exists.
    if reference is None or not np.isfinite(at.value):
        return False
    best = reference(problem, Start(point))
    scale = abs(best.value) + at.slope * trust_radius(problem, at)
    allowed = (tol**2 if problem.loss.family.smooth else tol) * scale + at.rounding
    return best.converged and bool(at.value <= best.value + allowed)

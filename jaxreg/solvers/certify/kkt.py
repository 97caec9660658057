"""First-order optimality, in terms that no change of units affects.

A KKT residual is measured against the rows' typical slope. Without a penalty, their ratio is the cosine
between the slopes and a column.
"""

import numpy as np

from jaxreg.backend import EPS, Array, Scalar, namespace
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.start import extent
from jaxreg.solvers.base import CONVERGED, Solution
from jaxreg.solvers.newton_step import newton_method, slope_noise

ROUNDING_MARGIN = 100
"""An evaluation may come from sums over many rows, or from a Gram matrix."""
_UNDECIDED = 1e-3  # The share of a parameter's threshold beyond which the gradient's noise matters.
_CANCELLING = 1e3  # Terms this much larger than any ordinary prediction must cancel.
GAP_ROUNDING = 1e4
"""In rounding units of a prediction."""
_RESOLUTION = 1e-9  # Of the targets' range. One enormous weight makes the objective itself as small as that.
_LEAST_GAP = 1e-70  # Where all targets are zero, the interior point method has a floor of its own below this.


def is_stationary(problem: LinearProblem, point: np.ndarray, at: Evaluation, tol: float) -> bool:
    """Whether no single parameter can lower the objective by more than `tol` allows."""
    allowed = tol * at.slope + ROUNDING_MARGIN * _noise(problem, point, at)
    # Targets near the largest float overflow the allowance, and leave nothing to compare.
    is_small = scaled_residual(problem, point, at) <= allowed or not np.isfinite(allowed)
    return bool(is_small and np.isfinite(point).all())


def scaled_residual(problem: LinearProblem, point: Array, at: Evaluation) -> Scalar:
    """The largest KKT residual in the units of the rows' slopes, on the host or in a trace."""
    xp, curvature = namespace(point), at.curvature + (at.curvature == 0)
    if at.hessian is None:
        units = problem.units + problem.penalty.curvature / curvature
    else:
        units = xp.maximum(problem.units, abs(at.hessian.diagonal()) / curvature)
    units = units + (units == 0)
    if not problem.constrained:
        return (abs(at.gradient) / xp.sqrt(units)).max(initial=0)
    return xp.sqrt(problem.penalty.decrement(point, at.gradient, units * curvature) * curvature)


def is_lost_in_rounding(problem: LinearProblem, point: np.ndarray, at: Evaluation, tol: float) -> bool:
    """Whether rounding could hide a parameter that should leave its kink, and lower the objective by much.

    That happens where huge coefficients of nearly equal columns cancel.
    """
    penalty, noise = problem.penalty, slope_noise(at)
    if not (problem.constrained and penalty.piecewise_linear) or noise * at.size <= tol * abs(at.value):
        return False
    is_undecided = (abs(at.gradient) > penalty.threshold - noise) & (noise > _UNDECIDED * penalty.threshold)
    is_on_kink = penalty.in_nonsmooth_term & (point == 0) & (problem.units > 0)
    return bool(np.any(is_undecided & is_on_kink)) and at.size > _CANCELLING * extent(problem)


def is_near_minimum(problem: LinearProblem, point: np.ndarray, at: Evaluation, tol: float) -> bool:
    """Whether the point is stationary and, given a Hessian, no saddle and of small Newton decrement."""
    # A perfect fit leaves no slopes to measure against, so the effects that it explains count too.
    coef = problem.shaped(point)[..., problem.scaling.intercept :]
    at = at._replace(slope=at.slope + at.curvature * np.linalg.norm(coef))
    if not (np.isfinite(at.value + at.gradient.sum()) and is_stationary(problem, point, at, tol)):
        return False
    return at.hessian is None or bool(newton_method(problem, tol).init(point, at, np.inf).status == CONVERGED)


def has_small_gap(problem: LinearProblem, solution: Solution, tol: float) -> bool:
    """Whether the duality gap is small beside the objective, or within the predictions' rounding."""
    assert solution.duality is not None
    slope = solution.model.at.slope if solution.model else 1.0
    statistics = problem.columns.statistics
    size = problem.magnitude(solution.point) + problem.response_spread
    rounding = GAP_ROUNDING * EPS * problem.size**0.5 * size
    resolution = _RESOLUTION * (statistics.highest - statistics.lowest)
    scale = abs(solution.value) + abs(solution.history.value[0])
    allowed = tol * scale + (rounding + resolution) * slope + _LEAST_GAP
    return bool(solution.duality.gap <= allowed)


def multipliers(problem: LinearProblem, solution: Solution) -> tuple[np.ndarray, ...]:
    """Each constraint's, with a first axis for the predictors of a vector loss."""
    if not problem.penalty.has_constraints:
        return ()
    if solution.model:
        gradient = solution.model.at.gradient
    elif solution.duality and solution.duality.gradient is not None:
        gradient = solution.duality.gradient
    else:
        gradient = problem.evaluate(solution.point, solution.width, hessian=False).gradient
    found = problem.penalty.multipliers(solution.point, gradient)
    return tuple(rows if problem.shaped(solution.point).ndim == 2 else rows[0] for rows in found)


def _noise(problem: LinearProblem, point: np.ndarray, at: Evaluation) -> float:
    """How far the rounding of the predictions, and of the columns themselves, moves the gradient."""
    coef = problem.shaped(point)[..., problem.scaling.intercept :]
    of_columns = (abs(coef) @ problem.noise).sum() * at.curvature
    return slope_noise(at) * len(point) ** 0.5 + of_columns

"""Of the minimisers that dependent columns allow, the one of least norm in the user's units."""

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import Solution

_TIED = 1e-7  # Gradients that reach the penalty's threshold to this share are taken to be on it.
_ZERO = 1e-13  # Beside the largest standardised coefficient, a projection's rounding.
_SAME_PREDICTIONS = 1e-11
_SAME_VALUE = 1e-9


def least_norm(problem: LinearProblem, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """The parameters in the user's units, and the columns whose coefficients could have been others."""
    points = problem.shaped(solution.point)
    params = problem.scaling.to_outer(points) if solution.params is None else problem.shaped(solution.params)
    if problem.columns.whitener is not None or not problem.penalty.piecewise_linear:
        dependent = np.zeros(0, int)
    elif solution.dependent is not None:
        dependent = solution.dependent
    elif not problem.loss.is_vector:
        params, dependent = _of_one_predictor(problem, solution, points, params, solution.gradient)
    else:
        gradients = [None] * len(points) if solution.gradient is None else problem.shaped(solution.gradient)
        found = [
            _of_one_predictor(problem, solution, *row) for row in zip(points, params, gradients, strict=True)
        ]
        params = np.array([row for row, _ in found])
        dependent = np.unique(np.concatenate([columns for _, columns in found]))
    if problem.loss.is_vector and problem.loss.is_shift_invariant:  # type: ignore[attr-defined]
        params = _centred_under_equalities(problem, params)
    if problem.gauge is not None and problem.scaling.intercept and problem.gauge[0]:
        params[:, 0] -= params[:, 0].mean()
    return params, dependent


def _centred_under_equalities(problem: LinearProblem, params: np.ndarray) -> np.ndarray:
    """Equalities let all classes shift alike within them. Their mean becomes the shortest that they allow."""
    penalty = problem.user_penalty
    if not penalty.has_constraints or penalty.has_inequalities or penalty.penalized.any():
        return params
    return params + penalty.bounded * (penalty.rest - params.mean(axis=0))


def _of_one_predictor(
    problem: LinearProblem,
    solution: Solution,
    point: np.ndarray,
    params: np.ndarray,
    gradient: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    scaling, penalty, skip = problem.scaling, problem.column_penalty, int(problem.scaling.intercept)
    coef, scale = params[skip:], scaling.scale
    if gradient is None:
        movable, low, high = ~penalty.penalized, penalty.low, penalty.high
    else:
        first_gradient = abs(solution.history.gradient[0]).max()
        movable, low, high = _tied(penalty, point[skip:], gradient[skip:], first_gradient)
    dependence = problem.columns.dependence(np.flatnonzero(movable & (low < high)))
    if not len(dependence.dropped):
        return params, dependence.dropped

    best = dependence.rescaled(scale).shortest(coef, low / scale, high / scale)
    sizes = abs(best * scale)
    best[penalty.in_nonsmooth_term & (sizes < _ZERO * sizes.max())] = 0
    best = np.clip(best, low / scale, high / scale)
    # Near-ties and extreme units can defeat the projection; the answer in hand is a minimiser too.
    drift = abs(dependence.shift((best - coef) * scale)).max(initial=0)
    is_dearer = penalty.nonsmooth_change(coef * scale, best * scale) > _SAME_VALUE * abs(solution.value)
    if is_dearer or not drift <= _SAME_PREDICTIONS * abs(coef * scale).max():
        best = coef

    # The old intercept may be a large sum, whose rounding the new one need not inherit.
    if solution.params is None:
        intercept = point[:skip] - scaling.center @ best
    else:
        intercept = params[:skip] + scaling.center @ (coef - best)
    intercept += problem.columns.residues @ ((coef - best) * scale)
    return np.append(intercept, best), dependence.involved


def _tied(
    penalty: Regularizer, point: np.ndarray, gradient: np.ndarray, usual_gradient: float
) -> tuple[np.ndarray, ...]:
    """The equicorrelation set, among which weight shifts at no cost, and the box that keeps their signs."""
    residual = gradient + penalty.nonsmooth_gradient(point, np.copysign(1, -gradient))
    allowed = _TIED * np.where(penalty.in_nonsmooth_term, penalty.threshold, usual_gradient)
    is_tied = penalty.is_free(point) | (abs(residual) <= allowed)
    return (penalty.curvature == 0) & is_tied, *penalty.face(point, np.copysign(1, gradient))

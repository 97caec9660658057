"""Of the minimisers that dependent columns allow, the one of least norm in the user's units."""

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.dual_newton import shortest_equivalent
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.free_kernel import FreeKernel, kernel_threads, whole_block
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers import plan
from jaxreg.solvers.base import Solution

_TIED = 1e-7  # Gradients that reach the penalty's threshold to this share are taken to be on it.
_ZERO = 1e-13  # Beside the largest standardised coefficient, a projection's rounding.
_SAME_PREDICTIONS = 1e-11
_SAME_VALUE = 1e-9
_UNMOVED = 1e-9  # Of a standard normal entry.
_COLUMNS_PER_ROW = 1, 3, 30  # Guesses at how many columns it takes to find one that its bounds let move.
_LIGHTEST = 1e-6  # A lighter weight in the norm would leave the kernel too few digits.
_HEAVIEST = 1e100  # The root of a weight, whose square must not overflow.


def least_norm(problem: LinearProblem, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """The parameters in the user's units, and the columns whose coefficients could have been others."""
    points = problem.shaped(solution.point)
    params = problem.scaling.to_outer(points) if solution.params is None else problem.shaped(solution.params)
    if problem.columns.whitener is not None or not problem.penalty.piecewise_linear:
        dependent = np.zeros(0, int)
    elif solution.dependent is not None:
        dependent = solution.dependent
    elif isinstance(problem, RaggedProblem):
        params, dependent = _of_ragged(problem, solution)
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


def _of_ragged(problem: RaggedProblem, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Each predictor in turn. The dependent columns are the union's."""
    point, dependent = solution.point.copy(), set[int]()
    for k, part in problem.parts.items():
        own = problem.part_of(solution.point, k)
        gradient = None if solution.gradient is None else problem.part_of(solution.gradient, k)
        params, columns = _of_one_predictor(part, solution, own, part.scaling.to_outer(own), gradient)
        if len(columns):
            point[problem.layout.spans[k]] = part.scaling.to_inner(params)[problem.without_anchor(k)]
            dependent.update(problem.layout.predictors[k].columns[j] for j in columns)
    return problem.scaling.to_outer(point), np.array(sorted(dependent), int)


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
    among = np.flatnonzero(movable & (low < high))
    is_wide = len(among) > problem.n_rows and plan.suits_row_steps(problem)
    found = _over_rows(problem, coef * scale, among, low, high) if is_wide else None
    best, dependent = found or _over_columns(problem, coef, among, low, high)
    if not len(dependent):
        return params, dependent
    if penalty.nonsmooth_change(coef * scale, best * scale) > _SAME_VALUE * abs(solution.value):
        best = coef  # Some columns were only nearly tied.

    # The old intercept may be a large sum, whose rounding the new one need not inherit.
    if solution.params is None:
        intercept = point[:skip] - scaling.center @ best
    else:
        intercept = params[:skip] + scaling.center @ (coef - best)
    intercept += problem.columns.residues @ ((coef - best) * scale)
    return np.append(intercept, best), dependent


def _over_columns(
    problem: LinearProblem, coef: np.ndarray, among: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The shortest coefficients and the dependent columns, by a pivoted QR of the columns `among`."""
    scale = problem.scaling.scale
    dependence = problem.columns.dependence(among)
    if not len(dependence.dropped):
        return coef, dependence.dropped
    best = dependence.rescaled(scale).shortest(coef, low / scale, high / scale)
    best = _tidied(problem, best, low, high)
    # Extreme units can defeat the projection; the answer in hand is a minimiser too.
    drift = abs(dependence.shift((best - coef) * scale)).max(initial=0)
    return best if drift <= _SAME_PREDICTIONS * abs(coef * scale).max() else coef, dependence.involved


def _over_rows(
    problem: LinearProblem, point: np.ndarray, among: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The same from standardised coefficients, where those columns outnumber the rows. None if it fails."""
    scaling, skip = problem.scaling, int(problem.scaling.intercept)
    is_movable = np.isin(np.arange(len(point)), among)
    norms = _scaled_norms(problem, among)

    def shortest(point: np.ndarray, low: Array, high: Array) -> np.ndarray | None:
        low, high = np.where(is_movable, low, point), np.where(is_movable, high, point)
        box = box_regularizer(scaling.padded(low, -np.inf), scaling.padded(high, np.inf))
        for weights, kernel in norms:
            if (found := shortest_equivalent(kernel, weights, scaling.padded(point, 0), box)) is not None:
                return found[skip:]
        return None

    # A random vector differs from its shortest equivalent in just the columns of some dependence.
    probe = np.random.default_rng(0).standard_normal(len(point)) * is_movable
    with kernel_threads(problem.n_rows):
        moved = shortest(probe, -np.inf, np.inf)
        best = None if moved is None else shortest(point, low, high)
    if moved is None or best is None:
        return None
    best = _tidied(problem, best / scaling.scale, low, high)
    return best, np.flatnonzero(abs(moved - probe) > _UNMOVED)


def _scaled_norms(problem: LinearProblem, among: np.ndarray) -> list[tuple[np.ndarray, FreeKernel]]:
    """Multiples of the weights of the user's norm to try, each with its kernel.

    The columns in the largest units are the cheapest, and about as many are used as there are rows. The
    weight of the last should be 1, but which that is depends on how many the bounds rule out.
    """
    scaling, norms = problem.scaling, []
    design = scaling.design(whole_block(problem.rows).x)
    ranks = np.minimum(problem.n_rows * np.array(_COLUMNS_PER_ROW), len(among) - 1)
    for unit in np.unique(np.sort(scaling.scale[among])[::-1][ranks])[::-1]:
        weights = scaling.padded(np.minimum(unit / scaling.scale, _HEAVIEST) ** 2, 0)
        norms.append((weights, FreeKernel(design, np.maximum(weights, _LIGHTEST))))
    return norms


def _tidied(problem: LinearProblem, coef: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Without the rounding that a projection leaves beside a kink or beyond a bound."""
    scale = problem.scaling.scale
    sizes = abs(coef * scale)
    is_zero = problem.column_penalty.in_nonsmooth_term & (sizes < _ZERO * sizes.max())
    return np.clip(np.where(is_zero, 0, coef), low / scale, high / scale)


def _tied(
    penalty: Regularizer, point: np.ndarray, gradient: np.ndarray, usual_gradient: float
) -> tuple[np.ndarray, ...]:
    """The equicorrelation set, among which weight shifts at no cost, and the box that keeps their signs."""
    residual = gradient + penalty.nonsmooth_gradient(point, np.copysign(1, -gradient))
    allowed = _TIED * np.where(penalty.in_nonsmooth_term, penalty.threshold, usual_gradient)
    is_tied = penalty.is_free(point) | (abs(residual) <= allowed)
    return (penalty.curvature == 0) & is_tied, *penalty.face(point, np.copysign(1, gradient))

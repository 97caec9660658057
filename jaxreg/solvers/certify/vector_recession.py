"""Find a direction of recession of a loss of several predictors, in the flat directions of its Hessian.

A class that is separated from some others and not from all leaves no row still, only some of each row's
margins. So the null space of a subset of rows, which `recession.py` uses, would miss it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxreg.design.reparam import Centering
from jaxreg.linalg.rank import flat_part
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.solvers.certify.recession import RecessionError
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton_step import NewtonMethod

VANISHED = 1e-7
"""Along a direction of recession, a run ends with less than this share of its first curvature."""
_MULTIPLES = (10, 1e3, 1e5, 1e7)
"""Of a suspect direction, at which the objective is tried while it still falls."""
_UNSEEN = 1e-13
"""A unit direction with less than this mean square in the predictions is a dependence among columns."""
_STEPS_WITHIN = 40
"""On separated classes each Newton step adds about 1 to the margins, and at 40 their loss is rounding."""
_NEGLIGIBLE = 1e-6  # Of a direction's largest entry.
_CLEAR = 1e-3  # Of a typical change in the predictions: a row that changes by more is moved.
_SAME_VALUE = 1e-9  # Values that differ by a smaller share are level.
_SUMS_TO_ZERO = 1e-12  # Of the sizes of a row's slopes.


def check(problem: LinearProblem, point: np.ndarray, at: Evaluation, first: Evaluation) -> None:
    """Raise `RecessionError` if the run that ended here was following a direction of recession."""
    assert isinstance(problem.loss, VectorLoss)
    if problem.loss.is_multinomial and problem.column_penalty.coercive.all():
        _check_classes_have_rows(problem)
        return
    if (loose := _without_idle_bounds(problem)) is not problem:
        problem, point = loose, _centered(loose, point)
        at = problem.evaluate(point)
    basis = _flat_basis(problem, point, at, VANISHED * first.curvature)
    if not basis.size:
        return
    for suspect in _suspects(problem, point, basis):
        direction = _centered(problem, suspect)
        # What centring leaves of a shift of all classes is rounding.
        is_real = abs(direction).max() > _NEGLIGIBLE * abs(suspect).max()
        if is_real and _recedes(problem, point, direction, at, first):
            raise RecessionError(problem.to_outermost(direction) - problem.to_outermost(0 * direction))


def _check_classes_have_rows(problem: LinearProblem) -> None:
    """Where only the intercepts are free, one falls for ever if its class has no rows, as in a resample."""
    count = problem.loss.n_predictors

    @sparse_safe
    def class_weights(block: Block) -> np.ndarray:
        if block.y.ndim == 2:
            return block.weights @ block.y
        return np.bincount(block.y.astype(int), block.weights, count)

    if problem.scaling.intercept and (is_empty := problem.rows.reduce(class_weights) == 0).any():
        direction = np.zeros((count, problem.outermost.width))
        direction[is_empty, 0] = -1
        raise RecessionError(direction.ravel())


def _suspects(problem: LinearProblem, point: np.ndarray, basis: np.ndarray) -> Iterator[np.ndarray]:
    yield basis @ (point @ problem.metric @ basis)
    # Some rows may owe their margins to the rest of the point. A run within the flat directions has no rest.
    yield _descent_within(problem, basis)
    # A penalty that is not coercive may be level along the point itself, and kinked beside it.
    if not problem.penalty.piecewise_linear:
        yield point


def _flat_basis(problem: LinearProblem, point: np.ndarray, at: Evaluation, least: float) -> np.ndarray:
    """The free directions in which the loss has less than this curvature, orthonormal in the metric."""
    penalty = problem.penalty
    free = ~penalty.coercive & penalty.is_free(point) & ~np.isfinite(penalty.high - penalty.low)
    if flat_part(at.hessian, problem.metric, least, free) is None:
        return np.zeros((len(free), 0))
    squares, vectors = np.linalg.eigh(problem.metric[np.ix_(free, free)])
    seen = squares > _UNSEEN
    whitened = np.zeros((len(free), seen.sum()))
    whitened[free] = vectors[:, seen] / np.sqrt(squares[seen])
    curvatures, rotation = np.linalg.eigh(whitened.T @ (at.hessian - problem.quadratic_hessian()) @ whitened)
    return whitened @ rotation[:, curvatures < least]


def _descent_within(problem: LinearProblem, basis: np.ndarray) -> np.ndarray:
    """Where Newton's method gets to from zero, along the columns of a whitened `basis` alone."""

    def evaluate(coordinates: np.ndarray) -> Evaluation:
        at = problem.evaluate(basis @ coordinates)
        return at._replace(gradient=at.gradient @ basis, hessian=basis.T @ at.hessian @ basis)

    origin = np.zeros(basis.shape[1])
    at = evaluate(origin)
    if not at.slope * at.curvature > 0:
        return basis @ origin
    method = NewtonMethod(None, np.eye(len(origin)), tol=0)
    state = method.init(origin, at, 100 * at.slope / at.curvature)
    return basis @ drive(method, evaluate, state, _STEPS_WITHIN).point


def _recedes(
    problem: LinearProblem, point: np.ndarray, direction: np.ndarray, at: Evaluation, first: Evaluation
) -> bool:
    penalty = problem.penalty
    moving = abs(direction) > _NEGLIGIBLE * abs(direction).max()
    if np.any(moving & np.isfinite(np.where(direction > 0, penalty.high, penalty.low))):
        return False
    if not penalty.allows(direction):
        return False
    value, margin = at.value, _SAME_VALUE * (abs(first.value) + abs(at.value))
    for multiple in _MULTIPLES:
        farther = problem.evaluate(penalty.project(point + multiple * direction), hessian=False).value
        if not farther <= value + margin:
            return False
        if farther >= value - margin:
            break
        value = farther
    return _keeps_falling(problem, point, direction)


def _keeps_falling(problem: LinearProblem, point: np.ndarray, direction: np.ndarray) -> bool:
    """Whether some row that the direction moves still slopes its way, and none, however light, rises."""
    size = np.sqrt(abs(direction @ problem.metric @ direction))  # How far it moves a typical prediction.

    @sparse_safe
    def signs(block: Block) -> np.ndarray:
        here, change = problem.predict(block, point), problem.changes(block, direction)
        values, slopes, _ = problem.loss.derivatives(here, block.y)
        rises = problem.loss.derivatives(here + 10 * change, block.y)[0] > values + 1 + abs(values)
        # Where a row's slopes sum to zero, only its changes relative to each other count.
        is_relative = abs(slopes.sum(axis=0)) <= _SUMS_TO_ZERO * abs(slopes).sum(axis=0)
        change = change - is_relative * np.take_along_axis(change, abs(slopes).argmax(axis=0)[None], 0)
        change[abs(change) < _NEGLIGIBLE * size] = 0
        rates = slopes * change
        moved = abs(change).max(axis=0) > _CLEAR * size
        falls = moved & (rates.sum(axis=0) < -_NEGLIGIBLE * abs(rates).sum(axis=0))
        return np.array([falls.any(), rises.any()])

    falls, rises = problem.rows.reduce(signs, merge=lambda a, b: a | b)
    return bool(falls and not rises)


def _without_idle_bounds(problem: LinearProblem) -> LinearProblem:
    """A one-sided bound cannot stop separation where adding one number to all classes meets it for free."""
    assert isinstance(problem.loss, VectorLoss)
    penalty = problem.penalty
    is_one_sided = np.isfinite(penalty.low) != np.isfinite(penalty.high)
    idle = problem.loss.is_shift_invariant & ~penalty.penalized & is_one_sided
    if not idle.any():
        return problem
    low, high = np.where(idle, -np.inf, penalty.low), np.where(idle, np.inf, penalty.high)
    return replace(problem, penalty=penalty.with_bounds(low, high))


def _centered(problem: LinearProblem, point: np.ndarray) -> np.ndarray:
    """The point with each parameter of the gauge shifted to a sum of zero over the predictors."""
    return point if problem.gauge is None else Centering(problem.gauge).to_outer(point)

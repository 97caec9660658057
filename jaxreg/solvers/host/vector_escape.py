"""Find a direction of recession of a vector loss, such as one that separates classes.

A run that follows one ends with next to no curvature in some directions, having come a long way along them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxreg.linalg.rank import flat_part
from jaxreg.problem import Evaluation
from jaxreg.problem.vector_rows import HostVectorProblem
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton import NewtonMethod, NewtonState
from jaxreg.solvers.vector import unchecked

_FLAT = 1e-7
"""A direction is flat if it has less than this share of the curvature at the start."""
_MULTIPLES = (10, 1e3, 1e5, 1e7)
"""Of a suspect direction, at which the objective is tried while it still falls."""
_UNSEEN = 1e-13
"""A unit direction with less than this mean square in the predictions is a dependence among columns."""
_STEPS_WITHIN = 40
"""On separated classes each Newton step adds about 1 to the margins, and at 40 their loss is rounding."""


def way_out(problem: HostVectorProblem, state: NewtonState, first: Evaluation) -> np.ndarray | None:
    """A direction along which the objective falls for ever, if the run was following one."""
    problem, state = _without_idle_bounds(problem, state)
    for suspect in _suspects(problem, state, first):
        direction = _centred(problem, suspect, problem.gauge > 0)
        # What centring leaves of a shift of all classes is rounding.
        is_real = abs(direction).max() > 1e-6 * abs(suspect).max()
        if is_real and _recedes(problem, state, direction, first):
            return direction
    return None


def has_flat_direction(problem: HostVectorProblem, state: NewtonState, faint: float) -> bool:
    """Whether the curvature of some free direction is below `faint`."""
    return flat_part(state.at.hessian, problem.columns.metric, faint, _free(problem, state.point)) is not None


def _free(problem: HostVectorProblem, point: np.ndarray) -> np.ndarray:
    return unchecked(problem, point) & ~np.isfinite(problem.penalty.high - problem.penalty.low)


def _suspects(problem: HostVectorProblem, state: NewtonState, first: Evaluation) -> Iterator[np.ndarray]:
    if not has_flat_direction(problem, state, _FLAT * first.curvature):
        return
    basis = _flat_basis(problem, state, _FLAT * first.curvature)
    yield basis @ (state.point @ problem.columns.metric @ basis)
    # Some rows may owe their margins to the rest of the point. A run within the flat directions has no rest.
    yield _descent_within(problem, basis)


def _flat_basis(problem: HostVectorProblem, state: NewtonState, faint: float) -> np.ndarray:
    """The free directions in which the loss has less than this curvature, orthonormal in the metric."""
    free = _free(problem, state.point)
    squares, vectors = np.linalg.eigh(problem.columns.metric[np.ix_(free, free)])
    seen = squares > _UNSEEN
    whitened = np.zeros((len(free), seen.sum()))
    whitened[free] = vectors[:, seen] / np.sqrt(squares[seen])
    hessian = state.at.hessian - problem.penalty_hessian
    curvatures, turns = np.linalg.eigh(whitened.T @ hessian @ whitened)
    return whitened @ turns[:, curvatures < faint]


def _descent_within(problem: HostVectorProblem, basis: np.ndarray) -> np.ndarray:
    """Where Newton's method gets to from zero, along the columns of a whitened `basis` alone."""

    def evaluate(coordinates: np.ndarray) -> Evaluation:
        at = problem.evaluate(basis @ coordinates)
        return at._replace(gradient=at.gradient @ basis, hessian=basis.T @ at.hessian @ basis)

    origin = np.zeros(basis.shape[1])
    at = evaluate(origin)
    if not origin.size * at.slope * at.curvature > 0:
        return basis @ origin
    method = NewtonMethod(None, np.eye(len(origin)), tol=0)
    state = method.init(origin, at, 100 * at.slope / at.curvature)
    return basis @ drive(method, evaluate, state, _STEPS_WITHIN).point


def _recedes(
    problem: HostVectorProblem, state: NewtonState, direction: np.ndarray, first: Evaluation
) -> bool:
    penalty = problem.penalty
    moving = abs(direction) > 1e-6 * abs(direction).max()
    if np.any(moving & np.isfinite(np.where(direction > 0, penalty.high, penalty.low))):
        return False
    value, margin = state.at.value, 1e-9 * (abs(first.value) + abs(state.at.value))
    for multiple in _MULTIPLES:
        farther = problem.evaluate(penalty.clip(state.point + multiple * direction), hessian=False).value
        if not farther <= value + margin:
            return False
        if farther >= value - margin:
            break
        value = farther
    return problem.keeps_falling(state.point, direction)


def _without_idle_bounds(
    problem: HostVectorProblem, state: NewtonState
) -> tuple[HostVectorProblem, NewtonState]:
    """A one-sided bound cannot stop separation where adding one number to all classes meets it for free."""
    l1, l2, low, high = kinks = problem.kinks
    idle = problem.shiftable & (l1 + l2 == 0) & (np.isfinite(low) != np.isfinite(high))
    if not idle.any():
        return problem, state
    kinks = kinks._replace(low=np.where(idle, -np.inf, low), high=np.where(idle, np.inf, high))
    loose = replace(problem, kinks=kinks, gauge=problem.gauge + idle)
    centred = _centred(problem, state.point, idle)
    return loose, state._replace(point=centred, at=loose.evaluate(centred))


def _centred(problem: HostVectorProblem, point: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The point with the coefficients of these columns shifted to a sum of zero over the classes."""
    rows = point.reshape(problem.count, -1)
    return (rows - columns * rows.mean(axis=0)).ravel()

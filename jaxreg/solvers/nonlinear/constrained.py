"""A function's certified minimum under constraints, on the host. A step of its history is a round."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.backend import EPS
from jaxreg.objectives.function import FunctionProblem
from jaxreg.solvers.base import CONVERGED, DIVERGED, RUNNING, Iterate, Solution, Status, stacked
from jaxreg.solvers.nonlinear import kinks, rounds
from jaxreg.solvers.nonlinear.function import FunctionSolver
from jaxreg.solvers.nonlinear.rounds import Measures, Round
from jaxreg.solvers.nonlinear.watch import Watch
from jaxreg.tracing import compiled_quickly

_STUCK = 0.9  # A round that leaves this share of the gap may have stopped at a saddle of the violation.
_MOST_TESTS = 6
_SAME_POINT = EPS**0.5
_UNBOUNDED = "The objective falls without bound, on the constraints or beside them, so no minimum was found."
_DEGENERATE = (
    "The constraints are nearly met, but their multipliers grow without bound, so no minimum can be "
    "confirmed. Their gradients vanish there, or the feasible set ends in a cusp."
)
_OUT_OF_STEPS = "The constraints were not yet met when the steps ran out. Raise max_steps, or start nearer."


def constrained_minimum(
    problem: FunctionProblem,
    start: np.ndarray,
    tol: float,
    max_steps: int,
    watch: Watch | None,
    name_row: Callable[[int], str],
) -> Solution:
    """Its `multipliers` are those of all rows, end to end."""
    assert problem.rows is not None
    kernel = compiled_quickly(rounds.measured, problem, start, np.float64(1))

    def measured(point: np.ndarray, zero_size: float = 0) -> Measures:
        return Measures(*map(np.asarray, kernel(problem, point, np.float64(zero_size))))

    def iterate(point: np.ndarray, at: Measures, gradient: np.ndarray) -> Iterate:
        return Iterate(
            point, at.values[0] + (0 if problem.penalty is None else problem.penalty.value(point)), gradient
        )

    at = measured(start, 1)
    state, iterates = rounds.first_round(problem, start, at), [iterate(start, at, np.nan * start)]
    for row in np.flatnonzero(~np.isfinite(at.values[1:]))[:1]:
        raise ValueError(f"At the start, {name_row(row)} is {at.values[1 + row]}. Start where it is finite.")
    is_tested, tests_left = kinks.may_have_kinks(state.lagrangian(problem), start), _MOST_TESTS
    has_kinks = (
        is_tested and kinks.smoothings_of(state.lagrangian(problem), problem.penalty, start) is not None
    )
    is_tested = has_kinks
    while state.status == RUNNING and state.count < rounds.MOST_ROUNDS and max_steps > 0:
        solver = FunctionSolver(state.lagrangian(problem), problem.penalty, state.point, tol)
        steps = min(rounds.STEPS_PER_ROUND, max_steps)
        found = solver.minimum(steps) if is_tested else solver.descend(state.point, steps)
        max_steps -= max(len(found.history.value) - 1, 1)
        at, last = measured(found.point), state
        state = rounds.next_round(problem, last, found.point, at, np.bool_(found.status is Status.DIVERGENCE))
        if np.array_equal(state.point, found.point):
            iterates.append(iterate(found.point, at, found.history.gradient[-1]))
            if watch is not None:
                watch.see(iterates[-1])
        if state.status == CONVERGED and not found.converged:
            # The test may come upon a lower point, and then the rounds go on from there.
            tests_left -= is_tested and found.status is not Status.STEP_LIMIT
            has_moved = not np.allclose(found.point, last.point, _SAME_POINT, 0)
            if tests_left and (has_moved or not is_tested):
                state = state._replace(status=0 * state.status + RUNNING)
            is_tested = True
        else:
            is_tested = has_kinks or bool(state.gap > _STUCK * last.gap and state.count > 1)
    ended = replace(found, point=state.point, value=iterates[-1].value, history=stacked(iterates), steps=None)
    ended = replace(ended, multipliers=state.multipliers)
    return (
        ended if state.status == CONVERGED else ended.failing(*_failure(problem, state, measured, name_row))
    )


def _failure(
    problem: FunctionProblem,
    state: Round,
    measured: Callable[[np.ndarray], Measures],
    name_row: Callable[[int], str],
) -> tuple[Status, str]:
    assert problem.rows is not None
    if state.status == DIVERGED:
        return Status.DIVERGENCE, _UNBOUNDED
    if state.status == RUNNING:
        return Status.STEP_LIMIT, _OUT_OF_STEPS
    if not state.has_strayed:
        return Status.NO_PROGRESS, _DEGENERATE
    violations = abs(problem.rows.excess(measured(state.point).values[1:]))
    worst = int(np.argmax(violations / state.units))
    return Status.NO_PROGRESS, (
        f"The constraints could not be met, and may be infeasible: {name_row(worst)} is still violated by "
        f"{violations[worst]:.3g}. If they can all hold, start nearer to where they do."
    )

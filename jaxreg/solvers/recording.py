"""From the states of a Newton run on the host to its history and its solution."""

import numpy as np

from jaxreg.objectives import Evaluation, Objective
from jaxreg.solvers.base import CONVERGED, RUNNING, Iterate, LocalModel, Solution, Status, stacked
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton_step import NewtonState


def iterate(problem: Objective, point: np.ndarray, at: Evaluation) -> Iterate:
    """A row of history, whose gradient is the KKT residual."""
    residual = problem.penalty.kkt_residual(point, at.gradient) if problem.constrained else at.gradient
    return Iterate(point, at.value, residual)


def recorder(problem: Objective, point: np.ndarray, at: Evaluation) -> tuple[list[Iterate], Watch]:
    """The iterates, from this one on, and the watch that adds to them."""
    iterates = [iterate(problem, point, at)]

    def watch(state: NewtonState) -> None:
        if state.moved:
            iterates.append(iterate(problem, state.point, state.at))

    return iterates, watch


def solution_of(
    problem: Objective, state: NewtonState, iterates: list[Iterate], first: Evaluation | None = None
) -> Solution:
    """What a run that ended in this state leaves."""
    if not np.array_equal(iterates[-1].point, state.point):
        iterates.append(iterate(problem, state.point, state.at))
    model = LocalModel(state.at, first, state.trial - state.point)
    return Solution(state.point, state.at.value, stacked(iterates), *outcome(state), model)


def outcome(state: NewtonState) -> tuple[Status, str]:
    """How a Newton run ended, and if it failed, why."""
    if state.status == CONVERGED:
        return Status.STOPPED, ""
    if state.status == RUNNING:
        return (
            Status.STEP_LIMIT,
            f"Newton's method had not converged after {state.count} steps; raise max_steps.",
        )
    return Status.NO_PROGRESS, (
        "Newton's method found no better point, yet the optimality test fails. Check that the objective is "
        "continuous, and finite with its derivatives near the result."
    )

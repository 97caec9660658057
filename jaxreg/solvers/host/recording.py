"""From the states of a Newton run on the host to its history and its solution."""

import numpy as np

from jaxreg.problem import Evaluation, Problem
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton import NewtonState, steepest
from jaxreg.solvers.skeleton import CONVERGED, RUNNING, Solution, Visit, stacked


def _visit(problem: Problem, point: np.ndarray, at: Evaluation) -> Visit:
    return Visit(
        point, at.value, steepest(problem.penalty if problem.constrained else None, point, at.gradient)
    )


def recorder(problem: Problem, point: np.ndarray, at: Evaluation) -> tuple[list[Visit], Watch]:
    """The visits, from this one on, and the watch that adds to them."""
    visits = [_visit(problem, point, at)]

    def watch(state: NewtonState) -> None:
        if state.moved:
            visits.append(_visit(problem, state.point, state.at))

    return visits, watch


def solution_of(problem: Problem, state: NewtonState, visits: list[Visit]) -> Solution:
    """What a run that ended in this state leaves."""
    if not np.array_equal(visits[-1].point, state.point):
        visits.append(_visit(problem, state.point, state.at))
    at = state.at
    return Solution(
        state.point, at.value, stacked(visits), failure(state), gradient=at.gradient, hessian=at.hessian
    )


def failure(state: NewtonState) -> str | None:
    """Why a Newton run did not converge, if it did not."""
    if state.status == CONVERGED:
        return None
    if state.status == RUNNING:
        return f"Newton's method had not converged after {state.count} steps; raise max_steps."
    return (
        "Newton's method found no better point, yet the optimality test fails. Check that the objective is "
        "continuous, and finite with its derivatives near the result."
    )

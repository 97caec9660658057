"""The one way in for a loss that lacks its parameter."""

from dataclasses import replace

from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import Solution, Start
from jaxreg.solvers.nuisance.alpha import with_estimated_alpha
from jaxreg.solvers.nuisance.fixed_point import Run
from jaxreg.solvers.nuisance.scale import with_estimated_scale


def with_estimated_parameter(
    problem: LinearProblem, start: Start | None, run: Run, pilot: Run
) -> tuple[LinearProblem, Solution]:
    """The problem with the parameter that its own solution implies, and that solution.

    `run` is the chosen solver, and `pilot` the default one.
    """
    if problem.loss.needs_scale:
        return with_estimated_scale(problem, start, run, pilot)
    problem, solution = with_estimated_alpha(problem, start, run, pilot)
    return replace(problem, loss=replace(problem.loss, is_estimated=True)), solution

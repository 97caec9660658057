"""Newton's method on Firth's penalised likelihood, which is no sum over rows: no sample can stand for it."""

from dataclasses import replace

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.firth import FirthProblem
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers.base import Solution, Start
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton_step import FIRST_RADIUS, newton_method
from jaxreg.solvers.plan import Algorithm, Plan
from jaxreg.solvers.recording import recorder, solution_of
from jaxreg.solvers.start import first_finite


def minimize(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    problem = FirthProblem.correcting(problem)
    if start is not None and not np.isfinite(problem.evaluate(start.point).value):
        start = None  # It is so far out that the information underflows.
    point, at = first_finite(problem, start, problem.evaluate)
    iterates, watch = recorder(problem, point, at)
    method = newton_method(problem, tol)
    first = method.init(point, at, FIRST_RADIUS * trust_radius(problem, at))
    last = drive(method, problem.evaluate, first, max_steps, watch)
    return replace(solution_of(problem, last, iterates), plan=Plan(algorithm=Algorithm.FIRTH))

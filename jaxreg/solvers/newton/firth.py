"""Newton's method on Firth's penalised likelihood, which is no sum over rows: no sample can stand for it.

A far row gives it several minima. In one the coefficients stay so small that this row keeps its curvature,
however badly the others are then fitted, and descent from zero ends there.
"""

from dataclasses import replace
from functools import partial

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

_PLAIN_STEPS = 60  # Enough to pass the corrected minimum on separated classes, where they would never end.


def minimize(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Without a usable `start`, the lower end of two runs; on many rows, only the first unless it fails."""
    corrected = FirthProblem.correcting(problem)
    if start is not None and np.isfinite(corrected.evaluate(start.point).value):
        return _descend(corrected, start, tol, max_steps)
    start = _best_on_the_way(corrected, tol, min(max_steps, _PLAIN_STEPS))
    found = _descend(corrected, start, tol, max_steps)
    if not (problem.is_small or found.failed):
        return found
    return min(found, _descend(corrected, None, tol, max_steps), key=lambda run: (run.failed, run.value))


def _descend(problem: FirthProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    point, at = first_finite(problem, start, problem.evaluate)
    iterates, watch = recorder(problem, point, at)
    method = newton_method(problem, tol)
    first = method.init(point, at, FIRST_RADIUS * trust_radius(problem, at))
    last = drive(method, problem.evaluate, first, max_steps, watch)
    return replace(solution_of(problem, last, iterates), plan=Plan(algorithm=Algorithm.FIRTH))


def _best_on_the_way(problem: FirthProblem, tol: float, max_steps: int) -> Start:
    """Of the steps toward the uncorrected minimum, which pass all sizes of coefficients, the best."""
    uncorrected, method = partial(LinearProblem.evaluate, problem), newton_method(problem, tol)
    point, at = first_finite(problem, None, uncorrected)
    states = [method.init(point, at, FIRST_RADIUS * trust_radius(problem, at))]
    drive(method, uncorrected, states[0], max_steps, states.append)
    return Start(min(states, key=lambda state: problem.corrected_value(state.at)).point)

"""Certify a descent's end, and descend again from any lower point that the test comes upon."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.solvers.base import Iterate, Solution, stacked
from jaxreg.solvers.certify.local.certificate import OptimalityTest, certify
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

_LEAP = 3  # A decrease that never turns, and carries a parameter this many times farther out, seems endless.
_CREEP = 1.5  # Decreases that carried one this far out and then became flat were a tail, not a hinge.
_UNBOUNDED = 1e10  # An endless decrease by this many first values has no bound.
_RECEDING = (Finding.ASYMPTOTE, Finding.PLATEAU)


def until_certified(
    test: OptimalityTest,
    solution: Solution,
    descend: Callable[[Verdict, int], Solution],
    max_steps: int,
    max_descents: int,
) -> Solution:
    """The certified end of a Newton run. `descend` goes on from a verdict, with so many steps left."""
    tail: list[Verdict] = []  # The latest verdicts, for as long as each has found the objective receding.
    while True:
        solution, verdict = certify(test, solution)
        if verdict is None:
            return solution
        if np.any(verdict.point != solution.point):
            solution = _moved(test, solution, verdict.point)
        if tail and _is_endless(tail, verdict):
            is_unbounded = solution.value < -_UNBOUNDED * (1 + abs(solution.history.value[0]))
            finding = Finding.UNBOUNDED if is_unbounded else Finding.ASYMPTOTE
            return tail[-1]._replace(finding=finding).failed(solution, test.names)
        max_descents -= 1
        steps_left = max_steps - _steps(solution)[-1] - 1
        if np.array_equal(verdict.lowest, verdict.point) or steps_left < 1 or max_descents == 0:
            break
        tail = [*tail, verdict] if verdict.finding in _RECEDING else []
        solution = joined(solution, descend(verdict, int(steps_left)))
    if verdict.finding is Finding.SADDLE:
        # One descent leaves a saddle. What wears out all of them, or all the steps, is a valley.
        return verdict._replace(finding=Finding.LOWER_POINT).failed(solution, test.names)
    return solution


def joined(first: Solution, second: Solution) -> Solution:
    """The second solution with both histories. The move from one run to the next counts as a step."""
    earlier = _steps(first)
    steps = np.concatenate([earlier, earlier[-1] + 1 + _steps(second)])
    return replace(second, history=stacked([first.history, second.history]), steps=steps)


def _steps(solution: Solution) -> np.ndarray:
    return np.arange(len(solution.history.value)) if solution.steps is None else solution.steps


def _moved(test: OptimalityTest, solution: Solution, point: np.ndarray) -> Solution:
    at = test.sample(point)
    history = stacked([Iterate(point, at.value, at.gradient)])
    moved = replace(solution, point=point, value=at.value, history=history, steps=None, model=None)
    return joined(solution, moved)


def _is_endless(tail: list[Verdict], verdict: Verdict) -> bool:
    """Far enough down an asymptote rounding makes it look flat, so the last verdict alone would pass."""

    def grew(since: Verdict, factor: float) -> bool:
        return bool(np.any((since.point != 0) & (abs(tail[-1].lowest) > factor * abs(since.point))))

    if verdict.finding is Finding.FLAT:
        return grew(tail[-1], _LEAP) or grew(tail[0], _CREEP)
    return verdict.finding is Finding.ASYMPTOTE and grew(tail[-1], _LEAP)

"""A function's certified minimum under constraints, on the host. A step of its history is a round."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.backend import EPS
from jaxreg.objectives.function import FunctionProblem
from jaxreg.solvers.base import CONVERGED, DIVERGED, RUNNING, Iterate, Solution, Status, stacked
from jaxreg.solvers.nonlinear import kinks, rounds
from jaxreg.solvers.nonlinear.function import FunctionSolver
from jaxreg.solvers.nonlinear.rounds import Measures
from jaxreg.solvers.nonlinear.watch import UserWatch
from jaxreg.tracing import compiled_quickly

_STUCK = 0.9  # A round that leaves this share of the gap may have stopped at a saddle of the violation.
_MOST_TESTS = 6  # That fail, and send the rounds on from a lower point.
_SAME_POINT = EPS**0.5  # A smaller relative move is rounding.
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
    watch: UserWatch | None,
    name_row: Callable[[int], str],
) -> Solution:
    """Its `multipliers` are those of all rows, end to end."""
    return _Rounds(problem, start, tol, max_steps, watch, name_row).solution()


class _Rounds:
    """Most rounds only descend. The optimality test is dear, and waits until there is something to decide."""

    def __init__(
        self,
        problem: FunctionProblem,
        start: np.ndarray,
        tol: float,
        max_steps: int,
        watch: UserWatch | None,
        name_row: Callable[[int], str],
    ) -> None:
        self.problem, self.tol, self.steps_left = problem, tol, max_steps
        self.watch, self.name_row = watch, name_row
        self._kernel = compiled_quickly(rounds.measured, problem, start, np.float64(1))
        at = self._measured(start, zero_size=1)
        values = at.values[1:]
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            raise ValueError(f"At the start, {name_row(row)} is {values[row]}. Start where it is finite.")
        self.state = rounds.first_round(problem, start, at)
        self.iterates: list[Iterate] = []
        self._first_value = self._value(start, at)
        # Only the tested run smooths kinks.
        smoothings = kinks.smoothings_of(self.state.lagrangian(problem), problem.penalty, start)
        self._has_kinks = smoothings is not None

    def solution(self) -> Solution:
        is_tested, tests_left = self._has_kinks, _MOST_TESTS
        while True:
            last = self.state
            found = self._round(is_tested)
            if self.state.status == CONVERGED and not found.converged:
                # The test may come upon a lower point, and then the rounds go on from there.
                tests_left -= is_tested and found.status is not Status.STEP_LIMIT
                has_moved = not np.allclose(found.point, last.point, _SAME_POINT, 0)
                if tests_left and (has_moved or not is_tested):
                    self.state = self.state._replace(status=0 * last.status + RUNNING)
                is_tested = True
            else:
                is_stuck = self.state.gap > _STUCK * last.gap and self.state.count > 1
                is_tested = self._has_kinks or bool(is_stuck)
            if self.state.status != RUNNING or self.state.count >= rounds.MOST_ROUNDS or self.steps_left <= 0:
                return self._ended(found)

    def _round(self, is_tested: bool) -> Solution:
        """The run on this round's Lagrangian."""
        problem, last = self.problem, self.state
        steps = min(rounds.STEPS_PER_ROUND, self.steps_left)
        solver = FunctionSolver(last.lagrangian(problem), problem.penalty, last.point, self.tol)
        found = solver.minimum(steps) if is_tested else solver.descend(last.point, steps)
        self.steps_left -= max(len(found.history.value) - 1, 1)
        if not self.iterates:
            self.iterates.append(Iterate(last.point, self._first_value, found.history.gradient[0]))
        at = self._measured(found.point)
        has_diverged = np.bool_(found.status is Status.DIVERGENCE)
        self.state = rounds.next_round(problem, last, found.point, at, has_diverged)
        if np.array_equal(self.state.point, found.point):
            self.iterates.append(
                Iterate(found.point, self._value(found.point, at), found.history.gradient[-1])
            )
            if self.watch is not None:
                self.watch.see(self.iterates[-1])
        return found

    def _ended(self, found: Solution) -> Solution:
        state = self.state
        point, value, _ = self.iterates[-1]
        history = stacked(self.iterates)
        found = replace(
            found, point=point, value=value, history=history, steps=None, multipliers=state.multipliers
        )
        if state.status == CONVERGED:
            return found
        found = replace(found, involved=())
        if state.status == DIVERGED:
            return found.failing(Status.DIVERGENCE, _UNBOUNDED)
        if state.status == RUNNING:
            return found.failing(Status.STEP_LIMIT, _OUT_OF_STEPS)
        return found.failing(Status.NO_PROGRESS, self._unmet(point) if state.has_strayed else _DEGENERATE)

    def _unmet(self, point: np.ndarray) -> str:
        assert self.problem.rows is not None
        violations = abs(self.problem.rows.excess(self._measured(point).values[1:]))
        worst = int(np.argmax(violations / self.state.units))
        return (
            f"The constraints could not be met, and may be infeasible: {self.name_row(worst)} is still "
            f"violated by {violations[worst]:.3g}. If they can all hold, start nearer to where they do."
        )

    def _measured(self, point: np.ndarray, zero_size: float = 0) -> Measures:
        return Measures(*map(np.asarray, self._kernel(self.problem, point, np.float64(zero_size))))

    def _value(self, point: np.ndarray, at: Measures) -> float:
        return at.values[0] + (0 if self.problem.penalty is None else self.problem.penalty.value(point))

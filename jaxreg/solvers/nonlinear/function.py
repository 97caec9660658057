"""A function's minimum within bounds, on the host: descend, certify, and go on from any lower point."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxreg import progress
from jaxreg.backend import Array, Integer, epsilon
from jaxreg.objectives.derivatives import Derivatives, box_of
from jaxreg.objectives.differentiable import Smooth
from jaxreg.objectives.rewriting import SINGULAR, STEEP
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import RUNNING, Iterate, Solution, Status, stacked
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.certify.local.verdict import Finding, Verdict
from jaxreg.solvers.nonlinear import kinks
from jaxreg.solvers.nonlinear.damped_newton import DampedNewton, DampedNewtonState
from jaxreg.solvers.nonlinear.monitor import CHECK_EVERY, Monitor
from jaxreg.solvers.nonlinear.restarts import joined, until_certified
from jaxreg.solvers.nonlinear.watch import UserWatch
from jaxreg.tracing import compiled_quickly

_STEP_SHARE = 1e-3  # Of a solver's `tol`: ill-conditioning inflates the norm that measures a step.
_LEAST_STEP = 10  # In rounding units.
_MOST_DESCENTS = 12
_STRETCH_CELLS = 2**18  # In the points that one compiled stretch records.
_EXPECTED_AT_KINKS = (Finding.NONSMOOTH, Finding.LOWER_POINT)
_OUT_OF_STEPS = "Newton's method had not converged when its steps ran out. Raise max_steps, or start nearer."


def step_tolerance(tol: float, like: Array) -> float:
    """From a solver's `tol`, the bound on Newton's step as a share of the parameters."""
    return max(_STEP_SHARE * tol, _LEAST_STEP * epsilon(like))


@dataclass(frozen=True)
class FunctionSolver:
    """Newton's method on `function + penalty`. The function must be finite at the start."""

    function: Smooth
    penalty: Regularizer | None
    start: np.ndarray
    tol: float
    """A bound on Newton's step, as a share of the parameters."""
    watch: UserWatch | None = None

    @cached_property
    def test(self) -> FunctionTest:
        derivatives = Derivatives(self.function, self.start, box_of(self.penalty))
        return FunctionTest(derivatives, self.tol, self.penalty)

    def minimum(self, max_steps: int) -> Solution:
        """The certified end of Newton's method. Where kinks defeat it, they are smoothed."""
        if max_steps <= kinks.STEPS_BEFORE_SMOOTHING or not kinks.may_have_kinks(self.function, self.start):
            return self.certified(self.descend(self.start, max_steps), max_steps)
        first = self.certified(self.descend(self.start, kinks.STEPS_BEFORE_SMOOTHING), 0)
        if first.converged:
            return first
        if (found := self._smoothed(first)) is not None:
            return joined(first, found)
        return self.certified(self.descend(self.start, max_steps), max_steps)

    def certified(self, solution: Solution, max_steps: int) -> Solution:
        """From the end of a descent, the certified one."""

        def descend(verdict: Verdict, steps_left: int) -> Solution:
            return self.descend(verdict.lowest, steps_left, is_restart=True)

        return until_certified(self.test, solution, descend, max_steps, _MOST_DESCENTS)

    def descend(self, start: np.ndarray, max_steps: int, is_restart: bool = False) -> Solution:
        """One descent, in compiled stretches."""
        # A step into overflow is best refused at first, but the minimum may lie beyond it.
        is_guarded = self.test.derivatives.is_singular(start) or is_restart
        function = self.function.guarded(SINGULAR if is_guarded else STEEP)
        descent = DampedNewton(function, self.penalty, start, np.float64(self.tol))
        state = DampedNewtonState.before(start)
        run = compiled_quickly(_stretch, descent, state, state.count)
        monitor, size = Monitor(self.test), len(start)
        count, status, ending = -1, RUNNING, None
        while status == RUNNING and count < max_steps and ending is None:
            length = _capacity(start) if self.watch is None else min(_capacity(start), self.watch.stretch())
            next_check = CHECK_EVERY * (max(count, 0) // CHECK_EVERY + 1)
            state, log = run(descent, state, np.int32(min(count + length, next_check, max_steps)))
            count, status = int(state.count), int(state.status)
            rows = np.asarray(log)[: int(state.moves) - monitor.moves]
            if monitor.moves < 0 and not len(rows):
                return self._undefined_at(start)
            monitor.record(Iterate(rows[:, :size], rows[:, -1], rows[:, size:-1]))
            for row in rows if self.watch else ():
                self._show(Iterate(row[:size], row[-1], row[size:-1]))
            progress.report("solving", monitor.moves)
            ending = monitor.ending(count)
        if ending is None and status == RUNNING:
            ending = Status.STEP_LIMIT, _OUT_OF_STEPS
        # Where it can get no lower, it is for the optimality test to say whether that will do.
        outcome, message = ending or (Status.STOPPED, "")
        return replace(monitor.solution(), status=outcome, message=message)

    def _smoothed(self, first: Solution) -> Solution | None:
        """The certified minimum near the end of a run that failed; None if none is found."""
        smoothings = kinks.smoothings_of(self.function, self.penalty, self.start)
        if smoothings is None:
            return None
        end = kinks.narrowed(smoothings, self.penalty, first.point, first.history.value[0])
        if not end.is_close:
            return None
        iterate = Iterate(end.point, self.test.value(end.point), self.test.sample(end.point).gradient)
        self._show(iterate)
        # A small gap does not tell a minimum from an asymptote, a plateau or a saddle.
        found = Solution(end.point, iterate.value, stacked([iterate]))
        verdict = self.test.verdict(found)
        is_lowest = verdict.least >= found.value - end.allowed
        if not (is_lowest and (verdict.passed or verdict.finding in _EXPECTED_AT_KINKS)):
            return None
        return replace(found, converged=True, flat=verdict.finding is Finding.FLAT)

    def _undefined_at(self, start: np.ndarray) -> Solution:
        iterate = Iterate(start, self.test.value(start), np.nan * start)
        found = Solution(start, iterate.value, stacked([iterate]))
        return found.failing(Status.NO_PROGRESS, "The objective's gradient is not finite at the result.")

    def _show(self, iterate: Iterate) -> None:
        if self.watch is not None:
            self.watch.see(iterate)


def _stretch(
    descent: DampedNewton, state: DampedNewtonState, limit: Integer
) -> tuple[DampedNewtonState, Array]:
    return descent.run(state, limit, _capacity(descent.start))


def _capacity(point: Array) -> int:
    """The most moves in a stretch, with the start."""
    return min(CHECK_EVERY + 1, max(_STRETCH_CELLS // len(point), 1))

"""Record a descent on a function, and end it where more steps would be wasted."""

from typing import Any

import numpy as np

from jaxreg.backend import EPS
from jaxreg.objectives.rewriting import PIECEWISE
from jaxreg.solvers.base import STALLED, Iterate, Method, Solution, Status, stacked
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.certify.local.verdict import FAILURES, Finding
from jaxreg.solvers.newton_step import NewtonState

_HISTORY_CELLS = 2**24
_CHECK_EVERY = 50  # Steps.
# Growth beyond these, over the start's size, is divergence. A little more would overflow in products.
_MOST_VALUE, _MOST_PARAMETER = 1e100, 1e50
_EXTRAPOLATIONS = 1e6, 1e30  # Of the latest move. No bounded objective keeps a tenth of its slope so far.
_CRAWLING = 1e-4  # A check's gain, as a share of the value or of all gains, at which a kink is suspected.
_KINK_STEPS = 8  # It is sought within so many of the last step's lengths.
_KINK_EXCESS = 1e3  # There the slope changes this many times more than the Hessian predicts,
_KINK_SHARE, _BISECTIONS = 0.01, 40  # and this share of that change lies within 1e-12 of the interval.
_KINKED = (
    "The objective has a kink near the result, as abs and maximum do, and Newton's method makes no headway "
    "there. Smooth it, or use fit or fit_curve, which handle kinked losses exactly."
)


class Monitor:
    """A `Method` that takes another's steps."""

    def __init__(self, method: Method, test: FunctionTest, first: Iterate) -> None:
        self.method, self.test, self.first = method, test, first
        self.ending: tuple[Status, str] | None = None
        """How it ended the run, if it did."""
        self._rows, self._moves, self._stride = [(0, first)], 0, 1
        self._checked, self._tested_at = first, 0

    def step(self, state: NewtonState, evaluation: Any) -> NewtonState:
        state = self.method.step(state, evaluation)
        if state.moved:
            self._record(Iterate(state.point, state.at.value, state.at.gradient))
        self.ending = self._divergence(state)
        if self.ending is None and state.count % _CHECK_EVERY == 0:
            self.ending = self._lack_of_progress(state)
        return state if self.ending is None else state._replace(status=STALLED)

    def solution(self, point: np.ndarray) -> Solution:
        """The run so far, which ends at this point."""
        at = self.test.sample(point)
        if not np.array_equal(point, self._rows[-1][1].point):
            self._record(Iterate(point, at.value, at.gradient))
        steps, iterates = zip(*self._rows, strict=True)
        return Solution(point, at.value, stacked(iterates), steps=np.array(steps))

    def _record(self, iterate: Iterate) -> None:
        """Keep the last point, and of the others every second one each time that they fill the memory."""
        if self._moves % self._stride:
            self._rows.pop()
        self._moves += 1
        self._rows.append((self._moves, iterate))
        count = len(self._rows)
        if count % 2 and count > max(_HISTORY_CELLS / len(iterate.point), 4):
            self._rows, self._stride = self._rows[::2], 2 * self._stride

    def _divergence(self, state: NewtonState) -> tuple[Status, str] | None:
        if state.at.value < -_MOST_VALUE * (1 + abs(self.first.value)):
            return FAILURES[Finding.UNBOUNDED]
        is_far = abs(state.point).max() > _MOST_PARAMETER * (1 + abs(self.first.point).max())
        # An early step may overshoot that far, and come back.
        return FAILURES[Finding.ASYMPTOTE] if is_far and state.count > 3 * _CHECK_EVERY else None

    def _lack_of_progress(self, state: NewtonState) -> tuple[Status, str] | None:
        """From the move and the gain since the last check."""
        point, value = state.point, state.at.value
        move, gain = point - self._checked.point, self._checked.value - value
        all_gains = self.first.value - value
        self._checked = Iterate(point, value, state.at.gradient)

        def decrease(multiple: float) -> float:
            return value - self.test.sample(point + multiple * move).value

        slope = decrease(1)
        if slope > 0 and all(decrease(multiple) > slope * multiple / 10 for multiple in _EXTRAPOLATIONS):
            return FAILURES[Finding.UNBOUNDED]
        if gain <= _CRAWLING * min(abs(value), all_gains) and self._straddles_kink():
            return Status.NO_PROGRESS, _KINKED
        if gain <= state.at.rounding + EPS * all_gains and (not move.any() or self._is_receding(state)):
            return Status.STOPPED, ""
        return None

    def _is_receding(self, state: NewtonState) -> bool:
        """Under a large constant, steps that gain nothing visible may still be on their way to a minimum."""
        if state.count < 2 * self._tested_at:
            return False
        self._tested_at = state.count
        return self.test.verdict(self.solution(state.point)).finding in (Finding.ASYMPTOTE, Finding.PLATEAU)

    def _straddles_kink(self) -> bool:
        """Whether the slope jumps near the last step. Under bisection, a smooth function's change shrinks."""
        if not self.test.derivatives.function.primitives & PIECEWISE:
            return False
        points = [iterate.point for _, iterate in self._rows[-2:]]
        point, move = points[-1], _KINK_STEPS * (points[-1] - points[0])

        def slope(share: float) -> float:
            at = self.test.sample(point + share * move)
            return at.gradient @ move if np.isfinite(at.value) else np.nan

        low, high = -1.0, 1.0
        low_slope, high_slope = slope(low), slope(high)
        whole_change = high_slope - low_slope
        if not whole_change > _KINK_EXCESS * abs(move @ self.test.sample(point, move).product):
            return False
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            middle_slope = slope(middle)
            if middle_slope - low_slope > high_slope - middle_slope:
                high, high_slope = middle, middle_slope
            else:
                low, low_slope = middle, middle_slope
        return high_slope - low_slope > _KINK_SHARE * whole_change

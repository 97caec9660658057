"""Record a descent on a function, and end it where more steps would be wasted."""

import numpy as np

from jaxreg.backend import EPS
from jaxreg.objectives.derivatives import rounding
from jaxreg.objectives.rewriting import PIECEWISE
from jaxreg.solvers.base import Iterate, Solution, Status, stacked
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.certify.local.verdict import FAILURES, Finding

CHECK_EVERY = 50
"""Steps."""
_HISTORY_CELLS = 2**24
# Growth beyond these, over the start's size, is divergence. A little more would overflow in products.
_MOST_VALUE, _MOST_PARAMETER = 1e100, 1e50
_EXTRAPOLATIONS = 1e6, 1e30  # Of the latest move. No bounded objective keeps a tenth of its slope so far.
_CRAWLING = 1e-4  # A check's gain, as a share of the value or of all gains, at which a kink is suspected.
_KINK_STEPS = 8  # It is sought within so many of the last step's lengths.
_KINK_EXCESS = 1e3  # There the slope changes this many times more than the Hessian predicts,
_KINK_SHARE, _BISECTIONS = 0.01, 40  # and this share of that change lies within 1e-12 of the interval.
_KINKED = (
    "The objective has a kink near the result, as abs and maximum do, and no minimum could be confirmed "
    "there. With many parameters, pass such terms as penalty=, or smooth them."
)


class Monitor:
    """It sees a descent's moves, a stretch at a time. The first is the start."""

    def __init__(self, test: FunctionTest) -> None:
        self.test, self.moves = test, -1
        self._kept: list[Iterate] = []
        """The moves whose numbers the stride divides."""
        self._stride, self._tested_at = 1, 0

    def record(self, iterates: Iterate) -> None:
        """Keep every second move each time that they fill the memory."""
        first, count = self.moves + 1, len(iterates.value)
        if not count:
            return
        if first == 0:
            self.first = self.last = self._checked = _rows(iterates, 0)
        self._before = _rows(iterates, -2) if count > 1 else self.last
        self.last = _rows(iterates, -1)
        self.moves += count
        kept = _rows(iterates, slice(-first % self._stride, None, self._stride))
        self._kept.append(Iterate(*map(np.array, kept)))
        if self.moves // self._stride > max(_HISTORY_CELLS / len(self.last.point), 4):
            self._kept = [_rows(stacked(self._kept), slice(None, None, 2))]
            self._stride *= 2

    def ending(self, count: int) -> tuple[Status, str] | None:
        """How the run should end after this many trials, if it should."""
        if self.last.value < -_MOST_VALUE * (1 + abs(self.first.value)):
            return FAILURES[Finding.UNBOUNDED]
        # An early step may overshoot that far, and come back.
        is_far = abs(self.last.point).max() > _MOST_PARAMETER * (1 + abs(self.first.point).max())
        if is_far and count > 3 * CHECK_EVERY:
            return FAILURES[Finding.ASYMPTOTE]
        return self._lack_of_progress(count) if count and count % CHECK_EVERY == 0 else None

    def solution(self) -> Solution:
        """The run so far."""
        kept, steps = self._kept, np.arange(0, self.moves + 1, self._stride)
        if steps[-1] != self.moves:
            kept, steps = [*kept, self.last], np.append(steps, self.moves)
        history = kept[0] if len(kept) == 1 else stacked(kept)
        return Solution(self.last.point, self.last.value, history, steps=steps)

    def _lack_of_progress(self, count: int) -> tuple[Status, str] | None:
        """From the move and the gain since the last check."""
        point, value, _ = self.last
        move, gain = point - self._checked.point, self._checked.value - value
        all_gains = self.first.value - value
        self._checked = self.last

        def decrease(multiple: float) -> float:
            return value - self.test.value(point + multiple * move)

        slope = decrease(1)
        if slope > 0 and all(decrease(multiple) > slope * multiple / 10 for multiple in _EXTRAPOLATIONS):
            return FAILURES[Finding.UNBOUNDED]
        if gain <= _CRAWLING * min(abs(value), all_gains) and self._straddles_kink():
            return Status.NO_PROGRESS, _KINKED
        if gain <= rounding(*self.last) + EPS * all_gains and (not move.any() or self._is_receding(count)):
            return Status.STOPPED, ""
        return None

    def _is_receding(self, count: int) -> bool:
        """Under a large constant, steps that gain nothing visible may still be on their way to a minimum."""
        if count < 2 * self._tested_at:
            return False
        self._tested_at = count
        return self.test.verdict(self.solution()).finding in (Finding.ASYMPTOTE, Finding.PLATEAU)

    def _straddles_kink(self) -> bool:
        """Whether the slope jumps near the last step. Under bisection, a smooth function's change shrinks."""
        derivatives = self.test.derivatives
        if not derivatives.function.primitives & PIECEWISE:
            return False
        point, move = self.last.point, _KINK_STEPS * (self.last.point - self._before.point)

        def slope(share: float) -> float:
            value, gradient = derivatives.value_and_gradient(np.clip(point + share * move, *derivatives.box))
            return gradient @ move if np.isfinite(value) else np.nan

        low, high = -1.0, 1.0
        low_slope, high_slope = slope(low), slope(high)
        whole_change = high_slope - low_slope
        if not whole_change > _KINK_EXCESS * abs(move @ derivatives.hessian_times(point, move)):
            return False
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            middle_slope = slope(middle)
            if middle_slope - low_slope > high_slope - middle_slope:
                high, high_slope = middle, middle_slope
            else:
                low, low_slope = middle, middle_slope
        return high_slope - low_slope > _KINK_SHARE * whole_change


def _rows(iterates: Iterate, chosen: int | slice) -> Iterate:
    return Iterate(*(part[chosen] for part in iterates))

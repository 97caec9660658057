"""A user's callback and time limit, which see each step of a run and may end it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg import progress
from jaxreg.solvers.base import Iterate, Solution, Status, stacked
from jaxreg.tracing import running_seconds

_SHARE_OF_TIME = 0.05  # Of the limit, that one compiled stretch of steps should take.
_MOST_GROWTH = 4  # Of a stretch's length, since a step may come to cost more.
_KEPT_CELLS = 2**24


class UserWatch:
    """The clock starts with it, and stands still while JAX compiles."""

    def __init__(
        self, callback: Callable[[int, np.ndarray, float], object] | None, max_seconds: float | None
    ) -> None:
        self.callback, self.max_seconds = callback, max_seconds
        self.is_over = False
        self._began = self._last_look = running_seconds()
        self._stretch, self._steps = 1, -1
        self._seen: list[tuple[int, Iterate]] = []

    def run(self, solve: Callable[[], Solution], start: Iterate, takes_lowest: bool) -> Solution:
        """The solver's solution or, if it is stopped, the lowest or the last point that it had reached."""
        self._steps, self._seen = 0, [(0, start)]
        try:
            with progress.time_limit(self._is_late):
                return solve()
        except progress.OutOfTimeError:
            status = Status.STEP_LIMIT
            message = f"It had not converged when its {self.max_seconds:g} s ran out."
        except StopIteration:
            status, message = Status.FIXED_LENGTH, "The callback stopped it."
        self.is_over = True
        steps, iterates = zip(*self._seen, strict=True)
        best = min(reversed(iterates), key=lambda iterate: iterate.value) if takes_lowest else iterates[-1]
        found = Solution(best.point, best.value, stacked(iterates), steps=np.array(steps))
        return replace(found, status=status, message=f"{message} The result is its best point.")

    def see(self, iterate: Iterate) -> None:
        """One step."""
        if np.array_equal(iterate.point, self._seen[-1][1].point):
            return
        self._steps += 1
        if len(self._seen) * len(iterate.point) > _KEPT_CELLS:
            self._seen = self._seen[::2]
        self._seen.append((self._steps, iterate))
        reply = self.callback and self.callback(self._steps, iterate.point, iterate.value)
        # A callback that only logs may return anything, such as the count of characters written.
        if reply is True or (getattr(reply, "dtype", None) == np.bool_ and bool(reply)):
            raise StopIteration

    def stretch(self) -> int:
        """How many trials may run before it looks again."""
        progress.check_time()
        if self.callback is not None or self.max_seconds is None:
            return 1
        now = running_seconds()
        growth = min(_SHARE_OF_TIME * self.max_seconds / max(now - self._last_look, 1e-9), _MOST_GROWTH)
        self._stretch = int(np.clip(self._stretch * growth, 1, 1 + self._steps))
        self._last_look = now
        return self._stretch

    def _is_late(self) -> bool:
        return self.max_seconds is not None and running_seconds() - self._began > self.max_seconds

"""How many steps a compiled loop takes before the host sees Ctrl-C and moves the progress bar."""

import time

_STRETCH_SECONDS = 0.2
_MOST_GROWTH = 8  # A short stretch is mostly overhead, so its time says little about a long one's.


class Pace:
    """`length` follows the time that the steps take."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._began = time.perf_counter()

    def took(self, steps: int) -> None:
        """Note that so many steps were made since the last call."""
        now = time.perf_counter()
        affordable = steps * _STRETCH_SECONDS / max(now - self._began, 1e-9)
        self.length = max(1, int(min(affordable, _MOST_GROWTH * self.length)))
        self._began = now

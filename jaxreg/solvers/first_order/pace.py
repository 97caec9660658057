"""How many steps a compiled loop takes before the host sees Ctrl-C and moves the progress bar."""

from jaxreg.tracing import running_seconds

_STRETCH_SECONDS = 0.2
_MOST_GROWTH = 64  # A few steps may have been quicker than most, as where a line search ends at once.


class Pace:
    """`length` follows the time that the steps take."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._began = running_seconds()

    def took(self, steps: int) -> None:
        """Note that so many steps were made since the last call."""
        now = running_seconds()
        affordable = steps * _STRETCH_SECONDS / max(now - self._began, 1e-9)
        self.length = max(1, int(min(affordable, _MOST_GROWTH * self.length)))
        self._began = now

"""How long work is going: a progress bar that appears only after a while, and a limit on its time."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DELAY_SECONDS = 1.0


class _Bar:
    def __init__(self, wanted: bool | None) -> None:
        self.due = time.perf_counter() + (0 if wanted else DELAY_SECONDS)
        self.wanted = wanted
        self.label = ""
        self.tqdm: Any = None

    def show(self, label: str, done: int, total: int | None) -> None:
        if self.wanted is False or time.perf_counter() < self.due:
            return
        if self.tqdm is None:
            from tqdm import tqdm

            # `disable=None` means "only on a terminal", and a notebook's output is not one.
            shown = self.wanted or "ipykernel" in sys.modules
            self.tqdm = tqdm(desc=label, total=total, leave=False, disable=False if shown else None)
        if label != self.label or done < self.tqdm.n:
            self.label = label
            self.tqdm.set_description(label, refresh=False)
            self.tqdm.total = total
            self.tqdm.reset()
        self.tqdm.update(done - self.tqdm.n)


_current: ContextVar[_Bar | None] = ContextVar("progress", default=None)


@contextmanager
def showing(progress: bool | None) -> Iterator[None]:
    """Let `report` draw: always (True), never (False), or on long work in a terminal or notebook (None).

    None also keeps silent inside work that asked for silence.
    """
    outer = _current.get()
    bar = _Bar(False if progress is None and outer is not None and outer.wanted is False else progress)
    token = _current.set(bar)
    try:
        yield
    finally:
        _current.reset(token)
        if bar.tqdm is not None:
            bar.tqdm.close()


def report(label: str, done: int, total: int | None = None) -> None:
    """Say how far the current piece of work has come."""
    if (bar := _current.get()) is not None:
        bar.show(label, done, total)


class OutOfTimeError(Exception):
    """Raised through a solver, for whoever set the limit to catch."""


_is_late: ContextVar[Callable[[], bool] | None] = ContextVar("is_late", default=None)


@contextmanager
def time_limit(is_late: Callable[[], bool]) -> Iterator[None]:
    """Let `check_time` raise once `is_late()`."""
    token = _is_late.set(is_late)
    try:
        yield
    finally:
        _is_late.reset(token)


def check_time() -> None:
    """Call it before each piece of work that a limit should be able to forestall."""
    if (is_late := _is_late.get()) is not None and is_late():
        raise OutOfTimeError

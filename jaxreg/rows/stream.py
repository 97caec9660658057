"""Rows that arrive in batches, and are read again for each pass."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.host import HostRows

T = TypeVar("T")


class StreamRows(Rows):
    """`open_batches()` gives a fresh iterable of blocks, of any sizes; one is in memory at a time."""

    def __init__(self, open_batches: Callable[[], Iterable[Block]], n_columns: int) -> None:
        self.open_batches, self.n_columns, self.n_rows = open_batches, n_columns, None

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        def results() -> Iterable[T]:
            first = 0
            for batch in self.open_batches():
                yield HostRows(batch._replace(first=first)).reduce(block_fn, *args, merge=merge)
                first += len(batch.y)

        return functools.reduce(merge, results())

"""Rows that arrive in batches, and are read again for each pass."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxreg import progress
from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.host import HostRows, rows_per_block
from jaxreg.rows.placement import placed, rows_of
from jaxreg.rows.reservoir import Reservoir
from jaxreg.rows.staging import SparseStage, Stage
from jaxreg.rows.threads import workers

T = TypeVar("T")


@dataclass(eq=False)
class StreamRows(Rows):
    """A source may reuse its buffers: a batch is copied, or finished with, before the next is asked for."""

    open_batches: Callable[[], Iterable[Block]]
    """Gives a fresh iterable of blocks of any sizes, each numbered by its `first` and `kept`."""
    n_columns: int
    sparse: bool = False
    sampled: bool = False
    """Whether the first pass should draw a `sample`."""
    device: Any = None
    lasting: Callable[[], bool] = bool
    """Whether the batches of the current pass all exist at once, so that none is overwritten."""
    streamed, plain, n_rows = True, False, None

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        with workers() as (submit, cores):
            return functools.reduce(merge, self._results(block_fn, args, merge, submit, cores))

    def _results(
        self, block_fn: Callable[..., T], args: Any, merge: Any, submit: Callable[..., Future[T]], cores: int
    ) -> Iterator[T]:
        def work(rows: HostRows, span: slice) -> T:
            return block_fn(rows.block(span), *args)

        def finished(but: int = 0) -> Iterator[T]:
            while len(waiting) > but:
                yield waiting.popleft().result()

        waiting: deque[Future[T]] = deque()
        size = rows_per_block(self.n_columns)
        for batch, lasts in self._batches(turns=cores + 2):
            rows = rows_of(batch) if self.device is None else placed(rows_of(batch), self.device)
            if isinstance(rows, HostRows):
                # A batch that must be waited for is cut so that all cores end together.
                count, share = len(batch.y), 1 if lasts else cores
                for span in HostRows(batch, -(-count // (share * -(-count // (share * size))))).spans:
                    waiting.append(submit(work, rows, span))
                    yield from finished(but=cores + 1)
            if not (lasts and isinstance(rows, HostRows)):
                yield from finished()
            if not isinstance(rows, HostRows):
                yield rows.reduce(block_fn, *args, merge=merge)
            del batch, rows  # Otherwise two batches would be in memory while the next is made.
        yield from finished()

    def _batches(self, turns: int) -> Iterator[tuple[Block, bool]]:
        width = self.n_columns
        reservoir = Reservoir(width) if self.sampled and not self.sparse and self.sample is None else None
        stage = SparseStage(width) if self.sparse else Stage(rows_per_block(width, copied=True), width, turns)
        for batch, lasts in stage.regrouped(self.open_batches(), self.lasting):
            if reservoir is not None:
                reservoir.offer(batch)
            progress.report("reading rows", batch.first)
            yield batch, lasts
            del batch
        if reservoir is not None:
            self.sample = reservoir.sample()

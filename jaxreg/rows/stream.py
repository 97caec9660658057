"""Rows that arrive in batches, and are read again for each pass."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxreg import progress
from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.host import HostRows
from jaxreg.rows.placement import placed, rows_of
from jaxreg.rows.reservoir import Reservoir
from jaxreg.rows.staging import SparseStage, Stage
from jaxreg.rows.threads import one_blas_thread, workers

T = TypeVar("T")


@dataclass(eq=False)
class StreamRows(Rows):
    """A source may reuse its buffers: a batch is copied, or finished with, before the next is asked for.

    The source runs in the caller's thread. That thread also takes each block for which the others have no
    time, where it lies, so that only the blocks which it hands on need a copy.
    """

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
        with one_blas_thread() as cores, workers(max(cores - 1, 1)) as (submit, helpers):
            results = self._results(block_fn, args, merge, submit, 2 * helpers * (cores > 1))
            return functools.reduce(merge, results)

    def _results(
        self, block_fn: Callable[..., T], args: Any, merge: Any, submit: Callable[..., Future[T]], depth: int
    ) -> Iterator[T]:
        """Each block's result, in order. At most `depth` blocks are with other threads."""
        # With each result goes the memory that its thread reads: "stage", "source", "list", or "" for none.
        waiting: deque[tuple[Future[T], str]] = deque()
        stage = SparseStage(self.n_columns) if self.sparse else Stage(self.n_columns)

        def work(rows: HostRows, span: slice) -> T:
            return block_fn(rows.block(span), *args)

        def finished(borrowed: bool = False) -> Iterator[T]:
            """The results that are ready; with `borrowed`, also all that need the source's memory."""
            while waiting and (
                waiting[0][0].done()
                or len(waiting) > 4 * depth
                or (borrowed and any(place == "source" for _, place in waiting))
            ):
                yield waiting.popleft()[0].result()

        for batch, staged, is_last in self._batches(stage):
            rows = rows_of(batch) if self.device is None else placed(rows_of(batch), self.device)
            if not isinstance(rows, HostRows):
                waiting.append((_done(rows.reduce(block_fn, *args, merge=merge)), ""))
            else:
                rows, lasts = HostRows(batch, stage.size), not staged and self.lasting()
                for left, span in zip(range(len(rows.spans), 0, -1), rows.spans, strict=True):
                    yield from finished()
                    if is_last or sum(bool(place) for _, place in waiting) >= depth:
                        waiting.append((_done(work(rows, span)), ""))
                    elif lasts or left > depth:
                        waiting.append((submit(work, rows, span), "list" if lasts else "source"))
                    else:
                        own = rows if staged else HostRows(stage.copy(batch, span), stage.size)
                        waiting.append((submit(work, own, own.spans[0]), "stage"))
                        stage.spare(sum(place == "stage" for _, place in waiting))
            yield from finished(borrowed=True)
            del batch, rows  # Otherwise two batches would be in memory while the next is made.
        yield from (future.result() for future, _ in waiting)

    def _batches(self, stage: Stage) -> Iterator[tuple[Block, bool, bool]]:
        """Batches of a useful size; whether each lies in the stage, and whether it is known to be last."""
        drawing = self.sampled and not self.sparse and self.sample is None
        reservoir = Reservoir(self.n_columns) if drawing else None

        def noted(batch: Block, staged: bool, is_last: bool = False) -> tuple[Block, bool, bool]:
            if reservoir is not None:
                reservoir.offer(batch)
            progress.report("reading rows", batch.first)
            return batch, staged, is_last

        for batch in self.open_batches():
            is_small = stage.takes(batch)
            for block in stage.joined(batch) if is_small else stage.flushed():
                yield noted(block, True)
            if not is_small:
                yield noted(batch, False)
            del batch
        yield from (noted(block, True, is_last=True) for block in stage.flushed())
        if reservoir is not None:
            self.sample = reservoir.sample


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future

"""Rows that arrive in batches, and are read again for each pass."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from jaxreg import progress
from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.host import HostRows, joined
from jaxreg.rows.placement import placed, rows_of
from jaxreg.rows.shards import Shards
from jaxreg.rows.sparse import SparseMatrix, block_rows, stacked
from jaxreg.rows.threads import workers

T = TypeVar("T")

_FEW_ROWS = 4096  # Smaller batches are joined, since a block has a fixed cost.
_COPIED_CELLS = 2**20  # A larger batch keeps all cores busy by itself, so the next can wait for it.
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**16, 2**24


class StreamRows(Rows):
    """`open_batches()` gives a fresh iterable of blocks of any sizes, each numbered by its `first` and `kept`.

    A source may reuse its buffers: a batch is either copied or finished with before the next is asked for.
    """

    streamed, plain = True, False

    def __init__(
        self,
        open_batches: Callable[[], Iterable[Block]],
        n_columns: int,
        sparse: bool = False,
        sampled: bool = False,
        device: Any = None,
    ) -> None:
        self.open_batches, self.n_columns, self.n_rows = open_batches, n_columns, None
        self.sparse, self.sampled, self.device = sparse, sampled and not sparse, device

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        with workers(64) as (submit, cores):
            results = self._results(block_fn, args, merge, submit, cores)
            total = next(results)
            for result in results:
                total = merge(total, result)
        return total

    def _results(
        self, block_fn: Callable[..., T], args: Any, merge: Any, submit: Callable[..., Future[T]], cores: int
    ) -> Iterator[T]:
        def work(rows: HostRows, span: slice) -> T:
            return block_fn(rows.block(span), *args)

        waiting: deque[Future[T]] = deque()
        reservoir = Reservoir(self.n_columns) if self.sampled and self.sample is None else None
        for batch, is_copy in self._regrouped():
            if reservoir is not None:
                reservoir.offer(batch)
            rows = rows_of(batch) if self.device is None else placed(rows_of(batch), self.device)
            if isinstance(rows, HostRows):
                for span in rows.spans:
                    waiting.append(submit(work, rows, span))
                    if len(waiting) > 2 * cores:
                        yield waiting.popleft().result()
            while waiting and not (is_copy and isinstance(rows, HostRows)):
                yield waiting.popleft().result()
            if not isinstance(rows, HostRows):
                yield rows.reduce(block_fn, *args, merge=merge)
            progress.report("reading rows", batch.first)
            del batch, rows  # Otherwise two batches would be in memory while the next is made.
        while waiting:
            yield waiting.popleft().result()
        if reservoir is not None:
            self.sample = reservoir.sample()

    def _regrouped(self) -> Iterator[tuple[Block, bool]]:
        """Batches of a useful size, and whether each is our own copy."""
        least, staged, count = block_rows(self.n_columns) // 2 if self.sparse else _FEW_ROWS, [], 0
        for batch in self.open_batches():
            large = not self.sparse and len(batch.y) * self.n_columns > _COPIED_CELLS
            as_it_is = large or isinstance(batch.x, Shards)
            if not as_it_is:
                staged.append(self._copy(batch))
                count += len(batch.y)
            if staged and (as_it_is or count >= least or count * self.n_columns > self._most_staged):
                yield _in_sequence(staged), True
                staged, count = [], 0
            if as_it_is:
                yield batch, False
            del batch
        if staged:
            yield _in_sequence(staged), True

    @property
    def _most_staged(self) -> float:
        return np.inf if self.sparse else 4 * _COPIED_CELLS

    def _copy(self, batch: Block) -> Block:
        y, weight, offset = (None if part is None else np.array(part, np.float64) for part in batch[1:4])
        x = SparseMatrix.copied(batch.x) if self.sparse else np.array(batch.x, np.float64)
        return Block(x, y, weight, offset, *batch[4:])


def _in_sequence(batches: list[Block]) -> Block:
    """Consecutive batches as one, with each row still at its position."""
    if len(batches) == 1:
        return batches[0]
    first, kept = batches[0].first, None
    if any(b.kept is not None for b in batches) or any(
        a.first + len(a.y) != b.first for a, b in itertools.pairwise(batches)
    ):
        kept = np.concatenate([batch.position(np.arange(len(batch.y))) for batch in batches]) - first
    if not isinstance(batches[0].x, SparseMatrix):
        return joined(batches)._replace(first=first, kept=kept)
    vectors = joined([batch._replace(x=batch.y) for batch in batches])
    return vectors._replace(x=stacked([batch.x for batch in batches]), first=first, kept=kept)


class Lottery:
    """Gives rows uniform keys, of which those below `rate` are an even sample of all rows so far.

    The rate only falls, so no row needs a key above it, and a batch costs time for its winners alone.
    """

    def __init__(self, size: int) -> None:
        self.size, self.seen, self.random = size, 0, np.random.default_rng(0)

    @property
    def rate(self) -> float:
        return min(self.size / max(self.seen, 1), 1.0)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The winners among this many more rows, in order, and their keys."""
        self.seen += count
        winners = self.random.choice(count, self.random.binomial(count, self.rate), replace=False)
        return np.sort(winners), self.rate * self.random.random(len(winners))


class Reservoir:
    """An even sample of a stream of unknown length, in bounded memory."""

    def __init__(self, n_columns: int) -> None:
        self.lottery = Lottery(min(_SAMPLE_ROWS, _SAMPLE_CELLS // (n_columns + 1)))
        self.parts: list[tuple[Block, np.ndarray]] = []
        self.count = 0

    def offer(self, batch: Block) -> None:
        present = None if batch.weight is None else np.flatnonzero(batch.weight)
        rows, keys = self.lottery.draw(len(batch.y if present is None else present))
        if len(rows):
            chosen = batch.take(rows if present is None else present[rows])
            self.parts.append((chosen._replace(x=np.asarray(chosen.x, np.float64)), keys))
            self.count += len(rows)
        if self.count > 1.5 * self.lottery.size:
            self.sample()

    def sample(self) -> Block:
        chosen = [(block, keys, np.flatnonzero(keys < self.lottery.rate)) for block, keys in self.parts]
        sample = joined([block.take(rows) for block, _, rows in chosen])
        self.parts = [(sample, np.concatenate([keys[rows] for _, keys, rows in chosen]))]
        self.count = len(sample.y)
        return sample

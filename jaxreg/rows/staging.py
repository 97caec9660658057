"""Join a stream's small batches into blocks, since a block has a fixed cost."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.rows.base import Block
from jaxreg.rows.host import MIN_ROWS, rows_per_block
from jaxreg.rows.shards import Shards
from jaxreg.rows.sparse import SparseMatrix, block_rows, stacked

_STAGED_CELLS = 600_000  # Several such blocks, with their centred copies, share the cache.
_LARGE_CELLS = 2**18  # From here, a block's fixed cost is less than that of copying it.


class Stage:
    """Copies rows into a block, whose memory the next block takes over, since fresh memory is slow."""

    def __init__(self, n_columns: int) -> None:
        self.size = min(rows_per_block(n_columns), max(_STAGED_CELLS // max(n_columns, 1), MIN_ROWS))
        self.n_columns, self.count = n_columns, 0
        self.buffers: deque[Any] = deque([None])
        self.places: list[tuple[int, Any, int]] = []
        """Each part's `first`, `kept` and length."""

    def takes(self, batch: Block) -> bool:
        """Whether a batch is better joined with others than worked on as it is."""
        return len(batch.y) * (self.n_columns + 1) < _LARGE_CELLS and not isinstance(batch.x, Shards)

    def joined(self, batch: Block) -> Iterator[Block]:
        """Copy a batch, and yield the block that it does not fit into."""
        count = len(batch.y)
        if self.count + count > self.size:
            yield from self.flushed()
        if count <= self.size:
            self._append(batch)
            return
        for start in range(0, count, self.size):
            yield from self.joined(batch.run(slice(start, start + self.size)))

    def copy(self, batch: Block, span: slice) -> Block:
        """At most `size` rows of a batch, as a block of their own."""
        self._append(batch.run(span))
        (block,) = self.flushed()
        return block

    def spare(self, count: int) -> None:
        """Leave the last block as it is. Of the blocks so left, the last `count` are still in use."""
        self.buffers.appendleft(self.buffers.pop() if len(self.buffers) > count else None)

    def flushed(self) -> Iterator[Block]:
        """The rows so far, if there are any."""
        if not self.count:
            return
        first, kept = self.places[0][0], None
        last, _, length = self.places[-1]
        if last + length - first != self.count or any(own is not None for _, own, _ in self.places):
            runs = [start + (np.arange(length) if own is None else own) for start, own, length in self.places]
            kept = np.concatenate(runs) - first
        x, y, weight, offset = self._arrays()
        self.places, self.count = [], 0
        yield Block(x, y, weight, offset, first, kept)

    def _append(self, part: Block) -> None:
        self._store(part)
        self.places.append((part.first, part.kept, len(part.y)))
        self.count += len(part.y)

    def _store(self, part: Block) -> None:
        arrays, span = (np.asarray(part.x), *part[1:4]), slice(self.count, self.count + len(part.y))
        if self.buffers[0] is None:
            # Like the batch in memory order too: a frame's columns would be slow to transpose.
            self.buffers[0] = [
                None if own is None else np.empty_like(own, np.float64, shape=(self.size, *own.shape[1:]))
                for own in arrays
            ]
        for buffer, own in zip(self.buffers[0], arrays, strict=True):
            if buffer is not None:
                buffer[span] = own

    def _arrays(self) -> list[Any]:
        return [None if buffer is None else buffer[: self.count] for buffer in self.buffers[0]]


class SparseStage(Stage):
    """Takes batches of any size, and keeps their zeros out."""

    def __init__(self, n_columns: int) -> None:
        super().__init__(n_columns)
        self.size = block_rows(n_columns) // 2
        self.parts: list[list[Any]] = []

    def takes(self, batch: Block) -> bool:
        return True

    def joined(self, batch: Block) -> Iterator[Block]:
        self._append(batch)
        if self.count >= self.size:
            yield from self.flushed()

    def _store(self, part: Block) -> None:
        vectors = [None if own is None else np.array(own, np.float64) for own in part[1:4]]
        self.parts.append([SparseMatrix.copied(part.x), *vectors])

    def _arrays(self) -> list[Any]:
        matrices, *vectors = zip(*self.parts, strict=True)
        self.parts = []
        return [
            stacked(list(matrices)),
            *(None if own[0] is None else np.concatenate(own) for own in vectors),
        ]

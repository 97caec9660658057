"""Join a stream's small batches into blocks, since a block has a fixed cost."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxreg.rows.base import Block
from jaxreg.rows.host import BLOCK_SIZES, joined
from jaxreg.rows.shards import Shards
from jaxreg.rows.sparse import SparseMatrix, block_rows, stacked

_COPIED_CELLS = 2**18  # A larger batch keeps the cores busy by itself, so the next can wait for it.


class Stage:
    """Copies small batches into blocks. The blocks' memory is used in turn, since fresh memory is slow."""

    def __init__(self, size: int, n_columns: int, turns: int) -> None:
        self.size, self.n_columns, self.count = size, n_columns, 0
        self.buffers = deque(np.empty((size, n_columns)) for _ in range(turns))
        self.parts: list[Block] = []

    def regrouped(
        self, batches: Iterable[Block], lasting: Callable[[], bool]
    ) -> Iterator[tuple[Block, bool]]:
        """Batches of a useful size, and whether each will stay as it is when the next is asked for."""
        for batch in batches:
            if self._is_large(batch, lasting()):
                yield from self._flushed()
                yield batch, lasting()
            else:
                yield from self._staged(batch)
            del batch
        yield from self._flushed()

    def _is_large(self, batch: Block, lasting: bool) -> bool:
        enough = len(batch.y) >= BLOCK_SIZES[1] if lasting else len(batch.y) * self.n_columns > _COPIED_CELLS
        return enough or isinstance(batch.x, Shards)

    def _staged(self, batch: Block) -> Iterator[tuple[Block, bool]]:
        start = 0
        while start < len(batch.y):
            span = slice(start, start := start + self.size - self.count)
            part = batch.run(span, np.asarray)
            self.buffers[0][self.count : self.count + len(part.y)] = part.x
            self._note(part)
            if self.count == self.size:
                yield from self._flushed()

    def _note(self, part: Block) -> None:
        """Keep all of a part but its columns."""
        y, weight, offset = (None if vector is None else np.array(vector, np.float64) for vector in part[1:4])
        self.parts += [Block(np.empty(0), y, weight, offset, *part[4:])] * bool(len(part.y))
        self.count += len(part.y)

    def _columns(self) -> Any:
        self.buffers.rotate(-1)
        return self.buffers[-1][: self.count]

    def _flushed(self) -> Iterator[tuple[Block, bool]]:
        if parts := self.parts:
            first, kept = parts[0].first, None
            if parts[-1].first + len(parts[-1].y) - first != self.count or any(
                p.kept is not None for p in parts
            ):
                kept = np.concatenate([part.position(np.arange(len(part.y))) for part in parts]) - first
            block = joined(parts)._replace(x=self._columns(), first=first, kept=kept)
            self.parts, self.count = [], 0
            yield block, True


class SparseStage(Stage):
    def __init__(self, n_columns: int) -> None:
        super().__init__(block_rows(n_columns) // 2, n_columns, 0)
        self.matrices: list[SparseMatrix] = []

    def _is_large(self, batch: Block, lasting: bool) -> bool:
        return False

    def _staged(self, batch: Block) -> Iterator[tuple[Block, bool]]:
        self.matrices.append(SparseMatrix.copied(batch.x))
        self._note(batch)
        if self.count >= self.size:
            yield from self._flushed()

    def _columns(self) -> Any:
        matrices, self.matrices = self.matrices, []
        return stacked(matrices)

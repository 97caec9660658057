"""Rows held in NumPy arrays, of any real dtype and memory order."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxreg import progress
from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.threads import parallel_map

T = TypeVar("T")

BLOCK_SIZES = (1024, 4096, 16384, 65536)
"""The loss is compiled for these numbers of rows, and blocks aim to fill one of them."""
_BLOCK_CELLS = 1_400_000


class HostRows(Rows):
    """Blocks are views where the arrays are float64, and are converted one at a time otherwise."""

    n_rows: int

    def __init__(self, data: Block) -> None:
        self.data = data
        self.n_rows, self.n_columns = data.x.shape
        count = -(-self.n_rows // self._block_rows())
        edges = [self.n_rows * i // count for i in range(count + 1)]
        self._spans = [slice(*edges[i : i + 2]) for i in range(count)]
        if data.weight is not None:
            self._spans = [span for span in self._spans if data.weight[span].any()]

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        if len(self._spans) == 1:
            return block_fn(self._block(self._spans[0]), *args)
        with parallel_map(lambda span: block_fn(self._block(span), *args), self._spans) as results:
            total = next(results)
            for span, result in zip(self._spans[1:], results, strict=True):
                total = merge(total, result)
                progress.report("reading rows", span.stop, self.n_rows)
        return total

    def _block(self, span: slice) -> Block:
        x, y, weight, offset = [
            None if part is None else part[span].astype(np.float64, copy=False) for part in self.data[:4]
        ]
        block = Block(x, y, weight, offset, self.data.first + span.start)
        return block if weight is None or weight.all() else block.take(np.flatnonzero(weight))

    def _block_rows(self) -> int:
        fitting = _BLOCK_CELLS // max(self.n_columns, 1)
        if self.n_columns > self.n_rows:
            return max(fitting // 2, 16)
        # A block must cost far more to work on than to hand out and merge, yet be a small part of large data.
        most = max(4096, min(fitting // 4, 16384), min(fitting, self.n_rows // 12))
        return max(size for size in BLOCK_SIZES if size <= most)


def collect(rows: Rows, pick: Callable[..., Block] = lambda block: block, *args: Any) -> Block:
    """What `pick(block, *args)` keeps of each block, joined in memory."""
    return joined(rows.reduce(lambda block, *a: [pick(block, *a)], *args, merge=operator.add))


def joined(blocks: list[Block]) -> Block:
    """One block with the rows of all."""
    if len(blocks) == 1:
        return Block(*blocks[0][:4])
    parts = zip(*(block[:4] for block in blocks), strict=True)
    x, y, weight, offset = (None if part[0] is None else np.concatenate(part) for part in parts)
    return Block(x, y, weight, offset)

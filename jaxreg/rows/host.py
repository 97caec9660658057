"""Rows held in NumPy arrays, of any real dtype and memory order."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreg import progress
from jaxreg.rows.base import Block, Rows, View, add, sparse_safe_if
from jaxreg.rows.threads import parallel_map

T = TypeVar("T")

MIN_ROWS, MAX_ROWS = 4096, 65536
_BLOCK_CELLS = 1_400_000  # About what a core's share of the cache holds.
_FEWEST_BLOCKS = 12  # Blocks grow beyond a third of that only while there are so many.
MAX_GATHERED = 2**28
"""The most cells that are copied into one dense array: 2 GB."""


class HostRows(Rows):
    """Blocks are views where the arrays are float64, and are converted one at a time otherwise."""

    n_rows: int

    def __init__(self, data: Block, most: int | None = None) -> None:
        self.data = data
        self.n_rows, self.n_columns = data.x.shape
        most = most or rows_per_block(self.n_columns, self.n_rows, not isinstance(data.x, np.ndarray))
        self.spans = even_spans(self.n_rows, most)
        if data.weight is not None:
            self.spans = [span for span in self.spans if data.weight[span].any()]

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        return merged(lambda span: block_fn(self.block(span), *args), self.spans, merge)

    def block(self, span: slice) -> Block:
        """The rows of positive weight in one of `spans`."""
        return self.data.run(span, lambda part: part.astype(np.float64, copy=False))


def rows_per_block(n_columns: int, n_rows: float = np.inf, copied: bool = False) -> int:
    """Blocks that are `copied`, or made on demand, must share the cache with their products."""
    fitting = _BLOCK_CELLS // max(n_columns, 1)
    if n_columns > n_rows:
        return max(fitting // 2, 16)
    # A block must cost far more to work on than to hand out and merge, yet be a small part of large data.
    usual = min(fitting // 3, MAX_ROWS // 2)
    large = min(fitting // 3 if copied else fitting, n_rows / _FEWEST_BLOCKS, MAX_ROWS)
    most = max(MIN_ROWS, usual, large)
    if not most < n_rows < np.inf:
        return int(most)
    # An even number of blocks keeps pairs of cores equally busy.
    return math.ceil(n_rows / (2 * math.ceil(n_rows / most / 2)))


def even_spans(count: int, most: int) -> list[slice]:
    """The fewest runs of at most this many rows, as equal as they can be."""
    parts = -(-count // max(most, 1))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def merged(fn: Callable[[Any], T], parts: Sequence[Any], merge: Callable[[T, T], T]) -> T:
    """`fn` of each part, computed on all cores and merged in order."""
    if len(parts) == 1:
        return fn(parts[0])
    with parallel_map(fn, parts) as results:
        total = next(results)
        for done, result in enumerate(results, 2):
            total = merge(total, result)
            progress.report("reading rows", done, len(parts))
    return total


def _all(block: Block) -> Block:
    return block


def collect(rows: Rows, pick: Callable[..., Block] = _all, *args: Any) -> Block:
    """What `pick(block, *args)` keeps of each block, joined as NumPy arrays, which may be the user's own."""
    if pick is _all and type(rows) is HostRows:
        return joined([rows.block(slice(0, rows.n_rows))])
    if rows.plain:
        return joined(rows.reduce(lambda block, *a: [pick(block, *a)], *args, merge=operator.add))

    def copied(block: Block, *args: Any) -> list[Block]:
        # A stream may reuse its buffers. Columns that are held otherwise stay so until all are known to fit.
        kept = pick(block, *args)
        return [jax.tree.map(lambda part: part.copy() if isinstance(part, np.ndarray) else part, kept)]

    def dense(block: Block, *args: Any) -> list[Block]:
        return [kept._replace(x=np.asarray(kept.x)) for kept in copied(block, *args)]

    blocks = rows.reduce(sparse_safe_if(copied, pick) if rows.sparse else dense, *args, merge=_gathered)
    return joined(_gathered(blocks, []))  # A single block meets no merge, and must be checked too.


def _gathered(first: list[Block], second: list[Block]) -> list[Block]:
    """The merge that lists blocks, up to what is safe to hold of rows that were not dense in memory."""
    blocks = first + second
    if sum(len(block.y) for block in blocks) * (blocks[0].x.shape[1] + 2) > MAX_GATHERED:
        raise ValueError(
            f"This would gather over {MAX_GATHERED:,} cells of streamed, sparse or sharded rows into one "
            "dense array. Leave solver out, add a penalty if columns outnumber rows, or pass a NumPy array."
        )
    return blocks


def joined(blocks: list[Block]) -> Block:
    """One block with the rows of all."""
    if len(blocks) == 1:
        return Block(np.asarray(blocks[0].x), *blocks[0][1:4])
    parts = zip(*(block[:4] for block in blocks), strict=True)
    x, y, weight, offset = (None if part[0] is None else np.concatenate(part) for part in parts)
    return Block(x, y, weight, offset)


class ShortBlocks(View):
    """Rows whose blocks are cut to a greatest length, for work that takes much memory per row."""

    def __init__(self, source: Rows, most: int) -> None:
        super().__init__(source)
        self.most, self.sample, self.frozen = most, source.sample, source.frozen

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        def in_parts(block: Block, *args: Any) -> T:
            parts = (block.run(span) for span in even_spans(len(block.y), self.most))
            return reduce(merge, (block_fn(part, *args) for part in parts))

        return self.source.reduce(sparse_safe_if(in_parts, block_fn), *args, merge=merge)

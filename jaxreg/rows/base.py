"""Blocks of rows, and the interface that every source of them implements."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxreg.backend import Array, namespace

T = TypeVar("T")


class Block(NamedTuple):
    """Some rows in floating point. A row of weight zero is absent, or replaced by a harmless one.

    Under a loss of several predictors, `y` may have several columns, and `offset` has one for each predictor.
    """

    x: Any
    """An array, a `Matrix`, or in a block that holds all rows, anything that gives those for a slice."""
    y: Array
    weight: Array | None = None
    offset: Array | None = None
    first: Any = 0
    """The position of the first row among all rows."""
    kept: Array | None = None
    """Each row's distance from `first`, where rows were left out."""

    @property
    def weights(self) -> Array:
        """The weights, or ones."""
        if self.weight is not None:
            return self.weight
        return namespace(self.y).ones_like(self.y if self.y.ndim == 1 else self.y[:, 0])

    @property
    def response(self) -> Array:
        """The target less the offset, as least squares would fit it. Zero where either has columns."""
        if self.y.ndim > 1 or (self.offset is not None and self.offset.ndim > 1):
            return namespace(self.y).zeros_like(self.y, shape=len(self.y))
        return self.y if self.offset is None else self.y - self.offset

    def plus_offset(self, predictions: Array) -> Array:
        """For one predictor, or with a row for each."""
        return predictions if self.offset is None else predictions + self.offset.T

    def position(self, row: Any) -> Any:
        """Where a row of this block stands among all rows."""
        return self.first + (row if self.kept is None else self.kept[row])

    def take(self, rows: Array) -> "Block":
        """The rows with these indices."""
        weight, offset = (None if part is None else part[rows] for part in (self.weight, self.offset))
        return Block(self.x[rows], self.y[rows], weight, offset, self.first, self.position(rows) - self.first)

    def run(self, span: slice, convert: Callable[[Array], Array] = lambda part: part) -> "Block":
        """The rows of positive weight in a span, with each array passed through `convert`."""
        x, y, weight, offset = [None if part is None else convert(part[span]) for part in self[:4]]
        place = (self.first + span.start, None) if self.kept is None else (self.first, self.kept[span])
        block = Block(x, y, weight, offset, *place)
        return block if weight is None or weight.all() else block.take(np.flatnonzero(weight))


def add(a: T, b: T) -> T:
    """The merge that sums two pytrees."""
    return jax.tree.map(operator.add, a, b)


def sparse_safe(fn: T) -> T:
    """Mark a block function that never makes the columns dense, so sparse rows may hand it large blocks."""
    vars(fn)["sparse_safe"] = True
    return fn


def sparse_safe_if(wrapper: T, *wrapped: Any) -> T:
    """Mark a wrapper as `sparse_safe` if the block functions that it calls all are."""
    return sparse_safe(wrapper) if all(map(is_sparse_safe, wrapped)) else wrapper


def traceable(fn: T) -> T:
    """Mark a sparse-safe, module-level block function that can also be traced, and so run on a device."""
    vars(fn)["traceable"] = True
    return sparse_safe(fn)


def is_sparse_safe(fn: Any) -> bool:
    return hasattr(fn, "sparse_safe")


def is_traceable(fn: Any) -> bool:
    return hasattr(fn, "traceable")


class Rows(ABC):
    """A data set that can be read any number of times, block by block.

    Any function of NumPy blocks works on all rows: where they are sparse or on a device, `x` is a `Matrix`.
    The attributes below only tell a solver what is cheap.
    """

    n_columns: int
    n_rows: int | None
    """None for a stream, whose length is known only after a pass."""
    plain = True
    """Whether they are dense and in this host's memory, so that a copy of all is affordable."""
    sparse = False
    streamed = False
    """Whether a pass reads them anew, so that passes count for more than arithmetic."""
    frozen = False
    """Whether a pass is sure to see the rows that the first one saw, or to raise."""
    sample: Block | None = None
    """Rows drawn evenly at random during the first pass, if any were."""

    @abstractmethod
    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        """One pass: `block_fn(block, *args)` for every block, combined in row order by `merge`."""

    @property
    def own(self) -> "Rows":
        """Those that this process holds."""
        return self

    def map(self, transform: Callable[[Block], Block], n_columns: int) -> "Rows":
        """These rows, with each block transformed as it is read."""
        return _Mapped(self, transform, n_columns)


def rows_where(rows: Rows, is_chosen: Callable[[Block], np.ndarray]) -> Rows | None:
    """The rows that `is_chosen` marks in each block, some perhaps more than once; None if there are none."""

    @sparse_safe
    def first(block: Block) -> list[Block]:
        row = np.flatnonzero(is_chosen(block))[:1]
        return [block.take(row)._replace(x=np.asarray(block.x[row]))] if len(row) else []

    stand_ins = rows.reduce(first, merge=lambda a, b: a or b)
    if not stand_ins:
        return None

    @sparse_safe
    def chosen(block: Block) -> Block:
        own = np.flatnonzero(is_chosen(block))
        # Merges cannot take empty blocks, so one without a chosen row repeats another's.
        return block.take(own) if len(own) else stand_ins[0]

    return rows.map(chosen, rows.n_columns)


class OneBlock(Rows):
    """Rows that are one block as they stand."""

    def __init__(self, data: Block) -> None:
        self.data = data
        self.n_rows, self.n_columns = data.x.shape

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        return block_fn(self.data, *args)


class View(Rows):
    """Rows that are read through other rows, at the same costs."""

    def __init__(self, source: Rows) -> None:
        self.source, self.n_rows, self.n_columns = source, source.n_rows, source.n_columns
        self.plain, self.sparse, self.streamed = source.plain, source.sparse, source.streamed


class _Mapped(View):
    def __init__(self, source: Rows, transform: Callable[[Block], Block], n_columns: int) -> None:
        super().__init__(source)
        self.transform, self.n_columns = transform, n_columns
        self.sample = None if source.sample is None else transform(source.sample)

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        def both(block: Block, *args: Any) -> T:
            return block_fn(self.transform(block), *args)

        return self.source.reduce(sparse_safe_if(both, self.transform, block_fn), *args, merge=merge)

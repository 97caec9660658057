"""Blocks of rows, and the interface that every source of them implements."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from jaxreg.backend import Array, namespace

T = TypeVar("T")


class Block(NamedTuple):
    """Some rows in floating point. A row of weight zero is absent, or replaced by a harmless one."""

    x: Array
    y: Array
    weight: Array | None = None
    offset: Array | None = None
    first: int = 0
    """The position of the first row among all rows."""
    kept: Array | None = None
    """Each row's distance from `first`, where rows were left out."""

    @property
    def weights(self) -> Array:
        """The weights, or ones."""
        return namespace(self.y).ones_like(self.y) if self.weight is None else self.weight

    @property
    def response(self) -> Array:
        """The target less the offset."""
        return self.y if self.offset is None else self.y - self.offset

    def position(self, row: Array) -> Array:
        """Where a row of this block stands among all rows."""
        return self.first + (row if self.kept is None else self.kept[row])

    def take(self, rows: Array) -> "Block":
        """The rows with these indices."""
        weight, offset = (None if part is None else part[rows] for part in (self.weight, self.offset))
        return Block(self.x[rows], self.y[rows], weight, offset, self.first, self.position(rows) - self.first)


def add(a: T, b: T) -> T:
    """The merge that sums two pytrees."""
    return jax.tree.map(operator.add, a, b)


class Rows(ABC):
    """A data set that can be read any number of times, block by block."""

    n_columns: int
    n_rows: int | None
    """None for a stream, whose length is known only after a pass."""

    @abstractmethod
    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        """One pass: `block_fn(block, *args)` for every block, combined in row order by `merge`."""

    def map(self, transform: Callable[[Block], Block], n_columns: int) -> "Rows":
        """These rows, with each block transformed as it is read."""
        return _Mapped(self, transform, n_columns)


class _Mapped(Rows):
    def __init__(self, source: Rows, transform: Callable[[Block], Block], n_columns: int) -> None:
        self.source, self.transform = source, transform
        self.n_rows, self.n_columns = source.n_rows, n_columns

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        return self.source.reduce(lambda block, *a: block_fn(self.transform(block), *a), *args, merge=merge)

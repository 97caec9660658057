"""Each row's Hessian in its several predictions: what a row's curvature is to a loss of one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.design.products import Design


class RowHessians(ABC):
    """Like a vector of curvatures, they can be multiplied by the rows' weights, and `abs` gives sizes."""

    @abstractmethod
    def __mul__(self, weights: Array) -> Self: ...

    def __abs__(self) -> Array:
        """The mean size of each row's diagonal entries."""
        return self.diagonal().mean(axis=0)

    @abstractmethod
    def diagonal(self) -> Array:
        """The sizes of the diagonal entries, by predictor and row."""

    @abstractmethod
    def times(self, changes: Array) -> Array:
        """Each row's Hessian times its change in predictions, which may be overwritten."""

    @abstractmethod
    def gram(self, design: Design) -> Array:
        """The Hessian in the parameters: `X' diag(h[k, m]) X` for each pair of predictors, as one matrix."""

    def traces(self) -> Array:
        """Each row's, with its sign. A subclass whose rows can curve down overrides it."""
        return self.diagonal().sum(axis=0)

    def least(self) -> Array:
        """A lower bound on each row's eigenvalues, other than that of a shift which the loss ignores."""
        return -np.inf * np.ones_like(abs(self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseHessians(RowHessians):
    entries: Array
    """By predictor, predictor and row."""

    def __mul__(self, weights: Array) -> "DenseHessians":
        return DenseHessians(self.entries * weights[None, None])

    def diagonal(self) -> Array:
        return abs(namespace(self.entries).einsum("kki->ki", self.entries))

    def traces(self) -> Array:
        return namespace(self.entries).einsum("kki->i", self.entries)

    def times(self, changes: Array) -> Array:
        return namespace(changes).einsum("kmi,mi->ki", self.entries, changes)

    def row(self, k: int) -> Array:
        return self.entries[k]

    def total(self) -> Array:
        return self.entries.sum(axis=-1)

    def gram(self, design: Design) -> Array:
        count = len(self.entries)
        if namespace(self.entries) is np:
            upper = {(k, m): design.gram(self.entries[k, m]) for k in range(count) for m in range(k, count)}
            return np.block([[upper[min(k, m), max(k, m)] for m in range(count)] for k in range(count)])
        blocks = jax.lax.map(jax.vmap(design.gram), self.entries)
        return blocks.transpose(0, 2, 1, 3).reshape(count * blocks.shape[-1], -1)


@dataclass(frozen=True)
class IndexedHessians(RowHessians):
    """Of a loss that depends on only a few of its `count` predictors in each row."""

    entries: np.ndarray
    """By two of those few, and row."""
    places: np.ndarray
    """Which they are, by row along the last axis."""
    count: int

    def __mul__(self, weights: Array) -> "IndexedHessians":
        return IndexedHessians(self.entries * weights, self.places, self.count)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values for each row's few predictors, as values for all."""
        n_rows = values.shape[1]
        cells = self.places * n_rows + np.arange(n_rows)
        return np.bincount(cells.ravel(), values.ravel(), self.count * n_rows).reshape(self.count, n_rows)

    def diagonal(self) -> Array:
        return self.spread(DenseHessians(self.entries).diagonal())

    def times(self, changes: Array) -> Array:
        return self.spread(DenseHessians(self.entries).times(np.take_along_axis(changes, self.places, 0)))

    def row(self, k: int) -> Array:
        return self.spread(DenseHessians(self.entries).times(self.places == k))

    def total(self) -> Array:
        cells = self.places[:, None] * self.count + self.places
        return np.bincount(cells.ravel(), self.entries.ravel(), self.count**2).reshape(self.count, -1)

    def gram(self, design: Design) -> Array:
        return DenseHessians(np.array([self.row(k) for k in range(self.count)])).gram(design)


def gram_of(design: Design, curvatures: Array | RowHessians) -> Array:
    """The Hessian in the parameters, from the rows' weighted curvatures for one predictor or several."""
    return curvatures.gram(design) if isinstance(curvatures, RowHessians) else design.gram(curvatures)

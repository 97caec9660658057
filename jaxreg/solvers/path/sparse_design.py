"""A `Design` of a few sparse columns, for the thousands of products that a path takes with them."""

from typing import Any, NamedTuple

import numpy as np


class SparseDesign(NamedTuple):
    """`cells - level`. Both `cells` and its transpose are held by row, which multiplies fastest."""

    cells: Any
    transposed: Any
    level: np.ndarray

    @classmethod
    def of(cls, cells: Any, center: np.ndarray, scale: np.ndarray, intercept: bool) -> "SparseDesign":
        """From a CSC array. An intercept is an empty column at a level of -1."""
        values = cells.data / np.repeat(scale, np.diff(cells.indptr))
        starts = np.append(cells.indptr[: int(intercept)], cells.indptr)
        cells = type(cells)((values, cells.indices, starts), (cells.shape[0], len(starts) - 1))
        return cls(cells.tocsr(), cells.T, np.append(-np.ones(int(intercept)), center / scale))

    def matvec(self, point: np.ndarray) -> np.ndarray:
        return np.subtract((self.cells @ point.T).T, (point @ self.level)[..., None], order="C")

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        return np.subtract(
            (self.transposed @ values.T).T, values.sum(axis=-1)[..., None] * self.level, order="C"
        )

    def gram(self, weights: np.ndarray) -> np.ndarray:
        rows = self.transposed
        weighted = type(rows)((rows.data * weights[rows.indices], rows.indices, rows.indptr), rows.shape)
        products = (weighted @ self.cells).toarray()
        halves = np.outer(rows @ weights - weights.sum() / 2 * self.level, self.level)
        products -= halves
        products -= halves.T
        return products

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        squares, sums = self.transposed.power(2) @ weights, self.transposed @ weights
        return np.maximum(squares + self.level * (weights.sum() * self.level - 2 * sums), 0)

"""All rows in one piece, from which a path gathers columns, and on which it checks the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.rows import Block, Rows, collect
from jaxreg.rows.sparse import SparseMatrix, SparseRows


class Table:
    """Dense or sparse columns, which each training set standardises in its own way."""

    def __init__(self, rows: Rows, scalings: Sequence[Standardization]) -> None:
        """Sparse columns must not be `distant` in any of the training sets' scalings."""
        self.is_sparse, self.origin = rows.sparse, np.zeros(rows.n_columns)
        block = rows.data if isinstance(rows, SparseRows) else collect(rows)
        self.x: Any = _by_column(block.x) if self.is_sparse else block.x
        if any(scaling.distant for scaling in scalings):
            self.x, self.origin = self.x - scalings[0].center, scalings[0].center
        y, weight, offset = (None if part is None else np.asarray(part, np.float64) for part in block[1:4])
        self.targets = Block(np.empty((len(block.y), 0)), y, weight, offset)
        """The rows without their columns."""

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def n_cells(self) -> int:
        """Those that are stored."""
        return self.x.size

    @property
    def is_wide(self) -> bool:
        """Whether a pass over all columns costs far more than one over a working set."""
        return not self.is_sparse and self.x.shape[1] > 2 * len(self)

    def products(self, scores: np.ndarray) -> np.ndarray:
        """`scores @ (x - origin)`: one pass, for any number of fits and predictors."""
        flat = scores.reshape(-1, len(self))
        products = (self.x.T @ flat.T).T if self.is_sparse else flat @ self.x
        return products.reshape(*scores.shape[:-1], self.x.shape[1])

    def gradients(self, scaling: Standardization, products: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Each fit's `products` as its gradient in standard coordinates, but for the intercept's part."""
        skip, center, inverse = int(scaling.intercept), scaling.center - self.origin, 1 / scaling.scale
        gradients = np.zeros((*products.shape[:-1], skip + len(center)))
        for gradient, own, totals in zip(gradients, products, scores.sum(axis=-1), strict=False):
            np.multiply(own - totals[:, None] * center, inverse, out=gradient[:, skip:])
        return gradients.reshape(len(products), gradients.shape[1] * gradients.shape[2])

    def cells(self, rows: np.ndarray, among: np.ndarray) -> Any:
        """A copy of some rows of some columns, less their `origin`."""
        return self.x[:, among][rows] if self.is_sparse else self.x.take(among, axis=1)[rows]


def _by_column(matrix: SparseMatrix) -> Any:
    """As one CSC array, with the columns that it holds dense."""
    from scipy.sparse import csc_array

    if not len(matrix.filled):
        return matrix.cells.tocsc()
    places = np.arange(len(matrix.filled)), matrix.filled
    placing = csc_array((np.ones(len(matrix.filled)), places), (len(matrix.filled), matrix.shape[1]))
    return matrix.cells.tocsc() + csc_array(matrix.panel) @ placing

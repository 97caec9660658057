"""`Design`: the products with one block's design matrix, whose first column is the intercept's, if any.

A point is a vector, or has a row for each predictor. Predictions and slopes then have such rows too.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.rows.matrix import Matrix

_FEW_COLUMNS = 16  # Up to here, BLAS's symmetric product saves less than its square roots cost.


class Design(Protocol):
    """A matrix `X` with a row for each row of data, and a column for each parameter of a predictor."""

    def matvec(self, point: Array, /) -> Array:
        """`point @ X'`: the predictions, without an offset."""

    def rmatvec(self, values: Array, /) -> Array:
        """`values @ X`."""

    def gram(self, weights: Array, /) -> Array:
        """`X' diag(weights) X`."""

    def gram_diagonal(self, weights: Array, /) -> Array:
        """The diagonal of `gram`."""


class ExplicitDesign(NamedTuple):
    """The design matrix as one array."""

    matrix: Array

    def matvec(self, point: Array) -> Array:
        return point @ self.matrix.T

    def rmatvec(self, values: Array) -> Array:
        return values @ self.matrix

    def gram(self, weights: Array) -> Array:
        columns = self.matrix.T
        if namespace(weights) is not np or len(columns) <= _FEW_COLUMNS or weights.min() < 0:
            return (columns * weights[None]) @ self.matrix
        rooted = columns * np.sqrt(weights)
        return rooted @ rooted.T

    def gram_diagonal(self, weights: Array) -> Array:
        return weights @ self.matrix**2


class ImplicitDesign(NamedTuple):
    """`[1, (x - center) / scale]`, with the centre and the scale folded into each product.

    The columns are not copied, so sparse ones stay sparse and those on a device stay there.
    """

    x: Array
    center: Array
    scale: Array
    intercept: bool

    def take(self, rows: np.ndarray) -> "ImplicitDesign":
        """The rows with these indices."""
        return self._replace(x=self.x[rows])

    def matvec(self, point: Array) -> Array:
        coef = point[..., self.intercept :] / self._along(self.scale, point)
        if isinstance(self.x, Matrix):
            predictions = np.ascontiguousarray((self.x @ coef.T).T)
        else:
            predictions = coef @ self.x.T
        if self.intercept:
            predictions += (point[..., 0] - coef @ self.center)[..., None]
        return predictions

    def rmatvec(self, values: Array) -> Array:
        total = values.sum(axis=-1, keepdims=True)
        products = values @ self.x - total * self._along(self.center, values)
        products = products / self._along(self.scale, values)
        return namespace(products).concatenate([total, products], axis=-1) if self.intercept else products

    def gram(self, weights: Array) -> Array:
        x = self.x
        if isinstance(x, Matrix):
            lazy = x.standardized(self.center, self.scale)
            products = lazy.gram(weights)
            return bordered(weights.sum(), weights @ lazy, products) if self.intercept else products
        if namespace(x) is not np or weights.min() < 0:
            matrix = self.dense()
            return matrix.T @ (matrix * weights[:, None])
        if np.count_nonzero(weights) < len(weights) // 2:
            used = np.flatnonzero(weights)
            x, weights = x[used], weights[used]
        # One operand on both sides lets BLAS compute half of the product.
        root = np.sqrt(weights)
        z = x - self.center
        z *= root[:, None]
        products = z.T @ z / np.outer(self.scale, self.scale)
        return bordered(root @ root, root @ z / self.scale, products) if self.intercept else products

    def gram_diagonal(self, weights: Array) -> Array:
        if not isinstance(self.x, Matrix):
            return weights @ self.dense() ** 2
        squares = np.maximum(self.x.standardized(self.center, self.scale).squares(weights), 0)
        return np.append(weights.sum(), squares) if self.intercept else squares

    def dense(self) -> Array:
        """A copy as one array."""
        xp, z = namespace(self.x), standardized(self.x, self.center, self.scale)
        return xp.concatenate([xp.ones_like(z, shape=(len(z), 1)), z], axis=1) if self.intercept else z

    @staticmethod
    def _along(vector: Array, points: Array) -> Array:
        """With the points' rank, since a user may have forbidden JAX's rank promotion."""
        return vector if points.ndim == 1 else vector[None]


def standardized(x: Array, center: Array, scale: Array) -> Array:
    """A dense copy of `(x - center) / scale`."""
    z = (x.dense() if isinstance(x, Matrix) else x) - center[None]
    z *= 1 / scale[None]
    return z


def bordered(corner: Array, edge: Array, matrix: Array) -> Array:
    """The symmetric matrix `[[corner, edge], [edge, matrix]]`."""
    xp = namespace(matrix)
    if xp is np:
        whole = np.empty((len(edge) + 1,) * 2, matrix.dtype)
        whole[0, 0], whole[0, 1:], whole[1:, 0], whole[1:, 1:] = corner, edge, edge, matrix
        return whole
    top = xp.concatenate([xp.asarray(corner, matrix.dtype)[None], edge])
    return xp.concatenate([top[None], xp.concatenate([edge[:, None], matrix], axis=1)])

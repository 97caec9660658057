"""A block's products with vectors, as if its columns were centred and scaled."""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.rows.base import Block
from jaxreg.rows.matrix import Matrix


class Frame(NamedTuple):
    """Standard coordinates: a prediction is `point[0] + (x - center) / scale @ point[1:] + offset`.

    Without an intercept there is no `point[0]`, and `center` is zero. Scales are powers of two.
    """

    center: Array
    scale: Array
    intercept: bool
    distant: bool
    """Whether a column is so far from zero, or so extreme, that it must be standardised cell by cell."""

    def standardized(self, x: Array) -> Array:
        """A standardised copy of the columns."""
        z = x - self.center[None]
        z *= 1 / self.scale[None]
        return z

    def design(self, x: Array) -> Array:
        """The standardised columns, after a column of ones where there is an intercept."""
        xp, z = namespace(x), self.standardized(x)
        return xp.concatenate([xp.ones_like(z, shape=(len(z), 1)), z], axis=1) if self.intercept else z

    def prepared(self, block: Block) -> tuple[Block, "Frame"]:
        """The block, and a frame whose centre can safely be folded into the products below."""
        if not self.distant:
            return block, self
        plain = Frame(0 * self.center, 0 * self.scale + 1, self.intercept, False)
        return block._replace(x=self.lightly(block.x)), plain

    def lightly(self, x: Array) -> Array:
        """`standardized`, but sparse columns stay sparse, and those on a device stay there."""
        return x.standardized(self.center, self.scale) if isinstance(x, Matrix) else self.standardized(x)

    def predict(self, block: Block, point: Array) -> Array:
        """The linear predictions, offset included."""
        if self.distant:
            block, near = self.prepared(block)
            return near.predict(block, point)
        coef = point[self.intercept :] / self.scale
        predictions = block.x @ coef
        if self.intercept:
            predictions += point[0] - self.center @ coef
        return predictions if block.offset is None else predictions + block.offset

    def transposed(self, x: Array, values: Array) -> Array:
        """`design(x).T @ values`."""
        total = values.sum()
        products = (values @ x - total * self.center) / self.scale
        return namespace(x).concatenate([total[None], products]) if self.intercept else products

    def gram(self, x: Array, weights: Array) -> Array:
        """`design(x).T @ diag(weights) @ design(x)`."""
        xp = namespace(x)
        if isinstance(x, Matrix):
            z = self.lightly(x)
            return (
                bordered(weights.sum(), weights @ z, z.gram(weights)) if self.intercept else z.gram(weights)
            )
        if xp is not np or weights.min() < 0:
            design = self.design(x)
            return design.T @ (design * weights[:, None])
        if np.count_nonzero(weights) < len(weights) // 2:
            used = np.flatnonzero(weights)
            x, weights = x[used], weights[used]
        # One operand on both sides lets BLAS compute half of the product.
        root, late = np.sqrt(weights), 0 * self.scale + 1 if self.distant else self.scale
        z = self.standardized(x) if self.distant else x - self.center
        z *= root[:, None]
        products = z.T @ z / np.outer(late, late)
        return bordered(root @ root, root @ z / late, products) if self.intercept else products

    def subset(self, among: np.ndarray) -> "Frame":
        """For the columns with these indices."""
        return self._replace(center=self.center[among], scale=self.scale[among])

    def padded(self, values: Array, first: float = 1.0) -> Array:
        """Values for the columns, after one for the intercept where there is one."""
        xp = namespace(values)
        return xp.concatenate([xp.full(1, first, values.dtype), values]) if self.intercept else values

    def to_user(self, points: Array) -> Array:
        """Points, along the last axis, as the user's intercept and coefficients."""
        xp, coef = namespace(points), points[..., self.intercept :] / self.scale
        if not self.intercept:
            return coef
        return xp.concatenate([points[..., :1] - (coef @ self.center)[..., None], coef], axis=-1)

    def from_user(self, params: Array) -> Array:
        """The inverse of `to_user`."""
        xp, coef = namespace(params), params[..., self.intercept :]
        if not self.intercept:
            return coef * self.scale
        return xp.concatenate([params[..., :1] + (coef @ self.center)[..., None], coef * self.scale], axis=-1)

    def gradient_to_user(self, gradients: Array) -> Array:
        """Gradients, along the last axis, with respect to the user's parameters."""
        xp, slopes = namespace(gradients), gradients[..., self.intercept :] * self.scale
        if not self.intercept:
            return slopes
        return xp.concatenate([gradients[..., :1], slopes + gradients[..., :1] * self.center], axis=-1)

    def gradient_from_user(self, gradients: Array) -> Array:
        """The inverse of `gradient_to_user`."""
        xp, level, slopes = (
            namespace(gradients),
            gradients[..., : self.intercept],
            gradients[..., self.intercept :],
        )
        return xp.concatenate(
            [level, (slopes - level.sum(-1, keepdims=True) * self.center) / self.scale], axis=-1
        )


class Designed:
    """The products of `Frame`, for blocks whose `x` is already the frame's design."""

    def prepared(self, block: Block) -> tuple[Block, "Designed"]:
        return block, self

    def predict(self, block: Block, point: np.ndarray) -> np.ndarray:
        return block.x @ point if block.offset is None else block.x @ point + block.offset

    def transposed(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values @ x

    def gram(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if x.shape[1] <= 16 or weights.min() < 0:
            return (x.T * weights) @ x
        rooted = x.T * np.sqrt(weights)
        return rooted @ rooted.T


def bordered(corner: Array, edge: Array, matrix: Array) -> Array:
    """The symmetric matrix `[[corner, edge], [edge, matrix]]`."""
    xp = namespace(matrix)
    if xp is np:
        whole = np.empty((len(edge) + 1,) * 2, matrix.dtype)
        whole[0, 0], whole[0, 1:], whole[1:, 0], whole[1:, 1:] = corner, edge, edge, matrix
        return whole
    top = xp.concatenate([xp.asarray(corner, matrix.dtype)[None], edge])
    return xp.concatenate([top[None], xp.concatenate([edge[:, None], matrix], axis=1)])

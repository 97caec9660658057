"""Centred and scaled columns: the coordinates in which every linear problem is stated."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.design.products import ImplicitDesign, standardized
from jaxreg.rows.base import Block
from jaxreg.rows.matrix import Matrix


class Standardization(NamedTuple):
    """The `Reparam` under which a prediction is `point[0] + (x - center) / scale @ point[1:] + offset`.

    Without an intercept there is no `point[0]`, and `center` is zero. Scales are powers of two.
    """

    center: Array
    scale: Array
    intercept: bool
    distant: bool
    """Whether a column is so far from zero, or so extreme, that it must be standardised cell by cell."""

    def design(self, x: Array) -> ImplicitDesign:
        """The products with these columns."""
        if self.distant:
            return ImplicitDesign(
                self.standardized_lazily(x), 0 * self.center, 0 * self.scale + 1, self.intercept
            )
        return ImplicitDesign(x, self.center, self.scale, self.intercept)

    def predict(self, block: Block, point: Array) -> Array:
        """The linear predictions, offset included."""
        return block.plus_offset(self.design(block.x).matvec(point))

    def matrix(self, x: Array) -> Array:
        """The design matrix as a dense copy."""
        return ImplicitDesign(x, self.center, self.scale, self.intercept).dense()

    def standardized(self, x: Array) -> Array:
        """The same without the intercept's column."""
        return standardized(x, self.center, self.scale)

    def standardized_lazily(self, x: Any) -> Any:
        """`standardized`, but sparse columns stay sparse, and those on a device stay there."""
        return x.standardized(self.center, self.scale) if isinstance(x, Matrix) else self.standardized(x)

    def subset(self, among: np.ndarray) -> "Standardization":
        """For the columns with these indices."""
        return self._replace(center=self.center[among], scale=self.scale[among])

    def padded(self, values: Array, first: float = 1.0) -> Array:
        """Values for the columns, after one for the intercept where there is one."""
        xp = namespace(values)
        return xp.concatenate([xp.full(1, first, values.dtype), values]) if self.intercept else values

    def to_outer(self, points: Array) -> Array:
        """Points, along the last axis, as the user's intercept and coefficients."""
        xp, coef = namespace(points), points[..., self.intercept :] / self.scale
        if not self.intercept:
            return coef
        return xp.concatenate([points[..., :1] - (coef @ self.center)[..., None], coef], axis=-1)

    def to_inner(self, params: Array) -> Array:
        """The inverse of `to_outer`."""
        xp, coef = namespace(params), params[..., self.intercept :]
        if not self.intercept:
            return coef * self.scale
        return xp.concatenate([params[..., :1] + (coef @ self.center)[..., None], coef * self.scale], axis=-1)

    def gradient_to_outer(self, gradients: Array) -> Array:
        """Gradients, along the last axis, with respect to the user's parameters."""
        xp, slopes = namespace(gradients), gradients[..., self.intercept :] * self.scale
        if not self.intercept:
            return slopes
        return xp.concatenate([gradients[..., :1], slopes + gradients[..., :1] * self.center], axis=-1)

    def gradient_to_inner(self, gradients: Array) -> Array:
        """The inverse of `gradient_to_outer`."""
        level, slopes = gradients[..., : self.intercept], gradients[..., self.intercept :]
        slopes = (slopes - level.sum(-1, keepdims=True) * self.center) / self.scale
        return namespace(gradients).concatenate([level, slopes], axis=-1)

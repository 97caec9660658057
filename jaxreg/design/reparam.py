"""Affine changes of coordinates, `outer = origin + T inner`, which compose.

A solver works on the inner side, where the problem is small or well conditioned. Each method acts along the
last axis, on one predictor's parameters.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array, namespace


class Reparam(Protocol):
    """A change of coordinates. `Standardization` is one too."""

    def to_outer(self, points: Array, /) -> Array:
        """`origin + T points`."""

    def to_inner(self, points: Array, /) -> Array:
        """A left inverse of `to_outer`."""

    def gradient_to_inner(self, gradients: Array, /) -> Array:
        """`T' gradients`: the chain rule."""

    def gradient_to_outer(self, gradients: Array, /) -> Array:
        """A right inverse of `gradient_to_inner`."""


class Diagonal(NamedTuple):
    """`origin + scale * inner`."""

    origin: Array
    scale: Array

    def to_outer(self, points: Array) -> Array:
        return self.origin + self.scale * points

    def to_inner(self, points: Array) -> Array:
        return (points - self.origin) / self.scale

    def gradient_to_inner(self, gradients: Array) -> Array:
        return gradients * self.scale

    def gradient_to_outer(self, gradients: Array) -> Array:
        return gradients / self.scale


class Basis(NamedTuple):
    """Other coordinates for the coefficients: whitened, or in a row space, a null space or polynomials."""

    vectors: Array
    """`T`, dense or sparse."""
    duals: Array
    """Of the same shape, with `duals' vectors = I`."""
    intercept: bool
    """Whether both sides start with an intercept, which passes unchanged."""

    def to_outer(self, points: Array) -> Array:
        return self._times(points, self.vectors.T)

    def to_inner(self, points: Array) -> Array:
        return self._times(points, self.duals)

    def gradient_to_inner(self, gradients: Array) -> Array:
        return self._times(gradients, self.vectors)

    def gradient_to_outer(self, gradients: Array) -> Array:
        return self._times(gradients, self.duals.T)

    def _times(self, points: Array, matrix: Array) -> Array:
        leading = points.shape[:-1]
        coef = points[..., self.intercept :].reshape(math.prod(leading), matrix.shape[0]) @ matrix
        coef = coef.reshape(*leading, matrix.shape[1])
        return namespace(coef).concatenate([points[..., : self.intercept], coef], axis=-1)


class Subset(NamedTuple):
    """A working set: the `chosen` parameters, with the others held at `origin`."""

    chosen: np.ndarray
    origin: np.ndarray
    """Zero where `chosen`."""

    def to_outer(self, points: np.ndarray) -> np.ndarray:
        return self.gradient_to_outer(points) + self.origin

    def to_inner(self, points: np.ndarray) -> np.ndarray:
        return points[..., self.chosen]

    def gradient_to_inner(self, gradients: np.ndarray) -> np.ndarray:
        return gradients[..., self.chosen]

    def gradient_to_outer(self, gradients: np.ndarray) -> np.ndarray:
        whole = np.zeros((*gradients.shape[:-1], len(self.chosen)))
        whole[..., self.chosen] = gradients
        return whole


class Inverse(NamedTuple):
    """A change of coordinates with its sides swapped."""

    reparam: Reparam

    def to_outer(self, points: Array) -> Array:
        return self.reparam.to_inner(points)

    def to_inner(self, points: Array) -> Array:
        return self.reparam.to_outer(points)

    def gradient_to_inner(self, gradients: Array) -> Array:
        return self.reparam.gradient_to_outer(gradients)

    def gradient_to_outer(self, gradients: Array) -> Array:
        return self.reparam.gradient_to_inner(gradients)


class Chain(NamedTuple):
    """Two changes of coordinates, one inside the other."""

    outer: Reparam
    inner: Reparam

    def to_outer(self, points: Array) -> Array:
        return self.outer.to_outer(self.inner.to_outer(points))

    def to_inner(self, points: Array) -> Array:
        return self.inner.to_inner(self.outer.to_inner(points))

    def gradient_to_inner(self, gradients: Array) -> Array:
        return self.inner.gradient_to_inner(self.outer.gradient_to_inner(gradients))

    def gradient_to_outer(self, gradients: Array) -> Array:
        return self.outer.gradient_to_outer(self.inner.gradient_to_outer(gradients))


class PerPredictor(NamedTuple):
    """The same change for each of several predictors, whose parameters lie end to end in a point."""

    reparam: Reparam
    n_predictors: int

    def to_outer(self, points: Array) -> Array:
        return _joined(self.reparam.to_outer(self._split(points)))

    def to_inner(self, points: Array) -> Array:
        return _joined(self.reparam.to_inner(self._split(points)))

    def gradient_to_inner(self, gradients: Array) -> Array:
        return _joined(self.reparam.gradient_to_inner(self._split(gradients)))

    def gradient_to_outer(self, gradients: Array) -> Array:
        return _joined(self.reparam.gradient_to_outer(self._split(gradients)))

    def _split(self, points: Array) -> Array:
        return points.reshape(*points.shape[:-1], self.n_predictors, points.shape[-1] // self.n_predictors)


class Centering(NamedTuple):
    """It holds at zero each parameter's mean over the predictors, where `gauge` is 1."""

    gauge: Array

    def to_outer(self, points: Array) -> Array:
        rows = points.reshape(*points.shape[:-1], -1, len(self.gauge))
        return (rows - rows.mean(axis=-2, keepdims=True) * self.gauge).reshape(points.shape)

    def to_inner(self, points: Array) -> Array:
        return points

    def gradient_to_inner(self, gradients: Array) -> Array:
        return self.to_outer(gradients)

    def gradient_to_outer(self, gradients: Array) -> Array:
        return gradients


def _joined(points: Array) -> Array:
    return points.reshape(*points.shape[:-2], points.shape[-2] * points.shape[-1])

"""Weighted means and centred products of the columns and the response, in one pass."""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, Integer, Scalar, namespace
from jaxreg.rows.base import Block
from jaxreg.rows.matrix import Matrix


class Moments(NamedTuple):
    """Vectors hold the columns, then the response. The mean is `origin + shift`, kept apart for accuracy."""

    count: Integer  # type: ignore[assignment]
    weight: Scalar
    origin: Array
    shift: Array
    squares: Array
    """Each one's weighted sum of squared deviations."""
    cross: Array
    """Each column's weighted sum of products with the response's deviations."""
    scatter: Array | None
    """The same between columns; None when only the diagonal was asked for."""

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows (Chan, Golub and LeVeque, 1979)."""
        weight = self.weight + other.weight
        gap = (other.origin - self.origin) + (other.shift - self.shift)
        weighted_gap = gap * (self.weight / weight * other.weight)
        scatter = None
        if self.scatter is not None:
            scatter = gap[:-1, None] * weighted_gap[None, :-1]
            scatter += self.scatter
            scatter += other.scatter
        return Moments(
            self.count + other.count,
            weight,
            self.origin,
            self.shift + gap * (other.weight / weight),
            self.squares + other.squares + gap * weighted_gap,
            self.cross + other.cross + gap[:-1] * weighted_gap[-1],
            scatter,
        )

    def subset(self, among: np.ndarray) -> "Moments":
        """Those of the columns with these indices, and of the response."""
        with_response = np.append(among, -1)
        return self._replace(
            origin=self.origin[with_response],
            shift=self.shift[with_response],
            squares=self.squares[with_response],
            cross=self.cross[among],
            scatter=None if self.scatter is None else self.scatter[np.ix_(among, among)],
        )


def block_moments(block: Block, full: bool = True) -> Moments:
    """One block's moments; with `full`, the whole scatter matrix."""
    if isinstance(block.x, Matrix):
        return _from_products(block, full)
    xp, weights, response = namespace(block.y), block.weights, block.response
    # Centre first: a timestamp column would otherwise cancel to noise.
    origin_x, origin_y = near_mean(block.x, block.weight), near_mean(response[:, None], block.weight)
    z, r, root = block.x - origin_x[None], response - origin_y, weights
    if block.weight is not None:
        root = xp.sqrt(weights)
        z *= root[:, None]
        r *= root
    weight, sums = weights.sum(), xp.concatenate([root @ z, (root @ r)[None]])
    shift = sums / weight
    scatter = z.T @ z - sums[:-1, None] * shift[None, :-1] if full else None
    diagonal = xp.einsum("ij,ij->j", z, z) - sums[:-1] * shift[:-1] if scatter is None else scatter.diagonal()
    squares = xp.concatenate([diagonal, (r @ r - sums[-1] * shift[-1])[None]])
    origin = xp.concatenate([origin_x, origin_y])
    return Moments(len(r), weight, origin, shift, squares, r @ z - sums[:-1] * shift[-1], scatter)


def _from_products(block: Block, full: bool) -> Moments:
    """The same, for columns that are best reached through their products."""
    weights, count = block.weights, len(block.y)
    few = np.append(np.arange(0, count, -(-count // 15)), weights.argmax())
    origin = near_mean(np.column_stack([block.x[few], block.response[few]]), weights[few])
    z = block.x.standardized(origin[:-1], np.ones(len(origin) - 1))
    r = block.response - origin[-1]
    weight, sums = weights.sum(), np.append(weights @ z, weights @ r)
    shift, scatter = sums / weight, None
    if full:
        scatter = z.gram(weights)
        scatter -= sums[:-1, None] * shift[None, :-1]
    diagonal = z.squares(weights) - sums[:-1] * shift[:-1] if scatter is None else scatter.diagonal()
    squares = np.append(diagonal, weights @ r**2 - sums[-1] * shift[-1])
    return Moments(count, weight, origin, shift, squares, (weights * r) @ z - sums[:-1] * shift[-1], scatter)


def near_mean(values: Array, weight: Array | None) -> Array:
    """A few rows' mean: cheap, within a few deviations of the true mean, and exact for a constant column."""
    stride = -(-len(values) // 16)
    if weight is None:
        return values[0] + (values[::stride] - values[:1]).sum(axis=0) / -(-len(values) // stride)
    top, few = weight.argmax(), weight[::stride]
    return values[top] + few @ (values[::stride] - values[top][None]) / (few.sum() + weight[top])

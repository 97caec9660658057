"""Rows that repeat, or lie exactly on a quantile's plane, as a few rows with the same minimum.

Counts and ratings can put most rows on the plane. The weighted mean of some rows, their glob, has a loss
nowhere above theirs, and the same loss while all stay on the plane. So tied rows may be globbed, if a check
shows afterwards that they did stay. The globs must lie far apart, or they could not hold the plane.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block
from jaxreg.solvers.quantile.interior_point import Vertex

_ROUNDING = 1e-13  # Of a residual, as a share of the predictions.
_RANK_TOLERANCE = 1e-12  # For a Gram matrix.
_UNMOVED = 1e-9  # A smaller share of a move, or of a variance, is none.
_MOST_STRAYS = 0.02  # The share of a sample's tied rows that may be so by chance.
_BINS, _BITS = 8, 4  # Globs along each cut, and axes whose signs place a row.


def distinct(block: Block) -> tuple[Block, np.ndarray]:
    """Each row once, with the weight of all its copies, and their number."""
    x, y = np.asarray(block.x), block.response
    if not len(y):
        return Block(x, y, block.weights), np.zeros(0, int)
    table = np.column_stack([x, y])
    # Copies are neighbours in the order of any random combination of the columns.
    sizes = abs(table[:: 1 + len(y) // 16]).mean(axis=0)
    mixture = np.random.default_rng(0).uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1)
    order = np.argsort(table @ mixture)
    table = table.take(order, axis=0)
    starts = np.flatnonzero(np.append(True, (table[1:] != table[:-1]).any(axis=1)))
    weights = np.add.reduceat(block.weights[order], starts)
    return Block(table[starts, :-1], table[starts, -1], weights), np.diff(starts, append=len(y))


def residuals(problem: LinearProblem, block: Block, point: np.ndarray) -> np.ndarray:
    return problem.predict(block, point) - block.y


def rounding(problem: LinearProblem, point: np.ndarray) -> float:
    """The largest residual of a row on the plane."""
    return _ROUNDING * problem.magnitude(point)


def on_plane(problem: LinearProblem, block: Block, point: np.ndarray) -> np.ndarray:
    return abs(residuals(problem, block, point)) <= rounding(problem, point)


@dataclass(frozen=True)
class Ties:
    """The rows on the plane of `point`, as a sample shows them, and a way to glob all such rows."""

    problem: LinearProblem
    point: np.ndarray
    design: np.ndarray
    """Of the sample's tied rows."""
    free: np.ndarray
    """Orthonormal columns: the directions in which the plane can move without leaving them."""
    axes: np.ndarray
    """Directions in which those rows are uncorrelated. A row is placed by its signs along a few of them."""
    cuts: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    """Directions in which the other rows would tilt the plane, and the edges of bins along each."""

    @classmethod
    def of(cls, problem: LinearProblem, sample: Block, vertex: Vertex) -> "Ties | None":
        """None unless the plane meets far more of these distinct rows than it takes to fix it."""
        rows = np.flatnonzero(on_plane(problem, sample, vertex.point))
        if len(rows) <= 1.5 * problem.size + 2:
            return None
        design = problem.scaling.matrix(sample.x[rows])
        # A few rows that alone fix some direction may be on the plane by chance, as they are at any vertex.
        leverages = np.sum(design @ np.linalg.pinv(design.T @ design, _RANK_TOLERANCE) * design, axis=1)
        is_ordinary = leverages < np.clip(10 * leverages.mean(), 0.02, 0.999)
        design, rows = design[is_ordinary], rows[is_ordinary]
        free = null_space(design.T @ design, _RANK_TOLERANCE)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(design.T)))
        ties = cls(problem, vertex.point, design, free, axes[:, variances >= _UNMOVED * variances[-1]])
        return ties.cut(np.linalg.lstsq(design, vertex.slopes[rows] / sample.weights[rows])[0])

    def among(self, block: Block) -> np.ndarray:
        """Which rows lie on the plane, and would stay there as it moves in the free directions."""
        tied = on_plane(self.problem, block, self.point)
        if self.free.size:
            generic = self.free @ np.sqrt(np.arange(self.free.shape[1]) + 2)
            tied &= abs(self.problem.changes(block, generic)) < _UNMOVED
        return tied

    def cut(self, direction: np.ndarray) -> "Ties":
        """With the globs divided along one more direction."""
        edges = np.quantile(self.design @ direction, np.arange(1, _BINS) / _BINS)
        return replace(self, cuts=(*self.cuts, (direction, edges)))

    def hold(self, point: np.ndarray) -> bool:
        """Whether nearly all of the sample's tied rows lie on this plane too."""
        size = self.problem.magnitude(point) + self.problem.magnitude(self.point)
        return np.mean(abs(self.design @ (point - self.point)) > _UNMOVED * size) < _MOST_STRAYS

    def nearest(self, point: np.ndarray) -> np.ndarray:
        """The nearest plane that they all lie on."""
        return self.point + self.free @ ((point - self.point) @ self.free)

    def sums(self, block: Block) -> np.ndarray:
        """For each glob, the weighted sum of these tied rows' designs, and their weight."""
        from scipy.sparse import csc_array

        design, count = self.problem.scaling.matrix(np.asarray(block.x)), len(block.y)
        # Signs along all axes would make too many globs, so each group of rows takes a few of the axes.
        n_groups, middle = -(-self.axes.shape[1] // _BITS), self.design.mean(axis=0)
        keys = np.arange(count) % n_groups * 2**_BITS
        for group in range(n_groups):
            rows, axes = slice(group, None, n_groups), self.axes[:, group * _BITS : (group + 1) * _BITS]
            keys[rows] += (design[rows] @ axes > middle @ axes) @ 2 ** np.arange(axes.shape[1])
        for direction, edges in self.cuts:
            keys = _BINS * keys + np.searchsorted(edges, design @ direction)
        size = n_groups * 2**_BITS * _BINS ** len(self.cuts)
        members = csc_array((block.weights, keys, np.arange(count + 1)), (size, count))
        return np.column_stack([members @ design, np.bincount(keys, block.weights, size)])

    def globs(self, sums: np.ndarray) -> Block:
        """The mean rows, from all `sums` added up."""
        scaling, sums = self.problem.scaling, sums[sums[:, -1] > 0]
        x = sums[:, scaling.intercept : -1] / sums[:, -1:] * scaling.scale + scaling.center
        y = scaling.matrix(x) @ self.point
        return Block(x, y * (abs(y) > rounding(self.problem, self.point)), sums[:, -1])

"""Rows that repeat, or lie exactly on a quantile's plane, as a few rows with the same minimum.

Counts and ratings can put most rows on the plane. The weighted mean of some rows has a loss nowhere above
theirs, and the same loss while all stay on the plane. So tied rows may be lumped, if a check shows afterwards
that they did stay. The lumps must lie far apart, or they could not hold the plane as their rows do.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block
from jaxreg.solvers.quantile.interior_point import Vertex

_BINS, _BITS = 8, 4


def distinct(block: Block) -> tuple[Block, np.ndarray]:
    """Each row once, with the weight of all its copies, and their number."""
    x, y = np.asarray(block.x), block.response
    if not len(y):
        return Block(x, y, block.weights), np.zeros(0, int)
    table = np.column_stack([x, y])
    sizes = abs(table[:: 1 + len(y) // 16]).mean(axis=0)
    mixture = np.random.default_rng(0).uniform(1, 2, len(sizes)) / np.where(sizes > 0, sizes, 1)
    order = np.argsort(table @ mixture)
    table = table.take(order, axis=0)
    starts = np.flatnonzero(np.append(True, (table[1:] != table[:-1]).any(axis=1)))
    weights = np.add.reduceat(block.weights[order], starts)
    return Block(table[starts, :-1], table[starts, -1], weights), np.diff(starts, append=len(y))


def residuals(problem: LinearProblem, block: Block, point: np.ndarray) -> np.ndarray:
    return problem.scaling.predict(block, point) - block.y


def on_plane(problem: LinearProblem, block: Block, point: np.ndarray) -> np.ndarray:
    """Which rows have no residual but rounding."""
    return abs(residuals(problem, block, point)) <= 1e-13 * problem.magnitude(point)


@dataclass(frozen=True)
class Ties:
    """The rows on the plane of `point`, as a sample shows them, and a way to lump all such rows."""

    problem: LinearProblem
    point: np.ndarray
    design: np.ndarray
    """Of the sample's tied rows."""
    free: np.ndarray
    """Orthonormal columns: the directions in which the plane can move without leaving them."""
    axes: np.ndarray
    """Directions in which those rows are uncorrelated. A row is placed by its signs along a few of them."""
    cuts: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    """Directions in which the plane is pulled, and the edges of bins along each."""

    @classmethod
    def of(cls, problem: LinearProblem, drawn: Block, vertex: Vertex) -> "Ties | None":
        """None unless the plane meets far more of these distinct rows than it takes to fix it."""
        rows = np.flatnonzero(on_plane(problem, drawn, vertex.point))
        if len(rows) <= 1.5 * problem.size + 2:
            return None
        design = problem.scaling.matrix(drawn.x[rows])
        # A few rows that alone fix some direction may be on the plane by chance, as they are at any vertex.
        leverages = np.sum(design @ np.linalg.pinv(design.T @ design, 1e-12) * design, axis=1)
        shared = leverages < np.clip(10 * leverages.mean(), 0.02, 0.999)
        design, rows = design[shared], rows[shared]
        free = null_space(design.T @ design, 1e-12)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(design.T)))
        pull = np.linalg.lstsq(design, vertex.slopes[rows] / drawn.weights[rows])[0]
        return cls(problem, vertex.point, design, free, axes[:, variances >= 1e-9 * variances[-1]]).cut(pull)

    def among(self, block: Block) -> np.ndarray:
        """Which rows lie on the plane, and would stay there as it moves in the free directions."""
        tied = on_plane(self.problem, block, self.point)
        if self.free.size:
            direction = self.free @ np.sqrt(np.arange(self.free.shape[1]) + 2)
            tied &= abs(self.problem.scaling.predict(block._replace(offset=None), direction)) < 1e-9
        return tied

    def cut(self, direction: np.ndarray) -> "Ties":
        """With the lumps divided along one more direction."""
        edges = np.quantile(self.design @ direction, np.arange(1, _BINS) / _BINS)
        return replace(self, cuts=(*self.cuts, (direction, edges)))

    def hold(self, point: np.ndarray) -> bool:
        """Whether nearly all of the sample's tied rows lie on this plane too."""
        size = self.problem.magnitude(point) + self.problem.magnitude(self.point)
        return np.mean(abs(self.design @ (point - self.point)) > 1e-9 * size) < 0.02

    def nearest(self, point: np.ndarray) -> np.ndarray:
        """The nearest plane that they all lie on."""
        return self.point + self.free @ ((point - self.point) @ self.free)

    def sums(self, block: Block) -> np.ndarray:
        """For each lump, the weighted sum of these tied rows' designs, and their weight."""
        from scipy.sparse import csc_array

        design, count = self.problem.scaling.matrix(np.asarray(block.x)), len(block.y)
        n_axes, rows = self.axes.shape[1], np.arange(count)
        # Signs along all axes would make too many lumps, so the rows take turns at a few axes each.
        turns, middle = -(-n_axes // _BITS), self.design.mean(axis=0)
        keys = rows % turns * 2**_BITS
        for turn in range(turns):
            axes = self.axes[:, turn * _BITS : (turn + 1) * _BITS]
            keys[turn::turns] += (design[turn::turns] @ axes > middle @ axes) @ 2 ** np.arange(axes.shape[1])
        for direction, edges in self.cuts:
            keys = _BINS * keys + np.searchsorted(edges, design @ direction)
        size = turns * 2**_BITS * _BINS ** len(self.cuts)
        members = csc_array((block.weights, keys, np.arange(count + 1)), (size, count))
        return np.column_stack([members @ design, np.bincount(keys, block.weights, size)])

    def lumps(self, sums: np.ndarray) -> Block:
        """The mean rows, from all `sums` added up."""
        scaling, sums = self.problem.scaling, sums[sums[:, -1] > 0]
        x = sums[:, scaling.intercept : -1] / sums[:, -1:] * scaling.scale + scaling.center
        y = scaling.matrix(x) @ self.point
        return Block(x, y * (abs(y) > 1e-13 * self.problem.magnitude(self.point)), sums[:, -1])

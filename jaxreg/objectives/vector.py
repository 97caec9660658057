"""The objective of a linear model with a vector of predictions for each row."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.traced import Table
from jaxreg.penalties.regularizer import Regularizer


def vector_terms(loss: VectorLoss, predictions: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Each row's value, gradient and Hessian in its predictions."""

    def one_row(p: Array, y: Array) -> tuple[Array, Array, Array]:
        return *jax.value_and_grad(loss)(p, y), jax.hessian(loss)(p, y)

    return jax.vmap(one_row)(predictions, targets)


@dataclass(frozen=True)
class VectorProblem:
    """A point holds one row of parameters for each prediction, end to end. The rows are in a trace."""

    table: Table
    loss: VectorLoss
    ridge: Array
    """The Hessian of the l2 term in one row of parameters."""
    kinks: Regularizer
    """The l1 terms and bounds on one row."""
    gauge: Array
    """1 for each parameter that may change alike in all rows at no cost. Its sum is held at 0."""
    shiftable: Array = False
    """What `is_shiftable` found."""

    @classmethod
    def of(cls, table: Table, loss: VectorLoss, ridge: Array, kinks: Regularizer) -> "VectorProblem":
        shiftable = loss.is_multinomial or cls.is_shiftable(
            lambda probes, y: vector_terms(loss, probes, y)[1], loss, table.y, ridge
        )
        return cls(table, loss, ridge, kinks, (shiftable & ~kinks.constrained).astype(ridge.dtype), shiftable)

    @staticmethod
    def is_shiftable(
        slopes_at: Callable[[Array, Array], Array], loss: VectorLoss, y: Array, like: Array
    ) -> Array:
        """Whether adding one number to all of a row's predictions leaves the loss as it is."""
        probes = np.random.default_rng(0).standard_normal((len(y[:16]), loss.size or 0))
        slopes = slopes_at(namespace(like).asarray(probes, like.dtype), y[:16])
        return abs(slopes.sum(axis=1)).max() < 64 * epsilon(like) * abs(slopes).max()

    @property
    def count(self) -> int:
        """The number of predictions for a row."""
        return self.loss.size or 0

    @property
    def penalty(self) -> Regularizer:
        """The l1 terms and bounds on a whole point."""
        return self.kinks.tiled(self.count)

    def spread(self, matrix: Array) -> Array:
        """The matrix that acts on each row of parameters as this one does."""
        xp = namespace(matrix)
        blocks = xp.eye(self.count, dtype=matrix.dtype)[:, None, :, None] * matrix[None, :, None, :]
        return blocks.reshape(self.count * len(matrix), -1)

    def pull(self, rows: Array) -> Array:
        """The gradient of the l2 term and of the gauge."""
        return rows @ self.ridge + (rows.sum(axis=0) * self.gauge)[None] / self.count

    @property
    def penalty_hessian(self) -> Array:
        """The matrix of `pull`."""
        xp = namespace(self.gauge)
        return self.spread(self.ridge) + xp.tile(xp.diag(self.gauge / self.count), (self.count,) * 2)

    def evaluate(self, point: Array, hessian: bool = True) -> Evaluation:
        return self.penalized(point, *self.sums(point.reshape(self.count, -1), hessian))

    def penalized(self, point: Array, sums: Array, gradient: Array, matrix: Array | None) -> Evaluation:
        """The evaluation that has these `sums`."""
        xp, rows = namespace(point), point.reshape(self.count, -1)
        (value, bulk, squares, curvature), size = sums, xp.sqrt(point @ point)
        slope, pull = xp.sqrt(squares), self.pull(rows)
        charge = xp.vdot(pull, rows) / 2 + (abs(rows) @ self.kinks.threshold).sum()
        matrix = None if matrix is None else matrix + self.penalty_hessian
        # A value such as log(1 + tiny) is rounded as the 1 is.
        rounding = 8 * epsilon(point) * (bulk + charge + slope * size + self.loss.is_multinomial)
        gradient = (gradient + pull).ravel()
        return Evaluation(value + charge, gradient, matrix, slope, curvature, size, rounding, 0 * value)

    def sums(self, rows: Array, hessian: bool) -> tuple[Array, ...]:
        """The mean value, absolute value, squared slope and curvature; the gradient; and the Hessian."""
        design, y, shares, _ = self.table
        values, slopes, curvatures = vector_terms(self.loss, design.T @ rows.T, y)
        parts = (values, abs(values), jnp.einsum("ik,ik->i", slopes, slopes))
        sums = jnp.stack([*parts, abs(jnp.einsum("ikk->ik", curvatures)).mean(axis=1)]) @ shares
        gradient = (design @ (slopes * shares[:, None])).T
        if not hessian:
            return sums, gradient, None
        blocks = jax.lax.map(jax.vmap(self.table.gram), curvatures.transpose(1, 2, 0))
        return sums, gradient, blocks.transpose(0, 2, 1, 3).reshape(rows.size, rows.size)

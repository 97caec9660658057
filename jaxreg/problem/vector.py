"""The objective of a linear model with a vector of predictions for each row."""

from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.penalties import Terms
from jaxreg.problem.linear import Evaluation
from jaxreg.problem.resident import Table
from jaxreg.rows import add
from jaxreg.rows.threads import parallel_map
from jaxreg.tracing import compiled
from jaxreg.vector_losses import VectorLoss

_CELLS = 2**21


def vector_terms(loss: VectorLoss, predictions: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Each row's value, gradient and Hessian in its predictions."""

    def one_row(p: Array, y: Array) -> tuple[Array, Array, Array]:
        return *jax.value_and_grad(loss)(p, y), jax.hessian(loss)(p, y)

    return jax.vmap(one_row)(predictions, targets)


@dataclass(frozen=True)
class VectorProblem:
    """A point holds one row of parameters for each prediction, end to end."""

    table: Table
    loss: VectorLoss
    ridge: Array
    """The Hessian of the l2 term in one row of parameters."""
    kinks: Terms
    """The l1 terms and bounds on one row."""
    gauge: Array
    """1 for each parameter that may change alike in all rows at no cost. Its sum is held at 0."""

    @classmethod
    def of(cls, table: Table, loss: VectorLoss, ridge: Array, kinks: Terms) -> "VectorProblem":
        xp, count, y = namespace(ridge), loss.size or 0, table.y[:16]
        shiftable = loss.is_multinomial
        if not shiftable:
            probes = xp.asarray(np.random.default_rng(0).standard_normal((len(y), count)), ridge.dtype)
            slopes = cls._terms(loss, probes, y)[1]
            shiftable = abs(slopes.sum(axis=1)).max() < 64 * epsilon(ridge) * abs(slopes).max()
        return cls(table, loss, ridge, kinks, (shiftable & ~kinks.constrained).astype(ridge.dtype))

    @property
    def count(self) -> int:
        """The number of predictions for a row."""
        return self.loss.size or 0

    @property
    def penalty(self) -> Terms:
        """The l1 terms and bounds on a whole point."""
        return Terms(*(namespace(self.ridge).tile(part, self.count) for part in self.kinks))

    def spread(self, matrix: Array) -> Array:
        """The matrix that acts on each row of parameters as this one does."""
        xp = namespace(matrix)
        return xp.kron(xp.eye(self.count, dtype=matrix.dtype), matrix)

    def evaluate(self, point: Array, hessian: bool = True) -> Evaluation:
        xp, rows = namespace(point), point.reshape(self.count, -1)
        if xp is np:
            with parallel_map(lambda part: self._sums(part, rows, hessian), self._parts()) as results:
                sums, gradient, matrix = reduce(add, results)
        else:
            sums, gradient, matrix = self._sums(self.table, rows, hessian)
        (value, bulk, slope, curvature), size = sums, xp.sqrt(point @ point)
        slope, drift = xp.sqrt(slope), rows.mean(axis=0) * self.gauge
        pull = rows @ self.ridge + drift[None]
        charge = xp.vdot(pull, rows) / 2 + (abs(rows) @ self.kinks.l1).sum()
        if hessian:
            matrix += self.spread(self.ridge) + xp.tile(xp.diag(self.gauge / self.count), (self.count,) * 2)
        # A value such as log(1 + tiny) is rounded as the 1 is.
        rounding = 8 * epsilon(point) * (bulk + charge + slope * size + self.loss.is_multinomial)
        gradient = (gradient + pull).ravel()
        return Evaluation(value + charge, gradient, matrix, slope, curvature, size, rounding, 0 * value)

    def keeps_falling(self, point: np.ndarray, direction: np.ndarray) -> bool:
        """Whether some row that the direction moves is still sloping its way."""
        rows, moves = (vector.reshape(self.count, -1) for vector in (point, direction))
        for part in self._parts():
            change = (moves @ part.design).T
            slopes = self._terms(self.loss, (rows @ part.design).T, part.y)[1]
            if np.any(
                (np.sum(slopes * change, axis=1) < 0) & (abs(change).max(axis=1) > 1e-3 * abs(moves).max())
            ):
                return True
        return False

    def _sums(self, table: Table, rows: Array, hessian: bool) -> tuple[Array, Array, Array | None]:
        xp, (design, y, shares, _) = namespace(rows), table
        values, slopes, curvatures = self._terms(self.loss, design.T @ rows.T, y)
        parts = (values, abs(values), xp.einsum("ik,ik->i", slopes, slopes))
        sums = xp.stack([*parts, abs(xp.einsum("ikk->ik", curvatures)).mean(axis=1)]) @ shares
        gradient = (design @ (slopes * shares[:, None])).T
        if not hessian:
            return sums, gradient, None
        if xp is not np:
            blocks = jax.lax.map(jax.vmap(table.gram), curvatures.transpose(1, 2, 0))
        else:
            blocks = np.empty((self.count, self.count, len(design), len(design)))
            for k, m in zip(*np.triu_indices(self.count), strict=True):
                blocks[k, m] = blocks[m, k] = table.gram(curvatures[:, k, m])
        return sums, gradient, blocks.transpose(0, 2, 1, 3).reshape(rows.size, rows.size)

    def _parts(self) -> list[Table]:
        design, y, shares, offset = self.table
        spans = (slice(i, i + _part_rows(self.count)) for i in range(0, len(y), _part_rows(self.count)))
        return [Table(design[:, span], y[span], shares[span], offset) for span in spans]

    @staticmethod
    def _terms(loss: VectorLoss, predictions: Array, y: Array) -> tuple[Array, ...]:
        if namespace(predictions) is jnp:
            return vector_terms(loss, predictions, y)
        # Padded, so that a new row count compiles nothing.
        rows = np.minimum(np.arange(max(_part_rows(predictions.shape[1]), len(y))), len(y) - 1)
        padded = loss, predictions[rows], y[rows]
        with jax.enable_x64(True):
            return tuple(np.asarray(part)[: len(y)] for part in compiled(vector_terms, *padded)(*padded))


def _part_rows(count: int) -> int:
    return int(np.clip(_CELLS // count**2, 16, 2048))

"""A linear model's rows as pytrees, from which a compiled loop takes the mean loss on all or on a batch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxreg.backend import Array
from jaxreg.design.standardization import Standardization
from jaxreg.losses import Loss
from jaxreg.losses.derivatives import linearised
from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block, collect, sparse_safe
from jaxreg.rows.mesh import AXIS, MeshRows, across_devices
from jaxreg.rows.shards import ShardedRows
from jaxreg.rows.sparse import SparseMatrix


class Dense(NamedTuple):
    """The standardised design."""

    cells: Array

    def times(self, point: Array, rows: Array | None) -> Array:
        return (self.cells if rows is None else self.cells[rows]) @ point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Sparse:
    """The same, as scaled non-zeros in row order. Columns that are far from zero are dense, in `panel`."""

    values: Array
    columns: Array
    owners: Array
    edges: Array
    levels: Array
    """What centring takes from each column outside the panel."""
    panel: Dense
    filled: Array
    longest: int = field(metadata={"static": True})
    """No row has more non-zeros."""

    def times(self, point: Array, rows: Array | None) -> Array:
        if rows is None:
            products = self.values * point[self.columns]
            sums = jax.ops.segment_sum(products, self.owners, len(self.edges) - 1, indices_are_sorted=True)
        else:
            places = self.edges[rows][:, None] + jnp.arange(self.longest)[None]
            inside = places < self.edges[rows + 1][:, None]
            sums = jnp.where(inside, self.values[places] * point[self.columns[places]], 0).sum(axis=1)
        return sums + self.panel.times(point[self.filled], rows) - self.levels @ point


class Held(NamedTuple):
    """Rows in one device's memory. Batches are drawn from the first `count`; any others are weightless."""

    design: Dense | _Sparse
    y: Array
    shares: Array
    offset: Array
    count: Array

    def means(self, loss: Loss, point: Array, rows: Array | None) -> tuple[Array, Array]:
        """The loss and the squared slope."""
        y, shares, offset = (part if rows is None else part[rows] for part in self[1:4])
        shares = shares if rows is None else shares * (self.count / len(rows))
        return _sums(loss, self.design.times(point, rows) + offset, y, shares)


class _Spread(NamedTuple):
    """Rows that stay on their devices as they are."""

    rows: MeshRows
    scaling: Standardization
    weight: Array
    count: Array

    def means(self, loss: Loss, point: Array, rows: Array | None) -> tuple[Array, Array]:
        def sums(block: Block) -> Any:
            def at(point: Array) -> tuple[Array, Array]:
                return _sums(loss, self.scaling.predict(block, point), block.y, block.weights / self.weight)

            return jax.value_and_grad(at, has_aux=True)(stop_gradient(point))

        if rows is None:
            (value, squares), gradient = self.rows.reduce(sums)
        else:
            length = len(self.rows.weights)
            weights = self.rows.weights[rows % length] * (rows // length == jax.lax.axis_index(AXIS))
            own = sums(self.rows.take(rows % length, weights * (self.count / len(rows))))
            (value, squares), gradient = across_devices(own, weights.any())
        # Autodiff cannot pass the loop over blocks, so their gradient comes as a term of value zero.
        return value + gradient @ (point - stop_gradient(point)), squares


class Compressed(NamedTuple):
    """For squared loss, the response's centre and a `Factor` stand for all rows."""

    center: Array
    root: Array
    target: Array
    rest: Array

    def means(self, loss: Loss, point: Array, rows: None) -> tuple[Array, Array]:
        skip = len(point) - self.root.shape[1]
        residuals = jnp.append(point[:skip] - self.center, self.root @ point[skip:] - self.target)
        squares = residuals @ residuals + self.rest
        return squares / 2, squares


def table_of(problem: LinearProblem) -> Held | _Spread:
    """The problem's rows. Sparse ones stay sparse, and those on devices stay there."""
    rows, count = problem.rows, problem.n_rows
    if isinstance(rows, ShardedRows):
        return _Spread(rows.on_device, problem.scaling, problem.weight, np.float64(rows.n_rows))
    # Copies of the first row add up to an eighth, so that similar row counts share one compiled loop.
    order = np.append(np.arange(count), np.zeros(_roomy(count) - count, int))
    design: Dense | _Sparse
    if problem.columns.stays_sparse:
        design, block = _sparse(problem, order)
    else:
        block = collect(rows, lambda block: block._replace(x=problem.scaling.matrix(block.x)))
        design = Dense(block.x[order])
    shares = np.pad(block.weights / problem.weight, (0, len(order) - count))
    return Held(design, block.y[order], shares, (block.y - block.response)[order], np.float64(count))


def _sums(loss: Loss, predictions: Array, y: Array, shares: Array) -> tuple[Array, Array]:
    values, slopes = jax.jvp(lambda p: linearised(loss, p, y), (predictions,), (jnp.ones_like(predictions),))
    return shares @ values, shares @ slopes**2


def _roomy(count: int) -> int:
    return count + -count % max(256, 1 << max(count.bit_length() - 4, 0))


def _sparse(problem: LinearProblem, order: np.ndarray) -> tuple[_Sparse, Block]:
    from scipy.sparse import csr_array, vstack

    @sparse_safe
    def parts(block: Block) -> list[tuple[Any, ...]]:
        x = block.x if isinstance(block.x, SparseMatrix) else SparseMatrix.of(np.asarray(block.x))
        panel = csr_array(x.panel - x.level[x.filled])
        cells = x.cells + csr_array((panel.data, x.filled[panel.indices], panel.indptr), x.shape)
        return [(cells, np.array([block.y, block.weights, block.y - block.response]))]

    matrices, vectors = zip(*problem.rows.reduce(parts, merge=list.__add__), strict=True)
    cells, scaling = vstack(matrices, format="csr"), problem.scaling
    # Centring after the product would cancel digits in these, and most of their cells are not zero.
    far = abs(scaling.center) > scaling.scale
    panel = scaling._replace(center=scaling.center[far], scale=scaling.scale[far]).matrix(
        cells[:, far].toarray()
    )
    cells.data = np.where(far[cells.indices], 0, cells.data / scaling.scale[cells.indices])
    cells.eliminate_zeros()
    cells, skip = cells[order], int(scaling.intercept)
    lengths, spare = np.diff(cells.indptr), (0, _roomy(cells.nnz + 1) - cells.nnz)
    design = _Sparse(
        np.pad(cells.data, spare),
        np.pad(cells.indices + skip, spare),
        np.pad(
            np.repeat(np.arange(len(order), dtype=cells.indices.dtype), lengths),
            spare,
            constant_values=len(order) - 1,
        ),
        cells.indptr,
        np.pad(np.where(far, 0, scaling.center / scaling.scale), (skip, 0)),
        Dense(panel[order]),
        np.flatnonzero(scaling.padded(far)),
        1 << int(lengths.max()).bit_length(),
    )
    return design, Block(None, *np.hstack(vectors))

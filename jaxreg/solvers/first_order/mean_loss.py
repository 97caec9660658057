"""A linear model's rows as pytrees, from which a compiled loop takes the mean loss on all or on a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from scipy.linalg import block_diag

from jaxreg.backend import Array
from jaxreg.design.ragged import with_offset_columns
from jaxreg.design.standardization import Standardization
from jaxreg.design.traced import RowMajorDesign
from jaxreg.design.traced_sparse import TracedSparseDesign, rounded_up
from jaxreg.losses import Loss
from jaxreg.losses.derivatives import differentiable_values
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.traced import TracedProblem
from jaxreg.rows import Block, Rows, collect, sparse_safe
from jaxreg.rows.mesh import AXIS, MeshRows, across_devices
from jaxreg.rows.shards import ShardedRows
from jaxreg.rows.sparse import SparseMatrix


class OnOneDevice(NamedTuple):
    """Batches are drawn from the first `n_rows`; any others are weightless."""

    design: Any
    """A `Design` that can `take` rows."""
    block: Block
    """Without columns. Its weights are each row's share of the mean."""
    n_rows: Array

    def means(self, loss: Loss, point: Array, rows: Array | None) -> tuple[Array, Array]:
        """Of the loss and of the squared slope: over all rows, or estimated from those with these indices."""
        design, block = self.design, self.block
        if rows is not None:
            design = design.take(rows)
            block = Block(*jax.tree.map(lambda part: part[rows], block[:4]))
            block = block._replace(weight=block.weights * (self.n_rows / len(rows)))
        return _sums(loss, block.plus_offset(design.matvec(point)), block.y, block.weights)


class OnMesh(NamedTuple):
    """Rows that stay on their devices as they are."""

    rows: MeshRows
    scaling: Standardization
    weight: Array
    n_rows: Array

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
            own = sums(self.rows.take(rows % length, weights * (self.n_rows / len(rows))))
            (value, squares), gradient = across_devices(own, weights.any())
        # Autodiff cannot pass the loop over blocks, so their gradient comes as a term of value zero.
        return value + jnp.vdot(gradient, point - stop_gradient(point)), squares


def factored_rows(columns: Columns) -> OnOneDevice:
    """A few rows whose squared losses add up to the mean of all: the intercept's, then a `Compression`'s."""
    root, target, rest = columns.factor
    skip = int(columns.intercept)
    matrix = block_diag(np.eye(skip), root, np.zeros((1, 0)))
    y = np.concatenate([np.full(skip, columns.response_center), target, [np.sqrt(rest)]])
    return OnOneDevice(RowMajorDesign(matrix), Block(None, y, np.ones(len(y))), np.float64(len(y)))


def rows_of(problem: LinearProblem) -> OnOneDevice | OnMesh:
    """The problem's rows. Sparse ones stay sparse, and those on devices stay there."""
    rows, count = problem.rows, problem.n_rows
    if isinstance(problem, TracedProblem):
        return OnOneDevice(problem.design, problem.block._replace(x=None), len(problem.block.y))
    if isinstance(rows, ShardedRows):
        return OnMesh(rows.on_device, problem.scaling, problem.weight, np.float64(rows.n_rows))
    scaling = problem.columns.scaling
    if problem.loss.has_layout:
        rows = with_offset_columns(rows, problem.loss.n_predictors)
    order = np.append(np.arange(count), np.zeros(rounded_up(count) - count, int))
    design: RowMajorDesign | TracedSparseDesign
    if problem.columns.stays_sparse:
        cells, block = _sparse_rows(rows)
        design = TracedSparseDesign.of(cells[order], scaling)
    else:
        block = collect(rows, lambda block: block._replace(x=scaling.matrix(block.x)))
        design = RowMajorDesign(block.x[order])
    shares = np.pad(block.weights / problem.weight, (0, len(order) - count))
    offset = None if block.offset is None else block.offset[order]
    return OnOneDevice(design, Block(None, block.y[order], shares, offset), np.float64(count))


def _sums(loss: Loss, predictions: Array, y: Array, shares: Array) -> tuple[Array, Array]:
    if loss.is_vector:
        values, slopes = jax.vmap(jax.value_and_grad(loss), (1, 0))(predictions, y)
        return shares @ values, shares @ (slopes**2).sum(axis=1)
    values, slopes = jax.jvp(
        lambda p: differentiable_values(loss, p, y), (predictions,), (jnp.ones_like(predictions),)
    )
    return shares @ values, shares @ slopes**2


def _sparse_rows(rows: Rows) -> tuple[Any, Block]:
    """All columns as one CSR array, and the rest of the rows."""
    from scipy.sparse import csr_array, vstack

    @sparse_safe
    def parts(block: Block) -> list[tuple[Any, ...]]:
        x = block.x if isinstance(block.x, SparseMatrix) else SparseMatrix.of(np.asarray(block.x))
        panel = csr_array(x.panel - x.level[x.filled])
        cells = x.cells + csr_array((panel.data, x.filled[panel.indices], panel.indptr), x.shape)
        return [(cells, jax.tree.map(np.array, (block.y, block.weights, block.offset)))]

    matrices, vectors = zip(*rows.reduce(parts, merge=list.__add__), strict=True)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *vectors)
    return vstack(matrices, format="csr"), Block(None, *joined)

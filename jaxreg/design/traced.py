"""Traced columns in a solver's coordinates: as one array or, if that would be large, product by product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, rarely
from jaxreg.design.products import ExplicitDesign, ImplicitDesign, bordered
from jaxreg.design.reparam import Basis, Chain, Reparam
from jaxreg.design.standardization import Standardization
from jaxreg.rows import add

_LARGE = 2**20  # From so many cells, the fresh memory of a copy costs more than several products.
_CPU_CELLS = 2**15  # A block that stays in the cache.
_ACCELERATOR_CELLS = 2**26  # One that fills a GPU.


@jax.tree_util.register_static
class Static(int):
    """A flag or a count in a `Reparam` that `jit` is not to trace."""


def traceable_scaling(center: Array, scale: Array, intercept: bool) -> Standardization:
    """A `Standardization` that can be an argument or a result of a compiled function."""
    flags: Any = Static(intercept), Static(False)
    return Standardization(center, scale, *flags)


class ColumnMajorDesign(ExplicitDesign):
    """Made from the matrix's transpose, so that a compiled loop's sums over the rows run along memory."""

    @property
    def matrix(self) -> Array:  # type: ignore[override]
        return self[0].T

    def rmatvec(self, values: Array) -> Array:
        # In the other order, XLA sums across memory, which is slower under `vmap`.
        return (self[0] @ values.T).T

    def take(self, rows: Array) -> ExplicitDesign:
        return ExplicitDesign(self[0][:, rows].T)


class RowMajorDesign(ExplicitDesign):
    """For drawing many batches of rows between passes over all."""

    def matvec(self, point: Array) -> Array:
        # In this order, XLA does not transpose the matrix at every step.
        return (self.matrix @ point.T).T

    def take(self, rows: Array) -> "RowMajorDesign":
        return RowMajorDesign(self.matrix[rows])


class Conditioning(NamedTuple):
    """From the user's columns to a solver's: standardise, whiten if need be, and standardise again."""

    outer: Standardization
    basis: Basis | None
    inner: Standardization
    is_whitened: Array
    """Otherwise the basis is the identity."""

    @property
    def reparam(self) -> Reparam:
        return Chain(self.outer, self.inner if self.basis is None else Chain(self.basis, self.inner))

    def explicit(self, x: Array) -> ExplicitDesign:
        """The design matrix as a copy."""
        z = self.outer.standardized(x)
        return ExplicitDesign(self.inner.matrix(z if self.basis is None else z @ self.basis.vectors))


@dataclass(frozen=True)
class BlockwiseDesign:
    """The products of `conditioning.explicit(x)`, which is formed a block of rows at a time."""

    x: Array
    conditioning: Conditioning

    @property
    def intercept(self) -> bool:
        return self.conditioning.inner.intercept

    def matvec(self, point: Array) -> Array:
        coef, level = point[..., self.intercept :], point[..., : self.intercept].sum(axis=-1, keepdims=True)
        return self._by_blocks(lambda z: z @ coef.T, merge=None).T + level

    def rmatvec(self, values: Array) -> Array:
        total = values.sum(axis=-1, keepdims=True)
        products = self._by_blocks(lambda z, v: v.T @ z, values.T)
        return jnp.concatenate([total[..., : self.intercept], products], axis=-1)

    def gram(self, weights: Array) -> Array:
        edge, products = self._by_blocks(lambda z, w: (w @ z, z.T @ (z * w[:, None])), weights)
        return bordered(weights.sum(), edge, products) if self.intercept else products

    def gram_diagonal(self, weights: Array) -> Array:
        return self.gram(weights).diagonal()

    def _by_blocks(self, product: Callable[..., Any], *vectors: Array, merge: Any = add) -> Any:
        outer, basis, inner, is_whitened = self.conditioning

        def over_all(basis: Basis | None) -> Any:
            def of_block(x: Array, *vectors: Array) -> Any:
                z = outer.standardized(x)
                return product(inner.standardized(z if basis is None else z @ basis.vectors), *vectors)

            return in_blocks(of_block, (self.x, *vectors), merge)

        usual = over_all(None)
        return usual if basis is None else rarely(is_whitened, lambda: over_all(basis), usual)


class FoldedDesign(BlockwiseDesign):
    """With the change of coordinates folded into the vectors, since autodiff would store every block.

    The products round about as the data itself was rounded, which will do for a derivative but not a solver.
    """

    def matvec(self, point: Array) -> Array:
        return self._unchanged.matvec(self.conditioning.reparam.to_outer(point))

    def rmatvec(self, values: Array) -> Array:
        return self.conditioning.reparam.gradient_to_inner(self._unchanged.rmatvec(values))

    @property
    def _unchanged(self) -> ImplicitDesign:
        zeros = jnp.zeros(self.x.shape[1], self.x.dtype)
        return ImplicitDesign(self.x, zeros, zeros + 1, self.intercept)


def is_large(x: Array) -> bool:
    return x.size >= _LARGE


def in_blocks(fn: Callable[..., Any], arrays: tuple[Any, ...], merge: Callable[..., Any] | None) -> Any:
    """`fn` of runs of the arrays' rows: merged, or with None joined. The first run takes the odd rows too."""
    count, width = arrays[0].shape
    cells = _CPU_CELLS if jax.default_backend() == "cpu" else _ACCELERATOR_CELLS
    size = max(cells // max(width, 1), 4 * width)
    if not is_large(arrays[0]) or count < 2 * size:
        return fn(*arrays)

    def of_run(start: Any, length: int = size) -> Any:
        return fn(*jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, length), arrays))

    first_length = size + count % size
    first, starts = of_run(0, first_length), jnp.arange(first_length, count, size)
    if merge is None:
        return jnp.concatenate([first, jax.lax.map(of_run, starts).reshape(-1, *first.shape[1:])])
    return jax.lax.scan(lambda total, start: (merge(total, of_run(start)), None), first, starts)[0]

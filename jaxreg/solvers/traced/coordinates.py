"""From the user's columns to a solver's, as one array or, where that would be large, product by product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, rarely
from jaxreg.design.products import bordered
from jaxreg.design.standardization import Standardization
from jaxreg.objectives.traced import Table
from jaxreg.rows import Block, add

T = TypeVar("T")

_LARGE = 2**20  # From so many cells, the fresh memory of a copy costs more than several products.
_CPU_CELLS, _ACCELERATOR_CELLS = 2**15, 2**26  # A block that stays in the cache, and one that fills a GPU.


class Coordinates(NamedTuple):
    """A frame, a change of basis or None, and another frame."""

    outer: tuple[Array, Array]
    basis: Array | None
    inner: tuple[Array, Array]
    turned: Array = False
    """Whether the basis is other than the identity."""

    def table(self, block: Block, intercept: bool) -> Table:
        z = Standardization(*self.outer, intercept, False).standardized(block.x)
        return standard_table(
            block, z if self.basis is None else z @ self.basis, Standardization(*self.inner, intercept, False)
        )

    def to_outer(self, point: Array, intercept: bool) -> Array:
        point = Standardization(*self.inner, intercept, False).to_outer(point)
        if self.basis is not None:
            point = point.at[intercept:].set(self.basis @ point[intercept:])
        return Standardization(*self.outer, intercept, False).to_outer(point)

    def ridge(self, l2: Array, intercept: bool) -> Array:
        """The Hessian of an l2 term on the user's parameters."""
        moves = self.moves(intercept)
        return (moves * l2[None]) @ moves.T

    def moves(self, intercept: bool) -> Array:
        """A row of the user's parameters for a unit step in each of the solver's."""
        eye = jnp.eye(intercept + len(self.inner[0]), dtype=self.inner[0].dtype)
        return jax.vmap(lambda move: self.to_outer(move, intercept))(eye)


@dataclass(frozen=True)
class LazyTable:
    """The products of a `Table`, taken from the user's columns a block at a time."""

    block: Block
    coordinates: Coordinates
    intercept: bool

    @property
    def y(self) -> Array:
        return self.block.y

    @property
    def shares(self) -> Array:
        return shares_of(self.block)

    def predict(self, point: Array) -> Array:
        return self.times(point) + (0 if self.block.offset is None else self.block.offset)

    def times(self, point: Array) -> Array:
        coef, level = point[self.intercept :], point[: self.intercept].sum()
        return self._by_blocks(lambda z: z @ coef, merge=None) + level

    def pull(self, values: Array) -> Array:
        return jnp.append(values.sum()[None][: self.intercept], self._by_blocks(lambda z, v: v @ z, values))

    def gram(self, factors: Array) -> Array:
        weights = self.shares * factors
        edge, products = self._by_blocks(lambda z, w: (w @ z, z.T @ (z * w[:, None])), weights)
        return bordered(weights.sum(), edge, products) if self.intercept else products

    def _by_blocks(self, product: Callable[..., Any], *vectors: Array, merge: Any = add) -> Any:
        outer, inner = (
            Standardization(*parts, False, False)
            for parts in (self.coordinates.outer, self.coordinates.inner)
        )

        def over_all(basis: Array | None) -> Any:
            def of(x: Array, *vectors: Array) -> Any:
                z = outer.standardized(x)
                return product(inner.standardized(z if basis is None else z @ basis), *vectors)

            return in_blocks(of, (self.block.x, *vectors), merge)

        basis, usual = self.coordinates.basis, over_all(None)
        return usual if basis is None else rarely(self.coordinates.turned, lambda: over_all(basis), usual)


class BareTable(LazyTable):
    """With products of the columns as they are, since autodiff would store every block.

    They round about as the data itself was rounded, which will do for a derivative but not for a solver.
    """

    def times(self, point: Array) -> Array:
        params = self.coordinates.to_outer(point, self.intercept)
        return self.block.x @ params[self.intercept :] + params[: self.intercept].sum()

    def pull(self, values: Array) -> Array:
        sums = jnp.append(values.sum()[None][: self.intercept], values @ self.block.x)
        return self.coordinates.moves(self.intercept) @ sums

    def squares(self) -> Array:
        return self.times(jnp.ones(self.intercept + self.block.x.shape[1], self.block.x.dtype)) ** 2


def is_large(x: Array) -> bool:
    return bool(x.size >= _LARGE)


def shares_of(block: Block) -> Array:
    return block.weights / block.weights.sum()


def standard_table(block: Block, x: Array, scaling: Standardization) -> Table:
    offset = jnp.zeros((), x.dtype) if block.offset is None else block.offset
    return Table(scaling.matrix(x).T, block.y, shares_of(block), offset)


def in_blocks(fn: Callable[..., T], arrays: tuple[Any, ...], merge: Callable[[T, T], T] | None) -> T:
    """`fn` of runs of the arrays' rows: merged, or with None joined. The first run takes the odd rows too."""
    (count, width), on_cpu = arrays[0].shape, jax.default_backend() == "cpu"
    size = max((_CPU_CELLS if on_cpu else _ACCELERATOR_CELLS) // max(width, 1), 4 * width)
    if not is_large(arrays[0]) or count < 2 * size:
        return fn(*arrays)

    def of(start: Array, length: int = size) -> T:
        return fn(*jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, length), arrays))

    first, starts = of(0, size + count % size), jnp.arange(size + count % size, count, size)
    if merge is None:
        return jnp.append(first, jax.lax.map(of, starts))  # type: ignore[arg-type, return-value]
    return jax.lax.scan(lambda total, start: (merge(total, of(start)), None), first, starts)[0]

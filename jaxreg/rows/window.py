"""A run of one device's rows, for code on the host that is written for NumPy blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.rows.matrix import Matrix
from jaxreg.runtime import using_xla


@dataclass(frozen=True, eq=False)
class Window(Matrix):
    """`(x - center) / scale` for `size` rows of one device's array, or for those of them in `kept`."""

    shard: jax.Array
    start: int
    size: int
    center: np.ndarray
    scale: np.ndarray
    kept: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.size if self.kept is None else len(self.kept), self.shard.shape[1]

    def dense(self) -> np.ndarray:
        return self._gathered(self._run(_cells, None))

    def rows(self, chosen: Any) -> np.ndarray:
        places = self.start + self._gathered(np.arange(self.size))[chosen]
        return (fetched(self.shard, places) - self.center) / self.scale

    def times(self, right: np.ndarray) -> np.ndarray:
        return self._gathered(self._run(jnp.matmul, right))

    def left_times(self, left: np.ndarray) -> np.ndarray:
        return self._run(_left_times, self._spread(left))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return self._run(_gram, self._spread(weights))

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return self._run(_squares, self._spread(weights))

    def largest(self) -> np.ndarray:
        return self._run(_largest, None)

    def standardized(self, center: np.ndarray, scale: np.ndarray) -> "Window":
        return replace(self, center=self.center + center * self.scale, scale=self.scale * scale)

    def _gathered(self, values: np.ndarray) -> np.ndarray:
        return values if self.kept is None else values[self.kept]

    def _spread(self, values: np.ndarray) -> np.ndarray:
        if self.kept is None:
            return values
        spread = np.zeros((*values.shape[:-1], self.size), values.dtype)
        spread[..., self.kept] = values
        return spread

    def _run(self, product: Callable[..., Array], operand: np.ndarray | None) -> np.ndarray:
        present = None if self.kept is None else self._spread(np.ones(len(self.kept), bool))
        with using_xla(), jax.set_mesh(None):
            placed = (self.shard, self.start, self.center, self.scale, present)
            return np.array(_product(product, self.size, *placed, operand))


@partial(jax.jit, static_argnums=(0, 1))
def _product(
    fn: Any,
    size: int,
    shard: Array,
    start: Array,
    center: Array,
    scale: Array,
    present: Array,
    operand: Array,
) -> Array:
    # Widening comes first, so no product is ever taken in float32, or in a GPU's shorter TF32.
    z = (jax.lax.dynamic_slice_in_dim(shard, start, size).astype(np.float64) - center[None]) / scale[None]
    return fn(z if present is None else jnp.where(present[:, None], z, 0), operand)


def _cells(z: Array, _: None) -> Array:
    return z


def _largest(z: Array, _: None) -> Array:
    return abs(z).max(axis=0)


def _left_times(z: Array, left: Array) -> Array:
    return left @ z


def _gram(z: Array, weights: Array) -> Array:
    return z.T @ (z * weights[:, None])


def _squares(z: Array, weights: Array) -> Array:
    return weights @ z**2


def fetched(shard: jax.Array, rows: np.ndarray) -> np.ndarray:
    """Some rows, on the host. Their number is padded to a power of four, so that few gathers are compiled."""
    padded = np.zeros(max(4 ** -(-len(rows).bit_length() // 2), 64), np.int64)
    padded[: len(rows)] = rows
    with using_xla(), jax.set_mesh(None):
        return np.asarray(_gather(shard, padded))[: len(rows)].astype(np.float64)


@jax.jit
def _gather(shard: Array, rows: Array) -> Array:
    return shard[rows]

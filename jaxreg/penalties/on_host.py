"""Subproblems whose work depends on the values, such as an active set, called from inside a JAX trace."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace

_PIECE = 96_000
"""Bytes. JAX 0.10 copies a larger operand on XLA's own threads, which deadlocks where there is one core."""
F = TypeVar("F", bound=Callable[..., Any])


def on_host(method: F, *, is_scalar: bool = False) -> F:
    """A regularizer's NumPy method, which a trace runs in float64 through a callback.

    Its result has the shape of its last argument, unless it `is_scalar`. It has no derivative.
    """

    @wraps(method)
    def dispatched(regularizer: Any, *arrays: Array) -> Array:
        if all(namespace(array) is np for array in (regularizer.low, *arrays)):
            return method(regularizer, *arrays)
        leaves, tree = jax.tree.flatten((regularizer, *arrays))
        leaves = [jax.lax.stop_gradient(jnp.asarray(leaf)) for leaf in leaves]
        dtypes, shapes = [leaf.dtype for leaf in leaves], [leaf.shape for leaf in leaves]
        shape = () if is_scalar else shapes[-1]

        def in_numpy(*packed: Any) -> np.ndarray:
            args = jax.tree.unflatten(tree, map(_unpacked, packed, dtypes, shapes))
            with np.errstate(all="ignore"):
                return np.array(method(*args), dtypes[-1]).reshape(*shape, 1).view(np.uint8)

        # The callback's thread does not share the caller's 64-bit mode, and would round numbers. Bytes pass.
        like = jax.ShapeDtypeStruct((*shape, dtypes[-1].itemsize), np.uint8)
        found = jax.pure_callback(in_numpy, like, *map(_packed, leaves), vmap_method="sequential")
        return jax.lax.bitcast_convert_type(found, dtypes[-1])

    return cast(F, dispatched)


def scalar_on_host(method: F) -> F:
    return on_host(method, is_scalar=True)


def _packed(leaf: jax.Array) -> list[jax.Array]:
    flat = jax.lax.bitcast_convert_type(leaf, np.uint8).ravel()
    return jnp.split(flat, np.arange(_PIECE, len(flat), _PIECE))


def _unpacked(pieces: list[Any], dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.concatenate(pieces).view(dtype).reshape(shape)
    return array.astype(np.float64) if array.dtype.kind == "f" else array

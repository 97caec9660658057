"""Subproblems whose work depends on the values, such as an active set, called from inside a JAX trace."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxreg.backend import Array, namespace

F = TypeVar("F", bound=Callable[..., Any])


def on_host(method: F, *, is_scalar: bool = False) -> F:
    """A regularizer's NumPy method, which a trace runs in float64 through a callback.

    Its result has the shape of its last argument, unless it `is_scalar`. It has no derivative.
    """

    def in_numpy(dtype: Any, *args: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(method(*jax.tree.map(_widened, args)), dtype)

    @wraps(method)
    def dispatched(regularizer: Any, *arrays: Array) -> Array:
        if all(namespace(array) is np for array in (regularizer.low, *arrays)):
            return method(regularizer, *arrays)
        like = jax.ShapeDtypeStruct(() if is_scalar else arrays[-1].shape, arrays[-1].dtype)
        args = jax.lax.stop_gradient((regularizer, *arrays))
        return jax.pure_callback(
            lambda *args: in_numpy(like.dtype, *args), like, *args, vmap_method="sequential"
        )

    return cast(F, dispatched)


def scalar_on_host(method: F) -> F:
    return on_host(method, is_scalar=True)


def _widened(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(np.float64) if array.dtype.kind == "f" else array

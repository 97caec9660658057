"""One spelling for code that runs both on NumPy arrays and inside a JAX trace."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

T = TypeVar("T")


def namespace(array: Array) -> Any:
    """`jax.numpy` for a JAX array, otherwise `numpy`."""
    return jnp if isinstance(array, jax.Array) else np


def epsilon(array: Array) -> float:
    """The rounding unit of the array's dtype."""
    return float(np.finfo(array.dtype).eps)


def cond(test: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` on a JAX boolean, otherwise a plain `if`."""
    if isinstance(test, jax.Array):
        return jax.lax.cond(test, if_true, if_false)
    return if_true() if test else if_false()


def select(test: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees that are both at hand."""
    if isinstance(test, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(test, a, b), if_true, if_false)
    return if_true if test else if_false


def while_loop(test: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` when the test gives a JAX boolean, otherwise a plain `while`."""
    going = test(state)
    if isinstance(going, jax.Array):
        return jax.lax.while_loop(test, body, state)
    while going:
        state = body(state)
        going = test(state)
    return state

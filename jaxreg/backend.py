"""One spelling for code that runs both on NumPy arrays and inside a JAX trace."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias, TypeVar

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = np.ndarray | Any
"""A NumPy array, a JAX array or a tracer. The type checker holds each use of it to NumPy's interface."""
Scalar: TypeAlias = float | Any
"""One number, which in a trace is a JAX array. Each use of it is held to a float's interface."""
Integer: TypeAlias = int | Any
"""Likewise a count, a status code or a flag."""
Product: TypeAlias = Callable[[Array], Array]
"""A matrix that is known by its product with a vector, or with several."""

T = TypeVar("T")
EPS = np.finfo(np.float64).eps
_HOST = (np.ndarray, np.generic)  # Checked first: a check against `jax.Array` is slow for small fits.


def namespace(array: Array) -> Any:
    """`jax.numpy` for a JAX array, otherwise `numpy`."""
    return np if isinstance(array, _HOST) or not isinstance(array, jax.Array) else jnp


def special(array: Array) -> Any:
    """SciPy's special functions, or for a JAX array JAX's."""
    import scipy.special

    return scipy.special if namespace(array) is np else jax.scipy.special


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced, so that its value is not known."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def cast(tree: Any, dtype: Any) -> Any:
    """The pytree with its real numbers in this dtype, and its integers and booleans as they are."""

    def converted(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(converted, tree)


def epsilon(array: Array) -> float:
    """The rounding unit of the array's dtype."""
    return _epsilon(array.dtype)


@cache
def _epsilon(dtype: Any) -> float:
    return float(np.finfo(dtype).eps)


def cond(test: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """One of two cheap computations. A trace runs both, which is faster than branching."""
    if namespace(test) is jnp:
        return select(test, if_true(), if_false())
    return if_true() if test else if_false()


@jax.custom_batching.custom_vmap
def _anywhere(test: Array) -> Array:
    """The test; under `vmap`, whether it holds for any member."""
    return test


_anywhere.def_vmap(lambda size, batched, tests: (_anywhere(tests.any()), False))


def rarely(test: Array, instead: Callable[[], T], usual: Any) -> T:
    """`instead()` if the test holds. Unlike `cond`, under `vmap` it is free unless some member needs it."""
    if namespace(test) is jnp:
        return jax.lax.cond(_anywhere(test), lambda: select(test, instead(), usual), lambda: usual)
    return instead() if test else usual


def select(test: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees that are both at hand."""
    if namespace(test) is jnp:
        return jax.tree.map(lambda a, b: jnp.where(test, a, b), if_true, if_false)
    return if_true if test else if_false


def map_in_batches(fn: Callable[[Array], Array], rows: Array, most: int) -> Array:
    """`vmap` on at most so many rows at a time, but at least one, which bounds the memory."""
    size = max(most, 1)
    return jax.vmap(fn)(rows) if size >= len(rows) else jax.lax.map(fn, rows, batch_size=size)


def while_loop(test: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` when the test gives a JAX boolean, otherwise a plain `while`."""
    going = test(state)
    if isinstance(going, jax.Array):
        return jax.lax.while_loop(test, body, state)
    while going:
        state = body(state)
        going = test(state)
    return state

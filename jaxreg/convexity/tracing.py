"""From a user's function of a pytree to a function of one float64 vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Layout:
    """Where each leaf of a pytree lies in a flat vector."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def unflatten(self, vector: Any) -> Any:
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(vector[start:stop].reshape(shape))
            start = stop
        return jax.tree.unflatten(self.tree, leaves)


def as_pytree(value: Any) -> Any:
    """Read lists of plain numbers as arrays, as NumPy does. Every other container stays a pytree."""

    def numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(n, int | float) or numbers(n) for n in node)

    return jax.tree.map(lambda n: np.asarray(n) if numbers(n) else n, value, is_leaf=numbers)


def flatten(value: Any) -> tuple[np.ndarray, Layout]:
    """A pytree of real numbers as one float64 vector, and the way back."""
    leaves, tree = jax.tree.flatten(as_pytree(value))
    arrays = [np.asarray(leaf) for leaf in leaves]
    for array in arrays:
        if array.dtype.kind not in "iu" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"The function's input must hold real numbers, not {array.dtype}.")
    if not sum(array.size for array in arrays):
        raise ValueError("The function's input holds no numbers.")
    vector = np.concatenate([array.astype(np.float64).ravel() for array in arrays])
    return vector, Layout(tree, tuple(array.shape for array in arrays))


def widen(leaf: Any) -> Any:
    """A fresh float64 copy of a float array: JAX may remember the original object rounded to float32."""
    if isinstance(leaf, jax.core.Tracer):
        return leaf
    if isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.asarray(np.array(leaf, dtype=np.float64))
    return leaf


def flat_function(fn: Callable[..., Any], layout: Layout, args: tuple[Any, ...]) -> Callable[[Any], Any]:
    """`fn(x, *args)` as a scalar function of a flat vector. Call it with 64-bit mode on."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument write args=(a,).")
    wide = jax.tree.map(widen, tuple(args))

    def scalar(vector: Any) -> Any:
        result = fn(layout.unflatten(vector), *wide)
        if not isinstance(result, jax.Array | np.ndarray | np.number | int | float):
            raise TypeError(f"fn must return one number, not {type(result).__name__}.")
        if np.size(result) != 1:
            raise ValueError(f"fn must return one number, not shape {np.shape(result)}. Sum it, perhaps.")
        if jnp.iscomplexobj(result):
            raise TypeError("fn must return a real number, not a complex one.")
        return jnp.asarray(result, dtype=float).reshape(())

    return scalar

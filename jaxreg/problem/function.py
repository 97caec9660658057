"""An objective that the user wrote over the parameters, `fn(params, *args)`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg.backend import Array
from jaxreg.tracing import fresh_jaxpr, specialised

MAX_DENSE = 1000
"""The most parameters for which the whole Hessian is formed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Function:
    """The objective as a function of one flat float64 vector. Its arrays are pytree leaves."""

    arrays: list[Array]
    flat: Callable[[Array, list[Array]], Array] = field(metadata={"static": True})
    unravel: Callable[[Array], Any] = field(metadata={"static": True})

    @classmethod
    def of(cls, fn: Callable[..., Any], start: Any, args: tuple[Any, ...]) -> tuple["Function", np.ndarray]:
        """The function and its flat start. Call it, and use them, with JAX's 64-bit mode on."""
        point, unravel = ravel_pytree(
            jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf, np.float64)), start)
        )
        tree: Any
        leaves, tree = jax.tree.flatten(args)
        places = [i for i, leaf in enumerate(leaves) if np.ndim(leaf)]

        def flat(point: Array, arrays: list[Array]) -> Array:
            given = dict(zip(places, arrays, strict=True))
            value = jnp.asarray(
                fn(unravel(point), *tree.unflatten(given.get(*pair) for pair in enumerate(leaves)))
            )
            if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
                raise ValueError(f"fn must return one real number, not {value.dtype} of shape {value.shape}.")
            return value.astype(point.dtype)

        arrays: list[Array] = [np.asarray(leaves[i]) for i in places]
        arrays = [jnp.asarray(a.astype(np.float64) if a.dtype.kind == "f" else a) for a in arrays]
        fresh_jaxpr(flat, point, arrays)  # Rounded copies of fn's arrays must go before it is differentiated.
        return cls(arrays, flat, unravel), np.asarray(point)

    def __call__(self, point: Array) -> Array:
        return self.flat(point, self.arrays)

    def on_rows(self, point: Array, rows: Array) -> Array:
        """The value with every array argument cut down to these rows."""
        return self.flat(point, [array[rows] for array in self.arrays])

    @property
    def n_rows(self) -> int:
        lengths = sorted({len(array) for array in self.arrays})
        if len(lengths) != 1:
            raise ValueError(
                f"Mini-batches slice the arrays in args, which need one length; they have {lengths}."
            )
        return lengths[0]


class Derivatives:
    """A function's compiled value, gradient and Hessian products, on NumPy vectors."""

    def __init__(self, function: Function, like: np.ndarray) -> None:
        self.function, self._like = function, like

    def value_and_gradient(self, point: np.ndarray) -> tuple[np.float64, np.ndarray]:
        value, gradient, _ = self._run(point, point)
        return np.float64(value), np.asarray(gradient)

    def hessian_times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return np.asarray(self._run(point, vector)[2])

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """Column by column, so that memory stays that of one gradient."""
        columns = np.array([self.hessian_times(point, unit) for unit in np.eye(len(point))])
        return (columns + columns.T) / 2

    def top_curvature(self, point: np.ndarray) -> float:
        """The largest size of an eigenvalue of the Hessian, by power iteration."""
        vector = np.random.default_rng(0).standard_normal(len(point))
        for _ in range(30):
            vector = self.hessian_times(point, vector / (np.linalg.norm(vector) or 1))
        return float(np.linalg.norm(vector))

    @cached_property
    def _run(self) -> Callable[[np.ndarray, np.ndarray], Any]:
        def everything(function: Function, point: Array, vector: Array) -> tuple[Array, ...]:
            (value, gradient), (_, product) = jax.jvp(jax.value_and_grad(function), (point,), (vector,))
            return value, gradient, product

        return partial(specialised(everything, self.function, self._like, self._like), self.function)

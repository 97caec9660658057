"""An objective that the user wrote over the parameters, `fn(params, *args)`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg.backend import EPS, Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.objectives import rewriting
from jaxreg.objectives.indexing import check_indices
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.objectives.rewriting import Response
from jaxreg.tracing import specialised

MAX_DENSE = 1000
"""The most parameters for which a first-order solver, or the smoothing of kinks, forms the whole Hessian."""
_POWER_STEPS = 30
_START_SHARE = 1e-3  # Near zero, a parameter's differences must still stand out from rounding.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Function:
    """The objective as a function of one flat float64 vector. Its arrays are pytree leaves."""

    arrays: list[Array]
    flat: Callable[[Array, list[Array]], Array] = field(metadata={"static": True})
    unravel: Callable[[Array], Any] = field(metadata={"static": True})
    primitives: frozenset[str] = field(default=frozenset(), metadata={"static": True})
    """The names of the operations that it is made of."""

    @classmethod
    def of(cls, fn: Callable[..., Any], start: Any, args: tuple[Any, ...]) -> tuple["Function", np.ndarray]:
        """The function and its flat start. Call it, and use them, with JAX's 64-bit mode on."""
        start = jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf, np.float64)), start)
        unravel: Any
        point, unravel = ravel_pytree(start)
        tree: Any
        leaves, tree = jax.tree.flatten(args)
        places = [i for i, leaf in enumerate(leaves) if np.ndim(leaf)]

        def flat(point: Array, arrays: list[Array]) -> Array:
            given = dict(zip(places, arrays, strict=True))
            args = tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
            value = jnp.asarray(fn(unravel(point), *args))
            if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
                raise ValueError(f"fn must return one real number, not {value.dtype} of shape {value.shape}.")
            return value.astype(point.dtype)

        arrays: list[Array] = [np.asarray(leaves[i]) for i in places]
        arrays = [jnp.asarray(a.astype(np.float64) if a.dtype.kind == "f" else a) for a in arrays]
        # Rounded copies of fn's arrays must go before it is differentiated.
        closed = fresh_jaxpr(flat, point, arrays)[0]
        check_indices("fn", closed.jaxpr, [*closed.consts, None, *arrays])
        return cls(arrays, flat, unravel, rewriting.primitives(closed.jaxpr)), np.asarray(point)

    def guarded(self, among: frozenset[str] = rewriting.SINGULAR) -> "Function":
        """The same values, with derivatives that pass by infinite intermediate values and slopes."""

        def flat(point: Array, arrays: list[Array]) -> Array:
            return rewriting.guarded(lambda point: self.flat(point, arrays), point, among)

        return replace(self, flat=flat)

    @cached_property
    def kernels(self) -> dict[str, Any]:
        """What `Derivatives` has compiled, which all runs on this function share."""
        return {}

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


def rounding(point: np.ndarray, value: float, gradient: np.ndarray) -> Array:
    """How far rounding, of the value and of the parameters, may have moved a function's value."""
    return ROUNDING_UNITS * EPS * (abs(value) + abs(gradient) @ abs(point))


@dataclass(frozen=True)
class Derivatives:
    """A function's compiled value, gradient and Hessian products, on NumPy vectors."""

    function: Function
    start: np.ndarray
    guards: bool = True
    """Whether to turn to the guarded function where autodiff fails."""

    def evaluate(
        self, point: np.ndarray, vector: np.ndarray | None = None
    ) -> tuple[np.float64, np.ndarray, np.ndarray]:
        """The value, the gradient, and the Hessian's product with the vector."""
        vector = np.zeros_like(point) if vector is None else vector
        value, gradient, product = self._run("plain", point, vector)
        if self.guards and np.isfinite(value) and not np.isfinite(gradient.sum() + product.sum()):
            value, gradient, product = self._run("guarded", point, vector)
        return np.float64(value), gradient, product

    def value_and_gradient(self, point: np.ndarray) -> tuple[np.float64, np.ndarray]:
        return self.evaluate(point)[:2]

    def hessian_times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.evaluate(point, vector)[2]

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """Column by column, so that memory stays that of one gradient."""
        units = np.eye(len(point))
        columns = np.array([self._run("plain", point, unit)[2] for unit in units])
        if self.guards and not np.isfinite(columns).all() and np.isfinite(self.evaluate(point)[0]):
            columns = np.array([self._run("guarded", point, unit)[2] for unit in units])
        return (columns + columns.T) / 2

    def top_curvature(self, point: np.ndarray) -> float:
        """The largest size of an eigenvalue of the Hessian, by power iteration."""
        vector = np.random.default_rng(0).standard_normal(len(point))
        for _ in range(_POWER_STEPS):
            vector = self.hessian_times(point, vector / (np.linalg.norm(vector) or 1))
        return float(np.linalg.norm(vector))

    def response(self, point: np.ndarray, direction: np.ndarray, yardstick: np.ndarray) -> Response:
        """How the value would vary along the direction, if nothing underflowed or saturated."""
        kernels, args = self.function.kernels, (self.function, point, direction, yardstick)
        if "response" not in kernels:
            kernels["response"] = specialised(rewriting.response, *args)
        return Response(*map(np.bool_, kernels["response"](*args)))

    def is_singular(self, point: np.ndarray) -> bool:
        """Whether plain autodiff gives derivatives that are not finite."""
        return not np.isfinite(self._run("plain", point, np.zeros_like(point))[1:]).all()

    def _run(
        self, form: Literal["plain", "guarded"], point: np.ndarray, vector: np.ndarray
    ) -> list[np.ndarray]:
        kernels = self.function.kernels
        if form not in kernels:
            function = self.function if form == "plain" else self.function.guarded()
            try:
                kernels[form] = specialised(_forward_over_reverse, function, point, point)
            except TypeError:
                # JAX has no other way to ask whether a `custom_vjp`'s rules admit forward mode.
                kernels[form] = partial(_by_differences, specialised(_reverse, function, point), self.start)
        return [np.asarray(part) for part in kernels[form](self.function, point, vector)]


def _forward_over_reverse(function: Function, point: jax.Array, vector: jax.Array) -> tuple[jax.Array, ...]:
    (value, gradient), (_, product) = jax.jvp(jax.value_and_grad(function), (point,), (vector,))
    return value, gradient, product


def _reverse(function: Function, point: jax.Array) -> tuple[jax.Array, ...]:
    return jax.value_and_grad(function)(point)


def _by_differences(
    reverse: Callable[..., Any], start: np.ndarray, function: Function, point: np.ndarray, vector: np.ndarray
) -> tuple[Array, ...]:
    """The Hessian's product from central differences of the gradient, as for a solver of ODEs."""
    value, gradient = reverse(function, point)
    if not vector.any():
        return value, gradient, vector
    sizes = np.maximum(abs(point), _START_SHARE * np.where(start == 0, 1, abs(start)))
    step = EPS ** (1 / 3) / abs(vector / sizes).max()
    ahead, behind = (np.asarray(reverse(function, point + side * step * vector)[1]) for side in (1, -1))
    return value, gradient, (ahead - behind) / (2 * step)

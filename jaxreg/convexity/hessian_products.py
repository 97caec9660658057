"""The Hessian of a user's function as an operator on flat vectors, with the data whole or in batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg import progress
from jaxreg.backend import Array, Product, cast, epsilon
from jaxreg.convexity.domain import flat_function, flatten
from jaxreg.linalg.lanczos import Lanczos
from jaxreg.models import Parts, has_modules, split
from jaxreg.rows.datasets import Batch, Dataset, InMemory, Streamed, map_rows
from jaxreg.runtime import using_xla
from jaxreg.tracing import Program, compiled, specialized, trace

MOST_DENSE = 10_000
"""Parameters. Their Hessian takes 0.8 GB, and finding its eigenvalues five times that."""
_SHARPNESS_TOLERANCE = 1e-3  # Of the residual. The eigenvalue's error is about its square.
_SAME_MEAN = 1e-3  # Repeating the rows changes a mean by rounding alone, and a sum by far more than this.


def on_trained_leaves(fn: Callable[..., Any], x: Any) -> tuple[Callable[..., Any], Any]:
    """For an Equinox or NNX model, the function of its trained arrays, and those. Otherwise both as given."""
    if not (callable(fn) and has_modules(x)):
        return fn, x
    parts, join = split(x, "x")
    return lambda trained, *args: fn(join(Parts(trained, parts.held)), *args), parts.trained


@contextmanager
def hessian_operator(
    fn: Callable[..., Any], x: Any, args: Any, batch_size: int | None, batches: Any, seed: int
) -> Iterator[Lanczos]:
    """Lanczos's method on the Hessian of `fn(x, *args)`, or of the mean of `fn(x, *batch, *args)`."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument write args=(a,).")
    if batch_size is not None and batches is not None:
        raise ValueError("Give batch_size, to slice the arrays in args, or batches; not both.")
    fn, x = on_trained_leaves(fn, x)
    point, layout = flatten(x)
    if not np.isfinite(point).all():
        raise ValueError("x holds NaN or infinite entries.")
    # Where the whole matrix can be had, the answers agree with it. A large float32 model stays float32.
    is_narrow = (
        all(getattr(leaf, "itemsize", 8) <= 4 for leaf in jax.tree.leaves(x)) and len(point) > MOST_DENSE
    )
    point = point.astype(np.float32 if is_narrow else np.float64, copy=False)
    settings = () if batch_size is not None else tuple(args)

    def value(point: Array, batch: Batch) -> Array:
        return flat_function(fn, layout, (*cast(batch, point.dtype), *settings))(point)

    precision = jax.enable_x64(False) if is_narrow else nullcontext()
    # On a GPU, a float32 product is otherwise rounded to ten bits.
    with using_xla(), precision, jax.default_matmul_precision("highest"), progress.showing(None):
        if batches is not None:
            times = _in_batches(value, point, Streamed("batches", batches))
        elif batch_size is not None:
            data = InMemory.of("args", args, batch_size)
            times = _in_batches(value, point, InMemory(jax.device_put(data.arrays), data.batch_size))
        else:
            times = _linearized(partial(value, batch=()), point)
        yield Lanczos(_checked(times), len(point), point.dtype, np.random.default_rng(seed))


def sharpness_of(loss: Callable[[Parts, Batch], Array], data: Dataset) -> Callable[[Parts], float]:
    """The largest eigenvalue of the mean loss's Hessian, as a function of a model that is being trained."""

    def product(argument: tuple[Parts, Array], batch: Batch) -> Array:
        parts, vector = argument
        point, unravel = ravel_pytree(parts.trained)

        def value(point: Any) -> Array:
            return loss(Parts(unravel(point), parts.held), batch)

        times = _pullback(value, point)
        return times(vector.astype(point.dtype))[0].astype(vector.dtype)

    mean_product = data.averaged(product)

    def sharpness(parts: Parts) -> float:
        leaves = jax.tree.leaves(parts.trained)
        dtype = jnp.promote_types(jnp.result_type(*leaves), jnp.float32)
        size = sum(leaf.size for leaf in leaves)

        def times(vector: np.ndarray) -> np.ndarray:
            return _finite(mean_product((parts, vector)))

        try:
            return Lanczos(times, size, dtype, np.random.default_rng(0)).largest(1, _SHARPNESS_TOLERANCE)[0][
                0
            ]
        except _NotFiniteError:  # A run that diverges should end by its own message.
            return np.nan

    return sharpness


class _NotFiniteError(ValueError):
    pass


def _finite(product: Array) -> np.ndarray:
    product = np.asarray(product)
    if not np.isfinite(product).all():
        raise _NotFiniteError(
            "The derivatives of fn are not finite at x: it is undefined there, or not smooth."
        )
    return product


def _checked(times: Callable[[np.ndarray], Array]) -> Product:
    counter = count(1)

    def checked(vector: np.ndarray) -> np.ndarray:
        progress.report("Hessian products", next(counter))
        return _finite(times(vector))

    return checked


def _pullback(scalar: Callable[[Array], Array], point: Array) -> Callable[[Array], tuple[Array]]:
    """The Hessian is symmetric, so reverse mode gives its product. An ODE's adjoint has no other mode."""
    return jax.vjp(jax.grad(scalar), point)[1]


@dataclass(frozen=True)
class _Linearization:
    """It equals any other of the same program, so a second call neither differentiates nor compiles."""

    program: Program

    def __call__(self, constants: Any, point: Array) -> Any:
        return _pullback(partial(self.program, constants), point)


def _linearized(scalar: Callable[[Array], Array], point: np.ndarray) -> Callable[[np.ndarray], Array]:
    """The gradient's intermediate values are found once, which spares each product a third of its work."""
    program, constants = trace(scalar, point)
    pullback = compiled(_Linearization(program), constants, point)(constants, point)
    return partial(compiled(_pulled_back, pullback, point), pullback)


def _pulled_back(pullback: Callable[[Array], tuple[Array]], vector: Array) -> Array:
    return pullback(vector)[0]


def _in_batches(
    value: Callable[[Array, Batch], Array], point: np.ndarray, data: Dataset
) -> Callable[[np.ndarray], Array]:
    def product(argument: tuple[Array, Array], batch: Batch) -> Array:
        point, vector = argument
        return _pullback(lambda point: value(point, batch), point)(vector)[0]

    mean_product, placed = data.averaged(product), jax.device_put(point)
    if isinstance(data, Streamed):
        _require_mean(product, placed, next(iter(data)))
    elif data.batch_size is not None:
        _require_mean(product, placed, map_rows(lambda array: array[: data.batch_size], data.arrays))
    return lambda vector: mean_product((placed, vector))


def _require_mean(product: Callable[[tuple[Array, Array], Batch], Array], point: Array, batch: Batch) -> None:
    """Averaging a sum over batches would give eigenvalues that depend on the batches' size."""

    def once_and_twice(argument: tuple[Array, Array], batch: Batch) -> tuple[Array, Array]:
        repeated = map_rows(lambda array: jnp.concatenate([array, array]), batch)
        return product(argument, batch), product(argument, repeated)

    argument = point, np.random.default_rng(0).standard_normal(len(point), point.dtype)
    once, twice = map(np.asarray, specialized(once_and_twice, argument, batch)(argument, batch))
    if abs(twice - once).max() > max(_SAME_MEAN, epsilon(once) ** 0.5) * abs(once).max():
        raise ValueError(
            "In batches, fn must be a mean over the rows, plus any penalty; but its Hessian changes when the "
            "rows are repeated. Use jnp.mean in place of jnp.sum."
        )

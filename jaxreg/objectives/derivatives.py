"""A function's derivatives at a point: compiled for work on the host, or inside a trace."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import progress
from jaxreg.backend import Array, Integer, Product, Scalar, epsilon, map_in_batches, namespace
from jaxreg.objectives import rewriting
from jaxreg.objectives.differentiable import Smooth, linearized
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.objectives.rewriting import Response
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.tracing import compiled_quickly

DENSE = 100
"""The most parameters for which Newton's method and its test form the Hessian, at one product for each."""
MAX_DENSE = 1000
"""The most for which a first-order solver, or the smoothing of kinks, does."""
_MOST_CELLS = 2**20  # In the arrays of one batch of Hessian products.
_POWER_STEPS = 30
_START_SHARE = 1e-3  # A parameter that nears zero keeps this much of its first size,
_VALUE_SHARE = 1e-6  # and a point next to zero gets its size from this much of the value.


def rounding(point: Array, value: Scalar, gradient: Array) -> Scalar:
    """How far rounding, of the value and of the parameters, may have moved a function's value."""
    return ROUNDING_UNITS * epsilon(point) * (abs(value) + abs(gradient) @ abs(point))


def least_sizes(start: Array) -> Array:
    """What stands for a parameter's size in a difference of gradients, should it come near zero."""
    return _START_SHARE * namespace(start).where(start == 0, 1, abs(start))


def sizes_with_start(point: Array, start: Array) -> Array:
    """Each parameter's size, against which its step is judged."""
    return namespace(point).sqrt(point**2 + (_START_SHARE * start) ** 2)


def squared_size(sizes: Array, value: Scalar, diagonal: Array) -> Scalar:
    """That of a whole point, in the metric of the Hessian's `diagonal`, and so in the units of the value."""
    return diagonal @ sizes**2 + _VALUE_SHARE * abs(value)


def box_of(penalty: Regularizer | None) -> tuple[Array, Array]:
    """The lower and the upper bounds."""
    return (-np.inf, np.inf) if penalty is None else (penalty.low, penalty.high)


@dataclass(frozen=True)
class Derivatives:
    """On NumPy vectors. Where autodiff gives no finite answer, they are those of the guarded function."""

    function: Smooth
    start: np.ndarray
    box: tuple[Any, Any] = (-np.inf, np.inf)
    """The function is not evaluated outside it."""
    _kernels: dict[Any, Callable[..., Any]] = field(default_factory=dict)

    def evaluate(
        self, point: np.ndarray, vector: np.ndarray | None = None
    ) -> tuple[np.float64, np.ndarray, np.ndarray]:
        """The value, the gradient, and the Hessian's product with the vector."""
        vectors = np.zeros((0, len(point))) if vector is None else vector[None]
        value, gradient, products = self.local(point, vectors)
        return value, gradient, products.sum(axis=0)

    def value_and_gradient(self, point: np.ndarray) -> tuple[np.float64, np.ndarray]:
        return self.evaluate(point)[:2]

    def hessian_times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.evaluate(point, vector)[2]

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """Column by column, so that memory stays that of one gradient."""
        units = np.eye(len(point))
        batches = [units] if len(point) <= DENSE else units[:, None]
        columns = np.vstack([self.local(point, batch)[2] for batch in batches])
        return (columns + columns.T) / 2

    def local(self, point: np.ndarray, vectors: np.ndarray) -> tuple[np.float64, np.ndarray, np.ndarray]:
        """The value, the gradient, and a product for each row of `vectors`."""
        found = self._run(point, vectors, is_guarded=False)
        if np.isfinite(found[0, 0]) and not np.isfinite(found.sum()):
            found = self._run(point, vectors, is_guarded=True)
        return found[0, 0], found[1], found[2:]

    def top_curvature(self, point: np.ndarray) -> float:
        """The largest size of an eigenvalue of the Hessian, by power iteration."""
        vector = np.random.default_rng(0).standard_normal(len(point))
        for _ in range(_POWER_STEPS):
            vector = self.hessian_times(point, vector / (np.linalg.norm(vector) or 1))
        return float(np.linalg.norm(vector))

    def response(self, point: np.ndarray, direction: np.ndarray, generic: np.ndarray) -> Response:
        """How the value would vary along the direction, if nothing underflowed or saturated."""
        args = self.function, point, direction, generic, self._sides
        return Response(*map(np.bool_, compiled_quickly(_response, *args)(*args)))

    def run(self, kernel: Callable[..., Any], point: np.ndarray, *args: Any) -> Any:
        """`kernel(derivatives, point, *args)`, compiled, where it needs too many products to ask for each."""
        function = self.function.guarded() if self.is_singular(point) else self.function
        args = TracedDerivatives(function, self.start, tuple(self._sides)), point, *args
        return compiled_quickly(kernel, *args)(*args)

    def is_singular(self, point: np.ndarray) -> bool:
        """Whether plain autodiff gives derivatives that are not finite."""
        return not np.isfinite(self._run(point, np.ones((1, len(point))), is_guarded=False).sum())

    @property
    def _sides(self) -> np.ndarray:
        sides = np.empty((2, len(self.start)))
        sides[0], sides[1] = self.box
        return sides

    def _run(self, point: np.ndarray, vectors: np.ndarray, is_guarded: bool) -> np.ndarray:
        """Rows of the value, the gradient and the products."""
        progress.check_time()
        rows = np.zeros((4 + (len(point) if len(point) <= DENSE else 1), len(point)))
        rows[0], rows[1] = point, self.start
        rows[2], rows[3] = self.box
        rows[4 : 4 + len(vectors)] = vectors
        args = self.function.guarded() if is_guarded else self.function, rows, np.int32(len(vectors))
        if is_guarded not in self._kernels:
            self._kernels[is_guarded] = compiled_quickly(_products, *args)
        return np.asarray(self._kernels[is_guarded](*args))[2 : 4 + len(vectors)]


class TracedDerivatives(NamedTuple):
    """The same inside a trace, where the function must bring its own guards."""

    function: Smooth
    start: Array
    box: tuple[Any, Any]

    def evaluate(self, point: Array, vector: Array | None = None) -> tuple[Scalar, Array, Array]:
        value, gradient, times = self.linearized(point)
        return value, gradient, 0 * point if vector is None else times(vector)

    def hessian(self, point: Array) -> Array:
        return formed(self.linearized(point)[2], point, self.function.footprint)

    def linearized(self, point: Array) -> tuple[Scalar, Array, Product]:
        return linearized(self.function, point, self.box, least_sizes(self.start))


def formed(times: Product, like: Array, footprint: int) -> Array:
    """The matrix of a product, in batches that suit a function whose largest array has this size."""
    return map_in_batches(times, jnp.eye(len(like), dtype=like.dtype), _MOST_CELLS // footprint)


def _products(function: Smooth, rows: jax.Array, count: Integer) -> Array:
    """The rows are the point, the start, the box and the vectors. One array passes faster than five."""
    value, gradient, times = linearized(function, rows[0], (rows[2], rows[3]), least_sizes(rows[1]))
    rows = rows.at[2:4].set(jnp.stack([jnp.full_like(gradient, value), gradient]))
    return jax.lax.fori_loop(4, 4 + count, lambda k, rows: rows.at[k].set(times(rows[k])), rows)


def _response(function: Smooth, point: Array, direction: Array, generic: Array, sides: Array) -> Response:
    def within(point: Array) -> Array:
        return function(point + jax.lax.stop_gradient(jnp.clip(point, *sides) - point))

    return rewriting.response(within, point, direction, generic)

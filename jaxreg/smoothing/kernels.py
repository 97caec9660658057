"""The compiled pieces of a narrowing: derivatives, a line search, and the choice of first widths."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import progress
from jaxreg.backend import Array, Scalar, namespace
from jaxreg.runtime import using_xla
from jaxreg.tracing import compiled_quickly

_MOST_CELLS = 2**22  # In the arrays of one batch of Hessian products.
# The most decades by which each round of calibration moves a width. They shrink, since nested sites interact.
_CALIBRATION = np.log(10) * np.array([8, 8, 6, 4, 3, 2, 1.5, 1, 1, 0.7, 0.5, 0.3])
_WIDTH_RANGE = 0.3  # As a power of the largest float, so that the cubes in derivatives stay finite.
_LEFT_DOWNHILL, _TURNED_UPHILL = 0.1, 0.1  # The Wolfe conditions on a trial's slope, as shares of the first.
_SHORTEST = 1e-16
_MOST_TRIALS = 40


class Smoothable(Protocol):
    """A pytree that stands for a scalar function with kinks."""

    @property
    def shares(self) -> np.ndarray:
        """For each width, one over the number of widths at its site."""

    @property
    def footprint(self) -> int:
        """About the size of the largest array in a smoothed evaluation."""

    def exact(self, point: Array) -> Array: ...

    def smoothed(self, point: Array, widths: Array) -> Array: ...


class Local(NamedTuple):
    """The smoothed function around a point."""

    value: Scalar
    gradient: Array
    hessian: Array
    bias: Scalar
    """By how much the value would fall, to first order, if all widths went to zero."""
    drift: Array
    """Likewise for the gradient."""


class Line(NamedTuple):
    """A move, and the terms beside the smoothed function, as a parabola in the share of it that is taken."""

    point: Array
    move: Array
    slope: Scalar
    curvature: Scalar
    descent: Scalar
    """About the size of the whole objective's first slope."""
    ceiling: Scalar
    """The whole objective may not exceed this."""


class Kernels:
    """Runs this module's functions: compiled and on NumPy arrays, or inside the caller's trace."""

    def __init__(self, function: Smoothable) -> None:
        self.function = function
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def __call__(self, kernel: Callable[..., Any], *args: Any) -> Any:
        if namespace(args[0]) is not np:
            return kernel(self.function, *args)
        progress.check_time()
        with using_xla():
            if kernel not in self._compiled:
                self._compiled[kernel] = compiled_quickly(kernel, self.function, *args)
            results = self._compiled[kernel](self.function, *args)
        return jax.tree.map(lambda result: np.asarray(result)[()], results)


def exact(function: Smoothable, point: Array) -> Array:
    return function.exact(point)


def exact_gradient(function: Smoothable, point: Array) -> Array:
    return jax.grad(function.exact)(point)


def exact_hessian(function: Smoothable, point: Array) -> Array:
    return jax.hessian(function.exact)(point)


def smoothed_gradient(function: Smoothable, point: Array, widths: Array) -> Array:
    return jax.grad(function.smoothed)(point, widths)


def local(function: Smoothable, point: Array, widths: Array) -> Local:
    def along(direction: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        tangents = direction[:-1], direction[-1] * widths
        return jax.jvp(jax.value_and_grad(function.smoothed), (point, widths), tangents)

    directions, batch = jnp.eye(len(point) + 1, dtype=point.dtype), max(_MOST_CELLS // function.footprint, 1)
    if batch > len(point):
        (values, gradients), (rates, rows) = jax.vmap(along)(directions)
    else:
        (values, gradients), (rates, rows) = jax.lax.map(along, directions, batch_size=batch)
    return Local(values[0], gradients[0], (rows[:-1] + rows[:-1].T) / 2, rates[-1], rows[-1])


def calibrated(function: Smoothable, point: Array, bias: Scalar) -> Array:
    """Widths at which each site adds about `bias` to the value, in equal parts, whatever its operands' units.

    The smoothed function is then near to a logarithmic barrier, on which Newton's decrement can be trusted.
    """
    wanted = bias * function.shares.astype(point.dtype)
    widest = _WIDTH_RANGE * np.log(jnp.finfo(point.dtype).max)

    def adjusted(logs: Array, limit: Array) -> tuple[Array, None]:
        biases = abs(jax.grad(lambda logs: function.smoothed(point, jnp.exp(logs)))(logs))
        # A bias grows as the width does on a kink, and as its square away from one.
        change = jnp.clip(jnp.log(wanted / biases) / 2, -limit, limit)
        change = jnp.where(biases == 0, 0, jnp.where(jnp.isnan(change), -limit, change))
        return jnp.clip(logs + change, -widest, widest).astype(point.dtype), None

    first: Array = jnp.zeros_like(wanted)
    return jnp.exp(jax.lax.scan(adjusted, first, _CALIBRATION.astype(point.dtype))[0])


def line_search(function: Smoothable, widths: Array, line: Line) -> Array:
    """The share of the move at which the slope is near zero, by bisection; zero if none is lower.

    A step that overshoots a kink is thereby cut back to land on it.
    """

    def trial(search: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, share, _, count = search
        point = line.point + share * line.move
        value, slope = jax.jvp(lambda point: function.smoothed(point, widths), (point,), (line.move,))
        value += share * (line.slope + share * line.curvature / 2)
        slope += line.slope + share * line.curvature
        is_usable = (value <= line.ceiling) & (slope <= _TURNED_UPHILL * line.descent)
        is_done = is_usable & ((share == 1) | (slope >= -_LEFT_DOWNHILL * line.descent))
        low, high = jnp.where(is_usable, share, low), jnp.where(is_usable, high, share)
        shorter = jnp.maximum(high * jnp.minimum(high, 0.5), _SHORTEST)
        return low, high, jnp.where(low > 0, jnp.sqrt(low * high), shorter), is_done, count + 1

    one = jnp.ones((), line.point.dtype)
    first: tuple[Array, ...] = 0 * one, one, one, jnp.asarray(False), jnp.asarray(0)
    return jax.lax.while_loop(lambda search: ~search[3] & (search[4] < _MOST_TRIALS), trial, first)[0]

"""Smooth stand-ins for the functions that have kinks.

Each is convex in its operands and its width together, and exact at a width of zero. Each nears the true
function as a power of the distance from the kink, so that Newton's method sees a kink before it arrives.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array

_BISECTIONS = 32


def maximum(first: Array, second: Array, width: Array) -> Array:
    """`(first + second + sqrt((first - second)**2 + width**2)) / 2`, without its cancellation."""
    lead = first - second
    is_ahead, is_finite = lead > 0, jnp.isfinite(lead)
    distance = jnp.where(is_finite, jnp.where(is_ahead, lead, -lead), 0) / width
    excess = width / (jnp.sqrt(1 + distance**2) + distance) / 2
    return jnp.where(is_ahead, first, second) + jnp.where(is_finite, excess, 0)


def minimum(first: Array, second: Array, width: Array) -> Array:
    return -maximum(-first, -second, width)


def root(base: Array, exponent: float, width: Array) -> Array:
    """`base**exponent`, for an exponent below 1. Of a sum of squares, its square root is a smooth norm."""
    if exponent == 0.5:
        return jnp.sqrt(base + width**2)
    return (base + width ** (1 / exponent)) ** exponent


def largest(values: Array, count: int, width: Array) -> Array:
    """The `count` largest along the last axis, in falling order. `width` has no such axis.

    They are differences of the sums of the k largest, so a weighted sum that is convex stays so.
    """
    size = values.shape[-1]
    sums: list[Array] = [jnp.zeros_like(values[..., :1])]
    if size > 1:
        sums.append(_sums_of_largest(values, min(count, size - 1), width))
    if count == size:
        sums.append(values.sum(axis=-1, keepdims=True))
    return jnp.diff(jnp.concatenate(sums, axis=-1))


def _sums_of_largest(values: Array, count: int, width: Array) -> Array:
    """For each k up to `count`, the least of `k t + sum(max(values - t, 0))` over the threshold t."""
    ranks = jnp.arange(1, count + 1, dtype=values.dtype)

    def bound(thresholds: Array, values: Array, width: Array) -> Array:
        excesses = values[..., None, :] - thresholds[..., None]
        return ranks * thresholds + maximum(excesses, 0, width[..., None, None]).sum(axis=-1)

    def slopes(thresholds: Array, values: Array, width: Array) -> Array:
        return jax.jvp(lambda t: bound(t, values, width), (thresholds,), (jnp.ones_like(thresholds),))[1]

    def halved(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_past = slopes(middle, *fixed) > 0
        return jnp.where(is_past, ends[0], middle), jnp.where(is_past, middle, ends[1])

    fixed = stop_gradient((values, width))
    ordered, margin = jax.lax.top_k(fixed[0], count + 1)[0], fixed[1][..., None] * values.shape[-1] ** 0.5
    above = ordered[..., :-1]
    below = jnp.where(jnp.isfinite(ordered[..., 1:]), ordered[..., 1:], above)
    low, high = jax.lax.fori_loop(0, _BISECTIONS, halved, (below - margin, above + margin))
    # A Newton step of length zero gives the threshold its derivatives.
    found = (low + high) / 2
    curvatures = jax.jvp(lambda t: slopes(t, *fixed), (found,), (jnp.ones_like(found),))[1]
    imbalance = slopes(found, values, width)
    move = (imbalance - stop_gradient(imbalance)) / jnp.where(curvatures > 0, curvatures, 1)
    return bound(found - move, values, width)

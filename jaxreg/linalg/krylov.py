"""Linear algebra with a symmetric matrix that is known only by its products, and may be indefinite.

It is for use in a trace.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Integer, Product, Scalar

_MOST_PRODUCTS, _PRODUCTS_PER_UNKNOWN = 2000, 5  # Rounding can need several times the exact method's steps.
_PROBES = 8
_MOST_SWEEPS = 12
_BALANCED = 4  # Rows whose lengths are within this factor of 1 need no further sweep.


class SteihaugState(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    """If `is_indefinite`, one of negative curvature."""
    squares: Scalar
    count: Integer  # type: ignore[assignment]
    is_indefinite: Array


def steihaug_cg(times: Product, right: Array, shift: Scalar, accuracy: Scalar) -> SteihaugState:
    """An approximate `x` with `(H + shift) x = right`.

    It stops at the first direction of negative curvature (Steihaug, 1983). SciPy's `cg` steps along it,
    uphill, and does not reveal it; yet that direction is what shows that a point is a saddle.
    """
    first = right @ right
    limit = min(_PRODUCTS_PER_UNKNOWN * len(right), _MOST_PRODUCTS)

    def goes_on(state: SteihaugState) -> Array:
        return (state.squares > accuracy**2 * first) & (state.count < limit) & ~state.is_indefinite

    def step(state: SteihaugState) -> SteihaugState:
        product = times(state.direction) + shift * state.direction
        curvature = state.direction @ product
        is_positive = (curvature > 0) & (curvature < np.inf)
        length = jnp.where(is_positive, state.squares / curvature, 0)
        residual = state.residual - length * product
        squares = residual @ residual
        direction = jnp.where(
            is_positive, residual + squares / state.squares * state.direction, state.direction
        )
        solution = state.solution + length * state.direction
        return SteihaugState(solution, residual, direction, squares, state.count + 1, ~is_positive)

    zero = jnp.zeros((), int)
    return jax.lax.while_loop(
        goes_on, step, SteihaugState(jnp.zeros_like(right), right, right, first, zero, zero > 0)
    )


def equilibrated(times: Product, roots: Array, is_due: Array = True) -> Array:
    """Scales under which every row has a length near 1 (Ruiz, 2001), starting from these."""

    def sweep(state: tuple[Array, Integer, Array]) -> tuple[Array, Integer, Array]:
        roots, count, _ = state
        lengths = row_lengths(lambda probe: times(probe / roots) / roots, roots, len(roots), count)
        is_known = jnp.isfinite(lengths) & (lengths > 0)
        logs = jnp.log(jnp.where(is_known, lengths, 1))
        logs = jnp.where(is_known, logs, logs.sum() / jnp.maximum(is_known.sum(), 1).astype(logs.dtype))
        return roots * jnp.exp(logs / 2), count + 1, logs.max() - logs.min() > 2 * np.log(_BALANCED)

    first: tuple[Array, Integer, Array] = roots, jnp.zeros((), int), jnp.asarray(is_due)
    return jax.lax.while_loop(lambda state: state[2] & (state[1] < _MOST_SWEEPS), sweep, first)[0]


def row_lengths(times: Product, like: Array, n_rows: int, seed: Integer = 0) -> Array:
    """Estimates from a few products with vectors like this one. They are exact for a narrow band.

    Each probe has random signs on every eighth entry, as in a count sketch (Charikar et al., 2002).
    """
    places = np.arange(len(like))
    signs = jnp.asarray(np.random.default_rng(0).choice([-1, 1], len(like) + _MOST_SWEEPS), like.dtype)

    own = jax.lax.dynamic_slice_in_dim(signs, seed, len(like))

    def added(state: tuple[Integer, Array]) -> tuple[Integer, Array]:
        probe = jnp.where(places % _PROBES == state[0], own, 0)
        return state[0] + 1, state[1] + times(probe) ** 2

    first: tuple[Integer, Array] = jnp.zeros((), int), jnp.zeros(n_rows, like.dtype)
    return jnp.sqrt(jax.lax.while_loop(lambda state: state[0] < _PROBES, added, first)[1])

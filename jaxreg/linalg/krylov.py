"""Linear algebra with a symmetric matrix that is known only by its products, and may be indefinite."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, Integer, Scalar, namespace, while_loop

Product = Callable[[Array], Array]

_MOST_PRODUCTS, _PRODUCTS_PER_UNKNOWN = 2000, 5  # Rounding can need several times the exact method's steps.
_PROBES = 8
_MOST_SWEEPS = 12
_BALANCED = 4  # Rows whose lengths are within this factor of 1 need no further sweep.


class Conjugate(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    """If `is_indefinite`, one of negative curvature."""
    squares: Scalar
    count: Integer  # type: ignore[assignment]
    is_indefinite: Array


def conjugate_gradients(times: Product, right: Array, shift: Scalar, accuracy: Scalar) -> Conjugate:
    """An approximate `x` with `(H + shift) x = right`.

    It stops at the first direction of negative curvature (Steihaug, 1983). SciPy's `cg` steps along it,
    uphill, and does not reveal it; yet that direction is what shows that a point is a saddle.
    """
    xp, first = namespace(right), right @ right
    limit = min(_PRODUCTS_PER_UNKNOWN * len(right), _MOST_PRODUCTS)

    def goes_on(state: Conjugate) -> Array:
        return (state.squares > accuracy**2 * first) & (state.count < limit) & ~state.is_indefinite

    def step(state: Conjugate) -> Conjugate:
        product = times(state.direction) + shift * state.direction
        curvature = state.direction @ product
        is_positive = (curvature > 0) & (curvature < np.inf)
        length = xp.where(is_positive, state.squares / curvature, 0)
        residual = state.residual - length * product
        squares = residual @ residual
        direction = xp.where(
            is_positive, residual + squares / state.squares * state.direction, state.direction
        )
        solution = state.solution + length * state.direction
        return Conjugate(solution, residual, direction, squares, state.count + 1, ~is_positive)

    zero = xp.zeros((), int)[()]
    return while_loop(goes_on, step, Conjugate(xp.zeros_like(right), right, right, first, zero, zero > 0))


def equilibrated(times: Product, roots: Array, is_due: Array = True) -> Array:
    """Scales under which every row has a length near 1 (Ruiz, 2001), starting from these."""
    xp = namespace(roots)

    def sweep(state: tuple[Array, Integer, Array]) -> tuple[Array, Integer, Array]:
        roots, count, _ = state
        lengths = row_lengths(lambda probe: times(probe / roots) / roots, roots, len(roots), count)
        is_known = xp.isfinite(lengths) & (lengths > 0)
        logs = xp.log(xp.where(is_known, lengths, 1))
        logs = xp.where(is_known, logs, logs.sum() / xp.maximum(is_known.sum(), 1).astype(logs.dtype))
        return roots * xp.exp(logs / 2), count + 1, logs.max() - logs.min() > 2 * np.log(_BALANCED)

    first = roots, xp.zeros((), int)[()], xp.asarray(is_due)[()]
    return while_loop(lambda state: state[2] & (state[1] < _MOST_SWEEPS), sweep, first)[0]


def row_lengths(times: Product, like: Array, n_rows: int, seed: Integer = 0) -> Array:
    """Estimates from a few products with vectors like this one. They are exact for a narrow band.

    Each probe has random signs on every eighth entry, as in a count sketch (Charikar et al., 2002).
    """
    xp, places = namespace(like), np.arange(len(like))
    signs = xp.asarray(np.random.default_rng(0).choice([-1, 1], len(like) + _MOST_SWEEPS), like.dtype)

    def added(state: tuple[Integer, Array]) -> tuple[Integer, Array]:
        probe = xp.where(places % _PROBES == state[0], signs[places + seed], 0)
        return state[0] + 1, state[1] + times(probe) ** 2

    first = xp.zeros((), int)[()], xp.zeros(n_rows, like.dtype)
    return xp.sqrt(while_loop(lambda state: state[0] < _PROBES, added, first)[1])

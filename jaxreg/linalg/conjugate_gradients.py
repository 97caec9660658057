"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952) on the host. `krylov.py` is for a trace."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, Product


class Iterated(NamedTuple):
    solution: np.ndarray
    residual: np.ndarray
    is_solved: bool


def conjugate_gradients(
    times: Product,
    precondition: Product,
    right: np.ndarray,
    is_unsolved: Callable[[np.ndarray, Array], Array],
    max_steps: int,
) -> Iterated:
    """From zero, for a vector or for all columns at once. A semi-definite system must be consistent.

    `is_unsolved(residual, residual' M residual)`, for the preconditioner `M`, tells which columns need more
    steps. The others stay as they are, since steps on rounding errors would run off along the null space.
    """
    solution, residual = np.zeros_like(right), right.copy(order="K")
    direction, last_squares = np.zeros_like(right), np.ones(right.shape[1:])
    for count in range(max_steps + 1):
        preconditioned = precondition(residual)
        squares = column_products(residual, preconditioned)
        unsolved = is_unsolved(residual, squares)
        if count == max_steps or not unsolved.any():
            break
        direction *= _ratios(squares, last_squares, unsolved)
        direction += preconditioned
        product = times(direction)
        lengths = _ratios(squares, column_products(direction, product), unsolved)
        if not lengths.any():
            break
        solution += direction * lengths
        residual -= product * lengths
        last_squares = squares
    return Iterated(solution, residual, not unsolved.any())


def column_products(first: np.ndarray, second: np.ndarray) -> Array:
    """The inner product of two vectors, or of each column with its counterpart."""
    if first.flags.f_contiguous:  # BLAS is quicker, but only along memory.
        return np.vecdot(first.T, second.T)
    return np.einsum("i...,i...->...", first, second)


def _ratios(above: Array, below: Array, wanted: Array) -> np.ndarray:
    return above / np.where(wanted & (below > 0), below, np.inf)

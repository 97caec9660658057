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
    is_unsolved: Callable[[np.ndarray], Array],
    max_steps: int,
) -> Iterated:
    """From zero, for a vector or for all columns at once. A semi-definite system must be consistent.

    `is_unsolved` tells from the residual which columns need more steps. The others stay as they are, since
    steps on rounding errors would run off along the null space.
    """
    solution, residual = np.zeros_like(right), right.copy(order="K")
    direction, last_squares = np.zeros_like(right), np.ones(right.shape[1:])
    for _ in range(max_steps):
        unsolved = is_unsolved(residual)
        if not unsolved.any():
            return Iterated(solution, residual, True)
        preconditioned = precondition(residual)
        squares = column_products(residual, preconditioned)
        direction = preconditioned + direction * _ratios(squares, last_squares, unsolved)
        product = times(direction)
        lengths = _ratios(squares, column_products(direction, product), unsolved)
        if not lengths.any():
            break
        solution += direction * lengths
        residual -= product * lengths
        last_squares = squares
    return Iterated(solution, residual, not is_unsolved(residual).any())


def column_products(first: np.ndarray, second: np.ndarray) -> Array:
    """The inner product of two vectors, or of each column with its counterpart."""
    return first @ second if first.ndim == 1 else np.einsum("ij,ij->j", first, second)


def _ratios(above: Array, below: Array, wanted: Array) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=wanted & (below > 0))

"""Matrices of decimals, for problems that float64 cannot hold. They round as the current context does."""

from collections.abc import Callable
from decimal import Decimal, getcontext

import numpy as np

from jaxreg.linalg.quadratic import is_inside, least_subgradient, room

of: Callable[[np.ndarray], np.ndarray] = np.frompyfunc(Decimal, 1, 1)  # type: ignore[assignment]
"""An array of floats as decimals, exactly."""


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a matrix whose leading blocks all have inverses, as a triangle's do."""
    table = matrix.copy()
    for j in range(len(table)):
        _exchange(table, j)
    return table


def product(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    """`dense @ sparse`, which skips the zeros of the second."""
    columns = [dense[..., used] @ column[used] for column, used in zip(sparse.T, sparse.T != 0, strict=True)]
    return np.array(columns).T + Decimal(0)


def minimize_quadratic(
    hessian: np.ndarray,
    slope: np.ndarray,
    start: np.ndarray,
    l1: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """As `quadratic.minimize_quadratic`, but releasing or stopping one coefficient at a time."""
    point, table = start.copy(), hessian.copy()
    free, side = is_inside(point, l1, low, high), np.sign(point)
    for j in np.flatnonzero(free):
        _exchange(table, j)
    negligible = ((slope**2 + l1**2) / hessian.diagonal()).max().scaleb(-getcontext().prec)
    for _ in range(100 * len(point)):
        move = -product(table[free], np.where(free, slope + l1 * side, 0)[:, None])[:, 0]
        floor, ceiling = room(side, -side, l1, low, high)
        stops = np.where(move > 0, ceiling[free], floor[free])
        ratios = np.where(move != 0, (stops - point[free]) / np.where(move != 0, move, 1), 1)
        length = ratios.min(initial=1)
        point[free] += length * move
        slope = slope + hessian[:, free] @ (length * move)
        if length < 1:
            j = np.flatnonzero(free)[ratios.argmin()]
            point[j] = Decimal(stops[ratios.argmin()])
        else:
            violations = np.where(free, 0, least_subgradient(point, slope, l1, low, high))
            gains = violations**2 / table.diagonal()
            j = gains.argmax()
            if gains[j] <= negligible:
                break
            side[j] = np.sign(point[j] or -violations[j])
        _exchange(table, j)
        free[j] = not free[j]
    return point


def _exchange(table: np.ndarray, j: int | np.intp) -> None:
    """Swap unknown `j` with its equation; twice undoes it. The swapped block holds its own inverse."""
    pivot, column = table[j, j], table[:, j].copy()
    row, others = table[j] / pivot, np.flatnonzero(column)
    table[others] -= np.outer(column[others], row)
    table[j], table[:, j] = -row, column / pivot
    table[j, j] = 1 / pivot

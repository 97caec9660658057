"""Consistent systems in a sparse positive semi-definite matrix, such as a graph's Laplacian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]

_DENSE_DEGREE = 4  # In roots of the size. A row with more entries would spoil any ordering, so it goes last.


class Iterated(NamedTuple):
    solution: np.ndarray
    residual: np.ndarray
    is_solved: bool


def conjugate_gradients(
    times: Product, precondition: Product, start: Iterated, is_open: Product, max_steps: int
) -> Iterated:
    """Hestenes and Stiefel's method, on all columns at once.

    `is_open` tells from the residual which columns need more steps. The others stay as they are, since steps
    on rounding errors would run off along the null space.
    """
    solution, residual = start.solution.copy(), start.residual.copy()
    direction, last_squares = np.zeros_like(residual), np.ones(residual.shape[1])
    for _ in range(max_steps):
        if not (unsolved := is_open(residual)).any():
            break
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
    return Iterated(solution, residual, not is_open(residual).any())


def column_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The inner product of each column with its counterpart."""
    return np.einsum("ij,ij->j", first, second)


def _ratios(above: np.ndarray, below: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=wanted & (below > 0))


class Envelope(NamedTuple):
    """A definite matrix in reverse Cuthill-McKee order, where the cost of its factor is known beforehand.

    All of the factor's entries lie between each row's first entry and the diagonal (George and Liu, 1981).
    """

    matrix: Any
    order: np.ndarray
    cells: float
    """The most entries that the factor can have."""
    work: float
    """The most multiplications that it can take."""

    @classmethod
    def of(cls, matrix: Any) -> "Envelope":
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        size = matrix.shape[0]
        is_dense = np.diff(matrix.indptr) > _DENSE_DEGREE * size**0.5
        order = np.flatnonzero(~is_dense)
        if len(order):
            order = order[reverse_cuthill_mckee(matrix[order][:, order], symmetric_mode=True)]
        order = np.append(order, np.flatnonzero(is_dense))
        ordered = matrix[order][:, order]
        firsts = np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
        # The rows that reach back to a column are those that have begun, less those that have ended.
        heights = np.cumsum(np.bincount(firsts, minlength=size)) - np.arange(size, dtype=float)
        return cls(ordered, order, heights.sum(), float(heights @ heights))

    def inverse(self) -> Product:
        """The product with the matrix's inverse, by its factor."""
        from scipy.sparse.linalg import splu

        factor = splu(self.matrix.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
        places = np.argsort(self.order)
        return lambda right: factor.solve(right[self.order])[places]

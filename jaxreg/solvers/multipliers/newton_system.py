"""The Newton system `(X' diag(weights) X + diag(diagonal)) x = right`, over the rows at their kinks.

Conjugate gradients solve it while they are cheaper than a factorisation, which they are until those rows
become about as few as the columns. The factorisation first eliminates columns that share no row.
"""

from dataclasses import dataclass

import numpy as np

from jaxreg.design.gathered import SparseDesign
from jaxreg.design.products import ImplicitDesign
from jaxreg.linalg.conjugate_gradients import conjugate_gradients
from jaxreg.linalg.dense import solve_where

_DATA_SHARE = 0.05
"""The rows' part in the diagonal preconditioner. The whole of it would scatter the many eigenvalues that are
the ridge's alone (Hsia, Chiang and Lin, 2018)."""
_MOST_PRODUCTS = 1000  # In one step.
_FEWEST_PRODUCTS = 20  # With a smaller budget, they are not tried.
# Costs, in the time that a product takes for one non-zero.
_PRODUCT_OVERHEAD, _PER_UNKNOWN, _PER_PAIR, _PER_CUBE = 20_000, 4, 2, 1 / 150


@dataclass
class NewtonSystems:
    """Solves one run's systems."""

    may_factorize: bool
    """Whether a square matrix over the columns fits in memory."""
    factorizes: bool = False
    """Whether conjugate gradients have run over their budget. Later systems are harder still."""

    def solve(
        self,
        design: ImplicitDesign | SparseDesign,
        weights: np.ndarray,
        diagonal: np.ndarray,
        right: np.ndarray,
        accuracy: float,
    ) -> np.ndarray:
        """`accuracy` is the share of the preconditioned residual that conjugate gradients may leave."""
        if not isinstance(design, SparseDesign):
            matrix = design.gram(weights) if len(weights) else 0
            return _by_cholesky(matrix + np.diag(diagonal), right)
        if not self.may_factorize:
            return _by_conjugate_gradients(design, weights, diagonal, right, accuracy, _MOST_PRODUCTS)[0]
        is_eliminated = design.unrelated_columns()
        budget = _products_per_factorization(design, int(np.count_nonzero(~is_eliminated)))
        if not self.factorizes and budget >= _FEWEST_PRODUCTS:
            solution, is_accurate = _by_conjugate_gradients(
                design, weights, diagonal, right, accuracy, budget
            )
            if is_accurate:
                return solution
            self.factorizes = True
        return _by_elimination(design, weights, diagonal, right, is_eliminated)


def _products_per_factorization(design: SparseDesign, n_left: int) -> int:
    n_rows, size = design.cells.shape
    pairs = design.cells.nnz**2 / max(n_rows, 1)
    product = design.n_entries + _PER_UNKNOWN * size + _PRODUCT_OVERHEAD
    return int((_PER_PAIR * pairs + _PER_CUBE * float(n_left) ** 3) / product)


def _by_cholesky(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    return solve_where(matrix, right, np.ones(len(right), bool))


def _by_elimination(
    design: SparseDesign,
    weights: np.ndarray,
    diagonal: np.ndarray,
    right: np.ndarray,
    is_eliminated: np.ndarray,
) -> np.ndarray:
    """The eliminated columns' block is diagonal, so only its Schur complement is held dense."""
    from scipy.sparse import diags_array

    gram, strip = design.gram_parts(weights)
    first, rest = np.flatnonzero(is_eliminated), np.flatnonzero(~is_eliminated)
    filled = np.searchsorted(rest, design.filled)
    pivots = gram.diagonal()[first] + diagonal[first]
    rest_rows = gram[rest]
    coupling, dense_coupling = rest_rows[:, first], strip[first]
    divided, dense_divided = coupling @ diags_array(1 / pivots), dense_coupling / pivots[:, None]

    complement = (rest_rows[:, rest] - divided @ coupling.T).toarray()
    edge = strip[rest] - coupling @ dense_divided
    edge[filled] -= dense_coupling.T @ dense_divided
    complement[:, filled], complement[filled] = edge, edge.T
    complement[np.diag_indices(len(rest))] += diagonal[rest]
    reduced = right[rest] - divided @ right[first]
    reduced[filled] -= right[first] @ dense_divided

    solution = np.empty(len(right))
    solution[rest] = found = _by_cholesky(complement, reduced)
    solution[first] = right[first] / pivots - found @ divided - dense_divided @ found[filled]
    return solution


def _by_conjugate_gradients(
    design: SparseDesign,
    weights: np.ndarray,
    diagonal: np.ndarray,
    right: np.ndarray,
    accuracy: float,
    budget: int,
) -> tuple[np.ndarray, bool]:
    """The solution, and whether it became accurate within `budget` products."""
    inverses = 1 / (diagonal + _DATA_SHARE * design.gram_diagonal(weights))
    allowed = accuracy**2 * (right @ (inverses * right))
    found = conjugate_gradients(
        lambda vector: design.rmatvec(weights * design.matvec(vector)) + diagonal * vector,
        lambda residual: inverses * residual,
        right,
        lambda residual: residual @ (inverses * residual) > allowed,
        budget,
    )
    return found.solution, found.is_solved

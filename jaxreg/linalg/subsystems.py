"""One positive definite matrix, solved again and again in sets of unknowns that differ a little."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import blas, lapack

from jaxreg.backend import Array, Product
from jaxreg.linalg.conjugate_gradients import column_products, conjugate_gradients

_MOST_BORDERED = 96  # A Schur complement over more unknowns costs about as much as a new factor.
_REMEMBERED = 160  # Unknowns that have bordered one factor, at any time.
_MOST_PRODUCTS = 200  # For one system. Its caller goes on from what they reach.
_INEXACT_SHARE = 0.1  # Of a residual. The free set will change again before more digits would matter.


class Subsystems(Protocol):
    """A symmetric matrix `H`. Each row of the arrays that it takes is a system of its own."""

    @property
    def diagonal(self) -> np.ndarray: ...

    @property
    def accuracy(self) -> float:
        """The share of a residual that is worth leaving, since removing it costs more."""

    def times(self, vectors: np.ndarray, /) -> np.ndarray:
        """`vectors @ H`."""

    def solve(self, free: np.ndarray, right: np.ndarray, enough: np.ndarray) -> np.ndarray:
        """The `x` of `H x = right` among the `free` unknowns, with the others at zero. NaN if that fails.

        It may stop once the sum of `residual**2 / diagonal` is down to `enough`.
        """


class FactoredSubsystems:
    """The Schur complement method of Gill, Murray, Saunders and Wright (1990).

    A Cholesky factor covers a base set. Each unknown that has since joined or left borders that system with
    a row: its own of the matrix, or one that holds it at zero.
    """

    accuracy = 0.0

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix, self.diagonal = matrix, matrix.diagonal().copy()
        self._factor(np.zeros(len(matrix), bool))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.matrix

    def solve(self, free: np.ndarray, right: np.ndarray, enough: np.ndarray | None = None) -> np.ndarray:
        if not self._border(free):
            self._factor(free[len(free) // 2])
            if len(free) > 1 and not self._border(free):
                halves = slice(len(free) // 2, None), slice(len(free) // 2)
                return np.concatenate([self.solve(free[half], right[half]) for half in halves][::-1])
        solution, right = np.zeros(free.shape), right * free
        halfway = self._triangular_solve(right.take(self.base, 1))
        if count := len(self.bordered):
            borders, extras = self.borders[:count], np.zeros((len(free), count))
            reduced = right.take(self.bordered, 1) - halfway @ borders.T
            is_changed = free.take(self.bordered, 1) != self.in_base[self.bordered]
            for extra, own_right, own in zip(extras, reduced, is_changed, strict=True):
                if len(slots := own.nonzero()[0]):
                    complement = self.complement.take(slots, 0).take(slots, 1)
                    extra[slots] = lapack.dgesv(complement.T, own_right[slots], overwrite_a=1)[2]
            solution[:, self.bordered] = extras
            halfway -= extras @ borders
        solution[:, self.base] = self._triangular_solve(halfway, transposed=True)
        return solution * free

    def _triangular_solve(self, rows: np.ndarray, transposed: bool = False) -> np.ndarray:
        if not rows.size:
            return rows
        if len(rows) == 1:
            return blas.dtrsv(self.root, rows[0], lower=1, trans=transposed)[None]
        return blas.dtrsm(1.0, self.root, rows.T, lower=1, trans_a=transposed, overwrite_b=1).T

    def _factor(self, free: np.ndarray) -> None:
        self.in_base, self.base = free.copy(), free.nonzero()[0]
        self.root = self.matrix.take(self.base, 0).take(self.base, 1).T
        if len(self.base):
            self.root, failed = lapack.dpotrf(self.root, lower=1, clean=0, overwrite_a=1)
            if failed:
                self.root[:] = np.nan
        self.is_bordered, self.bordered = np.zeros(len(free), bool), self.base[:0]
        self.borders = np.empty((_REMEMBERED, len(self.base)))
        self.complement = np.empty((_REMEMBERED, _REMEMBERED))

    def _border(self, free: np.ndarray) -> bool:
        """Give each unknown that has changed its row of the Schur complement, unless they are too many."""
        is_changed = free != self.in_base
        new = np.flatnonzero(is_changed.any(axis=0) & ~self.is_bordered)
        if not len(new):
            return True
        first, end = len(self.bordered), len(self.bordered) + len(new)
        if end > _REMEMBERED or is_changed.sum(axis=1).max() > _MOST_BORDERED:
            return False
        self.is_bordered[new], self.bordered = True, np.concatenate([self.bordered, new])
        rows, has_left = self.matrix[new], self.in_base[new]
        rows[has_left] = 0
        corner = rows.take(self.bordered, 1) * ~self.in_base[self.bordered]
        rows[has_left, new[has_left]] = 1
        self.borders[first:end] = borders = self._triangular_solve(rows.take(self.base, 1))
        corner -= borders @ self.borders[:end].T
        self.complement[first:end, :end], self.complement[:end, first:end] = corner, corner.T
        return True


class IterativeSubsystems(NamedTuple):
    """For a matrix that is known by its products: conjugate gradients, with Jacobi's preconditioner."""

    times: Product
    diagonal: np.ndarray

    @property
    def accuracy(self) -> float:
        return _INEXACT_SHARE

    def solve(self, free: np.ndarray, right: np.ndarray, enough: np.ndarray) -> np.ndarray:
        inverses = (free / self.diagonal).T  # Each system is a column from here on.

        def is_unsolved(residuals: np.ndarray) -> Array:
            # One product serves all the systems, so all go on while any has to.
            return np.any(column_products(residuals, inverses * residuals) > enough)

        found = conjugate_gradients(
            lambda columns: self.times(columns.T).T,
            lambda residuals: inverses * residuals,
            (right * free).T,
            is_unsolved,
            _MOST_PRODUCTS,
        )
        return found.solution.T

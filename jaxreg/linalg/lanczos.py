"""Lanczos's method: eigenvalues of a symmetric matrix that is known only by its products.

Vectors are NumPy arrays in the products' dtype. The small projected matrices are in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.backend import Product, epsilon

MOST_PRODUCTS = 20_000
_SPARE_VECTORS = 20  # Beyond those wanted. With fewer, restarts forget too much.
_ROTATED_COLUMNS = 2**14  # At a time, so that a restart needs no second basis.
_CANCELLED = 0.7  # A vector that shrinks to this share is orthogonalised again (Daniel et al., 1976).
_BREAKDOWN = 10  # In rounding units of the matrix's norm: a shorter residual is noise.
_LEEWAY = 0.1  # Of the gap to the next eigenvalue: rounding may put a copy so far below the one found.
_MISSED = 1e-6  # Of the usual weight. A random vector has less on a given eigenvector once in 1,000 times.


class Ritz(NamedTuple):
    """Approximate eigenpairs, largest first."""

    values: np.ndarray
    vectors: np.ndarray
    """As rows."""
    residuals: np.ndarray
    """Their lengths."""
    norm: float
    """A lower bound on the matrix's."""
    converged: bool


@dataclass(frozen=True)
class Lanczos:
    times: Product
    size: int
    dtype: Any
    rng: np.random.Generator

    def largest(self, count: int, tol: float) -> tuple[np.ndarray, bool]:
        """The largest eigenvalues, descending and as often as each is repeated; and whether they converged.

        One Krylov space holds one eigenvector of each eigenvalue, so further starts look for copies.
        """
        found = self._thick_restart(count, tol, np.zeros((0, self.size), self.dtype))
        for _ in range(count - 1):
            if not (found.converged and self._may_hide_copy(found, count, tol)):
                break
            values, vectors, norm = found.values[:count], found.vectors[:count].copy(), found.norm
            del found
            more = self._thick_restart(min(count, self.size - count), tol, vectors)
            values = np.append(values, more.values[:count])
            order = np.argsort(-values)[:count]
            vectors = np.stack([vectors[k] if k < count else more.vectors[k - count] for k in order])
            found = Ritz(values[order], vectors, np.zeros(count), max(norm, more.norm), more.converged)
            del more
        return found.values[:count], found.converged

    def quadrature(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Gauss's nodes and weights for the spectrum as one random vector sees it, by Golub and Welsch."""
        nothing = np.zeros((0, self.size), self.dtype)
        diagonal, beside = np.array(list(islice(self._recurrence(nothing), steps))).T
        nodes, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside[:-1], lapack_driver="stev")
        return nodes, vectors[0] ** 2

    def _thick_restart(self, count: int, tol: float, locked: np.ndarray) -> Ritz:
        """Wu and Simon's (2000) method, orthogonal to the `locked` rows. It returns some spare pairs too."""
        room = self.size - len(locked)
        capacity = min(count + max(count, _SPARE_VECTORS), room)
        kept = (count + capacity) // 2
        basis, projected = np.empty((capacity, self.size), self.dtype), np.zeros((capacity, capacity))
        vector, used, norm = self._random_unit(locked), 0, 0.0
        for _ in range(MOST_PRODUCTS):
            basis[used] = vector
            used += 1
            vector = np.array(self.times(vector))
            projected[used - 1, :used] = _orthogonalize_newest(vector, basis[:used], locked)
            values, rotation = (part[..., ::-1] for part in np.linalg.eigh(projected[:used, :used]))
            length = _length(vector)
            norm = max(norm, abs(values).max(), length)
            residuals = length * abs(rotation[-1])
            is_accurate = used >= count and np.all((residuals <= _allowed(values, norm, tol))[:count])
            if converged := bool(is_accurate or used == room):
                break
            if length > _BREAKDOWN * epsilon(vector) * norm:
                vector /= length
            else:
                vector = self._random_unit(locked, basis[:used])
            if used == capacity:
                _rotate(basis, rotation[:, :kept])
                projected[:kept, :kept], rotation, used = np.diag(values[:kept]), np.eye(kept), kept
        _rotate(basis[:used], rotation[:, :used])
        return Ritz(values[:used], basis[:used], residuals[:used], norm, converged)

    def _may_hide_copy(self, found: Ritz, count: int, tol: float) -> bool:
        """Whether an eigenvalue above the last one wanted may have an eigenvector that was not found."""
        wanted = found.values[:count]
        distinct = wanted[wanted - wanted[-1] > _allowed(wanted, found.norm, tol)]
        if not len(distinct):
            return False
        lowest = distinct[-1] - _LEEWAY * (distinct[-1] - wanted[-1])
        # Projecting out spare pairs too makes a copy stand out sooner. But rounding has mixed some of it into
        # them, which lowers its eigenvalue by at most the sum of their residual ** 2 / distance.
        shifts = np.cumsum([0, *(found.residuals[count:] ** 2 / (lowest - found.values[count:]))])
        n_spare = np.flatnonzero(shifts <= (lowest - wanted[-1]) / 2)[-1]
        locked = found.vectors[: count + n_spare]
        return len(locked) < self.size and self._may_exceed(lowest - shifts[n_spare], locked)

    def _may_exceed(self, limit: float, locked: np.ndarray) -> bool:
        """Whether a fresh vector, orthogonal to the `locked` rows, may have weight on a higher eigenvalue.

        That weight is at most the Christoffel function at the limit: one over the sum of the squared Lanczos
        polynomials there.
        """
        before, polynomial, squares, last_beta = 0.0, 1.0, 1.0, 0.0
        for alpha, beta in islice(self._recurrence(locked), MOST_PRODUCTS):
            scaled = (limit - alpha) * polynomial - last_beta * before
            if scaled <= 0:  # By Sturm's theorem, a change of sign shows a Ritz value above the limit.
                return True
            if beta == 0:
                return False
            before, polynomial, last_beta = polynomial, scaled / beta, beta
            squares += polynomial**2
            if squares * _MISSED > self.size:
                return False
        return True

    def _recurrence(self, locked: np.ndarray) -> Iterator[tuple[float, float]]:
        """The tridiagonal matrix's entries, from three vectors. A last 0 marks an invariant space."""
        vector = self._random_unit(locked)
        before, beta, norm = np.zeros_like(vector), 0.0, 0.0
        while True:
            following = self.times(vector) - beta * before
            alpha = float(vector @ following)
            following -= alpha * vector
            _orthogonalize(following, locked)
            beta = _length(following)
            norm = max(norm, abs(alpha), beta)
            if beta <= _BREAKDOWN * epsilon(vector) * norm:
                yield alpha, 0.0
                return
            yield alpha, beta
            before, vector = vector, following / beta

    def _random_unit(self, *bases: np.ndarray) -> np.ndarray:
        vector = self.rng.standard_normal(self.size, self.dtype)
        for basis in bases * 2:
            _orthogonalize(vector, basis)
        return vector / _length(vector)


def _allowed(values: Any, norm: float, tol: float) -> Any:
    """The residual that passes: relative, except for eigenvalues too small to be resolved so well."""
    return tol * np.maximum(abs(values), np.sqrt(tol) * norm)


def _length(vector: np.ndarray) -> float:
    # BLAS scales it, so that float32 squares do not overflow.
    return float(scipy.linalg.norm(vector, check_finite=False))


def _orthogonalize(vector: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """One pass of classical Gram-Schmidt, in place. It returns the coefficients."""
    coefficients = basis @ vector
    if len(basis):
        vector -= coefficients @ basis
    return coefficients


def _orthogonalize_newest(product: np.ndarray, basis: np.ndarray, locked: np.ndarray) -> np.ndarray:
    """Likewise for the product with the last row. The last two rows go first, so one full pass is enough."""
    coefficients = np.zeros(len(basis))
    coefficients[-2:] = _orthogonalize(product, basis[-2:])
    for _ in range(2):
        before = _length(product)
        _orthogonalize(product, locked)
        coefficients += _orthogonalize(product, basis)
        if _length(product) > _CANCELLED * before:
            break
    return coefficients


def _rotate(basis: np.ndarray, rotation: np.ndarray) -> None:
    """Overwrite the first rows with these combinations of all."""
    combinations = np.ascontiguousarray(rotation.T, basis.dtype)
    for first in range(0, basis.shape[1], _ROTATED_COLUMNS):
        columns = basis[:, first : first + _ROTATED_COLUMNS]
        columns[: len(combinations)] = combinations @ columns

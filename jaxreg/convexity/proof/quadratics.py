"""Quadratic forms, given as weighted sums of products of linear functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.lowering.graph import Node
from jaxreg.convexity.proof.sums import NEGLIGIBLE, dense, product, scale_rows
from jaxreg.convexity.spectra import eigenvalues

_MOST_VARIABLES = 3000
_DEPENDENT = 1e-10  # An equality that adds less than this share to the others is not used.


@dataclass(frozen=True)
class Products:
    """`sum(weights * (left @ x) * (right @ x))`, with sparse matrices."""

    weights: np.ndarray
    left: Any
    right: Any


def factors(node: Node) -> tuple[Node, Node] | None:
    """The two factors of a product or a square."""
    if node.op == "mul":
        return node.args[0], node.args[1]
    return (node.args[0], node.args[0]) if node.op == "pow" and np.all(node.args[1].data == 2) else None


def _row_peaks(matrix: Any, scale: np.ndarray) -> np.ndarray:
    """The largest entry of each row, in size, once the columns are divided by `scale`."""
    peaks = np.zeros(matrix.shape[0])
    entries = matrix.tocoo()
    np.maximum.at(peaks, entries.row, np.abs(entries.data) / scale[entries.col])
    return peaks


class Form:
    """The symmetric matrix of some `Products`, on the variables that they use.

    Given a `feasible` set, only the directions that keep its equalities count.
    """

    def __init__(self, parts: Sequence[Products], feasible: FeasibleSet | None = None) -> None:
        self._feasible = feasible or FeasibleSet.everywhere(parts[0].left.shape[1])
        weights = np.concatenate([part.weights for part in parts])
        is_square = np.concatenate([np.full(len(p.weights), p.left is p.right) for p in parts])
        live = np.flatnonzero(weights)
        left, right = (
            scipy.sparse.vstack(side, format="csr")[live]
            for side in zip(*((p.left, p.right) for p in parts), strict=True)
        )
        self.used = np.flatnonzero(
            np.bincount(np.append(left.indices, right.indices), minlength=left.shape[1])
        )
        if len(self.used) > _MOST_VARIABLES:
            raise GiveUp("a quadratic form has too many variables")
        if len(self.used) < left.shape[1]:
            left, right = left[:, self.used], right[:, self.used]
        weights = weights[live]
        matrix = dense(product(left.T.tocsr(), scale_rows(weights, right)))
        if not np.isfinite(matrix).all():
            raise GiveUp("a quadratic form overflows")
        self.matrix = matrix / 2 + matrix.T / 2
        # Rounding is relative to the terms that were added, not to what is left of them.
        gross = np.abs(weights) @ abs(left.multiply(right))
        if self._feasible.normals.size:
            # Along an equality, a product of two variables is a square.
            gross = np.maximum(gross, np.abs(self.matrix).max(axis=1, initial=0.0))
        self._scale = np.sqrt(np.where(gross > 0, gross, 1.0))
        sizes = np.abs(weights) * (abs(left) @ (1 / self._scale)) * (abs(right) @ (1 / self._scale))
        # A product far above the diagonal makes the form indefinite, or cancels and takes others with it.
        peaks = np.abs(weights) * _row_peaks(left, self._scale) * _row_peaks(right, self._scale)
        self._unsure = bool(self.matrix[gross == 0].any() or np.any(peaks > 1 / NEGLIGIBLE))
        self._weights, self._left, self._right = weights, left, right
        present = (np.diff(left.indptr) > 0) & (np.diff(right.indptr) > 0)
        self._faint = present & (sizes < NEGLIGIBLE)
        self._signs = np.where(is_square[live], np.sign(weights), 0)
        self._directions = _free_directions(self._feasible, self.used, self._scale)
        self._scaled = self.matrix / self._scale / self._scale[:, None]
        size = 1.0
        if self._directions is not None:
            size = float(np.linalg.norm(self._scaled))
            self._scaled = self._directions.T @ self._scaled @ self._directions
        self._values = np.linalg.eigvalsh(self._scaled)
        self._rounding = 8 * EPS * np.sqrt(len(self.used)) * np.abs(self._values).max(initial=max(size, 1.0))

    def is_definite(self) -> bool:
        """Whether it is positive in every direction of the set."""
        has_all = len(self._values) == self._feasible.dimension
        return has_all and not self._unsure and bool(self._values[0] > self._rounding)

    def is_strict(self) -> bool | None:
        """Whether a semi-definite form curves in every direction; None if rounding hides the answer."""
        dimension = self._feasible.dimension
        if self.is_definite():
            return True
        if min(len(self._values), len(self._signs) + np.sum(self._signs == 0)) < dimension:
            return False
        if np.all(self._signs > 0):
            # The squared functions show their rank far more sharply than the form does, whatever the weights.
            rows = dense(self._left) / self._scale
            rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
            size = np.linalg.norm(rows) if self._directions is not None else 0.0
            values = np.linalg.svd(
                rows if self._directions is None else rows @ self._directions, compute_uv=False
            )
            return _has_full_rank(values, 8 * EPS * np.sqrt(dimension) * max(values[0], size))
        return None if self._unsure or self._faint.any() else _has_full_rank(self._values, self._rounding)

    def is_semidefinite(self, sign: int = 1) -> bool:
        """Singular to within rounding is enough, unless a term of the wrong sign could hide in that."""
        least = (sign * self._values).min(initial=np.inf)
        if self._unsure or least < -self._rounding:
            return False
        if least > self._rounding or np.all(self._signs == sign):
            return True
        return not np.any(self._faint & (self._signs != sign)) and self._is_flat_to_rounding(sign)

    def least_value(self) -> float:
        """A number that it never falls below on a unit vector. That is positive only if it is definite."""
        feasible = self._feasible
        if self._directions is None:
            lengths = feasible.lengths[self.used]
            matrix, error = self.matrix / lengths / lengths[:, None], 0.0
        else:
            tangents = feasible.tangents[self.used]
            matrix = tangents.T @ self.matrix @ tangents
            error = 8 * EPS * np.sqrt(feasible.size) * np.linalg.norm(self.matrix)
        if self.is_definite():
            # Rounding moves the scaled matrix by no more than this share of itself.
            return float(eigenvalues(matrix)[0] * (1 - self._rounding / self._values[0]) - error)
        error += self._rounding * (self._scale**2).max(initial=0.0)
        return float(np.linalg.eigvalsh(matrix).min(initial=0.0) - error)

    def _is_flat_to_rounding(self, sign: int) -> bool:
        """Where it is nearly flat, rounding the products' factors must explain any value of the wrong sign.

        The matrix squares the factors, and so loses what they show: that one term is small, but not zero.
        """
        values, vectors = np.linalg.eigh(self._scaled)
        flat = vectors[:, np.abs(values) <= np.sqrt(self._rounding)]
        flat = (flat if self._directions is None else self._directions @ flat) / self._scale[:, None]
        left, right = self._left @ flat, self._right @ flat
        small = left.T @ (sign * self._weights[:, None] * right)
        values, vectors = np.linalg.eigh(small / 2 + small.T / 2)
        slack = [
            self._rounding * (abs(side) @ (1 / self._scale))[:, None] for side in (self._left, self._right)
        ]
        errors = np.abs(left @ vectors) * slack[1] + np.abs(right @ vectors) * slack[0] + slack[0] * slack[1]
        return bool(
            np.all(values >= -np.abs(self._weights) @ errors - self._rounding * np.abs(values).max(initial=0))
        )


def _has_full_rank(values: np.ndarray, rounding: float) -> bool | None:
    """Values within rounding are zeros only below a gap. Without one they may be the end of a decline."""
    if np.all(values > rounding):
        return True
    return None if np.any((values > rounding) & (values < np.sqrt(rounding * values.max()))) else False


def _free_directions(feasible: FeasibleSet, used: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """Orthonormal columns for the moves of the scaled variables `used` that the equalities allow."""
    if not feasible.normals.size or feasible.size > _MOST_VARIABLES or not len(used):
        return None
    rows = feasible.equalities.matrix.toarray()
    rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
    # The other variables take up what they can. The equalities that are left do not hold them.
    others = np.delete(rows, used, axis=1)
    others /= np.maximum(np.abs(others).max(axis=0), 1e-300)
    mixes = scipy.linalg.null_space(others.T).T if others.size else np.eye(len(rows))
    own = rows[:, used] / scale
    sizes = np.linalg.norm(np.abs(mixes) @ np.abs(own), axis=1, keepdims=True)
    _, values, vectors = np.linalg.svd(mixes @ own / np.where(sizes > 0, sizes, 1.0))
    return vectors[np.sum(values > _DEPENDENT) :].T

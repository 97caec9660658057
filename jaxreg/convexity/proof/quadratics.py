"""Quadratic forms, given as weighted sums of products of linear functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.proof.graph import Node
from jaxreg.convexity.proof.sums import NEGLIGIBLE, dense, product, scale_rows

_MOST_VARIABLES = 3000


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
    """The symmetric matrix of some `Products`, on the variables that they use."""

    def __init__(self, parts: Sequence[Products]) -> None:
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
        self._scale = np.sqrt(np.where(gross > 0, gross, 1.0))
        sizes = np.abs(weights) * (abs(left) @ (1 / self._scale)) * (abs(right) @ (1 / self._scale))
        # A product far above the diagonal makes the form indefinite, or cancels and takes others with it.
        peaks = np.abs(weights) * _row_peaks(left, self._scale) * _row_peaks(right, self._scale)
        self._unsure = bool(self.matrix[gross == 0].any() or np.any(peaks > 1 / NEGLIGIBLE))
        self._left = left
        present = (np.diff(left.indptr) > 0) & (np.diff(right.indptr) > 0)
        self._faint = present & (sizes < NEGLIGIBLE)
        self._signs = np.where(is_square[live], np.sign(weights), 0)
        self._values = np.linalg.eigvalsh(self.matrix / self._scale / self._scale[:, None])
        self._rounding = 8 * EPS * np.sqrt(len(self.used)) * np.abs(self._values).max(initial=1.0)

    def is_definite(self, size: int) -> bool:
        """Whether it is positive definite in all `size` variables."""
        return len(self.used) == size and not self._unsure and bool(self._values[0] > self._rounding)

    def is_strict(self, size: int) -> bool | None:
        """Whether a semi-definite form curves in every direction; None if rounding hides the answer."""
        if self.is_definite(size):
            return True
        if min(len(self.used), 2 * len(self._signs)) < size:
            return False
        if np.all(self._signs > 0):
            # The squared functions show their rank far more sharply than the form does, whatever the weights.
            rows = dense(self._left) / self._scale
            rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
            values = np.linalg.svd(rows, compute_uv=False)
            return bool(np.sum(values > 8 * EPS * np.sqrt(size) * values[0]) == size)
        return None if self._unsure or self._faint.any() else False

    def is_semidefinite(self, sign: int = 1) -> bool:
        """Singular to within rounding is enough, unless a term of the wrong sign could hide in that."""
        least = (sign * self._values).min(initial=np.inf)
        hidden = np.any(self._faint & (self._signs != sign))
        return not self._unsure and bool(least > self._rounding or (least >= -self._rounding and not hidden))

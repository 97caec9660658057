"""Positive definite matrices that are multiplied, and inverted after a shift of their diagonal."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from jaxreg.backend import Product
from jaxreg.linalg.dense import cholesky, triangular_inverse


class Hessian(Protocol):
    @property
    def matrix(self) -> np.ndarray: ...

    @property
    def diagonal(self) -> np.ndarray: ...

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors @ matrix`."""

    def shifted_inverse(self, shift: np.ndarray) -> Product:
        """The product of each row of an array with the inverse of `matrix + diag(shift)`."""


@dataclass(frozen=True)
class DenseHessian:
    matrix: np.ndarray

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix.diagonal().copy()

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.matrix

    def shifted_inverse(self, shift: np.ndarray) -> Product:
        inverse = _shifted_inverse(self.matrix.copy(), shift)
        return lambda vectors: vectors @ inverse


@dataclass(frozen=True)
class LowRankHessian:
    """`root @ root.T + diag(added)`, where `root` has fewer columns than rows."""

    root: np.ndarray
    added: np.ndarray

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.root @ self.root.T + np.diag(self.added)

    @property
    def diagonal(self) -> np.ndarray:
        return np.vecdot(self.root, self.root) + self.added

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.root @ self.root.T + vectors * self.added

    def shifted_inverse(self, shift: np.ndarray) -> Product:
        """By Woodbury's identity."""
        scales = (self.added + shift) ** -0.5
        root = self.root * scales[:, None]
        inner = _shifted_inverse(root.T @ root, 1.0)

        def product(vectors: np.ndarray) -> np.ndarray:
            scaled = vectors * scales
            return (scaled - scaled @ root @ inner @ root.T) * scales

        return product


def _shifted_inverse(matrix: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
    """It overwrites the matrix."""
    np.fill_diagonal(matrix, matrix.diagonal() + shift)
    half = triangular_inverse(cholesky(matrix))
    return half @ half.T

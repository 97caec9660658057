"""Columns that are not a NumPy array, but multiply like one."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

_DENSE_CELLS = 2**22


class Matrix(ABC):
    """A block's columns, held sparse or on a device.

    Products are taken where the cells lie, and give NumPy arrays. Only `dense` and `np.asarray` make
    a dense copy on the host; a block function that is not `sparse_safe` gets blocks small enough for that.
    """

    shape: tuple[int, int]
    ndim = 2
    dtype = np.dtype(np.float64)
    __array_ufunc__ = None
    """NumPy then hands `left @ self` to this class, and refuses arithmetic that would need a dense copy."""

    @abstractmethod
    def dense(self) -> np.ndarray:
        """A fresh copy of all cells."""

    @abstractmethod
    def rows(self, chosen: Any) -> Any:
        """The rows of a slice or an index array."""

    @abstractmethod
    def times(self, right: np.ndarray) -> np.ndarray:
        """`x @ right`."""

    @abstractmethod
    def left_times(self, left: np.ndarray) -> np.ndarray:
        """`left @ x`."""

    @abstractmethod
    def gram(self, weights: np.ndarray) -> np.ndarray:
        """`x.T @ diag(weights) @ x`."""

    @abstractmethod
    def standardized(self, center: np.ndarray, scale: np.ndarray) -> "Matrix":
        """`(x - center) / scale`, held in the same way."""

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """The diagonal of `gram`."""
        return weights @ self.dense() ** 2

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        """Each row's `row @ matrix @ row`, for a symmetric matrix."""
        step = max(_DENSE_CELLS // max(self.shape[1], 1), 1)
        parts = (np.asarray(self[first : first + step]) for first in range(0, len(self), step))
        return np.concatenate([np.einsum("ij,ij->i", part @ matrix, part) for part in parts])

    def largest(self) -> np.ndarray:
        """Each column's largest size, or a little more."""
        return np.abs(self.dense()).max(axis=0)

    def subset(self, chosen: np.ndarray) -> Any:
        """The columns with these indices."""
        return self.dense()[:, chosen]

    def take(self, indices: np.ndarray, axis: int) -> Any:
        return self.subset(indices) if axis else self.rows(indices)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if not isinstance(rows, slice):
            if np.ndim(rows) == 0:
                return np.asarray(self.rows(np.array([rows])))[0, columns]
            rows = np.flatnonzero(rows) if np.asarray(rows).dtype == bool else np.asarray(rows)
        part = self if isinstance(rows, slice) and rows == slice(None) else self.rows(rows)
        if isinstance(columns, slice) and columns == slice(None):
            return part
        if not isinstance(part, Matrix):
            return part[:, columns]
        among = np.arange(self.shape[1])[columns]
        return part.subset(among) if among.ndim else np.asarray(part.subset(among[None]))[:, 0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        return self.times(np.asarray(right))

    def __rmatmul__(self, left: np.ndarray) -> np.ndarray:
        return self.left_times(np.asarray(left))

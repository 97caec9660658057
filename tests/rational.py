"""Least squares in exact rational arithmetic, as the reference for counting correct digits."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

exact = np.vectorize(Fraction, otypes=[object])
"""An array of floats or integers as fractions, without rounding."""


class LeastSquares(NamedTuple):
    params: np.ndarray
    stderr: np.ndarray


def least_squares(design, y):
    """The parameters and classical standard errors for arrays of fractions, rounded only at the end."""
    n_rows, n_params = design.shape
    inverse_gram = inverse(design.T @ design)
    params = inverse_gram @ (design.T @ y)
    residuals = y - design @ params
    variance = residuals @ residuals / (n_rows - n_params)
    variances = variance * inverse_gram.diagonal()
    return LeastSquares(params.astype(float), np.sqrt(variances.astype(float)))


def inverse(matrix):
    """By Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""
    size = len(matrix)
    table = np.column_stack([matrix, exact(np.eye(size))])
    for i in range(size):
        pivot_row = table[i] / table[i, i]
        table = table - np.outer(table[:, i], pivot_row)
        table[i] = pivot_row
    return table[:, size:]

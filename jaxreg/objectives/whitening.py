"""Coordinates in which any columns, however dependent or many, are well conditioned."""

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives.linear import LinearProblem

_MOST_INFLATION = 1e6  # It leaves ten digits.


def ridge_whitener(problem: LinearProblem) -> np.ndarray | None:
    """The triangle `T` with `T' (gram + diag(l2)) T = I`, if a ridge on every column makes that accurate.

    It spares dependent columns, such as all the levels of a category, the pass and the QR of `whitening`.
    """
    columns = problem.columns
    ridge = problem.column_penalty.curvature
    if not (columns.full and len(ridge) and ridge.all()):
        return None
    basis = triangular_inverse(cholesky(columns.gram + np.diag(ridge)))
    inflation = np.einsum("ij,ij->i", basis, basis)
    is_clear = np.all(inflation * columns.noise**2 < EPS)  # Else the ridge would magnify rounding.
    return basis if is_clear and inflation.max() < _MOST_INFLATION else None


def whitening(problem: LinearProblem, curvature: float = 1.0) -> np.ndarray:
    """A basis `T` for the coefficients with `T' (curvature * gram + diag(l2)) T = I`.

    Where columns are dependent it spans only what the objective can choose: the independent unpenalised
    columns, and for the others the combinations with the least penalty for their predictions.
    """
    columns = problem.columns
    ridge = problem.column_penalty.curvature / curvature
    if columns.whitener is not None:
        basis = columns.whitener
        if ridge.any():
            basis = triangular_inverse(cholesky(columns.gram + np.diag(ridge)))
        return basis if curvature == 1 else basis / np.sqrt(curvature)
    size, lengths = len(ridge), np.sqrt(np.where(ridge > 0, ridge, 1))
    kept = columns.dependence(np.flatnonzero(ridge == 0)).kept
    free = np.zeros((size, len(kept)))
    free[kept, np.arange(len(kept))] = 1
    shrunk = columns.dependence(np.flatnonzero(ridge)).rescaled(1 / lengths).row_space(size)
    basis = np.hstack([free, shrunk / lengths[:, None]])
    if not basis.size:
        return basis
    stacked = np.vstack([columns.factor.root @ basis, np.eye(basis.shape[1])[len(kept) :]])
    triangle = scipy.linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]
    return basis @ triangular_inverse(triangle) / np.sqrt(curvature)

"""A quadratic form in the coefficients: Tikhonov's regularisation, and the penalty of a smoothing spline."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.linalg.dense import cholesky
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import Composite
from jaxreg.penalties.regularizer import Regularizer

_ROUNDING = 1e-10  # With a unit diagonal, a product such as D'D may have eigenvalues this far below zero.
_ROUNDING_OF_FLOAT32 = 1e-5


def quadratic(P: Any) -> Penalty:
    """`coef @ P @ coef / 2`, for a positive semi-definite matrix. Its fits have standard errors.

    >>> import jaxreg
    >>> alike = quadratic([[1, -1], [-1, 1]])
    >>> jaxreg.fit(np.eye(2), [0, 5], penalty=alike, intercept=False).coef.round(9)
    array([2., 3.])
    """
    if isinstance(P, jax.core.Tracer):
        return Quadratic((P + P.T) / 2)  # type: ignore[attr-defined]
    given = np.asarray(P.toarray() if hasattr(P, "toarray") else P)
    matrix = given.astype(np.float64)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        raise ValueError(f"P must be a square matrix of finite numbers; its shape is {matrix.shape}.")
    matrix = (matrix + matrix.T) / 2
    lengths = np.sqrt(abs(matrix.diagonal())) + np.finfo(float).tiny ** 0.25
    margin = _ROUNDING_OF_FLOAT32 if given.dtype == np.float32 else _ROUNDING
    if not np.isfinite(cholesky(matrix / np.outer(lengths, lengths) + margin * np.eye(len(matrix))).sum()):
        raise ValueError("P must be positive semi-definite, but it has a negative eigenvalue.")
    return Quadratic(matrix)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quadratic(Penalty):
    matrix: Array

    is_smooth: ClassVar[bool] = True

    def __call__(self, coef: Array) -> Array:
        return coef @ self.matrix @ coef / 2

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        size, xp = coefficients.size, namespace(coefficients.deviations)
        if self.matrix.shape != (size, size):
            raise ValueError(
                f"P has shape {self.matrix.shape}, but there are {size} coefficients, without the intercept."
            )
        matrix = xp.asarray(self.matrix, coefficients.deviations.dtype)
        return replace(
            Composite.empty(coefficients), quadratic=xp.pad(matrix, (int(coefficients.intercept), 0))
        )

    def scaled(self, factor: Array) -> Penalty:
        return Quadratic(factor * self.matrix)

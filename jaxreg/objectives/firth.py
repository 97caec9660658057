"""Firth's (1993) penalised likelihood for a logit link: the total loss less `log det(information) / 2`.

With `h` the rows' leverages, its gradient is that of rows which each gain `h / 2` successes and as many
failures (Heinze and Schemper, 2002). So no outcome is ever certain, and a minimum always exists.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS, Array, Scalar
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.linear import ROUNDING_UNITS, Curvatures, LinearProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block

_PAIRED_ROWS = 1000  # The most rows whose pairs enter the Hessian. Their matrix takes 8 MB.
_MOST_CONDITION = 1e14  # Of the information. Beyond it, the determinant is rounding.


class _Correction(NamedTuple):
    """The derivatives of the added successes and failures, and the rows of highest leverage themselves."""

    gradient: np.ndarray
    hessian: np.ndarray
    whitened: np.ndarray
    """Rows whose products are the entries of the hat matrix."""
    skews: np.ndarray
    """The gradient of the log of each such row's curvature."""

    def merge(self, other: "_Correction") -> "_Correction":
        whitened = np.vstack([self.whitened, other.whitened])
        skews = np.vstack([self.skews, other.skews])
        high = _highest(np.einsum("ij,ij->i", whitened, whitened))
        return _Correction(
            self.gradient + other.gradient, self.hessian + other.hessian, whitened[high], skews[high]
        )


@dataclass(frozen=True)
class FirthProblem(LinearProblem):
    """The information is measured against the columns' Gram matrix, so the value is free of their units."""

    @classmethod
    def correcting(cls, problem: LinearProblem) -> "FirthProblem":
        return cls(**{field.name: getattr(problem, field.name) for field in fields(problem)})

    def evaluate(
        self, point: Array, width: Scalar | None = None, hessian: bool = True, kept: Curvatures | None = None
    ) -> Evaluation:
        """Two passes. The value is infinite where the information is lost in rounding."""
        plain = super().evaluate(point)
        root, value = self._root(plain), self.corrected_value(plain)
        if not np.isfinite(value):
            return plain._replace(value=value)
        whitener = self._basis @ triangular_inverse(root)
        added = self.rows.reduce(
            lambda block: self._correction(block, point, whitener), merge=_Correction.merge
        )
        # How far the rounding of the information's entries moves its log determinant.
        inflation = plain.hessian.diagonal() @ np.sum(whitener**2, axis=1)
        return plain._replace(
            value=value,
            gradient=plain.gradient + added.gradient / self.weight,
            hessian=plain.hessian + (added.hessian - _shifts_of_leverage(added)) / self.weight,
            rounding=plain.rounding + ROUNDING_UNITS * EPS * (abs(value) + inflation / self.weight),
        )

    def corrected_value(self, plain: Evaluation) -> float:
        """From an evaluation of the loss alone, whose Hessian is the information."""
        root = self._root(plain)
        if not np.sum(root**2) * np.sum(triangular_inverse(root) ** 2) < _MOST_CONDITION:
            return np.inf
        return plain.value - np.log(root.diagonal()).sum() / self.weight

    def _root(self, plain: Evaluation) -> np.ndarray:
        return cholesky(self._basis.T @ plain.hessian @ self._basis)

    @cached_property
    def _basis(self) -> np.ndarray:
        """Orthonormal directions that leave out dependent columns, which would make the determinant zero."""
        return scipy.linalg.block_diag(np.eye(int(self.scaling.intercept)), whitening(self))

    def _correction(self, block: Block, point: np.ndarray, whitener: np.ndarray) -> _Correction:
        from scipy.special import expit

        x, predictions = self.scaling.matrix(block.x), self.predict(block, point)
        successes, failures = expit(predictions), expit(-predictions)
        curvatures, skews = successes * failures, failures - successes
        z = x @ whitener * np.sqrt(block.weights * curvatures / self.weight)[:, None]
        leverages = np.einsum("ij,ij->i", z, z)
        hessian = (x.T * (leverages * curvatures)) @ x
        high = _highest(leverages)
        return _Correction(-(leverages * skews / 2) @ x, hessian, z[high], x[high] * skews[high, None])


def _highest(leverages: np.ndarray) -> np.ndarray:
    count = min(_PAIRED_ROWS, len(leverages))
    return np.argpartition(leverages, -count)[-count:]


def _shifts_of_leverage(added: _Correction) -> np.ndarray:
    """What the Hessian loses because a step shifts leverage between rows.

    It is a sum over pairs of rows. Leaving out those of low leverage only shortens the steps a little.
    """
    squared_hat = (added.whitened @ added.whitened.T) ** 2
    laplacian = np.diag(squared_hat.sum(axis=1)) - squared_hat
    return added.skews.T @ laplacian @ added.skews / 2

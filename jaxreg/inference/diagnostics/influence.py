"""What each row contributes to a fit."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.bread.cases import positions
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.sandwich import ALONE
from jaxreg.rows import Block

_NORMAL_MAD = 0.6745  # The median size of a standard normal residual.


class Influence(NamedTuple):
    """One entry per row of positive weight.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 3, 4, 10], [3, 5, 8, 9, 10]).influence().leverage.round(2)
    array([0.38, 0.28, 0.22, 0.2 , 0.92])
    """

    rows: np.ndarray
    """Positions in the input, counted from 0 before any rows were dropped."""
    leverage: np.ndarray
    """How far the row's own target draws its prediction, from 0 to 1."""
    studentised: np.ndarray
    """Its residual in units of that residual's standard deviation; NaN at a leverage of 1."""
    cooks_distance: np.ndarray
    """How far the parameters move without the row; near 1 is about the size of their confidence region."""


class Fitted(NamedTuple):
    rows: np.ndarray
    linear: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def fitted(optimum: Optimum) -> Fitted:
    def columns(block: Block) -> list[np.ndarray]:
        return [optimum.predictions(block).T, block.y, optimum.case_weights(block)]

    return Fitted(*_per_row(optimum, columns))


def measure_influence(optimum: Optimum) -> Influence:
    """One Newton step stands for the refit, which is exact for least squares (Pregibon, 1981)."""
    bread, likelihood, robust = optimum.expected, optimum.distribution, families.is_robust(optimum.loss)
    dispersion = 1.0 if likelihood and not likelihood.dispersed else bread.dispersion

    def columns(block: Block) -> list[np.ndarray]:
        slopes, curvatures = optimum.derivatives(block, expected=True)
        if robust:
            curvatures = np.full_like(slopes, bread.curvature)
        z, weights = bread.whitened.rows(block), optimum.case_weights(block)
        variances = weights * np.einsum("ij,ij->i", z, z)
        leverage = variances * curvatures
        rest = np.where(leverage > ALONE, np.nan, 1 - leverage)
        scores = -slopes * np.sqrt(weights / dispersion / rest)
        usual = np.where(curvatures > 0, curvatures, bread.curvature)
        # A robust loss caps its slopes, which would hide the very outliers that one is looking for.
        sizes = (block.y - optimum.predictions(block)) / np.sqrt(rest) if robust else scores / np.sqrt(usual)
        return [leverage, sizes, scores**2 * variances / rest / np.trace(bread.hessian)]

    found = Influence(*_per_row(optimum, columns))
    if robust and (typical := np.nanmedian(np.abs(found.studentised))):
        return found._replace(studentised=found.studentised * _NORMAL_MAD / typical)
    return found


def _per_row(optimum: Optimum, columns: Callable[[Block], list[np.ndarray]]) -> list[np.ndarray]:
    """The rows' positions, then the columns."""
    parts = optimum.rows.reduce(lambda block: [[positions(block), *columns(block)]], merge=operator.add)
    return [np.concatenate(column) for column in zip(*parts, strict=True)]

"""The objective of a linear model with absorbed effects, and the plain one that is left without them."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxreg.backend import EPS
from jaxreg.design.columns import Columns
from jaxreg.design.elimination import Partialled
from jaxreg.design.indicators import Indicators
from jaxreg.losses.base import Loss
from jaxreg.losses.derivatives import off_kinks
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, HostRows
from jaxreg.rows.host import MAX_ROWS, even_spans, merged

_LEAST_CURVATURE = 1e-13  # Beside the mean. It gives a level with none a projection all the same.
_NOISE = 1e-8  # Of a partialled column: the elimination's tolerance, with room for slow convergence.
_ROUNDING = 16 * EPS  # Of a column as it was given.
_ABSORBED = 1e-10  # A column that keeps less of its spread is taken to keep none.


class RowTerms(NamedTuple):
    """The loss at some predictions. The rows' slopes and curvatures do not include their weights."""

    value: float
    """The weighted mean."""
    absolute_value: float
    """That of the absolute values, to which its rounding is proportional."""
    slopes: np.ndarray
    curvatures: np.ndarray


class OwnRows(HostRows):
    """Rows that were made by the fit, and so cannot change."""

    frozen = True


@dataclass(frozen=True)
class AbsorbedProblem:
    """`weighted mean of loss(x @ coef + D effects + offset, y)`, on dense rows of positive weight.

    They are sorted by the largest factor, which keeps products in the cache. The block knows their positions.
    """

    block: Block
    columns: Columns
    """Those of the block, before anything is partialled out."""
    indicators: Indicators
    loss: Loss

    def with_parameter(self, value: float) -> "AbsorbedProblem":
        return replace(self, loss=self.loss.with_parameter(value))

    def terms(self, predictions: np.ndarray) -> RowTerms:
        slopes, curvatures = np.empty_like(predictions), np.empty_like(predictions)
        if self.loss.is_custom:
            predictions = off_kinks(predictions, abs(predictions))

        def sums(span: slice) -> np.ndarray:
            values, slopes[span], curvatures[span] = self.loss.derivatives(
                predictions[span], self.block.y[span]
            )
            return np.array([self.shares[span] @ values, self.shares[span] @ abs(values)])

        value, absolute_value = merged(sums, even_spans(len(predictions), MAX_ROWS // 2), operator.add)
        return RowTerms(value, absolute_value, slopes, curvatures)

    @cached_property
    def shares(self) -> np.ndarray:
        """The weights, scaled to a sum of 1."""
        weights = self.block.weights
        return weights / weights.sum()

    def information(self, curvatures: np.ndarray) -> np.ndarray:
        """The weights under which the effects are partialled out, where the loss has these curvatures."""
        least = _LEAST_CURVATURE * abs(curvatures).mean() or 1.0
        return self.shares * np.where(abs(curvatures) < least, least, curvatures)

    @cached_property
    def baseline(self) -> LinearProblem:
        """The same rows with a constant alone."""
        rows = OwnRows(self.block._replace(x=self.block.x[:, :0]))
        return LinearProblem.of(Columns(rows, True), self.loss)

    def concentrated(self, partialled: Partialled, known: np.ndarray) -> LinearProblem:
        """The problem in the coefficients alone, whose predictions are `residuals @ coef + known`.

        Where the columns were partialled out under the curvatures at the minimum, it has the minimum, the
        Hessian and the scores of the problem with indicators (Frisch and Waugh, 1933; Lovell, 1963).
        """
        x = partialled.residuals
        columns = Columns(OwnRows(self.block._replace(x=x, offset=known)), False)
        sizes = self.column_sizes[0]
        if (is_absorbed := self._is_absorbed(columns)).any():
            x[:, is_absorbed] = 0
            columns = Columns(columns.rows, False)
        columns.noise = _NOISE + np.where(is_absorbed, 0, _ROUNDING * sizes / columns.scaling.scale)
        return LinearProblem.of(columns, self.loss)

    def _is_absorbed(self, columns: Columns) -> np.ndarray:
        sizes, spreads = self.column_sizes
        return columns.spreads * columns.scaling.scale <= _ABSORBED * spreads + _ROUNDING * sizes

    @property
    def column_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's root mean square and its standard deviation."""
        return self.columns.spreads * self.columns.scaling.scale, self.columns.deviations

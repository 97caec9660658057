"""The bread of a fit with several predictors, whose rows have a vector of slopes and a matrix of curvatures.

A row's score is the Kronecker product of its slopes and its columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.design.products import ExplicitDesign
from jaxreg.inference.bread.curvature import Bread, Optimum
from jaxreg.inference.coordinates import Whitened
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives.rereading import ChangedRowsError
from jaxreg.rows import Block
from jaxreg.rows.host import even_spans

_SCORE_CELLS = 2**19  # The scores of a run of rows stay in the processor's cache.
_FEWEST_ROWS = 256  # In such a run; fewer would leave BLAS idle.
_SAME_VALUE = 1e-9  # Relative to the objective. The parameters' rounding moves a minimum far less.


@dataclass(frozen=True)
class WhitenedPredictors:
    """`Whitened` for whole points: each predictor is whitened alike, and the predictors are then mixed."""

    each: Whitened
    mixing: np.ndarray
    """From these coordinates to the predictors' whitened ones, end to end."""
    basis: np.ndarray
    """From these coordinates to standardised ones."""

    def then(self, change: np.ndarray) -> "WhitenedPredictors":
        return WhitenedPredictors(self.each, self.mixing @ change, self.basis @ change)

    def sums(self, block: Block, slopes: np.ndarray) -> np.ndarray:
        return self.each.sums(block, slopes).ravel() @ self.mixing

    def products(self, block: Block, matrices: Any) -> np.ndarray:
        """`matrices` are `RowHessians` or `OuterProducts`."""
        return matrices.gram(self.each.design(block))

    def finish(self, products: np.ndarray) -> np.ndarray:
        change = self.mixing if self.each.delicate else self.basis
        return change.T @ products @ change

    def finish_alike(self, matrix: np.ndarray, products: np.ndarray) -> np.ndarray:
        """`finish` for rows whose matrices are multiples of one, given `each.products` of the multiples."""
        return self.finish(np.kron(matrix, products))


@dataclass(frozen=True)
class OuterProducts:
    """`outer(slopes, slopes)` for each row: what a squared slope is to a loss of one predictor."""

    slopes: np.ndarray

    def __mul__(self, weights: np.ndarray) -> "OuterProducts":
        return OuterProducts(self.slopes * np.sqrt(weights))

    def row(self, k: int) -> np.ndarray:
        return self.slopes[k] * self.slopes

    def total(self) -> np.ndarray:
        return self.slopes @ self.slopes.T

    def gram(self, design: Any) -> np.ndarray:
        """The sum of the scores' squares."""
        count, n_rows = self.slopes.shape
        is_explicit = isinstance(design, ExplicitDesign)
        size = count * (design.matrix.shape[1] if is_explicit else design.intercept + design.x.shape[1])
        total = np.zeros((size, size))
        for span in even_spans(n_rows, max(_SCORE_CELLS // size, _FEWEST_ROWS)):
            rows = design.matrix[span] if is_explicit else design._replace(x=design.x[span]).dense()
            scores = (self.slopes[:, None, span] * rows.T).reshape(size, -1)
            total += scores @ scores.T
        return total


class VectorOptimum(Optimum):
    """Its loss is smooth, and classical errors take it for a negative log-likelihood."""

    loss: VectorLoss
    window = None
    is_dispersion_known = True

    @cached_property
    def contrasts(self) -> np.ndarray:
        """Orthonormal columns that span the changes in a row's predictions which the loss can see."""
        count = self.loss.n_predictors
        return scipy.linalg.helmert(count).T if self.loss.is_shift_invariant else np.eye(count)

    def slope_variances(self, slopes: np.ndarray) -> OuterProducts:
        return OuterProducts(slopes)

    def sparingly(self, block_fn: Any) -> Any:
        return self.whitened.sparingly(block_fn)

    @cached_property
    def observed(self) -> Bread:
        coordinates = self.coordinates

        def sums(block: Block) -> tuple[np.ndarray, float, float]:
            slopes, hessians = self.derivatives(block)
            hessians = hessians * block.weights
            sizes, curvatures = self.problem.row_sizes(slopes, hessians)
            squares = sizes**2 @ block.weights / len(slopes)
            return coordinates.products(block, hessians), squares, curvatures.sum()

        products, squares, total = self.rows.reduce(self.sparingly(sums))
        curvature = total / self.problem.weight
        return self.bread(coordinates.finish(products), squares / curvature, curvature)

    @cached_property
    def expected(self) -> Bread:
        return self.observed

    def check_targets(self) -> None:
        """By the objective's value: the sums that each pass checks leave out a `y` or offset of columns."""
        if self.problem.columns.statistics.moments.squares[-1] or not self.converged:
            return
        at = replace(self.problem, rows=self.rows).evaluate(self.point, hessian=False)
        if not abs(at.value - self.value) <= _SAME_VALUE * abs(self.value) + 1e3 * at.rounding:
            raise ChangedRowsError(
                "The data has changed since the fit, which keeps a reference to it and no copy. Fit again."
            )

    def _loss_coordinates(self) -> WhitenedPredictors:
        each = self.whitened
        mixing = np.kron(self.contrasts, np.eye(each.basis.shape[1]))
        return WhitenedPredictors(each, mixing, np.kron(self.contrasts, each.basis))

    def _flat_directions(self) -> np.ndarray:
        aliased = np.kron(self.contrasts, super()._flat_directions())
        if not self.loss.is_shift_invariant:
            return aliased
        # The user's intercepts are made to sum to zero, so a common shift leaves them as they are.
        scaling = self.problem.scaling
        shifts = scaling.to_inner(np.eye(self.problem.width)[scaling.intercept :]).T
        return np.hstack([aliased, np.tile(shifts, (self.loss.n_predictors, 1))])

    def _fitted_dof(self, share: np.ndarray) -> float:
        return np.trace(share)

"""The objective's Hessian at the minimum, from each row's derivatives: the bread of the sandwich."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from jaxreg.fitting.inference import families, kinks
from jaxreg.fitting.inference.coordinates import Whitened
from jaxreg.fitting.inference.covariance import NoErrorsError
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.problem import Problem
from jaxreg.problem.columns import refuse_if_too_wide
from jaxreg.problem.derivatives import off_kinks, row_terms
from jaxreg.problem.rereading import reread
from jaxreg.rows import Block, collect, thrifty

_SAMPLE_CELLS, _GOLDEN = 2**21, (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Bread:
    """Coordinates in which the Hessian of the summed objective is the identity."""

    whitened: Whitened
    hessian: np.ndarray
    """The loss's part of that identity; the rest is the penalty's."""
    residual_dof: float
    dispersion: float
    """The ratio of the slopes' variance to the curvature."""
    curvature: float
    """The rows' weighted mean curvature."""


class Optimum:
    """A problem at its minimum. Each pass over the rows checks that they have not changed."""

    def __init__(self, problem: Problem, params: np.ndarray, value: float, kinked: bool) -> None:
        self.problem, self.rows, self.loss = problem, reread(problem).rows, problem.loss
        self.point, self._kinked = problem.frame.from_user(params), kinked
        self.total_loss = float((value - problem.penalty.value(self.point)) * problem.weight)
        self.distribution = families.distribution(problem.loss)

    def predictions(self, block: Block) -> np.ndarray:
        block, frame = self.problem.frame.prepared(block)
        return frame.predict(block, self.point)

    def derivatives(self, block: Block, expected: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slope and curvature; with `expected`, the curvature that classical errors assume."""
        predictions, loss = self.predictions(block), self.loss
        if loss.is_squared:
            return predictions - block.y, np.ones_like(predictions)
        if self.window is not None:
            z = self.whitened.rows(block)
            leverage = np.einsum("ij,ij->i", z, z) * block.weights / self.problem.weight
            curvatures = self.window.curvatures(z, predictions, block.y, leverage)
            return self.window.slopes(predictions, block.y), curvatures
        slopes, curvatures = self._exact(predictions, block.y)
        if expected and self.distribution and not loss.is_binary:
            # These losses are linear in the target, so the expectation is the value at its mean.
            curvatures = row_terms(loss, predictions, loss.mean(predictions))[2]
        return slopes, curvatures

    def slope_variances(self, slopes: np.ndarray) -> np.ndarray:
        """The squared slopes, or for a quantile their known expectation."""
        sides = self.loss.slopes
        return slopes**2 if sides is None else np.full_like(slopes, -sides[0] * sides[1])

    @cached_property
    def whitened(self) -> Whitened:
        refuse_if_too_wide(min(self.problem.size, self.problem.n_rows))
        return Whitened.of(self.problem)

    def sample(self) -> Block:
        """All rows, or many that are spread evenly, with no period, however the rows are batched."""
        share = max(_SAMPLE_CELLS // (self.problem.size + 8), 8 * self.problem.size) / self.problem.n_rows

        def pick(block: Block) -> Block:
            return block.take(np.flatnonzero(block.position(np.arange(len(block.y))) * _GOLDEN % 1 < share))

        return collect(self.rows, pick)

    @cached_property
    def window(self) -> kinks.Window | None:
        """For a loss that has kinks, or bends too sharply for these rows to tell the difference."""
        if self.distribution or not (self._kinked or self._bends_sharply()):
            return None
        sample, frame = self.sample(), self.problem.frame
        predictions, levers = self.predictions(sample), np.abs(frame.center / frame.scale)
        if not (self._kinked or kinks.follows_residual(self.loss, predictions, sample.y)):
            return None
        terms = self.problem.magnitude(self.point) + levers @ np.abs(self.point[frame.intercept :])
        rounding = 1e-13 * terms + 1e-7 * np.median(np.abs(sample.y - predictions))
        z = self.whitened.rows(sample)
        return kinks.Window.of(self.loss, z, predictions, sample.y, self.problem.n_rows, rounding)

    @property
    def is_thrifty(self) -> bool:
        """Whether a pass leaves sparse columns sparse. Ask before it starts: finding out takes passes."""
        return self.window is None and not self.whitened.delicate

    def _bends_sharply(self) -> bool:
        def sums(block: Block) -> np.ndarray:
            sizes = np.abs(self._exact(self.predictions(block), block.y)[1])
            return np.array([sizes.sum(), sizes @ sizes])

        total, squares = self.rows.reduce(sums)
        return kinks.too_few(total**2 / squares if squares else 0, self.problem.n_rows, self.problem.size)

    def _exact(self, predictions: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.loss.is_custom:
            predictions = off_kinks(predictions, self.problem.magnitude(self.point))
        return row_terms(self.loss, predictions, y)[1:]

    @cached_property
    def observed(self) -> Bread:
        """From the rows' own curvatures."""
        if not self.loss.is_squared:
            return self._from_rows(expected=False)
        return self._bread(self._gram, 2 * max(self.total_loss, 0.0), 1.0)

    @cached_property
    def expected(self) -> Bread:
        """From the curvatures that classical errors assume."""
        return self.observed if self.loss.is_squared else self._from_rows(expected=True)

    @cached_property
    def _gram(self) -> np.ndarray:
        """`z' diag(weights) z`, from the fit's own factorisation where that has enough digits."""
        whitened, columns = self.whitened, self.problem.columns
        if whitened.delicate and columns.whitener is not None:
            return self.rows.reduce(lambda block: whitened.products(block, block.weights))
        root = scipy.linalg.block_diag(np.eye(int(columns.intercept)), columns.factor.root) @ whitened.basis
        return root.T @ root * columns.weight

    def _from_rows(self, expected: bool) -> Bread:
        whitened, likelihood = self.whitened, self.distribution
        # Classical errors of a robust loss take the residuals to be alike in all rows.
        alike = expected and families.is_robust(self.loss)

        def sums(block: Block) -> tuple[np.ndarray, np.ndarray | float]:
            (slopes, curvatures), weights = self.derivatives(block, expected), block.weights
            squares = self.slope_variances(slopes)
            if likelihood:
                mean = self.loss.mean(self.predictions(block))
                squares = likelihood.pearson(self.loss, mean, block.y)
            products = 0.0 if alike else whitened.products(block, weights * curvatures)
            return np.array([squares, curvatures, curvatures**2]) @ weights, products

        totals, products = self.rows.reduce(thrifty(sums) if self.is_thrifty else sums)
        squares, (curvature, curvature_squares) = totals[0], totals[1:] / self.problem.weight
        if likelihood and not likelihood.dispersed:
            # Weights that count identical cases would otherwise pass for excess variance.
            squares /= max(self.problem.weight / self.problem.n_rows, 1)
        if not alike:
            return self._bread(
                whitened.finish(np.asarray(products)),
                squares if likelihood else squares / curvature,
                curvature,
            )
        # Huber's (1981) allowance for the chance variation of the curvatures.
        variation = curvature_squares / curvature**2 - 1 if self.window is None else 0
        allowance = 1 + len(self._gram) / self.problem.n_rows * variation
        return self._bread(curvature * self._gram, allowance**2 * squares / curvature, curvature)

    def _bread(self, hessian: np.ndarray, squares: float, curvature: float) -> Bread:
        problem, shrunk = self.problem, np.flatnonzero(self.problem.penalty.l2)
        basis = self.whitened.basis[shrunk]
        ridge = basis.T * (problem.weight * problem.penalty.l2[shrunk]) @ basis
        inverse = triangular_inverse(cholesky(hessian + ridge))
        if not np.einsum("ij,ij->", inverse, inverse) * np.trace(hessian + ridge) < 1e14 * len(inverse) + 1:
            raise NoErrorsError(
                "The objective does not curve upward in every direction at this fit: too few rows lie where "
                f"{self.loss} loss has curvature."
            )
        share = inverse.T @ hessian @ inverse if len(shrunk) else np.eye(len(inverse))
        dof = float(problem.n_rows - 2 * np.trace(share) + np.sum(share**2))
        dispersion = float(squares / dof) if dof > 0 else np.nan
        return Bread(self.whitened.then(inverse), share, dof, dispersion, curvature)

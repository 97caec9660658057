"""The quadratic models of a loss on which the strengths of smooths are learned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxreg.backend import Array
from jaxreg.inference import families
from jaxreg.inference.bread.cases import positions
from jaxreg.inference.coordinates import Whitened
from jaxreg.inference.predictions.weighting import is_fraction
from jaxreg.inputs.data import Data
from jaxreg.inputs.smooths import ridges
from jaxreg.linalg.dense import triangular_inverse
from jaxreg.losses import Loss
from jaxreg.losses.derivatives import off_kinks, row_third_derivatives
from jaxreg.objectives import LinearProblem, gram
from jaxreg.objectives.reml import Posterior, WorkingModel
from jaxreg.objectives.start import starts
from jaxreg.rows import Block, sparse_safe

_CANCELLED = 1e-6  # Residuals with a smaller share of the target's squares leave the Gram matrix few digits.
# The third derivative matters less as rows are added, so beyond these many it is summed over a sample.
_TILT_ROWS, _TILT_ROWS_PER_PARAMETER = 20_000, 100
_LEAST_SQUARES = 1e-280  # Where all targets are alike, the scale must still have a logarithm.


@dataclass(frozen=True)
class WorkingModels:
    problem: LinearProblem
    """Without a penalty."""
    data: Data
    roughness: np.ndarray

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(ridge.factor.name for ridge in ridges(self.data.encoder.design)))

    @property
    def n_cases(self) -> int:
        return self.data.count_cases(self.problem.n_rows)

    def first_ridge(self) -> np.ndarray:
        """One that takes about half of each term's degrees of freedom."""
        problem, curvature = self.problem, 1.0
        if not problem.loss.needs_estimate:
            curvature = problem.evaluate(starts(problem, constant=True)[0], hessian=False).curvature
        hessian = problem.weight * (curvature if 0 < curvature < np.inf else 1.0) * problem.metric
        origin = np.zeros(problem.size)
        model = WorkingModel(origin, origin, hessian, self.roughness, 1.0)
        return np.exp(model.log_strengths_at(1.0, np.median)) @ self.roughness

    def of_least_squares(self, point: np.ndarray | None) -> WorkingModel:
        """It is exact. Around a `point` it takes a pass, and otherwise only the Gram matrix."""
        problem, columns = self.problem, self.problem.columns
        if point is None:
            point = problem.scaling.padded(np.zeros(len(columns.spreads)), columns.response_center)
            at = gram.from_gram(problem, point)
        else:
            at = gram.from_rows(problem, point)
        unpenalized = np.flatnonzero(~self.roughness[:, columns.intercept :].any(axis=0))
        dof = max(self.n_cases - columns.intercept - len(columns.dependence(unpenalized).kept), 1)
        squares = max(2 * at.value * problem.weight, _LEAST_SQUARES)
        gradient, hessian = at.gradient * problem.weight, at.hessian * problem.weight
        return WorkingModel(point, gradient, hessian, self.roughness, squares / dof, dof)

    @staticmethod
    def has_cancelled(model: WorkingModel, best: Posterior) -> bool:
        return bool(best.scale < _CANCELLED * model.scale)

    def at(
        self, loss: Loss, point: np.ndarray, last: Posterior | None, edf: float
    ) -> tuple[WorkingModel, float]:
        """One pass, which also gives the length of a typical row's Newton step.

        The leverages and the degrees of freedom are those of the `last` round.
        """
        problem, frequencies = self.problem, self.data.frequencies
        whitened = last and Whitened(problem.scaling, triangular_inverse(last.root), False)
        stride = max(problem.n_rows // max(_TILT_ROWS, _TILT_ROWS_PER_PARAMETER * problem.size), 1)

        @sparse_safe
        def sums(block: Block) -> tuple[Array, ...]:
            design, weights = problem.scaling.design(block.x), block.weights
            predictions = block.plus_offset(design.matvec(point))
            if loss.is_custom:
                predictions = off_kinks(predictions, problem.magnitude(point))
            _, slopes, curvatures = loss.derivatives(predictions, block.y)
            # A row on which the loss curves downward adds no information.
            information, scores = weights * np.maximum(curvatures, 0), weights * slopes
            each = weights if frequencies is None else weights / frequencies[positions(block)]
            totals = [scores @ slopes, (each * scores) @ slopes, information.sum(), each @ information]
            tilt = 0 * point
            if whitened is not None and len(some := np.flatnonzero(information[::stride]) * stride):
                part = block if len(some) == len(weights) else block.take(some)
                thirds = part.weights * row_third_derivatives(loss, predictions[some], part.y)
                variances = whitened.squared_lengths(part)
                tilt = stride / 2 * problem.scaling.design(part.x).rmatvec(thirds * variances)
            return np.array(totals), design.rmatvec(scores), design.gram(information), tilt

        (squares, variance, information, expected), gradient, hessian, tilt = problem.rows.reduce(sums)
        spare = max(self.n_cases - edf, 1) / self.n_cases
        scale = self._scale(loss, variance / information / spare, expected / information)
        model = WorkingModel(point, gradient, hessian, self.roughness, scale, tilt=tilt)
        return model, float(np.sqrt(squares * problem.weight) / information)

    @cached_property
    def _has_trials(self) -> bool:
        """Whether the targets are whole numbers of successes over their weights."""
        weights = self.data.weights
        if weights is None or not self.problem.loss.is_share:
            return False
        return not is_fraction(np.array([weights, weights * self.data.y])).any()

    def _scale(self, loss: Loss, observed: float, expected: float) -> float:
        """The scores' variance over their curvature: as `observed`, or as a likelihood `expected`."""
        likelihood = families.distribution(loss)
        if likelihood is None or likelihood.dispersed:
            return max(observed, _LEAST_SQUARES)
        if loss.is_binary:
            return expected
        if self._has_trials:
            # Without this floor, a level for each row would fit the noise, and the scale would fall to zero.
            return max(observed, 1.0)
        # Counts often vary more than their loss assumes, but less only by chance. Weights may be exposures.
        return observed if self.data.resident.has_weights else max(observed, expected)

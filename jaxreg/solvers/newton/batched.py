"""Carry a known minimum over to many other weightings of the same rows, all at once."""

from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.whitening import ridge_whitener
from jaxreg.rows import Block
from jaxreg.solvers.newton_step import default_tolerance

_PAIR_CELLS = 2**25


@dataclass(frozen=True)
class Reweighted:
    """Each weighting's minimum is close by, so plain Newton corrections reach it, or else it is left as NaN.

    All weightings' Hessians are one matrix product: their weights, times the products of pairs of columns.
    """

    problem: LinearProblem
    y: np.ndarray
    point: np.ndarray
    basis: np.ndarray
    """In these directions the Hessian at `point` is the identity."""
    design: np.ndarray
    pairs: np.ndarray
    predictions: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def of(cls, problem: LinearProblem, block: Block, point: np.ndarray) -> "Reweighted | None":
        """None where the objective has kinks, or is too large or too ill-conditioned for this."""
        family, large = problem.loss.family, len(block.y) * problem.size**2 > 2 * _PAIR_CELLS
        if (
            problem.constrained
            or large
            or not (family.smooth and family.convex)
            or (problem.columns.whitener is None and ridge_whitener(problem) is None)
        ):
            return None
        basis, design = (
            triangular_inverse(cholesky(problem.evaluate(point).hessian)),
            problem.scaling.matrix(block.x),
        )
        predictions, design = design @ point + (block.y - block.response), design @ basis
        pairs = np.hstack([design[:, [j]] * design[:, j:] for j in range(problem.size)])
        _, slopes, curvatures = problem.loss.derivatives(predictions, block.y)
        return cls(problem, block.y, point, basis, design, pairs, predictions, slopes, curvatures)

    def minima(self, weights: np.ndarray) -> np.ndarray:
        """A point for each row of `weights`."""
        size, l2, basis = self.problem.size, self.problem.penalty.curvature, self.basis
        shares, upper = weights / weights.sum(axis=1, keepdims=True), np.triu_indices(size)
        moves, hessians = np.zeros((len(shares), size)), np.empty((len(shares), size, size))
        slopes, curvatures = self.slopes, self.curvatures
        # Each weighting has its own scale: the huge slope of a light or absent row must not loosen its test.
        enough = (default_tolerance(self.point) * (shares @ abs(slopes))) ** 2 / (shares @ curvatures)
        for turn in range(8):
            hessians[:, upper[0], upper[1]] = hessians[:, upper[1], upper[0]] = (
                shares * curvatures
            ) @ self.pairs
            hessians += basis.T @ (l2[:, None] * basis)
            # A weighting that leaves a direction with next to no curvature needs the full solver's care.
            sound = np.isfinite(hessians).all(axis=(1, 2))
            hessians[~sound] = np.eye(size)
            inverses = np.linalg.inv(hessians + 1e-13 * np.eye(size))
            sound &= abs(inverses).max(axis=(1, 2)) < 1e3
            gradients = (shares * slopes) @ self.design + (l2 * (self.point + moves @ basis.T)) @ basis
            steps = np.einsum("bij,bj->bi", inverses, gradients)
            moves = np.where(sound[:, None], moves - steps, np.nan)
            # One step solves least squares. Otherwise the error that a step leaves is about its square.
            settled = ~(np.einsum("bi,bi->b", steps, gradients) > 1e6 * enough) | self.problem.loss.is_squared
            if settled.all() or turn == 7:
                break
            slopes, curvatures = self._terms(self.predictions + moves @ self.design.T)
        return np.where(settled[:, None], self.point + moves @ basis.T, np.nan)

    def _terms(self, predictions: np.ndarray) -> list[np.ndarray]:
        terms = self.problem.loss.derivatives(predictions.ravel(), np.tile(self.y, len(predictions)))
        return [part.reshape(predictions.shape) for part in terms[1:]]

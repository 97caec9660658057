"""Newton's method on many weightings of the same rows at once, from the minimum under one of them.

The steps are undamped and taken as arrays: a `NewtonMethod` for each weighting would cost more than its sums.
"""

from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.whitening import ridge_whitener
from jaxreg.rows import collect
from jaxreg.solvers.newton_step import default_tolerance

_PAIR_CELLS = 2**25
_MOST_STEPS = 8
_MOST_INFLATION = 1e3  # Over the first inverse Hessian. Beyond it, a weighting needs the full solver's care.
_FLOOR = 1e-13  # It keeps a singular Hessian invertible.
_LAST_STEP = 1e3  # A step may be this many times the tolerance, since it leaves about its square.


@dataclass(frozen=True)
class BatchedNewton:
    """All Hessians are one matrix product: the weights, times the products of pairs of columns."""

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
    def of(cls, problem: LinearProblem, point: np.ndarray) -> "BatchedNewton | None":
        """None unless the objective is smooth, convex, of one predictor, small and well conditioned."""
        loss = problem.loss
        if problem.constrained or loss.is_vector or not (loss.family.smooth and loss.family.convex):
            return None
        if loss.needs_estimate or problem.n_rows * problem.size**2 / 2 > _PAIR_CELLS:
            return None
        if problem.columns.whitener is None and ridge_whitener(problem) is None:
            return None
        block = collect(problem.rows)
        basis = triangular_inverse(cholesky(problem.evaluate(point).hessian))
        design, predictions = problem.scaling.matrix(block.x) @ basis, problem.predict(block, point)
        pairs = np.hstack([design[:, [j]] * design[:, j:] for j in range(problem.size)])
        _, slopes, curvatures = loss.derivatives(predictions, block.y)
        return cls(problem, block.y, point, basis, design, pairs, predictions, slopes, curvatures)

    def minima(self, weights: np.ndarray) -> np.ndarray:
        """A point for each row of `weights`; NaN where the steps did not converge."""
        problem, basis, slopes, curvatures = self.problem, self.basis, self.slopes, self.curvatures
        shares, (i, j) = weights / weights.sum(axis=1, keepdims=True), np.triu_indices(problem.size)
        moves, identity = np.zeros((len(shares), problem.size)), np.eye(problem.size)
        hessians, ridge = (
            np.empty((len(shares), *identity.shape)),
            basis.T @ problem.quadratic_hessian() @ basis,
        )
        # Each weighting has its own scale: the huge slope of a light or absent row must not loosen its test.
        tol = _LAST_STEP * default_tolerance(self.point)
        allowed = (tol * (shares @ abs(slopes))) ** 2 / (shares @ curvatures)
        for _ in range(_MOST_STEPS):
            hessians[:, i, j] = hessians[:, j, i] = (shares * curvatures) @ self.pairs
            hessians += ridge
            is_sound = np.isfinite(hessians).all(axis=(1, 2))
            hessians[~is_sound] = identity
            inverses = np.linalg.inv(hessians + _FLOOR * identity)
            is_sound &= abs(inverses).max(axis=(1, 2)) < _MOST_INFLATION
            points = self.point + moves @ basis.T
            gradients = (shares * slopes) @ self.design + problem.quadratic_times(points) @ basis
            steps = np.einsum("bij,bj->bi", inverses, gradients)
            moves = np.where(is_sound[:, None], moves - steps, np.nan)
            # One step solves least squares.
            is_done = ~(np.vecdot(steps, gradients) > allowed) | problem.loss.is_squared
            if is_done.all():
                break
            predictions = self.predictions + moves @ self.design.T
            terms = problem.loss.derivatives(predictions.ravel(), np.tile(self.y, len(moves)))
            slopes, curvatures = (part.reshape(predictions.shape) for part in terms[1:])
        return np.where(is_done[:, None], self.point + moves @ basis.T, np.nan)

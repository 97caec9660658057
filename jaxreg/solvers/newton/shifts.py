"""A softmax ignores a shift of one column's coefficients in all classes, so only the penalty places it.

Along such a shift the Hessian is singular and an l1 term has kinks, which Newton's steps would overshoot.
"""

import numpy as np

from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import LinearProblem


def has_free_shifts(problem: LinearProblem) -> bool:
    """Whether there are shifts that the gauge leaves to l1 terms or bounds."""
    loss = problem.loss
    return problem.constrained and isinstance(loss, VectorLoss) and bool(loss.is_shift_invariant)


def best_shifted(problem: LinearProblem, point: np.ndarray) -> np.ndarray:
    """The point with the same probabilities and the least penalty: Li and Osher's (2009) median formula."""
    penalty, rows = problem.predictor_penalty, problem.shaped(point)
    count = len(rows)
    # With each possible count of negative coefficients, the shift at which the penalty would be level.
    slopes = np.outer(np.arange(-count, count + 1, 2), penalty.threshold)
    level = -rows.mean(axis=0) - np.where(slopes == 0, 0, slopes / (count * penalty.curvature))
    shifts = np.median(np.vstack([-rows, level]), axis=0)
    shifts = np.clip(shifts, penalty.low - rows.min(axis=0), penalty.high - rows.max(axis=0))
    return penalty.project(rows + shifts).ravel()


def anchored(
    problem: LinearProblem, point: np.ndarray, residual: np.ndarray, moving: np.ndarray
) -> np.ndarray:
    """The moving parameters, less one on a kink or a bound in each column that would move in all classes.

    After `best_shifted` the others can make the same change in the probabilities at no greater penalty.
    """
    moving = problem.shaped(moving).copy()
    sizes = problem.shaped(np.where(problem.penalty.is_free(point), np.inf, abs(residual)))
    columns = np.flatnonzero(moving.all(axis=0) & np.isfinite(sizes).any(axis=0))
    moving[sizes[:, columns].argmin(axis=0), columns] = False
    return moving.ravel()

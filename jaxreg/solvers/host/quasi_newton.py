"""A Hessian costs several gradients. These evaluators give exact gradients, and spare Hessians."""

import numpy as np

from jaxreg.backend import Array, cond, namespace
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.problem import Evaluation, Problem


class QuasiNewton:
    """Evaluates exact gradients, with a Hessian kept up by BFGS and recomputed when it predicts badly."""

    def __init__(self, problem: Problem, hessian: np.ndarray | None) -> None:
        self.problem, self.hessian, self.misses = problem, hessian, 0
        self.last: tuple[np.ndarray, Evaluation] | None = None

    def __call__(self, point: np.ndarray) -> Evaluation:
        trusted = True
        if self.hessian is None:
            at = self.problem.evaluate(point)
        elif self.last is None:
            at = self.problem.evaluate(point, hessian=False)._replace(hessian=self.hessian)
        else:
            at = _nearby(self.problem, *self.last, point) or self.problem.evaluate(point, hessian=False)
            hessian, trusted = bfgs(self.hessian, point - self.last[0], at.gradient - self.last[1].gradient)
            at = at._replace(hessian=hessian)
        self.misses += not trusted
        self.hessian, self.last = at.hessian if trusted and self.misses < 3 else None, (point, at)
        return at


class Sparing:
    """Evaluates exact Hessians for a smooth loss, except where a known one will do."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.last: tuple[np.ndarray, Evaluation] | None = None

    def __call__(self, point: np.ndarray) -> Evaluation:
        problem, columns = self.problem, self.problem.columns
        if self.last is not None:
            at = _nearby(problem, *self.last, point) or problem.evaluate(point)
        elif point[columns.intercept :].any() or columns.survey.offset_squares:
            at = problem.evaluate(point)
        else:
            # Where all predictions are equal, the Gram matrix stands for the Hessian.
            at = problem.evaluate(point, hessian=False)
            at = at._replace(hessian=at.curvature * columns.metric + np.diag(problem.penalty.l2))
        self.last = point, at
        return at


def _nearby(problem: Problem, before: np.ndarray, old: Evaluation, point: np.ndarray) -> Evaluation | None:
    """After a very short step only the slopes are new: the trapezoid rule gives the value to rounding."""
    move, l1 = point - before, problem.penalty.l1
    length = (move @ problem.columns.metric @ move) ** 0.5
    if not (0 < length * old.curvature < 1e-4 * old.slope and length < 1e-3 * old.size):
        return None
    gradient = problem.gradient(point)
    rise = (gradient + old.gradient) @ move / 2 + l1 @ (abs(point) - abs(before))
    return old._replace(value=old.value + rise, gradient=gradient)


def bfgs(hessian: Array, move: Array, turn: Array) -> tuple[Array, Array]:
    """The Hessian corrected for a change in gradient, and whether it had foreseen that change well."""
    xp, expected = namespace(hessian), hessian @ move

    def corrected() -> tuple[Array, Array]:
        root, miss = cholesky(hessian + 1e-9 * hessian.max() * xp.eye(len(move))), turn - expected
        update = xp.outer(turn, turn / (move @ turn)) - xp.outer(expected, expected / (move @ expected))
        return hessian + update, miss @ cholesky_solve(root, miss) <= 0.1 * (move @ expected)

    curved = (move @ turn > 0) & (move @ turn < np.inf) & (move @ expected > 0)
    return cond(curved, corrected, lambda: (hessian, False))

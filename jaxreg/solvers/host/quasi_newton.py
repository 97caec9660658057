"""On many rows a Hessian costs several gradients, so keep one up to date from the gradients instead."""

import numpy as np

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
            at = self._from(*self.last, point)
            hessian, trusted = bfgs(self.hessian, point - self.last[0], at.gradient - self.last[1].gradient)
            at = at._replace(hessian=hessian)
        self.misses += not trusted
        self.hessian, self.last = at.hessian if trusted and self.misses < 3 else None, (point, at)
        return at

    def _from(self, before: np.ndarray, old: Evaluation, point: np.ndarray) -> Evaluation:
        """Over a short step the trapezoid rule gives the value to rounding, so only slopes are needed."""
        move, l1 = point - before, self.problem.penalty.l1
        if not move @ self.problem.columns.metric @ move * old.curvature**2 < (1e-4 * old.slope) ** 2:
            return self.problem.evaluate(point, hessian=False)
        gradient = self.problem.gradient(point)
        rise = (gradient + old.gradient) @ move / 2 + l1 @ (abs(point) - abs(before))
        return old._replace(value=old.value + rise, gradient=gradient)


def bfgs(hessian: np.ndarray, move: np.ndarray, turn: np.ndarray) -> tuple[np.ndarray, bool]:
    """The Hessian corrected for a change in gradient, and whether it had foreseen that change well."""
    expected = hessian @ move
    if not (0 < move @ turn < np.inf and move @ expected > 0):
        return hessian, False
    root, miss = cholesky(hessian + 1e-9 * hessian.max() * np.eye(len(move))), turn - expected
    update = np.outer(turn, turn / (move @ turn)) - np.outer(expected, expected / (move @ expected))
    return hessian + update, miss @ cholesky_solve(root, miss) <= 0.1 * (move @ expected)

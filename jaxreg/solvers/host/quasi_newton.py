"""A Hessian costs several gradients. This evaluator gives exact gradients, and spares Hessians."""

import numpy as np

from jaxreg.backend import Array, cond, namespace
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.problem import Evaluation, Problem

MOST_MISSES = 3
"""After this many bad predictions BFGS wastes more passes than it spares, and every Hessian is exact."""


class QuasiNewton:
    """Evaluates exact gradients, with a Hessian kept up by BFGS and recomputed when it predicts badly.

    It is also recomputed after a move of more than `stride`, in units of the rows' own Newton steps.

    One that predicted badly is never handed out. It may come from a wild start or a rejected trial, and be
    too large by many orders, which would make any point pass the optimality test.
    """

    def __init__(self, problem: Problem, hessian: np.ndarray | None, stride: float = np.inf) -> None:
        self.problem, self.hessian, self.stride, self.misses = problem, hessian, stride, 0
        self.last: tuple[np.ndarray, Evaluation] | None = None

    def __call__(self, point: np.ndarray) -> Evaluation:
        if self.last is None:
            at = self._first(point)
        elif self.misses < MOST_MISSES:
            at = self._updated(*self.last, point)
        else:
            at = self.problem.evaluate(point)
        self.last = point, at
        return at

    def _updated(self, before: np.ndarray, old: Evaluation, point: np.ndarray) -> Evaluation:
        problem, move = self.problem, point - before
        length = (move @ problem.columns.metric @ move) ** 0.5
        short = 0 < length * old.curvature < 1e-4 * old.slope and length < 1e-3 * old.size
        # A stiff penalty can fall by many orders over a step that changes no prediction.
        if short and abs(old.gradient @ move) < 1e12 * old.rounding:
            at = _nearby(problem, before, old, point)
        elif length * old.curvature < self.stride * old.slope:
            at = problem.evaluate(point, hessian=False)
        else:
            return problem.evaluate(point)
        if not self.stride:
            return at
        hessian, trusted = bfgs(old.hessian, move, at.gradient - old.gradient)
        if trusted:
            return at._replace(hessian=hessian)
        self.misses += 1
        return problem.evaluate(point)

    def _first(self, point: np.ndarray) -> Evaluation:
        problem, columns = self.problem, self.problem.columns
        if self.hessian is not None:
            return problem.evaluate(point, hessian=False)._replace(hessian=self.hessian)
        if point[columns.intercept :].any() or columns.survey.offset_squares or not self._is_gentle:
            return problem.evaluate(point)
        # Where all predictions are equal, the Gram matrix stands for the Hessian.
        at = problem.evaluate(point, hessian=False)
        return at._replace(hessian=at.curvature * columns.metric + np.diag(problem.penalty.l2))

    @property
    def _is_gentle(self) -> bool:
        return self.stride < np.inf and self.problem.loss.family.smooth


def _nearby(problem: Problem, before: np.ndarray, old: Evaluation, point: np.ndarray) -> Evaluation:
    """After a very short step only the slopes are new: the trapezoid rule gives the value to rounding."""
    gradient = problem.gradient(point)
    rise = (gradient + old.gradient) @ (point - before) / 2 + problem.penalty.l1 @ (abs(point) - abs(before))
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

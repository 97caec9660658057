"""A Hessian costs several gradients. This evaluator gives exact gradients, and spares Hessians."""

from collections.abc import Callable

import numpy as np

from jaxreg.backend import Array, cond, namespace
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives import Evaluation, LinearProblem

MOST_MISSES = 3
"""After this many bad predictions BFGS wastes more passes than it spares, and every Hessian is exact."""


Evaluate = Callable[[np.ndarray], Evaluation]

# Strides, in units of the rows' own Newton steps, over which a Hessian is sure to change little.
_STRIDE_IN_MEMORY = 0.05
_STRIDE_ON_STREAMS = 0.01
_WIDE, _ROWS_PER_PARAMETER = 32, 20  # From here a Hessian costs several gradients, and is stable.
_SHORT_STRIDE, _SHORT_MOVE = 1e-4, 1e-3  # Over such a step the trapezoid rule is exact to rounding,
_MOST_DECREASE = 1e12  # unless the value falls by more rounding errors than this.
_FORESEEN = 0.1  # The squared error in a predicted change of gradient, as a share of that change.
_FLOOR = 1e-9  # It keeps a singular Hessian's factor finite.


def exact_hessians(problem: LinearProblem) -> Evaluate:
    """Hessians throughout, except where one on many columns is sure to have changed little."""
    if not problem.loss.family.smooth:
        return problem.evaluate
    is_wide = _WIDE < problem.size < problem.n_rows / _ROWS_PER_PARAMETER and not problem.rows.sparse
    return QuasiNewton(problem, None, _STRIDE_IN_MEMORY if is_wide else 0)


def sparing_hessians(problem: LinearProblem, hessian: np.ndarray | None) -> Evaluate:
    """Gradients alone save arithmetic. On a stream, exact Hessians save passes, which cost more."""
    if problem.rows.streamed:
        return QuasiNewton(problem, None, _STRIDE_ON_STREAMS)
    return QuasiNewton(problem, hessian)


class QuasiNewton:
    """Evaluates exact gradients, with a Hessian kept up by BFGS and recomputed when it predicts badly.

    It is also recomputed after a move of more than `stride`, in units of the rows' own Newton steps.

    One that predicted badly is never handed out. It may come from a wild start or a rejected trial, and be
    too large by many orders, which would make any point pass the optimality test.
    """

    def __init__(self, problem: LinearProblem, hessian: np.ndarray | None, stride: float = np.inf) -> None:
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
        length = (move @ problem.metric @ move) ** 0.5
        short = 0 < length * old.curvature < _SHORT_STRIDE * old.slope and length < _SHORT_MOVE * old.size
        # A stiff penalty can fall by many orders over a step that changes no prediction.
        # The slopes alone of several predictors are no cheaper.
        if short and not problem.loss.is_vector and abs(old.gradient @ move) < _MOST_DECREASE * old.rounding:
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
        is_gentle = self.stride < np.inf and problem.loss.family.smooth and not problem.loss.is_vector
        if point[columns.intercept :].any() or columns.statistics.offset_squares or not is_gentle:
            return problem.evaluate(point)
        # Where all predictions are equal, the Gram matrix stands for the Hessian.
        at = problem.evaluate(point, hessian=False)
        return at._replace(hessian=at.curvature * columns.metric + problem.quadratic_hessian())


def _nearby(problem: LinearProblem, before: np.ndarray, old: Evaluation, point: np.ndarray) -> Evaluation:
    """After a very short step only the slopes are new: the trapezoid rule gives the value to rounding."""
    gradient = problem.gradient(point)
    rise = (gradient + old.gradient) @ (point - before) / 2 + problem.penalty.nonsmooth_change(before, point)
    return old._replace(value=old.value + rise, gradient=gradient)


def bfgs(hessian: Array, move: Array, change: Array) -> tuple[Array, Array]:
    """The Hessian corrected for a change in gradient, and whether it had foreseen that change well."""
    xp, expected = namespace(hessian), hessian @ move

    def corrected() -> tuple[Array, Array]:
        root, miss = cholesky(hessian + _FLOOR * hessian.max() * xp.eye(len(move))), change - expected
        update = xp.outer(change, change / (move @ change)) - xp.outer(expected, expected / (move @ expected))
        return hessian + update, miss @ cholesky_solve(root, miss) <= _FORESEEN * (move @ expected)

    curved = (move @ change > 0) & (move @ change < np.inf) & (move @ expected > 0)
    return cond(curved, corrected, lambda: (hessian, False))

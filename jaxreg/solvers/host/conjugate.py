"""Newton's method by conjugate gradients, where a Hessian would cost many passes, or not fit at all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky
from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.local import LocalModel
from jaxreg.problem.start import reach
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.skeleton import Solution, Visit, stacked

_WORTH_A_HESSIAN = 10  # In products.


def is_needed(problem: Problem) -> bool:
    """Whether sparse columns are too many for a square matrix, and an l2 penalty makes the minimum unique."""
    if not problem.rows.sparse or problem.columns.full or problem.constrained or problem.loss.slopes:
        return False
    return bool(problem.penalty.l2[problem.frame.intercept :].all())


def is_cheaper(problem: Problem) -> bool:
    """Whether rows in memory have so many free columns that a few dozen products beat a few Hessians."""
    rows, (l1, _, low, high) = problem.rows, problem.penalty
    if problem.size < 250 or rows.streamed or not (rows.plain or rows.sparse) or problem.loss.slopes:
        return False
    bounded = (low < high) & (np.isfinite(low) | np.isfinite(high))
    return problem.n_rows * problem.size > 2**19 and not (l1.any() or bounded.any())


class _Whitener(NamedTuple):
    """The products with a matrix `T` for which `T' hessian T` is near the identity, and with `T'`."""

    outward: Callable[[np.ndarray], np.ndarray]
    inward: Callable[[np.ndarray], np.ndarray]


def minimise(model: LocalModel, tol: float, max_steps: int, lookout: Lookout) -> Solution:
    """Truncated Newton (Dembo and Steihaug, 1983), with the dense method's test of the decrement.

    Where a square matrix fits, the Gram matrix or a recent Hessian preconditions the products, and doubts are
    left to the dense method: this one then fails early, and at a point where some row is nearly flat.
    """
    problem, at, alone = model.problem, model.at, is_needed(model.problem)
    free, length = problem.penalty.low < problem.penalty.high, reach(problem, at)
    most_steps, most_products, most_cuts = (200, 2000, 40) if alone else (12, 2 * _WORTH_A_HESSIAN, 6)
    visits, factor = [Visit(model.point, at.value, at.gradient * free)], None
    for count in range(min(max_steps, most_steps) * (alone or at.curvature > 0)):
        # Damping that fades with the gradient bounds the step where no row has curvature.
        damping = float(np.abs(visits[-1].gradient).max()) / (100 * length)
        stiffness = at.curvature + damping
        if not alone and (factor is None or at.hessian is not None):
            factor = _by_factor(problem, at, free)
        whitener = factor or _by_diagonal(problem, stiffness)
        allowed = ((tol * at.slope) ** 2 + (8 * EPS * at.size * at.curvature) ** 2) / stiffness
        move, solved = _step(model, whitener, damping / stiffness, allowed, most_products)
        decrement = -at.gradient @ move
        if solved and decrement <= allowed:
            if not (alone or model.least_curvature() > 1e-6 * at.curvature):
                break
            gradient = at.gradient + model.times(move)
            visits.append(Visit(model.point + move, at.value, gradient * free))
            return Solution(visits[-1].point, at.value, stacked(visits), gradient=gradient)
        slow = not alone and model.n_products > _WORTH_A_HESSIAN
        for share in 0.4 ** np.arange(most_cuts * (decrement > 0)):
            new = LocalModel(problem, model.point + share * move, formed=slow)
            if new.at.value - at.value <= at.rounding - 1e-4 * share * decrement:
                break
        else:
            break
        model, at = new, new.at
        visits.append(Visit(model.point, at.value, at.gradient * free))
        progress.report("solving", count + 1)
        if count == 20:
            lookout.check(problem, model.point, move)
    failure = (
        f"Newton's method by conjugate gradients had not converged after {len(visits) - 1} steps. It needs a "
        "loss without kinks, and is slow under a very weak penalty."
    )
    return Solution(model.point, at.value, stacked(visits), failure, gradient=at.gradient)


def _step(
    model: LocalModel, whitener: _Whitener, damping: float, allowed: float, most_products: int
) -> tuple[np.ndarray, bool]:
    """Newton's step, as accurate as its nearness to the optimum repays, and whether it got that accurate."""
    from scipy.sparse.linalg import LinearOperator, cg

    at, slope = model.at, whitener.inward(model.at.gradient)
    size = slope @ slope
    if not 0 < size < np.inf:
        return 0 * at.gradient, size == 0
    pull = np.sqrt(size * at.curvature) / (at.slope or 1)
    share = float(
        np.clip(max(pull**0.7, 0.1 * np.sqrt(allowed / size)), 1e-4, 0.1 if size < allowed else 0.3)
    )

    def times(vector: np.ndarray) -> np.ndarray:
        return whitener.inward(model.times(whitener.outward(vector))) + damping * vector

    operator = LinearOperator((len(slope),) * 2, times, dtype=float)
    step, unsolved = cg(operator, -slope / np.sqrt(size), rtol=share, maxiter=most_products)
    return whitener.outward(step * np.sqrt(size)), not unsolved


def _by_diagonal(problem: Problem, stiffness: float) -> _Whitener:
    spreads = problem.frame.padded(problem.columns.spreads**2)
    roots = np.sqrt(stiffness * spreads + problem.penalty.l2 + np.finfo(float).tiny)
    return _Whitener(lambda vector: vector / roots, lambda vector: vector / roots)


def _by_factor(problem: Problem, at: Evaluation, free: np.ndarray) -> _Whitener:
    """From the Hessian if it is formed; otherwise from what it would be if all rows had one curvature."""
    matrix = at.curvature * problem.columns.metric if at.hessian is None else at.hessian.copy()
    matrix[np.diag_indices(len(free))] += problem.penalty.l2 * (at.hessian is None)
    root = cholesky(matrix if free.all() else matrix[np.ix_(free, free)])

    def outward(vector: np.ndarray) -> np.ndarray:
        whole = np.zeros(len(free))
        whole[free] = blas.dtrsv(root, vector)
        return whole

    return _Whitener(outward, lambda vector: blas.dtrsv(root, vector[free], trans=1))

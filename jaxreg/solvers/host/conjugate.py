"""Newton's method by conjugate gradients, where a Hessian would cost many passes, or not fit at all."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky
from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.local import LocalModel
from jaxreg.problem.start import reach
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.opening import first_finite
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked

_WORTH_A_HESSIAN = 10  # In products.


def is_needed(problem: Problem) -> bool:
    """Whether sparse columns are too many for a square matrix, and an l2 penalty makes the minimum unique."""
    return problem.rows.sparse and _is_wide_ridge(problem)


def is_worth_a_try(problem: Problem) -> bool:
    """Whether dense columns outnumber many rows, under an l2 penalty that weighs about equally on all."""
    if not (problem.rows.plain and problem.n_rows >= 1000 and _is_wide_ridge(problem)):
        return False
    strengths = problem.penalty.l2[problem.frame.intercept :]
    return (
        problem.loss.family.smooth
        and bool(problem.loss.family.convex)
        and strengths.max() < 100 * strengths.min()
    )


def _is_wide_ridge(problem: Problem) -> bool:
    if problem.columns.full or problem.constrained or problem.loss.slopes:
        return False
    return bool(problem.penalty.l2[problem.frame.intercept :].all())


def is_cheaper(problem: Problem) -> bool:
    """Whether rows in memory have so many free columns that a few dozen products beat a few Hessians."""
    rows, (l1, _, low, high) = problem.rows, problem.penalty
    if problem.size < 120 or rows.streamed or not (rows.plain or rows.sparse) or problem.loss.slopes:
        return False
    bounded = (low < high) & (np.isfinite(low) | np.isfinite(high))
    return problem.columns.full and not (problem.is_small or l1.any() or bounded.any())


class Whitener(NamedTuple):
    """The products with a matrix `T` for which `T' hessian T` is near the identity, and with `T'`."""

    outward: Callable[[np.ndarray], np.ndarray]
    inward: Callable[[np.ndarray], np.ndarray]


def minimise(problem: Problem, start: Start | None, tol: float, max_steps: int, lookout: Lookout) -> Solution:
    """Truncated Newton (Dembo and Steihaug, 1983), with the dense method's test of the decrement.

    Where a square matrix fits, the Gram matrix or a recent Hessian preconditions the products, and doubts are
    left to the dense method: this one then fails early, and at a point where some row is nearly flat.
    """
    model = first_finite(problem, start, partial(LocalModel, problem))[1]
    at, alone = model.at, not problem.columns.full
    free, length = problem.penalty.low < problem.penalty.high, reach(problem, at)
    most_steps, most_products, most_cuts = (200, 2000, 40) if alone else (12, 2 * _WORTH_A_HESSIAN, 6)
    # Dense rows have their kernel to fall back on, which costs this many products.
    budget, previous = np.inf if problem.rows.sparse or not alone else problem.n_rows // 12, np.inf
    visits, factor = [Visit(model.point, at.value, at.gradient * free)], None
    for count in range(min(max_steps, most_steps) * (alone or at.curvature > 0)):
        # Damping that fades with the gradient bounds the step where no row has curvature.
        damping = float(np.abs(visits[-1].gradient).max()) / (100 * length)
        stiffness = at.curvature + damping
        if not alone and (factor is None or at.hessian is not None):
            factor = _by_factor(problem, at, free)
        whitener = factor or _by_diagonal(problem, stiffness)
        allowed = ((tol * at.slope) ** 2 + (8 * EPS * at.size * at.curvature) ** 2) / stiffness
        move, solved = newton_step(model, whitener, damping / stiffness, allowed, min(most_products, budget))
        decrement, budget = -at.gradient @ move, budget - model.n_products
        if solved and decrement <= allowed:
            if not (alone or model.least_curvature() > 1e-6 * at.curvature):
                break
            gradient = at.gradient + model.times(move)
            visits.append(Visit(model.point + move, at.value, gradient * free))
            return Solution(visits[-1].point, at.value, stacked(visits), gradient=gradient)
        # A steady rate near the end is the mark of a kink, or of an objective without a minimum.
        if budget <= 0 or (not alone and count > 2 and 0.2 * previous < decrement < 1e-3 * at.slope * length):
            break
        previous, slow = decrement, not alone and model.n_products > _WORTH_A_HESSIAN
        if (new := _searched(model, move, most_cuts, slow, stretch=alone)) is None:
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


def _searched(
    model: LocalModel, move: np.ndarray, most_cuts: int, formed: bool, stretch: bool
) -> LocalModel | None:
    """The model after the step, or after as much of it as lowers the objective."""
    at, fall = model.at, -model.at.gradient @ move
    for share in 0.4 ** np.arange(most_cuts * (fall > 0)):
        new = LocalModel(model.problem, model.point + share * move, formed)
        if new.value - at.value <= at.rounding - 1e-4 * share * fall:
            # Down an exponential tail Newton's steps are far too short, and each costs many products.
            while stretch and 1 <= share < 8 and new.at.gradient @ move < -0.15 * fall:
                farther = LocalModel(model.problem, model.point + (share := 1.8 * share) * move)
                new, stretch = (farther, True) if farther.value < new.value else (new, False)
            return new
    return None


def newton_step(
    model: LocalModel, whitener: Whitener, damping: float, allowed: float, most_products: int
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
    # BLAS's threads would spin, after each product of long vectors, on the cores that the next pass needs.
    with one_blas_thread():
        step, unsolved = cg(operator, -slope / np.sqrt(size), rtol=share, maxiter=most_products)
    return whitener.outward(step * np.sqrt(size)), not unsolved


def _by_diagonal(problem: Problem, stiffness: float) -> Whitener:
    spreads = problem.frame.padded(problem.columns.spreads**2)
    roots = np.sqrt(stiffness * spreads + problem.penalty.l2 + np.finfo(float).tiny)
    return Whitener(lambda vector: vector / roots, lambda vector: vector / roots)


def _by_factor(problem: Problem, at: Evaluation, free: np.ndarray) -> Whitener:
    """From the Hessian if it is formed; otherwise from what it would be if all rows had one curvature."""
    matrix = at.curvature * problem.columns.metric if at.hessian is None else at.hessian.copy()
    matrix[np.diag_indices(len(free))] += problem.penalty.l2 * (at.hessian is None)
    root = cholesky(matrix if free.all() else matrix[np.ix_(free, free)])

    def outward(vector: np.ndarray) -> np.ndarray:
        whole = np.zeros(len(free))
        whole[free] = blas.dtrsv(root, vector)
        return whole

    return Whitener(outward, lambda vector: blas.dtrsv(root, vector[free], trans=1))

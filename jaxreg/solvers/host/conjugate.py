"""Truncated Newton for a linear model, where a Hessian would cost many passes, or not fit at all."""

from functools import partial

import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.dense import cholesky
from jaxreg.problem import Problem
from jaxreg.problem.local import LocalModel
from jaxreg.problem.start import reach
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.opening import first_finite
from jaxreg.solvers.host.truncated import Step, Truncated, Whitener
from jaxreg.solvers.skeleton import Solution, Start

_WORTH_A_HESSIAN = 10  # In products.
_L1_FLOOR = 1e-3
"""The least share of curvature that the preconditioner and the damping see. Under l1, dependent columns are
not held at rest, and along a category's levels the step would otherwise cross hundreds of kinks."""


def is_needed(problem: Problem) -> bool:
    """Whether sparse columns are too many for a square matrix, and an l2 penalty makes the minimum unique."""
    if not problem.rows.sparse or problem.columns.full or problem.constrained or problem.loss.slopes:
        return False
    return bool(problem.penalty.l2[problem.frame.intercept :].all())


def is_alone(problem: Problem) -> bool:
    """Whether it is needed, and the rows are too many to make dense should it fail."""
    return is_needed(problem) and problem.n_rows * problem.size > 2**25


def is_worth_a_try(problem: Problem) -> bool:
    """Whether this method may well beat one that forms a square matrix over a subset or a basis."""
    if not _is_gentle(problem):
        return False
    if problem.rows.sparse:
        return True
    # Dense columns are quick in a working set, and slow here unless the penalty weighs about equally on all.
    l2 = problem.penalty.l2[problem.frame.intercept :]
    return not problem.constrained and bool(l2.max() < 100 * l2.min())


def suits_working_set(problem: Problem, size: int) -> bool:
    """The same for a working set of dense columns, too large for a sample of the rows to serve."""
    many = size > max(250, problem.n_rows / 120)
    return many and problem.rows.plain and not problem.loss.is_squared and _is_gentle(problem)


def _is_gentle(problem: Problem) -> bool:
    """Whether many rows in memory have no Gram matrix, a smooth convex loss, and a penalty on each column."""
    rows, family, terms = problem.rows, problem.loss.family, problem.penalty
    if problem.columns.full or problem.n_rows < 1000 or rows.streamed or not (rows.plain or rows.sparse):
        return False
    return bool(family.smooth and family.convex and (terms.l1 + terms.l2)[problem.frame.intercept :].all())


def is_cheaper(problem: Problem) -> bool:
    """Whether rows in memory have so many columns that a few dozen products beat a few Hessians."""
    rows = problem.rows
    if problem.size < 120 or rows.streamed or not (rows.plain or rows.sparse) or problem.loss.slopes:
        return False
    return problem.columns.full and not problem.is_small


def minimise(problem: Problem, start: Start | None, tol: float, max_steps: int, lookout: Lookout) -> Solution:
    """Unless this method `is_alone`, it leaves doubts to one that forms Hessians, by failing early."""
    first = first_finite(problem, start, partial(_Model, problem))[1]
    full, length, previous = problem.columns.full, reach(problem, first.at), np.inf
    faded = 1e-3 * first.at.slope
    # About what the other method would cost, in products.
    budget = 100.0 if full else 3000 if problem.rows.sparse else min(problem.n_rows // 12, problem.size // 4)
    budget = np.inf if is_alone(problem) else budget

    def gives_up(model: _Model, step: Step) -> bool:
        nonlocal budget, previous, faded
        # With every column penalised only the intercept can escape, and then all slopes fade together.
        if not full and model.at.slope < faded:
            faded = 1e-4 * model.at.slope
            lookout.check(problem, model.point, step.move)
        elif step.number == 20 and problem.loss.is_custom:
            lookout.check(problem, model.point, step.move)
        # A steady rate near the end is the mark of a kink, or of an objective without a minimum.
        steady = step.number > 2 and 0.2 * previous < step.decrement < 1e-3 * model.at.slope * length
        budget, previous = budget - model.n_products, step.decrement
        return budget <= 0 or (full and (not model.at.curvature or (steady and not problem.penalty.l1.any())))

    penalty, most = (
        problem.penalty if problem.constrained else None,
        2 * _WORTH_A_HESSIAN if full else min(budget, 2000),
    )
    method = Truncated(
        penalty,
        max(tol, 0.03 * bool(start and start.rough)),
        length,
        int(most),
        stretch=not (full or problem.constrained),
    )
    found, last = method.run(first, min(max_steps, 20 if full else 500), gives_up)
    assert isinstance(last, _Model)
    # Rows that are nearly flat, or curve downwards, can hide a direction of escape or a saddle.
    if full and not found.failure and not last.least_curvature() > 1e-6 * last.at.curvature:
        return Solution(found.point, found.value, found.trail, "Some rows have no curvature.")
    return found


class _Model(LocalModel):
    """Preconditioned by the Gram matrix or its diagonal, and by the Hessian's once that is slow."""

    matrix: np.ndarray | None = None
    factor: tuple[np.ndarray, np.ndarray] | None = None
    """Which parameters it covers, and the matrix's Cholesky factor among them."""
    uneven = False
    """Whether a step has been slow, so that the rows' own curvatures are worth a pass."""

    def moved(self, point: np.ndarray) -> "_Model":
        full, slow = self.problem.columns.full, self.n_products > _WORTH_A_HESSIAN
        new = _Model(self.problem, point, formed=full and slow)
        new.matrix, new.factor = (new.at.hessian, None) if slow else (self.matrix, self.factor)
        new.uneven = self.uneven or slow
        return new

    def whitener(self, stiffness: float, moving: np.ndarray) -> Whitener:
        columns, l2 = self.problem.columns, self.problem.penalty.l2
        if not columns.full:
            diagonal = stiffness * self.problem.frame.padded(columns.spreads**2)
            if self.uneven and self.problem.rows.sparse and not self.problem.loss.is_squared:
                diagonal = self.diagonal() + diagonal * (1 - self.at.curvature / stiffness)
            diagonal += l2
            inverses = moving / np.sqrt(diagonal + np.finfo(float).tiny)
            return Whitener(inverses.__mul__, inverses.__mul__)
        if self.matrix is None:
            self.matrix = stiffness * columns.metric
            floor = _L1_FLOOR * stiffness * (self.problem.penalty.l1 > 0)
            self.matrix[np.diag_indices(len(l2))] += l2 + floor
        # A factor among slightly too many parameters serves nearly as well.
        if self.factor is None or np.any(moving > self.factor[0]) or np.sum(moving < self.factor[0]) > 3:
            among = self.matrix if moving.all() else self.matrix.compress(moving, 0).compress(moving, 1)
            self.factor = moving, cholesky(among)
        covered, root = self.factor

        def outward(vector: np.ndarray) -> np.ndarray:
            whole = np.zeros(len(moving))
            whole[covered] = blas.dtrsv(root, vector)
            return whole * moving

        return Whitener(outward, lambda vector: blas.dtrsv(root, (vector * moving)[covered], trans=1))

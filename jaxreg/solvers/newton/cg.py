"""Newton-CG for a linear model, where a Hessian would cost many passes, or not fit at all."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.hessian_operator import HessianOperator
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers import plan
from jaxreg.solvers.base import Solution, Start, Status
from jaxreg.solvers.certify import recession
from jaxreg.solvers.newton.truncated import Preconditioner, Step, TruncatedNewton
from jaxreg.solvers.plan import Algorithm, Plan
from jaxreg.solvers.start import first_finite

_HESSIANS_IN_BUDGET = 10  # What the fallback would form.
_SPARSE_BUDGET = 3000  # Products, for what a fallback on dense copies would cost.
_MOST_PRODUCTS = 2000  # In one step.
_STEPS_BESIDE_GRAM, _MOST_STEPS = 20, 500
_FADED = 1e-3  # Of the first slopes.
_LINEAR_RATE = 0.2  # Near a regular minimum, the decrement falls by more than this factor at each step.
_NEAR_THE_END = 1e-3  # A decrement, beside the slopes times the trust radius.
_LEAST_CURVATURE = 1e-6  # Of the mean over the rows.
_L1_FLOOR = 1e-3
"""The least share of curvature that the preconditioner and the damping see. Under l1, dependent columns are
not held at rest, and along a category's levels the step would otherwise cross hundreds of kinks."""
_STALE_FACTOR = 3  # A factor among so many parameters too many serves nearly as well.


def minimize(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Where there is a fallback that forms Hessians, doubts are left to it by failing early."""
    first = first_finite(problem, start, partial(_Model, problem))[1]
    radius, budget = trust_radius(problem, first.at), _budget(problem)
    is_trial = problem.columns.full and np.isfinite(budget)
    previous, faded = np.inf, _FADED * first.at.slope

    def gives_up(model: _Model, step: Step) -> bool:
        nonlocal budget, previous, faded
        # With every column penalised only the intercept can run away, and then all slopes fade together.
        if not problem.columns.full and model.at.slope < faded:
            faded = _FADED * model.at.slope / 10
            recession.check(problem, model.point, step.move)
        elif step.number == _STEPS_BESIDE_GRAM and problem.loss.is_custom:
            recession.check(problem, model.point, step.move)
        # A linear rate near the end is the mark of a kink, or of an objective without a minimum.
        is_linear = (
            step.number > 2
            and _LINEAR_RATE * previous < step.decrement < _NEAR_THE_END * model.at.slope * radius
        )
        is_suspect = not model.at.curvature or (is_linear and not problem.penalty.in_nonsmooth_term.any())
        budget, previous = budget - model.n_products, step.decrement
        return budget <= 0 or (is_trial and is_suspect)

    most_products = 2 * plan.products_per_hessian(problem) if is_trial else int(min(budget, _MOST_PRODUCTS))
    extrapolates = not (problem.columns.full or problem.constrained)
    method = TruncatedNewton(problem, tol, radius, most_products, extrapolates)
    found, last = method.run(first, min(max_steps, _STEPS_BESIDE_GRAM if is_trial else _MOST_STEPS), gives_up)
    found = replace(found, plan=Plan(algorithm=Algorithm.CONJUGATE_GRADIENTS))
    is_strictly_convex = problem.loss.family.convex and problem.column_penalty.curvature.all()
    if found.failed or not is_trial or is_strictly_convex:
        return found
    # Rows that are nearly flat, or curve downwards, can hide a direction of recession or a saddle.
    if last.least_curvature() > _LEAST_CURVATURE * last.at.curvature:
        return found
    return found.failing(Status.ILL_CONDITIONED, "Some rows have no curvature.")


def _budget(problem: LinearProblem) -> float:
    """About what the fallback would cost, in products."""
    if plan.has_no_fallback(problem):
        return np.inf
    if problem.columns.full:
        return _HESSIANS_IN_BUDGET * plan.products_per_hessian(problem)
    if problem.rows.sparse:
        return _SPARSE_BUDGET
    return min(problem.n_rows // 12, problem.width // 4) * problem.loss.n_predictors


class _Model(HessianOperator):
    """Preconditioned by the Gram matrix or its diagonal, and by the Hessian's once that is slow."""

    matrix: np.ndarray | None = None
    factor: tuple[np.ndarray, np.ndarray] | None = None
    """Which parameters it covers, and the matrix's Cholesky factor among them."""
    was_slow = False
    """Whether a step has been slow, so that the rows' own curvatures are worth a pass."""

    def moved(self, point: np.ndarray) -> "_Model":
        problem = self.problem
        is_slow = self.n_products > plan.products_per_hessian(problem) and not problem.loss.is_vector
        new = _Model(problem, point, formed=problem.columns.full and is_slow)
        new.matrix, new.factor = (new.at.hessian, None) if is_slow else (self.matrix, self.factor)
        new.was_slow = self.was_slow or is_slow
        return new

    def preconditioner(self, stiffness: float, moving: np.ndarray) -> Preconditioner:
        if not self.problem.columns.full:
            return self._jacobi(stiffness, moving)
        if self.problem.loss.is_vector:
            return self._block_jacobi(stiffness)
        if self.matrix is None:
            self.matrix = self._gram_hessian(stiffness)
        if (
            self.factor is None
            or np.any(moving > self.factor[0])
            or np.sum(moving < self.factor[0]) > _STALE_FACTOR
        ):
            among = self.matrix if moving.all() else self.matrix.compress(moving, 0).compress(moving, 1)
            self.factor = moving, cholesky(among)
        covered, root = self.factor

        def outward(vector: np.ndarray) -> np.ndarray:
            whole = np.zeros(len(moving))
            whole[covered] = blas.dtrsv(root, vector)
            return whole * moving

        return Preconditioner(outward, lambda vector: blas.dtrsv(root, (vector * moving)[covered], trans=1))

    def _gram_hessian(self, stiffness: float) -> np.ndarray:
        """One predictor's Hessian if all rows had one curvature."""
        penalty, matrix = self.problem.predictor_penalty, stiffness * self.problem.columns.metric
        matrix[np.diag_indices(len(matrix))] += (
            penalty.curvature + _L1_FLOOR * stiffness * penalty.in_nonsmooth_term
        )
        return matrix

    def _jacobi(self, stiffness: float, moving: np.ndarray) -> Preconditioner:
        problem = self.problem
        diagonal = stiffness * problem.scaling.padded(problem.columns.spreads**2)
        if self.was_slow and problem.rows.sparse and not problem.loss.is_squared:
            diagonal = self.diagonal() + diagonal * (1 - self.at.curvature / stiffness)
        diagonal = np.tile(diagonal, problem.loss.n_predictors) + problem.penalty.curvature
        inverses = moving / np.sqrt(diagonal + np.finfo(float).tiny)
        return Preconditioner(inverses.__mul__, inverses.__mul__)

    def _block_jacobi(self, stiffness: float) -> Preconditioner:
        """For an unconstrained problem of several predictors."""
        problem = self.problem
        inverse = triangular_inverse(cholesky(self._gram_hessian(stiffness)))
        # A shift of all predictors alike has only the gauge's curvature, and the ridge's.
        shift_roots = np.sqrt(1 + problem.predictor_penalty.curvature)

        def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
            rows = problem.shaped(vector)
            shift = problem.gauge * rows.mean(axis=0)
            return ((rows - shift) @ matrix + shift / shift_roots).ravel()

        return Preconditioner(partial(times, inverse.T), partial(times, inverse))

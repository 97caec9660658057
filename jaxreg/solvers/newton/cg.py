"""Newton-CG for a linear model, where a Hessian would cost many passes, or not fit at all."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.dense import cholesky
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.hessian_operator import HessianOperator
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers import plan
from jaxreg.solvers.base import Solution, Start, Status
from jaxreg.solvers.certify import recession
from jaxreg.solvers.newton import block_jacobi, shifts
from jaxreg.solvers.newton.truncated import Preconditioner, Step, TruncatedNewton
from jaxreg.solvers.plan import Algorithm, Plan
from jaxreg.solvers.start import first_finite

_HESSIANS_IN_BUDGET = 10  # What the fallback would form.
_SPARSE_BUDGET = 3000  # Products, for what a fallback on dense copies would cost.
_MOST_PRODUCTS = 2000  # In one step.
_STEPS_BESIDE_GRAM, _STEPS_ON_FACES, _MOST_STEPS = 20, 60, 500
_FADED = 1e-3  # Of the first slopes.
_LINEAR_RATE = 0.2  # Near a regular minimum, the decrement falls by more than this factor at each step.
_NEAR_THE_END = 1e-3  # A decrement, beside the slopes times the trust radius.
_LEAST_CURVATURE = 1e-6  # Of the mean over the rows.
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
    limit = _MOST_STEPS
    if is_trial:
        # With several predictors the fallback is far dearer, and finding the face takes more steps.
        limit = _STEPS_ON_FACES if problem.loss.is_vector and problem.constrained else _STEPS_BESIDE_GRAM
    found, last = method.run(first, min(max_steps, limit), gives_up)
    found = replace(found, plan=Plan(algorithm=Algorithm.CONJUGATE_GRADIENTS))
    is_strictly_convex = problem.loss.family.convex and problem.column_penalty.curvature.all()
    if found.failed or not is_trial or is_strictly_convex or _cannot_separate(problem):
        return found
    # Rows that are nearly flat, or curve downwards, can hide a direction of recession or a saddle.
    if last.least_curvature() > _LEAST_CURVATURE * last.at.curvature:
        return found
    return found.failing(Status.ILL_CONDITIONED, "Some rows have no curvature.")


def _cannot_separate(problem: LinearProblem) -> bool:
    """Every class has rows, so the intercepts alone cannot separate any."""
    is_multinomial = isinstance(problem.loss, VectorLoss) and problem.loss.is_multinomial
    return is_multinomial and bool(problem.column_penalty.coercive.all())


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

    def __init__(self, problem: LinearProblem, point: np.ndarray, formed: bool = False) -> None:
        if shifts.has_free_shifts(problem):
            point = shifts.best_shifted(problem, point)
        super().__init__(problem, point, formed)

    def moved(self, point: np.ndarray) -> "_Model":
        problem = self.problem
        is_slow = self.n_products > plan.products_per_hessian(problem) and not problem.loss.is_vector
        new = _Model(problem, point, formed=problem.columns.full and is_slow)
        new.matrix, new.factor = (new.at.hessian, None) if is_slow else (self.matrix, self.factor)
        new.narrow = self.narrow
        new.was_slow = self.was_slow or is_slow
        return new

    def preconditioner(self, stiffness: float, moving: np.ndarray) -> Preconditioner:
        if shifts.has_free_shifts(self.problem):
            residual = self.problem.penalty.kkt_residual(self.point, self.at.gradient)
            moving = shifts.anchored(self.problem, self.point, residual, moving)
        if not self.problem.columns.full:
            return self._jacobi(stiffness, moving)
        if self.problem.loss.is_vector and self.problem.constrained:
            damping = stiffness - self.at.curvature
            return block_jacobi.on_face(self.problem, self.predictor_curvatures() + damping, moving)
        if self.problem.loss.is_vector:
            return block_jacobi.unconstrained(self.problem, stiffness)
        if self.matrix is None:
            self.matrix = block_jacobi.gram_hessian(self.problem, stiffness)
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

    def _jacobi(self, stiffness: float, moving: np.ndarray) -> Preconditioner:
        problem = self.problem
        diagonal = stiffness * problem.scaling.padded(problem.columns.spreads**2)
        if self.was_slow and problem.rows.sparse and not problem.loss.is_squared:
            diagonal = self.diagonal() + diagonal * (1 - self.at.curvature / stiffness)
        diagonal = np.tile(diagonal, problem.loss.n_predictors) + problem.penalty.curvature
        inverses = moving / np.sqrt(diagonal + np.finfo(float).tiny)
        return Preconditioner(inverses.__mul__, inverses.__mul__)

"""A vector loss on the host: by products for many parameters, and from a sample for many rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.backend import Array
from jaxreg.problem import Columns, Evaluation, Problem
from jaxreg.problem.function import Function
from jaxreg.problem.sampling import sample, sample_size
from jaxreg.problem.vector_rows import HostVectorProblem
from jaxreg.rows import collect, thrifty
from jaxreg.solvers.exact import Newton
from jaxreg.solvers.host.escape import EscapeError, Lookout
from jaxreg.solvers.host.faint import light_rows_decide
from jaxreg.solvers.host.quasi_newton import QuasiNewton
from jaxreg.solvers.host.recording import recorder, solution_of
from jaxreg.solvers.host.reduction import conditioned
from jaxreg.solvers.host.softmax import by_products
from jaxreg.solvers.host.vector_escape import has_flat_direction, way_out
from jaxreg.solvers.newton import NewtonState
from jaxreg.solvers.skeleton import CONVERGED, Solution, Solver, Start, Visit
from jaxreg.solvers.vector import minimise_vector
from jaxreg.vector_losses import VectorLoss

Evaluate = Callable[[np.ndarray], Evaluation]
MAX_PARAMETERS = 10_000
"""For a Hessian, which takes 0.8 GB, and of which a step holds several."""


class Solved(NamedTuple):
    """The problem in the coordinates that it was solved in, which are well conditioned."""

    problem: HostVectorProblem
    point: np.ndarray
    lift: Callable[[np.ndarray], np.ndarray]
    """Takes rows of parameters to the coordinates that the problem was posed in."""


def vector_minimum(
    linear: Problem, targets: np.ndarray, loss: VectorLoss, solver: Solver, start: np.ndarray
) -> tuple[Solution, Solved]:
    """`linear` is as `VectorRows` takes it. The start and the solution have a row for each prediction."""
    if loss.is_multinomial and linear.columns.full and light_rows_decide(linear):
        _check_separation_unweighted(linear, targets, loss)
    solved: list[Solved] = []

    def engine(inner: Problem, start: Start | None, lookout: Lookout) -> Solution:
        assert start is not None
        problem, shape = HostVectorProblem.on(inner, targets, loss), start.point.shape
        try:
            found = _minimum(problem, solver, problem.penalty.clip(start.point.ravel()))
        except EscapeError as escape:
            raise EscapeError(lookout.lift(escape.direction.reshape(shape))) from None
        solved.append(Solved(problem, found.point, lookout.lift))
        points, values, gradients = found.trail
        trail = Visit(points.reshape(-1, *shape), values, gradients.reshape(-1, *shape))
        return replace(found, point=found.point.reshape(shape), trail=trail, gradient=None, hessian=None)

    solution = conditioned(linear, Start(start), engine) if linear.size else None
    if solution is None or not solved:
        raise ValueError("X has no column but zeros and there is no intercept, which leaves nothing to fit.")
    return solution, solved[-1]


def _check_separation_unweighted(linear: Problem, targets: np.ndarray, loss: VectorLoss) -> None:
    """Weights have no effect on separation, but tiny ones hide it in the objective's rounding."""
    rows = linear.rows.map(thrifty(lambda block: block._replace(weight=None)), linear.rows.n_columns)
    even = Problem.with_terms(Columns(rows, linear.frame.intercept), linear.loss, linear.user_terms)
    try:
        vector_minimum(even, targets, loss, Newton(), np.zeros((loss.size or 0, linear.size)))
    except EscapeError as escape:
        # In the weighted frame a light column shrinks, and the others' rounding would take the blame.
        direction = escape.direction * (abs(escape.direction) > 1e-6 * abs(escape.direction).max())
        raise EscapeError(linear.frame.from_user(even.frame.to_user(direction))) from None


def refuse_large_hessian(count: int, size: int) -> None:
    if count * size > MAX_PARAMETERS:
        raise ValueError(
            f"{count:,} classes or predictions of {size:,} parameters each need a Hessian over "
            f"{count * size:,}, and the limit is {MAX_PARAMETERS:,}. Multinomial loss with an l2 penalty "
            "alone needs none."
        )


def _minimum(problem: HostVectorProblem, solver: Solver, start: np.ndarray) -> Solution:
    if isinstance(solver, Newton):
        return _by_newton(problem, solver, start)
    if problem.constrained:
        raise ValueError(f"With {problem.loss} loss, only Newton takes an l1 penalty or bounds.")
    # Gradients vanish on separated data too; only Newton's steps show that no minimum exists.
    _by_newton(problem, Newton(), start)

    def objective(point: Array, x: Array, y: Array, weights: Array) -> Array:
        rows = point.reshape(problem.count, -1)
        values = jax.vmap(problem.loss)(x @ rows.T, y)
        pull = rows * linear.penalty.l2 + rows.mean(axis=0) * problem.gauge
        return (weights * values).mean() + (pull * rows).sum() / 2

    linear = problem.table.linear
    block = collect(linear.rows)
    data = linear.frame.design(block.x), problem.table.targets[block.y.astype(np.intp)]
    return solver.run_function(*Function.of(objective, start, (*data, block.weights / block.weights.mean())))


def _by_newton(problem: HostVectorProblem, solver: Newton, start: np.ndarray) -> Solution:
    linear = problem.table.linear
    if problem.constrained or not problem.loss.is_multinomial or len(start) < 150:
        return _by_matrices(problem, solver, start, sample_size(linear, len(start)))
    # Under such a penalty the minimum is sure to exist, so no Hessian is needed to rule out separation.
    sure = linear.penalty.l2[linear.frame.intercept :].all()
    if not sure:
        refuse_large_hessian(problem.count, linear.size)
    formable = linear.columns.full and len(start) <= MAX_PARAMETERS
    steps, products = min(solver.max_steps, 200 if sure else 15), len(start) // 12 if formable else 2000
    first = by_products(problem, start, solver.tolerance(start), steps, products)
    if sure and not (first.failure and formable):
        return first
    left = replace(solver, max_steps=max(solver.max_steps - (len(first.trail.value) - 1), 0))
    rest = _by_matrices(problem, left, first.point, 0, problem.evaluate(start, hessian=False))
    return rest.after(first)


def _by_matrices(
    problem: HostVectorProblem, solver: Newton, start: np.ndarray, count: int, first: Evaluation | None = None
) -> Solution:
    """`count` rows make a sample, if any. `first`, by default at the start, sets the scale of curvatures."""
    linear = problem.table.linear
    refuse_large_hessian(problem.count, linear.size)
    found = _from_sample(problem, solver, start, count) if count else None
    point, at, evaluate = found or (start, problem.evaluate(start), problem.evaluate)
    if not np.isfinite(at.value + at.gradient.sum()):
        raise ValueError("loss is not finite at the start. Check the targets' range, or pass a start=.")
    visits, watch = recorder(problem, point, at)  # type: ignore[arg-type]
    state = _descend(problem, solver, point, at, evaluate, watch)
    if (direction := way_out(problem, state, first or at)) is not None:
        raise EscapeError(direction)
    return solution_of(problem, state, visits)  # type: ignore[arg-type]


def _descend(
    problem: HostVectorProblem,
    solver: Newton,
    point: np.ndarray,
    at: Evaluation,
    evaluate: Evaluate,
    watch: Callable[[NewtonState], None] | None = None,
) -> NewtonState:
    metric = problem.table.linear.columns.metric
    return minimise_vector(problem, metric, solver, point, at, evaluate, problem.constrained, watch)


def _from_sample(
    problem: HostVectorProblem, solver: Newton, start: np.ndarray, count: int
) -> tuple[np.ndarray, Evaluation, Evaluate] | None:
    """A start near the optimum with its evaluation, or None where a sample misleads."""
    drawn = sample(problem.table.linear, count)
    part = replace(problem, table=replace(problem.table, linear=drawn.problem))
    first, rough_solver = part.evaluate(start), Newton(max_steps=min(solver.max_steps, 12), tol=1e-2)
    rough = _descend(part, rough_solver, start, first, part.evaluate)
    if rough.status != CONVERGED or has_flat_direction(part, rough, 1e-4 * first.curvature):
        return None
    correction, fixed = problem.spread(drawn.correction), problem.penalty_hessian
    evaluate = QuasiNewton(problem, correction.T @ (rough.at.hessian - fixed) @ correction + fixed)  # type: ignore[arg-type]
    at = evaluate(rough.point)
    return (rough.point, at, evaluate) if at.slope <= 3 * rough.at.slope and np.isfinite(at.value) else None

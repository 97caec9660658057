"""Each solver's steps on a traced problem."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg import losses
from jaxreg.backend import Array, Integer, cast, epsilon, rarely
from jaxreg.design.reparam import Reparam
from jaxreg.design.traced import BlockwiseDesign, Conditioning
from jaxreg.linalg.dense import cholesky_solve, cholesky_where
from jaxreg.objectives import Evaluation
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.traced import TracedProblem
from jaxreg.rows import Block
from jaxreg.solvers.base import CONVERGED, Solver
from jaxreg.solvers.certify.traced import Run
from jaxreg.solvers.continuation import descend
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.linear import linear_setup
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod
from jaxreg.solvers.first_order.solver import LEAST_MISFIT, FirstOrderSolver
from jaxreg.solvers.least_squares import ClosedForm
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import FIRST_RADIUS, newton_method
from jaxreg.solvers.quantile.interior_point import interior_point
from jaxreg.solvers.quantile.solver import InteriorPoint
from jaxreg.solvers.traced.implicit import Contacts, secant_contacts
from jaxreg.solvers.traced.setup import with_shares

_EXACT_ENOUGH = 1e-13  # The normal equations' error bound under which, as in `fit`, they are not refined.
_STRIDE = 16  # A sample takes every such row,
_SAMPLE_ROWS = 100  # if that leaves so many for each parameter.
_SAMPLE_TOLERANCE = 1e-2  # The sample's own error is larger.
_SAMPLE_STEPS, _CHORD_STEPS = 15, 7
_LARGEST_GAP = 1e-10  # The point errs by about the root of the gap, so float32 too needs a tiny one.
_LEAST_TOLERANCE = 16  # In rounding units. The first-order default is beyond float32.


def run_solver(
    problem: TracedProblem, solver: Solver, start: Array | None, conditioning: Conditioning
) -> tuple[Run, Contacts | None]:
    """Minimise with the solver's own method. Under a loss with kinks, also find the rows that are on one."""
    if not isinstance(solver, ClosedForm | InteriorPoint | Newton | FirstOrderSolver):
        raise ValueError(
            f"solve takes only the solvers of jaxreg.solvers, not {type(solver).__name__}; use fit."
        )
    if start is None and problem.loss.family.convex is False:
        # The start picks the minimum, so it must not be led astray by outliers.
        start = _vertex(replace(problem, loss=losses.absolute), InteriorPoint(), None)[0].point
    if isinstance(solver, InteriorPoint):
        return _vertex(problem, solver, start)
    if isinstance(solver, FirstOrderSolver):
        return _first_order(problem, solver, start, conditioning.reparam), None
    newton = solver if isinstance(solver, Newton) else Newton()
    if problem.loss.is_squared:
        return _least_squares(problem, newton, start), None
    return _newton(problem, newton, start)


def _least_squares(problem: TracedProblem, solver: Newton, start: Array | None) -> Run:
    """The normal equations. Newton's steps check and refine their solution, on the same Gram matrix."""
    columns, hessian = problem.columns, problem.metric + problem.quadratic_hessian()
    start = starts(problem)[0] if start is None else start
    tol = solver.tolerance(problem.penalty.low)

    def evaluate(point: Array) -> Evaluation:
        return problem.evaluate(point, hessian=False)._replace(hessian=hessian)

    def refined(start: Array) -> tuple[Array, Array, Array, Evaluation]:
        method = newton_method(problem, tol)
        state = in_trace(method, evaluate, method.init(start, evaluate(start), jnp.inf), solver.max_steps)[0]
        return state.point, state.status == CONVERGED, state.count + (not problem.constrained), state.at

    if problem.constrained:
        return Run(*refined(start), tol)
    is_used = hessian.diagonal() != 0
    right = jnp.append(columns.response_center[None][: columns.intercept], columns.cross) * is_used
    root = cholesky_where(hessian, is_used)
    direct = cholesky_solve(root, right)
    is_solved = jnp.isfinite(direct.sum())
    start = jnp.where(is_solved, direct, start)
    if not isinstance(problem.design, BlockwiseDesign) or epsilon(start) > _EXACT_ENOUGH:
        return Run(*refined(start), tol)

    # Large columns are not read again where an error bound promises ten digits.
    inflation = cholesky_solve(root, jnp.diag(1.0 * is_used)).diagonal()
    error = (epsilon(start) + abs(columns.residues).max()) * (inflation.max() * inflation.sum()) ** 0.5
    variance = columns.response_spread**2
    squares = variance - columns.cross @ start[columns.intercept :]
    is_accurate = (error < _EXACT_ENOUGH) & (squares >= LEAST_MISFIT * variance)
    one, size = jnp.ones_like(squares), problem.magnitude(start)
    at = Evaluation(squares / 2, hessian @ start - right, hessian, squares**0.5, one, size, 0 * one, 0 * one)
    return Run(*rarely(~is_accurate, lambda: refined(start), (start, is_solved, jnp.ones((), int), at)), tol)


def _newton(problem: TracedProblem, solver: Newton, start: Array | None) -> tuple[Run, Contacts | None]:
    family = problem.loss.family
    # A start near the minimum says nothing of the usual slope and curvature, which the tests below need.
    usual = start if start is not None and family.attained and family.smooth else starts(problem)[0]
    tol, first = solver.tolerance(problem.penalty.low), problem.evaluate(usual)

    def evaluate(point: Array) -> Evaluation:
        # On separated classes the slopes vanish together with the gradient, and the test would never pass.
        at = problem.evaluate(point)
        return at if family.attained else at._replace(slope=jnp.maximum(at.slope, tol * first.slope))

    steps: Integer = jnp.zeros((), int)
    if start is None and family.smooth and family.convex:
        start, steps = _from_sample(problem, usual, first, tol, solver.max_steps)
    if start is None or start is usual:
        start, at = usual, first
    else:
        at = evaluate(start)
    end = descend(problem, start, at, tol, solver.max_steps, evaluate=evaluate)
    state, is_smoothed = end.state, end.width != 0
    run = Run(
        state.point, state.status == CONVERGED, steps + state.count, state.at, tol, first, None, is_smoothed
    )
    if family.smooth or problem.loss.is_vector:
        return run, None
    terms = partial(problem.terms, state.point)
    return run, secant_contacts(terms, end.width, first.slope, trust_radius(problem, first))


def _from_sample(
    problem: TracedProblem, start: Array, first: Evaluation, tol: float, max_steps: int
) -> tuple[Array, Array]:
    """On many rows, a better start: a sample's minimum, then chord steps on all rows, and their count."""
    design, block = problem.design, problem.block
    if not isinstance(design, BlockwiseDesign) or len(block.y) < _STRIDE * _SAMPLE_ROWS * problem.size:
        return start, jnp.zeros((), int)
    few = Block(*jax.tree.map(lambda part: part[::_STRIDE], block[:4]))
    sample = replace(problem, design=design.conditioning.explicit(few.x), block=with_shares(few))
    method = newton_method(problem, _SAMPLE_TOLERANCE)
    state = method.init(start, sample.evaluate(start), FIRST_RADIUS * trust_radius(problem, first))
    rough = in_trace(method, sample.evaluate, state, min(max_steps, _SAMPLE_STEPS))[0]

    def evaluate(point: Array) -> Evaluation:
        return problem.evaluate(point, hessian=False)._replace(hessian=rough.at.hessian)

    method = replace(method, tol=30 * tol, patience=0)
    state = method.init(rough.point, evaluate(rough.point), jnp.inf)
    state = in_trace(method, evaluate, state, min(max_steps, _CHORD_STEPS))[0]
    is_better = (rough.status == CONVERGED) & (state.at.value < first.value)
    return jnp.where(is_better, state.point, start), state.count


def _vertex(problem: TracedProblem, solver: InteriorPoint, start: Array | None) -> tuple[Run, Contacts]:
    start = starts(problem)[0] if start is None else start
    tol = solver.tol if solver.tol is not None else min(solver.tolerance(problem.penalty.low), _LARGEST_GAP)
    found = interior_point(problem, problem.rows.reduce(lambda block: block), start, tol, solver.max_steps)
    at = problem.evaluate(found.point, hessian=False)
    run = Run(found.point, found.converged, found.steps, at, tol, gap=found.gap)

    # A row is on its kink if its residual is small beside its dual's distance from the nearer slope.
    eps, shares = epsilon(start), problem.block.weights
    left, right = problem.loss.slopes or (0, 0)
    misses = abs(problem.predictions(found.point) - problem.block.y)
    slopes = found.slopes / jnp.where(shares > 0, shares, 1)
    rounding = 16 * eps * at.size + jnp.finfo(start.dtype).tiny ** 0.25
    unit = (shares @ jnp.sqrt(misses)) ** 2 + rounding
    inside = jnp.minimum(slopes - left, right - slopes) / (right - left)
    is_on_kink = misses <= jnp.minimum(inside, eps**0.5) * unit + rounding
    return run, Contacts(jnp.where(is_on_kink, 2 * misses + rounding, 0), slopes, eps**0.5 * unit)


def _first_order(
    problem: TracedProblem, solver: FirstOrderSolver, start: Array | None, to_user: Reparam
) -> Run:
    """It ends on the best point that the solver meets."""
    setup = linear_setup(problem, to_user, start, solver.rescales, batched=True)
    size = solver.batch_for(setup)
    batches = Batches(size, 1, setup.count_rows(), solver.seed) if size else None
    least = _LEAST_TOLERANCE * epsilon(setup.start)
    tol = max(solver.tol, least)
    rule = cast(solver.rule(setup, size), setup.start.dtype)
    method = FirstOrderMethod(setup.scaled, rule, tol * (solver.tol > 0), batches)
    state = in_trace(method, method.evaluate, method.init(setup.start), solver.max_steps)[0]

    # Values tie in float32 long before the test passes, so the last point may be the better one.
    passed = state.at.distance <= tol
    stopped = passed | (state.best.distance <= max(solver.final_tol, least))
    point = problem.penalty.project(setup.scaled.params(jnp.where(passed, state.at.point, state.best.point)))
    first = problem.evaluate(starts(problem, constant=True)[0], hessian=False)
    at = problem.evaluate(point, hessian=not problem.loss.family.attained)
    # A perfect fit leaves no slopes to measure the gradient against.
    at = at._replace(slope=jnp.maximum(at.slope, first.slope))
    return Run(point, stopped, state.count, at, solver.tol, first)

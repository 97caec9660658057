"""Each solver's steps on a resident problem, under the traced driver."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg import losses
from jaxreg.backend import Array, epsilon, rarely
from jaxreg.linalg.dense import cholesky_solve, cholesky_where
from jaxreg.objectives import Evaluation
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.traced import ResidentProblem
from jaxreg.rows import Block
from jaxreg.solvers.base import CONVERGED, Solver
from jaxreg.solvers.continuation import descend
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.least_squares import ClosedForm
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import newton_method
from jaxreg.solvers.quantile.interior_point import interior_point
from jaxreg.solvers.quantile.solver import InteriorPoint
from jaxreg.solvers.traced.coordinates import Coordinates, LazyTable
from jaxreg.solvers.traced.first_order import best_point
from jaxreg.solvers.traced.implicit import Contacts, secant_contacts


class Ending(NamedTuple):
    point: Array
    converged: Array
    contacts: Contacts | None = None
    hessian: Array | None = None
    """Of the loss alone, where it is known exactly."""


def run(problem: ResidentProblem, solver: Solver, coordinates: Coordinates) -> Ending:
    """Minimise with the solver's own method."""
    if not isinstance(solver, ClosedForm | InteriorPoint | Newton | FirstOrderSolver):
        raise ValueError(
            f"solve takes only the solvers of jaxreg.solvers, not {type(solver).__name__}; use fit."
        )
    if problem.loss.family.convex is False:
        start = _vertex(replace(problem, loss=losses.absolute), InteriorPoint(), None).point
    elif isinstance(solver, FirstOrderSolver):
        start = None
    else:
        start = starts(problem)[0]
    if isinstance(solver, InteriorPoint):
        return _vertex(problem, solver, start)
    if isinstance(solver, FirstOrderSolver):
        point, passed = best_point(problem, solver, start, coordinates)
        if not problem.loss.family.attained:
            first, hessian = problem.evaluate(starts(problem)[0]), problem.evaluate(point).hessian
            passed &= ~escapes(problem, point, hessian, first, solver.tol, passed)
        return Ending(point, passed)
    newton = Newton() if isinstance(solver, ClosedForm) else solver
    assert isinstance(newton, Newton)
    return (_least_squares if problem.loss.is_squared else _newton)(problem, newton, start)


def _least_squares(problem: ResidentProblem, solver: Newton, start: Array) -> Ending:
    """The normal equations. Newton's steps check and refine their solution, on the same Gram matrix."""
    hessian = problem.columns.metric + jnp.diag(problem.penalty.curvature)

    def evaluate(point: Array) -> Evaluation:
        return problem.evaluate(point)._replace(hessian=hessian)

    def refined(start: Array) -> tuple[Array, Array]:
        method = newton_method(problem, solver.tolerance(start))
        state = in_trace(method, evaluate, method.init(start, evaluate(start), jnp.inf), solver.max_steps)[0]
        return state.point, state.status == CONVERGED

    if problem.constrained:
        return Ending(*refined(start), hessian=problem.columns.metric)
    columns, idle = problem.columns, hessian.diagonal() == 0
    right = jnp.append(columns.response_center[None][: columns.intercept], columns.cross)
    root = cholesky_where(hessian, ~idle)
    direct = cholesky_solve(root, right * ~idle)
    start = jnp.where(jnp.isfinite(direct.sum()), direct, start)
    if not isinstance(problem.table, LazyTable) or epsilon(start) > 1e-10:
        return Ending(*refined(start), hessian=problem.columns.metric)
    # As in `fit`, large columns are not read again where an error bound promises ten digits.
    inflation = cholesky_solve(root, jnp.diag(1.0 * ~idle)).diagonal()
    error = (epsilon(start) + abs(columns.residues).max()) * (inflation.max() * inflation.sum()) ** 0.5
    found = rarely(~(error < 1e-13), lambda: refined(start), (start, jnp.isfinite(direct.sum())))
    return Ending(*found, hessian=problem.columns.metric)


def _newton(problem: ResidentProblem, solver: Newton, start: Array) -> Ending:
    tol, first, family = solver.tolerance(start), problem.evaluate(start), problem.loss.family

    def evaluate(point: Array) -> Evaluation:
        # On separated classes the slopes vanish together with the gradient, and the test would never pass.
        at = problem.evaluate(point)
        return at if family.attained else at._replace(slope=jnp.maximum(at.slope, tol * first.slope))

    at = first
    if isinstance(problem.table, LazyTable) and family.smooth and family.convex:
        start = _warmed(problem, start, first, tol, solver.max_steps)
        at = evaluate(start)
    end = descend(problem, start, at, tol, solver.max_steps, evaluate=evaluate)
    point, converged = end.state.point, end.state.status == CONVERGED
    if not family.attained:
        converged &= ~escapes(problem, point, end.state.at.hessian, first, tol, converged & (end.width == 0))
    if family.smooth:
        return Ending(point, converged)
    contacts = secant_contacts(
        partial(problem.terms, point), end.width, first.slope, trust_radius(problem, first)
    )
    return Ending(point, converged, contacts)


def _warmed(problem: ResidentProblem, start: Array, first: Evaluation, tol: float, max_steps: int) -> Array:
    """A point near the minimum: that of every 16th row, then steps on all rows with its Hessian."""
    block, lazy = problem.table.block, problem.table
    if len(block.y) < 16 * 100 * problem.size:
        return start
    few = Block(*jax.tree.map(lambda part: part[::16], block[:4]))
    sample, method = (
        replace(problem, table=lazy.coordinates.table(few, lazy.intercept)),
        newton_method(problem, 1e-2),
    )
    state = method.init(start, sample.evaluate(start), 100 * trust_radius(problem, first))
    rough = in_trace(method, sample.evaluate, state, min(max_steps, 15))[0]

    def evaluate(point: Array) -> Evaluation:
        return problem.evaluate(point)._replace(hessian=rough.at.hessian)

    method = replace(method, tol=30 * tol, patience=0)
    state = in_trace(
        method, evaluate, method.init(rough.point, evaluate(rough.point), jnp.inf), min(max_steps, 7)
    )[0]
    return jnp.where((rough.status == CONVERGED) & (state.at.value < first.value), state.point, start)


def escapes(
    problem: ResidentProblem, point: Array, hessian: Array, first: Evaluation, tol: float, ask: Array
) -> Array:
    """Whether a point that passed the optimality test lies on the way to a minimum at infinity.

    There, some direction has next to no curvature left. Either it is lost in rounding, or one more Newton
    step changes the rows' curvatures by a fixed factor, where at a minimum it changes nothing.
    """
    eps, table, metric = epsilon(point), problem.table, problem.columns.metric
    free = problem.penalty.is_free(point) & (problem.penalty.threshold == 0) & (metric.diagonal() > 0)

    root = partial(cholesky_where, free=free)

    def confirmed() -> Array:
        at, (_, slopes, before) = problem.evaluate(point), problem.terms(point)
        step = cholesky_solve(
            root(at.hessian + 4 * eps * jnp.diag(at.hessian.diagonal())), at.gradient * free
        )
        after, moved = problem.terms(point - step)[2], abs(table.times(step)) > 10 * eps**0.5 * at.size
        fading = jnp.any(moved & (after > 0) & (after < 0.7 * before))
        spent = table.gram((abs(slopes) < 0.01 * first.slope) & ((before > 0) | (not problem.loss.is_custom)))
        rest = at.hessian + 8 * eps * at.curvature * jnp.eye(len(free), dtype=point.dtype)
        lost = ~jnp.isfinite(root(rest - 64 * eps * at.curvature * spent).sum())
        return fading | (lost & ((at.curvature > 0) | (not problem.loss.is_custom)))

    faint = min(1e-3 + 100 * tol**2 * len(table.y), 1) * first.curvature
    return rarely(ask & ~jnp.isfinite(root(hessian - faint * metric).sum()), confirmed, jnp.asarray(False))


def _vertex(problem: ResidentProblem, solver: InteriorPoint, start: Array | None) -> Ending:
    start = starts(problem)[0] if start is None else start
    block: Block = problem.rows.reduce(lambda block: block)
    # The point errs by about the root of the gap, so float32 too needs a gap far below its rounding unit.
    tol = solver.tol if solver.tol is not None else min(solver.tolerance(start), 1e-10)
    found = interior_point(problem, block, start, tol, solver.max_steps)
    eps, table, (left, right) = epsilon(start), problem.table, problem.loss.slopes or (0, 0)
    misses = abs(table.predict(found.point) - table.y)
    slopes = found.slopes / jnp.where(table.shares > 0, table.shares, 1)
    rounding = 16 * eps * problem.magnitude(found.point) + jnp.finfo(start.dtype).tiny ** 0.25
    unit = (table.shares @ jnp.sqrt(misses)) ** 2 + rounding
    inside = jnp.minimum(slopes - left, right - slopes) / (right - left)
    widths = jnp.where(misses <= jnp.minimum(inside, eps**0.5) * unit + rounding, 2 * misses + rounding, 0)
    return Ending(found.point, found.converged, Contacts(widths, slopes, eps**0.5 * unit))

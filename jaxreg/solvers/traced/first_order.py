"""Gradient descent and optax optimisers inside a trace."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, epsilon
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.losses import Loss
from jaxreg.problem.derivatives import linearised
from jaxreg.problem.resident import ResidentProblem, Table
from jaxreg.problem.start import reach, starts
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.first_order.surface import Surface, Walk
from jaxreg.solvers.traced.posing import Coordinates, stretched


def walked(solver: FirstOrderSolver, route: Walk) -> tuple[Array, Array]:
    """The best parameters that the solver meets, and whether they pass its test."""
    surface, dtype = route.surface, route.start.dtype
    size = solver.batch_size if solver.batch_size and solver.batch_size < route.count_rows() else None
    batches = size and Batches(size, 1, route.count_rows(), solver.seed)
    rule = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), solver.rule(route, size))
    # The default tolerance is beyond float32.
    tol = max(solver.tol or FirstOrderSolver.tol, 16 * epsilon(route.start))
    method = FirstOrderMethod(surface, rule, tol * (solver.tol > 0), batches or None)
    state = in_trace(method, method.evaluate, method.init(route.start), solver.max_steps)[0]
    # Values tie in float32 long before the test passes, so the last point may be the better one.
    passed = state.at.distance <= tol
    point = jnp.where(passed, state.at.point, state.best.point)
    return surface.origin + surface.scale * point, passed | (state.best.distance <= tol)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Resident(Surface):
    """Its parameters `v` stand for the problem's point `v @ stretch`."""

    loss: Loss
    table: Table
    l2: Array
    stretch: Array
    shrink: Array
    """The inverse of `stretch`."""
    root: Array
    """The Cholesky factor of the columns' metric."""
    slope: Array
    noise: Array

    def objective(self, params: Array, rows: Array | None) -> Array:
        point, (design, y, shares, offset) = params @ self.stretch, self.table
        if rows is not None:
            design, y, offset = design[:, rows], y[rows], jnp.broadcast_to(offset, y.shape)[rows]
            shares = shares[rows] * (len(shares) / len(rows))
        return shares @ linearised(self.loss, point @ design + offset, y) + self.l2 @ point**2 / 2

    def distance(self, gradient: Array) -> Array:
        gradient = self.shrink @ gradient
        length = jnp.sqrt(abs(gradient @ cholesky_solve(self.root, gradient)))
        return jnp.maximum(length - self.noise, 0) / self.slope


def walk(
    problem: ResidentProblem, solver: FirstOrderSolver, start: Array | None, coordinates: Coordinates
) -> tuple[Array, Array]:
    """A linear model's best point, and whether it passes. Units come from the best constant model."""
    null = starts(problem, constant=True)[0]
    at, eps, eye = problem.evaluate(null), epsilon(null), jnp.eye(problem.size, dtype=null.dtype)
    length, slope = reach(problem, at), jnp.where(at.slope > 0, at.slope, 1)
    metric = problem.columns.metric + jnp.diag(problem.penalty.l2 * length / slope)
    metric += jnp.diag(jnp.where(metric.diagonal() > 0, eps**0.5 * metric.diagonal(), 1))
    if solver.rescales:
        origin = jnp.where(jnp.arange(problem.size) < problem.frame.intercept, null, 0)
        scale, unit = length / jnp.sqrt(metric.diagonal()), slope * length
        stretch, shrink, terms, first = eye, eye, problem.penalty, null if start is None else start
    else:
        units = coordinates.outer[1]
        frame = problem.frame._replace(center=problem.frame.center * units, scale=problem.frame.scale * units)
        origin, scale, unit = 0 * null, 0 * null + 1, jnp.ones_like(slope)
        stretch, shrink = frame.from_user(eye), frame.to_user(eye)
        terms = stretched(problem.penalty, 1 / frame.scale)
        first = terms.clip(origin) if start is None else frame.to_user(start)
    kinks = terms.rescaled(1 / scale)
    surface = _Resident(
        origin,
        scale,
        unit,
        kinks._replace(l1=kinks.l1 / unit) if problem.constrained else None,
        problem.loss,
        problem.table,
        problem.penalty.l2,
        stretch,
        shrink,
        cholesky(metric),
        slope,
        4 * eps * at.size * slope / length,
    )

    def spectrum() -> Array:
        moves = scale[:, None] * stretch
        return jnp.linalg.eigvalsh(moves @ problem.evaluate(first @ stretch).hessian @ moves.T / unit)

    route = Walk(
        surface, (first - origin) / scale, spectrum, problem.loss.is_squared, lambda: len(problem.table.y)
    )
    params, passed = walked(solver, route)
    return problem.penalty.clip(params @ stretch), passed

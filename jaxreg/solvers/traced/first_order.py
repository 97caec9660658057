"""Gradient descent and optax optimisers inside a trace."""

import jax.numpy as jnp

from jaxreg.backend import Array, cast, epsilon
from jaxreg.objectives.traced import ResidentProblem
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.linear import linear_walk
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.first_order.surface import Walk
from jaxreg.solvers.traced.coordinates import Coordinates


def best_of(solver: FirstOrderSolver, walk: Walk) -> tuple[Array, Array]:
    """The best parameters that the solver meets, and whether they pass its test."""
    surface, size = walk.surface, solver.batch_for(walk)
    batches = Batches(size, 1, walk.count_rows(), solver.seed) if size else None
    # The default tolerance is beyond float32.
    tol, enough = (max(value, 16 * epsilon(walk.start)) for value in (solver.tol, solver.enough))
    rule = cast(solver.rule(walk, size), walk.start.dtype)
    method = FirstOrderMethod(surface, rule, tol * (solver.tol > 0), batches)
    state = in_trace(method, method.evaluate, method.init(walk.start), solver.max_steps)[0]
    # Values tie in float32 long before the test passes, so the last point may be the better one.
    passed = state.at.distance <= tol
    return surface.params(jnp.where(passed, state.at.point, state.best.point)), passed | (
        state.best.distance <= enough
    )


def best_point(
    problem: ResidentProblem, solver: FirstOrderSolver, start: Array | None, coordinates: Coordinates
) -> tuple[Array, Array]:
    """The same for a linear model, in the problem's coordinates."""
    units = coordinates.outer[1]
    scaling = problem.scaling._replace(
        center=problem.scaling.center * units, scale=problem.scaling.scale * units
    )
    params, passed = best_of(solver, linear_walk(problem, scaling, start, solver.rescales, True))
    return problem.penalty.project(params if solver.rescales else scaling.to_inner(params)), passed

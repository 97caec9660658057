"""Gradient descent and optax optimisers inside a trace."""

import jax
import jax.numpy as jnp

from jaxreg.backend import cast, epsilon
from jaxreg.design.reparam import Reparam
from jaxreg.objectives.start import starts
from jaxreg.objectives.traced import TracedProblem
from jaxreg.solvers.certify.traced import Run
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.linear import linear_walk
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod
from jaxreg.solvers.first_order.solver import FirstOrderSolver

_LEAST_TOLERANCE = 16  # In rounding units. The default tolerance is beyond float32.


def first_order_run(
    problem: TracedProblem, solver: FirstOrderSolver, start: jax.Array | None, to_user: Reparam
) -> Run:
    """It ends on the best point that the solver meets."""
    walk = linear_walk(problem, to_user, start, solver.rescales, batched=True)
    size = solver.batch_for(walk)
    batches = Batches(size, 1, walk.count_rows(), solver.seed) if size else None
    least = _LEAST_TOLERANCE * epsilon(walk.start)
    tol = max(solver.tol, least)
    rule = cast(solver.rule(walk, size), walk.start.dtype)
    method = FirstOrderMethod(walk.surface, rule, tol * (solver.tol > 0), batches)
    state = in_trace(method, method.evaluate, method.init(walk.start), solver.max_steps)[0]

    # Values tie in float32 long before the test passes, so the last point may be the better one.
    passed = state.at.distance <= tol
    stopped = passed | (state.best.distance <= max(solver.enough, least))
    point = problem.penalty.project(walk.surface.params(jnp.where(passed, state.at.point, state.best.point)))
    first = problem.evaluate(starts(problem, constant=True)[0], hessian=False)
    at = problem.evaluate(point, hessian=not problem.loss.family.attained)
    # A perfect fit leaves no slopes to measure the gradient against.
    at = at._replace(slope=jnp.maximum(at.slope, first.slope))
    return Run(point, stopped, state.count, at, solver.tol, first)

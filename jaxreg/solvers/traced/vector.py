"""A loss on a vector of predictions, inside a trace."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg import losses
from jaxreg.backend import Array, epsilon
from jaxreg.linalg.dense import cholesky_where
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives.vector import VectorProblem
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block
from jaxreg.solvers.base import CONVERGED
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.coordinates import Coordinates
from jaxreg.solvers.traced.implicit import attached, nan_derivative_unless
from jaxreg.solvers.traced.setup import is_valid, posed, stretched
from jaxreg.solvers.vector import minimise_vector, unchecked


class _Inputs(NamedTuple):
    rows: tuple[Array, ...]
    y: Array
    loss: VectorLoss
    user: Regularizer
    unit: Array


@partial(jax.jit, static_argnums=(5, 6, 7))
def solve_vector(
    rows: tuple[Array, ...],
    y: Array,
    unit: Array,
    loss: VectorLoss,
    user: Regularizer,
    solver: Newton,
    intercept: bool,
    constrained: bool,
) -> tuple[Array, Array]:
    """A row of the user's parameters for each prediction, and whether they converged."""
    inputs, search = _Inputs(rows, y, loss, user, unit), partial(_search, solver, intercept, constrained)
    point, converged, valid, coordinates, gauge = in_groups(jax.jit(search))(stop_gradient(inputs))
    kinks = stretched(user if constrained else stop_gradient(user), unit * coordinates.inner[1])
    point = attached(
        lambda point, parts: _problem(intercept, *parts).evaluate(point, hessian=False).gradient,
        lambda point, parts: _problem(intercept, *parts).evaluate(point).hessian,
        point,
        (inputs, coordinates, gauge),
        jax.tree.map(lambda part: jnp.tile(part, loss.size or 0), kinks),
    )
    params = jax.vmap(partial(coordinates.to_outer, intercept=intercept))(point.reshape(loss.size, -1))
    params = params.at[:, :intercept].add(-gauge[0] * params[:, :intercept].mean(axis=0, keepdims=True))
    return nan_derivative_unless(converged, params) * jnp.where(valid, 1, jnp.nan), converged & valid


def _problem(intercept: bool, inputs: _Inputs, coordinates: Coordinates, gauge: Array) -> VectorProblem:
    table = coordinates.table(Block(*inputs.rows), intercept)._replace(y=inputs.y)
    return VectorProblem(
        table, inputs.loss, coordinates.ridge(inputs.user.curvature, intercept), inputs.user, gauge
    )


def _search(solver: Newton, intercept: bool, constrained: bool, inputs: _Inputs) -> tuple[Array, ...]:
    block, (_, y, loss, user, unit) = Block(*inputs.rows), inputs
    linear, coordinates = posed(block, unit, losses.squared, user, intercept, constrained, not constrained)
    problem = VectorProblem.of(
        linear.table._replace(y=y), loss, jnp.diag(linear.penalty.curvature), linear.penalty
    )
    start, metric = problem.penalty.project(0 * problem.penalty.threshold), linear.columns.metric
    first = problem.evaluate(start)
    state = minimise_vector(problem, metric, solver, start, first, problem.evaluate, constrained)

    # On separated classes the run ends where some direction has next to no curvature left.
    free = unchecked(problem, state.point) & (problem.spread(metric).diagonal() > 0)
    margin = state.at.hessian - epsilon(start) ** 0.6 * first.curvature * problem.spread(metric)
    # Adding one number to all classes is flat too, and is no separation. Bounds keep it out of the gauge.
    shifts = problem.shiftable & free.reshape(problem.count, -1).all(axis=0)
    margin += first.curvature * jnp.tile(jnp.diag(shifts), (problem.count, problem.count))
    curved = cholesky_where(margin, free)
    converged = (state.status == CONVERGED) & jnp.isfinite(curved.sum())
    valid = is_valid(linear, block, user) & jnp.isfinite(first.value)
    if loss.is_multinomial:
        valid &= jnp.all(y >= 0) & (y.ndim == 2 or jnp.all((y < problem.count) & (y % 1 == 0)))
    return state.point, converged, valid, coordinates, problem.gauge

"""A linear model's minimum inside a trace: set up, run and certify; then attach the derivatives."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.losses import Loss
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, DeviceRows
from jaxreg.solvers.base import Solver
from jaxreg.solvers.certify.traced import certify
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.pipeline import choose
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.runs import run_solver
from jaxreg.solvers.traced.sensitivity import Found, differentiable
from jaxreg.solvers.traced.setup import is_valid, set_up


class Inputs(NamedTuple):
    """The arrays of a call to `solve`, in the user's units."""

    rows: tuple[Any, ...]
    """The first four fields of a `Block`."""
    unit: jax.Array
    """The `column_units`."""
    loss: Loss
    penalty: Regularizer
    start: jax.Array | None


class Options(NamedTuple):
    """Its other arguments, for which a program is compiled."""

    solver: Solver | None
    intercept: bool
    constrained: bool


def solve_linear(inputs: Inputs, options: Options) -> tuple[jax.Array, ...]:
    """The user's parameters, the objective, whether the run converged, and its steps."""
    # An optax optimiser may close over tracers, so it cannot be a static argument.
    run = _solve if isinstance(options.solver, FirstOrderSolver) else _compiled_solve
    return run(inputs, options)


@jax.numpy_rank_promotion("allow")
def _solve(inputs: Inputs, options: Options) -> tuple[jax.Array, ...]:
    search = jax.jit(partial(_search, options))
    grouped = search if isinstance(options.solver, FirstOrderSolver) else in_groups(search)
    found, steps, valid = grouped(stop_gradient(inputs))
    params, value = differentiable(
        found, Block(*inputs.rows), inputs.loss, inputs.penalty, options.constrained
    )
    spoiler = jnp.where(valid, 1, jnp.nan)
    return params * spoiler, value * spoiler, found.converged & valid, steps


_compiled_solve = jax.jit(_solve, static_argnums=1)


@jax.numpy_rank_promotion("allow")
def _search(options: Options, inputs: Inputs) -> tuple[Found, jax.Array, jax.Array]:
    """The solver's run, which is never differentiated; its steps; and whether the input was valid."""
    solver, intercept, constrained = options
    rows, unit, loss, penalty, start = inputs
    block = DeviceRows(Block(*rows)).data
    is_exact = not isinstance(solver, FirstOrderSolver)
    problem, conditioning = set_up(block, unit, loss, penalty, intercept, constrained, is_exact)
    valid = is_valid(problem, block, penalty)
    if start is not None:
        valid &= jnp.isfinite(start).all()
        start = problem.penalty.project(conditioning.reparam.to_inner(start).ravel())
    solver = choose(problem, solver)
    run, contacts = run_solver(problem, solver, start, conditioning)
    found = Found(
        problem.shaped(run.point),
        run.at.value,
        certify(problem, solver, run),
        conditioning,
        contacts,
        problem.metric if loss.is_squared else None,
        problem.gauge,
    )
    return found, run.steps, valid & ~jnp.isnan(run.at.value)

"""A linear model's minimum inside a trace: set up, run and certify; then attach the derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array
from jaxreg.solvers.certify.traced import certify
from jaxreg.solvers.pipeline import choose
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.runs import run_solver
from jaxreg.solvers.traced.sensitivity import Found, differentiable
from jaxreg.solvers.traced.setup import Inputs, Options, is_valid, set_up


def solve_linear(inputs: Inputs, options: Options) -> tuple[Array, ...]:
    """The user's parameters, the objective, whether the run converged, and its steps."""
    # An optax optimiser may close over tracers, so it cannot be a static argument.
    run = _solve if options.is_first_order else _compiled_solve
    return run(inputs, options)


@jax.numpy_rank_promotion("allow")
def _solve(inputs: Inputs, options: Options) -> tuple[Array, ...]:
    search = jax.jit(partial(_search, options))
    grouped = search if options.is_first_order else in_groups(search)
    found, steps, valid = grouped(stop_gradient(inputs))
    params, value = differentiable(found, inputs, options.constrained)
    spoiler = jnp.where(valid, 1, jnp.nan)
    return params * spoiler, value * spoiler, found.converged & valid, steps


_compiled_solve = jax.jit(_solve, static_argnums=1)


@jax.numpy_rank_promotion("allow")
def _search(options: Options, inputs: Inputs) -> tuple[Found, Array, Array]:
    """The solver's run, which is never differentiated; its steps; and whether the input was valid."""
    problem, conditioning = set_up(inputs, options)
    solver, start = choose(problem, options.solver), inputs.start
    if start is not None:
        start = problem.penalty.project(conditioning.reparam.to_inner(start).ravel())
    run, contacts = run_solver(problem, solver, start, conditioning)
    point, converged = problem.shaped(run.point), certify(problem, solver, run)
    hessian = problem.metric if problem.loss.is_squared else None
    found = Found(point, run.at.value, converged, conditioning, contacts, hessian, problem.gauge)
    return found, run.steps, is_valid(problem, inputs) & ~jnp.isnan(run.at.value)

"""`solve`: the same steps inside a JAX program."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.penalties import Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.problem.start import starts
from jaxreg.rows import Block, DeviceRows
from jaxreg.solvers.choice import choose
from jaxreg.solvers.continuation import descend
from jaxreg.solvers.exact import InteriorPoint, Newton
from jaxreg.solvers.interior_point import interior_point
from jaxreg.solvers.skeleton import CONVERGED


class Solved(NamedTuple):
    """The result of `solve`, a pytree."""

    coef: Array
    intercept: Array
    converged: Array


def solve(
    X: Array,
    y: Array,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    solver: Any = None,
    weights: Array | None = None,
    offset: Array | None = None,
    bounds: Any = None,
    intercept: bool = True,
) -> Solved:
    """Fit as a pure function, for `jit` and `vmap`, in the caller's dtype and on the caller's device.

    >>> solve(jnp.arange(4.0), 1 + 2 * jnp.arange(4.0)).coef.round(4)
    Array([2.], dtype=float32)
    """
    x, y = jnp.asarray(X), jnp.asarray(y)
    dtype = jnp.result_type(x, y, float)
    x, y = x.reshape(len(x), -1).astype(dtype), y.reshape(len(x)).astype(dtype)
    weights, offset = (
        None if v is None else jnp.asarray(v, dtype).reshape(len(x)) for v in (weights, offset)
    )
    rows = DeviceRows(Block(x, y, weights, offset))
    problem = Problem.of(Columns(rows, intercept), losses.as_loss(loss, dtype), penalty, bounds)
    chosen, start = choose(problem, solver), starts(problem)[0]
    if isinstance(chosen, InteriorPoint):
        point, _, converged, _ = interior_point(
            problem, rows.data, start, chosen.tolerance(start), chosen.max_steps
        )
    else:
        newton = chosen if isinstance(chosen, Newton) else Newton()
        state = descend(
            problem, start, problem.evaluate(start), newton.tolerance(start), newton.max_steps
        ).state
        point, converged = state.point, state.status == CONVERGED
    params = problem.frame.to_user(point)
    return Solved(params[intercept:], params[0] if intercept else jnp.zeros((), dtype), converged)

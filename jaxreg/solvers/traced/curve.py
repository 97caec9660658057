"""A curve's minimum inside a trace, with its derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array, epsilon
from jaxreg.linalg.dense import cholesky_solve, cholesky_where
from jaxreg.linalg.quadratic import is_inside
from jaxreg.losses import Loss
from jaxreg.penalties import Terms
from jaxreg.problem.curve import Curve, CurveProblem
from jaxreg.problem.resident import terms_at
from jaxreg.solvers.curve import descend_curve, pilot
from jaxreg.solvers.exact import Newton
from jaxreg.solvers.skeleton import CONVERGED
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.implicit import Contacts, attached, row_balance, secant_contacts


@partial(jax.jit, static_argnums=(3, 4))
def solve_curve(
    curve: Curve, loss: Loss, setting: tuple[Array, Terms], solver: Newton, constrained: bool
) -> tuple[Array, Array, Array, Array]:
    """From a start and bounds: the point, its value, whether it converged, and its classical errors."""
    search = in_groups(jax.jit(partial(_search, solver, constrained)))
    point, converged, contacts = search(*stop_gradient((curve, loss, *setting)))
    point = attached(_gradient, jax.jacfwd(_gradient), point, (curve, loss, contacts), setting[1].kinks)
    table, free = curve.linearised(point), is_inside(point, *setting[1].kinks)
    value = table.shares @ loss(table.offset, table.y)

    eye, spare = jnp.eye(len(point), dtype=point.dtype), (table.shares > 0).sum() - free.sum()
    inverse = cholesky_solve(cholesky_where(table.gram(1), free), eye)
    errors = jnp.where(free, jnp.sqrt(inverse.diagonal() * 2 * value / spare), jnp.nan)
    return point * jnp.where(jnp.isfinite(value), 1, jnp.nan), value, converged, errors


def _search(
    solver: Newton, constrained: bool, curve: Curve, loss: Loss, start: Array, bounds: Terms
) -> tuple[Array, Array, Contacts | None]:
    # Gauss-Newton steps gain the last digits slowly. This leaves an error far below a standard error.
    tol = solver.tol if solver.tol is not None else max(solver.tolerance(start), 1e-5 * loss.family.smooth)

    def started(problem: CurveProblem) -> Array:
        rough = pilot(problem)
        if rough is None:
            return start
        point = descend_curve(rough, started(rough), 1e-3, min(solver.max_steps, 200)).state.point
        return jnp.where(problem.evaluate(point).value < problem.evaluate(start).value, point, start)

    problem, start = CurveProblem(curve, loss, bounds, constrained), bounds.clip(start)
    end = descend_curve(problem, started(problem), tol, solver.max_steps)
    point, at, eps = end.state.point, end.state.at, epsilon(start)
    table = curve.linearised(point) if not (loss.family.smooth and loss.family.convex) else None
    effects = at.hessian.diagonal() / at.curvature if table is None else table.design**2 @ table.shares
    # On a plateau the gradient is zero too. A parameter near zero is faint without being idle.
    reach = jnp.maximum(jnp.maximum(abs(point), abs(start)), jnp.where(start == 0, jnp.inf, 0))
    idle = ~(jnp.sqrt(effects) * jnp.maximum(reach, eps**0.5) > eps * at.size) & (at.slope > 0)
    inside = is_inside(point, *bounds.kinks)
    valid = jnp.all(curve.shares >= 0) & jnp.all(bounds.low <= bounds.high)
    converged = (
        (end.state.status == CONVERGED) & valid & ~((idle & inside).any() & (inside | (point != 0)).all())
    )
    if table is None or loss.family.smooth:
        return point, converged, None
    terms = partial(terms_at, loss, table.offset, table.y, at.size)
    unit = table.shares @ abs(table.offset - table.y)
    return point, converged, secant_contacts(terms, end.width, at.slope, unit)


def _gradient(point: Array, inputs: tuple[Curve, Loss, Contacts | None]) -> Array:
    curve, loss, contacts = inputs
    table = curve.linearised(point)
    return table.design @ (table.shares * row_balance(loss, table.offset, table.y, contacts)[0])

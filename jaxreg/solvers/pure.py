"""`solve`: a fit as a pure, differentiable function."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.losses import Loss
from jaxreg.penalties import Penalty, Terms
from jaxreg.problem.resident import Table
from jaxreg.rows import Block, DeviceRows
from jaxreg.solvers.choice import as_solver, choose
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.skeleton import Solver
from jaxreg.solvers.traced import engines
from jaxreg.solvers.traced.implicit import Contacts, attached, row_balance
from jaxreg.solvers.traced.posing import Coordinates, column_units, posed, stretched, user_terms


class Solved(NamedTuple):
    """The result of `solve`, a pytree."""

    coef: Array
    intercept: Array
    """Zero where none was fitted."""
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
    """Minimise `fit`'s objective as a pure function, in the caller's dtype and on the caller's device.

    It runs under `jit`, `vmap` and `scan`. Derivatives in the data, weights, offset, strengths, bounds and
    the loss's own numbers come from the optimality conditions. A wrong shape raises. A wrong value cannot:
    data that is not finite, a target outside the loss's range or a negative weight gives NaN and
    `converged=False`. Separated classes give `converged=False`. A `y` with several columns gives a row of
    `coef` for each.

    >>> x = jnp.arange(4.0)
    >>> solve(x, 1 + 2 * x).coef.round(4)
    Array([2.], dtype=float32)
    >>> jax.grad(lambda y: solve(x, y).coef[0])(x).tolist()  # doctest: +NUMBER
    [-0.3, -0.1, 0.1, 0.3]
    """
    block, dtype = _block(X, y, weights, offset)
    working = block.x.dtype
    loss = losses.as_loss(loss, working)
    if loss.needs_scale:
        raise ValueError(f"solve needs the threshold of {loss}, as in losses.{loss.family.name}(1.5).")
    loss = replace(loss, parameters=jax.tree.map(partial(cast, dtype=working), loss.parameters))
    # The rows of weight zero are replaced here, so that no NaN in them reaches a derivative.
    unit = column_units(stop_gradient(DeviceRows(block._replace(y=block.x[:, :0].sum(axis=1))).data.x))
    solver = None if solver is None else as_solver(solver)
    constrained = bounds is not None or getattr(penalty, "l1", None) is not None

    def one(y: Array) -> Solved:
        rows = DeviceRows(block._replace(y=y)).data
        user = user_terms(rows, unit, penalty, bounds, bool(intercept))
        # An optax optimiser may close over tracers, so it cannot be a static argument.
        run = _solve if isinstance(solver, FirstOrderSolver) else _compiled_solve
        params, converged = run(rows[:4], unit, loss, user, solver, bool(intercept), constrained)
        params = params.astype(dtype)
        return Solved(params[bool(intercept) :], params[0] if intercept else jnp.zeros((), dtype), converged)

    with jax.default_matmul_precision("highest"):
        return one(block.y) if block.y.ndim == 1 else jax.vmap(one, 1)(block.y)


def cast(value: Any, dtype: Any) -> Array:
    """A real number or array in this dtype; integers and booleans as they are."""
    return jnp.asarray(value, dtype) if jnp.issubdtype(jnp.result_type(value), jnp.floating) else value


def _block(X: Any, y: Any, weights: Any, offset: Any) -> tuple[Block, Any]:
    """The arrays with their shapes checked, in float32 at least, and the dtype of the result."""
    x, y = jnp.asarray(X), jnp.asarray(y)
    dtype = jnp.result_type(x, y, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"X and y must be real, not {dtype}.")
    if x.ndim not in (1, 2) or not len(x):
        raise ValueError(f"X must have shape (rows, columns) with some rows, not {x.shape}; for many, use vmap.")
    count, working = len(x), jnp.promote_types(dtype, jnp.float32)

    def per_row(name: str, values: Any, most: int = 1) -> Array:
        values = jnp.asarray(values, working)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if not 1 <= values.ndim <= most or len(values) != count:
            raise ValueError(f"{name} must have one value per row of X, {count}, but has shape {values.shape}.")
        return values

    if offset is not None:
        offset = per_row("offset", offset if jnp.ndim(jnp.asarray(offset)) else jnp.full(count, offset))
    weights = None if weights is None else per_row("weights", weights)
    return Block((x[:, None] if x.ndim == 1 else x).astype(working), per_row("y", y, 2), weights, offset), dtype


class _Inputs(NamedTuple):
    """All that the optimality conditions depend on."""

    rows: tuple[Array, ...]
    loss: Loss
    l2: Array
    coordinates: Coordinates
    contacts: Contacts | None


def _solve(
    rows: tuple[Array, ...],
    unit: Array,
    loss: Loss,
    user: Terms,
    solver: Solver | None,
    intercept: bool,
    constrained: bool,
) -> tuple[Array, Array]:
    if not len(user.l1):
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    fixed_rows, fixed_loss, fixed_terms = stop_gradient((rows, loss, user))
    block, whiten = Block(*fixed_rows), not (constrained or isinstance(solver, FirstOrderSolver))
    problem, coordinates = posed(block, unit, fixed_loss, fixed_terms, intercept, constrained, whiten)
    point, converged, contacts = engines.run(problem, choose(problem, solver), coordinates)

    inputs = _Inputs(rows, loss, user.l2, coordinates, contacts)
    kinks = stretched(user if constrained else fixed_terms, unit * problem.frame.scale).kinks
    point = attached(partial(_gradient, intercept), partial(_hessian, intercept), point, inputs, kinks)
    valid = _is_valid(block, loss, fixed_terms) & jnp.isfinite(problem.columns.spreads.sum())
    return coordinates.to_user(point, intercept) * jnp.where(valid, 1, jnp.nan), converged & valid


_compiled_solve = jax.jit(_solve, static_argnums=(4, 5, 6))


def _is_valid(block: Block, loss: Loss, terms: Terms) -> Array:
    targets, weights = loss.family.targets, block.weights
    rows = jnp.isfinite(block.response) & (weights >= 0) & (targets is None or targets.accepts(block.y))
    return rows.all() & jnp.all((terms.l1 >= 0) & (terms.l2 >= 0) & (terms.low <= terms.high))


def _linearisation(intercept: bool, point: Array, inputs: _Inputs) -> tuple[Table, Array, Array, Array]:
    """The table, the rows' slopes and curvatures, and the Hessian of the l2 term."""
    table = inputs.coordinates.table(Block(*inputs.rows), intercept)
    eye = jnp.eye(len(point), dtype=point.dtype)
    moves = jax.vmap(lambda move: inputs.coordinates.to_user(move, intercept))(eye)
    balance = row_balance(inputs.loss, table.predict(point), table.y, inputs.contacts)
    return table, *balance, (moves * inputs.l2[None]) @ moves.T


def _gradient(intercept: bool, point: Array, inputs: _Inputs) -> Array:
    table, slopes, _, ridge = _linearisation(intercept, point, inputs)
    return table.design @ (table.shares * slopes) + ridge @ point


def _hessian(intercept: bool, point: Array, inputs: _Inputs) -> Array:
    table, _, curvatures, ridge = _linearisation(intercept, point, inputs)
    return table.gram(curvatures) + ridge

"""`solve`: a fit as a pure, differentiable function."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxreg import losses
from jaxreg.alignment import check_aligned
from jaxreg.backend import Array, cast, is_traced
from jaxreg.losses import Loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.penalties import Penalty
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, DeviceRows
from jaxreg.runtime import require_xla
from jaxreg.solvers.base import Solver
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.pipeline import as_solver, choose
from jaxreg.solvers.traced import engines
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.coordinates import BareTable, Coordinates, LazyTable, is_large
from jaxreg.solvers.traced.implicit import Contacts, attached, nan_derivative_unless, recalled, row_balance
from jaxreg.solvers.traced.setup import (
    column_units,
    is_valid,
    posed,
    stretched,
    user_penalty,
)
from jaxreg.solvers.traced.vector import solve_vector


class Solved(NamedTuple):
    """The result of `solve`, a pytree.

    >>> coef, intercept, converged = solve(jnp.arange(4.0), 1 + 2 * jnp.arange(4.0))
    >>> round(float(intercept), 4), bool(converged)
    (1.0, True)
    """

    coef: Array
    """One per column; NaN where the input was not valid."""
    intercept: Array
    """Zero where none was fitted."""
    converged: Array
    """Whether the optimality test passed on valid input."""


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
    `converged=False`. Separated classes give `converged=False`. Without convergence the derivatives are NaN.
    Several columns in `y`, a list of losses
    or a vector loss give `coef` a first axis, as in `fit`.

    >>> x = jnp.arange(4.0)
    >>> solve(x, 1 + 2 * x).coef.round(4)
    Array([2.], dtype=float32)
    >>> jax.grad(lambda y: solve(x, y).coef[0])(x).tolist()  # doctest: +NUMBER
    [-0.3, -0.1, 0.1, 0.3]
    """
    require_xla()
    check_aligned({"X": X, "y": y, "weights": weights, "offset": offset})
    if isinstance(X, jax.Array) and (mesh := jax.typeof(X).sharding.mesh).explicit_axes:
        # On explicit axes, each slice and product would have to name its result's sharding.
        rest = partial(solve, loss=loss, penalty=penalty, solver=solver, bounds=bounds, intercept=intercept)
        with jax.sharding.use_abstract_mesh(mesh):
            free = jax.sharding.auto_axes(lambda rows: rest(**rows), out_sharding=jax.P())
            rows = {"X": X, "y": y, "weights": weights, "offset": offset}
            return free({name: jnp.asarray(part) for name, part in rows.items() if part is not None})
    labels, (block, dtype) = y, _block(X, y, weights, offset)
    y, skip, working = block.y, bool(intercept), block.x.dtype
    if not skip + block.x.shape[1]:
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    # Rows of weight zero become copies of another here, so that no NaN in them reaches a derivative.
    given, block = block, DeviceRows(block._replace(y=jnp.arange(len(y)))).data
    sources, block = block.y, block._replace(y=jnp.zeros(len(y), working))
    unit, solver = column_units(stop_gradient(block.x)), None if solver is None else as_solver(solver)
    constrained = bounds is not None or getattr(penalty, "l1", None) is not None

    def one(loss: Any, y: Array) -> tuple[Array, Array]:
        loss = losses.as_loss(loss, working)
        if loss.needs_scale:
            raise ValueError(f"solve needs the threshold of {loss}, as in losses.{loss.family.name}(1.5).")
        # An optax optimiser may close over tracers, so it cannot be a static argument.
        run = _solve if isinstance(solver, FirstOrderSolver) else _compiled_solve
        return run(given._replace(y=y)[:4], unit, cast(loss, working), user, solver, skip, constrained)

    with jax.default_matmul_precision("highest"):
        user = user_penalty(block, unit, penalty, bounds, skip)
        if isinstance(loss, VectorLoss):
            if offset is not None or not isinstance(solver, Newton | None):
                raise ValueError(f"With {loss} loss, solve takes no offset, and no solver but Newton.")
            loss, y = _settled(loss, y[sources], labels)
            if weights is not None:
                block = block._replace(weight=jnp.where(block.weights == 0, 0, block.weights))
            found = solve_vector(
                block[:4], y, unit, cast(loss, working), user, solver or Newton(), skip, constrained
            )
        elif isinstance(loss, list | tuple):
            if not loss or y.shape[1:] not in ((), (len(loss),)):
                raise ValueError(f"loss must be one loss, or one for each column of y, not {len(loss)}.")
            each = [one(part, y if y.ndim == 1 else y[:, j]) for j, part in enumerate(loss)]
            found = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
        else:
            found = one(loss, y) if y.ndim == 1 else jax.vmap(partial(one, loss), 1)(y)
    params = found[0].astype(dtype)
    return Solved(params[..., skip:], params[..., :skip].sum(axis=-1), found[1])


def _settled(loss: VectorLoss, y: Array, given: Any) -> tuple[VectorLoss, Array]:
    """The loss with its size, and the targets as it takes them. `given` is the caller's own `y`."""
    if loss.size is None and y.ndim == 1 and is_traced(given):
        raise ValueError(
            f"A traced y cannot tell how many classes there are. Pass losses.vector({loss}, size=...), "
            "or a y with a column for each class."
        )
    size = y.shape[1] if y.ndim == 2 and loss.is_multinomial else loss.size
    size = size or (y.shape[1] if y.ndim == 2 else int(np.nanmax(given)) + 1)
    labelled = y.ndim == 1 and not loss.is_multinomial
    labelled &= loss.size is None or jnp.issubdtype(jnp.asarray(given).dtype, jnp.integer)
    targets = y.astype(int) if labelled else y
    return loss.settled(size, targets, y.dtype), targets


def _block(X: Any, y: Any, weights: Any, offset: Any) -> tuple[Block, Any]:
    """The arrays with their shapes checked, in float32 at least, and the dtype of the result."""
    if isinstance(X, str) or hasattr(X, "todense"):
        raise TypeError("solve takes dense arrays; for a sparse matrix or a formula, use jaxreg.fit.")
    x, y = jnp.asarray(X), jnp.asarray(y)
    dtype = jnp.result_type(x, y, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"X and y must be real, not {dtype}.")
    if x.ndim not in (1, 2) or not len(x):
        raise ValueError(
            f"X must have shape (rows, columns) with some rows, not {x.shape}; for many, use vmap."
        )
    count, working = len(x), jnp.promote_types(dtype, jnp.float32)

    def per_row(name: str, values: Any, most: int = 1) -> Array:
        values = jnp.asarray(values, working)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if not 1 <= values.ndim <= most or len(values) != count:
            raise ValueError(
                f"{name} must have one value per row of X, {count}, but has shape {values.shape}."
            )
        return values

    if offset is not None:
        offset = per_row("offset", offset if jnp.ndim(jnp.asarray(offset)) else jnp.full(count, offset))
    weights = None if weights is None else per_row("weights", weights)
    return Block(
        (x[:, None] if x.ndim == 1 else x).astype(working), per_row("y", y, 2), weights, offset
    ), dtype


class _Inputs(NamedTuple):
    """All that the optimality conditions depend on."""

    rows: tuple[Array, ...]
    loss: Loss
    l2: Array
    coordinates: Coordinates
    contacts: Contacts | None
    hessian: Array | None


def _solve(
    rows: tuple[Array, ...],
    unit: Array,
    loss: Loss,
    user: Regularizer,
    solver: Solver | None,
    intercept: bool,
    constrained: bool,
) -> tuple[Array, Array]:
    search: Any = partial(_search, solver, intercept, constrained)
    search = jax.jit(search) if isinstance(solver, FirstOrderSolver) else in_groups(jax.jit(search))
    (point, converged, contacts, hessian), coordinates, valid = search(
        *stop_gradient((rows, unit, loss, user))
    )

    if rows[2] is not None:
        rows = _readable(Block(*rows), stop_gradient(loss), coordinates, point, intercept)
        contacts = contacts and contacts._replace(widths=jnp.where(rows[2] == 0, 0, contacts.widths))
    inputs = _Inputs(rows, loss, user.curvature, coordinates, contacts, hessian)
    kinks = stretched(user if constrained else stop_gradient(user), unit * coordinates.inner[1])
    point = attached(partial(_gradient, intercept), partial(_hessian, intercept), point, inputs, kinks)
    params = nan_derivative_unless(converged, coordinates.to_outer(point, intercept))
    return params * jnp.where(valid, 1, jnp.nan), converged & valid


def _search(
    solver: Solver | None,
    intercept: bool,
    constrained: bool,
    rows: tuple[Array, ...],
    unit: Array,
    loss: Loss,
    user: Regularizer,
) -> tuple[engines.Ending, Coordinates, Array]:
    """The solver's run, which is never differentiated, and whether the input was valid."""
    block, whiten = DeviceRows(Block(*rows)).data, not (constrained or isinstance(solver, FirstOrderSolver))
    problem, coordinates = posed(block, unit, loss, user, intercept, constrained, whiten)
    if is_large(block.x) and not isinstance(solver, FirstOrderSolver):
        problem = replace(problem, table=LazyTable(block, coordinates, intercept))
    valid = is_valid(problem, block, user)
    return engines.run(problem, choose(problem, solver), coordinates), coordinates, valid


_compiled_solve = jax.jit(_solve, static_argnums=(4, 5, 6))


def _readable(
    block: Block, loss: Loss, coordinates: Coordinates, point: Array, intercept: bool
) -> tuple[Array, ...]:
    """The rows for the derivatives. One of weight zero counts there, unless it is not finite or overflows."""
    table = _table(Block(*stop_gradient(block[:4])), coordinates, intercept, None)
    slopes, curvatures = row_balance(loss, table.predict(point), table.y, None)
    unusable = (block.weights == 0) & ~jnp.isfinite((slopes + curvatures) ** 2 * table.squares())
    x, y, _, offset = DeviceRows(block._replace(weight=~unusable)).data[:4]
    return x, y, jnp.where(unusable, 0, block.weights), offset


def _table(block: Block, coordinates: Coordinates, intercept: bool, contacts: Contacts | None) -> Any:
    """Large columns are not copied, unless rows on kinks need the very predictions that the solver had."""
    bare = is_large(block.x) and contacts is None
    return BareTable(block, coordinates, intercept) if bare else coordinates.table(block, intercept)


def _linearisation(intercept: bool, point: Array, inputs: _Inputs) -> tuple[Any, Array, Array, Array]:
    """The table, the rows' slopes and curvatures, and the Hessian of the l2 term."""
    table = _table(Block(*inputs.rows), inputs.coordinates, intercept, inputs.contacts)
    balance = row_balance(inputs.loss, table.predict(point), table.y, inputs.contacts)
    return table, *balance, inputs.coordinates.ridge(inputs.l2, intercept)


def _gradient(intercept: bool, point: Array, inputs: _Inputs) -> Array:
    table, slopes, _, ridge = _linearisation(intercept, point, inputs)
    return table.pull(table.shares * slopes) + ridge @ point


def _hessian(intercept: bool, point: Array, inputs: _Inputs) -> Array:
    def formed(point: Array, inputs: _Inputs) -> Array:
        table, _, curvatures, _ = _linearisation(intercept, point, inputs)
        return table.gram(curvatures)

    matrix = (
        formed(point, inputs) if inputs.hessian is None else recalled(formed, inputs.hessian, point, inputs)
    )
    return matrix + inputs.coordinates.ridge(inputs.l2, intercept)

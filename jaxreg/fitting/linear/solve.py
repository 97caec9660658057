"""`solve`: a fit as a pure, differentiable function."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxreg import losses
from jaxreg.alignment import check_aligned
from jaxreg.backend import Array, cast, is_traced
from jaxreg.losses import Loss
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, with_constraints
from jaxreg.rows import Block, TracedRows
from jaxreg.runtime import require_xla
from jaxreg.solvers.pipeline import as_solver
from jaxreg.solvers.traced.pipeline import solve_linear
from jaxreg.solvers.traced.setup import Inputs, Options, column_units, user_penalty


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Solved:
    """The result of `solve`, a pytree. It unpacks into its first three fields.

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
    value: Array
    """The objective at the result."""
    steps: Array
    """How many steps the solver took on all rows, rejected ones included."""

    def __iter__(self) -> Iterator[Array]:
        return iter((self.coef, self.intercept, self.converged))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


def solve(
    X: Array,
    y: Array,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    solver: Any = None,
    start: Array | None = None,
    weights: Array | None = None,
    offset: Array | None = None,
    bounds: Any = None,
    constraints: Any = None,
    intercept: bool = True,
) -> Solved:
    """Minimise `fit`'s objective as a pure function, in the caller's dtype and on the caller's device.

    It runs under `jit`, `vmap` and `scan`. Derivatives in the data, weights, offset, penalty, bounds,
    constraints and the loss's own numbers come from the optimality conditions. A wrong shape raises. A wrong
    value cannot: data that is not finite, a target outside the loss's range or a negative weight gives NaN
    and `converged=False`. Separated classes, and constraints that cannot all hold, give `converged=False`.
    Without convergence the derivatives are NaN.

    Several columns in `y`, a list of losses or a vector loss give `coef` a first axis, as in `fit`. `start`
    holds the intercept, where there is one, then the coefficients; it has no derivative.

    >>> x = jnp.arange(4.0)
    >>> solve(x, 1 + 2 * x).coef.round(4)
    Array([2.], dtype=float32)
    >>> jax.grad(lambda y: solve(x, y).coef[0])(x).tolist()  # doctest: +NUMBER
    [-0.3, -0.1, 0.1, 0.3]
    """
    require_xla()
    penalty = with_constraints(penalty, constraints)
    check_aligned({"X": X, "y": y, "weights": weights, "offset": offset})
    if isinstance(X, jax.Array) and (mesh := jax.typeof(X).sharding.mesh).explicit_axes:
        # On explicit axes, each slice and product would have to name its result's sharding.
        rest = partial(solve, loss=loss, penalty=penalty, solver=solver, bounds=bounds, intercept=intercept)
        with jax.sharding.use_abstract_mesh(mesh):
            free = jax.sharding.auto_axes(lambda arrays: rest(**arrays), out_sharding=jax.P())
            arrays = {"X": X, "y": y, "start": start, "weights": weights, "offset": offset}
            return free({name: jnp.asarray(part) for name, part in arrays.items() if part is not None})

    block, dtype = _block(X, y, weights, offset, isinstance(loss, VectorLoss))
    skip = bool(intercept)
    if not skip + block.x.shape[1]:
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    constrained = bounds is not None or not as_penalty(penalty).is_quadratic
    options = Options(None if solver is None else as_solver(solver), skip, constrained)
    # Rows of weight zero may hold anything, and become copies of another here.
    filled = TracedRows(block).data
    unit = column_units(stop_gradient(filled.x))

    def one(loss: Loss, y: Array, start: Array | None) -> tuple[Array, ...]:
        return solve_linear(Inputs(block._replace(y=y)[:4], unit, cast(loss, y.dtype), user, start), options)

    with jax.default_matmul_precision("highest"):
        user = user_penalty(block, unit, penalty, bounds, skip)
        if isinstance(loss, VectorLoss):
            loss = _vector_loss(loss, filled, y)
            found = one(loss, block.y, _start(start, block, skip, loss.n_predictors, is_shared=False))
        elif isinstance(loss, list | tuple):
            if not loss or block.y.shape[1:] not in ((), (len(loss),)):
                raise ValueError(f"loss must be one loss, or one for each column of y, not {len(loss)}.")
            targets = [block.y] * len(loss) if block.y.ndim == 1 else block.y.T
            starts = [None] * len(loss) if start is None else _start(start, block, skip, len(loss))
            each = map(one, (_scalar_loss(part, block) for part in loss), targets, starts)
            found = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
        elif block.y.ndim == 2:
            starts = _start(start, block, skip, block.y.shape[1])
            found = jax.vmap(partial(one, _scalar_loss(loss, block)), (1, 0))(block.y, starts)
        else:
            found = one(_scalar_loss(loss, block), block.y, _start(start, block, skip))
    params, value, converged, steps = found
    params = params.astype(dtype)
    return Solved(params[..., skip:], params[..., :skip].sum(axis=-1), converged, value.astype(dtype), steps)


def _scalar_loss(loss: Any, block: Block) -> Loss:
    loss = losses.as_loss(loss, block.x.dtype)
    if loss.is_vector:
        raise ValueError(f"A list of losses cannot hold the vector loss {loss}; pass it alone.")
    if loss.needs_scale:
        raise ValueError(f"solve needs the threshold of {loss}, as in losses.{loss.family.name}(1.5).")
    loss.refuse_if_only_for_fit("solve")
    return loss


def _vector_loss(loss: VectorLoss, block: Block, given: Any) -> VectorLoss:
    """The loss with its size known. `given` is the caller's own `y`."""
    y = block.y
    if isinstance(loss, Likelihood):
        raise ValueError(f"solve cannot take {loss} loss, whose predictors differ in their columns. Use fit.")
    if y.ndim == 2 and (loss.is_multinomial or loss.size is None):
        size = y.shape[1]
    elif loss.size is not None:
        size = loss.size
    elif is_traced(given):
        raise ValueError(
            f"A traced y cannot tell how many classes there are. Pass losses.vector({loss}, size=...), "
            "or a y with a column for each class."
        )
    else:
        size = int(np.nanmax(given)) + 1
    if block.offset is not None and block.offset.shape[1:] != (size,):
        raise ValueError(f"With {loss} loss, offset must have {size} columns, one for each prediction.")
    has_labels = y.ndim == 1 and (loss.size is None or jnp.issubdtype(jnp.asarray(given).dtype, jnp.integer))
    return loss.settled(size, y.astype(int) if has_labels else y, y.dtype)


def _start(
    start: Any, block: Block, intercept: bool, count: int | None = None, is_shared: bool = True
) -> Any:
    """With `count` rows, if that is given. If it `is_shared`, one row may stand for all."""
    if start is None:
        return None
    start = jnp.atleast_1d(jnp.asarray(start, block.x.dtype))
    width = intercept + block.x.shape[1]
    shape = (width,) if count is None else (count, width)
    if start.shape != shape and not (is_shared and start.shape == (width,)):
        layout = "the intercept, then one per column" if intercept else "one per column"
        raise ValueError(f"start must have shape {shape} ({layout}), not {start.shape}.")
    return jnp.broadcast_to(start, shape)


def _block(X: Any, y: Any, weights: Any, offset: Any, is_vector: bool) -> tuple[Block, Any]:
    """The arrays with their shapes checked, in float32 at least, and the dtype of the result."""
    if isinstance(X, str) or hasattr(X, "todense"):
        raise TypeError("solve takes dense arrays; for a sparse matrix or a formula, use jaxreg.fit.")
    # Categories whose labels are numbers would otherwise be fitted as those numbers.
    if any(type(dtype).__name__ == "CategoricalDtype" for dtype in np.ravel(getattr(X, "dtypes", ()))):
        raise TypeError("solve takes dense arrays; for a categorical column, use jaxreg.fit.")
    x, y = jnp.asarray(X), jnp.asarray(y)
    dtype = jnp.result_type(x, y, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"X and y must be real, not {dtype}.")
    if x.ndim not in (1, 2) or not len(x):
        raise ValueError(
            f"X must have shape (rows, columns) with some rows, not {x.shape}; for many, use vmap."
        )
    count, working = len(x), jnp.promote_types(dtype, jnp.float32)

    def per_row(name: str, values: Any, most_axes: int = 1) -> Array:
        values = jnp.asarray(values, working)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if not 1 <= values.ndim <= most_axes or len(values) != count:
            raise ValueError(
                f"{name} must have one value per row of X, {count}, but has shape {values.shape}."
            )
        return values

    if offset is not None:
        offset = offset if jnp.ndim(jnp.asarray(offset)) else jnp.full(count, offset)
        offset = per_row("offset", offset, 2).reshape(count, -1) if is_vector else per_row("offset", offset)
    weights = None if weights is None else per_row("weights", weights)
    x = x[:, None] if x.ndim == 1 else x
    return Block(x.astype(working), per_row("y", y, 2), weights, offset), dtype

"""`objective`: what `fit` minimises, as a pure function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array, cast
from jaxreg.design.ragged import with_offset_columns
from jaxreg.fitting.linear.predictors import targets_of
from jaxreg.fitting.linear.setup import set_up
from jaxreg.inputs.data import read
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import wants_every_level
from jaxreg.rows import collect
from jaxreg.rows.workspace import working


def objective(
    X: Any,
    y: Any,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    missing: str = "raise",
) -> Callable[[Array], Array]:
    """The function `f(params)` that `fit` minimises, for `jax.grad`, `jax.hessian` and `convexity.check`.

    It holds a copy of the data, and computes in the precision that JAX is set to when it is called.
    Under a vector loss, `params` has the shape of the fit's.

    >>> import jax
    >>> jax.grad(objective([1, 2], [2, 4], intercept=False))(jnp.zeros(1))
    Array([-5.], dtype=float32)
    """
    data = read(
        X,
        y,
        weights,
        offset,
        intercept=intercept,
        features=features,
        missing=missing,
        targets=targets_of(loss),
        every_level=wants_every_level(penalty, None),
    )
    with working():
        return pure_objective(set_up(data, loss, penalty, None, data.intercept), loss)


def pure_objective(problem: LinearProblem, loss: Callable[[Array, Array], Array]) -> Callable[[Array], Array]:
    """A problem's objective over the user's parameters, without its bounds."""
    problem.loss.refuse_if_only_for_fit("objective")
    layout = problem.layout if isinstance(problem, RaggedProblem) else None
    rows = problem.rows if layout is None else with_offset_columns(problem.rows, problem.loss.n_predictors)
    block, skip = collect(rows), int(problem.columns.intercept)
    penalty, shape = problem.user_penalty, problem.shaped(problem.penalty.low).shape
    has_labels = isinstance(loss, VectorLoss) and loss.size is None and block.y.ndim == 1
    targets = block.y.astype(int) if has_labels else block.y
    offset = 0.0 if block.offset is None else block.offset
    constants = jax.tree.map(dense_copy, (block.x, targets, block.weights / problem.weight, offset, penalty))
    is_penalized = penalty.penalized.any()

    def f(params: Array) -> Array:
        params = jnp.asarray(params, float)
        if params.shape != shape:
            raise ValueError(f"params must have shape {shape}, not {params.shape}.")
        # Fresh views: JAX would reuse a float32 copy of an array that it has seen in 32-bit mode.
        x, y, shares, offset, penalty = cast(jax.tree.map(np.ndarray.view, constants), params.dtype)
        table = params if layout is None else layout.table(params)
        if table.ndim == 1:
            values = jnp.vectorize(loss)(x @ params[skip:] + params[:skip].sum() + offset, y)
        else:
            values = jax.vmap(loss)(x @ table[:, skip:].T + table[:, :skip].sum(axis=1)[None] + offset, y)
        value = shares @ values
        if is_penalized:
            value += sum(map(penalty.value, params)) if params.ndim == 2 else penalty.value(params)
        return value

    return f


def dense_copy(leaf: Any) -> np.ndarray:
    """A penalty on many differences holds a SciPy matrix."""
    return leaf.toarray() if hasattr(leaf, "tocsr") else np.array(leaf)

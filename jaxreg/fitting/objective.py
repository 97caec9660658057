"""`objective`: what `fit` minimises, as a pure function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.fitting.setup import set_up
from jaxreg.inputs.data import read
from jaxreg.objectives import LinearProblem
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
        every_level=wants_every_level(penalty, None),
    )
    with working():
        return pure_objective(set_up(data, loss, penalty, None, data.intercept), loss)


def pure_objective(problem: LinearProblem, loss: Callable[[Array, Array], Array]) -> Callable[[Array], Array]:
    """A problem's objective over the user's parameters, without its bounds."""
    block, skip = jax.tree.map(np.array, collect(problem.rows)), int(problem.scaling.intercept)
    l1, l2 = problem.user_penalty.threshold, problem.user_penalty.curvature
    constants = (block.x, block.y, block.weights / problem.weight, block.y - block.response, l1, l2)

    def f(params: Array) -> Array:
        params = jnp.asarray(params, float)
        if params.shape != (problem.size,):
            raise ValueError(f"params must have shape ({problem.size},), not {params.shape}.")
        # Fresh views: JAX would reuse a float32 copy of an array that it has seen in 32-bit mode.
        x, y, weights, offset, lasso, ridge = (jnp.asarray(part.view(), params.dtype) for part in constants)
        predictions = x @ params[skip:] + params[:skip].sum() + offset
        value = weights @ jnp.vectorize(loss)(predictions, y)
        value += ridge @ params**2 / 2 if l2.any() else 0
        return value + lasso @ abs(params) if l1.any() else value

    return f

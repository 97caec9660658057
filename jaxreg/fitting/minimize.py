"""`minimize`: any objective written over the parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg.fitting.history import History, warn_if_failed
from jaxreg.fitting.posing import working
from jaxreg.inputs import arrays
from jaxreg.problem.function import Derivatives, Function
from jaxreg.solvers import Newton
from jaxreg.solvers.choice import as_solver


@dataclass(frozen=True, eq=False)
class Minimized:
    """What `minimize` returns. `params` has the start's structure; in `history.params` each leaf gains a first axis."""

    params: Any
    value: float
    converged: bool
    message: str
    history: History


def minimize(
    fn: Callable[..., Any],
    start: Any,
    args: tuple[Any, ...] = (),
    solver: Any = None,
    *,
    progress: bool | None = None,
) -> Minimized:
    """Minimise `fn(params, *args)` from `start`, any pytree of numbers, in float64.

    Mini-batches slice the first axis of the arrays in `args`.

    >>> import optax
    >>> found = minimize(lambda p: (p["a"] - 3) ** 2, {"a": 0.0}, solver=optax.adam(0.1))
    >>> round(float(found.params["a"]), 6), found.converged
    (3.0, True)
    """
    with working(show=progress):
        return minimize_function(*posed_function(fn, start, args), solver)


def posed_function(fn: Callable[..., Any], start: Any, args: Any) -> tuple[Function, np.ndarray]:
    """The checked function and its flat start. Call it inside `working`."""
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(params, *args), not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(X, y), not {type(args).__name__}.")
    start = jax.tree.map(lambda leaf: arrays.numbers("start", leaf), start, is_leaf=_is_numbers)
    args = jax.tree.map(
        lambda leaf: arrays.numbers("args", leaf) if np.ndim(leaf) else leaf, tuple(args), is_leaf=_is_numbers
    )
    function, point = Function.of(fn, start, args)
    if not point.size or not np.isfinite(point).all():
        raise ValueError("start must hold at least one number, and only finite ones.")
    value, gradient = Derivatives(function, point).value_and_gradient(point)
    if not np.isfinite(value + gradient.sum()):
        what = f"returns {value}" if not np.isfinite(value) else "has a gradient that is not finite"
        raise ValueError(f"fn {what} at the start. Check args for NaN, or start elsewhere.")
    return function, point


def minimize_function(function: Function, start: np.ndarray, solver: Any) -> Minimized:
    """Run a solver on a checked function. Call it inside `working`."""
    solution = (Newton() if solver is None else as_solver(solver)).run_function(function, start)
    warn_if_failed(solution)
    leaves, tree = jax.tree.flatten(jax.eval_shape(function.unravel, start))

    def structured(points: np.ndarray) -> Any:
        parts = np.split(points, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1)
        return tree.unflatten(
            part.reshape(points.shape[:-1] + leaf.shape) for part, leaf in zip(parts, leaves, strict=True)
        )

    history = History.of(solution, structured(solution.trail.point), solution.trail.gradient)
    message = solution.failure or "Converged."
    return Minimized(
        structured(solution.point), float(solution.value), solution.failure is None, message, history
    )


def _is_numbers(node: Any) -> bool:
    """Whether this is a list that stands for an array."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(item, int | float) or _is_numbers(item) for item in node)
    )

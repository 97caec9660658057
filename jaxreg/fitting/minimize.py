"""`minimize`: any objective written over the parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.backend import is_traced
from jaxreg.errors import whole
from jaxreg.fitting.base import Result
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.parameters import Layout, as_arrays, is_numbers, named_leaves
from jaxreg.inputs import arrays
from jaxreg.objectives.function import Derivatives, Function
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Solution, Status
from jaxreg.solvers.certify.local.certificate import certify
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.first_order.general import promised_tolerance
from jaxreg.solvers.history import History
from jaxreg.solvers.nonlinear.function import newton_minimum
from jaxreg.solvers.pipeline import as_solver

_LOWER = 1e-6  # Of the value and its decrease: a run that ends lower by less found the same minimum.


@dataclass(frozen=True, eq=False, repr=False)
class Minimized(Result):
    """What `minimize` returns. `params` has the structure of the start.

    >>> minimize(lambda p: (p[0] + p[1] - 1) ** 2, [0, 0]).kind
    'flat'
    """

    kind: str
    """A local "minimum"; "flat", if other points nearby are as low; a "saddle"; or "unknown"."""
    runs: tuple["Minimized", ...] = ()
    """With `starts`, the result from each, best first."""

    def __repr__(self) -> str:
        shown = ("params", "value", "converged", "kind", "message")
        return f"Minimized({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def minimize(
    fn: Callable[..., Any],
    start: Any,
    args: tuple[Any, ...] = (),
    solver: Any = None,
    *,
    starts: Any = None,
    spread: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Minimized:
    """Find a local minimum of `fn(params, *args)`, in float64. It may have kinks, as from `abs` or `max`.

    Args:
        fn: A JAX function that returns one number.
        start: Any pytree of numbers.
        args: Further arguments of `fn`. Mini-batches slice the first axis of their arrays.
        solver: From `jaxreg.solvers`, or an optax optimiser. By default a damped Newton method, which leaves
            saddle points, and beyond 100 parameters forms no matrix.
        starts: A list of further starts, or how many to make in all. The lowest minimum is returned.
        spread: How far from `start` those may lie: a number, or a pytree like it. By default, twice each
            parameter's size, and at least 2.
        seed: For drawing them.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    >>> found = minimize(lambda p: (p["a"] ** 2 - 9) ** 2 + (p["a"] + 3) ** 2, {"a": 2.0}, starts=5)
    >>> round(float(found.params["a"]), 9), found.kind
    (-3.0, 'minimum')
    """
    require_xla()
    with working(show=progress):
        function, point = posed_function(fn, start, args)
        if starts is None:
            return minimize_function(function, point, solver)
        layout = _layout(function, point)
        return _best_of(function, layout, _starts(layout, point, starts, spread, seed), solver)


def posed_function(fn: Callable[..., Any], start: Any, args: Any) -> tuple[Function, np.ndarray]:
    """The checked function and its flat start. Call it inside `working`."""
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(params, *args), not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(X, y), not {type(args).__name__}.")
    if is_traced((start, args)):
        raise TypeError("minimize cannot run under jit, vmap or grad; solve and fit_curve can.")
    check_aligned(named_leaves("args", tuple(args)))
    args = jax.tree.map(
        lambda leaf: arrays.numbers("args", leaf) if np.ndim(leaf) else leaf, tuple(args), is_leaf=is_numbers
    )
    function, point = Function.of(fn, as_arrays("start", start), args)
    if not point.size or not np.isfinite(point).all():
        raise ValueError("start must hold at least one number, and only finite ones.")
    value, gradient = Derivatives(function, point).value_and_gradient(point)
    if not np.isfinite(value + gradient.sum()):
        what = f"returns {value}" if not np.isfinite(value) else "has a gradient that is not finite"
        raise ValueError(f"fn {what} at the start. Check args for NaN, or start elsewhere.")
    return function, point


def minimize_function(function: Function, start: np.ndarray, solver: Any) -> Minimized:
    """Run a solver on a checked function. Call it inside `working`."""
    solution = _certified(function, start, solver)
    warn_if_failed(solution)
    return _result(_layout(function, start), solution)


def _certified(function: Function, start: np.ndarray, solver: Any) -> Solution:
    """Run and certify. Only Newton's method goes on from a lower point."""
    solver = Newton() if solver is None else as_solver(solver)
    if isinstance(solver, Newton):
        return newton_minimum(function, start, solver.tolerance(start), solver.max_steps)
    solution = solver.run_function(function, start)
    return certify(FunctionTest(Derivatives(function, start), promised_tolerance(solver)), solution)[0]


def _best_of(function: Function, layout: Layout, points: list[np.ndarray], solver: Any) -> Minimized:
    """The lowest minimum from the starts at which the function is finite."""
    derivatives = Derivatives(function, points[0])
    usable = [p for p in points if np.isfinite(np.append(*derivatives.value_and_gradient(p))).all()]
    solutions = [_certified(function, point, solver) for point in usable]
    solutions.sort(key=lambda solution: (not solution.converged, solution.value))
    warn_if_failed(solutions[0])
    runs = tuple(_result(layout, solution) for solution in solutions)
    best, lowest = runs[0], min(run.value for run in runs)
    message = best.message
    if lowest < best.value - _LOWER * (abs(best.value) + abs(best.history.values[0] - best.value)):
        message += f" A run that did not converge went lower, to {lowest:.6g}; see runs."
    return replace(best, message=message, runs=runs)


def _result(layout: Layout, solution: Solution) -> Minimized:
    if not solution.converged:
        kind, message = "saddle" if solution.status is Status.SADDLE else "unknown", solution.message
    elif solution.flat:
        kind, message = "flat", "Converged to a local minimum, but a flat one: points nearby are as low."
    else:
        kind, message = "minimum", "Converged to a local minimum."
    history = History.of(solution, layout.structured(solution.history.point), solution.history.gradient)
    params = layout.structured(solution.point)
    return Minimized(params, float(solution.value), solution.converged, message, history, kind)


def _layout(function: Function, point: np.ndarray) -> Layout:
    return Layout.of(jax.eval_shape(function.unravel, point))


def _starts(layout: Layout, point: np.ndarray, starts: Any, spread: Any, seed: int) -> list[np.ndarray]:
    """The start, then the given ones or a Latin hypercube around it."""
    if not isinstance(starts, int | np.integer):
        given = [as_arrays("starts", one) for one in starts]
        if any(Layout.of(one).names != layout.names for one in given):
            raise ValueError("Each of starts must have the structure and shapes of start.")
        return [point, *(layout.flat(one).astype(np.float64) for one in given)]
    starts = whole("starts", starts, least=1)
    widths, rng = layout.spread("spread", spread, np.nan), np.random.default_rng(seed)
    widths = np.where(np.isnan(widths), 2 * np.maximum(abs(point), 1), widths)
    cells = rng.permuted(np.tile(np.arange(starts - 1.0)[:, None], len(point)), axis=0)
    return [point, *(point + widths * (2 * (cells + rng.random(cells.shape)) / max(starts - 1, 1) - 1))]

"""`minimize`: any objective written over the parameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced
from jaxreg.errors import whole
from jaxreg.fitting.function_setup import Posed
from jaxreg.fitting.minimized import Minimized, SolvedMinimum, Step
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays
from jaxreg.objectives.derivatives import Derivatives
from jaxreg.objectives.function import FunctionProblem
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Iterate, Solution, Solver, Status
from jaxreg.solvers.certify.local.certificate import certify
from jaxreg.solvers.first_order.general import promised_tolerance
from jaxreg.solvers.history import History
from jaxreg.solvers.nonlinear.constrained import constrained_minimum
from jaxreg.solvers.nonlinear.function import FunctionSolver, step_tolerance
from jaxreg.solvers.nonlinear.watch import Watch
from jaxreg.solvers.pipeline import as_solver
from jaxreg.solvers.traced.function import Found, solve_function
from jaxreg.tracing import specialised

_LOWER = 1e-6  # Of the value and its decrease: a run that ends lower by less found the same minimum.
_OFF_BOUND = 1e-2  # Of a parameter's size or room, where the function is not finite on its bound.


def minimize(
    fn: Callable[..., Any],
    start: Any,
    args: tuple[Any, ...] = (),
    solver: Any = None,
    *,
    bounds: Any = None,
    fixed: Any = None,
    penalty: Any = None,
    constraints: Any = None,
    has_aux: bool = False,
    callback: Callable[[Step], Any] | None = None,
    max_seconds: float | None = None,
    starts: Any = None,
    spread: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Minimized | SolvedMinimum:
    """Find a local minimum of `fn(params, *args)`, in float64. It may have kinks, as from `abs` or `max`.

    It returns a `Minimized`. Under `jit`, `vmap` or `grad` it is pure, as `solve` is, and returns a
    `SolvedMinimum` in the dtype of the start.

    Args:
        fn: A JAX function that returns one number.
        start: Any pytree of numbers. One outside the bounds is moved inside.
        args: Further arguments of `fn`. Mini-batches slice the first axis of their arrays.
        solver: From `jaxreg.solvers`, or an optax optimiser. By default a damped Newton method, which leaves
            saddle points, and beyond 100 parameters forms no matrix.
        bounds: A dict of pairs, as `{"rate": (0, None)}`; a tuple `(low, high)`, each None, a number or a
            pytree like `start`; or a list with a pair for each parameter. `fn` is never called outside them.
        fixed: The names, or positions, of parameters to hold at their starting values.
        penalty: From `jaxreg.penalties`, on all the parameters or by name; or a function of `params`.
        constraints: A list from `jaxreg.constraints`.
        has_aux: Whether `fn` returns a pair `(value, aux)`.
        callback: It is called after each step with one argument, which has `step`, `params` and `value`.
            Returning True, or raising `StopIteration`, ends the run.
        max_seconds: After so long, not counting compilation, the result is the best point so far.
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
    start = as_arrays("start", start)
    unknowns = Unknowns.of(Layout.of(start), start, fixed, bounds)
    solver = Newton() if solver is None else as_solver(solver)
    pose = partial(Posed.of, fn, unknowns, args, penalty=penalty, constraints=constraints, has_aux=has_aux)
    # Under `jit` even a constant is traced, which shows a trace in which every argument is known.
    if not is_traced((args, unknowns.start, unknowns.low, unknowns.high, jax.device_put(0))):
        with working(show=progress):
            try:
                posed = pose(np.dtype(np.float64), np)
            except jax.errors.TracerArrayConversionError:
                posed = None  # A penalty's or a constraint's numbers are traced.
            if posed is not None and not is_traced(posed.problem):
                points = _starts(posed, starts, spread, seed)
                return _on_host(
                    posed, points, solver, _watch(posed, callback, max_seconds), starts is not None
                )

    if not isinstance(solver, Newton) or any(each is not None for each in (callback, max_seconds, starts)):
        raise ValueError(
            "Under jit, vmap or grad, minimize needs solvers.Newton, and takes no callback, max_seconds or starts."
        )
    dtype = jnp.promote_types(jnp.result_type(*jax.tree.leaves(start), float), jnp.float32)
    # On a GPU, a float32 product is otherwise rounded to ten bits.
    with jax.default_matmul_precision("highest"):
        return _in_trace(pose(dtype, jnp), jnp.asarray(unknowns.start, dtype), solver)


def posed_function(fn: Callable[..., Any], start: Any, args: Any) -> Posed:
    """Without bounds, a penalty or constraints. Call it inside `working`."""
    start = as_arrays("start", start)
    return Posed.of(fn, Unknowns.of(Layout.of(start), start, None, None), args, np.dtype(np.float64), np)


def minimize_posed(posed: Posed, solver: Solver | None) -> Minimized:
    """Run a solver from the start. Call it inside `working`."""
    return _on_host(posed, [posed.unknowns.start], solver or Newton(), None, keeps_runs=False)


def _in_trace(posed: Posed, start: Array, solver: Newton) -> SolvedMinimum:
    tol = step_tolerance(solver.tolerance(start), start)
    found = _solved(posed.problem, posed.inside(start), tol, solver.max_steps)
    function, penalty, _ = posed.problem
    value = function(found.point) + (0 if penalty is None else penalty.value(found.point))
    is_valid = posed.in_range & jnp.isfinite(value) & jnp.all(posed.box[0] <= posed.box[1])
    point = found.point * jnp.where(is_valid, 1, jnp.nan)
    return SolvedMinimum(
        posed.layout.structured(point),
        value,
        found.converged & is_valid,
        found.steps,
        posed.by_constraint(found.multipliers),
        posed.aux and posed.aux(point),
    )


@partial(jax.jit, static_argnames=("tol", "max_steps"))
def _solved(problem: FunctionProblem, start: Array, tol: float, max_steps: int) -> Found:
    return solve_function(problem, start, tol, max_steps)


def _on_host(
    posed: Posed, points: list[np.ndarray], solver: Solver, watch: Watch | None, keeps_runs: bool
) -> Minimized:
    """The lowest minimum from the starts at which the function is finite, as it must be at the first."""
    if np.any(posed.box[0] > posed.box[1]):
        posed.check_linear_constraints()
    solutions = []
    for point in points:
        first = _first_iterate(posed, posed.inside(point))
        if np.isfinite(first.value + first.gradient.sum()):
            solutions.append(_certified(posed, first, solver, watch))
        elif not solutions:
            what = (
                "has a gradient that is not finite" if np.isfinite(first.value) else f"returns {first.value}"
            )
            raise ValueError(f"fn {what} at the start. Check args for NaN, or start elsewhere.")
        if watch is not None and watch.is_over:
            break
    # An infeasible point can be as low as it likes, so among failures under constraints the first stands.
    ranks = [
        (not each.converged, each.value * (each.converged or not posed.constraints)) for each in solutions
    ]
    solutions = [solutions[k] for k in sorted(range(len(ranks)), key=ranks.__getitem__)]
    if posed.constraints and solutions[0].status is Status.NO_PROGRESS:
        posed.check_linear_constraints()
    warn_if_failed(solutions[0])
    runs = tuple(_result(posed, solution) for solution in solutions)
    if not keeps_runs:
        return runs[0]
    best, lowest = runs[0], min(run.value for run in runs)
    margin = _LOWER * (abs(best.value) + abs(best.history.values[0] - best.value))
    if lowest < best.value - margin and not posed.constraints:
        best = replace(
            best, message=f"{best.message} A run that did not converge went lower, to {lowest:.6g}; see runs."
        )
    return replace(best, runs=runs)


def _first_iterate(posed: Posed, point: np.ndarray) -> Iterate:
    """Where the function is not finite on a bound, as `log` is, the start moves off it."""
    function, penalty, _ = posed.problem
    derivatives, (low, high) = Derivatives(function, point, posed.box), posed.box
    value, gradient = derivatives.value_and_gradient(point)
    if not np.isfinite(value + gradient.sum()) and penalty is not None:
        inward = 1.0 * (point <= low) - (point >= high)
        point = point + _OFF_BOUND * inward * np.minimum(high - low, np.where(point == 0, 1, abs(point)))
        value, gradient = derivatives.value_and_gradient(point)
    return Iterate(point, value + (0 if penalty is None else penalty.value(point)), gradient)


def _certified(posed: Posed, first: Iterate, solver: Solver, watch: Watch | None) -> Solution:
    """Run and certify. Only Newton's method goes on from a lower point."""
    (function, penalty, rows), start = posed.problem, first.point
    if not isinstance(solver, Newton):
        is_plain = penalty is None or not (posed.unknowns.bounded or penalty.penalized.any())
        if not is_plain or posed.constraints or watch is not None:
            raise ValueError(
                f"In minimize, {type(solver).__name__} takes no bounds, constraints, callback, max_seconds or "
                "built-in penalty. Leave solver out."
            )
        found = solver.run_function(posed.function, start)
        found = found if penalty is None else replace(found, point=penalty.clip(found.point))
        return certify(FunctionSolver(function, penalty, start, promised_tolerance(solver)).test, found)[0]

    tol = step_tolerance(solver.tolerance(start), start)
    if rows is None:
        run = partial(FunctionSolver(function, penalty, start, tol, watch).minimum, solver.max_steps)
    else:
        run = partial(constrained_minimum, posed.problem, start, tol, solver.max_steps, watch, posed.name_row)
    return run() if watch is None else watch.run(run, first, takes_lowest=rows is None)


def _watch(posed: Posed, callback: Callable[[Step], Any] | None, max_seconds: float | None) -> Watch | None:
    if max_seconds is not None and not max_seconds >= 0:
        raise ValueError(f"max_seconds must be zero or more, not {max_seconds!r}.")
    if callback is None:
        return None if max_seconds is None else Watch(None, max_seconds)
    if not callable(callback):
        raise TypeError(f"callback must be a function of one argument, not {type(callback).__name__}.")

    def shown(step: int, point: np.ndarray, value: float) -> Any:
        return callback(Step(step, posed.layout.structured(point.copy()), float(value)))

    return Watch(shown, max_seconds)


def _result(posed: Posed, solution: Solution) -> Minimized:
    if not solution.converged:
        kind, message = "saddle" if solution.status is Status.SADDLE else "unknown", solution.message
    elif solution.flat:
        kind, message = "flat", "Converged to a local minimum, but a flat one: points nearby are as low."
    else:
        kind, message = "minimum", "Converged to a local minimum."
    point, layout, multipliers = np.array(solution.point), posed.layout, solution.multipliers
    aux = posed.aux and specialised(posed.aux, point)(point)
    return Minimized(
        layout.structured(point),
        float(solution.value),
        solution.converged,
        message,
        History.of(solution, layout.structured(solution.history.point), solution.history.gradient),
        kind,
        multipliers=posed.by_constraint(multipliers),
        aux=jax.tree.map(lambda leaf: np.asarray(leaf)[()], aux),
        posed=posed,
    )


def _starts(posed: Posed, starts: Any, spread: Any, seed: int) -> list[np.ndarray]:
    """The start, then any given ones, or a Latin hypercube around it and within the bounds."""
    layout, point = posed.layout, posed.unknowns.start
    if starts is None:
        return [point]
    if not isinstance(starts, int | np.integer):
        given = [as_arrays("starts", one) for one in starts]
        if any(Layout.of(one).names != layout.names for one in given):
            raise ValueError("Each of starts must have the structure and shapes of start.")
        return [point, *(layout.flat(one).astype(np.float64) for one in given)]
    starts = whole("starts", starts, least=1)
    widths, rng = layout.spread("spread", spread, np.nan), np.random.default_rng(seed)
    widths = np.where(np.isnan(widths), 2 * np.maximum(abs(point), 1), widths)
    low, high = (np.clip(posed.inside(point) + side * widths, *posed.box) for side in (-1, 1))
    cells = rng.permuted(np.tile(np.arange(starts - 1.0)[:, None], len(point)), axis=0)
    return [point, *(low + (high - low) * (cells + rng.random(cells.shape)) / max(starts - 1, 1))]

"""`minimize`: any objective written over the parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced
from jaxreg.fitting.functions.result import Minimized, SolvedMinimum, Step
from jaxreg.fitting.functions.runs import lowest_minimum, watch_for
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.functions.starts import starting_points
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays
from jaxreg.objectives.function import FunctionProblem
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Solver
from jaxreg.solvers.nonlinear.function import step_tolerance
from jaxreg.solvers.pipeline import as_solver
from jaxreg.solvers.traced.function import Found, solve_function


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
                watch = watch_for(posed, callback, max_seconds)
                may_look_ahead = isinstance(solver, Newton) and callback is None
                points = starting_points(posed, starts, spread, seed, may_look_ahead)
                return lowest_minimum(posed, points, solver, watch, keeps_runs=starts is not None)

    if not isinstance(solver, Newton) or any(each is not None for each in (callback, max_seconds, starts)):
        raise ValueError(
            "Under jit, vmap or grad, minimize needs solvers.Newton, and takes no callback, max_seconds "
            "or starts."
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
    return lowest_minimum(posed, [posed.unknowns.start], solver or Newton(), None, keeps_runs=False)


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

"""`fit_curve`: a nonlinear model with any loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array, cast, is_traced
from jaxreg.errors import RankWarning, listed, warn
from jaxreg.fitting.curve_results import CurveFit, SolvedCurve
from jaxreg.fitting.curve_setup import CurveData, as_array
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays
from jaxreg.inputs import arrays
from jaxreg.objectives.curve import CurveProblem
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.snapshots import snapshot
from jaxreg.solvers import Newton
from jaxreg.solvers.history import History
from jaxreg.solvers.newton_step import is_finite
from jaxreg.solvers.nonlinear.curve import find_curve_minimum
from jaxreg.solvers.pipeline import as_solver
from jaxreg.solvers.traced.curve import solve_curve


def fit_curve(
    model: Callable[[Any, Any], Array],
    x: Any,
    y: Any,
    start: Any,
    *,
    loss: Any = losses.squared,
    weights: Any = None,
    frequencies: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    solver: Any = None,
    progress: bool | None = None,
) -> CurveFit | SolvedCurve:
    """Minimise the weighted mean of `loss(model(params, x), y)`, by Levenberg-Marquardt, in float64.

    It returns a `CurveFit`. Under `jit`, `vmap` or `grad` it is pure, as `solve` is, and returns a
    `SolvedCurve` in the caller's dtype.

    Args:
        model: A JAX function `model(params, x)` whose result has the shape of `y`.
        x: An array, a frame, or any pytree of arrays.
        y: The targets, in any shape.
        start: The first parameters: any pytree of numbers, such as a dict.
        loss: From `jaxreg.losses`, or any JAX function `loss(prediction, target)`.
        weights: One per target or per row, zero or more. For known errors, pass `1 / sigma**2`.
        frequencies: How many identical cases each target, or row of targets, stands for.
        bounds: A dict of pairs, as `{"rate": (0, None)}`; a tuple `(low, high)`, each None, a number or
            a pytree like `start`; or a list with a pair for each parameter, as in SciPy's `minimize`.
        fixed: The names, or positions, of parameters to hold at their starting values.
        solver: `solvers.Newton(...)` for other limits, `solvers.GradientDescent()`, or an optax optimiser.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    >>> found = fit_curve(lambda p, x: p["a"] * x ** p["b"], [1, 2, 3], [2, 8, 18], {"a": 1, "b": 1})
    >>> found
    CurveFit(squared, 3 points, converged: a=2, b=2)
    """
    require_xla()
    if not callable(model):
        raise TypeError(f"model must be a function model(params, x), not {type(model).__name__}.")
    start = as_arrays("start", start)
    unknowns = Unknowns.of(Layout.of(start), start, fixed, bounds)
    solver = Newton(max_steps=1000) if solver is None else as_solver(solver)
    given = (x, y, weights, frequencies)
    # Under `jit` even a constant is traced, which shows a trace in which every argument is known.
    if not is_traced((given, unknowns.start, unknowns.low, unknowns.high, jax.device_put(0))):
        with working(show=progress):
            data = CurveData.of(*given, unknowns, jnp.float64)
            problem, _ = data.posed(model, losses.as_loss(loss))
            if not is_traced((problem.curve, problem.loss)):
                return _on_host(model, data, problem, solver)

    dtype = jnp.promote_types(jnp.result_type(as_array("y", y), float), jnp.float32)
    # On a GPU, a float32 product is otherwise rounded to ten bits. That holds for the model's own too.
    with jax.default_matmul_precision("highest"):
        data = CurveData.of(*given, unknowns, dtype)
        return _in_trace(*data.posed(model, losses.as_loss(loss, dtype)), data, solver)


def _in_trace(problem: CurveProblem, in_range: Array, data: CurveData, solver: Any) -> SolvedCurve:
    if problem.loss.needs_scale or not isinstance(solver, Newton):
        raise ValueError(
            "Under jit, vmap or grad, fit_curve needs solvers.Newton and a loss's own threshold."
        )
    unknowns = data.unknowns
    # No value can be looked at here, so the model's operations tell whether it may have an infinite slope.
    curve = replace(problem.curve, y=jnp.where(in_range, problem.curve.y, jnp.nan), singular=problem.mends)
    inputs = cast((curve, problem.loss, (unknowns.start[unknowns.free], problem.penalty)), curve.y.dtype)
    point, value, converged, errors = solve_curve(
        *inputs,
        data.frequencies,
        solver=solver,
        constrained=problem.constrained,
        weighted=data.weights is not None,
    )
    errors = unknowns.params(errors, 0) if problem.loss.is_squared else None
    return SolvedCurve(unknowns.params(point), value, converged, errors)


def _on_host(model: Callable[..., Array], data: CurveData, problem: CurveProblem, solver: Any) -> CurveFit:
    unknowns = data.unknowns
    start, names = problem.penalty.project(unknowns.start[unknowns.free]), unknowns.names
    plain = replace(problem, loss=losses.absolute) if problem.loss.needs_scale else problem
    _check_targets(plain)
    if not is_finite(plain.evaluate(start)):
        problem = replace(problem, mends=True)
        _check_start(replace(plain, mends=True), start, names)
    problem, solution, dependent = find_curve_minimum(problem, solver, start, names)
    warn_if_failed(solution)
    if len(dependent) and not solution.failed:
        warn(
            f"The data does not determine {listed([names[j] for j in dependent])}: other values fit equally "
            "well. Hold a parameter with fixed=, or take one out of the model.",
            RankWarning,
        )
    return CurveFit(
        unknowns.params(solution.point),
        float(solution.value),
        not solution.failed,
        solution.message or "Converged to a local minimum.",
        History.of(solution, unknowns.params(solution.history.point), solution.history.gradient),
        snapshot(model),
        problem.loss,
        data,
        problem,
    )


def _check_targets(problem: CurveProblem) -> None:
    curve, loss = problem.curve, problem.loss
    y = np.asarray(curve.y)
    block = arrays.block(y, y, curve.weights)
    used = np.ones(len(y), bool) if block.weight is None else block.weight > 0
    if not used.any():
        raise ValueError("weights are all zero, which leaves nothing to fit.")
    for row in np.flatnonzero(used & ~np.isfinite(y))[:1]:
        raise ValueError(f"y has {'NaN' if np.isnan(y[row]) else 'infinity'} in row {row}. Drop or fill it.")
    arrays.check_targets(block if used.all() else block.take(np.flatnonzero(used)), loss)


def _check_start(problem: CurveProblem, start: np.ndarray, names: list[str]) -> None:
    """Name the first row in which the model, the loss or a derivative is not finite."""
    if is_finite(problem.evaluate(start)):
        return
    design, y, shares, predictions = problem.table(start)
    values = problem.loss.derivatives(predictions, y)[0]
    candidates = [("model returns", predictions), ("loss is", values)]
    candidates += [
        (f"model's derivative in {name!r} is", row) for name, row in zip(names, design, strict=True)
    ]
    for subject, numbers in candidates:
        for row in np.flatnonzero((shares > 0) & ~np.isfinite(numbers))[:1]:
            kind = "NaN" if np.isnan(numbers[row]) else "infinity"
            raise ValueError(
                f"{subject} {kind} at the start, in row {row}. Check x there, or start elsewhere."
            )
    raise ValueError("model is so large at the start that its squares overflow. Start nearer the data.")

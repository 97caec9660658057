"""`fit_curve`: a nonlinear model with any loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array, cast, is_traced
from jaxreg.errors import RankWarning, listed, warn
from jaxreg.fitting.curves.constraints import Constrained
from jaxreg.fitting.curves.gaps import gaps_as_nan
from jaxreg.fitting.curves.result import CurveFit, SolvedCurve
from jaxreg.fitting.curves.setup import CurveData, as_array
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays
from jaxreg.inference.traced import Noise, least_squares_errors
from jaxreg.inputs import arrays
from jaxreg.objectives.curve import CurveProblem
from jaxreg.rows import Block
from jaxreg.rows.median import weighted_median
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.snapshots import snapshot
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Solution, Solver, Start
from jaxreg.solvers.certify.local.certificate import certify
from jaxreg.solvers.certify.local.curves import CurveTest
from jaxreg.solvers.first_order.function import promised_tolerance
from jaxreg.solvers.history import History
from jaxreg.solvers.newton_step import is_finite
from jaxreg.solvers.nonlinear.curve import CurveSolver, first_order_descent, undetermined_parameters
from jaxreg.solvers.nonlinear.restarts import joined
from jaxreg.solvers.nonlinear.retries import best_minimum
from jaxreg.solvers.nuisance.scale import with_estimated_scale
from jaxreg.solvers.pipeline import as_solver
from jaxreg.solvers.traced.curve import solve_curve


def fit_curve(
    model: Callable[[Any, Any], Array],
    x: Any,
    y: Any,
    start: Any,
    *,
    loss: Any = losses.squared,
    sigma: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    constraints: Any = None,
    missing: str = "raise",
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
        sigma: The targets' known standard deviations, for squared loss: one number, or one per target or per
            row. Standard errors then follow from these, and not from the size of the residuals.
        weights: One per target or per row, zero or more. Their scale is free.
        frequencies: How many identical cases each target, or row of targets, stands for.
        bounds: A dict of pairs, as `{"rate": (0, None)}`; a tuple `(low, high)`, each None, a number or
            a pytree like `start`; or a list with a pair for each parameter, as in SciPy's `minimize`.
        fixed: The names, or positions, of parameters to hold at their starting values.
        constraints: A list from `jaxreg.constraints`, on all the parameters.
        missing: "raise", or "drop" to leave out targets that lack a value, and list their rows in `dropped`.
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
    is_squared = isinstance(loss, losses.Loss) and loss.is_squared
    if isinstance(loss, losses.Loss):
        loss.refuse_if_only_for_fit("fit_curve")
    if sigma is not None and (weights is not None or not is_squared):
        raise ValueError("sigma is for squared loss without weights. Otherwise pass weights=1 / sigma**2.")
    constrained = Constrained(unknowns, constraints) if constraints else None
    if constrained and not isinstance(solver, Newton):
        raise ValueError(f"{type(solver).__name__} cannot handle constraints in fit_curve. Leave solver out.")
    per_target = {"weights": weights, "frequencies": frequencies, "sigma": sigma}
    given = (x, y, {name: values for name, values in per_target.items() if values is not None})
    # Under `jit` even a constant is traced, which shows a trace in which every argument is known.
    if not is_traced((given, unknowns.start, unknowns.low, unknowns.high, jax.device_put(0))):
        with working(show=progress):
            data = CurveData.of(*given, missing, unknowns, jnp.float64)
            problem, _ = data.problem_of(model, losses.as_loss(loss))
            is_known = not is_traced((problem.curve, problem.loss))
            if is_known and not (constrained and constrained.is_traced(problem)):
                return _on_host(model, data, problem, solver, constrained)

    dtype = jnp.promote_types(jnp.result_type(as_array("y", gaps_as_nan(y)), float), jnp.float32)
    # On a GPU, a float32 product is otherwise rounded to ten bits. That holds for the model's own too.
    with jax.default_matmul_precision("highest"):
        data = CurveData.of(*given, missing, unknowns, dtype)
        return _in_trace(*data.problem_of(model, losses.as_loss(loss, dtype)), data, solver, constrained)


def _in_trace(
    problem: CurveProblem, in_range: Array, data: CurveData, solver: Solver, constrained: Constrained | None
) -> SolvedCurve:
    if problem.loss.needs_scale or not isinstance(solver, Newton):
        raise ValueError(
            "Under jit, vmap or grad, fit_curve needs solvers.Newton and a loss's own threshold."
        )
    unknowns = data.unknowns
    # No value can be looked at here, so the model's operations tell whether it may have an infinite slope.
    curve = replace(problem.curve, y=jnp.where(in_range, problem.curve.y, jnp.nan), singular=problem.guards)
    problem, start = cast((replace(problem, curve=curve), unknowns.start[unknowns.free]), curve.y.dtype)
    if constrained is None:
        solved = _solved(problem, start, data.frequencies, solver, data.noise)
    else:
        found = constrained.in_trace(problem, solver)
        solved = _at(problem, found.point, found.converged, data.frequencies, data.noise, found.equalities)
        valid_errors = jnp.where(found.is_inside, solved.errors, jnp.nan)
        solved = solved._replace(errors=valid_errors, multipliers=found.multipliers)
    errors = unknowns.params(solved.errors, 0) if problem.loss.is_squared else None
    return solved._replace(params=unknowns.params(solved.params), errors=errors)


@partial(jax.jit, static_argnames=("solver", "noise"))
def _solved(
    problem: CurveProblem, start: jax.Array, frequencies: jax.Array | None, solver: Newton, noise: Noise
) -> SolvedCurve:
    return _at(problem, *solve_curve(problem, start, solver), frequencies, noise)


def _at(
    problem: CurveProblem,
    point: Array,
    converged: Array,
    frequencies: Array | None,
    noise: Noise,
    equalities: Array | None = None,
) -> SolvedCurve:
    """On flat parameters. The curve's weights include the `frequencies`."""
    table = problem.table(point)
    value = table.shares @ problem.loss(table.offset, table.y)
    converged &= jnp.isfinite(value) & jnp.all(table.shares >= 0)
    errors = least_squares_errors(table, frequencies, noise, problem.curve.weights, equalities)
    # An estimate on a bound is not normally distributed, and it moves the others.
    errors = jnp.where(converged & problem.penalty.is_free(point).all(), errors, jnp.nan)
    return SolvedCurve(point * jnp.where(jnp.isfinite(value), 1, jnp.nan), value, converged, errors)


def _on_host(
    model: Callable[..., Array],
    data: CurveData,
    problem: CurveProblem,
    solver: Solver,
    constrained: Constrained | None,
) -> CurveFit:
    unknowns = data.unknowns
    start, names = problem.penalty.project(unknowns.start[unknowns.free]), unknowns.names
    first = replace(problem, loss=losses.absolute) if problem.loss.needs_scale else problem
    _check_targets(first)
    first = first.finite_at(start)
    _check_start(first, start, names)
    search: Callable[..., Solution]
    search = partial(_certified, names=names) if constrained is None else partial(_within, constrained)
    if problem.loss.needs_scale:
        problem, solution = _with_estimated_scale(replace(first, loss=problem.loss), solver, start, search)
    else:
        problem, solution = first, search(first, solver, start)
    warn_if_failed(solution)
    multipliers, active = ((), None) if constrained is None else constrained.holding(problem, solution)
    # Equalities may settle what the data leaves open.
    is_doubtful = solution.converged and (constrained is None or solution.flat)
    if is_doubtful and (undetermined := undetermined_parameters(problem, solution)):
        warn(
            f"The data does not determine {listed([names[j] for j in undetermined])}: other values fit "
            "equally well. Hold a parameter with fixed=, or take one out of the model.",
            RankWarning,
        )
    message = solution.message or "Converged to a local minimum."
    return CurveFit(
        unknowns.params(solution.point),
        float(solution.value),
        solution.converged,
        f"{message} {data.dropped}" if data.dropped else message,
        History.of(solution, unknowns.params(solution.history.point), solution.history.gradient),
        snapshot(model),
        problem.loss,
        data.on_host(),
        problem,
        multipliers,
        active,
    )


def _certified(
    problem: CurveProblem, solver: Solver, start: np.ndarray, names: list[str], is_warm: bool = False
) -> Solution:
    """Run and certify. Only Newton's method goes on from a lower point, and tries again in doubt."""
    if isinstance(solver, Newton):
        marquardt = CurveSolver(problem, solver.tolerance(start), solver.max_steps)
        return best_minimum(marquardt, start, names, is_warm)
    tol = promised_tolerance(solver)
    test = CurveTest(problem, start, tol, names, step_tol=tol)
    solution, verdict = certify(test, first_order_descent(problem, solver, start))
    return replace(solution, point=verdict.point) if verdict and solution.flat else solution


def _within(
    constrained: Constrained, problem: CurveProblem, solver: Newton, start: np.ndarray, is_warm: bool = False
) -> Solution:
    """From the start, and from the unconstrained minimum, which Levenberg-Marquardt finds from afar."""
    starts = [start]
    if not is_warm:
        starts.append(_certified(problem, solver, start, constrained.unknowns.names).point)
    return constrained.minimum(problem, solver, starts)


def _with_estimated_scale(
    problem: CurveProblem, solver: Solver, start: np.ndarray, search: Callable[..., Solution]
) -> tuple[CurveProblem, Solution]:
    """The problem with its threshold, and its solution."""

    def run(problem: CurveProblem, warm: Start) -> Solution:
        return search(problem, solver, warm.point, is_warm=True)

    def median_residual(problem: CurveProblem, point: np.ndarray) -> float:
        sizes = abs(np.asarray(problem.curve.targets) - problem.predict(point))
        return weighted_median(sizes, jax.tree.map(np.asarray, problem.curve.weights))

    # A curve can bend towards an outlier, so the first scale comes from the absolute loss.
    first = search(replace(problem, loss=losses.absolute), Newton(), start)
    settle: Any = with_estimated_scale
    problem, solution = settle(problem, Start(first.point), run, lambda *_: first, median_residual)
    return problem, joined(first, solution)


def _check_targets(problem: CurveProblem) -> None:
    curve, loss = problem.curve, problem.loss
    y = np.asarray(curve.y)
    block = Block(y[:, None], y, None if curve.weights is None else np.asarray(curve.weights))
    if block.weight is not None:
        arrays.check_weights(block.weight)
    used = np.ones(len(y), bool) if block.weight is None else block.weight > 0
    if not used.any():
        raise ValueError("weights are all zero, which leaves nothing to fit.")
    for row in np.flatnonzero(used & ~np.isfinite(y))[:1]:
        if np.isnan(y[row]):
            raise ValueError(f'y has NaN in row {row}. Fill it, or pass missing="drop" to leave it out.')
        raise ValueError(f"y has infinity in row {row}. Drop or fill it.")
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

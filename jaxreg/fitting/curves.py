"""`fit_curve`: a nonlinear model with any loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from jaxreg import losses
from jaxreg.backend import Array, is_traced
from jaxreg.errors import RankWarning, listed, warn
from jaxreg.fitting.curve_results import CurveFit, SolvedCurve, model_input
from jaxreg.fitting.history import History
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.fitting.parameters import Layout, Unknowns, as_arrays
from jaxreg.fitting.posing import working
from jaxreg.inputs import arrays
from jaxreg.penalties import Terms
from jaxreg.problem.curve import Curve, CurveProblem
from jaxreg.problem.derivatives import row_terms
from jaxreg.solvers import Newton
from jaxreg.solvers.choice import as_solver
from jaxreg.solvers.host.curve import find_curve_minimum
from jaxreg.solvers.newton import is_finite
from jaxreg.solvers.traced.curve import solve_curve
from jaxreg.solvers.traced.posing import cast
from jaxreg.tracing import trace

_MAX_CELLS, _MAX_PARAMETERS = 2**29, 5000
_STEEP = {"pow", "sqrt", "rsqrt", "cbrt", "log", "log1p", "asin", "acos", "acosh", "atanh"}


def fit_curve(
    model: Callable[[Any, Any], Array],
    x: Any,
    y: Any,
    start: Any,
    *,
    loss: Any = losses.squared,
    weights: Any = None,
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
        bounds: A dict of pairs, as `{"rate": (0, None)}`, or a pair `(low, high)`, each None, a number or
            a pytree like `start`.
        fixed: The names, or positions, of parameters to hold at their starting values.
        solver: `solvers.Newton(...)` for other limits, `solvers.GradientDescent()`, or an optax optimiser.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    >>> found = fit_curve(lambda p, x: p["a"] * x ** p["b"], [1, 2, 3], [2, 8, 18], {"a": 1, "b": 1})
    >>> found
    CurveFit(squared, 3 points, converged: a=2, b=2)
    """
    if not callable(model):
        raise TypeError(f"model must be a function model(params, x), not {type(model).__name__}.")
    start, y = as_arrays("start", start), _array("y", y)
    layout, solver = Layout.of(start), Newton(max_steps=1000) if solver is None else as_solver(solver)
    unknowns = Unknowns.of(layout, start, fixed, bounds)
    weights = None if weights is None else _array("weights", weights)
    # Under `jit` even a constant is traced, which shows a trace in which every argument is known.
    if not is_traced((x, y, weights, unknowns.start, unknowns.low, unknowns.high, jax.device_put(0))):
        with working(show=progress):
            problem = _posed(model, x, y, unknowns, losses.as_loss(loss), weights, jnp.float64)
            if not is_traced((problem.curve, problem.loss)):
                return _on_host(model, problem, unknowns, solver, y.shape)

    dtype = jnp.promote_types(jnp.result_type(y, float), jnp.float32)
    problem = _posed(model, x, y, unknowns, losses.as_loss(loss, dtype), weights, dtype)
    if problem.loss.needs_scale or not isinstance(solver, Newton):
        raise ValueError(
            "Under jit, vmap or grad, fit_curve needs solvers.Newton and a loss's own threshold."
        )
    # No value can be looked at here, so the model's operations tell whether it may have an infinite slope.
    inputs = (
        replace(problem.curve, singular=_may_be_steep(problem.curve.model.jaxpr)),
        problem.loss,
        (unknowns.start[unknowns.free], problem.penalty),
    )
    with jax.default_matmul_precision("highest"):
        point, value, converged, errors = solve_curve(*cast(inputs, dtype), solver, problem.constrained)
    errors = unknowns.params(errors, 0) if problem.loss.is_squared else None
    return SolvedCurve(unknowns.params(point), value, converged, errors)


def _may_be_steep(jaxpr: Any) -> bool:
    """Whether an operation in it has an infinite slope somewhere in its domain."""
    own = any(equation.primitive.name in _STEEP for equation in jaxpr.eqns)
    return own or any(map(_may_be_steep, subjaxprs(jaxpr)))


def _array(name: str, values: Any) -> Array:
    return jnp.asarray(values) if is_traced(values) else arrays.numbers(name, values)


def _posed(
    model: Callable[..., Array], x: Any, y: Array, unknowns: Unknowns, loss: Any, weights: Array, dtype: Any
) -> CurveProblem:
    """The model, traced as it behaves now, with every shape checked."""
    shape = tuple(length for length in y.shape if length != 1)
    if not y.size:
        raise ValueError("y has no values.")
    if y.size * len(unknowns.free) > _MAX_CELLS or len(unknowns.free) > _MAX_PARAMETERS:
        raise ValueError(
            f"The Jacobian would hold {y.size:,} x {len(unknowns.free):,} numbers, and the limit is "
            f"{_MAX_CELLS:,} in all, for {_MAX_PARAMETERS:,} parameters at most. Write the objective for "
            "jaxreg.minimize, which needs no matrix."
        )
    x, held = model_input(x, dtype), jnp.asarray(unknowns.start, dtype)

    def predict(point: Array) -> Array:
        predictions = jnp.asarray(model(unknowns.params(point, held), x))
        if predictions.squeeze().shape != shape or jnp.iscomplexobj(predictions):
            raise ValueError(
                f"model returns {predictions.dtype} of shape {predictions.shape}, but y has shape {y.shape}. "
                "It must return one real prediction for each value of y."
            )
        return predictions.ravel().astype(dtype)

    try:
        program, constants = trace(predict, jax.ShapeDtypeStruct(unknowns.free.shape, dtype))
    except (TypeError, KeyError, IndexError) as error:
        error.add_note("model(params, x) gets params in the structure of start, and must use jax.numpy.")
        raise
    stand_in = None
    if weights is not None:
        if weights.squeeze().shape not in (shape, shape[:1]):
            raise ValueError(f"weights has shape {weights.shape}, but y has shape {y.shape}.")
        weights = jnp.asarray(weights.ravel().repeat(y.size // weights.size), dtype)
        stand_in = weights.argmax()
    zeros, low, high = np.zeros(len(unknowns.free)), unknowns.low, unknowns.high
    curve = Curve(program, jax.device_put(constants), jnp.asarray(y.ravel(), dtype), weights, stand_in)
    return CurveProblem(curve, loss, Terms(zeros, zeros, low, high), unknowns.bounded)


def _on_host(
    model: Callable[..., Array],
    problem: CurveProblem,
    unknowns: Unknowns,
    solver: Any,
    shape: tuple[int, ...],
) -> CurveFit:
    start, names = problem.penalty.clip(unknowns.start[unknowns.free]), unknowns.names
    plain = replace(problem, loss=losses.absolute) if problem.loss.needs_scale else problem
    _check_targets(plain)
    if not is_finite(plain.evaluate(start)):
        problem = replace(problem, curve=replace(problem.curve, singular=True))
        _check_start(replace(plain, curve=problem.curve), start, names)
    problem, solution, dependent = find_curve_minimum(problem, solver, start, names)
    warn_if_failed(solution)
    if len(dependent) and not solution.failure:
        warn(
            f"The data does not determine {listed([names[j] for j in dependent])}: other values fit equally "
            "well. Hold a parameter with fixed=, or take one out of the model.",
            RankWarning,
        )
    return CurveFit(
        unknowns.params(solution.point),
        float(solution.value),
        solution.failure is None,
        solution.failure or "Converged to a local minimum.",
        History.of(solution, unknowns.params(solution.trail.point), solution.trail.gradient),
        model,
        unknowns,
        problem,
        shape,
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
    values = row_terms(problem.loss, predictions, y)[0]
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

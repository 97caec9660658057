"""`compare`: race solvers against the optimum."""

import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg.errors import ConvergenceWarning, whole
from jaxreg.fitting.functions.minimize import minimize, minimize_posed, posed_function
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.linear.fit import fit_problem, prepared, start_in
from jaxreg.fitting.linear.predictors import targets_of
from jaxreg.fitting.races.landscape import Landscape, flat_params, function_landscape, linear_landscape
from jaxreg.fitting.races.result import KnownOptimum, Race, Repeats
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inputs.data import read
from jaxreg.objectives import LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level, with_constraints
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.solvers import GradientDescent
from jaxreg.solvers.first_order.repeats import run_together
from jaxreg.solvers.first_order.scaled import Setup
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.pipeline import as_solver, choose
from jaxreg.tracing import compile_seconds

_FEW_PARAMETERS = 100  # Newton's method on so few is always cheap. On more, it gets a limit on its time:
_LEAST_SECONDS = 3.0  # that of the race itself, or this if it is longer.
_LOWER = 1e-9  # Of the values' size: a run that goes below the reference by less may do so by rounding.
_AT_ZERO = 1e-7  # Of the start's length: an optimum that is shorter is zero, as far as solvers can tell.


class _Timed(NamedTuple):
    result: Any
    compiling: float = 0.0
    running: float = 0.0


class _Entries(NamedTuple):
    """The solvers, and the further runs that each is to make."""

    solvers: dict[str, Any]
    seeds: int | None
    step_sizes: list[float] | None


class _Course(NamedTuple):
    """What differs between a race on a linear model and one on a function."""

    gaps: Callable[[Any], np.ndarray]
    """From a result."""
    setup: Callable[[FirstOrderSolver], Setup]
    optimum: np.ndarray
    """The reference, in the coordinates of `setup`."""
    landscape: Landscape


def compare(
    X: Any,
    y: Any = None,
    *,
    solvers: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    step_sizes: Any = None,
    **keywords: Any,
) -> Race:
    """Run several solvers on one objective, and measure each against its optimum.

    `compare(X, y, solvers=...)` takes `fit`'s keywords. Its reference is the closed form where there is one,
    and otherwise the default solver. `compare(fn, start, args=(), solvers=..., reference=None)` takes any
    objective, as `minimize` does; `reference` is a result, or the optimal parameters, where they are known.
    Otherwise it is Newton's minimum, or the best value seen if that cannot be had quickly or is not lowest.
    The default solvers are gradient descent and, without l1 terms or bounds, Adam and L-BFGS.

    `seeds` repeats each solver that draws mini-batches so many times, and `step_sizes` repeats each
    `GradientDescent` at these steps. A solver's repeats run together, in one `vmap`.

    >>> race = compare([1, 2, 3, 4], [2, 4, 5, 8], solvers={"gd": GradientDescent()})
    >>> race.fits["gd"].converged, race.errors["gd"] < 1e-8
    (True, True)
    """
    if solvers is None:
        import optax

        solvers = {"gradient descent": GradientDescent()}
        if as_penalty(keywords.get("penalty")).is_quadratic and keywords.get("bounds") is None:
            solvers |= {"adam": optax.adam(0.05), "l-bfgs": optax.lbfgs()}
    if not isinstance(solvers, Mapping) or not solvers:
        raise TypeError('solvers must map names to solvers, as in {"adam": optax.adam(0.05)}.')
    if y is None:
        if not (callable(X) and "start" in keywords):
            raise TypeError("compare takes (X, y), (formula, frame) or (fn, start).")
        y = keywords.pop("start")
    race = _race_function if callable(X) else _race_linear
    return race(X, y, _entries(solvers, seeds, step_sizes), **keywords)


def _entries(solvers: Mapping[str, Any], seeds: int | None, step_sizes: Any) -> _Entries:
    solvers = {name: as_solver(solver) for name, solver in solvers.items()}
    if seeds is not None:
        seeds = whole("seeds", seeds, least=1)
    if step_sizes is not None:
        if np.ndim(step_sizes) != 1 or not len(step_sizes):
            raise ValueError(f"step_sizes must be a list of numbers, not {step_sizes!r}.")
        step_sizes = [GradientDescent(float(size)).step_size for size in step_sizes]
        if not any(isinstance(solver, GradientDescent) for solver in solvers.values()):
            raise ValueError("step_sizes repeats each GradientDescent in solvers, and there is none.")
    return _Entries(solvers, seeds, step_sizes)


def _race_linear(
    X: Any,
    y: Any,
    entries: _Entries,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    start: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    progress: bool | None = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    features: Any = None,
    missing: str = "raise",
    device: Any = None,
) -> Race:
    solvers, penalty = entries.solvers, with_constraints(penalty, constraints)
    data = read(
        X,
        y,
        weights,
        offset,
        intercept=intercept,
        features=features,
        missing=missing,
        device=device,
        frequencies=frequencies,
        targets=targets_of(loss),
        every_level=wants_every_level(penalty, bounds),
    )
    with working(data.rows.n_columns, progress):
        data, problem, first = prepared(data, loss, penalty, bounds, list(solvers.values()), start)
        if start is None:
            first = None  # Learning a smooth's strength ends at the minimum, which would leave no race.
        for solver in solvers.values():
            choose(problem, solver)
        best = _timed(fit_problem, data, problem, None, None)
        reference = best.result
        # An estimated threshold is now fixed, so that all race on the same objective.
        problem = replace(reference.problem, has_minimum=True)
        runs = {name: _timed(fit_problem, data, problem, one, first) for name, one in solvers.items()}
        optimum = start_in(data, problem, reference.params)
        assert optimum is not None
        course = _Course(
            lambda fit: _linear_gaps(problem, reference, fit),
            lambda solver: solver.set_up_problem(problem, first),
            optimum.point,
            linear_landscape(data, problem, reference),
        )
        return _race(best, "optimum", runs, entries, course)


def _race_function(
    fn: Any,
    start: Any,
    entries: _Entries,
    *,
    args: Any = (),
    reference: Any = None,
    progress: bool | None = None,
) -> Race:
    require_xla()
    with working(show=progress):
        posed = posed_function(fn, start, args)
        given = None if reference is None else _given_reference(posed, reference)
        runs = {name: _timed(minimize_posed, posed, solver) for name, solver in entries.solvers.items()}
        if given is not None:
            kind, best = "given", _Timed(given)
        else:
            is_small = len(posed.unknowns.start) <= _FEW_PARAMETERS
            seconds = None if is_small else max(_LEAST_SECONDS, sum(run.running for run in runs.values()))
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                newton = _timed(lambda: minimize(fn, start, args, max_seconds=seconds, progress=progress))
            kind, best = _optimum_or_best_seen(newton, [run.result for run in runs.values()])
        course = _Course(
            lambda fit: fit.history.values - best.result.value,
            lambda solver: solver.set_up_function(posed.function, posed.unknowns.start),
            flat_params(best.result.params),
            function_landscape(posed),
        )
        return _race(best, kind, runs, entries, course)


def _given_reference(posed: Posed, reference: Any) -> Any:
    known = getattr(reference, "params", reference)
    if flat_params(known).shape != posed.unknowns.start.shape:
        raise ValueError(f"reference must be a result or parameters like start, not {reference!r}.")
    value = float(posed.function(flat_params(known)))
    is_same = hasattr(reference, "value") and np.isclose(reference.value, value, rtol=_LOWER, atol=0)
    return reference if is_same else KnownOptimum(known, value)


def _optimum_or_best_seen(newton: _Timed, fits: list[Any]) -> tuple[str, _Timed]:
    """A certified minimum, unless some run went lower; Newton's, unless another's is lower."""
    everyone = [newton.result, *fits]
    history = min((fit.history for fit in everyone), key=lambda history: history.values.min())
    lowest = int(history.values.argmin())
    least = history.values[lowest]
    margin = _LOWER * (abs(least) + abs(history.values[0]))
    for candidate in (newton, *map(_Timed, fits)):
        if candidate.result.converged and candidate.result.value <= least + margin:
            return "optimum", candidate
    return "best seen", _Timed(KnownOptimum(_params_at(history, lowest), float(least)))


def _race(best: _Timed, kind: str, runs: dict[str, _Timed], entries: _Entries, course: _Course) -> Race:
    reference, fits = best.result, {name: run.result for name, run in runs.items()}
    standardized, noisy, rates, repeats, sweeps = {}, set(), {}, {}, {}

    def repeated(variants: list[Any], setup: Setup) -> Repeats:
        steps, values = run_together(variants, setup)
        return Repeats(steps, np.where(np.isfinite(values), values - reference.value, np.inf))

    for name, solver in entries.solvers.items():
        if not isinstance(solver, FirstOrderSolver):
            continue
        setup = course.setup(solver)
        standardized[name] = setup.is_rescaled
        if kind != "best seen" and (rate := solver.rate(setup, course.optimum)) is not None:
            rates[name] = rate
        if solver.batch_for(setup) is not None:
            noisy.add(name)
            if entries.seeds is not None:
                seeds = range(solver.seed, solver.seed + entries.seeds)
                repeats[name] = repeated([replace(solver, seed=seed) for seed in seeds], setup)
        if entries.step_sizes is not None and isinstance(solver, GradientDescent):
            sweeps[name] = repeated([replace(solver, step_size=size) for size in entries.step_sizes], setup)

    return Race(
        reference=reference,
        reference_kind=kind,
        reference_seconds=(best.compiling, best.running),
        fits=fits,
        gaps={name: course.gaps(fit) for name, fit in fits.items()},
        errors={name: _error(fit, flat_params(reference.params)) for name, fit in fits.items()},
        compile_seconds={name: run.compiling for name, run in runs.items()},
        run_seconds={name: run.running for name, run in runs.items()},
        standardized=standardized,
        noisy=frozenset(noisy),
        rates=rates,
        repeats=repeats,
        sweeps=sweeps,
        landscape=course.landscape,
    )


def _error(fit: Any, optimum: np.ndarray) -> float:
    """The result of a run that did not converge is its best point, which would flatter it."""
    end = flat_params(fit.params if fit.converged else _params_at(fit.history, -1))
    length, start_length = np.linalg.norm(optimum), np.linalg.norm(flat_params(_params_at(fit.history, 0)))
    scale = length if length > _AT_ZERO * start_length else start_length
    return float(np.linalg.norm(end - optimum) / (scale or 1))


def _params_at(history: Any, row: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[row].copy(), history.params)


def _linear_gaps(problem: LinearProblem, reference: Fit, fit: Fit) -> np.ndarray:
    if not problem.loss.is_squared or problem.constrained or reference.basis is not None:
        gaps = fit.history.values - reference.value
        return np.maximum(gaps, 0) if problem.loss.family.convex else gaps
    # The quadratic form does not cancel, as a difference of values would.
    skip = int(problem.scaling.intercept)
    apart = problem.scaling.to_inner(fit.history.params - reference.params)
    moved = np.hstack([apart[:, :skip], apart[:, skip:] @ problem.columns.factor.root.T])
    return (np.einsum("ij,ij->i", moved, moved) + apart**2 @ problem.penalty.curvature) / 2


def _timed(fn: Callable[..., Any], *args: Any) -> _Timed:
    """The result, the time spent compiling, and the rest of the time."""
    began, compiled_before = time.perf_counter(), compile_seconds()
    result = fn(*args)
    compiling = compile_seconds() - compiled_before
    return _Timed(result, compiling, time.perf_counter() - began - compiling)

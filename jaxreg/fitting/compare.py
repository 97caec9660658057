"""`compare`: race solvers against the exact optimum."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg.fitting.fit import fit_problem, prepared
from jaxreg.fitting.minimize import minimize_posed, posed_function
from jaxreg.fitting.predictors import targets_of
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import read
from jaxreg.objectives import LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level, with_constraints
from jaxreg.rows.workspace import working
from jaxreg.runtime import require_xla
from jaxreg.solvers import GradientDescent
from jaxreg.solvers.pipeline import as_solver, choose
from jaxreg.tracing import compile_seconds


@dataclass(frozen=True, eq=False, repr=False)
class Race:
    """The result of `compare`. Each mapping has the solvers' names as keys; `print` it for a table.

    >>> race = compare([1, 2, 3, 4], [2, 4, 5, 8], solvers={"gd": GradientDescent()})
    >>> race.reference.solver, race.steps["gd"] < 10
    ('ClosedForm', True)
    """

    reference: Any
    """The result that the others are measured against."""
    fits: dict[str, Any]
    """Each solver's result."""
    gaps: dict[str, np.ndarray]
    """How far the objective lies above the reference's, at each row of the history."""
    errors: dict[str, float]
    """The distance from the reference's parameters, as a share of their length."""
    compile_seconds: dict[str, float]
    """Time spent on tracing and compiling."""
    run_seconds: dict[str, float]
    """The rest of each solver's time, after the first pass over the rows, which all share."""
    reference_seconds: tuple[float, float]
    """The reference's compile and run time."""

    @property
    def steps(self) -> dict[str, int]:
        """How many updates each solver made."""
        return {name: int(fit.history.steps[-1]) for name, fit in self.fits.items()}

    def plot(self, ax: Any = None) -> Any:
        """Draw each solver's gap against its steps, and return the axes. Needs matplotlib.

        >>> race = compare([1, 2, 3, 4], [2, 4, 5, 8], solvers={"gd": GradientDescent()})
        >>> len(race.plot().lines)
        1
        """
        from jaxreg.plots.race import gaps

        return gaps({name: (self.fits[name].history.steps, gap) for name, gap in self.gaps.items()}, ax)

    def __repr__(self) -> str:
        def row(name: str, fit: Any, gap: str, error: str, *seconds: float) -> list[str]:
            cells = [name, "yes" if fit.converged else "no", str(fit.history.steps[-1]), gap, error]
            return cells + [f"{1e3 * part:.1f}" for part in seconds]

        table = [["solver", "converged", "steps", "gap", "coef error", "compile ms", "run ms"]]
        if hasattr(self.reference, "history"):
            name = f"{getattr(self.reference, 'solver', '')} (reference)".strip()
            table.append(row(name, self.reference, "-", "-", *self.reference_seconds))
        for name, fit in self.fits.items():
            seconds = self.compile_seconds[name], self.run_seconds[name]
            table.append(
                row(str(name), fit, f"{self.gaps[name].min():.1e}", f"{self.errors[name]:.1e}", *seconds)
            )
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        )


@dataclass(frozen=True)
class KnownOptimum:
    """A reference that the user gave as parameters."""

    params: Any
    value: float


def compare(X: Any, y: Any = None, *, solvers: Mapping[str, Any] | None = None, **keywords: Any) -> Race:
    """Run several solvers on one objective, and measure each against its exact optimum.

    `compare(X, y, solvers=...)` takes `fit`'s keywords. Its reference is the closed form where there is one,
    and otherwise the default solver. `compare(fn, start, args=(), solvers=..., reference=None)` takes any
    objective, as `minimize` does; `reference` is a result, or the optimal parameters, where they are known.
    The default solvers are gradient descent and, without l1 terms or bounds, Adam and L-BFGS.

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
    return race(X, y, {name: as_solver(solver) for name, solver in solvers.items()}, **keywords)


def _race_linear(
    X: Any,
    y: Any,
    solvers: dict[str, Any],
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
    penalty = with_constraints(penalty, constraints)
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
        for solver in solvers.values():
            choose(problem, solver)
        reference, *seconds = _timed(fit_problem, data, problem, None, None)
        # An estimated threshold is now fixed, so that all race on the same objective.
        problem = replace(reference.problem, has_minimum=True)
        runs = {name: _timed(fit_problem, data, problem, one, first) for name, one in solvers.items()}
        return _race(reference, seconds, runs, lambda fit: _linear_gaps(problem, reference, fit))


def _race_function(
    fn: Any,
    start: Any,
    solvers: dict[str, Any],
    *,
    args: Any = (),
    reference: Any = None,
    progress: bool | None = None,
) -> Race:
    require_xla()
    with working(show=progress):
        posed = posed_function(fn, start, args)
        function, point = posed.function, posed.unknowns.start
        runs = {name: _timed(minimize_posed, posed, solver) for name, solver in solvers.items()}
        seconds = [0.0, 0.0]
        if reference is None:
            reference, *seconds = _timed(minimize_posed, posed, None)
            if not reference.converged:
                entries: list[Any] = [(reference, *seconds), *runs.values()]
                reference, *seconds = min(entries, key=lambda run: run[0].value)
        else:
            known = getattr(reference, "params", reference)
            if _flat(known).shape != point.shape:
                raise ValueError(f"reference must be a result or parameters like start, not {reference!r}.")
            value = float(function(_flat(known)))
            same = hasattr(reference, "value") and np.isclose(reference.value, value, rtol=1e-9, atol=0)
            reference = reference if same else KnownOptimum(known, value)
        return _race(reference, seconds, runs, lambda fit: fit.history.values - reference.value)


def _race(
    reference: Any, seconds: list[float], runs: dict[str, Any], gaps: Callable[[Any], np.ndarray]
) -> Race:
    fits, compiling, running = ({name: run[i] for name, run in runs.items()} for i in range(3))
    best = _flat(reference.params)
    length = np.linalg.norm(best) or 1
    errors = {name: float(np.linalg.norm(_flat(fit.params) - best) / length) for name, fit in fits.items()}
    all_gaps = {name: gaps(fit) for name, fit in fits.items()}
    return Race(reference, fits, all_gaps, errors, compiling, running, (seconds[0], seconds[1]))


def _linear_gaps(problem: LinearProblem, reference: Fit, fit: Fit) -> np.ndarray:
    if not problem.loss.is_squared or problem.constrained or reference.basis is not None:
        gaps = fit.history.values - reference.value
        return np.maximum(gaps, 0) if problem.loss.family.convex else gaps
    # The quadratic form does not cancel, as a difference of values would.
    skip = int(problem.scaling.intercept)
    apart = problem.scaling.to_inner(fit.history.params - reference.params)
    moved = np.hstack([apart[:, :skip], apart[:, skip:] @ problem.columns.factor.root.T])
    return (np.einsum("ij,ij->i", moved, moved) + apart**2 @ problem.penalty.curvature) / 2


def _timed(fn: Callable[..., Any], *args: Any) -> tuple[Any, float, float]:
    """The result, the time spent compiling, and the rest of the time."""
    began, compiled_before = time.perf_counter(), compile_seconds()
    result = fn(*args)
    compiling = compile_seconds() - compiled_before
    return result, compiling, time.perf_counter() - began - compiling


def _flat(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(np.float64)

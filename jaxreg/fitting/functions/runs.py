"""Run `minimize` on the host from each of its starts, and make a result of the lowest minimum."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.errors import listed
from jaxreg.fitting.functions.result import Minimized, Step
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.functions.starts import first_iterate
from jaxreg.fitting.notices import warn_if_failed
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Iterate, Solution, Solver, Status
from jaxreg.solvers.certify.local.certificate import certify
from jaxreg.solvers.first_order.function import promised_tolerance
from jaxreg.solvers.history import History
from jaxreg.solvers.nonlinear.constrained import constrained_minimum
from jaxreg.solvers.nonlinear.function import FunctionSolver, step_tolerance
from jaxreg.solvers.nonlinear.watch import UserWatch
from jaxreg.tracing import specialized

_LOWER = 1e-6  # Of the value and its decrease: a run that ends lower by less found the same minimum.


def lowest_minimum(
    posed: Posed, points: Iterable[np.ndarray], solver: Solver, watch: UserWatch | None, keeps_runs: bool
) -> Minimized:
    """The lowest minimum from the starts at which the function is finite, as it must be at the first."""
    if np.any(posed.box[0] > posed.box[1]):
        posed.check_linear_constraints()
    solutions = []
    for point in points:
        first = first_iterate(posed, posed.inside(point))
        if np.isfinite(first.value + first.gradient.sum()):
            solutions.append(_named(posed, _certified(posed, first, solver, watch)))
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
    if posed.constraints and solutions[0].status in (Status.NO_PROGRESS, Status.DIVERGENCE):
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


def _certified(posed: Posed, first: Iterate, solver: Solver, watch: UserWatch | None) -> Solution:
    """Run and certify. Only Newton's method goes on from a lower point."""
    (function, penalty, rows), start = posed.problem, first.point
    if not isinstance(solver, Newton):
        is_plain = penalty is None or not (posed.unknowns.bounded or penalty.penalized.any())
        if not is_plain or posed.constraints or watch is not None:
            raise ValueError(
                f"In minimize, {type(solver).__name__} takes no bounds, constraints, callback, max_seconds "
                "or built-in penalty. Leave solver out."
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


def _named(posed: Posed, solution: Solution) -> Solution:
    """With a message that names the parameters along which the optimality test failed."""
    if solution.converged or not 0 < len(solution.involved) < len(solution.point):
        return solution
    names = listed([posed.layout.names[j] for j in solution.involved])
    return replace(solution, message=f"{solution.message} This concerns {names}.")


def watch_for(
    posed: Posed, callback: Callable[[Step], Any] | None, max_seconds: float | None
) -> UserWatch | None:
    if max_seconds is not None and not max_seconds >= 0:
        raise ValueError(f"max_seconds must be zero or more, not {max_seconds!r}.")
    if callback is None:
        return None if max_seconds is None else UserWatch(None, max_seconds)
    if not callable(callback):
        raise TypeError(f"callback must be a function of one argument, not {type(callback).__name__}.")

    def shown(step: int, point: np.ndarray, value: float) -> Any:
        return callback(Step(step, posed.layout.structured(point.copy()), float(value)))

    return UserWatch(shown, max_seconds)


def _result(posed: Posed, solution: Solution) -> Minimized:
    if not solution.converged:
        kind, message = "saddle" if solution.status is Status.SADDLE else "unknown", solution.message
    elif solution.flat:
        kind, message = "flat", "Converged to a local minimum, but a flat one: points nearby are as low."
    else:
        kind, message = "minimum", "Converged to a local minimum."
    point, layout, multipliers = np.array(solution.point), posed.layout, solution.multipliers
    aux = posed.aux and specialized(posed.aux, point)(point)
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

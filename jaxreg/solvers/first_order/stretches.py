"""Run a first-order method as one compiled loop, in stretches short enough for Ctrl-C and a progress bar."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg import progress
from jaxreg.backend import Array
from jaxreg.rows.mesh import is_on_mesh, launch
from jaxreg.solvers.base import CONVERGED, RUNNING, Iterate, stacked
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.method import FirstOrderMethod, FirstOrderState, GradientEvaluation
from jaxreg.solvers.first_order.pace import Pace
from jaxreg.solvers.first_order.scaled import Setup
from jaxreg.tracing import specialized

HISTORY_CELLS = 2**25
"""The most numbers that a history keeps."""
_LOG_CELLS, _LOG_ROWS = 2**20, 2048  # The most that one stretch records.
_FIRST_LENGTH = 16  # Steps, unless each is known to be cheap.


def run_in_stretches(
    method: FirstOrderMethod, setup: Setup, max_steps: int, final_tol: float, name: str
) -> tuple[FirstOrderState, Iterate, np.ndarray]:
    """The last state, the history, and the count of updates at each of its rows. Call it in 64-bit mode.

    A run whose steps run out has converged if it is within the distance `final_tol`.
    """
    size = len(setup.start)
    per_step = 1 if method.batches is None else method.batches.per_step
    total = max_steps // per_step
    capacity = int(np.clip(_LOG_CELLS // size, 1, _LOG_ROWS))
    keep_every = -(-(total + 1) * size // HISTORY_CELLS)
    method = method if is_on_mesh(method) else jax.device_put(method)
    state = _compiled(FirstOrderMethod.init, (), method, setup.start)(method, setup.start)
    advance = _compiled(_stretch, (capacity,), method, state, np.int64(0))
    iterates, steps, count = [], [], -1
    pace = Pace(capacity if setup.quadratic and not method.batches else _FIRST_LENGTH)
    while count < total and state.status == RUNNING:
        before = count
        state, log = advance(method, state, np.int64(min(count + min(pace.length, capacity), total)))
        count = int(state.count)
        pace.took(count - before)
        numbered = np.arange(before + 1, count + 1)
        finite = np.isfinite(np.asarray(log.value)[: len(numbered)]) | (numbered == 0)
        last = (numbered == count) & (count == total or int(state.status) != RUNNING)
        kept = np.flatnonzero(((numbered % keep_every == 0) | last) & finite)
        iterates.append(Iterate(*(np.asarray(part)[kept] for part in log)))
        steps.append(numbered[kept] * per_step)
        progress.report(name, count * per_step, max_steps)
        if state.status != RUNNING or count == total:
            method, state = _reviewed(method, setup, state, final_tol)
    return state, stacked(iterates), np.concatenate(steps)


def _reviewed(
    method: FirstOrderMethod, setup: Setup, state: FirstOrderState, final_tol: float
) -> tuple[FirstOrderMethod, FirstOrderState]:
    """Judge a run that has stopped, with its measure taken afresh where that is only local.

    If it has settled at a minimum, that is its result, though it may have passed a lower point on the way.
    """
    status, last, best = jax.device_get((state.status, state.at, state.best))

    def remeasured(at: GradientEvaluation) -> tuple[GradientEvaluation, FirstOrderMethod]:
        if setup.recheck is None:
            return at, method
        scaled = setup.recheck(at.point)
        distance = scaled.distance(at.point, scaled.kkt_residual(at.point, at.gradient), None)
        return at._replace(distance=np.asarray(distance)), method._replace(scaled=jax.device_put(scaled))

    if status == CONVERGED:
        last, renewed = remeasured(last)
        if last.distance <= method.tol:
            return renewed, state._replace(best=last)
        best = last if np.array_equal(best.point, last.point) else best
        return renewed, state._replace(best=best, status=np.asarray(RUNNING))
    best = remeasured(best)[0]
    if status == RUNNING and not best.distance <= final_tol and not np.array_equal(best.point, last.point):
        last = remeasured(last)[0]
        best = last if last.distance <= final_tol else best
    return method, state._replace(best=best)


def _compiled(fn: Callable[..., Any], constants: tuple[Any, ...], *args: Any) -> Callable[..., Any]:
    if is_on_mesh(args):
        return partial(launch, fn, constants=constants)
    return specialized(partial(fn, *constants), *args)


def _stretch(
    capacity: int, method: FirstOrderMethod, state: FirstOrderState, limit: Array
) -> tuple[FirstOrderState, Iterate]:
    def record(state: FirstOrderState) -> Iterate:
        scaled = method.scaled
        point, value, gradient, _ = state.at
        return Iterate(scaled.params(point), value * scaled.unit, scaled.kkt_residual(point, gradient))

    return in_trace(method, method.evaluate, state, limit, record, capacity)

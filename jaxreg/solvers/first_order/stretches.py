"""Run a first-order method as one compiled loop, in stretches short enough for Ctrl-C and a progress bar."""

import time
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
from jaxreg.solvers.first_order.method import FirstOrderMethod, FirstOrderState
from jaxreg.solvers.first_order.surface import Walk
from jaxreg.tracing import specialised

_HISTORY_CELLS = 2**25
_LOG_CELLS, _LOG_ROWS = 2**20, 2048  # The most that one stretch records.
_STRETCH_SECONDS = 0.2


def run_in_stretches(
    method: FirstOrderMethod, walk: Walk, max_steps: int, name: str
) -> tuple[FirstOrderState, Iterate, np.ndarray]:
    """The last state, the history, and the count of updates at each of its rows. Call it in 64-bit mode."""
    per_step, size = 1 if method.batches is None else method.batches.per_step, len(walk.start)
    total, capacity = max_steps // per_step, int(np.clip(_LOG_CELLS // size, 1, _LOG_ROWS))
    keep_every = -(-(total + 1) * size // _HISTORY_CELLS)
    method = method if is_on_mesh(method) else jax.device_put(method)
    state = _compiled(FirstOrderMethod.init, (), method, walk.start)(method, walk.start)
    advance = _compiled(_stretch, (capacity,), method, state, np.int64(0))
    iterates, steps, count, length = [], [], -1, capacity if walk.quadratic and not method.batches else 16
    while count < total and state.status == RUNNING:
        began, before = time.perf_counter(), count
        state, log = advance(method, state, np.int64(min(count + min(length, capacity), total)))
        count = int(state.count)
        length = max(1, int(length * min(8, _STRETCH_SECONDS / (time.perf_counter() - began))))
        numbered = np.arange(before + 1, count + 1)
        finite = np.isfinite(np.asarray(log.value)[: len(numbered)]) | (numbered == 0)
        last = (numbered == count) & (count == total or int(state.status) != RUNNING)
        kept = np.flatnonzero(((numbered % keep_every == 0) | last) & finite)
        iterates.append(Iterate(*(np.asarray(part)[kept] for part in log)))
        steps.append(numbered[kept] * per_step)
        progress.report(name, count * per_step, max_steps)
        state = state._replace(status=np.asarray(state.status), best=jax.device_get(state.best))
        if walk.recheck is not None and (state.status != RUNNING or count == total):
            surface, best = walk.recheck(state.best.point), state.best
            distance = np.asarray(
                surface.distance(best.point, surface.kkt_residual(best.point, best.gradient), None)
            )
            again = state.status == CONVERGED and not distance <= method.tol
            state = state._replace(best=best._replace(distance=distance), status=state.status * (not again))
            method = method._replace(surface=jax.device_put(surface))
    return state, stacked(iterates), np.concatenate(steps)


def _compiled(fn: Callable[..., Any], constants: tuple[Any, ...], *args: Any) -> Callable[..., Any]:
    return (
        partial(launch, fn, constants=constants)
        if is_on_mesh(args)
        else specialised(partial(fn, *constants), *args)
    )


def _stretch(
    capacity: int, method: FirstOrderMethod, state: FirstOrderState, limit: Array
) -> tuple[FirstOrderState, Iterate]:
    def record(state: FirstOrderState) -> Iterate:
        surface, (point, value, gradient, _) = method.surface, state.at
        return Iterate(surface.params(point), value * surface.unit, surface.kkt_residual(point, gradient))

    return in_trace(method, method.evaluate, state, limit, record, capacity)

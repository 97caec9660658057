"""Runs that differ only in their numbers, such as a seed or a step size, as one `vmap`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import progress
from jaxreg.backend import Array
from jaxreg.rows.mesh import is_on_mesh
from jaxreg.runtime import using_xla
from jaxreg.solvers.base import RUNNING
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.method import FirstOrderMethod, FirstOrderState, GradientEvaluation
from jaxreg.solvers.first_order.pace import Pace
from jaxreg.solvers.first_order.scaled import Setup
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.first_order.stretches import HISTORY_CELLS
from jaxreg.tracing import specialized

_CAPACITY = 2048  # Steps in a stretch.
_FIRST_LENGTH = 16
_VARYING = FirstOrderMethod(scaled=None, rule=0, tol=None, batches=0)  # type: ignore[arg-type]


class _States(NamedTuple):
    """All runs go on to the end, so the loop needs no test for each."""

    each: FirstOrderState
    status: Array

    @property
    def trial(self) -> Array:
        return self.each.trial

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.each.count[0]


class _Together(NamedTuple):
    """A `Method`, whose rule and batches have a first axis."""

    methods: FirstOrderMethod

    def init(self, start: Array) -> _States:
        states = jax.vmap(FirstOrderMethod.init, (_VARYING, None), axis_size=len(start))
        return _States(states(self.methods, start[0]), jnp.asarray(RUNNING, int))

    def evaluate(self, points: Array) -> GradientEvaluation:
        return jax.vmap(FirstOrderMethod.evaluate, (_VARYING, 0))(self.methods, points)

    def step(self, states: _States, evaluations: GradientEvaluation) -> _States:
        each = jax.vmap(FirstOrderMethod.step, (_VARYING, 0, 0))(self.methods, states.each, evaluations)
        # Only values are recorded, so with the best points left out, XLA drops the optimality test.
        each = each._replace(best=states.each.best, status=states.each.status)
        return states._replace(each=each._replace(at=each.at._replace(distance=states.each.at.distance)))


def run_together(solvers: Sequence[FirstOrderSolver], setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """The step at each record, and a row of the objective's values for each solver. None stops early."""
    if is_on_mesh(setup.scaled):
        raise ValueError("seeds and step_sizes need the rows on one device.")
    with using_xla():
        methods = [solver.method(setup) for solver in solvers]
        rule, batches = jax.tree.map(
            lambda *leaves: np.stack(leaves), *((m.rule, m.batches) for m in methods)
        )
        together = jax.device_put(_Together(methods[0]._replace(rule=rule, batches=batches)))
        starts = np.tile(setup.start, (len(solvers), 1))
        states = specialized(_Together.init, together, starts)(together, starts)
        advance = specialized(_stretch, together, states, np.int64(0))

        per_step = 1 if batches is None else batches.per_step
        total = solvers[0].max_steps // per_step
        keep_every = -(-(total + 1) * len(solvers) // HISTORY_CELLS)
        steps, values, count, pace = [], [], -1, Pace(_FIRST_LENGTH)
        while count < total:
            numbered = np.arange(count + 1, min(count + min(pace.length, _CAPACITY), total) + 1)
            count = int(numbered[-1])
            states, log = advance(together, states, np.int64(count))
            kept = np.flatnonzero((numbered % keep_every == 0) | (numbered == total))
            values.append(np.asarray(log)[kept])
            steps.append(numbered[kept] * per_step)
            pace.took(len(numbered))
            progress.report(f"{len(solvers)} runs", count * per_step, solvers[0].max_steps)
    return np.concatenate(steps), np.concatenate(values).T * setup.scaled.unit


def _stretch(together: _Together, states: _States, limit: Array) -> tuple[_States, Any]:
    return in_trace(together, together.evaluate, states, limit, lambda new: new.each.at.value, _CAPACITY)

"""Newton's method as one program on the devices. The host's watchers see its steps afterwards."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Integer, Scalar
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.devices import packed
from jaxreg.rows.mesh import launch
from jaxreg.solvers.base import CONVERGED
from jaxreg.solvers.continuation import Descent, descend
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton.quasi_newton import MOST_MISSES, bfgs
from jaxreg.solvers.newton_step import NewtonState

_SHORT, _LONG = 128, 2048  # How many steps a log holds.


def descend_on_device(
    problem: LinearProblem,
    start: np.ndarray,
    at: Evaluation,
    tol: float,
    max_steps: int,
    record: Watch | None,
    lookout: Watch,
    quasi: bool,
) -> Descent:
    """`descend`, with Hessians kept up by BFGS if `quasi`. `record` and `lookout` see the accepted steps."""

    def run(limit: int, capacity: int) -> tuple[Descent, list[NewtonState]]:
        end, log, count = launch(
            _descend, packed(problem), start, at, tol, limit, constants=(capacity, quasi)
        )
        states = [jax.tree.map(lambda rows, i=i: rows[i], log) for i in range(min(count, capacity))]
        # On the way to a minimum at infinity the decrement falls slowly to the last. The lookout's passes
        # are the host's, so they are spared where the run has shown that it got beyond any slow stretch.
        ended_fast = count > 1 and states[-1].decrement < 0.1 * states[-2].decrement and not end.width
        for state in () if end.state.status == CONVERGED and ended_fast else states:
            lookout(state)
        return end, states

    capacity = _SHORT if problem.loss.family.smooth and max_steps <= _SHORT else _LONG
    # A short run first lets the lookout stop one that would go on for ever.
    limit = max_steps if problem.loss.family.attained else min(max_steps, 2 * _SHORT)
    end, states = run(limit, capacity)
    if limit <= end.state.count < max_steps and end.state.status != CONVERGED:
        end, states = run(max_steps, capacity)
    for state in states if record else ():
        record(state)  # type: ignore[misc]
    return end


def _descend(
    capacity: int,
    quasi: bool,
    parts: dict[str, Any],
    start: Array,
    at: Evaluation,
    tol: Scalar,
    limit: Integer,
) -> tuple[Descent, NewtonState, Array]:
    problem, count = LinearProblem(**parts), jax.new_ref(jnp.zeros((), int))

    def light(state: NewtonState) -> NewtonState:
        return state._replace(at=state.at._replace(hessian=None), search=None)

    scalar, whole = jnp.zeros(()), jnp.zeros((), int)
    blank = light(NewtonState(start, at, start, scalar, scalar, scalar, whole, whole, whole, whole > 0))
    log = jax.tree.map(lambda leaf: jax.new_ref(jnp.zeros((capacity + 1, *leaf.shape), leaf.dtype)), blank)

    def watch(state: NewtonState) -> None:
        for rows, row in zip(jax.tree.leaves(log), jax.tree.leaves(light(state)), strict=True):
            rows[jnp.minimum(count[...], capacity)] = row
        count[...] += state.moved

    end = descend(problem, start, at, tol, limit, watch, _quasi(problem, start, at) if quasi else None)
    return end, jax.tree.map(lambda rows: rows[...], log), count[...]


def _quasi(problem: LinearProblem, start: Array, first: Evaluation) -> Callable[[Array], Evaluation]:
    """As `QuasiNewton`: an exact Hessian only where BFGS has foreseen the change in gradient badly."""
    memory = [jax.new_ref(value) for value in (start, first.gradient, first.hessian, jnp.zeros((), int))]

    def evaluate(point: Array) -> Evaluation:
        before, gradient, hessian, misses = (value[...] for value in memory)

        def updated() -> tuple[Evaluation, Array]:
            at = problem.evaluate(point, hessian=False)
            matrix, trusted = bfgs(hessian, point - before, at.gradient - gradient)
            return at._replace(hessian=matrix), trusted

        guess, trusted = jax.lax.cond(misses < MOST_MISSES, updated, lambda: (first, jnp.asarray(False)))
        at = jax.lax.cond(trusted, lambda: guess, lambda: problem.evaluate(point))
        for value, new in zip(memory, (point, at.gradient, at.hessian, misses + ~trusted), strict=True):
            value[...] = new
        return at

    return evaluate

"""The two loops that evaluate a method's trials: one on the host, one inside a JAX trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxreg import progress
from jaxreg.backend import Array, Integer
from jaxreg.solvers.base import RUNNING, Method, State

S = TypeVar("S", bound=State)
Watch = Callable[[Any], None]


def drive(
    method: Method, evaluate: Callable[[Array], Any], state: S, limit: Integer, watch: Watch | None = None
) -> S:
    """Step until the method stops or its count reaches `limit`, with the driver that suits the arrays."""
    if isinstance(state.trial, jax.Array):
        return in_trace(method, evaluate, state, limit, watch=watch)[0]
    return on_host(method, evaluate, state, limit, watch)


def on_host(method: Method, evaluate: Callable[[Array], Any], state: S, limit: int, watch: Watch | None) -> S:
    """A Python loop, so `evaluate` may read a stream or call BLAS. `watch` sees each new state."""
    while state.status == RUNNING and state.count < limit:
        state = method.step(state, evaluate(state.trial))
        progress.report("solving", int(state.count))
        if watch is not None:
            watch(state)
    return state


def in_trace(
    method: Method,
    evaluate: Callable[[Any], Any],
    state: S,
    limit: Integer,
    record: Callable[[S], Any] = lambda state: None,
    capacity: int = 0,
    watch: Watch | None = None,
) -> tuple[S, Any]:
    """One `lax.while_loop`. It also returns `record(state)` for each of up to `capacity` steps, stacked."""
    first = state.count
    log = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), record(state))

    def advance(carry: tuple[S, Any]) -> tuple[S, Any]:
        old, log = carry
        new = method.step(old, evaluate(old.trial))
        if watch is not None:
            watch(new)  # It is traced, so it can only write to a `jax.Ref`.
        return new, jax.tree.map(lambda rows, row: rows.at[old.count - first].set(row), log, record(new))

    return jax.lax.while_loop(
        lambda c: (c[0].status == RUNNING) & (c[0].count < limit), advance, (state, log)
    )

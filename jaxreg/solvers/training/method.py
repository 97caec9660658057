"""A training step as a `Method`, for the compiled loop that the first-order solvers use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array
from jaxreg.models import Parts
from jaxreg.solvers.base import DIVERGED, RUNNING
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.first_order.updates import optax_update
from jaxreg.solvers.training.feeds import MOST_STEPS, Feed
from jaxreg.solvers.training.loss import BatchLoss, Score


class Learner(NamedTuple):
    """All that a step changes."""

    parts: Parts
    memory: Any
    """The optimiser's state."""


class Clock(NamedTuple):
    """Where a stretch lies in the run. Each step's key comes from the seed and the step's number."""

    seed: Array
    first: Array
    """The number of steps before the stretch."""
    length: Array


class TrainingState(NamedTuple):
    learner: Learner
    score: Score
    status: Array
    count: Array  # type: ignore[assignment]
    """Of the steps in this stretch."""

    @property
    def trial(self) -> tuple[Learner, Array]:
        return self.learner, self.count


@dataclass(frozen=True)
class TrainingMethod:
    """It never looks back: keeping the last good parameters would cost a copy of them at each step."""

    loss: BatchLoss
    optimizer: Any
    feed: Feed
    clock: Clock

    def evaluate(self, trial: tuple[Learner, Array]) -> tuple[Learner, Score]:
        """The update too, since a line search needs the batch."""
        import optax

        ((trained, held), memory), index = trial
        key = jax.random.fold_in(jax.random.key(self.clock.seed), self.clock.first + index)

        def on_batch(fn: Callable[..., Any], trained: Any) -> Any:
            return self.feed.apply(lambda batch: fn(trained, held, batch, key), index)

        def value_fn(trained: Any) -> Array:
            return on_batch(self.loss.in_training, trained)[0]

        differentiated = jax.value_and_grad(self.loss.in_training, has_aux=True)
        (value, (score, new_held)), gradient = on_batch(differentiated, trained)
        gradient = jax.tree.map(jnp.conj, gradient)  # For a complex parameter, this is the way uphill.
        updates, memory = optax_update(self.optimizer, memory, trained, value, gradient, value_fn)
        return Learner(Parts(optax.apply_updates(trained, updates), new_held), memory), score

    def step(self, state: TrainingState, evaluation: tuple[Learner, Score]) -> TrainingState:
        learner, score = evaluation
        status = jnp.where(jnp.isfinite(score.value), RUNNING, DIVERGED).astype(state.status.dtype)
        return TrainingState(learner, score, status, state.count + 1)


def run_stretch(
    loss: BatchLoss, optimizer: Any, learner: Learner, feed: Feed, clock: Clock
) -> tuple[Learner, Score, Array]:
    """The learner after a stretch, each step's score, and whether the losses and parameters stayed finite."""
    method, zero = TrainingMethod(loss, optimizer, feed, clock), jnp.zeros((), clock.length.dtype)

    def aux(learner: Learner, feed: Feed) -> Any:
        parts, key = learner.parts, jax.random.key(0)
        return feed.apply(lambda batch: loss.in_training(*parts, batch, key)[1][0].aux, zero)

    shapes = jax.eval_shape(aux, learner, feed) if loss.has_aux else None
    blank = Score(jnp.zeros(()), jax.tree.map(jnp.zeros_like, shapes))
    first = TrainingState(learner, blank, zero + RUNNING, zero)
    last, scores = in_trace(
        method, method.evaluate, first, clock.length, lambda state: state.score, MOST_STEPS
    )
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(last.learner.parts.trained)]
    return last.learner, scores, (last.status == RUNNING) & jnp.stack(finite).all()

"""The step that gradient descent and optax share: keep the best point, test it, and let a rule move on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, select
from jaxreg.solvers.base import CONVERGED, DIVERGED, RUNNING
from jaxreg.solvers.first_order.scaled import ScaledObjective

NO_RISE = 1e-9
"""A value that rises by a smaller share may have done so by the rounding of a long sum."""
_TIED = 1e-14  # Values that differ by a smaller share do so by rounding alone.


class GradientEvaluation(NamedTuple):
    """The scaled objective at one point."""

    point: Array
    value: Array
    """With the nonsmooth term, unlike the gradient."""
    gradient: Array
    distance: Array


class UpdateRule(ABC):
    """How to move, given a gradient. A pytree."""

    @abstractmethod
    def init(self, scaled: ScaledObjective, point: Array) -> Any:
        """What the rule carries from step to step."""

    @abstractmethod
    def move(
        self, scaled: ScaledObjective, memory: Any, at: GradientEvaluation, value_fn: Callable[[Array], Array]
    ) -> tuple[Array, Any]:
        """The next point and memory. `at` and `value_fn` describe the current batch."""

    def judge(self, memory: Any, old: GradientEvaluation, new: GradientEvaluation) -> tuple[Array, Any]:
        """Whether to accept the trial, and the memory after that."""
        return jnp.asarray(True), memory

    def contractions(self, like: Any, curvatures: np.ndarray) -> np.ndarray | None:
        """On a quadratic, the factor by which a step shrinks the error at each curvature, if it is fixed.

        `like` has the structure of the parameters.
        """
        return None


class FirstOrderState(NamedTuple):
    at: GradientEvaluation
    best: GradientEvaluation
    trial: Array
    memory: Any
    status: Array
    count: Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batches:
    """Rows are drawn with replacement. All rows are read once every `per_step` batches."""

    size: int = field(metadata={"static": True})
    per_step: int = field(metadata={"static": True})
    n_rows: Array
    seed: Array


class FirstOrderMethod(NamedTuple):
    scaled: ScaledObjective
    rule: UpdateRule
    tol: Array
    batches: Batches | None

    def evaluate(self, point: Array) -> GradientEvaluation:
        scaled, params = self.scaled, self.scaled.params(point)
        (value, found), gradient = jax.value_and_grad(scaled.objective, has_aux=True)(params, None)
        value = value / scaled.unit
        if scaled.penalty is not None:
            value += scaled.penalty.nonsmooth_value(point)
        gradient = scaled.reparam.gradient_to_inner(gradient) / scaled.unit
        distance = scaled.distance(params, scaled.kkt_residual(point, gradient), found)
        return GradientEvaluation(point, value, gradient, distance)

    def init(self, point: Array) -> FirstOrderState:
        """A state whose first step, number 0, evaluates the start."""
        infinity = jnp.asarray(jnp.inf, point.dtype)
        nowhere = GradientEvaluation(point, infinity, 0 * point, infinity)
        memory = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.rule.init(self.scaled, point)
        )
        return FirstOrderState(
            nowhere, nowhere, point, memory, jnp.asarray(RUNNING, int), jnp.asarray(-1, int)
        )

    def step(self, state: FirstOrderState, new: GradientEvaluation) -> FirstOrderState:
        is_first = state.count < 0
        verdict = self.rule.judge(state.memory, state.at, new)
        accepted, memory = select(is_first, (True, state.memory), verdict)
        at, best = select(accepted, new, state.at), state.best
        ceiling = float(jnp.finfo(at.value.dtype).max) ** (1 / 3) * (1 + abs(best.value))
        is_sound = jnp.isfinite(at.value + at.gradient.sum()) & (is_first | (at.value < ceiling))
        passed = is_sound & (at.distance <= self.tol) & (self.tol > 0)
        # Near the optimum values differ by rounding alone, and the distance tells points apart.
        is_tied = abs(at.value - best.value) <= _TIED * abs(at.value)
        is_better = jnp.where(is_tied, at.distance < best.distance, at.value < best.value)
        is_better |= passed & (at.value <= best.value + NO_RISE * abs(best.value))
        best = select(is_first | (is_sound & is_better), at, best)
        status = jnp.where(passed, CONVERGED, jnp.where(is_sound, RUNNING, DIVERGED)).astype(int)
        trial, memory = self._move(memory, at, state.count + 1)
        memory = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), memory, state.memory)
        return FirstOrderState(at, best, trial, memory, status, state.count + 1)

    def _move(self, memory: Any, at: GradientEvaluation, count: Array) -> tuple[Array, Any]:
        scaled, batches = self.scaled, self.batches
        if batches is None:
            return self.rule.move(scaled, memory, at, scaled.value)

        def one_batch(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            key = jax.random.fold_in(jax.random.key(batches.seed), count * batches.per_step + index)
            rows = jax.random.randint(key, (batches.size,), 0, batches.n_rows)
            value, gradient = jax.value_and_grad(scaled.value)(carry[0], rows)
            here = GradientEvaluation(carry[0], value, gradient, at.distance)
            return self.rule.move(scaled, carry[1], here, lambda point: scaled.value(point, rows))

        return jax.lax.fori_loop(0, batches.per_step, one_batch, (at.point, memory))

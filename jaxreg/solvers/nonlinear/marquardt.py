"""Levenberg-Marquardt: Newton's step, damped in a metric that follows the Hessian's diagonal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, epsilon, namespace, select
from jaxreg.objectives import Evaluation
from jaxreg.solvers.base import CONVERGED, RUNNING
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState, is_finite
from jaxreg.solvers.nonlinear.gain_ratio import ACCURATE, MEASURABLE, nielsen_factor

FIRST_STEP = 30
"""The first step may be this many of Newton's typical ones long."""
_STALE = 4  # The factor by which the metric must exceed a parameter's curvature to have held it still.


@dataclass(frozen=True)
class MarquardtMethod(NewtonMethod):
    """The metric is diagonal, and `state.search` holds it. It remembers how much each parameter has mattered.

    Otherwise one whose effect fades would take ever longer steps, out to where it has none (Moré, 1978).
    """

    memory: float = 0.7
    """The share of the metric that is kept from one step downhill to the next."""
    proposes: bool = True
    """If not, it leaves the next trial to its caller."""

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        xp, scales = namespace(state.point), state.search
        is_lower = is_finite(new) & (new.value < state.at.value)
        scales = xp.where(is_lower, xp.maximum(self.memory * scales, _own(new, scales)), scales)
        return NewtonMethod.step(replace(self, metric=xp.diag(scales)), state._replace(search=scales), new)

    def init(self, point: Array, at: Evaluation, radius: Array) -> NewtonState:
        return super().init(point, at, radius)._replace(search=self.metric.diagonal())

    def accepted(self, state: NewtonState, new: Evaluation, damping: Array) -> NewtonState:
        """The damping follows the gain ratio. Where that is accurate, it fades with the gradient."""
        xp, eased = namespace(state.point), super().accepted(state, new, damping)
        predicted = (state.decrement + damping * (state.search * (state.trial - state.point) ** 2).sum()) / 2
        gain = xp.where(predicted > MEASURABLE * new.rounding, (state.at.value - new.value) / predicted, 1)
        cautious = damping * nielsen_factor(gain)
        return eased._replace(damping=xp.where(abs(gain - 1) < ACCURATE, eased.damping, cautious))

    def propose(self, state: NewtonState) -> NewtonState:
        """A test that passed only because the metric held a parameter still is taken again in a fresh one."""
        if not self.proposes:
            return state
        scales, at = self.metric.diagonal(), state.at
        proposed, own = super().propose(state), _own(at, scales)
        stiff = (state.damping + epsilon(own) ** 0.5 * at.curvature) * scales > _STALE * at.curvature * own
        stale = (proposed.status == CONVERGED) & (stiff & (scales > _STALE * own)).any()
        again = state._replace(trial=state.point, decrement=0 * at.value)
        return select(stale, again if state.search is None else again._replace(search=own), proposed)


class CompiledOnce(NamedTuple):
    """A method whose `begin` is the loop's first step, so that a trace holds one objective and one solve."""

    method: MarquardtMethod
    begin: Callable[[MarquardtMethod, Evaluation], NewtonState]

    def run(self, evaluate: Callable[[Array], Evaluation], start: Array, max_steps: Array) -> NewtonState:
        shapes = jax.eval_shape(lambda: self.begin(replace(self.method, proposes=False), evaluate(start)))
        blank = jax.tree.map(jnp.zeros_like, shapes)
        before = blank._replace(trial=start, status=blank.status + RUNNING, count=blank.count - 1)
        return drive(self, evaluate, before, max_steps)

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        deferred = replace(self.method, proposes=False)
        state = select(state.count < 0, self.begin(deferred, new), deferred.step(state, new))
        return replace(self.method, metric=jnp.diag(state.search)).propose(state)


def first_metric(point: Array, at: Evaluation, even: bool = False) -> Array:
    """A metric in which no parameter changes by many times its own size at first.

    With `even`, it makes all relative changes about equally dear, which suits a start that is far off.
    """
    xp = namespace(point)
    own = _own(at, xp.ones_like(point))
    effect = (own * point**2).mean() if even else (at.slope / at.curvature) ** 2
    floor = effect / point**2
    return xp.diag(xp.maximum(own, xp.where(xp.isfinite(floor), floor, 0)))


def _own(at: Evaluation, otherwise: Array) -> Array:
    """The Hessian's diagonal for each unit of the rows' curvature, where there is any."""
    xp = namespace(otherwise)
    own = abs(at.hessian.diagonal()) / at.curvature
    return xp.where(own > xp.finfo(own.dtype).tiny ** 0.75, own, otherwise)

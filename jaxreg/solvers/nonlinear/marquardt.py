"""Levenberg-Marquardt: Newton's step, damped in a metric that follows the Hessian's diagonal."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, epsilon, namespace, select
from jaxreg.objectives import Evaluation
from jaxreg.solvers.base import CONVERGED, RUNNING
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState, is_finite


@dataclass(frozen=True)
class MarquardtMethod(NewtonMethod):
    """The metric is diagonal, and `state.search` holds it. It remembers how much each parameter has mattered.

    Otherwise one whose effect fades would take ever longer steps, out to where it has none (Moré, 1978).
    """

    memory: float = 0.7
    """The share of the metric that is kept from one step downhill to the next."""

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        xp, lower = namespace(state.point), is_finite(new) & (new.value < state.at.value)
        scales = xp.where(
            lower, xp.maximum(self.memory * state.search, _own(new, state.search)), state.search
        )
        return NewtonMethod.step(replace(self, metric=xp.diag(scales)), state._replace(search=scales), new)

    def init(self, point: Array, at: Evaluation, reach: Array) -> NewtonState:
        return super().init(point, at, reach)._replace(search=self.metric.diagonal())

    def accepted(self, state: NewtonState, new: Evaluation, damping: Array) -> NewtonState:
        """The damping follows the share of the expected fall that came true (Nielsen, 1999)."""
        xp, eased = namespace(state.point), super().accepted(state, new, damping)
        expected = (state.decrement + damping * (state.search * (state.trial - state.point) ** 2).sum()) / 2
        gain = xp.where(expected > 100 * new.rounding, (state.at.value - new.value) / expected, 1)
        cautious = damping * xp.maximum(1 - (2 * xp.maximum(gain, 0) - 1) ** 3, 1 / 3)
        return eased._replace(damping=xp.where(abs(gain - 1) < 0.1, eased.damping, cautious))

    def propose(self, state: NewtonState) -> NewtonState:
        """A test that passed only because the metric held a parameter still is taken again in a fresh one."""
        scales, at = self.metric.diagonal(), state.at
        proposed, own = super().propose(state), _own(at, scales)
        stiff = (state.damping + epsilon(own) ** 0.5 * at.curvature) * scales > 4 * at.curvature * own
        stale = (proposed.status == CONVERGED) & (stiff & (scales > 4 * own)).any()
        again = state._replace(trial=state.point, decrement=0 * at.value)
        return select(stale, again if state.search is None else again._replace(search=own), proposed)


class _Deferred(MarquardtMethod):
    """Leaves the next trial for its caller to propose."""

    def propose(self, state: NewtonState) -> NewtonState:
        return state


def descend_in_trace(
    method: MarquardtMethod,
    evaluate: Callable[[Array], Evaluation],
    begin: Callable[[MarquardtMethod, Evaluation], NewtonState],
    start: Array,
    max_steps: Array,
) -> NewtonState:
    """The steps of `drivers.in_trace`, with `begin` as the loop's first turn.

    So the objective and the solve for a trial are compiled once, not twice.
    """
    deferred = _Deferred(**vars(method))

    def advance(state: NewtonState) -> NewtonState:
        new = evaluate(state.trial)
        state = select(state.count < 0, begin(deferred, new), deferred.step(state, new))
        return replace(method, metric=jnp.diag(state.search)).propose(state)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: begin(deferred, evaluate(start))))
    before = blank._replace(trial=start, status=blank.status + RUNNING, count=blank.count - 1)
    return jax.lax.while_loop(
        lambda state: (state.status == RUNNING) & (state.count < max_steps), advance, before
    )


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

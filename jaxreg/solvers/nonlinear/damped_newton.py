"""Newton's method for a user's function, to be compiled whole: damped, projected, and with backtracking.

The damping is Levenberg and Marquardt's, in the scales of the Hessian's diagonal, so units do not matter.
A step that leaves a curved valley gets a second-order correction, before it is cut back.
Bounds and l1 terms hold some parameters, and the others take Newton's step (Bertsekas, 1982).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Integer, Product, Scalar, epsilon, select
from jaxreg.objectives.derivatives import DENSE, box_of, least_sizes, rounding, sizes_with_start, squared_size
from jaxreg.objectives.differentiable import Smooth, linearized
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.newton_step import ARMIJO
from jaxreg.solvers.nonlinear.curvature import Formed, Unformed, work_left
from jaxreg.solvers.nonlinear.gain_ratio import ACCURATE, MEASURABLE, nielsen_factor
from jaxreg.solvers.nonlinear.trials import QuadraticModel

_FIRST_DAMPING = 1 / 30
_LEAST_CURVATURE = 1e-3  # Of slope over size: a parameter with less moves by some times its size at first.
_FASTEST_FADING = 0.01  # An accurate gain ratio multiplies the damping by the root of its miss, or by this.
_SLOPES_AGREE = 1e-3  # With the model, at both ends of a step whose values are all rounding.
_MOST_OVERSHOOT = 1.5  # In decrements, the change of slope over a step. On a parabola, 2 would gain nothing.
_ROUNDING_RISE = 1e6  # In decrements: the most that the value may then rise.
_LEAST_SHRINK, _MOST_SHRINK = 0.5, 0.1  # Of a rejected step.
_STAGNANT = 0.9  # Within rounding, a decrement that keeps this share of the last one ends the run.
_MOST_STALENESS = 1e12  # Of a scale over the diagonal entry, which may be zero.

_NEWTON, _CORRECTED, _SHORTENED = range(3)
"""The kinds of trial, in the order in which they are made."""


class DampedNewtonState(NamedTuple):
    point: Array
    value: Scalar
    gradient: Array
    """Of the smooth terms."""
    trial: Array
    slope: Scalar
    curvature: Scalar
    """The model predicts that the trial changes the value by `slope + curvature / 2`."""
    scales: Array
    damping: Scalar
    kind: Integer
    """Of the trial."""
    fallback: Array
    damping_if_corrected: Scalar
    """For a corrected trial, the shorter one to try if it fails, and the damping to keep if it does not."""
    is_last: Array
    """Whether the step to the trial is negligible. It is taken, since it doubles the digits."""
    work: Integer
    status: Integer
    count: Integer  # type: ignore[assignment]
    """Of trials, without the start."""
    moves: Integer
    """Of those that were accepted."""

    @classmethod
    def before(cls, start: Array) -> "DampedNewtonState":
        """The state whose trial is the start, so that one compiled evaluation serves all."""
        zeros = np.zeros(start.shape, start.dtype)
        zero, none = np.dtype(start.dtype).type(0), np.int32(0)
        return cls(
            point=start,
            value=zero + np.inf,
            gradient=zeros,
            trial=start,
            slope=zero,
            curvature=zero,
            scales=zeros,
            damping=zero + _FIRST_DAMPING,
            kind=none + _SHORTENED,
            fallback=start,
            damping_if_corrected=zero,
            is_last=np.False_,
            work=none,
            status=none + RUNNING,
            count=none - 1,
            moves=none - 1,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DampedNewton:
    """Minimises `function + penalty`. Its trials are all within the penalty's bounds."""

    function: Smooth
    penalty: Regularizer | None
    start: Array
    tol: Scalar
    """A bound on Newton's step, as a share of the parameters."""

    def run(
        self, state: DampedNewtonState, limit: Integer, capacity: int = 0
    ) -> tuple[DampedNewtonState, Array]:
        """Step until the count reaches `limit`. It also returns a row for each move, up to `capacity`.

        A row holds the point, the KKT residual and the value.
        """
        first = state.moves + 1

        def goes_on(carry: tuple[DampedNewtonState, Array]) -> Array:
            return (carry[0].status == RUNNING) & (carry[0].count < limit)

        def advance(carry: tuple[DampedNewtonState, Array]) -> tuple[DampedNewtonState, Array]:
            new, log = self._step(carry[0]), carry[1]
            if capacity:
                row = jnp.concatenate([new.point, self._residual(new), jnp.atleast_1d(new.value)])
                log = jax.lax.dynamic_update_index_in_dim(log, row, jnp.maximum(new.moves - first, 0), 0)
            return new, log

        log: Array = jnp.zeros((capacity, 2 * len(self.start) + 1), self.start.dtype)
        return jax.lax.while_loop(goes_on, advance, (state, log))

    def evaluate(self, point: Array) -> tuple[Scalar, Array, Product]:
        """The whole value, and the derivatives of the smooth terms."""
        penalty = self.penalty
        value, gradient, times = linearized(self.function, point, box_of(penalty), least_sizes(self.start))
        if penalty is None:
            return value, gradient, times
        ridge = penalty.curvature
        return value + penalty.value(point), gradient + ridge * point, lambda v: times(v) + ridge * v

    def _step(self, state: DampedNewtonState) -> DampedNewtonState:
        """Judge the trial, and make the next from the derivatives there."""
        value, gradient, times = self.evaluate(state.trial)
        at_trial = state._replace(point=state.trial, value=value, gradient=gradient, moves=state.moves + 1)
        noise = rounding(state.trial, value, gradient)
        is_accepted, damping = _judged(state, at_trial, noise)
        new = select(is_accepted, at_trial._replace(damping=damping), self._shortened(state, value))
        is_over = state.is_last | ((state.moves < 0) & ~is_accepted) | ~(new.slope <= 0)
        status = jnp.where(is_over, jnp.where(state.is_last, CONVERGED, STALLED), RUNNING)
        new = new._replace(status=status.astype(np.int32), count=state.count + 1)

        # One search serves both: Newton's step from an accepted trial, and the correction of a rejected one.
        is_measurable = jnp.isfinite(value + gradient.sum()) & (-state.slope > MEASURABLE * noise)
        may_correct = ~is_accepted & (state.kind == _NEWTON) & is_measurable
        is_due = (is_accepted | may_correct) & ~is_over
        proposed = self._proposed(at_trial._replace(damping=new.damping), times, is_due, noise)
        corrected = new._replace(
            trial=proposed.trial,
            kind=new.kind * 0 + _CORRECTED,
            fallback=new.trial,
            damping_if_corrected=state.damping,
        )
        proposed = proposed._replace(status=new.status, count=new.count)
        return select(is_due, select(is_accepted, proposed, corrected), new)

    def _shortened(self, state: DampedNewtonState, value: Scalar) -> DampedNewtonState:
        """A shorter trial on the same line, by a parabola, and the damping that would have led to it."""
        move, rise = state.trial - state.point, value - state.value
        share = jnp.fmax(jnp.fmin(state.slope / (state.slope - rise) / 2, _LEAST_SHRINK), _MOST_SHRINK)
        share = jnp.where(jnp.isfinite(rise), share, _MOST_SHRINK)
        trial = state.point + share * move
        is_visible = share * abs(move) > epsilon(move) * (abs(state.point) + self.tol * abs(self.start))
        shortened = state._replace(
            trial=trial if self.penalty is None else self.penalty.clip(trial),
            slope=share * state.slope,
            curvature=share**2 * state.curvature,
            damping=state.damping - state.slope / (state.scales @ move**2) * (1 / share - 1),
            is_last=~is_visible.any(),
        )
        shortened = select(state.kind == _CORRECTED, state._replace(trial=state.fallback), shortened)
        return shortened._replace(kind=state.kind * 0 + _SHORTENED)

    def _proposed(
        self, state: DampedNewtonState, times: Product, is_due: Array, noise: Scalar
    ) -> DampedNewtonState:
        """The state with Newton's trial from its point. Unless that `is_due`, little work is done."""
        point, residual = state.point, self._residual(state)
        is_formed = len(point) <= DENSE or not (self.penalty is None or self.penalty.piecewise_linear)
        hessian = Formed.of(times, point, self.function.footprint) if is_formed else Unformed(times)
        diagonal = hessian.diagonal(jnp.where(is_due, state.scales, 1), is_due * state.work)
        least = (state.moves == 0) * _LEAST_CURVATURE * abs(residual) / jnp.maximum(abs(point), 1)
        scales = hessian.scales(state.scales, jnp.maximum(diagonal, least))
        scales = jnp.where(scales > jnp.finfo(point.dtype).tiny ** 0.75, scales, state.scales)
        scales = jnp.where(scales > 0, scales, 1)
        model = QuadraticModel(point, state.value, state.gradient, residual, hessian, scales, self.penalty)
        found = model.trial(state.damping, is_due)

        # Damping shortens a step, most of all where a scale is out of date.
        staleness = jnp.fmin(scales / diagonal, _MOST_STALENESS).max()
        decrement = -found.slope * (1 + found.damping * staleness)
        size = squared_size(sizes_with_start(point, self.start), state.value, diagonal)
        is_stagnant = (decrement <= noise) & (found.slope <= _STAGNANT * state.slope) & (state.moves > 0)
        return state._replace(
            trial=jnp.where(found.is_found, found.point, point),
            slope=found.slope,
            curvature=found.curvature,
            scales=scales,
            damping=found.damping,
            kind=state.kind * 0 + _NEWTON,
            is_last=(decrement <= self.tol**2 * size) | is_stagnant | ~found.is_found,
            work=work_left(state.work) + found.work,
        )

    def _residual(self, state: DampedNewtonState) -> Array:
        if self.penalty is None:
            return state.gradient
        return self.penalty.kkt_residual(state.point, state.gradient)


def _judged(old: DampedNewtonState, new: DampedNewtonState, noise: Scalar) -> tuple[Array, Scalar]:
    """Whether to accept the trial, and the damping to go on with if so."""
    rise = new.value - old.value
    slope_change = (new.gradient - old.gradient) @ (new.point - old.point)
    predicted, decrement = -old.slope - old.curvature / 2, -old.slope
    # Where the values tie, the slopes at both ends show that the step did not overshoot.
    is_tied = (rise <= noise) & (slope_change <= _MOST_OVERSHOOT * decrement)
    # Values can be all rounding, as in log(cosh(tiny)). A model that is true at both ends needs none.
    is_model_exact = abs(slope_change - old.curvature) < _SLOPES_AGREE * old.curvature
    is_lower = (
        (rise <= -ARMIJO * predicted) | is_tied | (is_model_exact & (rise <= _ROUNDING_RISE * decrement))
    )
    # A corrected trial must do as well as the shorter one promises.
    is_lower = jnp.where(old.kind == _CORRECTED, rise <= -predicted, is_lower)

    gain = jnp.where((predicted > MEASURABLE * noise) & ~is_model_exact, -rise / predicted, 1)
    fading = jnp.maximum(abs(gain - 1) ** 0.5, _FASTEST_FADING)
    factor = jnp.where(abs(gain - 1) < ACCURATE, fading, nielsen_factor(gain))
    damping = old.damping * jnp.where(old.kind == _NEWTON, factor, 1)
    damping = jnp.where(old.kind == _CORRECTED, old.damping_if_corrected / 3, damping)
    return is_lower & jnp.isfinite(new.value + slope_change), damping

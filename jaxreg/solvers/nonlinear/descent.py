"""Newton's method for a user's function, to be compiled whole: damped, projected, and with backtracking.

The damping is Levenberg and Marquardt's, in the scales of the Hessian's diagonal, so units do not matter.
Bounds and l1 terms hold some parameters, and the others take Newton's step (Bertsekas, 1982).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Integer, Scalar, epsilon, select
from jaxreg.objectives.derivatives import DENSE, least_sizes, rounding
from jaxreg.objectives.differentiable import Product, Smooth, linearized
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.newton_step import ARMIJO
from jaxreg.solvers.nonlinear.curvature import Formed, Unformed, work_left
from jaxreg.solvers.nonlinear.trials import Model

_FIRST_DAMPING = 1 / 30
_LEAST_CURVATURE = 1e-3  # Of slope over size: a parameter with less moves by some times its size at first.
_MEASURABLE = 100  # In roundings: a smaller predicted decrease says nothing of the model.
_ACCURATE, _FASTEST_FADING = (
    0.1,
    0.01,
)  # A gain ratio this near 1 multiplies the damping by the root of its miss.
_SLOPES_AGREE = 1e-3  # With the model, at both ends of a step whose values are all rounding.
_ROUNDING_RISE = 1e6  # In decrements: the most that the value may then rise.
_LEAST_SHRINK, _MOST_SHRINK = 0.5, 0.1  # Of a rejected step.
_STAGNANT = 0.9  # Within rounding, a decrement that keeps this share of the last one ends the run.
_START_SHARE = 1e-3  # A parameter that nears zero keeps this much of its first size,
_VALUE_SHARE = 1e-6  # and a point next to zero gets its scale from this much of the value.
_MOST_STALENESS = 1e12  # Of a scale over the diagonal entry, which may be zero.


class State(NamedTuple):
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
    is_whole: Array
    """Whether the trial is Newton's, and not one that was cut back."""
    is_last: Array
    """Whether the step to the trial is negligible. It is taken, since it doubles the digits."""
    work: Integer
    status: Integer
    count: Integer  # type: ignore[assignment]
    """Of trials, without the start."""
    moves: Integer
    """Of those that were accepted."""

    @classmethod
    def before(cls, start: Array) -> "State":
        """The state whose trial is the start, so that one compiled evaluation serves all."""
        zeros, zero, none = np.zeros(start.shape, start.dtype), np.dtype(start.dtype).type(0), np.int32(0)
        damping, no = zero + _FIRST_DAMPING, np.False_
        return cls(
            start,
            zero + np.inf,
            zeros,
            start,
            zero,
            zero,
            zeros,
            damping,
            no,
            no,
            none,
            none,
            none - 1,
            none - 1,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Descent:
    """Minimises `function + penalty`. Its trials are all within the penalty's bounds."""

    function: Smooth
    penalty: Regularizer | None
    start: Array
    tol: Scalar
    """A bound on Newton's step, as a share of the parameters."""

    def run(self, state: State, limit: Integer, capacity: int = 0) -> tuple[State, Array]:
        """Step until the count reaches `limit`. It also returns a row for each move, up to `capacity`.

        A row holds the point, the KKT residual and the value.
        """
        first = state.moves + 1

        def goes_on(carry: tuple[State, Array]) -> Array:
            return (carry[0].status == RUNNING) & (carry[0].count < limit)

        def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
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
        box = (-np.inf, np.inf) if penalty is None else (penalty.low, penalty.high)
        value, gradient, times = linearized(self.function, point, box, least_sizes(self.start))
        if penalty is None:
            return value, gradient, times
        ridge = penalty.curvature
        return value + penalty.value(point), gradient + ridge * point, lambda v: times(v) + ridge * v

    def _step(self, state: State) -> State:
        value, gradient, times = self.evaluate(state.trial)
        move, rise = state.trial - state.point, value - state.value
        slope_change, noise = (gradient - state.gradient) @ move, rounding(state.trial, value, gradient)
        predicted, decrement = -state.slope - state.curvature / 2, -state.slope
        # Where the values tie, the slopes at both ends show that the step did not overshoot.
        is_tied = (rise <= noise) & (slope_change <= 1.5 * decrement)
        # Values can be all rounding, as in log(cosh(tiny)). A model that is true at both ends needs none.
        is_true = abs(slope_change - state.curvature) < _SLOPES_AGREE * state.curvature
        is_lower = (rise <= -ARMIJO * predicted) | is_tied | (is_true & (rise <= _ROUNDING_RISE * decrement))
        is_accepted = is_lower & jnp.isfinite(value + slope_change)

        # The damping follows the gain ratio, actual over predicted decrease (Nielsen, 1999).
        gain = jnp.where((predicted > _MEASURABLE * noise) & ~is_true, -rise / predicted, 1)
        factor = jnp.maximum(1 - (2 * jnp.maximum(gain, 0) - 1) ** 3, 1 / 3)
        factor = jnp.where(
            abs(gain - 1) < _ACCURATE, jnp.maximum(abs(gain - 1) ** 0.5, _FASTEST_FADING), factor
        )
        damping = state.damping * jnp.where(state.is_whole, factor, 1)
        moved = state._replace(
            point=state.trial, value=value, gradient=gradient, damping=damping, moves=state.moves + 1
        )
        new = select(is_accepted, moved, self._shortened(state, rise))
        is_over = state.is_last | (state.moves < 0) & ~is_accepted | ~(new.slope <= 0)
        status = jnp.where(is_over, jnp.where(state.is_last, CONVERGED, STALLED), RUNNING)
        new = new._replace(status=status.astype(np.int32), count=state.count + 1)
        return self._proposed(new, times, is_accepted & ~is_over, noise)

    def _shortened(self, state: State, rise: Scalar) -> State:
        """A shorter trial on the same line, by a parabola, and the damping that would have led to it."""
        move = state.trial - state.point
        share = jnp.fmax(jnp.fmin(state.slope / (state.slope - rise) / 2, _LEAST_SHRINK), _MOST_SHRINK)
        share = jnp.where(jnp.isfinite(rise), share, _MOST_SHRINK)
        trial = state.point + share * move
        if self.penalty is not None:
            trial = jnp.clip(trial, self.penalty.low, self.penalty.high)
        return state._replace(
            trial=trial,
            slope=share * state.slope,
            curvature=share**2 * state.curvature,
            damping=state.damping - state.slope / (state.scales @ move**2) * (1 / share - 1),
            is_whole=state.is_whole & False,
            is_last=~(
                share * abs(move) > epsilon(move) * jnp.hypot(state.point, self.tol * self.start)
            ).any(),
        )

    def _proposed(self, state: State, times: Product, is_due: Array, noise: Scalar) -> State:
        """If `is_due`, the state with Newton's trial from its point."""
        point, residual = state.point, self._residual(state)
        is_formed = len(point) <= DENSE or not (self.penalty is None or self.penalty.piecewise_linear)
        hessian = Formed.of(times, point, self.function.footprint) if is_formed else Unformed(times)
        diagonal = hessian.diagonal(jnp.where(is_due, state.scales, 1), is_due * state.work)
        least = (state.moves == 0) * _LEAST_CURVATURE * abs(residual) / jnp.maximum(abs(point), 1)
        scales = hessian.scales(state.scales, jnp.maximum(diagonal, least))
        scales = jnp.where(scales > jnp.finfo(point.dtype).tiny ** 0.75, scales, state.scales)
        scales = jnp.where(scales > 0, scales, 1)
        model = Model(point, state.value, state.gradient, residual, hessian, scales, self.penalty)
        found = model.trial(state.damping, is_due)

        # Damping shortens a step, most of all where a scale is out of date.
        staleness = jnp.fmin(scales / diagonal, _MOST_STALENESS).max()
        decrement = -found.slope * (1 + found.damping * staleness)
        size = diagonal @ (point**2 + (_START_SHARE * self.start) ** 2) + _VALUE_SHARE * abs(state.value)
        is_stagnant = (decrement <= noise) & (found.slope <= _STAGNANT * state.slope) & (state.moves > 0)
        proposed = state._replace(
            trial=jnp.where(found.is_found, found.point, point),
            slope=found.slope,
            curvature=found.curvature,
            damping=found.damping,
            is_whole=is_due,
            is_last=(decrement <= self.tol**2 * size) | is_stagnant | ~found.is_found,
            scales=scales,
            work=work_left(state.work) + found.work,
        )
        return select(is_due, proposed, state)

    def _residual(self, state: State) -> Array:
        if self.penalty is None:
            return state.gradient
        return self.penalty.kkt_residual(state.point, state.gradient)

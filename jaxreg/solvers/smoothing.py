"""Newton's method on secant derivatives, with a line search that needs slopes alone.

The smoothed loss has no values to compare, and is straight between its narrow bends. So a step that
overshoots is cut back to where the slope along it is zero, which lands on the next bend.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxreg.backend import Array, Scalar, cond, namespace, select
from jaxreg.objectives import Evaluation
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState, is_finite

# The Wolfe conditions on a trial's slope, as shares of the first: how much may be left, or be uphill.
_LEFT_DOWNHILL, _TURNED_UPHILL = 0.5, 0.1
_CLOSED = 1e-3  # A bracket this narrow, beside its length, holds a bend.
_UNCHECKED = 0.01  # In widths, a last step that is sure to cross next to no bend.


class Bracket(NamedTuple):
    """The trial is `point + length * move`. The slope changes sign between `low` and `high`."""

    move: Array
    length: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class SecantMethod(NewtonMethod):
    width: Scalar = 0.0

    def init(self, point: Array, at: Evaluation, radius: Scalar) -> NewtonState:
        return _opened(super().init(point, at, radius))

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        old, (move, length, low, high) = state.at, state.search
        slope, first = self._slope(state.trial, new, move, -1), self._slope(state.point, old, move, 1)
        # No convex loss can rise by more than this where its smoothed form falls.
        is_sound = is_finite(new) & (new.value - old.value <= 2 * self.width * old.slope + old.rounding)
        is_past = ~is_sound | (slope > -_TURNED_UPHILL * first)
        low, high = select(is_past, (low, length), (length, high))
        is_far_enough = (slope >= _LEFT_DOWNHILL * first) | (length == 1) | (high - low < _CLOSED * high)

        def advance() -> NewtonState:
            shortfall = state.decrement / (move @ self.metric @ move) * (1 / length - 1)
            return _opened(self.propose(self.accepted(state, new, state.damping + shortfall / 3)))

        def cut_back() -> NewtonState:
            root = length - slope / (move @ new.hessian @ move)
            bisected = select(low > 0, (low + high) / 2, high / 4)
            shorter = select(is_sound & (root > low) & (root < high), root, bisected)
            trial = state.point + shorter * move
            rejected = self.rejected(state, hopeless=(trial == state.trial).all())
            return rejected._replace(trial=trial, search=Bracket(move, shorter, low, high))

        return cond(~is_past & is_far_enough, advance, cut_back)

    def longest_unchecked(self, at: Evaluation) -> Scalar:
        return _UNCHECKED * self.width

    def _slope(self, point: Array, at: Evaluation, move: Array, side: int) -> Array:
        """The objective's slope along `move`, just after the point (`side` 1) or just before it (-1)."""
        if self.penalty is None:
            return at.gradient @ move
        return (at.gradient + self.penalty.nonsmooth_gradient(point, side * move)) @ move


def _opened(state: NewtonState) -> NewtonState:
    zero = namespace(state.point).zeros((), state.point.dtype)
    return state._replace(search=Bracket(state.trial - state.point, zero + 1, zero, zero + 1))

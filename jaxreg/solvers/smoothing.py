"""Newton's method on secant derivatives, with a line search that needs slopes alone.

The smoothed loss has no values to compare, and is straight between its narrow bends. So a step that
overshoots is cut back to where the slope along it is zero, which lands on the next bend.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxreg.backend import Array, cond, namespace, select
from jaxreg.objectives import Evaluation
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState, is_finite


class Bracket(NamedTuple):
    """The trial is `point + length * move`. The slope changes sign between `low` and `high`."""

    move: Array
    length: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class SecantMethod(NewtonMethod):
    width: Array = 0.0

    def init(self, point: Array, at: Evaluation, reach: Array) -> NewtonState:
        return _opened(super().init(point, at, reach))

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        xp, old, (move, length, low, high) = namespace(state.point), state.at, state.search
        slope, first = self._slope(state.trial, new, move, -1), self._slope(state.point, old, move, 1)
        # No convex loss can rise by more than this where its smoothed form falls.
        sound = is_finite(new) & (new.value - old.value <= 2 * self.width * old.slope + old.rounding)
        past = ~sound | (slope > -0.1 * first)
        low, high = select(past, (low, length), (length, high))
        accepted = ~past & ((slope >= 0.5 * first) | (length == 1) | (high - low < 1e-3 * high))

        def advance() -> NewtonState:
            shortfall = state.decrement / (move @ self.metric @ move) * (1 / length - 1)
            return _opened(self.propose(self.accepted(state, new, state.damping + shortfall / 3)))

        def cut_back() -> NewtonState:
            root = length - slope / (move @ new.hessian @ move)
            halved = select(low > 0, (low + high) / 2, high / 4)
            shorter = select(sound & (root > low) & (root < high), root, halved)
            trial = state.point + shorter * move
            stuck = xp.all(trial == state.trial)
            return self.rejected(state, stuck)._replace(trial=trial, search=Bracket(move, shorter, low, high))

        return cond(accepted, advance, cut_back)

    def longest_unchecked(self, at: Evaluation) -> Array:
        return self.width / 100

    def _slope(self, point: Array, at: Evaluation, move: Array, side: int) -> Array:
        """The objective's slope along `move`, just after the point (`side` 1) or just before it (-1)."""
        if self.penalty is None:
            return at.gradient @ move
        return (at.gradient + self.penalty.nonsmooth_gradient(point, side * move)) @ move


def _opened(state: NewtonState) -> NewtonState:
    zero = namespace(state.point).zeros((), state.point.dtype)
    return state._replace(search=Bracket(state.trial - state.point, zero + 1, zero, zero + 1))

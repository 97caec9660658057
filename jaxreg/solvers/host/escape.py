"""Prove that an objective has no minimum, by finding a direction along which it falls for ever.

A small gradient proves nothing here: on separated classes it tends to zero. What gives such data away is that
Newton's method slows to a constant rate, and its step then points along the way out. That step is only a
suspect. It is made exact, so that it moves no row whose loss would rise, and confirmed far along the ray.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.rank import least_move
from jaxreg.losses import Loss
from jaxreg.problem import Problem
from jaxreg.problem.derivatives import row_terms
from jaxreg.problem.start import starts
from jaxreg.problem.stillness import still_directions
from jaxreg.rows import Block, thrifty
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton import NewtonState

_LEAST_SHARE = 1e-8  # Of the largest change in a prediction. Directions are exact to about 1e-11.
_NOISE_MARGIN = 100  # Rows that a direction holds still may move by several times their columns' noise.
_CLEAR_CHANGE = 1e-6  # Along a unit direction, such a change counts however noisy the columns are.


class EscapeError(Exception):
    """Carries a confirmed direction, in the coordinates of the problem that the user posed."""

    def __init__(self, direction: np.ndarray, unbounded: bool = False) -> None:
        self.direction, self.unbounded = direction, unbounded


@dataclass(frozen=True)
class Lookout:
    """Checks suspects on the original columns, whose exact ties a change of basis would blur."""

    original: Problem | None = None
    lift: Callable[[np.ndarray], np.ndarray] = lambda point: point

    def through(self, problem: Problem, lift: Callable[[np.ndarray], np.ndarray]) -> "Lookout":
        """The lookout for a derived problem, whose points `lift` takes to `problem`."""
        return Lookout(self.original or problem, lambda point: self.lift(lift(point)))

    def check(self, problem: Problem, point: np.ndarray, step: np.ndarray) -> None:
        """Raise `EscapeError` if the objective falls for ever along a direction near `step`."""
        if problem.loss.family.attained or not np.all(np.isfinite(step)):
            return
        here = self.lift(point)
        original, step = self.original or problem, self.lift(point + step) - here
        # A built-in loss is bounded below on the targets that it accepts.
        if problem.loss.is_custom and (direction := _unbounded(original, step)) is not None:
            raise EscapeError(direction, unbounded=True)
        # Of many columns a few are usually to blame, such as levels without an event, and cost little to try.
        prominent = (abs(step) > 0.01 * abs(step).max()) | (np.arange(len(step)) < original.frame.intercept)
        for among in ([prominent] if 10 * prominent.sum() < len(step) else []) + [True]:
            if (direction := _confirmed(original, here, step, among)) is not None:
                raise EscapeError(direction)

    def watcher(self, problem: Problem, also: Watch | None = None) -> Watch:
        """A watch that checks the steps of a run that converges slowly, or leaves the data behind."""
        previous, due, distant = np.inf, None, 1e4 * extent(problem)

        def usual() -> float:
            at = problem.evaluate(starts(problem)[0], hessian=False)
            return abs(at.value) + at.slope * extent(problem)

        def watch(state: NewtonState) -> None:
            nonlocal previous, due, distant
            if also is not None:
                also(state)
            if state.moved and state.at.size > distant:
                distant = 1e3 * state.at.size
                self.check(problem, state.point, state.point)
                # Along the edge of the cone of such rays none can be confirmed, but the value gives it away.
                if state.at.value < 0 and not problem.penalty.l2.any() and state.at.value < -1e8 * usual():
                    raise EscapeError(self.lift(state.point), unbounded=True)
            if state.moved:
                due = 1e-2 * state.decrement if due is None else due
                if 0.1 * previous < state.decrement < due:
                    due = 0.05 * state.decrement
                    self.check(problem, state.point, state.trial - state.point)
                previous = state.decrement

        return watch


def extent(problem: Problem) -> float:
    """A size that no ordinary prediction far exceeds."""
    survey = problem.columns.survey
    return 1 + max(-survey.lowest, survey.highest) + problem.magnitude(np.zeros(0))


def least_change(problem: Problem, direction: np.ndarray) -> float:
    """Along this direction, a smaller change in a prediction is rounding.

    The direction's length is no guide: on nearly dependent columns a long one moves the predictions little.
    """

    @thrifty
    def largest(block: Block) -> float:
        return abs(problem.frame.predict(block._replace(offset=None), direction)).max()

    rounding = _NOISE_MARGIN * problem.columns.noise @ abs(direction[problem.frame.intercept :])
    least = max(_LEAST_SHARE * problem.rows.reduce(largest, merge=max), rounding)
    return min(least, _CLEAR_CHANGE * float(np.linalg.norm(direction)))


def _unbounded(problem: Problem, step: np.ndarray) -> np.ndarray | None:
    """The direction, if the objective still falls at a steady rate far beyond every target."""
    l1, l2, low, high = problem.penalty
    step = np.where((l2 > 0) | np.isfinite(np.where(step > 0, high, low)), 0, step)
    if not step.any():
        return None
    step = step / np.linalg.norm(step)

    def rates(block: Block) -> np.ndarray:
        change = problem.frame.predict(block._replace(offset=None), step)
        ends = [np.sign(change) * far * extent(problem) for far in (1e9, 1e12)]
        return np.array([block.weights @ (row_terms(problem.loss, end, block.y)[1] * change) for end in ends])

    nearer, farther = problem.rows.reduce(rates) / problem.weight + l1 @ abs(step)
    steepness = problem.evaluate(0 * step, hessian=False).slope
    return step if farther <= nearer / 2 < -1e-6 * steepness else None


def _confirmed(problem: Problem, point: np.ndarray, step: np.ndarray, among: Array) -> np.ndarray | None:
    frame, penalty, skip = problem.frame, problem.penalty, int(problem.frame.intercept)
    free = (penalty.l1 == 0) & (penalty.l2 == 0) & among
    far = 1e4 * (1 + np.sqrt(step @ step)) + 10 * problem.magnitude(point)
    tried: list[np.ndarray] = []

    def moves(block: Block, direction: np.ndarray) -> np.ndarray:
        return frame.predict(block._replace(offset=None), direction)

    def may_move(block: Block) -> np.ndarray:
        """The rows whose loss never rises along any direction tried."""
        here, signs = frame.predict(block, point), np.sign([moves(block, direction) for direction in tried])
        slopes = [
            row_terms(problem.loss, p, block.y)[1]
            for p in (here, here + (far + 10 * abs(here)) * signs[0], 0 * here + 1e-3)
        ]
        # A formula that was not written for its tails leaves rounding in their slopes.
        noise = 1e-14 * np.nan_to_num(np.abs(slopes[2]), posinf=0) * problem.loss.is_custom
        return np.all(signs == signs[0], axis=0) & (np.maximum(*(s * signs[0] for s in slopes[:2])) <= noise)

    def has_witness(block: Block) -> bool:
        change = moves(block, step) * may_move(block)
        rows = np.argsort(-np.abs(change))[:64]
        rows = rows[np.abs(change[rows]) > least]
        here = frame.predict(block, point)[rows]
        return len(rows) > 0 and _never_settles(problem.loss, here, block.y[rows], np.sign(change[rows]), far)

    # A coefficient can escape only on a side where it has no bound.
    low, high = (np.where(np.isfinite(end), 0, end) for end in (penalty.low, penalty.high))
    free &= low < high
    for number in range(12):
        free &= (low <= step) & (step <= high) if number else True
        step = np.where(free, step, 0)
        if not step.any():
            return None
        tried.append(step)
        basis = still_directions(problem, lambda block: ~may_move(block), np.flatnonzero(free[skip:]))
        if basis is None:
            if np.all((low <= step) & (step <= high)):
                break
            continue
        if not len(basis):
            return None
        exact = np.linalg.lstsq(basis.T, step)[0] @ basis
        if np.any(exact < low - 1e-9 * abs(exact).max()) or np.any(exact > high + 1e-9 * abs(exact).max()):
            exact += least_move(np.linalg.qr(basis.T)[0], low - exact, high - exact)
        if np.linalg.norm(exact) < 0.01 * np.linalg.norm(step):
            return None
        if len(tried) > 1 and np.linalg.norm(exact - step) <= 1e-11 * np.linalg.norm(step):
            break
        step = exact
    else:
        return None
    least = least_change(problem, tried[0])
    return step if problem.rows.reduce(has_witness, merge=max) else None


def _never_settles(loss: Loss, here: np.ndarray, y: np.ndarray, signs: np.ndarray, far: float) -> bool:
    """Whether some row's loss falls for ever in its direction, unlike a hinge, which has a floor."""
    reach, faint = far + 10 * abs(here), 1e-6 * abs(row_terms(loss, 0 * here + 1e-3, y)[1])
    steep, end = here - reach * signs, here + reach * signs
    last_values, last_slopes, _ = row_terms(loss, end, y)
    level = end
    for _ in range(60):
        middle = (steep + level) / 2
        is_level = row_terms(loss, middle, y)[1] * signs > -faint
        steep, level = np.where(is_level, steep, middle), np.where(is_level, middle, level)
    # Where the slope has become faint, a floor would be at most a few Newton steps away.
    values, slopes, curvatures = row_terms(loss, steep, y)
    onward = row_terms(loss, steep + signs * np.fmin(6 * abs(slopes / curvatures), reach), y)[1]
    return bool(np.any((last_slopes * signs < -faint) | ((onward * signs < 0) & (last_values < values))))

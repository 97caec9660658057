"""Prove that an objective of one predictor has no minimum, by finding a direction of recession.

On separated classes Newton's method slows to a constant rate, and its step then points along such a
direction. That step is only a suspect. It is projected on the null space of the rows whose loss would rise
along it, and confirmed far along the ray.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.linalg.rank import least_move
from jaxreg.losses.base import Loss
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.null_space import held_null_space
from jaxreg.objectives.start import extent, starts
from jaxreg.rows import Block, sparse_safe
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton_step import NewtonState

_LEAST_SHARE = 1e-8  # Of the largest change in a prediction. Directions are exact to about 1e-11.
_NOISE_MARGIN = 100  # Rows that a direction holds still may move by several times their columns' noise.
_CLEAR_CHANGE = 1e-6  # Along a unit direction, such a change counts however noisy the columns are.
_PROMINENT = 0.01  # Of a step's largest entry. What a projection leaves of a real direction is more, too.
_EXACT = 1e-11  # A projection that moves a direction by a smaller share has settled.
_MOST_PROJECTIONS = 12
_FAR = 1e4  # In steps, or in the size of an ordinary prediction.
_TAILS = 1e9, 1e12  # Two places, beyond any target, at which the rate of fall is compared.
_NEAR_ZERO = 1e-3  # A prediction at which a loss has an ordinary slope, and no kink.
_LEVEL = 1e-6  # Of that ordinary slope.
_TAIL_ROUNDING = 1e-14  # Likewise: what a formula that was not written for its tails leaves in their slopes.
_MOST_WITNESSES = 64  # Rows of a block.
_HALVINGS = 60  # Of a bisection: enough to reach rounding.
_FLOOR_STEPS = 6  # Once a row's slope is slight, a floor would be within so many of Newton's steps.
_FEW = 0.1  # The share of the parameters up to which the prominent ones are tried alone first.
# Checks cost passes, so the first and each later one wait for the decrement to fall by these factors.
_FIRST_WAIT, _NEXT_WAIT = 100, 20
_LINEAR_RATE = 0.1  # Newton's decrement falls by less than this factor only where convergence is linear.
_UNBOUNDED = 1e8  # A value this far below zero, in units of the start's, has no lower bound.


class RecessionError(Exception):
    """Carries a confirmed direction, in the coordinates of the outermost problem."""

    def __init__(self, direction: np.ndarray, unbounded: bool = False) -> None:
        self.direction, self.unbounded = direction, unbounded


def check(problem: LinearProblem, point: np.ndarray, step: np.ndarray) -> None:
    """Raise `RecessionError` if the objective falls for ever along a direction near `step`."""
    if problem.loss.family.attained or problem.has_minimum or problem.loss.is_vector:
        return
    if not np.all(np.isfinite(step)):
        return
    # On the original columns, whose exact ties a change of basis would blur.
    original, here = problem.outermost, problem.to_outermost(point)
    step = problem.to_outermost(point + step) - here
    # A built-in loss is bounded below on the targets that it accepts.
    if problem.loss.is_custom and (direction := _unbounded(original, step)) is not None:
        raise RecessionError(direction, unbounded=True)
    # Of many columns a few are usually to blame, such as levels without an event, and cost little to try.
    prominent = abs(step) > _PROMINENT * abs(step).max()
    prominent[: original.scaling.intercept] = True
    everything = np.ones(len(step), bool)
    attempts = [prominent, everything] if prominent.mean() < _FEW else [everything]
    for among in attempts:
        if (direction := _confirmed(original, here, step, among)) is not None:
            raise RecessionError(direction)


def monitor(problem: LinearProblem, also: Watch | None = None) -> Watch:
    """A watch that checks a Newton run early, when it converges only linearly or leaves the data behind."""
    previous, due = np.inf, None  # The last decrement, and that below which a check is due.
    distant = _FAR * extent(problem)

    def watch(state: NewtonState) -> None:
        nonlocal previous, due, distant
        if also is not None:
            also(state)
        if not state.moved:
            return
        if state.at.size > distant:
            distant = 1e3 * state.at.size
            check(problem, state.point, state.point)
            # Along the edge of the recession cone no ray can be confirmed, but the value gives it away.
            if state.at.value < 0 and _is_unboundedly_low(problem, state.at.value):
                raise RecessionError(problem.to_outermost(state.point), unbounded=True)
        due = state.decrement / _FIRST_WAIT if due is None else due
        if _LINEAR_RATE * previous < state.decrement < due:
            due = state.decrement / _NEXT_WAIT
            check(problem, state.point, state.trial - state.point)
        previous = state.decrement

    return watch


def least_change(problem: LinearProblem, direction: np.ndarray) -> float:
    """Along this direction, a smaller change in a prediction is rounding.

    The direction's length is no guide: on nearly dependent columns a long one moves the predictions little.
    """
    largest = problem.rows.reduce(
        sparse_safe(lambda block: abs(problem.changes(block, direction)).max()), merge=max
    )
    rounding = _NOISE_MARGIN * problem.columns.noise @ abs(direction[problem.scaling.intercept :])
    return min(max(_LEAST_SHARE * largest, rounding), _CLEAR_CHANGE * float(np.linalg.norm(direction)))


def _is_unboundedly_low(problem: LinearProblem, value: float) -> bool:
    if problem.penalty.curvature.any():
        return False
    at = problem.evaluate(starts(problem)[0], hessian=False)
    return bool(value < -_UNBOUNDED * (abs(at.value) + at.slope * extent(problem)))


def _unbounded(problem: LinearProblem, step: np.ndarray) -> np.ndarray | None:
    """The direction, if the objective still falls at a steady rate far beyond every target."""
    penalty = problem.penalty
    is_blocked = (penalty.curvature > 0) | np.isfinite(np.where(step > 0, penalty.high, penalty.low))
    step = np.where(is_blocked, 0, step)
    if not step.any() or not penalty.allows(step):
        return None
    step = step / np.linalg.norm(step)
    distances = np.array(_TAILS) * extent(problem)

    def rates(block: Block) -> np.ndarray:
        change = problem.changes(block, step)
        slopes = [problem.loss.derivatives(np.sign(change) * far, block.y)[1] for far in distances]
        return np.array(slopes) @ (block.weights * change)

    penalty_rates = [penalty.nonsmooth_value(far * step) / far for far in distances]
    nearer, farther = problem.rows.reduce(rates) / problem.weight + penalty_rates
    steepness = problem.evaluate(0 * step, hessian=False).slope
    return step if farther <= nearer / 2 < -_LEVEL * steepness else None


def _confirmed(
    problem: LinearProblem, point: np.ndarray, step: np.ndarray, among: np.ndarray
) -> np.ndarray | None:
    """A direction of recession near `step`, among these parameters, if there is one."""
    loss = problem.loss
    far = _FAR * (1 + np.linalg.norm(step)) + 10 * problem.magnitude(point)
    tried: list[np.ndarray] = []

    def may_move(block: Block) -> np.ndarray:
        """The rows whose loss never rises along any direction tried."""
        here = problem.predict(block, point)
        signs = np.sign([problem.changes(block, direction) for direction in tried])
        ends = here, here + (far + 10 * abs(here)) * signs[0]
        rates = np.maximum(*(loss.derivatives(end, block.y)[1] * signs[0] for end in ends))
        if loss.is_custom:
            rates = rates - _TAIL_ROUNDING * np.nan_to_num(_ordinary_slopes(loss, block.y), posinf=0)
        return np.all(signs == signs[0], axis=0) & (rates <= 0)

    # A concave penalty levels off, but until then it may hold a parameter in a local minimum.
    among = among & ~problem.penalty.majorizer(point).coercive
    direction = _projected(problem, step, among, tried, lambda block: ~may_move(block))
    if direction is None or not problem.penalty.allows(direction):
        return None
    if _raises_penalty(problem, point, far * direction / np.linalg.norm(direction)):
        return None
    least = least_change(problem, tried[0])

    def has_witness(block: Block) -> bool:
        change = problem.changes(block, direction) * may_move(block)
        rows = np.argsort(-abs(change))[:_MOST_WITNESSES]
        rows = rows[abs(change[rows]) > least]
        here = problem.predict(block, point)[rows]
        return len(rows) > 0 and _never_settles(loss, here, block.y[rows], np.sign(change[rows]), far)

    return direction if problem.rows.reduce(has_witness, merge=max) else None


def _raises_penalty(problem: LinearProblem, point: np.ndarray, move: np.ndarray) -> bool:
    """Whether it still rises beyond a long move, by more than the errors of the move's direction explain."""
    penalty = problem.penalty
    if penalty.piecewise_linear:
        return False  # Its parameters were held.
    noise = _EXACT * (abs(penalty.nonsmooth_value(point)) + penalty.threshold @ abs(move))
    return not penalty.nonsmooth_change(point + move, point + 2 * move) <= noise


def _projected(
    problem: LinearProblem,
    step: np.ndarray,
    among: np.ndarray,
    tried: list[np.ndarray],
    is_held: Callable[[Block], np.ndarray],
) -> np.ndarray | None:
    """The step, projected until it moves no held row. Each attempt joins `tried`, and may hold more rows."""
    penalty, skip = problem.penalty, int(problem.scaling.intercept)
    # The recession cone of the bounds: a coefficient can run away only on a side where it has none.
    low, high = (np.where(np.isfinite(end), 0, end) for end in (penalty.low, penalty.high))
    free = ~penalty.coercive & among & (low < high)
    for _ in range(_MOST_PROJECTIONS):
        if tried:
            free &= (low <= step) & (step <= high)
        step = np.where(free, step, 0)
        if not step.any():
            return None
        tried.append(step)
        basis = held_null_space(problem, is_held, np.flatnonzero(free[skip:]))
        if basis is None:
            if np.all((low <= step) & (step <= high)):
                return step
            continue
        if not len(basis):
            return None
        exact = np.linalg.lstsq(basis.T, step)[0] @ basis
        slack = 100 * _EXACT * abs(exact).max()
        if np.any(exact < low - slack) or np.any(exact > high + slack):
            exact += least_move(np.linalg.qr(basis.T)[0], low - exact, high - exact)
        if np.linalg.norm(exact) < _PROMINENT * np.linalg.norm(step):
            return None
        if len(tried) > 1 and np.linalg.norm(exact - step) <= _EXACT * np.linalg.norm(step):
            return step
        step = exact
    return None


def _ordinary_slopes(loss: Loss, y: np.ndarray) -> np.ndarray:
    return abs(loss.derivatives(np.full(len(y), _NEAR_ZERO), y)[1])


def _never_settles(loss: Loss, here: np.ndarray, y: np.ndarray, signs: np.ndarray, far: float) -> bool:
    """Whether some row's loss falls for ever in its direction, unlike a hinge, which has a floor."""
    distance = far + 10 * abs(here)
    slight = _LEVEL * _ordinary_slopes(loss, y)
    steep, level = here - distance * signs, here + distance * signs
    last_values, last_slopes, _ = loss.derivatives(level, y)
    for _ in range(_HALVINGS):
        middle = (steep + level) / 2
        is_level = loss.derivatives(middle, y)[1] * signs > -slight
        steep, level = np.where(is_level, steep, middle), np.where(is_level, middle, level)
    values, slopes, curvatures = loss.derivatives(steep, y)
    past_floor = steep + signs * np.fmin(_FLOOR_STEPS * abs(slopes / curvatures), distance)
    is_still_steep = last_slopes * signs < -slight
    has_tail = (loss.derivatives(past_floor, y)[1] * signs < 0) & (last_values < values)
    return bool(np.any(is_still_steep | has_tail))

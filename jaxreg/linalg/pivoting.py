"""Minimise convex quadratics that share a Hessian, each plus an l1 term over a box, from nearly right starts.

Block pivoting exchanges all misplaced coefficients at once, and as a rule ends in a few rounds. Where such a
move would raise the value, the ratio test stops it at the first kink or bound.
"""

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.quadratic import is_inside, least_subgradient, room
from jaxreg.linalg.subsystems import Subsystems

_MOST_ROUNDS = 30  # Two or three are usual.
_INEXACT_ROUNDS = 4  # With inexact solves, the caller's next exact gradient is worth more than a fifth.
_FEWEST_RELEASED, _RELEASED_SHARE = 30, 0.1  # Of the free set. More give systems that are near singular.
_SLOPE_ROUNDING = 256 * EPS  # Of an l1 term, an excess over it that releases nothing.
_TIED = 1e-9  # Copies of a column are released, and stopped, together.


def minimize_by_pivoting(
    hessian: Subsystems, slopes: np.ndarray, starts: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `minimize_quadratic` for each row, and the slopes there. NaN where rounding defeats it.

    If the rounds run out, a point is only lower than its start, so the caller must test it.

    `terms` stacks the rows' l1 strengths, lower bounds and upper bounds.
    """
    found, live = np.empty((2, *starts.shape)), np.arange(len(starts))
    points, free = starts, is_inside(starts, *terms)
    steepest = least_subgradient(points, slopes, *terms)
    enough = hessian.accuracy**2 * np.vecdot(steepest, steepest / hessian.diagonal)
    if hessian.accuracy:
        free |= steepest != 0
    for _ in range(_INEXACT_ROUNDS if hessian.accuracy else _MOST_ROUNDS):
        floor, ceiling = room(points, steepest, *terms)
        steps = hessian.solve(free, -steepest, enough)
        trials = points + steps
        landings = np.minimum(np.maximum(trials, floor), ceiling)
        is_blocked = landings != trials
        changes = hessian.times(moves := landings - points)
        was_blocked = is_blocked.any(axis=1)
        overshot = (was_blocked & (np.vecdot(moves, steepest + changes / 2) >= 0)).nonzero()[0]
        if len(overshot):
            shares = np.where(is_blocked[overshot], moves[overshot] / steps[overshot], 1)
            share = shares.min(axis=1, keepdims=True)
            is_blocked[overshot] &= shares <= share * (1 + _TIED)
            shortened = points[overshot] + share * steps[overshot]
            landings[overshot] = np.where(is_blocked[overshot], landings[overshot], shortened)
            changes[overshot] = hessian.times(landings[overshot] - points[overshot])
        points, slopes = landings, slopes + changes
        free &= ~is_blocked
        steepest = least_subgradient(points, slopes, *terms)
        squares = steepest**2 / hessian.diagonal
        entering = ~free & (abs(steepest) > _SLOPE_ROUNDING * terms[0])
        entering[overshot] = False
        is_going = (was_blocked | entering.any(axis=1)) & (squares.sum(axis=1) > enough)
        if not is_going.all():
            found[:, live] = points, slopes
            if not is_going.any():
                return found[0], found[1]
            live, points, slopes, free, steepest, squares, entering, enough = (
                part[is_going] for part in (live, points, slopes, free, steepest, squares, entering, enough)
            )
            terms = terms[:, is_going]
        free |= entering if hessian.accuracy else _steepest_few(entering, squares, free)
    found[:, live] = points, slopes
    return found[0], found[1]


def _steepest_few(entering: np.ndarray, squares: np.ndarray, free: np.ndarray) -> np.ndarray:
    if np.count_nonzero(entering) <= _FEWEST_RELEASED:
        return entering
    most = max(_FEWEST_RELEASED, int(_RELEASED_SHARE * np.count_nonzero(free[0])))
    if most >= free.shape[1]:
        return entering
    cutoffs = np.partition(squares * entering, -most, axis=1)[:, [-most]]
    return entering & (squares >= cutoffs * (1 - _TIED))

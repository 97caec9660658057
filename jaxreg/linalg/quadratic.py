"""Minimise a convex quadratic plus an l1 term over a box, exactly, by an active-set method."""

from typing import NamedTuple

from jaxreg.backend import Array, Integer, epsilon, namespace, while_loop
from jaxreg.linalg.dense import solve_where

_LENGTHS = 1, 0.7, 0.5, 0.3, 0.15, 0.05, 0.01  # The shares of a move that are tried, besides its first stop.
_SLOPE_ROUNDING = 256  # In rounding units of an l1 term, an excess over it that releases nothing.
_FEWEST_RELEASED = 32
_TIED = 1e-9  # Copies of a column are released together.


class _Search(NamedTuple):
    point: Array
    slope: Array  # of the quadratic alone
    entering: Array  # coefficients on a kink or a bound that the next move may release
    done: Array
    rounds: Integer


def least_subgradient(point: Array, slope: Array, l1: Array, low: Array, high: Array) -> Array:
    """The shortest subgradient at `point`, given the smooth part's `slope`. It is zero at a minimum."""
    xp = namespace(slope)
    left = xp.where(point <= low, -xp.inf, slope + xp.where(point > 0, l1, -l1))
    right = xp.where(point >= high, xp.inf, slope + xp.where(point < 0, -l1, l1))
    return xp.minimum(xp.maximum(left, 0), right)


def is_inside(point: Array, l1: Array, low: Array, high: Array) -> Array:
    """Which coefficients sit on neither a kink nor a bound."""
    return (point > low) & (point < high) & ((point != 0) | (l1 == 0))


def room(point: Array, steepest: Array, l1: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The box in which the l1 term is linear. A coefficient at zero takes the side that is downhill."""
    xp = namespace(steepest)
    side = xp.where(l1 > 0, xp.where(point != 0, point, -steepest), 0)
    return xp.where(side > 0, xp.maximum(low, 0), low), xp.where(side < 0, xp.minimum(high, 0), high)


def minimize_quadratic(
    hessian: Array, slope: Array, start: Array, l1: Array, low: Array, high: Array, most_rounds: int = 0
) -> Array:
    """The `x` in `[low, high]` that minimises `slope.d + d'Hd/2 + l1.|x|`, where `d = x - start`.

    Each round solves for the coefficients that are free to move, and searches along that move bent at the
    kinks and bounds, so that many can arrive or leave at once. After `most_rounds`, if they are given, the
    point is only lower than the start.
    """
    xp, eps = namespace(slope), epsilon(slope)
    fractions = xp.asarray(_LENGTHS, dtype=slope.dtype)
    widths = xp.sqrt(xp.diagonal(hessian))

    def violators(point: Array, slope: Array) -> Array:
        inside = is_inside(point, l1, low, high)
        violations = abs(least_subgradient(point, slope, l1, low, high))
        violations = xp.where(inside | (violations <= _SLOPE_ROUNDING * eps * l1), 0, violations / widths)
        # Letting in more than double the free set gives systems that are near singular and mostly undone.
        cutoff = xp.sort(violations)[xp.maximum(len(point) - xp.maximum(inside.sum(), _FEWEST_RELEASED), 0)]
        return (violations > 0) & (violations >= cutoff * (1 - _TIED))

    def improve(search: _Search) -> _Search:
        point = search.point
        steepest = least_subgradient(point, search.slope, l1, low, high)
        direction = -solve_where(hessian, steepest, is_inside(point, l1, low, high) | search.entering)
        floor, ceiling = room(point, steepest, l1, low, high)
        distances = xp.where(direction > 0, ceiling, floor) - point
        stops = xp.where(direction == 0, xp.inf, distances / (direction + (direction == 0)))
        first_stop = xp.min(xp.where(stops > 0, stops * (1 + 4 * eps), 1), initial=1)
        lengths = xp.concatenate([fractions, first_stop[None]])
        trials = xp.clip(point[None] + lengths[:, None] * direction[None], floor[None], ceiling[None])
        moves = trials - point[None]
        slope_changes = moves @ hessian
        changes = moves @ steepest + xp.sum(slope_changes * moves, axis=1) / 2
        best = xp.argmin(changes)
        moved = changes[best] < 0
        blocked = search.entering & (stops <= 0)
        point = xp.where(moved, trials[best], point)
        slope = xp.where(moved, search.slope + slope_changes[best], search.slope)
        waiting, solved = violators(point, slope), xp.all(stops >= 1)
        # After a wasted move, try again without those that went the wrong way; one always remains.
        retry = ~moved & xp.any(blocked)
        entering = xp.where(retry, search.entering & ~blocked, waiting & (solved | ~moved | (best == 0)))
        stuck = ~moved & ~retry & xp.any(search.entering)
        done = stuck | ((solved | (~moved & ~retry)) & ~xp.any(waiting))
        return _Search(point, slope, entering, done, search.rounds + 1)

    first = _Search(start, slope, violators(start, slope), xp.asarray(False), xp.asarray(0))
    most_rounds = most_rounds or 50 + 2 * len(start)
    return while_loop(lambda search: ~search.done & (search.rounds < most_rounds), improve, first).point

"""The strength at which any penalty empties a model, found by fitting.

No stronger penalty changes an empty model: all zeros under a lasso, all equal under a fused lasso.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

# Distances between fits, as shares of what one column explains.
_SAME = 1e-6  # Within this, they differ only by the solver's error.
_NEARLY_EMPTY = 1e-3  # A penalty without a kink never empties a model, and need only come this near.

_RESOLUTION = 1.02  # As a ratio of strengths. The steps of a default grid are several times as long.
_ROUGH_RESOLUTION = 2.0  # Without a kink, no strength is special.
_MOST_RISES = 12  # Of the estimate, each by a factor of ten.
_LEAST_SHARE = 1e-6  # Of the estimate. A penalty that makes no difference above it is taken to make none.


def emptying_strength(coefs_at: Callable[[float], np.ndarray], estimate: float) -> float:
    """The least strength whose fit is empty, or the estimate if the strength makes no difference.

    `coefs_at` gives a fit's penalised coefficients, in units of what one column explains.
    """
    coefs_at = cache(coefs_at)

    def distance(first: float, second: float) -> float:
        return float(np.linalg.norm(coefs_at(first) - coefs_at(second)))

    strong = estimate
    for _ in range(_MOST_RISES):
        # Very weak penalties all give nearly one fit too, but there the changes grow.
        change, next_change = distance(strong, 10 * strong), distance(10 * strong, 100 * strong)
        if change <= _NEARLY_EMPTY and next_change <= max(change, _SAME):
            break
        strong *= 10
    has_kink = next_change <= _SAME
    tolerance, resolution = (_SAME, _RESOLUTION) if has_kink else (_NEARLY_EMPTY, _ROUGH_RESOLUTION)
    limit = 10 * strong

    def is_empty(strength: float) -> bool:
        return distance(strength, limit) <= tolerance

    high = strong if is_empty(strong) else limit
    return _least(is_empty, _LEAST_SHARE * estimate, high, resolution) or estimate


def _least(holds: Callable[[float], bool], floor: float, high: float, resolution: float) -> float | None:
    """The least number from which on something holds, given one where it does. None if below the floor.

    The first step down is the shortest, since `high` is often the answer. Bisection follows.
    """
    low = high / resolution
    while holds(low):
        if low < floor:
            return None
        high, low = low, low / min(10, (high / low) ** 8)
    while high / low > resolution**1.5:
        middle = np.sqrt(low) * np.sqrt(high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high

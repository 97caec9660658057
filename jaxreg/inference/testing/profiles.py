"""Profile-likelihood intervals: the values of one parameter that a likelihood-ratio test does not reject."""

from collections.abc import Callable
from functools import cache

import numpy as np

from jaxreg.errors import ConvergenceWarning, warn

_FIRST_REACH = 1.2  # Times the Wald interval, so that one trial brackets most ends.
_FARTHEST = 1e6  # Times that. A profile that has not fallen far enough by then has levelled off.
_PRECISION = 1e-6  # Of an end's distance from the estimate.
_MOST_TRIALS = 200  # Finding the edge of a domain to that precision takes about 50.

Profile = Callable[[float], float]
"""How far the log-likelihood falls when the parameter is held at a value and the others are fitted again.

It is NaN where no fit can be made: outside the model's domain, or too far from the values tried so far.
"""


def is_profile(method: str) -> bool:
    if method not in ("wald", "profile"):
        raise ValueError(f"method must be 'wald' or 'profile', not {method!r}.")
    return method == "profile"


def profile_interval(
    profile: Profile, estimate: float, error: float, limits: tuple[float, float], critical: float
) -> tuple[float, float]:
    """The values where the root of twice the fall is `critical`. Where there is none, one of the `limits`.

    `error` is a guess at the standard error.
    """
    low, high = (
        _end(profile, estimate, limit, _FIRST_REACH * critical * error, critical) for limit in limits
    )
    return low, high


def warn_of_failed_refit(name: str, advice: str = "") -> None:
    message = f"A refit at an end of the interval of {name!r} did not converge, so it may be too short."
    warn(f"{message} {advice}".rstrip(), ConvergenceWarning)


def _end(profile: Profile, estimate: float, limit: float, reach: float, critical: float) -> float:
    """March towards the limit until the end is bracketed, then close in on it by Brent's method."""
    from scipy.optimize import brentq

    room, sign = abs(limit - estimate), np.sign(limit - estimate)

    @cache
    def excess(distance: float) -> float:
        """The root of the deviance is nearly linear in the distance, so secants converge at once."""
        fall = profile(limit if distance == room else estimate + sign * distance) if distance else 0.0
        return np.sqrt(2 * np.maximum(fall, 0)) - critical

    inner, step = 0.0, reach
    for _ in range(_MOST_TRIALS):
        if inner == room or inner > _FARTHEST * reach:
            return limit
        if step < _PRECISION * (inner or _PRECISION * reach):
            break  # The model's domain ends here.
        outer = min(inner + step, room)
        if np.isnan(excess(outer)):
            step = (outer - inner) / 3
        elif excess(outer) < 0:
            inner, step = outer, 2 * step
        else:
            tolerances = {"xtol": np.finfo(float).tiny, "rtol": _PRECISION, "disp": False}
            inner = brentq(lambda distance: np.fmin(excess(distance), critical), inner, outer, **tolerances)
            break
    return float(estimate + sign * inner)

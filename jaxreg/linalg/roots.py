"""The root of a function of one number, for exact line searches."""

from collections.abc import Callable

from jaxreg.backend import EPS


def root_in_unit_interval(fn: Callable[[float], float], rtol: float = 4 * EPS, xtol: float = EPS**2) -> float:
    """By Brent's method. `fn(0)` and `fn(1)` differ in sign."""
    from scipy.optimize import brentq

    # SciPy leaves its function in a reference cycle, which would keep `fn`'s arrays long after the search.
    return brentq(lambda x, passed: passed(x), 0, 1, args=(fn,), xtol=xtol, rtol=rtol, disp=False)

"""Arrays of closed intervals, rounded outward. Use them under `np.errstate(all="ignore")`."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.linalg.compensated import two_sum

_HUGE = float(np.finfo(np.float64).max)
_TINY = float(np.finfo(np.float64).tiny)
# The error allowed to NumPy's elementary functions, and to SciPy's special ones.
_LIBM, _SPECIAL = 4 * EPS, 1e-12


@dataclass(frozen=True, slots=True)
class Interval:
    """Every real number from `lo` to `hi`. An infinite end means that there is no bound."""

    lo: Any
    hi: Any

    @classmethod
    def around(cls, value: Fraction | float) -> "Interval":
        """The narrowest interval that holds an exact number."""
        near = float(value)
        lo = near if near <= value else np.nextafter(near, -np.inf)
        hi = near if near >= value else np.nextafter(near, np.inf)
        return cls(np.float64(lo), np.float64(hi))

    def __neg__(self) -> "Interval":
        return Interval(-self.hi, -self.lo)

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(_sum_down(self.lo, other.lo), -_sum_down(-self.hi, -other.hi))

    def __mul__(self, other: "Interval") -> "Interval":
        a, b, c, d = np.broadcast_arrays(self.lo, self.hi, other.lo, other.hi)
        left, right = np.array([a, a, b, b]), np.array([c, d, c, d])
        zero = (left == 0) | (right == 0)
        products = np.where(zero, 0.0, left * right)
        short = (left.astype(np.float32) == left) & (right.astype(np.float32) == right)
        exact = zero | short | (np.abs(left) == 1) | (np.abs(right) == 1)
        lo, hi = _widen(products, np.where(exact, 0.0, EPS))
        return Interval(lo.min(axis=0), hi.max(axis=0))

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.lo, -self.hi), 0.0), np.maximum(-self.lo, self.hi))

    def __pow__(self, exponent: Any) -> "Interval":
        """The values on the part of the interval where the power is defined."""
        size = abs(self)
        # Adding zero turns -0.0, whose reciprocal is -inf, into 0.0.
        ends = np.array(np.broadcast_arrays(size.lo, size.hi, exponent)[:2]) + 0.0
        powers = ends**exponent
        whole = exponent == np.round(exponent)
        exact = (ends == 0) | (ends == 1) | ((exponent == 2) & (ends.astype(np.float32) == ends))
        # A rounded exponent moves the result in proportion to its logarithm.
        error = _LIBM + np.where(whole, 0.0, EPS * np.minimum(np.abs(np.log(powers)), 750))
        lo, hi = _widen(powers, np.where(exact, 0.0, error))
        least, most = lo.min(axis=0), hi.max(axis=0)
        odd = whole & (exponent % 2 == 1)
        return Interval(
            np.where(odd & (self.lo < 0), -most, least),
            np.where(odd & (self.lo < 0) & (self.hi <= 0), -least, most),
        )

    def at_least(self, floor: float) -> "Interval":
        return Interval(np.maximum(self.lo, floor), np.maximum(self.hi, floor))


def _widen(value: Any, error: Any) -> tuple[Any, Any]:
    """Bounds on a number computed with this relative error. Underflow and overflow keep their sign."""
    size = np.abs(value)
    inner = np.where(error > 0, np.maximum(np.minimum(size, _HUGE) * (1 - error) - _TINY, 0.0), size)
    inner = np.minimum(inner, _HUGE)
    outer = np.where(error > 0, size * (1 + error) + _TINY, size)
    negative = np.signbit(value)
    return np.where(negative, -outer, inner), np.where(negative, -inner, outer)


def _sum_down(a: Any, b: Any) -> Any:
    """The sum, rounded down. An exact one, such as 1 - 1, is not widened."""
    total, error = two_sum(a, b)
    return np.where(error >= 0, total, np.nextafter(total, -np.inf))


def _increasing(
    fn: Callable[[Any], Any], error: float, exact_at: float = np.nan
) -> Callable[[Interval], Interval]:
    def enclose(x: Interval) -> Interval:
        ends = np.array(np.broadcast_arrays(x.lo, x.hi))
        lo, hi = _widen(fn(ends), np.where(ends == exact_at, 0.0, error))
        return Interval(lo[0], hi[1])

    return enclose


def _wave(fn: Callable[[Any], Any], crest: float) -> Callable[[Interval], Interval]:
    def reaches(x: Interval, phase: float) -> Any:
        first, last = (x.lo - phase) / (2 * np.pi), (x.hi - phase) / (2 * np.pi)
        slack = 8 * EPS * (1 + np.abs(first) + np.abs(last))
        return ~(np.ceil(first - slack) > last + slack)

    def enclose(x: Interval) -> Interval:
        ends = np.array(np.broadcast_arrays(x.lo, x.hi))
        lo, hi = _widen(fn(ends), np.where(ends == 0, 0.0, _LIBM))
        return Interval(
            np.where(reaches(x, crest + np.pi), -1.0, np.maximum(lo.min(axis=0), -1.0)),
            np.where(reaches(x, crest), 1.0, np.minimum(hi.max(axis=0), 1.0)),
        )

    return enclose


def _lgamma(x: Interval) -> Interval:
    """For positive arguments, where it falls to -0.1215 near 1.4616 and then rises."""
    ends = np.maximum(np.array(np.broadcast_arrays(x.lo, x.hi)), 0.0)
    lo, hi = _widen(scipy.special.gammaln(ends), _SPECIAL)
    least = np.where((x.lo < 1.47) & (x.hi > 1.46), -0.1215, lo.min(axis=0) - _SPECIAL)
    return Interval(least, hi.max(axis=0) + _SPECIAL)


def _digamma(x: Interval) -> Interval:
    """For positive arguments, where it rises through zero."""
    bounds = _increasing(lambda u: np.where(u > 0, scipy.special.digamma(u), -np.inf), _SPECIAL)(x)
    return Interval(bounds.lo - _SPECIAL, bounds.hi + _SPECIAL)


def _trigamma(x: Interval) -> Interval:
    u = x.at_least(0.0)
    return u**-1.0 + (_gamma_rest(u) + Interval(0.5, 0.5)) * u**-2.0


def _gamma_rest(x: Interval) -> Interval:
    """`u^2 trigamma(u) - u - 1/2`, which falls from 1/2 to 0, between `1/(6u) - 1/(30u^3)` and `1/(6u)`."""
    u = np.maximum(np.array(np.broadcast_arrays(x.lo, x.hi)), 0.0) + 0.0
    # The formula cancels far out, where the two bounds are tight. NaN gives way to them.
    direct = np.where(u < 1e3, u**2 * scipy.special.zeta(2, u + 1) - u + 0.5, np.nan)
    error = _SPECIAL * (1 + u)
    series = 1 / (6 * u)
    lo = np.fmax(direct - error, series * (1 - _SPECIAL - 0.2 / u**2))
    hi = np.fmin(direct + error, series * (1 + _SPECIAL) + _TINY)
    return Interval(np.fmax(lo[1], 0.0), np.fmin(hi[0], 0.5))


def _log_i0(x: Interval) -> Interval:
    """It is even, and rises from 0."""
    size = abs(x)
    rising = _increasing(lambda u: np.where(u < np.inf, u + np.log(scipy.special.i0e(u)), u), _SPECIAL)(size)
    return Interval(np.maximum(rising.lo - _SPECIAL, 0.0), rising.hi + _SPECIAL)


def _bessel_ratio(u: Any) -> Any:
    return np.where(np.isinf(u), np.sign(u), scipy.special.i1e(u) / scipy.special.i0e(u))


def _fixed(lo: float, hi: float) -> Callable[[Interval], Interval]:
    return lambda x: Interval(np.full(np.shape(x.lo), lo), np.full(np.shape(x.lo), hi))


def _erf(x: Interval) -> Interval:
    bounds = _increasing(scipy.special.erf, 4 * _LIBM, exact_at=0.0)(x)
    return Interval(np.maximum(bounds.lo, -1.0), np.minimum(bounds.hi, 1.0))


ENCLOSURES: dict[str, Callable[[Interval], Interval]] = {
    "exp": _increasing(np.exp, _LIBM, exact_at=0.0),
    "log": lambda x: _increasing(np.log, _LIBM, exact_at=1.0)(x.at_least(0.0)),
    "sin": _wave(np.sin, np.pi / 2),
    "cos": _wave(np.cos, 0.0),
    "atan": _increasing(np.arctan, _LIBM, exact_at=0.0),
    "asinh": _increasing(np.arcsinh, _LIBM, exact_at=0.0),
    "erf": _erf,
    "log_ndtr": _increasing(lambda x: -np.abs(scipy.special.log_ndtr(x)), _SPECIAL),
    "mills": _fixed(0.0, np.inf),
    "mills_fall": _fixed(0.0, 1.0),
    "lgamma": _lgamma,
    "digamma": _digamma,
    "trigamma": _trigamma,
    "gamma_rest": _gamma_rest,
    "gamma_rest_fall": lambda x: Interval(0.0, 0.17) * x.at_least(0.0) ** -2.0,
    "gamma_rest_bend": lambda x: Interval(0.0, 0.34) * x.at_least(0.0) ** -3.0,
    "log_i0": _log_i0,
    "bessel_ratio": _increasing(_bessel_ratio, _SPECIAL, exact_at=0.0),
    "bessel_ratio_rise": _fixed(0.0, 0.5),
    "bessel_ratio_bend": _fixed(0.0, np.inf),
}

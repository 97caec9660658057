from fractions import Fraction

import numpy as np
import pytest
import scipy.special
from scipy.special import polygamma

from jaxreg.convexity.algebra.intervals import ENCLOSURES, Interval
from jaxreg.convexity.algebra.polynomials import NEEDS_POSITIVE


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def ratio(x):
    return scipy.special.i1(x) / scipy.special.i0(x)


def test_arithmetic_encloses_the_exact_result(rng):
    a, b = rng.normal(size=(2, 300)) * 10.0 ** rng.choice([-200, -3, 0, 0, 0, 200], (2, 300))
    x, y = Interval(a, a), Interval(b, b)
    for bounds, exact in (
        (x + y, lambda p, q: p + q),
        (x * y, lambda p, q: p * q),
        (x**-3.0, lambda p, _: p**-3),
    ):
        for lo, hi, p, q in zip(bounds.lo.tolist(), bounds.hi.tolist(), a, b, strict=True):
            assert lo <= exact(Fraction(p), Fraction(q)) <= hi


def test_exact_results_are_not_widened():
    bounds = Interval(1.0, 1.0) + Interval(-2.0, -2.0) * Interval(0.0, 0.5)
    assert (bounds.lo, bounds.hi) == (0, 1)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        *((name, getattr(np, name)) for name in ("exp", "log", "sin", "cos", "atan", "asinh")),
        ("erf", scipy.special.erf),
        ("log_ndtr", scipy.special.log_ndtr),
        ("lgamma", scipy.special.gammaln),
        ("trigamma", lambda x: scipy.special.polygamma(1, x)),
        ("digamma", scipy.special.digamma),
        ("gamma_rest", lambda x: x**2 * scipy.special.polygamma(1, x) - x - 0.5),
        ("gamma_rest_fall", lambda x: 1 - 2 * x * polygamma(1, x) - x**2 * polygamma(2, x)),
        ("gamma_rest_bend", lambda x: 2 * polygamma(1, x) + 4 * x * polygamma(2, x) + x**2 * polygamma(3, x)),
        ("log_i0", lambda x: np.log(scipy.special.i0(x))),
        ("bessel_ratio", ratio),
        ("bessel_ratio_rise", lambda x: 1 - ratio(x) / x - ratio(x) ** 2),
        ("bessel_ratio_bend", lambda x: (2 * ratio(x) - ratio(x - 0.01) - ratio(x + 0.01)) / x / 1e-4),
    ],
)
def test_functions_stay_inside_their_enclosures(name, fn, rng):
    lo = rng.uniform(0 if name in NEEDS_POSITIVE else -8, 8, 200)
    hi = lo + rng.exponential(2, 200)
    bounds, values = ENCLOSURES[name](Interval(lo, hi)), fn(np.linspace(lo, hi, 50))
    assert np.all((bounds.lo <= values) & (values <= bounds.hi))

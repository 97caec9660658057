"""The digits that the README promises, on problems of the same kinds and difficulty as NIST's linear sets.

The reference is the exact answer for the very doubles that `fit` is given. NIST certifies the answer for
decimal data, whose rounding to float64 can by itself move a small coefficient in its twelfth digit.
"""

from functools import partial
from math import comb
from typing import NamedTuple

import numpy as np
import pytest

import jaxreg
from jaxreg import features
from tests import rational
from tests.support import digits

PARAMETER_DIGITS = 13
STDERR_DIGITS = 11
ROUNDED_POWER_DIGITS = 7  # Promised for a polynomial like Filip's, when it is given as columns of powers.


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    degree: int | None = None
    """Of a polynomial in the vector `x`; None where `x` holds the columns themselves."""
    intercept: bool = True


def norris(rng):
    """A calibration line, whose intercept is a thousandth of the targets."""
    x = rng.uniform(0, 1000, 36).round(1)
    return Problem(x, (1.002 * x - 0.3 + rng.normal(0, 0.9, 36)).round(1), degree=1)


def pontius(rng):
    """A quadratic in loads of millions, whose coefficients span eleven powers of ten."""
    x = np.tile(np.arange(1, 21) * 1000.0 * rng.integers(100, 200), 2)
    y = 7e-4 + 7e-7 * x - 3e-15 * x**2 + rng.normal(0, 2e-4, 40)
    return Problem(x, y.round(5), degree=2)


def no_intercept(rng, n_rows):
    """A line through the origin, for points that lie on another line."""
    x = rng.integers(3, 90) + np.arange(n_rows, dtype=float)
    return Problem(x, x + rng.integers(60, 80) + rng.integers(0, 2, n_rows), degree=1, intercept=False)


def longley(rng):
    """Sixteen years of six series, of which four follow the calendar almost exactly."""
    years = np.arange(16.0)
    cycle = rng.normal(size=16)
    prices = (84 + 2.2 * years + rng.normal(0, 1, 16)).round(1)
    output = (230_000 + 21_000 * years + 8000 * cycle + rng.normal(0, 2500, 16)).round()
    unemployed = (2300 + 130 * years - 600 * cycle + rng.normal(0, 150, 16)).round()
    forces = (2100 + 60 * years + rng.normal(0, 500, 16)).round()
    population = (106_500 + 1450 * years + rng.normal(0, 400, 16)).round()
    X = np.column_stack([prices, output, unemployed, forces, population, 1947 + years])
    y = X @ [15, -0.04, -2, -1, -0.05, 1800] - 3.42e6 + rng.normal(0, 300, 16)
    return Problem(X, y.round())


def wampler(rng, residual_size):
    """A quintic on 0 to 20. Its residuals are orthogonal to the powers, so they change no coefficient."""
    x = np.arange(21.0)
    sixth_difference = [(-1) ** k * comb(6, k) for k in range(7)]
    residuals = np.convolve(rng.integers(-9, 10, 15), sixth_difference)
    multiple = round(residual_size / residuals.std())
    return Problem(x, np.polyval(rng.integers(1, 4, 6), x) + multiple * residuals, degree=5)


def wampler_decimal(rng):
    """A quintic whose coefficients fall tenfold with each power. Rounding leaves the only residuals."""
    x = np.arange(21.0)
    coefficients = rng.integers(1, 4, 6) * 10.0 ** np.arange(-5, 1)
    return Problem(x, np.polyval(coefficients, x).round(5), degree=5)


def filip(rng):
    """Degree ten on an interval far from zero. The powers have a condition number of about 1e15."""
    x = rng.uniform(-8.8, -3.1, 82).round(9)
    y = 0.84 + 0.06 * np.tanh(1.5 * (x + 6.6)) + 0.005 * x + rng.normal(0, 0.003, 82)
    return Problem(x, y.round(4), degree=10)


KINDS = {
    "norris": norris,
    "pontius": pontius,
    "no intercept, 11 rows": partial(no_intercept, n_rows=11),
    "no intercept, 3 rows": partial(no_intercept, n_rows=3),
    "longley": longley,
    "wampler, no residuals": partial(wampler, residual_size=0),
    "wampler, decimal": wampler_decimal,
    "wampler, residuals of 2e3": partial(wampler, residual_size=2e3),
    "wampler, residuals of 2e5": partial(wampler, residual_size=2e5),
    "wampler, residuals of 2e7": partial(wampler, residual_size=2e7),
    "filip": filip,
}


def columns(problem):
    if problem.degree is None:
        return problem.x
    return problem.x[:, None] ** np.arange(1, problem.degree + 1)


def on_columns(problem):
    """The fit on explicit columns, and the exact answer for those columns as they were rounded."""
    X = columns(problem)
    fit = jaxreg.fit(X, problem.y, intercept=problem.intercept)
    design = np.column_stack([np.ones(len(X)), X]) if problem.intercept else X
    return fit, rational.least_squares(rational.exact(design), rational.exact(problem.y))


def as_polynomial(problem):
    """The fit by `features.polynomial`, and the exact answer for exact powers."""
    recipe = features.polynomial(problem.degree)
    fit = jaxreg.fit(problem.x, problem.y, features=recipe, intercept=problem.intercept)
    powers = range(0 if problem.intercept else 1, problem.degree + 1)
    design = np.column_stack([rational.exact(problem.x) ** power for power in powers])
    return fit, rational.least_squares(design, rational.exact(problem.y))


def assert_digits(fit, exact, parameter_digits=PARAMETER_DIGITS, stderr_digits=STDERR_DIGITS):
    assert digits(fit.params, exact.params) >= parameter_digits
    # Where the data's rounding leaves the only residuals, NIST certifies errors of zero.
    negligible = 10.0**-STDERR_DIGITS * np.abs(exact.params)
    if np.all(exact.stderr <= negligible):
        assert np.all(fit.stderr() <= negligible)
    else:
        assert digits(fit.stderr(), exact.stderr) >= stderr_digits


every_seed = pytest.mark.parametrize("seed", range(4))


@every_seed
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "filip"])
def test_a_fit_on_columns_has_the_promised_digits(kind, seed):
    problem = KINDS[kind](np.random.default_rng(seed))
    assert_digits(*on_columns(problem))


@every_seed
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "longley"])
def test_a_polynomial_has_the_promised_digits(kind, seed):
    problem = KINDS[kind](np.random.default_rng(seed))
    assert_digits(*as_polynomial(problem))


@every_seed
def test_ten_rounded_powers_keep_seven_digits(seed):
    problem = filip(np.random.default_rng(seed))
    assert_digits(*on_columns(problem), ROUNDED_POWER_DIGITS, ROUNDED_POWER_DIGITS)


@pytest.mark.parametrize("kind", ["longley", "wampler, residuals of 2e7", "filip"])
def test_the_problems_are_too_hard_for_a_plain_factorisation(kind):
    problem = KINDS[kind](np.random.default_rng(0))
    design = np.column_stack([np.ones(len(problem.y)), columns(problem)])
    plain = np.linalg.lstsq(design, problem.y, rcond=0)[0]
    assert digits(plain, on_columns(problem)[1].params) < PARAMETER_DIGITS


def test_the_reference_gives_a_line_worked_by_hand():
    design = rational.exact([[1, 0], [1, 1], [1, 2]])
    found = rational.least_squares(design, rational.exact([0, 2, 1]))
    assert found.params.tolist() == [0.5, 0.5]
    assert found.stderr**2 == pytest.approx([1.25, 0.75], rel=1e-15)

"""The negative binomial likelihood as a function of alpha, in forms that keep their digits.

The textbook's are differences of log-gamma and digamma functions, which cancel to nothing at a tiny alpha or
a huge count. Here Stirling's approximation is taken out of each by algebra, as Loader (2000) does for the
binomial. At an alpha of zero, each function gives its Poisson limit.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyval

_STIRLING_FROM = 20  # From here, the first omitted term of either series below is under 1e-14 of the sum.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_LOG_GAMMA_SERIES = [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]
"""`log(Gamma(x))` less Stirling's approximation is this polynomial in `1 / x**2`, over `x`."""
_DIGAMMA_SERIES = {1: 1 / 2} | {k: number / k for k, number in _BERNOULLI.items()}
"""`log(x) - digamma(x)` has these factors of the powers of `1 / x`."""
_TAYLOR_BELOW = 1e-3  # On either side of it, `_log_remainder` is right to 1e-12.


def log_density(predictions: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
    """The log probability of each count, at the mean `exp(prediction)`."""
    y = np.asarray(y, np.float64)
    counts = np.where(y > 0, y, 1)
    spread = 1 + alpha * counts
    errors = _stirling_error(alpha / spread) - _stirling_error(alpha) - _stirling_error(1 / counts)
    at_own_mean = np.where(y > 0, errors - np.log(2 * np.pi * counts * spread) / 2, 0)
    return at_own_mean - unit_deviances(predictions, y, alpha) / 2


def unit_deviances(predictions: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
    """Twice the log of how much likelier each count would be if it were its own mean."""
    y, means = np.asarray(y, np.float64), np.exp(predictions)
    counts, spread = np.where(y > 0, y, 1), 1 + alpha * means
    scores, ratios = (y - means) / spread, (1 + alpha * y) / spread
    of_counts = scores**2 / counts * _log_remainder(-scores / counts, ratios * means / counts)
    of_alpha = alpha * scores**2 * _log_remainder(alpha * scores, ratios)
    return 2 * (np.where(y > 0, of_counts, -scores) + of_alpha)


def score_sums(means: np.ndarray, y: np.ndarray, weights: np.ndarray, alphas: Sequence[float]) -> np.ndarray:
    """A row `(observed, expected)` for each alpha. Their difference is the log-likelihood's slope in it.

    At an alpha of zero they are half the sums of the squared residuals and of the counts.
    """
    y = np.asarray(y, np.float64)
    residuals = y - means
    counts, totals = _tally(y, weights)
    sums = []
    for alpha in alphas:
        spread = 1 + alpha * means
        scores = residuals / spread
        observed = scores**2 * _log_remainder(alpha * scores, (1 + alpha * y) / spread)
        sums.append([weights @ observed, totals @ _digamma_gap(counts, alpha)])
    return np.array(sums)


def _tally(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts with their total weights: each once, if they are small whole numbers."""
    if y.max() < len(y) and np.array_equal(whole := y.astype(np.intp), y):
        totals = np.bincount(whole, weights)
        return np.arange(len(totals), dtype=np.float64), totals
    return y, weights


@np.errstate(all="ignore")
def _log_remainder(u: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """`(u - log(1 + u)) / u**2`. `ratio` is `1 + u`, formed without cancellation."""
    # Near 1 the ratio's rounding is harmless only if both terms share it.
    excess = ratio - 1
    values = (excess - np.log(ratio)) / excess**2
    small = np.flatnonzero(abs(u) < _TAYLOR_BELOW)
    values[small] = polyval(u[small], [1 / 2, -1 / 3, 1 / 4, -1 / 5])
    return values


def _digamma_gap(y: np.ndarray, alpha: float) -> np.ndarray:
    """`(r(1 / alpha) - r(1 / alpha + y)) / alpha**2`, where `r(x) = log(x) - digamma(x)`."""
    from scipy.special import digamma

    if alpha * _STIRLING_FROM > 1:
        return (digamma(1 / alpha + y) - digamma(1 / alpha) - np.log1p(alpha * y)) / alpha**2
    # Each term has a factor `1 - t**k`, which is `alpha y t` times the sum of the first k powers of t.
    t = 1 / (1 + alpha * y)
    factors = np.zeros(max(_DIGAMMA_SERIES))
    for k, factor in _DIGAMMA_SERIES.items():
        factors[:k] += factor * alpha ** (k - 1)
    return y * t * polyval(t, factors)


def _stirling_error(inverse: np.ndarray | float) -> np.ndarray:
    """`log(Gamma(x))` less Stirling's approximation, at `x = 1 / inverse`."""
    from scipy.special import gammaln

    x = 1 / np.maximum(inverse, 1 / _STIRLING_FROM)
    direct = gammaln(x) - (x - 0.5) * np.log(x) + x - math.log(2 * math.pi) / 2
    return np.where(inverse * _STIRLING_FROM > 1, direct, inverse * polyval(inverse**2, _LOG_GAMMA_SERIES))

"""Coefficients on the scale on which they are reported: as ratios of odds, rates, means or times."""

from typing import Any

import numpy as np

from jaxreg.inference.coordinates import lengths
from jaxreg.inference.estimates import Estimates

_RATIOS = {
    "logistic": "odds ratio",
    "binomial": "odds ratio",
    "multinomial": "odds ratio",
    "ordinal": "odds ratio",
    "poisson": "rate ratio",
    "negative_binomial": "rate ratio",
    "zero_inflated_poisson": "rate ratio",
    "gamma": "mean ratio",
    "tweedie": "mean ratio",
    "weibull": "time ratio",
}
"""What `exp(coef)` is, by the name of a built-in loss."""


def ratio_name(fit: Any) -> str | None:
    """None where the fit has no ratios. A user's family may have any name."""
    return None if fit.loss.is_custom or not fit.coef.size else _RATIOS.get(fit.loss.family.name)


@np.errstate(over="ignore")
def ratio_columns(fit: Any, estimates: Estimates, level: float) -> dict[str, np.ndarray]:
    """For a summary's table. An intercept is no ratio, and has NaN."""
    params = fit.params.ravel()
    is_slope = np.arange(len(params)) % len(fit.names) >= fit.has_intercept
    if fit.loss.is_vector and fit.loss.is_multinomial:
        is_slope[: len(fit.names)] = False
        logs = _against_first_class(params, len(fit.names), estimates, level)
    else:
        logs = [params, *estimates.intervals(level).T]
    ratios = np.where(is_slope, np.exp(logs), np.nan)
    return dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True))


def _against_first_class(
    params: np.ndarray, width: int, estimates: Estimates, level: float
) -> list[np.ndarray]:
    """Each parameter less that of the same column in the first class, and the ends of its interval."""
    first = np.arange(len(params)) % width
    differences = params - params[first]
    identity = np.eye(len(params))
    critical = estimates.reference_of(identity - identity[first]).critical(level)
    reach = critical * lengths(estimates.root - estimates.root[first])
    return [differences, differences - reach, differences + reach]

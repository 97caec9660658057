"""Coefficients on the scale on which they are reported: as ratios of odds, rates, means or times."""

from typing import Any

import numpy as np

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
    return None if fit.loss.is_custom or not fit.coef.size else _RATIOS.get(fit.loss.uncorrected.family.name)


@np.errstate(over="ignore")
def ratio_columns(fit: Any, estimates: Estimates, level: float) -> dict[str, np.ndarray]:
    """For a summary's table. An intercept is no ratio, and has NaN."""
    place, width = np.arange(fit.params.size), len(fit.names)
    is_slope = fit.is_coef.flatten()
    if fit.loss.has_layout:
        is_slope &= fit.layout.owners == 0  # The other predictors are on other scales.
    if fit.loss.is_vector and fit.loss.is_multinomial:
        is_slope &= place >= width
        identity = np.eye(len(place))
        against_first = identity - identity[place % width]
        estimates = estimates.of_function(against_first @ estimates.params, against_first)
    ratios = np.where(is_slope, np.exp([estimates.params, *estimates.intervals(level).T]), np.nan)
    return dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True))

"""The distributions whose negative log-likelihoods the built-in losses are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.losses import Loss, overdispersion

_LEAST_EXCESS = 1e-9  # Of a count's variance over its mean, as a share. With less, it is a Poisson count.
_LEAST_SIZE = 0.01  # A beta distribution whose parameters add up to this has nearly all its mass at 0 and 1.


@dataclass(frozen=True)
class Distribution:
    """A target's distribution around its mean. A row's precision is its weight over the dispersion."""

    variance: Callable[..., np.ndarray]
    """`variance(mean, *parameters)` at unit precision."""
    constant: Callable[..., Any] | None
    """`constant(y, precision, *parameters)`: the log density plus `precision * loss`.

    None where there is no density, or the loss's family has its own `log_density`.
    """
    dispersed: bool = False
    """Whether the dispersion is estimated; otherwise it is 1."""
    quantile: Callable[..., np.ndarray] | None = None
    """`quantile(probability, mean, variance)` of a new target."""
    discrete: Callable[..., Any] | None = None
    """`discrete(mean, *parameters)`: SciPy's distribution, where the targets are whole numbers."""
    rate_constant: Callable[..., Any] | None = None
    """`constant` for a target that is a count over its weight, where that has a likelihood."""
    deviances: Callable[..., np.ndarray] | None = None
    """`deviances(predictions, y, *parameters)`, where a difference of losses would lose its digits."""

    def pearson(self, loss: Loss, mean: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each squared residual over its variance. Both round to zero where a prediction is certain."""
        return np.where(y == mean, 0, (y - mean) ** 2 / self.variance(mean, *loss.parameters))


def distribution(loss: Loss) -> Distribution | None:
    """None for a loss that is no known likelihood of one predictor. A user's family may have any name."""
    return None if loss.is_custom else _DISTRIBUTIONS.get(loss.uncorrected.family.name)


def is_robust(loss: Loss) -> bool:
    """Whether it is a built-in function of the residual that assumes no distribution for it."""
    return not (loss.is_custom or loss.is_vector) and distribution(loss) is None


def unit_deviances(loss: Loss, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Twice each row's loss above that of a perfect prediction."""
    if (likelihood := distribution(loss)) and likelihood.deviances:
        return likelihood.deviances(predictions, y, *loss.parameters)
    values, link = loss.derivatives(predictions, y)[0], loss.family.link
    if link is None or loss.is_binary:
        return 2 * values
    # A zero target's loss falls to zero as its prediction falls to minus infinity; a full share's too.
    is_inside = (y > 0) & (y < 1) if loss.is_share else y > 0
    least = np.where(is_inside, loss.derivatives(link(np.where(is_inside, y, 0.5)), y)[0], 0)
    return 2 * np.maximum(values - least, 0)


def normal_residuals(loss: Loss, predictions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Residuals that are about normal if the loss is the targets' likelihood; else plain ones."""
    from scipy.special import ndtri

    likelihood, center = distribution(loss), loss.mean(predictions)
    if likelihood is None:
        return y - center
    if likelihood.discrete is None:
        return np.sign(y - center) * np.sqrt(weights * unit_deviances(loss, predictions, y))
    # A whole number stands for a range of probabilities; a random one is uniform (Dunn and Smyth, 1996).
    law, ends = likelihood.discrete(center, *loss.parameters), np.array([np.ceil(y) - 1, y])
    share = np.random.default_rng(1996).random(len(y))
    below, above = (
        np.maximum(tail[0] + share * (tail[1] - tail[0]), 1e-300) for tail in (law.cdf(ends), law.sf(ends))
    )
    return np.where(below < above, ndtri(below), -ndtri(above))


def _stats() -> Any:
    import scipy.stats

    return scipy.stats


def _log_gamma(values: Any) -> np.ndarray:
    from scipy.special import gammaln

    return gammaln(values)


def _gamma_constant(y: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return shape * np.log(shape * y) - np.log(y) - _log_gamma(shape)


def _binomial_constant(y: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """The log of the number of orders in which the successes could have come."""
    successes = np.round(y * trials)
    return _log_gamma(trials + 1) - _log_gamma(successes + 1) - _log_gamma(trials - successes + 1)


def _negative_binomial(mean: np.ndarray, alpha: float) -> Any:
    if alpha * mean.max() < _LEAST_EXCESS:
        return _stats().poisson(mean)
    return _stats().nbinom(1 / alpha, 1 / (1 + alpha * mean))


def _share_quantile(probability: float, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of the beta distribution, which at the largest possible variance is that of one trial."""
    from scipy.special import betaincinv

    size = np.maximum(mean * (1 - mean) / variance - 1, _LEAST_SIZE)
    is_certain = (mean == 0) | (mean == 1)
    return np.where(is_certain, mean, betaincinv(size * mean, size * (1 - mean), probability))


def _count_quantile(probability: float, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    # Poisson counts are the limit in which the variance is the mean.
    excess = np.maximum(variance / mean - 1, _LEAST_EXCESS)
    return np.where(mean == 0, 0, _stats().nbinom.ppf(probability, mean / excess, 1 / (1 + excess)))


def rate_quantile(probability: float, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of a Poisson count over an unknown exposure, which is taken to be the one that gives this variance."""
    exposure = mean / variance
    return _count_quantile(probability, mean * exposure, mean * exposure) / exposure


def _gamma_quantile(probability: float, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    from scipy.special import gammaincinv

    return gammaincinv(mean**2 / variance, probability) * variance / mean


_BERNOULLI = Distribution(
    lambda mean: mean * (1 - mean), lambda y, weight: 0 * y, discrete=lambda mean: _stats().bernoulli(mean)
)
_DISTRIBUTIONS = {
    "squared": Distribution(np.ones_like, lambda y, precision: np.log(precision / (2 * np.pi)) / 2, True),
    "logistic": _BERNOULLI,
    "probit": _BERNOULLI,
    "binomial": Distribution(_BERNOULLI.variance, _binomial_constant, quantile=_share_quantile),
    "poisson": Distribution(
        lambda mean: mean,
        lambda y, weight: -weight * _log_gamma(y + 1),
        quantile=_count_quantile,
        discrete=lambda mean: _stats().poisson(mean),
        rate_constant=lambda y, exposure: y * exposure * np.log(exposure) - _log_gamma(y * exposure + 1),
    ),
    "negative_binomial": Distribution(
        lambda mean, alpha: mean + alpha * mean**2,
        None,
        quantile=_count_quantile,
        discrete=_negative_binomial,
        deviances=overdispersion.unit_deviances,
    ),
    "gamma": Distribution(np.square, _gamma_constant, True, _gamma_quantile),
    "tweedie": Distribution(np.power, None, True),
}

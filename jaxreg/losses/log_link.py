"""Losses for counts and positive amounts, whose mean is `exp(p)`."""

from typing import Any

import jax.numpy as jnp

from jaxreg.backend import Array, namespace
from jaxreg.losses import overdispersion
from jaxreg.losses.base import Loss, Targets
from jaxreg.losses.binary import softplus
from jaxreg.losses.registry import built_in_family, checked_number, is_number

_NO_ALPHA = 2.0**-100  # It stands for zero: at any mean below 1e14, the variance rounds to the mean.


def _poisson(p: Array, y: Array) -> Array:
    return jnp.exp(p) - y * p


def _gamma(p: Array, y: Array) -> Array:
    return y * jnp.exp(-p) + p


def _tweedie(p: Array, y: Array, power: Array) -> Array:
    # A zero target drops its term, which must not become zero times an overflow.
    used = jnp.where(y > 0, p, 0)
    # At a power of 1 the term's limit, less an infinite constant, is linear.
    is_poisson = power == 1
    falling = jnp.where(is_poisson, -used, jnp.exp((1 - power) * used) / jnp.where(is_poisson, 1, power - 1))
    return jnp.exp((2 - power) * p) / (2 - power) + y * falling


def _negative_binomial(p: Array, y: Array, alpha: Array) -> Array:
    alpha = jnp.where(alpha == 0, _NO_ALPHA, alpha)
    log_odds = p + jnp.log(alpha)
    return y * softplus(-log_odds) + softplus(log_odds) / alpha


_COUNTS = Targets(lambda y: y >= 0, "zero or more")
_POSITIVE = Targets(lambda y: y > 0, "above zero")
_LOG_LINK: dict[str, Any] = {"mean": lambda p: namespace(p).exp(p), "link": lambda m: namespace(m).log(m)}
_COUNTING: dict[str, Any] = {"targets": _COUNTS, "attained": False, **_LOG_LINK}
_TWEEDIE = built_in_family("tweedie", _tweedie, **_COUNTING)
_NEGATIVE_BINOMIAL = built_in_family(
    "negative_binomial", _negative_binomial, log_density=overdispersion.log_density, **_COUNTING
)


poisson = Loss(built_in_family("poisson", _poisson, **_COUNTING))
"""`exp(p) - y p`, for counts and rates.

>>> import jaxreg
>>> jaxreg.fit([0, 1, 2], [1, 2, 4], loss=poisson).predict([3]).round(6)
array([8.])
"""


gamma = Loss(built_in_family("gamma", _gamma, targets=_POSITIVE, **_LOG_LINK))
"""`y exp(-p) + p`, for positive amounts.

>>> float(gamma(0.0, 3.0))
3.0
"""


def tweedie(power: float = 1.5) -> Loss:
    """`exp((2 - power) p) / (2 - power) + y exp((1 - power) p) / (power - 1)`: variance `mean**power`.

    The power runs from 1 to 2, which is `gamma`; below 2, targets may be exactly zero. A power of 1 is
    quasi-Poisson: the fit of `poisson`, with a dispersion that is estimated.

    >>> float(tweedie(1.5)(0.0, 1.0))
    4.0
    """
    if is_number(power) and power in (1, 2):
        return Loss(_TWEEDIE, (1.0,)) if power == 1 else gamma
    return Loss(_TWEEDIE, (checked_number("tweedie's power", power, above=1, below=2),))


def negative_binomial(alpha: float | None = None) -> Loss:
    """The negative log-likelihood, up to a constant, of counts with variance `mean + alpha mean**2`.

    Left out, `alpha` is estimated by maximum likelihood, and kept in `fit.loss.parameters`. It is zero, the
    Poisson limit, where the counts vary no more than Poisson counts do.

    >>> round(float(negative_binomial(1.0)(0.0, 1.0)), 4)
    1.3863
    >>> import jaxreg
    >>> fit = jaxreg.fit([0, 0, 0, 1, 1, 1], [0, 1, 8, 2, 9, 25], loss=negative_binomial())
    >>> round(fit.loss.parameters[0], 3)
    0.995
    """
    if alpha is None:
        return Loss(_NEGATIVE_BINOMIAL)
    if is_number(alpha) and alpha == 0:
        return Loss(_NEGATIVE_BINOMIAL, (0.0,))
    return Loss(_NEGATIVE_BINOMIAL, (checked_number("negative_binomial's alpha", alpha),))

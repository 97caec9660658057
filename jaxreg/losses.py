"""Losses: pure JAX functions `loss(prediction, target)` that give one value per row.

Any such function can be passed to `fit`. The built-in ones also carry a few facts, such as the targets that
they accept and their mean function. Below, `p` is the linear prediction, `y` the target and `r = p - y`.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 7, 9, 100], loss=jaxreg.losses.absolute).params.round(6)
array([1., 2.])
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.loss_types import BINARY, Family, Loss, Targets
from jaxreg.loss_types import as_loss as as_loss
from jaxreg.vector_losses import multinomial, vector

__all__ = [
    "Family",
    "Loss",
    "Targets",
    "absolute",
    "gamma",
    "huber",
    "log_cosh",
    "logistic",
    "multinomial",
    "negative_binomial",
    "poisson",
    "probit",
    "quantile",
    "squared",
    "tukey",
    "tweedie",
    "vector",
]


FAMILIES: dict[str, Family] = {}
"""The built-in families by name, which is how a saved fit refers to one."""


class _BuiltIn(Family):
    @property
    def is_built_in(self) -> bool:
        # A user's `dataclasses.replace` of a built-in family has this class too.
        return FAMILIES.get(self.name) is self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A built-in family is recognised by identity, so a copy or a pickle must give the same object.
        return (_built_in, (self.name,)) if self.is_built_in else super().__reduce_ex__(protocol)


def _family(name: str, *args: Any, **facts: Any) -> Family:
    """A built-in family: convex, smooth and with a minimum on any data, unless its `facts` say otherwise."""
    facts = {"convex": True, "smooth": True, "attained": True} | facts
    return FAMILIES.setdefault(name, _BuiltIn(name, *args, **facts))


def _built_in(name: str) -> Family:
    return FAMILIES[name]


def _squared(p: Array, y: Array) -> Array:
    return (p - y) ** 2 / 2


def _absolute(p: Array, y: Array) -> Array:
    return jnp.abs(p - y)


def _quantile(p: Array, y: Array, level: Array) -> Array:
    return jnp.maximum((1 - level) * (p - y), -level * (p - y))


def _huber(p: Array, y: Array, delta: Array) -> Array:
    r = p - y
    return jnp.where(jnp.abs(r) <= delta, r**2 / 2, delta * (jnp.abs(r) - delta / 2))


def _tukey(p: Array, y: Array, c: Array) -> Array:
    u = jnp.minimum(((p - y) / c) ** 2, 1)
    return c**2 / 6 * u * (3 - 3 * u + u**2)


def _log_cosh(p: Array, y: Array) -> Array:
    # The far form cancels near zero, and the near form overflows far from it.
    r = p - y
    is_near = jnp.abs(r) < 1
    near = jnp.log1p(2 * jnp.sinh(jnp.where(is_near, r, 0) / 2) ** 2)
    return jnp.where(is_near, near, jnp.logaddexp(r, -r) - math.log(2))


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jax.nn.softplus(z)


# JAX's own rule goes through the value, whose logarithm costs several times the slope.
_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


def _logistic(p: Array, y: Array) -> Array:
    return _softplus((1 - 2 * y) * p)


def _probit(p: Array, y: Array) -> Array:
    return -jax.scipy.special.log_ndtr((2 * y - 1) * p)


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
    return y * _softplus(-p - jnp.log(alpha)) + _softplus(p + jnp.log(alpha)) / alpha


@np.errstate(over="ignore")
def _sigmoid(p: Array) -> Array:
    return 1 / (1 + np.exp(-p)) if namespace(p) is np else jax.nn.sigmoid(p)


def _special(name: str) -> Callable[[Array], Array]:
    def function(values: Array) -> Array:
        import scipy.special

        return getattr(scipy.special if namespace(values) is np else jax.scipy.special, name)(values)

    return function


_COUNTS = Targets(lambda y: y >= 0, "zero or more")
_POSITIVE = Targets(lambda y: y > 0, "above zero")
_LOG_LINK: dict[str, Any] = {"mean": lambda p: namespace(p).exp(p), "link": lambda m: namespace(m).log(m)}
_COUNTING: dict[str, Any] = {"targets": _COUNTS, "attained": False, **_LOG_LINK}
_LOGIT_LINK: dict[str, Any] = {"mean": _sigmoid, "link": lambda m: namespace(m).log(m / (1 - m))}

_QUANTILE = _family("quantile", _quantile, smooth=False, slopes=lambda level: (-level, 1 - level))
_HUBER = _family("huber", _huber, smooth=False, tuning=1.345)
_TUKEY = _family("tukey", _tukey, convex=False, tuning=4.685)
_TWEEDIE = _family("tweedie", _tweedie, **_COUNTING)
_NEGATIVE_BINOMIAL = _family("negative_binomial", _negative_binomial, **_COUNTING)

squared = Loss(_family("squared", _squared, least_squares=True))
"""`r**2 / 2`: least squares, which estimates the mean.

>>> squared(5.0, 2.0)
4.5
"""
absolute = Loss(_family("absolute", _absolute, smooth=False, slopes=lambda: (-1.0, 1.0)))
"""`|r|`, which estimates the median.

>>> float(absolute(2.0, 5.0))
3.0
"""
log_cosh = Loss(_family("log_cosh", _log_cosh, smooth=False))
"""`log(cosh(r))`: squared within about 1 of the target, absolute beyond.

>>> round(float(log_cosh(1000.0, 0.0)), 2)
999.31
"""
logistic = Loss(_family("logistic", _logistic, targets=BINARY, attained=False, **_LOGIT_LINK))
"""`log(1 + exp(p)) - y p`, for targets 0 and 1.

>>> import jaxreg
>>> jaxreg.fit([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1], loss=logistic).predict([0, 1]).round(6)
array([0.25, 0.5 ])
"""
probit = Loss(_family("probit", _probit, _special("ndtr"), _special("ndtri"), BINARY, attained=False))
"""`-log(Phi(p))` for a target of 1 and `-log(Phi(-p))` for 0.

>>> probit.mean(np.array([0, 1.96])).round(3)
array([0.5  , 0.975])
"""
poisson = Loss(_family("poisson", _poisson, **_COUNTING))
"""`exp(p) - y p`, for counts and rates.

>>> import jaxreg
>>> jaxreg.fit([0, 1, 2], [1, 2, 4], loss=poisson).predict([3]).round(6)
array([8.])
"""
gamma = Loss(_family("gamma", _gamma, targets=_POSITIVE, **_LOG_LINK))
"""`y exp(-p) + p`, for positive amounts.

>>> float(gamma(0.0, 3.0))
3.0
"""


def quantile(level: Any) -> Any:
    """`max((1 - level) r, -level r)`, which estimates that quantile of the target (Koenker and Bassett).

    Several levels give a tuple of losses, which `fit` takes in one call.

    >>> float(quantile(0.75)(0.0, 4.0))
    3.0
    """
    if not isinstance(level, jax.core.Tracer) and np.ndim(level) == 1:
        return tuple(quantile(one) for one in level)
    return Loss(_QUANTILE, (_number("quantile's level", level, below=1),))


def huber(delta: float | None = None) -> Loss:
    """`r**2 / 2` within `delta` of the target, and `delta (|r| - delta / 2)` beyond.

    `delta` is in the target's units. Left out, it is 1.345 times the residuals' scale,
    `median(|r|) / 0.6745`, re-estimated until it settles.

    >>> float(huber(1.0)(3.0, 0.0))
    2.5
    """
    return Loss(_HUBER, () if delta is None else (_number("huber's delta", delta),))


def tukey(c: float | None = None) -> Loss:
    """Tukey's biweight, `c**2 / 6 (1 - (1 - (r / c)**2)**3)`, which is flat beyond `c`.

    It is not convex: the fit starts from the absolute-loss fit, and finds a local minimum. Left out, `c` is
    4.685 times the residuals' scale, as in `huber`.

    >>> float(tukey(3.0)(100.0, 0.0))
    1.5
    """
    return Loss(_TUKEY, () if c is None else (_number("tukey's c", c),))


def tweedie(power: float = 1.5) -> Loss:
    """`exp((2 - power) p) / (2 - power) + y exp((1 - power) p) / (power - 1)`: variance `mean**power`.

    The power runs from 1 to 2, which is `gamma`; below 2, targets may be exactly zero. A power of 1 is
    quasi-Poisson: the fit of `poisson`, with a dispersion that is estimated.

    >>> float(tweedie(1.5)(0.0, 1.0))
    4.0
    """
    if not isinstance(power, jax.core.Tracer) and power in (1, 2):
        return Loss(_TWEEDIE, (1.0,)) if power == 1 else gamma
    return Loss(_TWEEDIE, (_number("tweedie's power", power, above=1, below=2),))


def negative_binomial(alpha: float = 1.0) -> Loss:
    """The negative log-likelihood, up to a constant, of counts with variance `mean + alpha mean**2`.

    >>> round(float(negative_binomial(1.0)(0.0, 1.0)), 4)
    1.3863
    """
    return Loss(_NEGATIVE_BINOMIAL, (_number("negative_binomial's alpha", alpha),))


def _number(name: str, value: Any, above: float = 0, below: float = math.inf) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) or not above < value < below:
        raise ValueError(f"{name} must be one number between {above} and {below}, not {value!r}.")
    return float(value)

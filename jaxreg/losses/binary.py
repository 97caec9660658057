"""Losses for targets of 0 and 1, and for shares of trials."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace, special
from jaxreg.losses.base import BINARY, SHARES, Family, Loss
from jaxreg.losses.registry import built_in_family


@jax.custom_jvp
def softplus(z: Array) -> Array:
    return jax.nn.softplus(z)


# JAX's own rule goes through the value, whose logarithm costs several times the slope.
softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


def _logistic(p: Array, y: Array) -> Array:
    return softplus((1 - 2 * y) * p)


def _binomial(p: Array, y: Array) -> Array:
    return y * softplus(-p) + (1 - y) * softplus(p)


def _probit(p: Array, y: Array) -> Array:
    return -jax.scipy.special.log_ndtr((2 * y - 1) * p)


def _hinge(p: Array, y: Array) -> Array:
    return jnp.maximum(0, 1 - (2 * y - 1) * p)


@np.errstate(over="ignore")
def _sigmoid(p: Array) -> Array:
    return 1 / (1 + np.exp(-p)) if namespace(p) is np else jax.nn.sigmoid(p)


def _normal_cdf(p: Array) -> Array:
    return special(p).ndtr(p)


def _normal_quantile(mean: Array) -> Array:
    return special(mean).ndtri(mean)


_LOGIT_LINK: dict[str, Any] = {"mean": _sigmoid, "link": lambda m: namespace(m).log(m / (1 - m))}


logistic = Loss(built_in_family("logistic", _logistic, targets=BINARY, attained=False, **_LOGIT_LINK))
"""`log(1 + exp(p)) - y p`, for targets 0 and 1.

>>> import jaxreg
>>> jaxreg.fit([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 1], loss=logistic).predict([0, 1]).round(6)
array([0.25, 0.5 ])
"""


binomial = Loss(built_in_family("binomial", _binomial, targets=SHARES, attained=False, **_LOGIT_LINK))
"""`log(1 + exp(p)) - y p`, where `y` is the share of successes and `weights` are the trials.

>>> import jaxreg
>>> fit = jaxreg.fit([0, 0, 1], [1 / 10, 9 / 30, 3 / 4], loss=binomial, weights=[10, 30, 4])
>>> fit.predict([0, 1]).round(6)
array([0.25, 0.75])
"""


def _with_firth(name: str, plain: Family) -> Loss:
    facts = {"targets": plain.targets, "convex": None, "uncorrected": plain, **_LOGIT_LINK}
    return Loss(built_in_family(name, plain.formula, **facts))


firth = _with_firth("firth", logistic.family)
"""`logistic` with Firth's correction, whose estimates are less biased, and finite on separated classes.

A fit subtracts half the log determinant of the information from the total loss. Weights count cases.

>>> import jaxreg
>>> jaxreg.fit([0, 0, 0, 1], [0, 0, 0, 1], loss=firth).predict([0, 1]).round(6)
array([0.125, 0.75 ])
"""


firth_binomial = _with_firth("firth_binomial", binomial.family)
"""`binomial` with Firth's correction.

>>> import jaxreg
>>> jaxreg.fit([0, 1], [0, 1], loss=firth_binomial, weights=[3, 1]).predict([0, 1]).round(6)
array([0.125, 0.75 ])
"""


probit = Loss(built_in_family("probit", _probit, _normal_cdf, _normal_quantile, BINARY, attained=False))
"""`-log(Phi(p))` for a target of 1 and `-log(Phi(-p))` for 0.

>>> probit.mean(np.array([0, 1.96])).round(3)
array([0.5  , 0.975])
"""


# It is no likelihood and no function of a residual, so it is fitted and reported as a user's own loss is.
hinge = Loss(Family("hinge", _hinge, targets=BINARY, convex=True, attained=True))
"""`max(0, 1 - p)` for a target of 1 and `max(0, 1 + p)` for 0. With l2 it is a support vector machine.

`predict` gives the linear prediction, whose sign is the class.

>>> import jaxreg
>>> jaxreg.fit([0, 1, 3, 4], [0, 0, 1, 1], loss=hinge, penalty=jaxreg.penalties.l2(0.1)).params.round(6)
array([-2.,  1.])
"""

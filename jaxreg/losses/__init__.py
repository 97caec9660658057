"""Losses: pure JAX functions `loss(prediction, target)` that give one value per row.

Any such function can be passed to `fit`. The built-in ones also carry a few facts, such as the targets that
they accept and their mean function. Below, `p` is the linear prediction, `y` the target and `r = p - y`.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 7, 9, 100], loss=jaxreg.losses.absolute).params.round(6)
array([1., 2.])
"""

from jaxreg.losses.base import Family, Loss, Targets
from jaxreg.losses.binary import binomial, firth, firth_binomial, hinge, logistic, probit
from jaxreg.losses.censored import tobit
from jaxreg.losses.custom import as_loss as as_loss
from jaxreg.losses.least_squares import squared
from jaxreg.losses.log_link import gamma, negative_binomial, poisson, tweedie
from jaxreg.losses.predictors import vector
from jaxreg.losses.proportional_odds import ordinal
from jaxreg.losses.quantiles import absolute, quantile
from jaxreg.losses.registry import FAMILIES as FAMILIES
from jaxreg.losses.registry import _built_in as _built_in  # Pickles refer to it by this name.
from jaxreg.losses.robust import huber, log_cosh, tukey
from jaxreg.losses.softmax import multinomial
from jaxreg.losses.survival import weibull
from jaxreg.losses.zero_inflated import zero_inflated_poisson

__all__ = [
    "Family",
    "Loss",
    "Targets",
    "absolute",
    "binomial",
    "firth",
    "firth_binomial",
    "gamma",
    "hinge",
    "huber",
    "log_cosh",
    "logistic",
    "multinomial",
    "negative_binomial",
    "ordinal",
    "poisson",
    "probit",
    "quantile",
    "squared",
    "tobit",
    "tukey",
    "tweedie",
    "vector",
    "weibull",
    "zero_inflated_poisson",
]

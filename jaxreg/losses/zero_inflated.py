"""The zero-inflated Poisson model (Lambert, 1992): a row is a sure zero, or else a Poisson count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace, special
from jaxreg.errors import NoMinimumError
from jaxreg.losses.binary import softplus
from jaxreg.losses.likelihoods import Fault, Guess, Likelihood
from jaxreg.losses.registry import built_in_family

_SURE_LOG_RATE = 300  # A zero at a higher rate is a sure one all the same, and the rate could overflow.
_LEAST_SURE = 0.25  # At the start, at least this share of the zeros are sure ones.


def _zero_inflated_poisson(p: Array, y: Array) -> Array:
    log_rate, log_odds = p
    # A count's Poisson loss above its least, which keeps the digits of large counts.
    misfit = jnp.where(y > 0, log_rate - jnp.log(jnp.maximum(y, 1)), 0)
    poisson = y * (jnp.expm1(misfit) - misfit)
    # A zero's loss is that of its likelier cause, less what the other adds. So nothing cancels.
    rate = jnp.exp(jnp.where(log_rate < _SURE_LOG_RATE, log_rate, _SURE_LOG_RATE))
    is_sure = (y == 0) & (log_odds + rate > 0)
    sign = 1.0 - 2.0 * is_sure
    of_zero = (1 + sign) / 2 * rate - softplus(sign * (log_odds + rate))
    return softplus(sign * log_odds) + jnp.where(y > 0, poisson, of_zero)


def _mean(p: Array) -> Array:
    xp = namespace(p)
    return xp.exp(p[..., 0] - xp.logaddexp(0, p[..., 1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class ZeroInflatedPoisson(Likelihood):
    labels = ("count", "zero")
    is_of_counts = True

    def faults(self, y: np.ndarray) -> Iterator[Fault]:
        yield Fault((y < 0) | (y != np.floor(y)), "whole numbers from zero")

    def statistics(self, y: np.ndarray, offset: np.ndarray | float) -> Sequence[np.ndarray]:
        return y == 0, y, (y > 0) * np.exp(offset)

    def guess(self, means: np.ndarray, deviations: np.ndarray) -> Guess:
        """The rate of the positive counts, with the zeros that it leaves unexplained."""
        zeros, mean, exposure = means
        if not mean:
            raise NoMinimumError("No minimum exists: every count is zero. Check y.", ["intercept"])
        if not deviations[0]:
            raise NoMinimumError(
                "No minimum exists: no count is zero, so the chance of a sure zero falls for ever. "
                "Use losses.poisson.",
                ["zero:intercept"],
            )
        count = mean / (1 - zeros)
        sure = max((zeros - np.exp(-count)) / -np.expm1(-count), _LEAST_SURE * zeros)
        return Guess([np.log(mean / exposure), np.log(sure / (1 - sure))], [count**-0.5, 1])

    def log_constants(self, y: np.ndarray) -> np.ndarray:
        return special(y).xlogy(y, y) - y - special(y).gammaln(y + 1)

    def explained_recession(self, moves: np.ndarray, single_out: str) -> str | None:
        if not single_out and moves[1] < 0:
            return "there are no more zeros than Poisson counts would have. Use losses.poisson"
        return f"the rows that {single_out} are all zero, or have no excess of zeros" if single_out else None


zero_inflated_poisson = ZeroInflatedPoisson(
    built_in_family("zero_inflated_poisson", _zero_inflated_poisson, _mean, convex=None, attained=False),
    size=2,
)
"""A row is a sure zero with log-odds `p[1]`, and otherwise a Poisson count with mean `exp(p[0])`.

With one formula, the chance of a sure zero is the same for all rows. `predict` gives the mean count.

>>> import jaxreg
>>> rows = {"y": [0, 0, 2, 3, 0, 0, 6, 9], "x": [0, 0, 0, 0, 1, 1, 1, 1]}
>>> fit = jaxreg.fit(["y ~ x", "~ 1"], rows, loss=zero_inflated_poisson)
>>> fit.names, fit.predict({"x": [0, 1]}).round(1)
(['intercept', 'x', 'zero:intercept'], array([1.2, 3.9]))
"""

"""Weibull survival times with right censoring, as an accelerated failure time model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace, special
from jaxreg.errors import NoMinimumError
from jaxreg.losses.likelihoods import Fault, Guess, Likelihood
from jaxreg.losses.registry import built_in_family


def _weibull(p: Array, y: Array) -> Array:
    (location, log_scale), (time, event) = p, y
    z = (jnp.log(time) - location) * jnp.exp(-log_scale)
    return jnp.exp(z) - event * (z - log_scale - jnp.log(time))


def _mean(p: Array) -> Array:
    xp = namespace(p)
    return xp.exp(p[..., 0] + special(p).gammaln(1 + xp.exp(p[..., 1])))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Weibull(Likelihood):
    labels = ("location", "log_scale")
    target_names = ("time", "event")
    is_unimodal = True

    def faults(self, y: np.ndarray) -> Iterator[Fault]:
        time, event = y.T
        yield Fault(time <= 0, "a time above zero in its first column")
        yield Fault((event != 0) & (event != 1), "an event of 1, or 0 if censored, in its second column")

    def statistics(self, y: np.ndarray, offset: np.ndarray | float) -> Sequence[np.ndarray]:
        time, event = y.T
        return time * np.exp(-offset), event

    def guess(self, means: np.ndarray, deviations: np.ndarray) -> Guess:
        """The exponential distribution's estimate, at which no row's hazard can overflow."""
        exposure, events = means
        if not events:
            raise NoMinimumError(
                "No minimum exists: every row is censored, so the times could be any longer. The second "
                "target must be 1 where the event was seen, and 0 where it was not.",
                ["intercept"],
            )
        return Guess([np.log(exposure / events), 0], [1, 1])

    def explained_recession(self, moves: np.ndarray, single_out: str) -> str | None:
        return f"every row that {single_out} is censored" if single_out and not moves[1] else None


weibull = Weibull(built_in_family("weibull", _weibull, _mean, convex=None, attained=False), size=2)
"""`log(time) = p[0] + exp(p[1]) w`, where `exp(w)` is a standard exponential: R's `survreg`.

The targets are the time, and 1 if the event was seen then or 0 if the row was censored. A positive
coefficient means a longer time. `predict` gives the mean time.

>>> import jaxreg
>>> rows = {"time": [5, 8, 3, 9, 12, 20], "event": [1, 1, 1, 0, 1, 0], "dose": [0, 0, 0, 1, 1, 1]}
>>> fit = jaxreg.fit("time + event ~ dose", rows, loss=weibull)
>>> fit.names, round(float(fit["dose"]), 1)
(['intercept', 'dose', 'log_scale:intercept'], 1.3)
"""

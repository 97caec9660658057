"""The Tobit model: a normal target that is recorded as a limit wherever it lies beyond that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, namespace, special
from jaxreg.errors import NoMinimumError
from jaxreg.losses.likelihoods import Fault, Guess, Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.registry import built_in_family, is_number
from jaxreg.losses.replay import log_ndtr

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@np.errstate(over="ignore")
def _spellings(limit: Scalar) -> tuple[Array, Array]:
    """A limit, and what a column of float32 holds for it if it is a fraction such as 0.1."""
    xp = namespace(limit)
    return limit, xp.where(xp.floor(limit) == limit, limit, xp.float32(limit) * xp.ones_like(limit))


def _is_at(y: Array, limit: tuple[Array, Array]) -> Array:
    return (y == limit[0]) | (y == limit[1])


def _tobit(p: Array, y: Array, low: tuple[Array, Array], high: tuple[Array, Array]) -> Array:
    location, log_scale = p
    z = (y - location) * jnp.exp(-log_scale)
    side = 1.0 * _is_at(y, low) - _is_at(y, high)
    return jnp.where(side == 0, z**2 / 2 + log_scale + _LOG_ROOT_TWO_PI, -log_ndtr(side * z))


def _excess(gap: Array, scale: Array) -> Array:
    """The mean of `max(gap + scale * normal, 0)`."""
    z = gap / scale
    return gap * special(z).ndtr(z) + scale * namespace(z).exp(-(z**2) / 2 - _LOG_ROOT_TWO_PI)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Tobit(Likelihood):
    """Its parameters are the two limits, which may be infinite."""

    labels = ("location", "log_scale")
    is_unimodal = True

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(map(_spellings, self.parameters))

    def mean(self, linear: Array) -> Array:
        """That of the recorded target: the nearest value within the limits, and what the noise adds to it."""
        xp, (low, high) = namespace(linear), self.parameters
        location, scale = linear[..., 0], xp.exp(linear[..., 1])
        mean = location
        if math.isfinite(low):
            mean = low + _excess(location - low, scale)
            # Far above the limit, that sum would round the location to the limit's digits.
            mean = xp.where(location > low, location + _excess(low - location, scale), mean)
        return mean - _excess(location - high, scale) if math.isfinite(high) else mean

    def faults(self, y: np.ndarray) -> Iterator[Fault]:
        low, high = self.arguments
        yield Fault((y < low[0]) & ~_is_at(y, low), f"no value below the lower limit, {low[0]:.15g}")
        yield Fault((y > high[0]) & ~_is_at(y, high), f"no value above the upper limit, {high[0]:.15g}")

    def statistics(self, y: np.ndarray, offset: np.ndarray | float) -> Sequence[np.ndarray]:
        low, high = self.arguments
        return y - offset, ~(_is_at(y, low) | _is_at(y, high))

    def guess(self, means: np.ndarray, deviations: np.ndarray) -> Guess:
        (mean, seen), spread = means, deviations[0]
        if not seen:
            raise NoMinimumError(
                f"No minimum exists: every row is censored, at a limit of {self}. Check low and high.",
                ["intercept"],
            )
        spread = spread or abs(mean) or 1.0
        return Guess([mean, np.log(spread)], [spread, 1])

    def explained_recession(self, moves: np.ndarray, single_out: str) -> str | None:
        return f"every row that {single_out} is censored" if single_out and not moves[1] else None


_TOBIT = built_in_family("tobit", _tobit, convex=None, attained=False)


def tobit(low: float | None = 0, high: float | None = None) -> VectorLoss:
    """`y = clip(p[0] + exp(p[1]) z, low, high)` for a standard normal `z`. None is no limit.

    A target that equals a limit is censored. `predict` gives the mean of `y`, limits included.

    >>> import jaxreg
    >>> fit = jaxreg.fit([0, 1, 2, 3, 4, 5], [0, 0, 1, 0, 4, 5], loss=tobit(low=0))
    >>> fit.names, fit.coef.round(2)
    (['intercept', 'x0', 'log_scale:intercept'], array([1.75]))
    """
    limits = -math.inf if low is None else low, math.inf if high is None else high
    if not (all(map(is_number, limits)) and limits[0] < limits[1]):
        raise ValueError(f"tobit's low and high must be numbers or None, in order, not {low!r} and {high!r}.")
    return Tobit(_TOBIT, tuple(map(float, limits)), size=2)

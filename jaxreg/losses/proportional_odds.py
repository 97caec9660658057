"""The proportional odds model for ordered categories (McCullagh, 1980).

Its predictors are a row's place on a latent scale, then the thresholds between the categories. A row's loss
depends on only two of those, so its derivatives are taken in three numbers, however many there are.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, namespace, special
from jaxreg.errors import NoMinimumError
from jaxreg.losses.binary import softplus
from jaxreg.losses.hessians import IndexedHessians
from jaxreg.losses.likelihoods import Guess, Likelihood, replayed
from jaxreg.losses.predictors import BLOCK_CELLS
from jaxreg.losses.registry import built_in_family

MAX_CATEGORIES = 1000


def _interval(p: Array, has_ends: Array) -> Array:
    """`-log(sigmoid(upper - place) - sigmoid(lower - place))`, as a product in which nothing cancels."""
    (place, lower, upper), (has_lower, has_upper) = p, has_ends
    gap = jnp.where(has_lower * has_upper > 0, upper - lower, 1)
    tails = has_lower * softplus(lower - place) + has_upper * softplus(place - upper)
    return tails - has_lower * has_upper * jnp.log(-jnp.expm1(-gap))


def _relevant(y: Array, count: int) -> tuple[Array, Array]:
    """The three predictors of each category, and whether its two ends exist. The first stands in for none."""
    xp, y = namespace(y), y.astype(int)
    places = xp.stack([0 * y, y, (y + 1) * (y + 1 < count)])
    return places, places[1:] > 0


def _ordinal(p: Array, y: Array) -> Array:
    places, has_ends = _relevant(y, len(p))
    return _interval(p[places], has_ends.astype(p.dtype))


def _probabilities(p: Array) -> Array:
    xp, expit = namespace(p), special(p).expit
    margins, ones = p[..., 1:] - p[..., :1], xp.ones_like(p[..., :1])
    below_upper = xp.concatenate([expit(margins), ones], axis=-1)
    above_lower = xp.concatenate([ones, expit(-margins)], axis=-1)
    widths = xp.concatenate([ones, -xp.expm1(p[..., 1:-1] - p[..., 2:]), ones], axis=-1)
    return below_upper * above_lower * widths


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Ordinal(Likelihood):
    """It has as many predictors as categories."""

    categories: tuple[Any, ...] = field(default=(), metadata={"static": True})
    """In order, once a fit has seen them."""

    @property
    def labels(self) -> tuple[str, ...]:  # type: ignore[override]
        # One missing value turns a column of integers into floats, which should not rename the thresholds.
        names = (int(c) if isinstance(c, float) and c.is_integer() else c for c in self.categories)
        return "latent", *(f"{lower}|{upper}" for lower, upper in itertools.pairwise(names))

    @property
    def rows_per_block(self) -> int:
        return BLOCK_CELLS // (8 * self.n_predictors)

    def derivatives(
        self, predictions: Array, targets: Array, width: Scalar | None = None
    ) -> tuple[Array, ...]:
        count = len(predictions)
        places, has_ends = _relevant(targets, count)
        relevant = predictions.take(places * len(targets) + np.arange(len(targets)))
        values, own, hessians = replayed(_interval, relevant, tuple(has_ends))
        indexed = IndexedHessians(hessians.entries, places, count)
        return values, indexed.spread(own), indexed

    def statistics(self, y: np.ndarray, offset: np.ndarray | float) -> Sequence[np.ndarray]:
        return [offset + 0.0 * y, *(y == k for k in range(self.n_predictors))]

    def guess(self, means: np.ndarray, deviations: np.ndarray) -> Guess:
        """The thresholds that give each category its share."""
        offset, shares = means[0], means[1:]
        if not shares.all():
            raise NoMinimumError(
                f"No minimum exists: category {self.categories[shares.argmin()]!r} is empty. It has no rows "
                "of positive weight, so nothing places its thresholds. Remove it from the categories.",
                ["intercept"],
            )
        below, above = np.cumsum(shares)[:-1], np.cumsum(shares[::-1])[-2::-1]
        return Guess(np.append(0, offset + np.log(below / above)), np.ones(len(shares)))

    def explained_recession(self, moves: np.ndarray, single_out: str) -> str | None:
        return f"the rows that {single_out} lie wholly above or below the others" if single_out else None


ordinal = Ordinal(built_in_family("ordinal", _ordinal, _probabilities, attained=False))
"""`logit P(y <= k) = threshold[k] - X @ coef`: R's `polr`. A positive coefficient means a higher category.

`y` holds numbers, or an ordered categorical. `params` has the coefficients, then the thresholds; there is no
intercept. `predict` gives each category's probability, and `classify` the likeliest.

>>> import jaxreg
>>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 2, 3, 1, 2, 3, 3], loss=ordinal)
>>> fit.names, fit.classify([0, 1]).tolist()
(['x0', '1|2', '2|3'], [1, 3])
"""

"""Objectives whose rows are all at hand, with the predictions' Jacobian as one array."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon
from jaxreg.losses import Loss, logistic
from jaxreg.losses.derivatives import exact_terms, off_kinks
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.linear import LinearProblem

_STAGE = 1024


class Table(NamedTuple):
    """Rows in a solver's coordinates: the predictions are `point @ design + offset`."""

    design: Array
    """One row per parameter, so that sums over the data run along memory."""
    y: Array
    shares: Array
    """The weights, which add up to one."""
    offset: Array

    def predict(self, point: Array) -> Array:
        return self.times(point) + self.offset

    def times(self, point: Array) -> Array:
        """The predictions without the offset."""
        return point @ self.design

    def pull(self, values: Array) -> Array:
        """The sum of the rows, each times its value."""
        return self.design @ values

    def squares(self) -> Array:
        """About each row's squared length."""
        return (self.design**2).sum(axis=0)

    def gram(self, factors: Array) -> Array:
        """The weighted mean of `factor * row * row'`."""
        return (self.design * (self.shares * factors)[None]) @ self.design.T


def terms_at(loss: Loss, predictions: Array, y: Array, size: Array, width: Array | None) -> tuple[Array, ...]:
    """`row_terms`, a rounding error away from any kink that a user's loss may have."""
    if loss.family is logistic.family and width is None:
        return exact_terms(lambda p, y: _softplus((1 - 2 * y) * p), predictions, y)
    return loss.derivatives(off_kinks(predictions, size) if loss.is_custom else predictions, y, width)


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """`log(1 + exp(x))` by the series of `atanh`: XLA's CPU logarithm takes one number at a time."""
    small = jnp.exp(jnp.where(x > 0, -x, x))
    ratio, series = small / (2 + small), jnp.zeros_like(small)
    for k in reversed(range(math.ceil(-math.log(epsilon(x), 9)))):
        series = series * ratio**2 + 2 / (2 * k + 1)
    return jnp.maximum(x, 0) + ratio * series


@_softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x, positive = primals[0], primals[0] > 0
    small = jnp.exp(jnp.where(positive, -x, x))
    return _softplus(x), jnp.where(positive, 1, small) / (1 + small) * tangents[0]


def evaluation(table: Any, terms: tuple[Array, ...], size: Array | None) -> Evaluation:
    """The sums over rows with these `row_terms`. With a Jacobian as design, the Hessian is Gauss-Newton's.

    Without a `size`, it is that of the offset. The design may be a short list of columns: all sums then take
    one loop over the rows, and no matrix is stored.
    """
    shares, (values, slopes, curvatures, *slack) = table.shares, terms
    parts = [
        values,
        abs(values),
        slopes**2,
        abs(curvatures),
        *slack,
        *([table.offset**2] if size is None else []),
    ]
    if isinstance(table, Table) and isinstance(design := table.design, list):
        upper = np.triu_indices(len(design))
        products = [curvatures * design[j] * design[k] for j, k in zip(*upper, strict=True)]
        sums = _means([*parts, *(slopes * column for column in design), *products], shares)
        places = np.zeros((len(design),) * 2, int)
        places[upper] = places.T[upper] = len(parts) + len(design) + np.arange(len(products))
        gradient, hessian = sums[len(parts) : -len(products)], sums[places]
    else:
        sums, gradient, hessian = _means(parts, shares), table.pull(shares * slopes), table.gram(curvatures)
    slope, size = jnp.sqrt(sums[2]), jnp.sqrt(sums[len(parts) - 1]) if size is None else size
    rounding, gap = 8 * epsilon(sums) * (sums[1] + slope * size), sums[4] if slack else jnp.zeros_like(slope)
    return Evaluation(sums[0], gradient, hessian, slope, sums[3], size, rounding, gap)


def _means(parts: list[Array], shares: Array) -> Array:
    """Weighted means, in one pass. `shares` is one number where the weights are equal."""
    return _sums([shares * part for part in parts]) if jnp.ndim(shares) else shares * _sums(parts)


def _sums(parts: list[Array]) -> Array:
    """Long sums add up in two stages, which spreads them over the cores and keeps rounding errors small."""

    def along(parts: Iterable[Array], axis: int) -> Array:
        totals = jax.lax.reduce(tuple(parts), zeros, lambda a, b: tuple(map(jnp.add, a, b)), (axis,))
        return jnp.stack(totals)

    zeros, whole = (np.zeros((), parts[0].dtype),) * len(parts), len(parts[0]) // _STAGE * _STAGE
    if whole <= _STAGE:
        return along(parts, 0)
    blocks = along((part[:whole].reshape(-1, _STAGE) for part in parts), 1)
    return blocks.sum(axis=1) + along((part[whole:] for part in parts), 0)


@dataclass(frozen=True)
class ResidentProblem(LinearProblem):
    """A linear model that keeps its standardised design, rather than form it anew at each step."""

    table: Any = None
    """A `Table`, or something with its products."""

    def terms(self, point: Array, width: Array | None = None) -> tuple[Array, ...]:
        """Each row's value, slope and curvature."""
        return terms_at(self.loss, self.table.predict(point), self.table.y, self.magnitude(point), width)

    def evaluate(
        self, point: Array, width: Array | None = None, hessian: bool = True, kept: Any = None
    ) -> Evaluation:
        return self.penalized(point, evaluation(self.table, self.terms(point, width), self.magnitude(point)))

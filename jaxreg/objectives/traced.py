"""Objectives inside a trace, where all rows are at hand and their sums take one loop."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon
from jaxreg.design.products import Design, ExplicitDesign
from jaxreg.losses import Loss, logistic
from jaxreg.losses.derivatives import exact_terms, off_kinks
from jaxreg.losses.hessians import gram_of
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.linear import LinearProblem, evaluation_from_means
from jaxreg.rows import Block

_STAGE = 1024  # Rows in each partial sum.


@dataclass(frozen=True, kw_only=True)
class TracedProblem(LinearProblem):
    """A linear model whose rows are one block, with one `Design` for all steps."""

    design: Design
    block: Block
    """Its weights add up to one."""

    def predictions(self, point: Array) -> Array:
        return self.block.plus_offset(self.design.matvec(self.shaped(point)))

    def terms(self, point: Array, width: Array | None = None) -> tuple[Array, ...]:
        """Each row's value, slope and curvature."""
        return terms_at(self.loss, self.predictions(point), self.block.y, self.magnitude(point), width)

    def evaluate(
        self, point: Array, width: Array | None = None, hessian: bool = True, kept: Any = None
    ) -> Evaluation:
        terms, shares = self.terms(point, width), self.block.weights
        sums = _means(_summands(terms), shares)
        gradient = self.design.rmatvec(terms[1] * shares).ravel()
        matrix = gram_of(self.design, terms[2] * shares) if hessian else None
        return self.penalized(point, evaluation_from_means(sums, gradient, matrix, self.magnitude(point)))


class Linearization(NamedTuple):
    """A model linearised at a point: a step changes the predictions to `step @ design + offset`."""

    design: Array
    """One row per parameter, so that sums over the data run along memory."""
    y: Array
    shares: Array
    """The weights, which add up to one."""
    offset: Array

    def gram(self, factors: Array) -> Array:
        """The weighted mean of `factor * row * row'`."""
        return ExplicitDesign(self.design.T).gram(self.shares * factors)


def terms_at(loss: Loss, predictions: Array, y: Array, size: Array, width: Array | None) -> tuple[Array, ...]:
    """`Loss.derivatives`, a rounding error away from any kink that a user's loss may have."""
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


def evaluation(table: Linearization, terms: tuple[Array, ...], size: Array | None) -> Evaluation:
    """The sums of the rows' derivatives. With a Jacobian as design, the Hessian is Gauss-Newton's.

    Without a `size`, it is that of the offset. The design may be a short list of columns: all sums then take
    one loop over the rows, and no matrix is stored.
    """
    design, slopes, curvatures = table.design, terms[1], terms[2]
    parts = [*_summands(terms), table.offset**2]
    count = len(parts)
    if isinstance(design, list):
        upper = np.triu_indices(len(design))
        products = [curvatures * design[j] * design[k] for j, k in zip(*upper, strict=True)]
        sums = _means([*parts, *(slopes * column for column in design), *products], table.shares)
        places = np.zeros((len(design),) * 2, int)
        places[upper] = places.T[upper] = count + len(design) + np.arange(len(products))
        gradient, hessian = sums[count : -len(products)], sums[places]
    else:
        sums = _means(parts, table.shares)
        gradient, hessian = design @ (table.shares * slopes), table.gram(curvatures)
    size = jnp.sqrt(sums[count - 1]) if size is None else size
    return evaluation_from_means(sums[: count - 1], gradient, hessian, size)


def _summands(terms: tuple[Array, ...]) -> list[Array]:
    """For each row: its value, the value's size, its squared slope, its curvature's size, and any slack."""
    values, slopes, curvatures, *slack = terms
    squares = slopes**2 if slopes.ndim == 1 else (slopes**2).sum(axis=0)
    return [values, abs(values), squares, abs(curvatures), *slack]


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

"""Multinomial loss. A row's Hessian is `diag(p) - p p'`, which autodiff would form for every row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, namespace
from jaxreg.design.products import Design, ExplicitDesign, ImplicitDesign
from jaxreg.losses.hessians import RowHessians
from jaxreg.losses.predictors import BLOCK_CELLS, VectorLoss
from jaxreg.losses.registry import built_in_family
from jaxreg.rows.host import even_spans

_CACHED_CELLS = 2**17  # A product's operand with so many stays in the processor's cache.
_FEWEST_ROWS = 512  # In a block or a product; fewer would leave BLAS idle.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Multinomial(VectorLoss):
    """Its targets are the numbers of classes, or have a count for each class."""

    @property
    def is_multinomial(self) -> bool:
        return True

    @property
    def rows_per_block(self) -> int:
        return max(BLOCK_CELLS // self.n_predictors, _FEWEST_ROWS)

    def settled(self, size: int, targets: Array, dtype: Any) -> Self:
        return replace(self, size=size, is_shift_invariant=True)

    def derivatives(
        self, predictions: Array, targets: Array, width: Scalar | None = None
    ) -> tuple[Array, ...]:
        if namespace(predictions) is not np:
            return super().derivatives(predictions, targets)
        margins = predictions - predictions.max(axis=0)
        return _of_counts(margins, targets) if targets.ndim == 2 else _of_labels(margins, targets)


def _of_counts(margins: np.ndarray, counts: np.ndarray) -> tuple[Array, ...]:
    odds, trials = np.exp(margins, order="C"), counts.sum(axis=1)
    total = odds.sum(axis=0)
    values = trials * np.log(total) - np.einsum("ik,ki->i", counts, margins)
    chances = odds / total
    return values, chances * trials - counts.T, SoftmaxHessians(chances, trials)


def _of_labels(margins: np.ndarray, labels: np.ndarray) -> tuple[Array, ...]:
    """Summing the other classes apart keeps the digits of a slope near zero, which `p - 1` would lose."""
    places = labels.astype(np.intp) * len(labels) + np.arange(len(labels))
    slopes = np.exp(margins, order="C")
    own = slopes.take(places)
    slopes.put(places, 0)
    others = slopes.sum(axis=0)
    total = own + others
    slopes *= 1 / total
    chances = slopes.copy()
    chances.put(places, own / total)
    slopes.put(places, -others / total)
    values = np.log1p(others + (own - 1)) - margins.take(places)
    return values, slopes, SoftmaxHessians(chances, np.ones(len(labels)))


@dataclass(frozen=True)
class SoftmaxHessians(RowHessians):
    """`factor * (diag(p) - p p')` for each row."""

    chances: np.ndarray
    factors: np.ndarray

    def __mul__(self, weights: np.ndarray) -> "SoftmaxHessians":
        return SoftmaxHessians(self.chances, self.factors * weights)

    def __abs__(self) -> np.ndarray:
        purity = np.einsum("ki,ki->i", self.chances, self.chances)
        return self.factors * np.maximum(1 - purity, 0) / len(self.chances)

    def diagonal(self) -> np.ndarray:
        return self.factors * self.chances * (1 - self.chances)

    def least(self) -> np.ndarray:
        return self.factors * self.chances.min(axis=0)

    def times(self, changes: np.ndarray) -> np.ndarray:
        changes -= np.einsum("ki,ki->i", self.chances, changes)
        changes *= self.chances
        changes *= self.factors
        return changes

    def gram(self, design: Design) -> np.ndarray:
        if isinstance(design, ExplicitDesign):
            products = self._symmetric_product(design.matrix)
        elif isinstance(design, ImplicitDesign) and isinstance(design.x, np.ndarray):
            products = self._symmetric_product(design.dense())
        else:
            products = self._pair_by_pair(design)
        # A row's Hessian sums to zero over the classes, which gives its diagonal without cancellation.
        each = np.arange(len(products))
        products[each, :, each] = 0
        products[each, :, each] = -products.sum(axis=2)
        return -products.reshape(len(each) * products.shape[1], -1)

    def _symmetric_product(self, matrix: np.ndarray) -> np.ndarray:
        """`X' diag(factors p[k] p[m]) X` at `[k, :, m, :]`."""
        count, width = len(self.chances), matrix.shape[1]
        roots, products = self.chances * np.sqrt(self.factors), np.zeros((count * width, count * width))
        for span in even_spans(len(matrix), max(_CACHED_CELLS // len(products), _FEWEST_ROWS)):
            crossed = roots[:, None, span] * np.ascontiguousarray(matrix[span].T)
            crossed = crossed.reshape(len(products), -1)
            products += crossed @ crossed.T
        return products.reshape(count, width, count, width)

    def _pair_by_pair(self, design: Design) -> np.ndarray:
        """The same for `k` other than `m`, with no dense copy of the columns."""
        count, width = len(self.chances), len(design.rmatvec(self.factors))
        products = np.empty((count, width, count, width))
        for k, m in zip(*np.triu_indices(count, 1), strict=True):
            products[k, :, m] = products[m, :, k] = design.gram(
                self.factors * self.chances[k] * self.chances[m]
            )
        return products


def _multinomial(p: Array, y: Array) -> Array:
    if jnp.ndim(y) == jnp.ndim(p):
        return -jnp.sum(y * jax.nn.log_softmax(p), axis=-1)
    # Margins over the true class keep the digits of a slope near zero, which `softmax - 1` would lose.
    true = jnp.expand_dims(y, -1) == jnp.arange(p.shape[-1]).reshape((1,) * jnp.ndim(y) + (-1,))
    return jax.nn.logsumexp(jnp.where(true, 0, p - jnp.sum(true * p, axis=-1, keepdims=True)), axis=-1)


def _softmax(p: Array) -> Array:
    if namespace(p) is not np:
        return jax.nn.softmax(p)
    from scipy.special import softmax

    # With a class to a row of memory, the sums over classes run along whole vectors.
    return softmax(np.asfortranarray(p), axis=-1)


multinomial = Multinomial(built_in_family("multinomial", _multinomial, _softmax, attained=False))
"""`log(sum(exp(p))) - p[y]`: multi-class logistic regression. `y` holds labels, or a count for each class.

>>> import jaxreg
>>> jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=multinomial).classify([1]).tolist()
['b']
"""

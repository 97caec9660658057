"""Multinomial loss and its derivatives on the host, where a row's Hessian is `diag(p) - p p'`.

Autodiff would form that matrix for every row. Arrays here have a row for each class.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.rows.host import even_spans

_CELLS = 2**17


class Softmax(NamedTuple):
    values: np.ndarray
    slopes: np.ndarray
    chances: np.ndarray
    counts: np.ndarray | float
    """How many outcomes each row stands for."""

    @classmethod
    def of(cls, predictions: np.ndarray, y: np.ndarray) -> "Softmax":
        """`y` holds each row's class, or its count of each. The predictions are overwritten."""
        predictions -= predictions.max(axis=0)
        slopes = np.exp(predictions, order="C")
        if y.ndim == 2:
            total, counts = slopes.sum(axis=0), y.sum(axis=1)
            values, chances = counts * np.log(total) - np.einsum("ik,ki->i", y, predictions), slopes / total
            return cls(values, chances * counts - y.T, chances, counts)
        # Summing the other classes apart keeps the digits of a slope near zero, which `p - 1` would lose.
        places = y * len(y) + np.arange(len(y))
        own = slopes.take(places)
        slopes.put(places, 0)
        others = slopes.sum(axis=0)
        total = own + others
        slopes *= 1 / total
        chances = slopes.copy()
        chances.put(places, own / total)
        slopes.put(places, -others / total)
        return cls(np.log1p(others + (own - 1)) - predictions.take(places), slopes, chances, 1.0)

    @property
    def curvatures(self) -> np.ndarray:
        """The mean of each row's diagonal."""
        purity = np.einsum("ki,ki->i", self.chances, self.chances)
        return self.counts * np.maximum(1 - purity, 0) / len(self.chances)

    def times(self, changes: np.ndarray) -> np.ndarray:
        """Each row's Hessian times its change in predictions, which is overwritten."""
        changes -= np.einsum("ki,ki->i", self.chances, changes)
        changes *= self.chances
        return changes if np.ndim(self.counts) == 0 else changes * self.counts

    def pair_products(self, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`design' diag(weights p[k] p[m]) design` at `[k, :, m, :]`, as one symmetric product."""
        count, size = len(self.chances), design.shape[1]
        factors, products = self.chances * np.sqrt(weights * self.counts), np.zeros((count * size,) * 2)
        for span in even_spans(len(design), max(_CELLS // len(products), 512)):
            crossed = (factors[:, None, span] * np.ascontiguousarray(design[span].T)).reshape(
                len(products), -1
            )
            products += crossed @ crossed.T
        return products.reshape(count, size, count, size)


def hessian_from_pairs(products: np.ndarray) -> np.ndarray:
    """A row's Hessian sums to zero over the classes, which gives its diagonal without cancellation."""
    each = np.arange(len(products))
    products[each, :, each] = 0
    products[each, :, each] = -products.sum(axis=2)
    return -products

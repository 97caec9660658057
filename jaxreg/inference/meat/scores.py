"""The squares of the rows' scores, summed: the meat of a sandwich.

A row's score is `weight * (slope * z + drift)`, where `drift` is the penalty's gradient.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference.bread.curvature import Bread
from jaxreg.rows import Block


class ScoreSums(NamedTuple):
    """The three terms of the square, which add up over blocks."""

    products: np.ndarray
    slopes: np.ndarray
    total: float

    @classmethod
    def of(
        cls, bread: Bread, block: Block, factors: np.ndarray, slopes: np.ndarray, squares: Any
    ) -> "ScoreSums":
        """`factors` are the squared weights, corrected. `squares` stand for `factors * slopes**2`."""
        whitened = bread.whitened
        crossed = whitened.sums(block, factors * slopes) if bread.drift.any() else bread.drift
        return cls(whitened.products(block, squares), crossed, factors.sum())

    def meat(self, bread: Bread) -> np.ndarray:
        mixed = np.outer(self.slopes + self.total * bread.drift / 2, bread.drift)
        return bread.whitened.finish(self.products) + mixed + mixed.T

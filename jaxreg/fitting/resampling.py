"""Which rows each draw of a bootstrap picks, as factors on their weights."""

from dataclasses import dataclass

import numpy as np

from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inputs.data import Data

_CASES_PER_ROW, _FEW_CASES = 32, 2**15
"""Up to either, cases are drawn one by one, so that a seed gives the very draws of the repeated rows."""


@dataclass(frozen=True)
class Resampling:
    """Of the rows of positive weight."""

    seed: int
    n_rows: int
    labels: np.ndarray | None
    """Each row's group, counted from 0, where whole groups are drawn."""
    frequencies: np.ndarray | None

    @classmethod
    def of(cls, data: Data, codes: np.ndarray | None, seed: int) -> "Resampling":
        """`codes` give the group of every row."""
        used = np.arange(len(data.y)) if data.weights is None else np.flatnonzero(data.weights)
        labels = None if codes is None else np.unique(codes[used], return_inverse=True)[1]
        if labels is not None and not labels.any():
            raise NoErrorsError("groups puts every row in one group, so every draw would be the same.")
        return cls(seed, len(used), labels, None if data.frequencies is None else data.frequencies[used])

    def factors(self, draw: int) -> np.ndarray:
        """How often the draw picks each row; with frequencies, the mean of that over the row's cases."""
        if self.labels is not None:
            return counts(self.seed, draw, self.labels.max() + 1)[self.labels]
        if self.frequencies is None:
            return counts(self.seed, draw, self.n_rows)
        n_cases = int(self.frequencies.sum())
        if n_cases <= max(_CASES_PER_ROW * self.n_rows, _FEW_CASES):
            starts = (np.cumsum(self.frequencies) - self.frequencies).astype(np.intp)
            picks = np.add.reduceat(counts(self.seed, draw, n_cases), starts)
        else:
            picks = np.random.default_rng([self.seed, draw]).multinomial(n_cases, self.frequencies / n_cases)
        return picks / self.frequencies


def counts(seed: int, draw: int, size: int) -> np.ndarray:
    """How often a draw picks each of `size` rows or groups."""
    return np.bincount(np.random.default_rng([seed, draw]).integers(size, size=size), minlength=size)

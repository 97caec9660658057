"""Rows that are not independent: they lie in clusters, in one way or several, or follow each other in time.

Either way, the meat of the sandwich is made from sums of the rows' scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.meat import clusters
from jaxreg.inference.reference import Support

OVERLAP_GAIN = 1.5
"""Windows that overlap have this many times the degrees of freedom of those that do not."""
_NEGATIVE = 1e-10  # Relative to the largest eigenvalue. One that is less far below zero is rounding.

Meat = Callable[[np.ndarray], tuple[np.ndarray, int]]
"""From each row's cluster, by position, to the meat with no correction, and the number of clusters."""


@dataclass(frozen=True)
class Clusters:
    """Two rows may be related if they share a cluster in any way (Cameron, Gelbach and Miller, 2011)."""

    ways: tuple[np.ndarray, ...]
    """For each, the rows' clusters, by position."""
    factor: float | None = None
    """One factor for small samples on all terms of the meat; None for each term's own."""

    @classmethod
    def of(cls, ways: Sequence[np.ndarray]) -> "Clusters":
        """Without a way whose clusters lie within another's, since its terms would cancel."""
        kept = list(ways)
        for place in reversed(range(len(kept))):
            others = kept[:place] + kept[place + 1 :]
            if any(is_nested(kept[place], other) for other in others):
                kept = others
        return cls(tuple(kept))

    def overlaps(self) -> Iterator[tuple[int, np.ndarray]]:
        """The clusters that two or more ways make together, with their sign by inclusion and exclusion."""
        for count in range(2, len(self.ways) + 1):
            for chosen in combinations(self.ways, count):
                codes = chosen[0]
                for other in chosen[1:]:
                    codes = np.unique(codes * (other.max() + 1) + other, return_inverse=True)[1]
                yield (1 if count % 2 else -1), codes

    def overlap_meat(self, meat_of: Meat, n_rows: int, residual_dof: float) -> Any:
        """What to add to the ways' own meats, so that no pair of rows counts twice."""
        total = 0.0
        for sign, codes in self.overlaps():
            meat, count = meat_of(codes)
            total += sign * meat * (self.factor or clusters.correction(count, n_rows, residual_dof))
        return total


def clustered_label(counts: Sequence[int], is_clipped: bool = False) -> str:
    label = f"clustered in {' by '.join(f'{count:,}' for count in counts)} groups"
    return f"{label}, negative eigenvalues set to zero" if is_clipped else label


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether all rows of each inner code share one outer code."""
    around = np.zeros(inner.max() + 1, outer.dtype)
    around[inner] = outer
    return np.array_equal(around[inner], outer)


def is_indefinite(meat: np.ndarray) -> bool:
    if not np.isfinite(meat).all():
        return False
    eigenvalues = np.linalg.eigvalsh(meat)
    return eigenvalues.min(initial=0) < -_NEGATIVE * eigenvalues.max(initial=0)


def without_negative_eigenvalues(meat: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The meat that gives the covariance `directions @ meat @ directions.T` less its negative eigenvalues."""
    # Sorting and pivoting grade the matrix from large to small, which keeps its small eigenvalues accurate.
    directions = directions[np.argsort(-np.abs(directions).max(axis=1))]
    _, triangle, order = scipy.linalg.qr(directions, mode="economic", pivoting=True)
    eigenvalues, axes = scipy.linalg.eigh(triangle @ meat[np.ix_(order, order)] @ triangle.T, driver="ev")
    root = scipy.linalg.solve_triangular(triangle, axes * np.sqrt(np.maximum(eigenvalues, 0)))
    root = root[np.argsort(order)]
    return root @ root.T


@dataclass(frozen=True)
class Series:
    """Rows may be related if their times are close (Newey and West, 1987).

    Those of one time are summed first (Driscoll and Kraay, 1998).
    """

    times: np.ndarray
    """For each row, by position, the rank of its time among those of the fitted rows."""
    lags: int
    is_default: bool
    """Whether the lags were chosen here."""

    @classmethod
    def of(cls, codes: np.ndarray, fitted: np.ndarray, lags: int | None) -> "Series":
        """`codes` rise with time, and `fitted` are the positions of the rows that count."""
        ranks = np.cumsum(np.bincount(codes[fitted], minlength=codes.max() + 1) > 0)
        times, n_times = np.maximum(ranks - 1, 0)[codes], int(ranks[-1])
        if n_times < 2:
            raise NoErrorsError("All rows have the same time; HAC errors need at least two times.")
        if lags is None:
            # The rule of Lazarus, Lewis, Stock and Watson (2018), which aims at the coverage of intervals.
            return cls(times, min(int(np.ceil(1.3 * np.sqrt(n_times))), n_times) - 1, True)
        if lags >= n_times:
            raise ValueError(f"lags must be less than the number of times, {n_times:,}, not {lags:,}.")
        return cls(times, int(lags), False)

    @property
    def n_times(self) -> int:
        return int(self.times.max()) + 1

    @property
    def n_groups(self) -> int | None:
        """As in `Covariance`. The default lags are many, so their intervals always follow the support."""
        return None if self.is_default else self.n_times

    def dof(self, n_rows: int, residual_dof: float) -> float | None:
        """The conventional degrees of freedom; None for those of independent rows."""
        if self.n_times < n_rows:
            return self.n_times - 1
        return residual_dof if self.is_default else None

    def support_of_mean(self, size: int) -> Support:
        """For parameters on which all times bear alike (Kiefer and Vogelsang, 2005)."""
        share = (self.lags + 1) / self.n_times
        retained, dof = 1 - share + share**2 / 3, OVERLAP_GAIN / share
        return Support(np.ones(size), np.full(size, retained), np.full(size, dof))

    @property
    def label(self) -> str:
        return f"HAC (Newey-West, {self.lags:,} lag{'s' * (self.lags != 1)} of {self.n_times:,} times)"


Dependence = Clusters | Series

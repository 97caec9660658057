"""The exact weighted median of a value per row, in memory that does not grow with the rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxreg.rows.base import Block, Rows, sparse_safe

_KEPT = 2**21  # Values. So few are sorted.
_BINS = 2**14  # Into which a pass divides the range of more.
_TOP = int(np.float64(np.inf).view(np.int64))


class _Tally(NamedTuple):
    """The values in a range. They are counted as integers: a positive float's bits keep its order."""

    below: float
    bins: np.ndarray
    size: int
    inside: list[np.ndarray]
    """The values over their weights, unless they are too many."""

    def merge(self, other: "_Tally") -> "_Tally":
        size = self.size + other.size
        inside = self.inside + other.inside if size <= _KEPT else []
        return _Tally(self.below + other.below, self.bins + other.bins, size, inside)


def weighted_median(
    values: np.ndarray, weights: np.ndarray | None, below: float = 0, total: float | None = None
) -> float:
    """Integer weights give the median of repeated values.

    The values may be the middle of a larger set of weight `total`, of which `below` is that of smaller ones.
    """
    if weights is None:
        return float(np.median(values))
    halves = _halves(weights.sum() if total is None else total)
    return float(_reaching(values, weights, halves - below).mean())


def bounded_median(
    rows: Rows, sizes: Callable[[Block], np.ndarray], weight: float, n_rows: int, near: float | None = None
) -> float:
    """Of `sizes(block)`, which are zero or more. Each pass narrows a range, until its values can be kept.

    The first range is around `near`, which should be all but exact, or else around a sample's median.
    """

    @cache
    def tally(low: int, high: int) -> _Tally:
        @sparse_safe
        def count(block: Block) -> _Tally:
            values, weights = np.fmin(sizes(block), np.inf), block.weights
            bits = values.view(np.int64)
            inside = np.flatnonzero((bits >= low) & (bits <= high))
            bins = np.bincount((bits[inside] - low) // _step(low, high), weights[inside], _BINS)
            return _Tally(
                weights @ (bits < low), bins, len(inside), [np.array([values[inside], weights[inside]])]
            )

        return rows.reduce(count, merge=_Tally.merge)

    def reaching(wanted: float, low: int, high: int) -> float:
        found, step = tally(low, high), _step(low, high)
        if found.inside:
            values, weights = np.hstack(found.inside)
            return _reaching(values, weights, wanted - found.below)
        low += step * int(_first(found.below + np.cumsum(found.bins), wanted))
        if step == 1:
            return np.int64(low).view(np.float64)
        return reaching(wanted, low, min(low + step - 1, high))

    halves, first = _halves(weight), (0, _TOP)
    likely = first
    if near is not None:
        likely = _bits(near * (1 + min(1e-3 + 200 / n_rows, 0.5) * np.array([-1, 1])))
    elif rows.sample is not None and n_rows > len(rows.sample.y):
        likely = _likely_range(rows.sample, sizes)
    guess = tally(*likely)
    first = likely if guess.below < halves[0] and halves[1] < guess.below + guess.bins.sum() else first
    return float(np.mean([reaching(half, *first) for half in halves]))


def _step(low: int, high: int) -> int:
    return (high - low) // _BINS + 1


def _halves(weight: float) -> np.ndarray:
    """Where half the weight falls between two values, these reach one each, despite rounding."""
    return weight / 2 * (1 + np.array([-1e-12, 1e-12]))


def _reaching(values: np.ndarray, weights: np.ndarray, wanted: Any) -> Any:
    order = np.argsort(values)
    return values[order[_first(np.cumsum(weights[order]), wanted)]]


def _first(running: np.ndarray, wanted: Any) -> Any:
    return np.searchsorted(running, np.minimum(wanted, running[-1]))


def _likely_range(sample: Block, sizes: Callable[[Block], np.ndarray]) -> tuple[int, int]:
    """Four standard errors either side of the sample's median."""
    values, shares = np.fmin(sizes(sample), np.inf), sample.weights / sample.weights.sum()
    levels = np.clip(0.5 + 2 * np.sqrt(shares @ shares) * np.array([-1, 1]), 0, 1)
    return _bits(np.quantile(values, levels, weights=shares, method="inverted_cdf"))


def _bits(ends: np.ndarray) -> tuple[int, int]:
    low, high = ends.view(np.int64)
    return int(low), int(high)

"""The products of all pairs of scores whose codes are at most `lags` apart, with Bartlett's weights.

With no lags, that is the meat of clusters. The codes may be as many as the rows, so a block keeps only
those sums that another block's rows are related to.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.inference.meat import clusters
from jaxreg.rows.host import even_spans

_WINDOW_CELLS = 2**18  # The sums of a run of windows stay in the processor's cache.
_FEWEST_WINDOWS = 256  # In a run, so that their product is worth a call of BLAS.


class LaggedProducts(NamedTuple):
    """Of some blocks of rows."""

    settled: np.ndarray
    """The products of each pair that has a code outside `pending`."""
    n_settled: int
    """The number of such codes."""
    pending: clusters.Totals

    @classmethod
    def of(
        cls, codes: np.ndarray, totals: clusters.Totals, lags: int, rows_below: np.ndarray
    ) -> "LaggedProducts":
        """From one block's codes and sums. `rows_below[code]` counts all blocks' rows of a lower code."""
        [(own, sums)] = totals
        reach = np.clip([own - lags, own + lags + 1], 0, len(rows_below) - 1)
        near, near_in_block = rows_below[reach], np.searchsorted(np.sort(codes), reach)
        is_pending = near[1] - near[0] > near_in_block[1] - near_in_block[0]
        pending = own[is_pending], sums[is_pending]
        if is_pending.all():
            return cls(np.zeros((sums.shape[1],) * 2), 0, [pending])
        return cls(meat(own, sums, lags) - meat(*pending, lags), int((~is_pending).sum()), [pending])

    def merge(self, other: "LaggedProducts") -> "LaggedProducts":
        pending = clusters.merge(self.pending, other.pending)
        return LaggedProducts(self.settled + other.settled, self.n_settled + other.n_settled, pending)

    def total(self, lags: int) -> tuple[np.ndarray, int]:
        """Once all blocks are merged: the meat, and the number of codes."""
        [(codes, sums)] = clusters.joined(self.pending)
        return self.settled + meat(codes, sums, lags), self.n_settled + len(codes)


def meat(codes: np.ndarray, sums: np.ndarray, lags: int) -> np.ndarray:
    """From distinct, rising codes and a row of summed scores for each.

    Bartlett's weight of two codes is the share of the windows around one that hold the other too. So the
    meat is the sum of the windows' squares, and the lags add nothing to its cost.
    """
    if not lags:
        return sums.T @ sums
    width, size = lags + 1, sums.shape[1]
    running = np.zeros((len(codes) + 1, size))
    np.cumsum(sums, axis=0, out=running[1:])
    # As a window slides, its sum changes only where a code enters or leaves.
    changes = np.sort(np.concatenate([codes, codes + width]), kind="stable")
    repeats = np.diff(changes)
    ends, repeats = changes[:-1][repeats > 0], repeats[repeats > 0]
    total = np.zeros((size, size))
    for span in even_spans(len(ends), max(_WINDOW_CELLS // max(size, 1), _FEWEST_WINDOWS)):
        windows = running[np.searchsorted(codes, ends[span], "right")]
        windows -= running[np.searchsorted(codes, ends[span] - width, "right")]
        windows *= np.sqrt(repeats[span, None])
        total += windows.T @ windows
    return total / width

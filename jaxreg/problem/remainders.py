"""A factor of nearly dependent sparse columns, as accurate as QR's, without making them dense.

The Gram matrix is accurate among the columns that are clearly independent. What each other column leaves over
after regression on those is computed row by row, where nothing is squared before it cancels.
"""

from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from jaxreg.rows import Block, Rows, thrifty
from jaxreg.rows.products import Frame

_CLEAR = 1e-6  # The least share of a column's squared length that the earlier ones must leave.
_CELLS = 2**22
_Sums = tuple[np.ndarray, Any]


def sparse_factor(rows: Rows, frame: Frame, metric: np.ndarray, center: float, weight: float) -> np.ndarray:
    """A table with the weighted mean products of the design and, last, of the response less `center`."""
    size = len(metric)
    pivoted, order, rank, _ = lapack.dpstrf(metric, tol=_CLEAR)
    clear, others, root = order[:rank] - 1, order[rank:] - 1, np.triu(pivoted[:rank, :rank])
    explained = np.pad(pivoted[:rank, rank:], ((0, 0), (0, 1)))
    mixes = np.zeros((size, len(others) + 1))
    mixes[others, np.arange(len(others))] = 1
    # The first round mends the regression's own rounding, which would hide a dependence that is exact.
    for _ in range(2):
        mixes[clear] = -scipy.linalg.solve_triangular(root, explained, check_finite=False)
        cross, triangle = rows.reduce(_remainders, frame, mixes, center, weight, merge=_merged)
        missed = scipy.linalg.solve_triangular(root, cross[clear], trans="T", check_finite=False)
        explained = explained + missed
    table = np.zeros((rank + len(triangle), size + 1))
    table[:rank, clear] = root
    table[:, [*others, size]] = np.vstack([explained, triangle])
    return table


@thrifty
def _remainders(block: Block, frame: Frame, mixes: np.ndarray, center: float, weight: float) -> _Sums:
    """The design's products with `design @ mixes`, whose last column gains the response, and its triangle."""
    skip, step, total = int(frame.intercept), max(_CELLS // mixes.shape[1], 256), None
    for start in range(0, len(block.y), step):
        part = block.take(np.arange(start, min(start + step, len(block.y))))
        z, shares = frame.lightly(part.x), (part.weights / weight)[:, None]
        left = z @ mixes[skip:] + mixes[:skip].sum(axis=0)
        left[:, -1] += part.response - center
        pulls = (left * shares).T
        cross = np.vstack([pulls.sum(axis=1)[None][:skip], (pulls @ z).T])
        own: _Sums = cross, np.linalg.qr(left * np.sqrt(shares), mode="r")
        total = own if total is None else _merged(total, own)
    assert total is not None
    return total


def _merged(a: _Sums, b: _Sums) -> _Sums:
    return a[0] + b[0], np.linalg.qr(np.vstack([a[1], b[1]]), mode="r")

"""A factor of nearly dependent sparse columns, as accurate as QR's, without making them dense.

The Gram matrix is accurate among the columns that are clearly independent. What each other column leaves over
after regression on those is computed row by row, where nothing is squared before it cancels.
"""

from functools import reduce
from typing import Any

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from jaxreg.backend import EPS
from jaxreg.design.standardization import Standardization
from jaxreg.rows import Block, Rows, sparse_safe
from jaxreg.rows.host import even_spans

_CLEAR = 1e-6  # The least share of a column's squared length that the earlier ones must leave.
_CELLS = 2**19  # Of the remainders of one run of rows.
_Sums = tuple[np.ndarray, Any]


def sparse_factor(
    rows: Rows, scaling: Standardization, metric: np.ndarray, center: float, weight: float
) -> np.ndarray:
    """A table with the weighted mean products of the design and, last, of the response less `center`."""
    size = len(metric)
    pivoted, order, rank, _ = lapack.dpstrf(metric, tol=_CLEAR)
    clear, others, root = order[:rank] - 1, order[rank:] - 1, np.triu(pivoted[:rank, :rank])
    explained = np.pad(pivoted[:rank, rank:], ((0, 0), (0, 1)))
    mixes = np.zeros((size, len(others) + 1))
    mixes[others, np.arange(len(others))] = 1
    # The first round corrects the regression's own rounding, which would hide a dependence that is exact.
    for last in (False, True):
        mixes[clear] = -scipy.linalg.solve_triangular(root, explained, check_finite=False)
        cross, triangle = rows.reduce(_remainders, scaling, mixes, center, weight, last, merge=_merged)
        missed = scipy.linalg.solve_triangular(root, cross[clear], trans="T", check_finite=False)
        explained = explained + missed
    table = np.zeros((rank + len(triangle), size + 1))
    table[:rank, clear] = root
    table[:, [*others, size]] = np.vstack([explained, triangle])
    return table


@sparse_safe
def _remainders(
    block: Block, scaling: Standardization, mixes: np.ndarray, center: float, weight: float, last: bool
) -> _Sums:
    """The design's products with `design @ mixes`, whose last column gains the response, and its triangle."""
    skip, width = int(scaling.intercept), mixes.shape[1]

    def sums(span: slice) -> _Sums:
        part = block.run(span)
        z, shares = scaling.standardized_lazily(part.x), part.weights / weight
        left = z @ mixes[skip:]
        left += mixes[:skip].sum(axis=0)
        left[:, -1] += part.response - center
        weighted = left * shares[:, None]
        cross = np.vstack([(shares @ left)[None][:skip], (weighted.T @ z).T])
        if not last:
            return cross, np.zeros((0, width))
        # What an exact dependence leaves is rounding, and not worth a factorisation.
        real = np.einsum("ij,ij->j", weighted, left) > (32 * EPS) ** 2 * shares.sum()
        real[-1] = True
        triangle = np.zeros((min(real.sum(), len(left)), width))
        triangle[:, real] = np.linalg.qr(left[:, real] * np.sqrt(shares)[:, None], mode="r")
        return cross, triangle

    return reduce(_merged, map(sums, even_spans(len(block.y), max(_CELLS // width, len(mixes)))))


def _merged(a: _Sums, b: _Sums) -> _Sums:
    return a[0] + b[0], np.linalg.qr(np.vstack([a[1], b[1]]), mode="r")

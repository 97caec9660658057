"""The sums of a fit's first pass over the rows, which are sufficient for least squares."""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Scalar, namespace
from jaxreg.design.moments import Moments, block_moments
from jaxreg.linalg.dense import power_of_two
from jaxreg.rows import Block, Rows, sparse_safe, traceable
from jaxreg.rows.matrix import Matrix

_SQUARES_RANGE = 1e250  # Sums of squares beyond it, or its inverse, may have overflowed or underflowed.
_CELLS_RANGE = 1e100  # Cells within it, and its inverse, cannot have caused that.


class SufficientStatistics(NamedTuple):
    """The sums of the first pass."""

    moments: Moments
    target_sum: Scalar
    offset_squares: Scalar
    lowest: Scalar
    highest: Scalar
    lightest: Scalar
    """The least positive weight."""

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        return SufficientStatistics(
            self.moments.merge(other.moments),
            self.target_sum + other.target_sum,
            self.offset_squares + other.offset_squares,
            namespace(self.lowest).minimum(self.lowest, other.lowest),
            namespace(self.highest).maximum(self.highest, other.highest),
            namespace(self.lightest).minimum(self.lightest, other.lightest),
        )


@traceable
def block_statistics(block: Block, full: bool) -> SufficientStatistics:
    weights, moments, xp = block.weights, block_moments(block, full), namespace(block.y)
    offset_squares = 0.0 if block.offset is None else (weights @ block.offset**2).sum()
    if block.weight is None:
        lightest = weights[0]
    elif xp is np:
        lightest = weights.min()
    else:
        # In a trace, rows of weight zero are still there.
        lightest = weights.min(where=weights > 0, initial=np.inf)
        moments = moments._replace(count=xp.count_nonzero(weights))
    target_sum = (weights @ block.y).sum()
    return SufficientStatistics(moments, target_sum, offset_squares, block.y.min(), block.y.max(), lightest)


def is_out_of_range(moments: Moments) -> bool:
    """Whether squares overflowed or underflowed."""
    size = moments.squares + moments.weight * moments.origin**2
    return not (size.min() > 1 / _SQUARES_RANGE and size.max() < _SQUARES_RANGE)


@sparse_safe
def _largest(block: Block) -> np.ndarray:
    sizes = block.x.largest() if isinstance(block.x, Matrix) else np.abs(block.x).max(axis=0)
    return np.append(sizes, np.abs(block.response).max())


def rescaled_moments(rows: Rows, moments: Moments, full: bool) -> tuple[Moments, np.ndarray | None]:
    """The moments of columns brought near 1 by powers of two, and those powers; None if that is no help."""
    largest = rows.reduce(_largest, merge=lambda a, b: np.maximum(a, b))
    unit = power_of_two(largest)
    if not np.all(np.isfinite(largest)) or np.all((unit > 1 / _CELLS_RANGE) & (unit < _CELLS_RANGE)):
        return moments, None

    def rescaled(block: Block) -> Moments:
        return block_moments(
            Block(np.asarray(block.x) / unit[:-1], block.response / unit[-1], block.weight), full
        )

    return rows.reduce(rescaled, merge=Moments.merge), unit

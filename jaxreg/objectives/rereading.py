"""Read a fit's rows again, and notice if they are no longer the rows that were fitted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxreg.backend import epsilon
from jaxreg.design.moments import Moments
from jaxreg.design.statistics import SufficientStatistics, block_statistics
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, Rows, View, add
from jaxreg.rows.base import sparse_safe_if
from jaxreg.rows.host import ShortBlocks

T = TypeVar("T")

_LEAST_SPREAD = 0.2  # Of a mixture, beside that of independent columns. With less, its columns cancel.
_MOST_MEAN = 1e3  # Of a mixture, in its spreads. A larger one takes the digits of its deviations.


class ChangedRowsError(ValueError):
    """The data differs from what was fitted."""


def reread(problem: LinearProblem) -> LinearProblem:
    """The same problem, on rows whose every pass is checked against the sums of the fit's first pass."""
    return replace(problem, rows=checked(problem.rows, problem.columns.statistics))


def checked(rows: Rows, statistics: SufficientStatistics) -> Rows:
    """Rows that raise at the end of any pass that disagrees with the first one's statistics."""
    if isinstance(rows, ShortBlocks):  # The statistics' origin depends on the first pass's own first block.
        return ShortBlocks(checked(rows.source, statistics), rows.most)
    return rows if rows.frozen else _CheckedRows(rows, statistics)


class _CheckedRows(View):
    frozen = True

    def __init__(self, source: Rows, statistics: SufficientStatistics) -> None:
        super().__init__(source)
        self.sample, self.mixture = source.sample, _mixture(statistics.moments)
        self.statistics = statistics if self.mixture is None else _mixed(statistics, self.mixture)

    @property
    def own(self) -> Rows:
        # One process's rows cannot be checked against the sums of all.
        return self if self.source.own is self.source else self.source.own

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        def summarized(block: Block, *args: Any) -> tuple[SufficientStatistics, T]:
            result = block_fn(block, *args)
            seen = block if self.mixture is None else block._replace(x=(block.x @ self.mixture)[:, None])
            return block_statistics(seen, full=False), result

        with np.errstate(all="ignore"):
            statistics, result = self.source.reduce(
                sparse_safe_if(summarized, block_fn),
                *args,
                merge=lambda a, b: (a[0].merge(b[0]), merge(a[1], b[1])),
            )
            same = _agree(self.statistics, statistics, ordered=self.plain)
        if not same and self.streamed:
            raise ChangedRowsError(
                "The data has changed: the batches gave different rows than on the first pass. open_batches "
                "must return the same rows at every call; if it draws random numbers, seed them inside it."
            )
        if not same:
            raise ChangedRowsError(
                "The data has changed since the fit, which keeps a reference to it and no copy. "
                "Fit again, or fit a copy of the arrays that you mean to change."
            )
        return result


@np.errstate(all="ignore")
def _mixture(moments: Moments) -> np.ndarray | None:
    """Random shares of the columns. Their sum shows a change in any of them, for the price of one column.

    None where the moments do not give that sum's own to enough digits.
    """
    if moments.scatter is None or len(moments.scatter) < 3:
        return None
    means = abs(moments.origin + moments.shift)[:-1]
    deviations = np.sqrt(moments.squares[:-1] / moments.weight)
    sizes = np.where(deviations > 0, deviations, means + (means == 0))
    mixture = np.random.default_rng(0).uniform(0.5, 1.5, len(sizes)) / sizes
    spread = np.sqrt(mixture @ moments.scatter @ mixture / moments.weight)
    is_cancelled = not spread > _LEAST_SPREAD * np.sqrt(len(sizes))
    is_distant = not mixture @ means < _MOST_MEAN * spread
    return None if is_cancelled or is_distant else mixture


def _mixed(statistics: SufficientStatistics, mixture: np.ndarray) -> SufficientStatistics:
    """The statistics of the single column `x @ mixture`."""
    old = statistics.moments
    origin, shift = (np.array([part[:-1] @ mixture, part[-1]]) for part in (old.origin, old.shift))
    squares = np.array([mixture @ old.scatter @ mixture, old.squares[-1]])
    moments = Moments(old.count, old.weight, origin, shift, squares, (old.cross @ mixture)[None], None)
    return statistics._replace(moments=moments)


def _agree(then: SufficientStatistics, now: SufficientStatistics, ordered: bool) -> bool:
    """Whether two passes' statistics differ by no more than the order of their additions can explain."""
    old, new = then.moments, now.moments
    lengths = np.sqrt(np.abs(old.squares))
    deviations, moved = lengths / np.sqrt(old.weight), new.origin - old.origin
    target_size = old.weight * max(-then.lowest, then.highest) + abs(then.target_sum)
    changes = [
        (new.weight - old.weight, old.weight),
        (moved + (new.shift - old.shift), deviations),
        (new.squares - old.squares, lengths**2),
        (new.cross - old.cross, lengths[:-1] * lengths[-1]),
        (now.offset_squares - then.offset_squares, then.offset_squares),
        # Targets with several columns are not among the moments.
        (now.target_sum - then.target_sum, target_size),
        # The origin is the mean of a few rows in fixed places, so it also shows a shuffle, as no sum does.
        (moved * ordered, deviations + np.abs(old.origin)),
    ]
    tolerance = epsilon(old.shift) ** 0.65
    return bool(new.count == old.count) and all(
        np.all((np.abs(change) <= tolerance * size) | ~np.isfinite(size)) for change, size in changes
    )

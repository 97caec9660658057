"""Read a fit's rows again, and notice if they are no longer the rows that were fitted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxreg.backend import epsilon
from jaxreg.problem import Problem
from jaxreg.problem.columns import Survey, block_survey
from jaxreg.rows import Block, Rows, add

T = TypeVar("T")


class ChangedRowsError(ValueError):
    """The data differs from what was fitted."""


def reread(problem: Problem) -> Problem:
    """The same problem, on rows whose every pass is checked against the sums of the fit's first pass."""
    return replace(problem, rows=_CheckedRows(problem.rows, problem.columns.survey))


class _CheckedRows(Rows):
    def __init__(self, source: Rows, survey: Survey) -> None:
        self.source, self.survey = source, survey
        self.n_rows, self.n_columns = source.n_rows, source.n_columns

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        with np.errstate(all="ignore"):
            survey, result = self.source.reduce(
                lambda block, *rest: _surveyed(block, block_fn, *rest),
                *args,
                merge=lambda a, b: (a[0].merge(b[0]), merge(a[1], b[1])),
            )
            same = _agree(self.survey, survey, ordered=self.n_rows is not None)
        if not same:
            raise ChangedRowsError(
                "The data has changed since the fit, which keeps a reference to it and no copy. "
                "Fit again, or fit a copy of the arrays that you mean to change."
            )
        return result


def _surveyed(block: Block, block_fn: Callable[..., T], *args: Any) -> tuple[Survey, T]:
    return block_survey(block, full=False), block_fn(block, *args)


def _agree(then: Survey, now: Survey, ordered: bool) -> bool:
    """Whether two surveys differ by no more than the order of their additions can explain."""
    old, new = then.moments, now.moments
    lengths = np.sqrt(np.abs(old.squares))
    deviations, moved = lengths / np.sqrt(old.weight), new.origin - old.origin
    changes = [
        (new.weight - old.weight, old.weight),
        (moved + (new.shift - old.shift), deviations),
        (new.squares - old.squares, lengths**2),
        (new.cross - old.cross, lengths[:-1] * lengths[-1]),
        (now.offset_squares - then.offset_squares, then.offset_squares),
        # The origin is the mean of a few rows in fixed places, so it also shows a shuffle, as no sum does.
        (moved * ordered, deviations + np.abs(old.origin)),
    ]
    tolerance = epsilon(old.shift) ** 0.65
    return bool(new.count == old.count) and all(
        np.all((np.abs(change) <= tolerance * size) | ~np.isfinite(size)) for change, size in changes
    )

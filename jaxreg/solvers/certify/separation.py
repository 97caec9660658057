"""Which rows and columns are to blame when an objective has no minimum.

A direction of recession fits some rows perfectly in the limit, and leaves the others' predictions alone. One
direction need not reach all such rows, so they are set aside and the rest is solved again, until it has a
minimum. That minimum is the limit of the other coefficients.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import Columns, LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.base import rows_where
from jaxreg.solvers.certify.recession import RecessionError, least_change

Minimizer = Callable[[LinearProblem], object]
"""Minimises a problem, and raises `RecessionError` when it cannot."""

# A column with a smaller share of a direction's largest entry takes no part in it.
_LEAST_SHARE = 1e-6
_TRIED_COUNTS = (0, 1, 2, 3, 4, 8)


class Separation(NamedTuple):
    columns: np.ndarray
    """Those whose coefficients grow without bound; none when the intercept alone does."""
    rows: np.ndarray
    """The positions of the separated rows, among this process's own."""
    is_complete: bool
    """Whether every row is separated, so that nothing would be left to fit."""


class _Recession(NamedTuple):
    """A direction of recession, in the coordinates of the problem in which it was found."""

    problem: LinearProblem
    direction: np.ndarray
    least_change: float

    def moves(self, block: Block) -> np.ndarray:
        changes = self.problem.changes(block, self.direction)
        return abs(changes) > self.least_change

    def shares(self) -> np.ndarray:
        """Each column's part in it."""
        slopes = self.direction[self.problem.scaling.intercept :]
        return abs(slopes) * self.problem.columns.spreads / abs(self.direction).max()


def separation(problem: LinearProblem, direction: np.ndarray, run: Minimizer) -> Separation:
    """All separated rows, and the columns that separate them, from a first direction of recession."""
    recessions, is_complete = _recessions(problem, direction, run)
    shares = np.max([recession.shares() for recession in recessions], axis=0)
    columns = np.flatnonzero(shares > _LEAST_SHARE)
    if is_complete:
        # The first direction moves the most rows; later ones are found on few, which any column separates.
        likeliest = np.argsort(-recessions[0].shares()[columns])
        columns = _fewest_columns(problem, columns[likeliest], run)

    @sparse_safe
    def positions(block: Block) -> list[np.ndarray]:
        return [block.position(np.flatnonzero(_is_separated(block, recessions)))]

    rows = np.concatenate([np.zeros(0, int), *problem.rows.own.reduce(positions, merge=operator.add)])
    return Separation(np.sort(columns), rows, is_complete)


def _recessions(
    problem: LinearProblem, direction: np.ndarray, run: Minimizer
) -> tuple[list[_Recession], bool]:
    """Directions that together move every separated row, and whether that is every row."""
    recessions, rest = [], problem
    # Each direction lowers the rank of the remaining rows.
    for _ in range(problem.size):
        recessions.append(_Recession(rest, direction, least_change(rest, direction)))
        if (remaining := _remaining(problem, tuple(recessions))) is None:
            return recessions, True
        try:
            run(rest := remaining)
        except RecessionError as recession:
            direction = recession.direction
        else:
            break
    return recessions, False


def _is_separated(block: Block, recessions: Sequence[_Recession]) -> np.ndarray:
    return np.any([recession.moves(block) for recession in recessions], axis=0)


def _remaining(problem: LinearProblem, recessions: Sequence[_Recession]) -> LinearProblem | None:
    """The problem on the rows that no direction moves; None if there are none."""
    rows = rows_where(problem.rows, lambda block: ~_is_separated(block, recessions))
    if rows is None:
        return None
    columns = Columns(rows, problem.scaling.intercept, problem.columns.full)
    return LinearProblem.with_penalty(columns, problem.loss, problem.user_penalty)


def _fewest_columns(problem: LinearProblem, suspects: np.ndarray, run: Minimizer) -> np.ndarray:
    """The first few suspects, if they separate every row too: then any other column can join a direction."""
    skip = int(problem.scaling.intercept)
    for count in _TRIED_COUNTS:
        if count + skip == 0 or count >= len(suspects):
            continue
        among = suspects[:count]
        terms = problem.penalty.take(np.append(np.arange(skip), among + skip))
        part = LinearProblem.of(problem.columns.subset(among), problem.loss)
        part = replace(part, penalty=terms, constrained=problem.constrained)
        try:
            run(part)
        except RecessionError as recession:
            if _recessions(part, recession.direction, run)[1]:
                return among
    return suspects

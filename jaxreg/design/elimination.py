"""Weighted least squares on indicators, which takes absorbed effects out of other columns.

The largest factor's block of `D' W D` is diagonal, so it is eliminated exactly. That leaves a system in the
Schur complement `S` of the other factors, which is solved by conjugate gradients, in up to three stages:

1. Products with `S` go through the rows. Where the levels are well connected, a few steps end it.
2. `S` is formed. Where few rows connect the levels it is sparse, so its steps are many times cheaper.
3. A sparse factor of `S` preconditions the steps. Along chains of levels, nothing else converges.

A stage begins once the last has cost about as much as its own set-up, so no graph costs much more than its
best stage would have.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Product
from jaxreg.design.indicators import Indicators
from jaxreg.design.strips import Strips
from jaxreg.linalg.conjugate_gradients import Iterated, column_products, conjugate_gradients
from jaxreg.linalg.envelope import Envelope

TOLERANCE = 1e-10
"""The levels' mean residuals, relative to a column's size. A coefficient errs by about its square."""
_STEPS_ON_ROWS = 14  # They cost about as much as merging the rows into cells.
_SELDOM = 0.1  # Of `Indicators.mobility`. Below it, those few steps would not be enough.
_MOST_STEPS = 20_000
_CELLS_PER_ROW, _FEW_CELLS = 64, 2**25  # `S` and its factor are formed only within the larger of these.
_RIDGE = 1e-8  # It makes a preconditioner definite, and keeps rounding errors from growing in the null space.
_CANCELLED = 1e-3  # A column that keeps less than this share of its squares is projected again.
_MOST_ROUNDS = 3


class Partialled(NamedTuple):
    """Columns as `residuals + D effects`."""

    residuals: np.ndarray
    effects: np.ndarray
    is_solved: bool = True


class Elimination:
    """The projection on `sorted` indicators under one set of weights."""

    def __init__(self, indicators: Indicators, weights: np.ndarray | None, stage: int = 0) -> None:
        """With the `stage` that other weights needed, it skips those that were too slow there."""
        self.indicators, self.weights, self.stage = indicators, weights, stage
        self._row_weights = np.ones(indicators.n_rows) if weights is None else weights
        self._largest = indicators.spans[indicators.by_size[0]]
        totals = (indicators.counts if weights is None else indicators.rmatvec(weights))[:, None]
        totals = np.where(totals == 0, 1, totals)  # A level of no weight gets no effect.
        self._own_totals, self._rest_totals = totals[self._largest], totals[indicators.rest]

    def partial_out(self, table: np.ndarray, tolerance: float = TOLERANCE) -> Partialled:
        """The columns' residuals from their weighted regression on the indicators. They overwrite `table`."""
        effects = np.zeros((self.indicators.n_levels, table.shape[1]))

        def sums(rows: slice, matrix: Any) -> np.ndarray:
            weighted = table[rows] if self.weights is None else table[rows] * self.weights[rows, None]
            return np.vstack([matrix.T @ weighted, column_products(weighted, table[rows])])

        def subtract(rows: slice, matrix: Any) -> int:
            table[rows] -= matrix @ change
            return 0

        for _ in range(_MOST_ROUNDS):
            found = self.indicators.matrix.total(sums)
            totals, squares = found[:-1], abs(found[-1])
            change, is_solved = self.solve(totals, tolerance**2 * squares)
            self.indicators.matrix.total(subtract)
            effects += change
            if np.all(column_products(change, totals) <= (1 - _CANCELLED) * squares):
                break
        return Partialled(table, effects, is_solved)

    def solve(self, totals: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, bool]:
        """Effects with `D' W D effects = totals`, and whether each column's squared error is `allowed`."""
        effects, rest = np.empty_like(totals), self.indicators.rest
        own = totals[self._largest] / self._own_totals
        if not len(rest):
            return own, True
        found = self._solve_rest(totals[rest] - self._crossed.rmatvec(own), allowed)
        # A level of tiny weight counts for nothing in the test. One Jacobi step fits it to its neighbours.
        effects[rest] = found.solution + found.residual / self._rest_totals
        effects[self._largest] = own - self._crossed.matvec(effects[rest]) / self._own_totals
        return effects, found.is_solved

    def _solve_rest(self, right: np.ndarray, allowed: np.ndarray) -> Iterated:
        def is_unsolved(residual: np.ndarray) -> np.ndarray:
            return column_products(residual, residual / self._rest_totals) > allowed

        found = Iterated(np.zeros_like(right), right, False)
        for times, precondition, steps in self._stages():
            further = conjugate_gradients(times, precondition, found.residual, is_unsolved, steps)
            found = further._replace(solution=found.solution + further.solution)
            if found.is_solved:
                break
        return found

    def _stages(self) -> Iterator[tuple[Product, Product, int]]:
        """Each one's product with `S`, its preconditioner and its steps. It is set up once it is reached."""
        on_rows = self._times_on_rows, _divided_by(self._rest_totals)
        most_cells = max(_CELLS_PER_ROW * self.indicators.n_rows, _FEW_CELLS)
        is_mobile = self.stage == 0 and self.indicators.mobility > _SELDOM
        if is_mobile:
            yield *on_rows, _STEPS_ON_ROWS
        work = np.sum(np.diff(self._cells.indptr).astype(float) ** 2)
        if min(work, len(self._rest_totals) ** 2) > most_cells:
            yield *on_rows, _MOST_STEPS
            return
        if is_mobile:
            yield *on_rows, max(int(work / self._crossed.n_entries) - _STEPS_ON_ROWS, 0)
        self.stage = max(self.stage, 1)
        times = self.complement.__matmul__
        jacobi = _divided_by(self.complement.diagonal()[:, None] + _RIDGE * self._rest_totals)
        if self._envelope.cells > most_cells:
            yield times, jacobi, _MOST_STEPS
            return
        if self.stage == 1:
            yield times, jacobi, int(self._envelope.work / (self.complement.nnz + len(self._rest_totals)))
            self.stage = 2
        yield times, self._inverse, _MOST_STEPS

    def _times_on_rows(self, effects: np.ndarray) -> np.ndarray:
        def through_largest(levels: slice, matrix: Any) -> np.ndarray:
            return matrix.T @ (matrix @ effects / self._own_totals[levels])

        return self._rest_totals * effects + self._among_rest @ effects - self._crossed.total(through_largest)

    @cached_property
    def complement(self) -> Any:
        """`S`, as a sparse matrix."""
        through_largest = self._cells.T.tocsr() @ (_diagonal(1 / self._own_totals) @ self._cells)
        return _diagonal(self._rest_totals) + self._among_rest - through_largest

    @cached_property
    def _crossed(self) -> Strips:
        return self.indicators.crossed(self._row_weights)

    @cached_property
    def _cells(self) -> Any:
        """`_crossed` with one entry for each pair of levels."""
        cells = self._crossed.whole()
        cells.sum_duplicates()
        return cells

    @cached_property
    def _among_rest(self) -> Any:
        return self.indicators.among_rest(self._row_weights)

    @cached_property
    def _envelope(self) -> Envelope:
        return Envelope.of(self.complement + _diagonal(_RIDGE * self._rest_totals))

    @cached_property
    def _inverse(self) -> Product:
        return self._envelope.inverse()


def _divided_by(diagonal: np.ndarray) -> Product:
    return lambda residual: residual / diagonal


def _diagonal(column: np.ndarray) -> Any:
    from scipy.sparse import diags_array

    return diags_array(column.ravel(), format="csr")

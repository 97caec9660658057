"""A model matrix from its terms' entries: dense, sparse, or as a product with coefficients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inputs.lazy import Lazy, spans
from jaxreg.rows.sparse import SparseMatrix


class TermEntries(NamedTuple):
    """What one term writes into some rows. Both arrays have a column for each of those rows."""

    columns: range
    places: np.ndarray | None
    """Each number's place among `columns`; None if the numbers fill them, as without a category."""
    numbers: np.ndarray


def model_matrix(
    shape: tuple[int, int], entries_of: Callable[[Any], Iterable[TermEntries]], is_sparse: bool
) -> Any:
    """An array or a `Lazy`. `entries_of` takes a slice or an index array of rows."""
    forms = _Forms(shape, entries_of)
    if not is_sparse:
        return Lazy(shape, forms.dense, matvec=forms.matvec).made_if_small()
    return Lazy(shape, forms.dense, forms.sparse, forms.matvec, forms.sparse_with_panel).made_if_small()


@dataclass(frozen=True)
class _Forms:
    shape: tuple[int, int]
    entries_of: Callable[[Any], Iterable[TermEntries]]

    def dense(self, rows: Any) -> np.ndarray:
        count = self._count(rows)
        transposed, along = np.empty((self.shape[1], count)), np.arange(count)
        for columns, places, numbers in self.entries_of(rows):
            own = transposed[columns.start : columns.stop]
            if places is None:
                own[:] = numbers
            else:
                own[:] = 0
                own.ravel()[places * count + along] = numbers
        return transposed.T

    def matvec(self, rows: slice, coef: np.ndarray) -> np.ndarray:
        total = np.zeros(self._count(rows))
        for columns, places, numbers in self.entries_of(rows):
            for k, own in enumerate(numbers):
                total += own * coef[columns.start + (k if places is None else places[k])]
        return total

    def sparse(self) -> Any:
        return _csr(list(self.entries_of(slice(None))), self.shape)

    def sparse_with_panel(self) -> SparseMatrix:
        terms = list(self.entries_of(slice(None)))
        dense = [term for term in terms if term.places is None]
        filled = np.array([j for term in dense for j in term.columns], int)
        panel = np.concatenate([np.zeros((0, self.shape[0])), *(term.numbers for term in dense)]).T
        cells = _csr([term for term in terms if term.places is not None], self.shape)
        return replace(SparseMatrix.plain(cells), filled=filled, panel=panel)

    def _count(self, rows: Any) -> int:
        return len(range(self.shape[0])[rows]) if isinstance(rows, slice) else len(rows)


def _csr(terms: list[TermEntries], shape: tuple[int, int]) -> Any:
    """Every row has as many entries, so they are laid out as two dense tables."""
    from scipy.sparse import csr_array

    n_rows, per_row = shape[0], sum(len(term.numbers) for term in terms)
    index = np.int32 if n_rows * per_row < 2**31 else np.int64
    indices, cells = np.empty((n_rows, per_row), index), np.empty((n_rows, per_row))
    for rows in spans(cells.shape):
        first = 0
        for columns, places, numbers in terms:
            own = slice(first, first + len(numbers))
            within = np.arange(len(columns)) if places is None else places[:, rows].T
            indices[rows, own] = columns.start + within
            cells[rows, own] = numbers[:, rows].T
            first = own.stop
    starts = np.arange(n_rows + 1, dtype=index) * per_row
    return csr_array((cells.ravel(), indices.ravel(), starts), shape)

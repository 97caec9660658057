"""Rows that are mostly zeros, in time and memory that follow the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import blas

from jaxreg.rows.base import Block, Rows, add, is_sparse_safe
from jaxreg.rows.host import MAX_ROWS, even_spans, merged
from jaxreg.rows.matrix import Matrix
from jaxreg.rows.threads import parallel_map

T = TypeVar("T")

_DENSE_CELLS = 2**23  # Of a block for code that may make it dense.
_SQUARE = 20_000  # No square matrix is formed over more columns.
_SHORT = 6  # Up to so many non-zeros in a row, NumPy adds their products faster than SciPy multiplies.
_FILL_ROWS, _LEVEL_ROWS = 4096, 64  # So many show how filled a column is, and how far from zero.
_RUN_ROWS = 32768  # Of a product's temporary arrays.
_FILLED = 0.4  # A column with a larger share of non-zeros is faster, and no larger, held dense.


@dataclass(frozen=True, eq=False)
class SparseMatrix(Matrix):
    """`(cells - level) / scale`, with the well-filled columns, at `filled`, kept apart in `panel`.

    Level and scale are applied after each product, which keeps the zeros. That cancels digits only in a
    column far from zero for its spread, such as a timestamp. That is well filled, and `split` shifts it.
    """

    cells: Any
    level: np.ndarray
    scale: np.ndarray
    filled: np.ndarray
    panel: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.cells.shape

    @classmethod
    def plain(cls, cells: Any) -> "SparseMatrix":
        """From a CSR array of float64."""
        n_rows, n_columns = cells.shape
        return cls(cells, np.zeros(n_columns), np.ones(n_columns), np.zeros(0, int), np.zeros((n_rows, 0)))

    @classmethod
    def of(cls, x: Any) -> "SparseMatrix":
        """From any SciPy format. A float64 CSR matrix without repeated entries is not copied."""
        from scipy.sparse import csr_array

        cells = csr_array(x[:, None] if x.ndim == 1 else x, dtype=np.float64)
        if not cells.has_canonical_format:
            cells = cells.copy()
            cells.sum_duplicates()
        return cls.plain(cells)

    @classmethod
    def copied(cls, x: Any) -> "SparseMatrix":
        """A copy of plain cells, of a matrix made on demand, or of an array."""
        if isinstance(x, SparseMatrix):
            return cls.plain(x.cells.copy())
        return cls.plain(x.sparse()) if getattr(x, "sparse", None) else cls.of(np.asarray(x))

    def split(self) -> "SparseMatrix":
        """The same unshifted columns, with the well-filled ones in the panel and the distant ones shifted."""
        cells, filled, panel, level = self.cells, self.filled, self.panel, np.zeros(self.shape[1])
        few = cells[np.arange(0, len(self), 1 + len(self) // _FILL_ROWS)]
        is_full = np.bincount(few.indices[few.data != 0], minlength=len(level)) > _FILLED * few.shape[0]
        if len(full := np.flatnonzero(is_full)):
            panel = np.empty((len(self), len(filled) + len(full)), order="F")
            for span in even_spans(len(self), _RUN_ROWS // 2):
                panel[span] = np.hstack([self.panel[span], self.rows(span).cells[:, full].toarray()])
            others, filled = np.flatnonzero(~is_full).astype(cells.indices.dtype), np.append(filled, full)
            rest = cells[:, others]
            cells = type(cells)((rest.data, others[rest.indices], rest.indptr), self.shape)
        if len(panel):
            # Subtracting a nearby number is exact, so the cells can be had back as they were.
            sample = panel[:: 1 + len(panel) // _LEVEL_ROWS]
            low, middle, high = np.quantile(sample, [0.02, 0.5, 0.98], 0, method="lower")
            level[filled] = np.where(high - low < np.abs(middle) / 2, -middle, 0)
        return SparseMatrix(cells, level, self.scale, filled, panel + level[filled] if level.any() else panel)

    def dense(self) -> np.ndarray:
        x = self.cells.toarray()
        x[:, self.filled] = self.panel
        if self.level.any() or np.any(self.scale != 1):
            x -= self.level
            x /= self.scale
        return x

    def rows(self, chosen: Any) -> "SparseMatrix":
        if isinstance(chosen, slice) and chosen.step is None:
            # SciPy's own slicing tests every entry's column.
            start, stop, _ = chosen.indices(len(self))
            edges = self.cells.indptr[start : max(start, stop) + 1]
            parts = (part[edges[0] : edges[-1]] for part in (self.cells.data, self.cells.indices))
            cells = type(self.cells)((*parts, edges - edges[0]), (len(edges) - 1, self.shape[1]), copy=True)
            return replace(self, cells=cells, panel=self.panel[chosen])
        return replace(self, cells=self.cells[chosen], panel=self.panel[chosen])

    def subset(self, chosen: np.ndarray) -> "SparseMatrix":
        filled, order = np.flatnonzero(np.isin(chosen, self.filled)), np.argsort(self.filled)
        panel = self.panel[:, order[np.searchsorted(self.filled, chosen[filled], sorter=order)]]
        return SparseMatrix(self.cells[:, chosen], self.level[chosen], self.scale[chosen], filled, panel)

    def beside(self, values: np.ndarray) -> "SparseMatrix":
        """With these dense columns after the others."""
        (length, width), count = self.shape, values.shape[1]
        entries = self.cells.data, self.cells.indices, self.cells.indptr
        return SparseMatrix(
            cells=type(self.cells)(entries, (length, width + count)),
            level=np.append(self.level, np.zeros(count)),
            scale=np.append(self.scale, np.ones(count)),
            filled=np.append(self.filled, width + np.arange(count)),
            panel=np.hstack([self.panel, values]),
        )

    def standardized(self, center: np.ndarray, scale: np.ndarray) -> "SparseMatrix":
        level, scale = self.level + center * self.scale, self.scale * scale
        if np.all((scale > 1e-100) & (scale < 1e100)):
            return replace(self, level=level, scale=scale)
        # The squares of such cells would leave the range of float64.
        cells = with_entries(self.cells, self.cells.data / scale[self.cells.indices])
        panel = self.panel / scale[self.filled]
        return SparseMatrix(cells, level / scale, np.ones(len(scale)), self.filled, panel)

    def times(self, right: np.ndarray) -> np.ndarray:
        right = np.ascontiguousarray((right.T / self.scale).T)
        products = self.cells @ right
        if len(self.filled):
            products += self.panel @ right[self.filled]
        products -= self.level @ right
        return products

    def left_times(self, left: np.ndarray) -> np.ndarray:
        return (self._sums(left) - np.multiply.outer(left.sum(axis=-1), self.level)) / self.scale

    def gram(self, weights: np.ndarray) -> np.ndarray:
        products, strip = self._products(weights), np.zeros((self.shape[1], len(self.filled)))
        for span in even_spans(len(self), _RUN_ROWS) if len(self.filled) else ():
            strip += self.rows(span)._sums(self.panel[span].T * weights[span]).T
        products[self.filled], products[:, self.filled] = strip.T, strip
        pair = np.array([self.level, self._sums(weights) - weights.sum() / 2 * self.level])
        if pair[0].any():
            products = blas.dgemm(-1, pair.T, pair[::-1], 1, products.T, overwrite_c=True).T
        products /= self.scale
        products /= self.scale[:, None]
        return products

    def row_products(self) -> np.ndarray:
        """`x @ x.T`."""
        cells = with_entries(self.cells, self.cells.data / self.scale[self.cells.indices])
        panel, level = self.panel / self.scale[self.filled], self.level / self.scale
        toward_level = cells @ level + panel @ level[self.filled] - level @ level / 2
        products = (cells @ cells.T).toarray()
        if len(self.filled):
            products += panel @ panel.T
        products -= toward_level
        products -= toward_level[:, None]
        return products

    def squares(self, weights: np.ndarray) -> np.ndarray:
        squares = weights @ with_entries(self.cells, self.cells.data**2)
        squares[self.filled] = np.einsum("i,ij,ij->j", weights, self.panel, self.panel)
        return (squares + self.level * (weights.sum() * self.level - 2 * self._sums(weights))) / self.scale**2

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        matrix = matrix / self.scale / self.scale[:, None]
        toward_level = matrix @ self.level
        # A row is its cells, plus its panel, less the level. These are the products of the three, in pairs.
        forms = self._cell_forms(matrix) - 2 * (self.cells @ toward_level) + self.level @ toward_level
        crossed = 2 * (self.cells @ matrix[:, self.filled] - toward_level[self.filled])
        crossed += self.panel @ matrix[np.ix_(self.filled, self.filled)]
        return forms + np.einsum("ij,ij->i", crossed, self.panel)

    def _cell_forms(self, matrix: np.ndarray) -> np.ndarray:
        """`quadratic_forms` of `cells`. Each entry is paired with its row's first, second, and so on."""
        cells, counts = self.cells, np.diff(self.cells.indptr)
        rows, forms = np.repeat(np.arange(len(self)), counts), np.zeros(len(self))
        entries = np.arange(cells.nnz)
        for place in range(counts.max(initial=0)):
            entries = entries[counts[rows[entries]] > place]
            partners = cells.indptr[rows[entries]] + place
            products = matrix[cells.indices[entries], cells.indices[partners]]
            products *= cells.data[entries] * cells.data[partners]
            forms += np.bincount(rows[entries], products, len(self))
        return forms

    def largest(self) -> np.ndarray:
        sizes = np.zeros(self.shape[1])
        np.maximum.at(sizes, self.cells.indices, np.abs(self.cells.data))
        sizes[self.filled] = np.abs(self.panel).max(axis=0)
        return (sizes + np.abs(self.level)) / self.scale

    def _sums(self, left: np.ndarray) -> np.ndarray:
        sums = (self.cells.T @ left.T).T
        sums[..., self.filled] = left @ self.panel
        return sums

    def _products(self, weights: np.ndarray) -> np.ndarray:
        """The Gram matrix of `cells`. Where all rows have equally few entries, it is summed pair by pair."""
        cells, width, each = self.cells, self.shape[1], self.cells.nnz // max(len(self), 1)
        if not (0 < each <= _SHORT and np.all(np.diff(cells.indptr) == each)):
            weighted = with_entries(self.cells, cells.data * np.repeat(weights, np.diff(cells.indptr)))
            return (weighted.T.tocsr() @ cells).toarray()
        products = np.zeros(width**2)
        for span in even_spans(len(self), _RUN_ROWS):
            columns = cells.indices.reshape(-1, each)[span].T.astype(np.intp, order="C")
            values = cells.data.reshape(-1, each)[span].T.copy()
            for starts, weighted in zip(columns * width, values * weights[span], strict=True):
                np.add.at(products, (starts + columns).ravel(), (weighted * values).ravel())
        return products.reshape(width, width)


class SparseRows(Rows):
    """The first pass copies the non-zeros into blocks, which later passes reuse."""

    n_rows: int
    sparse = frozen = True
    plain = False

    def __init__(self, data: Block) -> None:
        self.data = data
        self.n_rows, self.n_columns = data.x.shape

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        most = self.n_rows
        if not is_sparse_safe(block_fn):
            most = min(max(_DENSE_CELLS // (self.n_columns + 1), 8), MAX_ROWS)
        parts = [(block, span) for block in self._blocks for span in even_spans(len(block.y), most)]

        def one(part: tuple[Block, slice]) -> T:
            block, span = part
            whole = span.stop - span.start == len(block.y)
            return block_fn(block if whole else block.run(span), *args)

        return merged(one, parts, merge)

    @cached_property
    def _blocks(self) -> list[Block]:
        def cut(span: slice) -> Block:
            block = self.data.run(span, lambda part: part if isinstance(part, Matrix) else part.astype(float))
            return block._replace(x=block.x.split())

        with parallel_map(cut, even_spans(self.n_rows, block_rows(self.n_columns))) as blocks:
            return [block for block in blocks if len(block.y)]


def with_entries(cells: Any, values: np.ndarray) -> Any:
    """A CSR array with other values in the same places."""
    return type(cells)((values, cells.indices, cells.indptr), cells.shape)


def block_rows(n_columns: int) -> int:
    """A block may yield a square matrix over the columns, which must cost less than its rows do."""
    return MAX_ROWS if n_columns > _SQUARE else max(MAX_ROWS, min(n_columns**2 // 7, 2**20))


def stacked(matrices: list[SparseMatrix]) -> SparseMatrix:
    """Plain cells, one below the other."""
    from scipy.sparse import vstack

    return SparseMatrix.plain(vstack([matrix.cells for matrix in matrices], format="csr"))

"""Rows that are mostly zeros, in time and memory that follow the others."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import blas

from jaxreg.rows.base import Block, Rows, add, is_thrifty
from jaxreg.rows.host import even_spans, merged
from jaxreg.rows.matrix import Matrix
from jaxreg.rows.threads import parallel_map

T = TypeVar("T")

_DENSE_CELLS = 2**23  # Of a block for code that may make it dense.
_FILLED = 0.4  # A column with a larger share of non-zeros is faster, and no larger, held dense.


class SparseMatrix(Matrix):
    """`cells - level`, with the well-filled columns, whose indices are `filled`, kept apart in `panel`.

    Only a well-filled column can lie far from zero for its spread, as a timestamp does. Those are centred cell
    by cell. The others are centred after each product, which cancels no digits and keeps their zeros.
    """

    def __init__(self, cells: Any, level: Any = None, filled: Any = None, panel: Any = None) -> None:
        self.cells, self.shape = cells, cells.shape
        self.level = np.zeros(self.shape[1]) if level is None else level
        self.filled = np.zeros(0, int) if filled is None else filled
        self.panel = np.zeros((self.shape[0], 0)) if panel is None else panel

    @classmethod
    def of(cls, x: Any) -> "SparseMatrix":
        """From any SciPy format. A float64 CSR matrix without repeated entries is not copied."""
        from scipy.sparse import csr_array

        cells = csr_array(x[:, None] if x.ndim == 1 else x, dtype=np.float64)
        if not cells.has_canonical_format:
            cells = cells.copy()
            cells.sum_duplicates()
        return cls(cells)

    @classmethod
    def copied(cls, x: Any) -> "SparseMatrix":
        """A copy of plain cells, of a matrix made on demand, or of an array."""
        if isinstance(x, SparseMatrix):
            return cls(x.cells.copy())
        return cls(x.sparse()) if getattr(x, "sparse", None) else cls.of(np.asarray(x))

    def split(self) -> "SparseMatrix":
        """Plain cells, with their well-filled columns moved to the panel."""
        cells = self.cells
        if len(self.filled):
            return self
        is_filled = np.bincount(cells.indices, minlength=self.shape[1]) > _FILLED * len(self)
        filled, rest = np.flatnonzero(is_filled), cells[:, np.flatnonzero(~is_filled)]
        places = np.flatnonzero(~is_filled).astype(rest.indices.dtype)[rest.indices]
        rest = type(cells)((rest.data, places, rest.indptr), self.shape)
        return SparseMatrix(rest, None, filled, cells[:, filled].toarray())

    def dense(self) -> np.ndarray:
        x = self.cells.toarray()
        if self.level.any():
            x -= self.level
        x[:, self.filled] = self.panel
        return x

    def rows(self, chosen: Any) -> "SparseMatrix":
        return SparseMatrix(self.cells[chosen], self.level, self.filled, self.panel[chosen])

    def subset(self, chosen: np.ndarray) -> "SparseMatrix":
        filled = np.flatnonzero(np.isin(chosen, self.filled))
        order = np.argsort(self.filled)
        panel = self.panel[:, order[np.searchsorted(self.filled, chosen[filled], sorter=order)]]
        return SparseMatrix(self.cells[:, chosen], self.level[chosen], filled, panel)

    def times(self, right: np.ndarray) -> np.ndarray:
        products = self.cells @ right
        if len(self.filled):
            products += self.panel @ right[self.filled]
        return products - self.level @ right if self.level.any() else products

    def weighed(self, left: np.ndarray) -> np.ndarray:
        products = (self.cells.T @ left.T).T - np.multiply.outer(left.sum(axis=-1), self.level)
        products[..., self.filled] = left @ self.panel
        return products

    def gram(self, weights: np.ndarray) -> np.ndarray:
        weighted = self._with(self.cells.data * np.repeat(weights, np.diff(self.cells.indptr))).T
        products = (weighted.tocsr() @ self.cells).toarray()
        if self.level.any():
            half = self.cells.T @ weights - weights.sum() / 2 * self.level
            pair = np.array([self.level, half])
            products = blas.dgemm(-1, pair.T, pair[::-1], 1, products.T, overwrite_c=True).T
        strip = self.weighed((self.panel * weights[:, None]).T)
        products[self.filled], products[:, self.filled] = strip, strip.T
        return products

    def squares(self, weights: np.ndarray) -> np.ndarray:
        squares = self._with(self.cells.data**2).T @ weights
        squares += self.level * (weights.sum() * self.level - 2 * (self.cells.T @ weights))
        squares[self.filled] = weights @ self.panel**2
        return squares

    def largest(self) -> np.ndarray:
        sizes = np.zeros(self.shape[1])
        np.maximum.at(sizes, self.cells.indices, np.abs(self.cells.data))
        sizes[self.filled] = np.abs(self.panel).max(axis=0)
        return sizes + np.abs(self.level)

    def standardized(self, center: np.ndarray, scale: np.ndarray) -> "SparseMatrix":
        level, panel = (self.level + center) / scale, self.panel - center[self.filled]
        level[self.filled] = 0
        panel *= 1 / scale[self.filled]
        cells = self._with(self.cells.data * (1 / scale)[self.cells.indices])
        return SparseMatrix(cells, level, self.filled, panel)

    def _with(self, values: np.ndarray) -> Any:
        return type(self.cells)((values, self.cells.indices, self.cells.indptr), self.shape)


class SparseRows(Rows):
    """The first pass copies the non-zeros into blocks, which later passes reuse."""

    n_rows: int
    sparse = frozen = True
    plain = False

    def __init__(self, data: Block) -> None:
        self.data = data
        self.n_rows, self.n_columns = data.x.shape

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        most = (
            self.n_rows if is_thrifty(block_fn) else min(max(_DENSE_CELLS // (self.n_columns + 1), 8), 65536)
        )
        parts = [(block, span) for block in self._blocks for span in even_spans(len(block.y), most)]

        def one(part: tuple[Block, slice]) -> T:
            block, span = part
            whole = span.stop - span.start == len(block.y)
            return block_fn(block if whole else block.take(np.arange(span.start, span.stop)), *args)

        return merged(one, parts, merge)

    @cached_property
    def _blocks(self) -> list[Block]:
        def cut(span: slice) -> Block:
            block = self.data.run(span, lambda part: part if isinstance(part, Matrix) else part.astype(float))
            return block._replace(x=block.x.split())

        with parallel_map(cut, even_spans(self.n_rows, block_rows(self.n_columns))) as blocks:
            return [block for block in blocks if len(block.y)]


def block_rows(n_columns: int) -> int:
    """A block may yield a square matrix over the columns, which must cost less than its rows do."""
    return max(65536, min(n_columns**2 // 7, 2**20))


def stacked(matrices: list[SparseMatrix]) -> SparseMatrix:
    """Plain cells, one below the other."""
    from scipy.sparse import vstack

    return SparseMatrix(vstack([matrix.cells for matrix in matrices], format="csr"))

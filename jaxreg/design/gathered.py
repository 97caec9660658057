"""The design matrix of all rows in memory, for a solver that keeps a number for each row."""

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.products import ExplicitDesign, ImplicitDesign
from jaxreg.design.standardization import Standardization
from jaxreg.rows import Block, Rows, collect, sparse_safe
from jaxreg.rows.host import joined
from jaxreg.rows.sparse import SparseMatrix, with_entries


@dataclass(frozen=True, eq=False)
class SparseDesign:
    """A CSR array of `cells`, with the intercept and the well-filled columns, at `filled`, in `panel`."""

    cells: Any
    filled: np.ndarray
    panel: np.ndarray

    @property
    def n_entries(self) -> int:
        return self.cells.nnz + self.panel.size

    def take(self, rows: np.ndarray) -> "SparseDesign":
        return SparseDesign(self.cells[rows], self.filled, self.panel.take(rows, axis=0))

    def matvec(self, point: np.ndarray) -> np.ndarray:
        return self.cells @ point + self.panel.dot(point[self.filled])

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        products = self._transposed @ values
        products[self.filled] = values.dot(self.panel)
        return products

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        squares = with_entries(self.cells, self.cells.data**2).T @ weights
        squares[self.filled] = weights.dot(self.panel**2)
        return squares

    def gram_parts(self, weights: np.ndarray) -> tuple[Any, np.ndarray]:
        """The Gram matrix of `cells` as a CSR array, and the whole Gram matrix's columns at `filled`."""
        weighted = with_entries(
            self.cells, self.cells.data * np.repeat(weights, np.diff(self.cells.indptr))
        ).T.tocsr()
        strip = weighted @ self.panel
        strip[self.filled] = ExplicitDesign(self.panel).gram(weights) if len(weights) else 0
        return weighted @ self.cells, strip

    def unrelated_columns(self) -> np.ndarray:
        """Many columns of `cells` of which no two share a row, such as the levels of a category.

        It is one round of Luby's (1986) method: a column is taken if it is the rarest in each of its rows.
        """
        indices, lengths, size = self.cells.indices, np.diff(self.cells.indptr), self.cells.shape[1]
        ranks = (np.bincount(indices, minlength=size) * size + np.arange(size))[indices]
        rarest = np.minimum.reduceat(ranks, self.cells.indptr[:-1][lengths > 0])
        is_taken = np.ones(size, bool)
        is_taken[indices[ranks > np.repeat(rarest, lengths[lengths > 0])]] = False
        is_taken[self.filled] = False
        return is_taken

    @cached_property
    def _transposed(self) -> Any:
        return self.cells.T


class Gathered(NamedTuple):
    """All rows. Sparse columns are scaled but not centred, so the intercept takes up their `centers`."""

    block: Block
    """The targets, weights and offsets."""
    design: ImplicitDesign | SparseDesign
    centers: np.ndarray
    """For each parameter, what its standardised column lacks of the design's."""

    def to_inner(self, point: np.ndarray) -> np.ndarray:
        """From a point on standardised columns to that on this design."""
        return np.append(point[0] - self.centers @ point, point[1:])

    def to_outer(self, point: np.ndarray) -> np.ndarray:
        return np.append(point[0] + self.centers @ point, point[1:])

    def gradient_to_outer(self, gradient: np.ndarray) -> np.ndarray:
        return gradient - gradient[0] * self.centers

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        """The product with the standardised columns."""
        return self.gradient_to_outer(self.design.rmatvec(values))


def gathered(rows: Rows, scaling: Standardization) -> Gathered:
    """Dense float64 columns are not copied. Of sparse ones, the non-zeros are."""
    skip = int(scaling.intercept)
    size = skip + rows.n_columns
    if not rows.sparse:
        block = collect(rows)
        return Gathered(block, scaling.design(block.x), np.zeros(size))
    from scipy.sparse import vstack

    blocks: list[Block] = rows.reduce(sparse_safe(lambda block: [block]), merge=operator.add)
    parts = [scaling.standardized_lazily(_as_sparse(block.x)) for block in blocks]
    is_filled = np.zeros(rows.n_columns, bool)
    is_filled[np.concatenate([part.filled for part in parts])] = True
    filled = np.flatnonzero(is_filled)
    cells = [_scaled_cells(part, is_filled, skip) for part in parts]
    panel = np.vstack([_panel(part, filled, skip) for part in parts])
    design = SparseDesign(
        vstack(cells, format="csr") if len(cells) > 1 else cells[0],
        np.append(np.arange(skip), skip + filled),
        panel,
    )
    centers = scaling.padded(np.where(is_filled, 0, parts[0].level / parts[0].scale), 0)
    return Gathered(
        joined([block._replace(x=np.empty((len(block.y), 0))) for block in blocks]), design, centers
    )


def _as_sparse(x: Any) -> SparseMatrix:
    return x if isinstance(x, SparseMatrix) else SparseMatrix.of(x).split()


def _scaled_cells(part: SparseMatrix, is_filled: np.ndarray, skip: int) -> Any:
    """Without the filled columns, and after `skip` empty ones."""
    cells, factors = part.cells, np.where(is_filled, 0, 1 / part.scale)
    values = cells.data * factors.take(cells.indices)
    scaled = type(cells)(
        (values, cells.indices + skip, cells.indptr.copy()), (len(part), skip + len(factors))
    )
    if not values.all():
        scaled.eliminate_zeros()
    return scaled


def _panel(part: SparseMatrix, filled: np.ndarray, skip: int) -> np.ndarray:
    ones = np.ones((len(part), skip))
    return np.hstack([ones, part.subset(filled).dense()]) if len(filled) else ones

"""The rows' inner products over the columns that are free to move, kept up as columns come and go."""

import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from jaxreg.design.products import ImplicitDesign, standardized
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.rows import Block, Rows, collect, sparse_safe
from jaxreg.rows.host import even_spans
from jaxreg.rows.sparse import SparseMatrix
from jaxreg.rows.threads import one_blas_thread

_FEW_COLUMNS = 0.5  # Per row. A matrix over so few is formed anew more quickly than the kernel is factorised.
_CHUNK_COLUMNS = 256  # Copied at a time: enough for BLAS's full speed.
_THREADED_ROWS = 1000  # On fewer, BLAS's threads cost more than they gain.


class FreeKernel:
    """A design for `linalg.dual_newton`, whose steps solve with `X[:, free] / stiffness @ X[:, free].T`."""

    def __init__(self, design: ImplicitDesign, stiffness: np.ndarray) -> None:
        self.design, self.stiffness = design, stiffness
        self.matvec, self.rmatvec = design.matvec, design.rmatvec
        self._products: np.ndarray | None = None
        self._held = np.zeros(len(stiffness) - design.intercept, bool)
        """The columns in `_products`, of which only the upper triangle is kept."""

    def solve(self, roots: np.ndarray, free: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The `x` of `(I + A A') x = right`, with `A` the `free` columns of `roots X / sqrt(stiffness)`."""
        skip = int(self.design.intercept)
        ones = free[:skip] / np.sqrt(self.stiffness[:skip])  # The intercept's column, if it is free.
        if free.sum() < _FEW_COLUMNS * len(roots):
            # Woodbury's identity.
            columns = np.asarray(self._columns(np.flatnonzero(free[skip:])))
            scaled = np.hstack([np.outer(roots, ones), columns * roots[:, None]])
            root = cholesky(scaled.T @ scaled + np.eye(scaled.shape[1]))
            return right - scaled @ cholesky_solve(root, right @ scaled)
        matrix = self._updated(free[skip:]) + ones @ ones
        matrix[np.diag_indices(len(roots))] += 1 / roots**2
        root, failed = lapack.dpotrf(matrix, clean=False, overwrite_a=True)
        return right * np.nan if failed else cholesky_solve(root, right / roots) / roots

    def _updated(self, free: np.ndarray) -> np.ndarray:
        if self._products is None or np.sum(free != self._held) >= free.sum():
            self._products = np.zeros((len(self.design.x),) * 2, order="F")
            self._held = np.zeros_like(free)
        for sign, changed in ((1, free > self._held), (-1, free < self._held)):
            among = np.flatnonzero(changed)
            if len(among) and isinstance(self.design.x, SparseMatrix):
                self._products += sign * self._columns(among).row_products().T
            else:
                for span in even_spans(len(among), _CHUNK_COLUMNS):
                    blas.dsyrk(
                        sign, self._columns(among[span]).T, 1, self._products, trans=1, overwrite_c=True
                    )
        self._held = free
        return self._products

    def _columns(self, among: np.ndarray) -> Any:
        """These standardised columns, over the roots of their stiffness. Sparse ones stay sparse."""
        x, center, scale, intercept = self.design
        lengths = scale[among] * np.sqrt(self.stiffness[intercept + among])
        if isinstance(x, SparseMatrix):
            return x.subset(among).standardized(center[among], lengths)
        # Of any other layout, `take` would first copy all.
        return standardized(
            x.take(among, axis=1) if x.flags.c_contiguous else x[:, among], center[among], lengths
        )


def whole_block(rows: Rows) -> Block:
    """All rows as one block, which is sparse if they are held so."""
    if rows.sparse:
        blocks = rows.reduce(sparse_safe(lambda block: [block]), merge=operator.add)
        if len(blocks) == 1 and isinstance(blocks[0].x, SparseMatrix):
            return blocks[0]
    return collect(rows)


def kernel_threads(n_rows: int) -> AbstractContextManager[Any]:
    """The BLAS threads that suit a kernel of this size."""
    return one_blas_thread() if n_rows < _THREADED_ROWS else nullcontext()

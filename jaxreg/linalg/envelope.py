"""The envelope method for a sparse positive definite matrix, such as a graph's Laplacian with a ridge."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Product

_DENSE_DEGREE = 4  # In roots of the size. A row with more entries would spoil any ordering, so it goes last.


class Envelope(NamedTuple):
    """A definite matrix in reverse Cuthill-McKee order, where the cost of its factor is known beforehand.

    All of the factor's entries lie between each row's first entry and the diagonal (George and Liu, 1981).
    """

    matrix: Any
    order: np.ndarray
    cells: float
    """The most entries that the factor can have."""
    work: float
    """The most multiplications that it can take."""

    @classmethod
    def of(cls, matrix: Any) -> "Envelope":
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        size = matrix.shape[0]
        is_dense = np.diff(matrix.indptr) > _DENSE_DEGREE * size**0.5
        order = np.flatnonzero(~is_dense)
        if len(order):
            order = order[reverse_cuthill_mckee(matrix[order][:, order], symmetric_mode=True)]
        order = np.append(order, np.flatnonzero(is_dense))
        ordered = matrix[order][:, order]
        firsts = np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
        # The rows that reach back to a column are those that have begun, less those that have ended.
        heights = np.cumsum(np.bincount(firsts, minlength=size)) - np.arange(size, dtype=float)
        return cls(ordered, order, heights.sum(), float(heights @ heights))

    def inverse(self) -> Product:
        """The product with the matrix's inverse, by its factor."""
        from scipy.sparse.linalg import splu

        factor = splu(self.matrix.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
        places = np.argsort(self.order)
        return lambda right: factor.solve(right[self.order])[places]

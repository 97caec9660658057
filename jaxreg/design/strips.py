"""`Strips`: a sparse matrix cut into runs of rows, so that its products run on all cores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.rows.host import even_spans, merged

_FEWEST_ENTRIES = 2**17  # Of a strip. Fewer would not repay handing it to a thread.
_ENTRIES_PER_COLUMN = 4  # Likewise, since each strip's transposed product fills all columns.


class Strips:
    def __init__(
        self, indices: np.ndarray, starts: np.ndarray, width: int, entries: Callable[[slice], Any]
    ) -> None:
        """In compressed row format. `entries` gives the values for a run of `indices`."""
        from scipy.sparse import csr_array

        count = max(len(indices) // max(_FEWEST_ENTRIES, _ENTRIES_PER_COLUMN * width), 1)
        count = 2 ** (count.bit_length() - 1)  # It keeps the cores equally busy.
        self.n_rows, self.n_entries = len(starts) - 1, len(indices)

        def strip(span: slice) -> list[tuple[slice, Any]]:
            own = slice(starts[span.start], starts[span.stop])
            pointers = starts[span.start : span.stop + 1] - own.start
            return [(span, csr_array((entries(own), indices[own], pointers), (len(pointers) - 1, width)))]

        self.parts = merged(strip, even_spans(self.n_rows, -(-self.n_rows // count)), list.__add__)

    def total(self, fn: Callable[[slice, Any], Any]) -> Any:
        """The sum of `fn(rows, matrix)` over the strips."""
        return merged(lambda part: fn(*part), self.parts, np.add)

    def matvec(self, vectors: np.ndarray) -> np.ndarray:
        products = np.empty((self.n_rows, *vectors.shape[1:]))

        def fill(rows: slice, matrix: Any) -> int:
            products[rows] = matrix @ vectors
            return 0

        self.total(fill)
        return products

    def rmatvec(self, vectors: np.ndarray) -> np.ndarray:
        return self.total(lambda rows, matrix: matrix.T @ vectors[rows])

    def whole(self) -> Any:
        from scipy.sparse import vstack

        return vstack([matrix for _, matrix in self.parts], "csr")

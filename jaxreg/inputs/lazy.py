"""A matrix whose rows are made when they are read, so that an expansion is never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxreg.rows.threads import parallel_map

_KEPT_CELLS = 2**20  # 8 MB: so small a matrix is made once, and kept.
_SPAN_CELLS = 2**19  # What one core works on at a time stays in its cache...
_FEWEST_ROWS = 256  # ...unless that leaves so few rows that Python's overhead would show.
_MATVEC_VECTORS = 8  # About as many are alive at once in a product that makes no rows.


@dataclass(frozen=True)
class Lazy:
    """`make(rows)` gives the rows of a slice or an index array, in float64."""

    shape: tuple[int, int]
    make: Callable[[Any], np.ndarray]
    sparse: Callable[[], Any] | None = None
    """For a matrix that is mostly zeros, makes all of it as a SciPy CSR array."""
    matvec: Callable[[slice, np.ndarray], np.ndarray] | None = None
    """Gives `make(rows) @ vector` without making the rows."""
    sparse_with_panel: Callable[[], Any] | None = None
    """Makes the same as `sparse`, as a `SparseMatrix` whose columns of plain numbers are held dense."""
    ndim = 2
    dtype = np.dtype(np.float64)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.make(rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.make(slice(None)), dtype)

    def made_if_small(self) -> Any:
        """An array where that is small, and otherwise this."""
        return self.make(slice(None)) if self.shape[0] * self.shape[1] <= _KEPT_CELLS else self

    def whole(self) -> np.ndarray:
        """All rows, made on all cores, with each column in one piece."""
        cells = np.empty(self.shape, order="F")

        def fill(span: slice) -> None:
            cells[span] = self.make(span)

        with parallel_map(fill, list(spans(self.shape))) as done:
            list(done)
        return cells

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        matvec = self.matvec if right.ndim == 1 else None
        if matvec is None and self.sparse is not None:
            return self.sparse() @ right
        product = np.empty((len(self), *right.shape[1:]))

        def fill(span: slice) -> None:
            product[span] = self.make(span) @ right if matvec is None else matvec(span, right)

        width = self.shape[1] if matvec is None else _MATVEC_VECTORS
        with parallel_map(fill, list(spans((len(self), width)))) as done:
            list(done)
        return product


@np.errstate(all="ignore")
def linear(x: Any, params: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
    """`x @ coef + intercept + offset`. `params` starts with the intercept if it has room for one.

    Where `params` has columns, so has the result, and the offset has either one for each or one for all.
    """
    skip = len(params) - x.shape[1]
    if type(x) is np.ndarray and x.dtype != np.float64:
        x = Lazy(x.shape, partial(_converted, x)).made_if_small()
    total = x @ params[skip:]
    if skip:
        total += params[0]
    if offset is not None:
        total += offset[:, None] if offset.ndim < total.ndim else offset
    return total


def _converted(x: np.ndarray, rows: Any) -> np.ndarray:
    return x[rows].astype(np.float64)


def spans(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows that fit in a cache."""
    step = max(_SPAN_CELLS // max(shape[1], 1), _FEWEST_ROWS)
    return (slice(start, start + step) for start in range(0, max(shape[0], 1), step))

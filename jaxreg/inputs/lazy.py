"""A matrix whose rows are made when they are read, so that an expansion is never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.rows.threads import parallel_map

_KEPT_CELLS = 2**20


@dataclass(frozen=True)
class Lazy:
    """`make(rows)` gives the rows of a slice or an index array, in float64."""

    shape: tuple[int, int]
    make: Callable[[Any], np.ndarray]
    sparse: Callable[[], Any] | None = None
    """For a matrix that is mostly zeros, makes all of it as a SciPy CSR array."""
    ndim = 2
    dtype = np.dtype(np.float64)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.make(rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.make(slice(None)), dtype)

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        if self.sparse is not None:
            return self.sparse() @ right
        with parallel_map(lambda span: self.make(span) @ right, list(spans(self.shape))) as parts:
            return np.concatenate(list(parts))


def matrix(shape: tuple[int, int], make: Callable[[Any], np.ndarray], sparse: Any = None) -> Any:
    """An array where that is small, and otherwise a `Lazy`."""
    return make(slice(None)) if shape[0] * shape[1] <= _KEPT_CELLS else Lazy(shape, make, sparse)


def spans(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows that fit in a cache."""
    step = max(_KEPT_CELLS // 4 // max(shape[1], 1), 256)
    return (slice(start, start + step) for start in range(0, max(shape[0], 1), step))

"""A fit's data arguments, read into rows with names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.inputs import arrays
from jaxreg.rows import HostRows, Rows


@dataclass(frozen=True)
class Encoder:
    """How a fit's input becomes columns, so that `predict` can do the same."""

    names: tuple[str, ...]

    def __call__(self, X: Any) -> np.ndarray:
        """New input as the columns that were fitted."""
        x = arrays.matrix("X", X)
        if x.shape[1] != len(self.names):
            hint = " For one row, pass [row]." if np.ndim(X) == 1 else ""
            raise ValueError(f"X has {x.shape[1]} columns, but the fit has {len(self.names)}.{hint}")
        return x


@dataclass(frozen=True)
class Data:
    rows: Rows
    encoder: Encoder
    has_offset: bool


def read(X: Any, y: Any, weights: Any = None, offset: Any = None) -> Data:
    """The rows of a fit."""
    block = arrays.block(X, y, weights, offset)
    if block.weight is not None and not block.weight.any():
        raise ValueError("weights are all zero, which leaves no rows to fit.")
    return Data(HostRows(block), Encoder(tuple(f"x{j}" for j in range(block.x.shape[1]))), offset is not None)

"""An even sample of rows whose number is not known in advance."""

from typing import Any

import numpy as np

from jaxreg.rows.base import Block

_SAMPLE_ROWS, _SAMPLE_CELLS = 2**16, 2**23


class Reservoir:
    """A fixed number of places, of which each batch takes its share from the rows before it."""

    def __init__(self, n_columns: int) -> None:
        self.size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // (n_columns + 1))
        self.seen, self.random = 0, np.random.default_rng(0)
        self.arrays: list[Any] = []

    def offer(self, batch: Block) -> None:
        rows = np.arange(len(batch.y)) if batch.weight is None else np.flatnonzero(batch.weight)
        places = vacant = np.arange(self.seen, min(self.seen + len(rows), self.size))
        self.seen += len(rows)
        if self.seen > self.size:
            share = self.random.binomial(self.size, len(rows) / self.seen)
            count = min(max(share, len(vacant)), len(rows))
            taken = self.random.choice(self.size - len(vacant), count - len(vacant), replace=False)
            places = np.append(vacant, taken)
            rows = np.sort(self.random.choice(rows, count, replace=False))
        self.arrays = self.arrays or [
            None if own is None else np.empty((self.size, *own.shape[1:])) for own in batch[:4]
        ]
        for array, own in zip(self.arrays, batch[:4], strict=True):
            if own is not None and len(rows):
                array[places] = np.asarray(own[rows])

    @property
    def sample(self) -> Block:
        x, y, weight, offset = (None if array is None else array[: self.seen] for array in self.arrays)
        return Block(x, y, weight, offset)

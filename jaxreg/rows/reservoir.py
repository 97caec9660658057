"""An even sample of rows whose number is not known in advance."""

import numpy as np

from jaxreg.rows.base import Block
from jaxreg.rows.host import joined

_SAMPLE_ROWS, _SAMPLE_CELLS = 2**16, 2**23


class Lottery:
    """Gives rows uniform keys, of which those below `rate` are an even sample of all rows so far.

    The rate only falls, so no row needs a key above it, and a batch costs time for its winners alone.
    """

    def __init__(self, size: int) -> None:
        self.size, self.seen, self.random = size, 0, np.random.default_rng(0)

    @property
    def rate(self) -> float:
        return min(self.size / max(self.seen, 1), 1.0)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The winners among this many more rows, in order, and their keys."""
        self.seen += count
        winners = self.random.choice(count, self.random.binomial(count, self.rate), replace=False)
        return np.sort(winners), self.rate * self.random.random(len(winners))


class Reservoir:
    """An even sample of a stream of unknown length, in bounded memory."""

    def __init__(self, n_columns: int) -> None:
        self.lottery = Lottery(min(_SAMPLE_ROWS, _SAMPLE_CELLS // (n_columns + 1)))
        self.parts: list[tuple[Block, np.ndarray]] = []
        self.count = 0

    def offer(self, batch: Block) -> None:
        present = None if batch.weight is None else np.flatnonzero(batch.weight)
        rows, keys = self.lottery.draw(len(batch.y if present is None else present))
        if len(rows):
            chosen = batch.take(rows if present is None else present[rows])
            self.parts.append((chosen._replace(x=np.asarray(chosen.x, np.float64)), keys))
            self.count += len(rows)
        if self.count > 1.5 * self.lottery.size:
            self.sample()

    def sample(self) -> Block:
        chosen = [(block, keys, np.flatnonzero(keys < self.lottery.rate)) for block, keys in self.parts]
        sample = joined([block.take(rows) for block, _, rows in chosen])
        self.parts = [(sample, np.concatenate([keys[rows] for _, keys, rows in chosen]))]
        self.count = len(sample.y)
        return sample

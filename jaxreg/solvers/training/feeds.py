"""A dataset's epochs, cut into stretches of batches that one compiled loop can read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxreg.backend import Array
from jaxreg.rows.datasets import Batch, Dataset, InMemory, Streamed, count_rows, map_rows, signature
from jaxreg.solvers.first_order.pace import Pace

MOST_STEPS = 2048
"""In a stretch. A call costs about as much as ten of the smallest steps."""
_MOST_INDICES = 2**18  # In a stretch's table of rows, which is copied at each call.
_MOST_STACKED, _MOST_STACKED_BYTES = 64, 2**23  # Of a stream's batches, held at once.


class Feed(Protocol):
    """A pytree that holds a stretch's batches."""

    def apply(self, fn: Callable[[Batch], Any], index: Array) -> Any:
        """`fn` of one of them."""


class Position(NamedTuple):
    epoch: int
    """How many are complete."""
    batch: int
    """How many batches of the next have been used."""


class Stretch(NamedTuple):
    feed: Feed
    rows: np.ndarray
    """How many each step reads."""
    ends_epoch: np.ndarray
    """Whether each step is an epoch's last."""


class Whole(NamedTuple):
    """Every step reads all rows."""

    arrays: Batch

    def apply(self, fn: Callable[[Batch], Any], index: Array) -> Any:
        return fn(self.arrays)


class Stacked(NamedTuple):
    """Batches of one shape, along a new first axis."""

    arrays: Batch

    def apply(self, fn: Callable[[Batch], Any], index: Array) -> Any:
        return fn(jax.tree.map(lambda array: array[index], self.arrays))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shuffled:
    """Each step reads the rows that one line of a table names. An epoch's short last line ends in -1."""

    arrays: Batch
    table: Array
    remainder: int = field(metadata={"static": True})

    def apply(self, fn: Callable[[Batch], Any], index: Array) -> Any:
        def on_rows(rows: Array) -> Any:
            def take(array: Any) -> Array:
                return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

            return fn(map_rows(take, self.arrays))

        rows = self.table[index]
        if not self.remainder:
            return on_rows(rows)
        return jax.lax.cond(rows[-1] < 0, lambda: on_rows(rows[: self.remainder]), lambda: on_rows(rows))


def stretches(
    data: Dataset, start: Position, last_epoch: int, seed: int, pace: Pace, pauses: bool
) -> Iterator[Stretch]:
    """Those from `start` on. With `pauses`, none goes past the end of an epoch."""
    if isinstance(data, InMemory):
        yield from _from_memory(data, start, last_epoch, seed, pace, pauses)
        return
    for epoch in range(start.epoch, last_epoch):
        yield from _from_stream(data, start.batch if epoch == start.epoch else 0, pace)


def _from_memory(
    data: InMemory, start: Position, last_epoch: int, seed: int, pace: Pace, pauses: bool
) -> Iterator[Stretch]:
    n_rows = count_rows(data.arrays)
    size = data.batch_size or n_rows
    per_epoch = data.n_batches
    capacity = MOST_STEPS if data.batch_size is None else int(np.clip(_MOST_INDICES // size, 1, MOST_STEPS))

    @lru_cache(1)
    def shuffled(epoch: int) -> np.ndarray:
        """It depends on nothing but the seed and the epoch, so a run can resume anywhere."""
        order = np.full(per_epoch * size, -1, np.int32)
        order[:n_rows] = np.random.default_rng([seed, epoch]).permutation(n_rows)
        return order.reshape(per_epoch, size)

    def table(epochs: np.ndarray, batches: np.ndarray) -> np.ndarray:
        lines = np.zeros((capacity, size), np.int32)
        for epoch in range(epochs[0], epochs[-1] + 1):
            steps = np.flatnonzero(epochs == epoch)
            lines[steps] = shuffled(epoch)[batches[steps]]
        return lines

    step, total = start.epoch * per_epoch + start.batch, last_epoch * per_epoch
    while step < total:
        limit = (step // per_epoch + 1) * per_epoch if pauses else total
        stop = min(step + min(pace.length, capacity), limit)
        epochs, batches = np.divmod(np.arange(step, stop), per_epoch)
        feed: Feed = Whole(data.arrays)
        if data.batch_size is not None:
            feed = Shuffled(data.arrays, table(epochs, batches), n_rows % size)
        yield Stretch(feed, np.minimum(size, n_rows - batches * size), batches == per_epoch - 1)
        step = stop


def _from_stream(data: Streamed, skipped: int, pace: Pace) -> Iterator[Stretch]:
    """One epoch. Batches of one shape that follow each other share a stretch."""
    batches = islice(data, skipped, None)
    batch = next(batches, None)
    if batch is None:
        raise ValueError(
            f"The run stopped after batch {skipped} of an epoch, but {data.name} now has no more."
        )
    while batch is not None:
        shape, rows, count = signature(batch), count_rows(batch), 0
        stack, capacity = _room_for(batch)
        while batch is not None and signature(batch) == shape and count < min(pace.length, capacity):
            # Copied at once: the source may write its next batch into the same buffer.
            for room, array in zip(jax.tree.leaves(stack), jax.tree.leaves(batch), strict=True):
                room[count] = array
            batch, count = next(batches, None), count + 1
        ends_epoch = (np.arange(count) == count - 1) & (batch is None)
        yield Stretch(Stacked(stack), np.full(count, rows), ends_epoch)


def _room_for(batch: Batch) -> tuple[Batch, int]:
    """Arrays that can stack batches like this one, and how many."""
    n_bytes = sum(array.nbytes for array in jax.tree.leaves(batch))
    capacity = int(np.clip(_MOST_STACKED_BYTES // max(n_bytes, 1), 1, _MOST_STACKED))

    def room(array: Array) -> np.ndarray:
        return np.zeros((capacity, *array.shape), jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(room, batch), capacity

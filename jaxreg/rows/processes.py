"""Rows spread over the processes of `jax.distributed`.

Every process runs the same solver. After a pass each one receives every partial result and merges them in
the processes' order, so all go on with the same numbers. A fault travels the same way, and all raise.
"""

import functools
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreg.rows.base import Rows, add

T = TypeVar("T")

_FIRST_BYTES = 2**13  # A gradient fits in this, and then one round is enough.


def is_distributed() -> bool:
    """Whether this is one of several processes."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def exchange(value: T, step: str) -> list[T]:
    """Every process's value, in order. All must have reached the same `step`."""
    steps, values, faults = zip(*_all_gather((step, value, None)), strict=True)
    for process, fault in enumerate(faults):
        if fault is not None:
            raise _known(fault[0](f"On process {process}: {fault[1]}"))
    if len(set(steps)) > 1:
        places = "; ".join(f"process {i} is at {step}" for i, step in enumerate(steps))
        raise _known(
            ValueError(f"The processes must make the same calls with the same settings, but {places}.")
        )
    return list(values)


@contextmanager
def shared_faults() -> Iterator[None]:
    """Work whose failure here makes the other processes raise too, at their next `exchange`."""
    try:
        yield
    except Exception as error:
        if not hasattr(error, "known_to_all"):
            kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
            _all_gather(("", None, (kind, str(error) or repr(error))))
            _known(error).add_note(f"This is process {jax.process_index()}.")
        raise


class ProcessRows(Rows):
    """This process's rows, if it has any, with those of all others. Each process numbers its own from 0."""

    plain = False

    def __init__(self, local: Rows | None, n_columns: int) -> None:
        self.local, self.n_columns = local, n_columns
        own = None if local is None else (local.n_rows, local.sparse, local.streamed)
        counts, sparse, streamed = zip(*filter(None, exchange(own, "counting rows")), strict=True)
        self.sparse, self.streamed = any(sparse), any(streamed)
        self.n_rows = None if self.streamed else sum(counts)

    @property
    def own(self) -> Rows:
        if self.local is None:
            raise ValueError("This process has no rows.")
        return self.local

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        with shared_faults():
            own = [] if self.local is None else [self.local.reduce(block_fn, *args, merge=merge)]
        parts = exchange(own, getattr(block_fn, "__qualname__", "a pass"))
        return functools.reduce(merge, [result for part in parts for result in part])


def _known(error: Exception) -> Exception:
    vars(error)["known_to_all"] = True
    return error


def _all_gather(message: Any) -> list[Any]:
    """Messages of any lengths, padded to powers of two, since each length is compiled."""
    data = pickle.dumps(message)
    data = len(data).to_bytes(8) + data
    received = _gathered_bytes(data[:_FIRST_BYTES], _FIRST_BYTES)
    longest = max(int.from_bytes(part[:8]) + 8 for part in received)
    if longest > _FIRST_BYTES:
        received = _gathered_bytes(data, 1 << (longest - 1).bit_length())
    return [pickle.loads(part[8:]) for part in received]


def _gathered_bytes(data: bytes, length: int) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    try:
        table = np.asarray(process_allgather(np.frombuffer(data.ljust(length, b"\0"), np.uint8)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise _known(RuntimeError("Lost contact with another process, so the fit cannot go on.")) from error
    return [row.tobytes() for row in table]

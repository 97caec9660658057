"""Spread blocks over the cores.

BLAS splits a tall, thin product poorly, and its idle threads spin. So blocks run in a thread pool, with one
BLAS thread each; that also spreads the elementwise work, which NumPy does on one core.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (SciPy's BLAS must be loaded to be found)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class _Limit:
    """BLAS's thread count is global, so fits in several threads share one limit."""

    lock = threading.Lock()
    holders = 0
    counts: Sequence[int] = ()


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def one_blas_thread() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number that it was allowed before."""
    with _Limit.lock:
        if not _Limit.holders:
            _Limit.counts = [library.get_num_threads() for library in _blas()]
            for library in _blas():
                library.set_num_threads(1)
        _Limit.holders += 1
    try:
        yield max(_Limit.counts, default=os.cpu_count() or 1)
    finally:
        with _Limit.lock:
            _Limit.holders -= 1
            if not _Limit.holders:
                for library, count in zip(_blas(), _Limit.counts, strict=True):
                    library.set_num_threads(count)


@contextmanager
def parallel_map(fn: Callable[[Any], T], items: Sequence[Any]) -> Iterator[Iterator[T]]:
    """`map(fn, items)` in order, on as many threads as BLAS may use. Leaving early cancels the rest."""
    context = copy_context()
    # Each worker holds a block's copy, so a few blocks per worker bound the memory.
    with one_blas_thread() as cores, ThreadPoolExecutor(min(cores, max(2, len(items) // 6))) as pool:
        results: Any = pool.map(lambda item: context.copy().run(fn, item), items)
        with closing(results):
            yield results

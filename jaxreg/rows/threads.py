"""Spread blocks over the cores.

BLAS splits a tall, thin product poorly, and its idle threads spin. So blocks run in a thread pool, with one
BLAS thread each; that also spreads the elementwise work, which NumPy does on one core.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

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
def workers(most: int = 64) -> Iterator[tuple[Callable[..., Future[Any]], int]]:
    """A way to submit work to as many threads as BLAS may use, and their number. Leaving cancels the rest."""
    context, futures = copy_context(), WeakSet[Future[Any]]()

    def submit(fn: Callable[..., Any], *args: Any) -> Future[Any]:
        futures.add(future := pool.submit(context.copy().run, fn, *args))
        return future

    with one_blas_thread() as cores:
        pool = _pool(min(cores, most), os.getpid(), threading.get_ident())
        try:
            yield submit, min(cores, most)
        finally:
            wait([future for future in list(futures) if not future.done() and not future.cancel()])


@lru_cache(16)
def _pool(size: int, _process: int, _thread: int) -> ThreadPoolExecutor:
    """Kept, as starting threads costs a short pass. Each caller has its own, so that work can nest."""
    return ThreadPoolExecutor(size, "jaxreg")


@contextmanager
def parallel_map(fn: Callable[[Any], T], items: Sequence[Any]) -> Iterator[Iterator[T]]:
    """`map(fn, items)` in order, on the `workers`."""

    def results() -> Iterator[T]:
        # Results that wait to be merged may be large, so the workers run only so far ahead.
        waiting: deque[Future[T]] = deque()
        for item in items:
            waiting.append(submit(fn, item))
            if len(waiting) > 8 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    # Each worker holds a block's copy, so a few blocks per worker bound the memory.
    with workers(max(2, len(items) // 4)) as (submit, count):
        yield results()

"""Spread blocks over the cores.

BLAS splits a tall, thin product poorly, and its idle threads spin. So blocks run in a thread pool, with one
BLAS thread each; that also spreads the elementwise work, which NumPy does on one core.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache, lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

import scipy.linalg  # noqa: F401  (SciPy's BLAS must be loaded to be found)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


_allowed: list[int] = []
"""For each holder of the limit, in any thread, the number of threads that BLAS had before it was held."""


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _claim() -> Any:
    """A limit on no library. Leaving it gives up this thread's claim to OpenBLAS, unless the user has one."""
    return _blas().select(user_api=[]).limit()


@contextmanager
def one_blas_thread() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number that it was allowed before.

    The thread that lowers a count is the one that restores it. MKL has a count for each thread, and
    threadpoolctl lets only one thread at a time change OpenBLAS's, so no other could.
    """
    counts = {library: library.get_num_threads() for library in _blas().lib_controllers}
    allowed = max([*counts.values(), *_allowed], default=os.cpu_count() or 1)
    with ExitStack() as stack:
        _allowed.append(allowed)
        stack.callback(_allowed.remove, allowed)
        if any(count > 1 for count in counts.values()):
            stack.enter_context(_claim())
        for library, count in counts.items():
            if count > 1:
                library.set_num_threads(1)
                if library.get_num_threads() == 1:  # Otherwise another thread has the claim.
                    stack.callback(library.set_num_threads, count)
        yield allowed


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

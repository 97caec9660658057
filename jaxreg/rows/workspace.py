"""The surroundings of work on the host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from jaxreg import progress
from jaxreg.rows.threads import one_blas_thread
from jaxreg.runtime import own_settings

_MOST_COLUMNS_UNTHREADED = (
    1000  # Up to here, BLAS's threads would only spin on the cores that the blocks need.
)


@contextmanager
def working(n_columns: int = 0, show: bool | None = None) -> Iterator[None]:
    """Float64, a progress bar, and no noise from trials that overflow."""
    threads: Any = one_blas_thread() if n_columns <= _MOST_COLUMNS_UNTHREADED else nullcontext()
    with own_settings(), np.errstate(all="ignore"), progress.showing(show), threads:
        yield

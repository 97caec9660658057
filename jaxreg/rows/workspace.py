"""The surroundings of work on the host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from jaxreg import progress
from jaxreg.rows.threads import one_blas_thread
from jaxreg.runtime import own_settings

# Between these sizes, BLAS's threads would only spin on the cores that the blocks need.
_FEWEST_THREADED_CELLS = 2**13  # On fewer it starts none.
_MOST_COLUMNS = 1000  # On more, its factorisations repay them.


@contextmanager
def working(n_columns: int = 0, show: bool | None = None, n_rows: int | None = None) -> Iterator[None]:
    """Float64, a progress bar, and no noise from trials that overflow."""
    is_tiny = n_rows is not None and max(n_rows, n_columns**2) * n_columns < _FEWEST_THREADED_CELLS
    threads: Any = nullcontext() if is_tiny or n_columns > _MOST_COLUMNS else one_blas_thread()
    with own_settings(), np.errstate(all="ignore"), progress.showing(show), threads:
        yield

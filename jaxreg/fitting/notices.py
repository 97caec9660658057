"""The warnings that come with a result, and the rows that an error blames."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jaxreg.errors import ConvergenceWarning, NoMinimumError, RankWarning, listed, warn
from jaxreg.inputs.data import Data
from jaxreg.objectives import Columns
from jaxreg.solvers.base import Solution, Status


@contextmanager
def blaming_given_rows(data: Data) -> Iterator[None]:
    """Number the rows of a `NoMinimumError` as they were before missing ones were dropped."""
    try:
        yield
    except NoMinimumError as error:
        if data.source is not None and data.kept is not None:
            error.rows = data.kept[error.rows]
        raise


def warn_if_failed(solution: Solution) -> None:
    """Warn that a run did not converge."""
    if solution.status not in (Status.STOPPED, Status.FIXED_LENGTH):
        warn(solution.message, ConvergenceWarning)


def warn_of_dependence(columns: Columns, among: np.ndarray, names: Sequence[str]) -> None:
    """Warn that the columns with these indices leave the coefficients with these names undetermined."""
    width, many = columns.rows.n_columns, len(names) > 1
    message = f"Column{'s' * many} {listed(names)} {'are linearly dependent' if many else 'is constant'}"
    if width + columns.intercept > columns.n_rows:
        message += f" (there are only {columns.n_rows} rows)"
    message += ", so many coefficient vectors fit equally well; this is the shortest."
    constant = among[columns.spreads[among] <= columns.noise[among] * np.sqrt(width)]
    if columns.intercept and np.any(columns.scaling.center[constant] != 0):
        warn(
            f"{message} A constant column repeats the intercept: drop it, or pass intercept=False.",
            RankWarning,
        )
    else:
        warn(f"{message} Drop a column, or add a penalty such as penalties.l2(1e-3).", RankWarning)

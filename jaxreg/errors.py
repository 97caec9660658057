"""The exceptions and warnings that jaxreg adds to ValueError and TypeError."""

import inspect
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class NoMinimumError(ValueError):
    """The objective keeps falling along some direction, so no coefficients minimise it.

    `columns` holds the names of the coefficients that grow without bound. `rows` holds the positions of the
    rows that they fit perfectly in the limit; without those the fit has a minimum, if any rows are left.
    It is empty for a loss of a vector, and for one with no lower bound.

    >>> import jaxreg
    >>> try:
    ...     jaxreg.fit([0, 0, 1, 1], [0, 1, 1, 1], loss=jaxreg.losses.logistic)
    ... except jaxreg.NoMinimumError as error:
    ...     error.columns, error.rows
    (('x0',), array([2, 3]))
    """

    def __init__(self, message: str, columns: Sequence[str] = (), rows: ArrayLike = ()) -> None:
        super().__init__(message)
        self.columns = tuple(columns)
        self.rows = np.asarray(rows, int)


class ConvergenceWarning(UserWarning):
    """A solver stopped before its optimality test passed. The result has `converged=False`.

    >>> import warnings, jaxreg
    >>> hasty = jaxreg.solvers.Newton(max_steps=1)
    >>> with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
    ...     fit = jaxreg.fit([1, 2, 3], [1, 4, 9], loss=jaxreg.losses.poisson, solver=hasty)
    >>> fit.converged
    False
    """


class RankWarning(UserWarning):
    """Columns are linearly dependent, so many coefficient vectors fit equally well.

    >>> import warnings, jaxreg
    >>> with warnings.catch_warnings(action="ignore", category=RankWarning):
    ...     fit = jaxreg.fit([[1, 1], [2, 2], [3, 3]], [3, 5, 7])
    >>> fit.coef.round(9), fit.dependent
    (array([1., 1.]), ('x0', 'x1'))
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn from the user's own line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxreg":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def whole(name: str, value: Any, least: int = 0) -> int:
    """An argument that must be an integer, and at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return operator.index(value)


def listed(names: Sequence[str], most: int = 8) -> str:
    """Quoted names for a message: `'a', 'b' and 'c'`."""
    shown = [repr(name) for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    *others, last = shown
    return f"{', '.join(others)} and {last}" if others else last

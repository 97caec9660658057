"""A formula's `offset(...)` terms: parts of the linear prediction whose coefficient is 1."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxreg.design.layout import by_predictor
from jaxreg.inputs import expressions
from jaxreg.inputs.frames import NamedColumns, numeric


def added(terms: Sequence[str], table: NamedColumns, offset: Any = None) -> Any:
    """`offset`, which may be None, plus the terms' values on a table's rows."""
    for term in terms:
        with np.errstate(invalid="ignore"):  # `check_finite` names infinities that cancel.
            values = _values(term, table)
            if np.ndim(offset) == 2:  # A formula's offsets are the first predictor's.
                values = by_predictor(values, np.shape(offset)[1])
            offset = values + (0.0 if offset is None else np.asarray(offset))
    return offset


def check_finite(terms: Sequence[str], table: NamedColumns, position: Callable[[Any], int] = int) -> None:
    """Name the first NaN or infinity. `position` gives a row's number in the user's input."""
    for term in terms:
        values = _values(term, table)
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            kind = "NaN" if np.isnan(values[row]) else "infinity"
            raise ValueError(f"{term!r} has {kind} in row {position(row)}. Drop or fill such rows.")


def _values(term: str, table: NamedColumns) -> np.ndarray:
    return np.asarray(numeric(term, expressions.ExpressionValue(term, table.columns).value), np.float64)

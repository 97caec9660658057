"""Rows are matched by position. Refuse pandas objects whose indexes show that this pairs the wrong ones."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Indexes: TypeAlias = Mapping[str, Any]
"""Distinct pandas indexes, each under the name of the first argument that had it."""


def check_aligned(arguments: Mapping[str, Any], known: Indexes | None = None) -> Indexes:
    """Raise if two of these per-row arguments have one label of their pandas indexes in different rows.

    A dict of columns counts as its columns. Whatever has no index is passed over, as are unequal lengths.
    The result can be given as `known`, to check later arguments against these.
    """
    distinct = dict(known or {})
    for name, index in _indexes(arguments):
        if any(index.equals(other) for other in distinct.values()):
            continue
        for other_name, other in distinct.items():
            if len(index) == len(other):
                _check_pair(other_name, other, name, index)
        distinct[name] = index
    return distinct


def _indexes(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return
    for name, values in arguments.items():
        if isinstance(values, pandas.Series | pandas.DataFrame):
            yield name, values.index
        elif isinstance(values, Mapping) and not hasattr(values, "tocsr"):  # SciPy's DOK is a dict too.
            yield from _indexes({f"{name}[{key!r}]": column for key, column in values.items()})


def _check_pair(first_name: str, first: Any, second_name: str, second: Any) -> None:
    codes, _ = first.append(second).factorize()
    first_codes, second_codes = np.split(codes, 2)
    shared = np.isin(second_codes, first_codes)
    displaced = np.flatnonzero(shared & (second_codes != first_codes))
    if not len(displaced):
        return
    if shared.all() and np.isin(first_codes, second_codes).all():
        fault = f"{second_name} has the same pandas index as {first_name}, but in another order"
    elif _is_lag(first_codes, second_codes) or _is_renumbered(first, second) or _is_renumbered(second, first):
        return
    else:
        fault = f"{second_name} and {first_name} have pandas indexes that do not line up"
    row = displaced[0]
    other_row = np.argmax(first_codes == second_codes[row])
    (label,) = second[row : row + 1].tolist()
    raise ValueError(
        f"{fault}: the label {label!r} is in row {row} of {second_name} and row {other_row} of {first_name}. "
        "Align them, as with .loc or by putting them in one frame, or match the rows by position "
        "with .to_numpy()."
    )


def _is_lag(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether they are two windows on one sequence, as are `series[:-1]` and `series[1:]`."""
    for early, late in ((first, second), (second, first)):
        lag = np.argmax(early == late[0])
        if lag and np.array_equal(early[lag:], late[:-lag]):
            return True
    return False


def _is_renumbered(index: Any, original: Any) -> bool:
    """Whether `index` may be what `reset_index` made of `original`, so that its labels mean nothing."""
    if index.dtype.kind not in "iu" or original.dtype.kind not in "iuf":
        return False
    numbers = np.asarray(index, np.float64)
    if np.array_equal(numbers, np.arange(len(numbers))):
        return True
    # Both may have been split or shuffled since. Each label then still exceeds its number by the count of
    # rows that had been dropped before it, which can only grow.
    dropped_before = (np.asarray(original, np.float64) - numbers)[np.argsort(numbers)]
    return bool(np.all(np.diff(dropped_before, prepend=0) >= 0))

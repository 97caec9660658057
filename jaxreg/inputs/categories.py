"""Columns of labels, and the kinds of text that only look like them."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs.labels import check_chronological, level_key, places_among
from jaxreg.inputs.quoting import quoted

_NUMBER = re.compile(r"\s*\(?[-+\u2212]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£¥)]?\s*")
_QUANTITY = re.compile(_NUMBER.pattern + r"([^\W\d]|[/°²³]){0,6}")
_DATE = re.compile(r"\s*(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d)([T ].*)?")
_FEW_LEVELS = 10
_TIMES = (datetime.date, datetime.time, datetime.timedelta)


@dataclass(frozen=True)
class Categories:
    """Each row's position in `levels`, or -1 where it is missing."""

    codes: np.ndarray
    levels: tuple[Any, ...]
    kind: str = "text"
    """Or "dates"; "boolean" with gaps; "declared" by the column's type, and then "ordered" as an ordinal
    target; "asked" for in a formula; or asked for but "rounded"."""
    reference: Any = None
    is_ordered: bool = False
    """Whether someone chose the order of the levels."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Categories":
        return replace(self, codes=self.codes[rows])

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    @property
    def present(self) -> tuple[Any, ...]:
        """The levels that some row has."""
        return tuple(level for level, count in zip(self.levels, self.counts, strict=True) if count)

    def key(self, level: Any) -> Any:
        """What a level has in common with its other spellings, such as the same date in another unit."""
        return level_key(level) if self.kind == "dates" else level

    def in_order_of_time(self) -> "Categories":
        """With levels that rise. They must be numbers, dates, or text that sorts as time does."""
        check_chronological(self.levels, self.kind)
        levels = tuple(sorted(self.levels, key=self.key))
        return replace(self, codes=self.recoded(levels, "times"), levels=levels)

    def recoded(self, levels: Sequence[Any], name: str) -> np.ndarray:
        """Each row's position among other levels, which must include its own."""
        if tuple(levels) == self.levels:
            return self.codes
        codes = np.array([*places_among(self.levels, levels), -1])[self.codes]
        if codes.min(initial=0) == -2:
            row = int(codes.argmin())
            raise ValueError(
                f"Column {name!r} has the unseen level {self.levels[self.codes[row]]!r} in row {row}. "
                f"The known levels are {listed(levels)}."
            )
        return codes


def is_labels(column: Any) -> bool:
    """Whether it holds labels, and not numbers or booleans."""
    return isinstance(column, Categories) and column.kind != "boolean"


def booleans(codes: np.ndarray) -> Any:
    """A column from 0, 1, and -1 for a missing value, which an array of booleans could not hold."""
    return codes == 1 if codes.min(initial=0) >= 0 else Categories(codes, (False, True), "boolean")


def declared(codes: np.ndarray, distinct: Sequence[Any], is_ordered: bool = False) -> Categories:
    """A column whose type says that it holds labels, and in which order."""
    values = _python_values(distinct)
    levels = tuple(values if _are_plain(values) else map(str, values))
    return Categories(codes, levels, "declared", is_ordered=is_ordered)


def coded(codes: np.ndarray, distinct: Sequence[Any], exact: bool = False) -> Any:
    """A column from its distinct values: booleans or numbers where all are, and otherwise sorted labels.

    With `exact`, numbers that no array could hold without rounding are labels too.
    """
    values = _python_values(distinct)
    if values and all(isinstance(value, bool) for value in values):
        return booleans(np.array([*values, -1], np.intp)[codes])
    if all(hasattr(value, "__float__") for value in values):
        numbers = np.array([*values, np.nan], np.float64)
        if not may_be_rounded(numbers) or np.isinf(numbers).any() or any(value % 1 for value in values):
            return numbers[codes]
        values = [int(value) for value in values]
        if codes.min() >= 0 and np.nanmax(abs(numbers)) < 2**63:
            return np.array(values, np.int64)[codes]
        return _ranked(codes, values, values, "declared") if exact else numbers[codes]
    plain = _are_plain(values)
    labels = values if plain else [str(value) for value in values]
    dated = not plain and any(
        isinstance(value, _TIMES) or type(value).__name__ == "Period" for value in values
    )
    if dated:
        # As text, "10 days" would come before "2 days". Kinds that cannot be compared do stay text.
        with suppress(TypeError):
            return _ranked(codes, values, labels, "dates")
    return _ranked(codes, labels, labels, "dates" if dated else "text")


def _python_values(distinct: Sequence[Any]) -> list[Any]:
    return [value.item() if isinstance(value, np.generic) else value for value in distinct]


def _are_plain(values: list[Any]) -> bool:
    """Whether they can be labels as they are: all text, or all numbers."""
    return all(isinstance(value, str) for value in values) or all(isinstance(v, int | float) for v in values)


def _ranked(codes: np.ndarray, keys: list[Any], labels: list[Any], kind: str) -> Categories:
    """With the labels in the order of their keys."""
    _, first, places = np.unique(np.array(keys, object), return_index=True, return_inverse=True)
    return Categories(np.append(places, -1)[codes], tuple(labels[i] for i in first), kind)


def may_be_rounded(numbers: np.ndarray) -> bool:
    """Whether floats are so large that different integers may have become one."""
    return numbers.dtype.kind == "f" and bool(np.any(abs(numbers) >= np.float64(2**53)))


def categories(column: Any) -> Categories:
    """Any column as labels."""
    if isinstance(column, Categories):
        return column
    if column.dtype == bool:
        return Categories(column.astype(np.intp), (False, True), "declared")
    if column.dtype.kind in "iu" and len(column) and 0 <= column.min() <= column.max() < len(column):
        # Counting is many times faster than sorting.
        present = np.bincount(numbers := column.astype(np.intp, copy=False)) > 0
        return Categories(
            (present.cumsum() - 1)[numbers], tuple(np.flatnonzero(present).tolist()), "declared"
        )
    missing = np.isnan(column)
    distinct, codes = np.unique(column, return_inverse=True)
    if column.dtype.kind in "mM":
        return Categories(np.where(missing, -1, codes), tuple(map(str, distinct)), "dates")
    return Categories(np.where(missing, -1, codes), tuple(distinct.tolist()), "declared")


def are_too_many(n_levels: int, n_cases: float) -> bool:
    """Whether so many different values look like identifiers or measurements, and not like categories."""
    return n_levels > max(_FEW_LEVELS, n_cases / 2)


def refuse_if_disguised(name: str, column: Categories, position: Any, n_cases: float | None = None) -> None:
    """Stop dates, numbers held as text, and identifiers from becoming indicator columns.

    `n_cases` is the sum of the rows' frequencies, if they have any.
    """
    if column.kind == "rounded":
        raise ValueError(
            f"{name} has labels above 2**53, which floats can merge. Make it text, or int64 without gaps."
        )
    if column.kind == "asked":
        return
    levels = column.present
    way_out = f"To use it as categories all the same, write C({quoted(name)}) in a formula."
    if column.kind == "dates" or (column.kind == "text" and _mostly(_DATE, column)):
        raise TypeError(
            f"Column {name!r} holds dates or durations, such as {levels[0]!r}. Convert it to numbers in a "
            f"unit of your choice, such as days since a start. {way_out}"
        )
    if _is_numbers(column):
        raise ValueError(f"{not_numbers(name, column, position)} {way_out}")
    if are_too_many(len(levels), n_cases or len(column)):
        raise ValueError(
            f"Column {name!r} looks like an identifier: it has {len(levels):,} different values in "
            f"{len(column):,} rows, such as {column.levels[column.codes[0]]!r}. Leave it out. {way_out}"
        )


def not_numbers(name: str, column: Categories, position: Any = int) -> str:
    """Name the first value that keeps a column from being numbers. `position` gives a row's number."""
    unreadable = np.array([not _readable(level) for level in column.levels] + [False])[column.codes]
    row = int(np.argmax(unreadable if unreadable.any() else column.codes >= 0))
    found = f"{column.levels[column.codes[row]]!r} in row {position(row)}"
    if column.kind == "dates":
        return f"Column {name!r} holds dates or durations, such as {found}. Convert it to numbers."
    if not _is_numbers(column):
        return f"Column {name!r} must hold numbers, but holds labels, such as {found}."
    return (
        f"Column {name!r} holds numbers as text, such as {found}. Convert it to numbers: tell the file's "
        "reader how it marks missing values, decimals and thousands."
    )


def _is_numbers(column: Categories) -> bool:
    """A few labels such as "1st" or "36 months" are categories; many such are measurements."""
    return column.kind == "text" and _mostly(
        _QUANTITY if len(column.levels) > _FEW_LEVELS else _NUMBER, column
    )


def _mostly(pattern: re.Pattern[str], column: Categories) -> bool:
    """Whether most rows match, or most of the distinct values."""
    counts = column.counts
    some = np.flatnonzero(counts)[:: 1 + np.count_nonzero(counts) // 1000]
    matches = np.array([bool(pattern.fullmatch(column.levels[i])) for i in some])
    return bool(len(some)) and max(matches.mean(), np.average(matches, weights=counts[some])) > 0.5


def _readable(level: Any) -> bool:
    try:
        return bool(np.isfinite(float(level)))
    except ValueError:
        return False

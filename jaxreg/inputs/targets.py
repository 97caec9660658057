"""A fit's target: a number for each row, several, or a label.

A `kind` is the `targets` of `source_of`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs import arrays, formula_lists, frames
from jaxreg.inputs.categories import Categories, categories, not_numbers
from jaxreg.inputs.design import Factor
from jaxreg.inputs.formulas import Formula
from jaxreg.inputs.frames import Column, Sheet


class Target(NamedTuple):
    name: str
    values: Any
    columns: dict[str, Column]
    """The user's columns behind it, whose gaps count as missing values."""
    classes: tuple[str, ...] | None = None
    """The names of its columns, if it has several."""


def has_columns(X: Any, y: Any) -> bool:
    """Whether `y` is a table of two or more columns. It reads no more than a first row."""
    if formula_lists.is_formula(X):
        return False
    if isinstance(y, Mapping):
        return len(y) > 1
    shape = (len(y), *np.shape(y[0])) if isinstance(y, list | tuple) and y else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def target_of(name: str, y: Any, n_rows: int, kind: str) -> Target:
    """From an array, a series, a frame or a column that has been read."""
    if kind == "many":
        table, classes = _table(name, y, n_rows)
        return Target(name, table, {name: table}, classes)
    if kind in ("labels", "ordered"):
        values: Any = _labels(name, y, n_rows, is_ordered=kind == "ordered")
    else:
        values = _numbers(name, y, n_rows)
    return Target(name, values, {name: values})


def target_of_formula(formula: Formula, sheet: Sheet, kind: str) -> Target:
    """The left side, which may have several targets, as in `time + event`."""
    table = sheet.table(list(dict.fromkeys(name for target in formula.targets for name in target.inputs)))
    values = {target.name: _evaluated(target, table) for target in formula.targets}
    if formula.other_targets:
        numbers = {name: frames.numeric(name, column) for name, column in values.items()}
        target = target_of(formula_lists.spelled(formula.targets), numbers, sheet.n_rows, "many")
    else:
        target = target_of(formula.target.name, values[formula.target.name], sheet.n_rows, kind)
    return target._replace(columns=table.columns)


def _evaluated(target: Factor, table: frames.NamedColumns) -> Column:
    factor, values = target.learn(table)
    if factor.learned or factor.width:
        raise ValueError(
            f"The target {target.name!r} must be a column, or an elementwise function of columns."
        )
    return values


def _table(name: str, y: Any, n_rows: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Several numbers for each row, and the names of their columns."""
    if isinstance(y, Mapping):
        columns = [arrays.vector(key, frames.numeric(key, frames.column(key, y[key])), n_rows) for key in y]
        return np.array(columns, np.float64).T, tuple(y)
    table = arrays.matrix(name, y)
    arrays.check_length(name, table, n_rows)
    names = Sheet(y).names if frames.is_frame(y) else tuple(f"y{j}" for j in range(table.shape[1]))
    return np.asarray(table), names


def _numbers(name: str, y: Any, n_rows: int) -> np.ndarray:
    if frames.is_series(y):
        y = frames.column(name, y)
    if isinstance(y, Categories) and len(y.present) == 2 and isinstance(y.present[1], str):
        raise ValueError(
            f"{not_numbers(name, y)} Say which of {listed(y.present)} counts as 1, as in "
            f"I({name} == {y.present[1]!r})."
        )
    return arrays.vector(name, frames.numeric(name, y), n_rows)


def _labels(name: str, y: Any, n_rows: int, is_ordered: bool) -> Categories:
    column = y if isinstance(y, Categories) else frames.column(name, y, exact=True)
    labels = _ordered(name, column) if is_ordered else categories(column)
    arrays.check_length(name, labels, n_rows)
    return labels


def _ordered(name: str, column: Column) -> Categories:
    """Numbers by size, or the levels that a column's type declares, including any that no row has."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and not np.isnan(column).any():
        distinct = np.unique(column)  # Few, so that a search takes a fraction of an inverse's memory.
        return Categories(np.searchsorted(distinct, column), tuple(distinct.tolist()), "declared")
    if not isinstance(column, Categories) or column.kind == "dates":
        return categories(column)
    if column.is_ordered:
        return replace(column, kind="ordered")
    if any(isinstance(level, str) for level in column.levels):
        raise ValueError(
            f"Column {name!r} holds the labels {listed(column.levels)}, whose order is unknown. Give "
            "numbers, or state it with C(column, levels=[...]) in a formula, "
            "pandas.Categorical(values, [...], ordered=True) or polars.Enum."
        )
    levels = tuple(sorted(column.levels))
    return replace(column, codes=column.recoded(levels, name), levels=levels)

"""The user's arguments as aligned columns, before any encoding."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from jaxreg.alignment import Indexes, check_aligned
from jaxreg.errors import listed
from jaxreg.inputs import arrays, formula_lists, formulas, frames, missing, offsets
from jaxreg.inputs.categories import Categories, categories, not_numbers
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import JointTerms, is_formula
from jaxreg.inputs.frames import Column, NamedColumns, Sheet
from jaxreg.penalties.base import EveryLevel
from jaxreg.rows.placement import beside


@dataclass(frozen=True)
class Aside:
    """Several columns that are no inputs, for `source_of`."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    inputs: Any
    """A matrix, or a `NamedColumns` where there are categories or a formula."""
    names: tuple[str, ...]
    y: Any
    weights: Any = None
    """Those given, times the frequencies."""
    offset: Any = None
    """That given, plus the `offset_terms`."""
    target: str = "y"
    sheet: Sheet | None = None
    formula: formulas.Formula | None = None
    classes: tuple[Any, ...] | None = None
    n_given: int = 0
    kept: np.ndarray | None = None
    dropped: missing.Dropped = field(default_factory=missing.Dropped)
    companions: dict[str, Column] = field(default_factory=dict)
    """The columns behind the target, the weights and the offset, whose gaps count as missing values."""
    indexes: Indexes = field(default_factory=dict)
    """Those of the pandas arguments, which later ones such as groups must line up with."""
    frequencies: np.ndarray | None = None
    """How many identical cases each row stands for; none if its weight is zero."""
    has_weights: bool = False
    """Whether weights were given, and not frequencies alone."""
    weights_column: str | None = None
    has_offset: bool = False
    """Whether an offset was given, and not `offset_terms` alone."""
    offset_terms: tuple[str, ...] = ()
    """A formula's terms `offset(...)`."""
    has_thresholds: bool = False
    """Whether the target is ordinal. Its thresholds are intercepts, whatever the user says of one."""

    def position(self, row: Any) -> int:
        """A row's number in the user's input."""
        return int(row if self.kept is None else self.kept[row])

    @property
    def positions(self) -> np.ndarray:
        """Every row's."""
        return np.arange(len(self.y)) if self.kept is None else self.kept

    def take(self, rows: np.ndarray) -> "Source":
        parts = {name: getattr(self, name) for name in ("inputs", "y", "weights", "offset", "frequencies")}
        taken = {name: part[rows] for name, part in parts.items() if part is not None}
        return replace(self, **taken, kept=rows if self.kept is None else self.kept[rows])

    def gaps(self) -> missing.Dropped:
        """The missing values, in the user's row numbers. A row of weight zero may hold anything."""
        others = {
            name: part if self.kept is None else part[self.kept] for name, part in self.companions.items()
        }
        found = missing.find(
            self.inputs, self.names, others, None if self.weights is None else self.weights != 0
        )
        return found if self.kept is None else replace(found, rows=self.kept[found.rows])

    def complete(self) -> "Source":
        """Without the rows that have a missing value."""
        if not (dropped := self.gaps()):
            return self
        if len(dropped) == self.n_given:
            raise ValueError(f"Every row has a missing value: {dropped.tally}.")
        return replace(self.take(np.delete(np.arange(self.n_given), dropped.rows)), dropped=dropped)

    def of_positive_weight(self) -> "Source":
        """Without the rows of weight zero, from which no level or knot may be learned."""
        if self.weights is None or self.weights.all() or not self.weights.any():
            return self
        return self.take(np.flatnonzero(self.weights))

    def checked(self) -> "Source":
        if self.frequencies is not None:
            arrays.check_frequencies(self.frequencies, self.position)
        if self.weights is not None:
            arrays.check_weights(self.weights, self.position)
            if not self.weights.any():
                name = "weights" if self.has_weights else "frequencies"
                raise ValueError(f"{name} are all zero, which leaves no rows to fit.")
        if isinstance(self.y, Categories) and self.y.codes.min() < 0:
            self.gaps().refuse()
        if isinstance(self.y, Categories) and self.y.kind != "ordered":
            self._refuse_infinite_labels()
        if self.offset_terms and self.offset is not None and not np.isfinite(self.offset).all():
            offsets.check_finite(self.offset_terms, self.inputs, self.position)
        return self

    def _refuse_infinite_labels(self) -> None:
        levels, codes = self.y.levels, self.y.codes
        if infinite := [k for k, level in enumerate(levels) if level in (-np.inf, np.inf)]:
            counts = True if self.weights is None else self.weights > 0
            for row in np.flatnonzero(np.isin(codes, infinite) & counts)[:1]:
                found = levels[codes[row]]
                raise ValueError(f"{self.target} must be finite, but row {self.position(row)} has {found}.")

    def with_classes(self, classes: tuple[Any, ...] | None = None) -> "Source":
        """With labels as their places among `classes`, by default its own; or columns in that order."""
        if isinstance(self.y, Categories):
            classes = classes or (self.y.levels if self.y.kind == "ordered" else self.y.present)
            codes = self.y.recoded(classes, self.target)
            return replace(self, y=np.maximum(codes, 0) if codes.min() < 0 else codes, classes=classes)
        if classes and self.classes and classes != self.classes and set(classes) == set(self.classes):
            return replace(self, y=self.y[:, [self.classes.index(name) for name in classes]], classes=classes)
        return self

    def design(self, intercept: bool, every_level: EveryLevel = False) -> Terms:
        formula = self.formula
        if formula is not None and formula.sides:
            intercepts = [intercept, *(side.intercept for side in formula.sides[1:])]
            each = zip(formula.sides, intercepts, strict=True)
            designs = [replace(self, formula=side).design(own, every_level) for side, own in each]
            return JointTerms.union(designs, intercepts)
        terms = [[Factor(name)] for name in self.names] if formula is None else formula.terms
        design = Terms.of(
            terms,
            self.inputs,
            intercept,
            self.position,
            from_formula=formula is not None,
            every_level=every_level,
            frequencies=self.frequencies,
        )
        if formula is not None:
            formulas.refuse_division(formula, [f.name for f in design.factors if f.levels or f.is_flag])
        return design

    def aligned(self, values: Any, name: str) -> Column:
        """A column, by name or with a value for each row of the input or of those kept, for the kept rows."""
        by_name = isinstance(values, str)
        found = named(self.sheet, values, name, True) if by_name else frames.column(name, values, True)
        if len(found) == self.n_given:
            check_aligned({name: values}, self.indexes)
            return found if self.kept is None else found[self.kept]
        if len(found) != len(self.y):
            raise ValueError(
                f"{name} has {len(found)} rows, but X has {self.n_given}. "
                "Pass one label for each row, or the name of one column."
            )
        check_aligned({name: values}, {key: index[self.kept] for key, index in self.indexes.items()})
        return found


def source_of(
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    targets: str,
    like: Encoder | None = None,
    aside: Any = None,
    frequencies: Any = None,
) -> Source:
    """Read `(X, y)` or `(formula, frame)`. With a frame, the other arguments may name its columns.

    A column so named, `aside` included, is an input only where a formula spells it out. `targets` is "one"
    number for each row, or "many" columns of them. Under a loss of several predictors it is "labels" or
    "numbers", either of which may also be columns, or "ordered" labels.
    """
    formula, sheet, offset_terms = None, None, () if like is None else like.offsets
    is_vector, has_labels = targets in ("labels", "numbers", "ordered"), targets in ("labels", "ordered")
    if is_vector and has_columns(X, y):
        targets = "many"
    given = {"frame": y} if is_formula(X) else {"X": X, "y": y}
    indexes = check_aligned(given | {"weights": weights, "offset": offset, "frequencies": frequencies})
    if is_formula(X):
        if not frames.is_frame(y):
            raise TypeError(
                f"A formula needs a frame, or a dict of columns, after it, not {type(y).__name__}."
            )
        sheet = Sheet(y)
        if not (is_vector or isinstance(X, str)):
            raise ValueError(
                "A list of formulas needs a loss with a predictor for each, such as "
                "losses.vector(function, size=2) or losses.zero_inflated_poisson."
            )
        parse = formula_lists.parse if is_vector else formulas.parse
        formula = parse(X, _others(sheet, weights, offset, frequencies, aside))
    if like is not None:
        sheet = sheet or (Sheet(X) if frames.is_frame(X) else None)
        names, inputs = like.inputs, like.read(X if formula is None else y, sheet)
    elif formula is not None and sheet is not None:
        names, offset_terms = formula.inputs, formula.offsets
        sheet.require(sum((target.inputs for target in formula.targets), ()) + names)
        inputs = sheet.table(names)
    elif frames.is_frame(X) or frames.is_series(X):
        sheet = Sheet(X if frames.is_frame(X) else {_series_name(X, "x0"): X})
        names = _others(sheet, y, weights, offset, frequencies, aside)
        inputs = sheet.read(names)
    else:
        inputs = arrays.matrix("X", X)
        names = _numbered(inputs.shape[1])
    if not (n_rows := len(inputs) if isinstance(inputs, NamedColumns) else inputs.shape[0]):
        raise ValueError("X has no rows.")

    companions: dict[str, Column] = {}
    if formula is not None and sheet is not None:
        columns = {factor.name: _target_column(factor, sheet, companions) for factor in formula.targets}
        target, y = formula.target.name, columns[formula.target.name]
        if formula.other_targets:
            target, targets = formula_lists.spelled(formula.targets), "many"
            y = {name: frames.numeric(name, column) for name, column in columns.items()}
    else:
        target = y if isinstance(y, str) else _series_name(y, "y")
        if like is None and sheet is not None and target in names and _is_column(y, sheet, target):
            raise ValueError(f"X holds the target, {target!r}. Drop it from X, or pass y={target!r}.")
        y = named(sheet, y, "y", has_labels) if isinstance(y, str) else y
    there = beside(inputs, y) if targets == "one" else None
    y, classes = _targets(y, target, n_rows, targets) if there is None else (there, None)
    if formula is None:
        companions[target] = y
    extras: dict[str, Any] = {}
    for name, values in {"weights": weights, "offset": offset, "frequencies": frequencies}.items():
        if values is None:
            continue
        # Frequencies are looked up on the host, and multiply the weights there.
        there = beside(inputs, values) if frequencies is None or name == "offset" else None
        extras[name] = per_row(sheet, values, name, n_rows) if there is None else there
        companions[values if isinstance(values, str) else name] = extras[name]
    if offset is not None and not is_vector:
        arrays.check_offset_shape(extras["offset"], ())
    if offset_terms:
        extras["offset"] = offsets.added(offset_terms, inputs, extras.get("offset"))
    if like is None and sheet is not None:
        sheet.detach(() if isinstance(inputs, NamedColumns) else names)
    if frequencies is not None:
        extras |= _with_frequencies(extras.get("weights"), extras["frequencies"])
    return Source(
        inputs,
        names,
        y,
        target=target,
        sheet=sheet,
        formula=formula,
        classes=classes,
        n_given=n_rows,
        companions=companions,
        indexes=indexes,
        has_weights=weights is not None,
        weights_column=weights if isinstance(weights, str) else None,
        has_offset=offset is not None,
        offset_terms=offset_terms,
        has_thresholds=targets == "ordered",
        **extras,
    )


def has_columns(X: Any, y: Any) -> bool:
    """Whether `y` is a table of two or more columns. It reads no more than a first row."""
    if is_formula(X):
        return False
    if isinstance(y, Mapping):
        return len(y) > 1
    shape = (len(y), *np.shape(y[0])) if isinstance(y, list | tuple) and y else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _with_frequencies(weights: np.ndarray | None, frequencies: np.ndarray) -> dict[str, np.ndarray]:
    """The weights that the solver sees, and the frequencies of the rows that count. Both are copies."""
    frequencies = frequencies.astype(np.float64)
    if weights is None:
        return {"weights": frequencies, "frequencies": frequencies}
    frequencies[weights == 0] = 0
    return {"weights": np.where(frequencies == 0, 0, weights) * frequencies, "frequencies": frequencies}


def per_row(sheet: Sheet | None, values: Any, name: str, n_rows: int) -> np.ndarray:
    """Numbers from an array or a column's name. An offset may also be one number for all, or have columns."""
    if isinstance(values, str):
        return frames.numeric(values, named(sheet, values, name))
    check_aligned({"X": sheet and sheet.native, name: values})
    if name != "offset":
        return arrays.vector(name, values, n_rows)
    offset = arrays.numbers(name, values)
    if offset.ndim == 0:
        return np.full(n_rows, offset)
    if offset.ndim == 2 and offset.shape[1] > 1:
        arrays.check_length(name, offset, n_rows)
        return offset
    return arrays.vector(name, offset, n_rows)


def named(sheet: Sheet | None, column: str, name: str, exact: bool = False) -> Column:
    if sheet is None:
        raise TypeError(
            f"{name} is the text {column!r}, which can name a column only where there is a frame."
        )
    if "~" in column and column not in sheet.names:
        raise TypeError(f"A formula comes before its frame, as in fit({column!r}, frame).")
    return sheet.column(column, exact)


def _target_column(target: Factor, sheet: Sheet, companions: dict[str, Column]) -> Column:
    """The values of one of a formula's targets. The columns behind it join the `companions`."""
    table = sheet.table(target.inputs)
    factor, values = target.learn(table)
    if factor.learned or factor.width:
        raise ValueError(
            f"The target {target.name!r} must be a column, or an elementwise function of columns."
        )
    companions |= table.columns
    return values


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
            "numbers, or state it with pandas.Categorical(values, [...], ordered=True) or polars.Enum."
        )
    levels = tuple(sorted(column.levels))
    return replace(column, codes=column.recoded(levels, name), levels=levels)


def _targets(y: Any, name: str, n_rows: int, kind: str) -> tuple[Any, tuple[str, ...] | None]:
    """The targets, and the names of their columns if there are many."""
    if kind == "many" and isinstance(y, Mapping):
        columns = [arrays.vector(key, frames.numeric(key, frames.column(key, y[key])), n_rows) for key in y]
        return np.array(columns, np.float64).T, tuple(y)
    if kind == "many":
        many = arrays.matrix(name, y)
        arrays.check_length(name, many, n_rows)
        names = Sheet(y).names if frames.is_frame(y) else tuple(f"y{j}" for j in range(many.shape[1]))
        return np.asarray(many), names
    has_labels = kind in ("labels", "ordered")
    if not isinstance(y, Categories) and (has_labels or frames.is_series(y)):
        y = frames.column(name, y, has_labels)
    if has_labels:
        y = _ordered(name, y) if kind == "ordered" else categories(y)
        arrays.vector(name, y.codes, n_rows)
        return y, None
    if isinstance(y, Categories) and len(y.present) == 2 and isinstance(y.present[1], str):
        raise ValueError(
            f"{not_numbers(name, y)} Say which of {listed(y.present)} counts as 1, as in "
            f"I({name} == {y.present[1]!r})."
        )
    return arrays.vector(name, frames.numeric(name, y), n_rows), None


def _is_column(values: Any, sheet: Sheet, name: str) -> bool:
    if not frames.is_series(values) or len(sheet.names) == 1:
        return False
    own, other = frames.column(name, values), sheet.column(name)
    return isinstance(own, np.ndarray) and isinstance(other, np.ndarray) and np.array_equal(own, other, True)


def _others(sheet: Sheet, *arguments: Any) -> tuple[str, ...]:
    """The frame's columns, less those that other arguments name."""
    taken = [argument for argument in arguments if isinstance(argument, str)]
    taken += [name for argument in arguments if isinstance(argument, Aside) for name in argument.names]
    return tuple(name for name in sheet.names if name not in taken)


def _series_name(values: Any, default: str) -> str:
    name = getattr(values, "name", None) if frames.is_series(values) else None
    return name if isinstance(name, str) and name else default


@lru_cache(8)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(count))

"""The user's arguments as aligned columns, before any encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.alignment import Indexes, check_aligned
from jaxreg.inputs import arrays, formula_lists, formulas, frames, missing, offsets
from jaxreg.inputs.categories import Categories
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import JointTerms, is_formula
from jaxreg.inputs.frames import Column, NamedColumns, Sheet
from jaxreg.inputs.targets import Target, has_columns, target_of, target_of_formula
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

    @property
    def terms(self) -> Sequence[Sequence[Factor]]:
        """The formula's, or else one for each column."""
        return [[Factor(name)] for name in self.names] if self.formula is None else self.formula.terms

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
        design = Terms.of(
            self.terms,
            self.inputs,
            intercept,
            self.position,
            from_formula=formula is not None,
            every_level=every_level,
            frequencies=self.frequencies,
        )
        if formula is not None:
            formulas.refuse_division(formula, [f.name for f in design.factors if f.is_discrete])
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
    by_row = {"weights": weights, "offset": offset, "frequencies": frequencies}
    given = ({"frame": y} if is_formula(X) else {"X": X, "y": y}) | by_row
    _refuse_traced(given)
    indexes = check_aligned(given)
    is_vector = targets in ("labels", "numbers", "ordered")
    inputs = _inputs(X, y, like, is_vector, taken=(*by_row.values(), aside))
    if not inputs.n_rows:
        raise ValueError("X has no rows.")
    if like is None:
        _refuse_target_among_inputs(inputs, y)

    target = _target(inputs, y, "many" if is_vector and has_columns(X, y) else targets)
    vectors = _vectors(inputs, by_row)
    companions = {_called(by_row[name], name): values for name, values in vectors.items()}
    if offset is not None and not is_vector:
        arrays.check_offset_shape(vectors["offset"], ())
    if inputs.offset_terms:
        vectors["offset"] = offsets.added(inputs.offset_terms, inputs.values, vectors.get("offset"))
    if frequencies is not None:
        vectors |= _with_frequencies(vectors.get("weights"), vectors["frequencies"])
    if like is None and inputs.sheet is not None:
        inputs.sheet.detach(() if isinstance(inputs.values, NamedColumns) else inputs.names)
    return Source(
        inputs.values,
        inputs.names,
        target.values,
        target=target.name,
        sheet=inputs.sheet,
        formula=inputs.formula,
        classes=target.classes,
        n_given=inputs.n_rows,
        companions=target.columns | companions,
        indexes=indexes,
        has_weights=weights is not None,
        weights_column=weights if isinstance(weights, str) else None,
        has_offset=offset is not None,
        offset_terms=inputs.offset_terms,
        has_thresholds=targets == "ordered" and isinstance(target.values, Categories),
        **vectors,
    )


class _Inputs(NamedTuple):
    values: Any
    """A matrix, or `NamedColumns`."""
    names: tuple[str, ...]
    sheet: Sheet | None = None
    formula: formulas.Formula | None = None
    offset_terms: tuple[str, ...] = ()

    @property
    def n_rows(self) -> int:
        return len(self.values) if isinstance(self.values, NamedColumns) else self.values.shape[0]


def _inputs(X: Any, y: Any, like: Encoder | None, is_vector: bool, taken: tuple[Any, ...]) -> _Inputs:
    """`taken` are the arguments beside `y` that may name columns."""
    if is_formula(X):
        sheet, formula = _parsed(X, y, is_vector, taken)
        if like is not None:
            return _Inputs(like.read(y, sheet), like.inputs, sheet, formula, like.offsets)
        sheet.require([*(name for target in formula.targets for name in target.inputs), *formula.inputs])
        return _Inputs(sheet.table(formula.inputs), formula.inputs, sheet, formula, formula.offsets)
    if like is not None:
        new_sheet = Sheet(X) if frames.is_frame(X) else None
        return _Inputs(like.read(X, new_sheet), like.inputs, new_sheet, offset_terms=like.offsets)
    if frames.is_frame(X) or frames.is_series(X):
        sheet = Sheet(X if frames.is_frame(X) else {frames.series_name(X) or "x0": X})
        names = _others(sheet, y, *taken)
        return _Inputs(sheet.read(names), names, sheet)
    matrix = arrays.matrix("X", X)
    return _Inputs(matrix, _numbered(matrix.shape[1]))


def _parsed(text: Any, frame: Any, is_vector: bool, taken: tuple[Any, ...]) -> tuple[Sheet, formulas.Formula]:
    if not frames.is_frame(frame):
        raise TypeError(
            f"A formula needs a frame, or a dict of columns, after it, not {type(frame).__name__}."
        )
    sheet = Sheet(frame)
    if not (is_vector or isinstance(text, str)):
        raise ValueError(
            "A list of formulas needs a loss with a predictor for each, such as "
            "losses.vector(function, size=2) or losses.zero_inflated_poisson."
        )
    parse = formula_lists.parse if is_vector else formulas.parse
    return sheet, parse(text, _others(sheet, *taken))


def _target(inputs: _Inputs, y: Any, kind: str) -> Target:
    """`kind` is the `targets` of `source_of`."""
    if inputs.formula is not None and inputs.sheet is not None:
        return target_of_formula(inputs.formula, inputs.sheet, kind)
    name = _called(y, frames.series_name(y) or "y")
    if isinstance(y, str):
        y = named(inputs.sheet, y, "y", exact=kind in ("labels", "ordered"))
    if kind == "one" and (on_device := beside(inputs.values, y)) is not None:
        return Target(name, on_device, {name: on_device})
    return target_of(name, y, inputs.n_rows, kind)


def _vectors(inputs: _Inputs, by_row: dict[str, Any]) -> dict[str, Any]:
    """The weights, the offset and the frequencies, where they were given."""
    vectors = {}
    for name, values in by_row.items():
        if values is None:
            continue
        # Frequencies are looked up on the host, and multiply the weights there.
        may_stay = name == "offset" or by_row["frequencies"] is None
        on_device = beside(inputs.values, values) if may_stay else None
        vectors[name] = per_row(inputs.sheet, values, name, inputs.n_rows) if on_device is None else on_device
    return vectors


def _refuse_traced(arguments: dict[str, Any]) -> None:
    for name, values in arguments.items():
        if isinstance(values, jax.core.Tracer):
            raise TypeError(f"{name} is traced. Under jit, vmap or grad, fit with jaxreg.solve.")


def _refuse_target_among_inputs(inputs: _Inputs, y: Any) -> None:
    name = frames.series_name(y) or "y"
    if inputs.sheet is not None and name in inputs.names and _is_column(y, inputs.sheet, name):
        raise ValueError(f"X holds the target, {name!r}. Drop it from X, or pass y={name!r}.")


def _called(argument: Any, default: str) -> str:
    """An argument that names a column goes by that name."""
    return argument if isinstance(argument, str) else default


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


@lru_cache(8)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(count))

"""Read pandas, polars and Arrow frames, and dictionaries of columns, into NumPy columns."""

import difflib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.errors import listed
from jaxreg.inputs import lazy
from jaxreg.inputs.categories import (
    Categories,
    booleans,
    categories,
    coded,
    declared,
    may_be_rounded,
    not_numbers,
)

Column: TypeAlias = Any
"""A NumPy vector, with NaN where a value is missing, or `Categories`."""

_SMALL_CELLS = 2**18  # Up to here, copying a frame whole costs less than visiting each column.
_CELLS_PER_LOOKUP = 2**14  # Asking pandas for one column takes about as long as copying so many cells.
_FEW_LOOKUPS = 3  # So many take no longer than asking for the dtypes.
_PLAIN_TYPES = ("Float64", "Float32", "Int64", "Int32")
_SERIES_TYPES = ("Series", "ChunkedArray", "Categorical", "CategoricalIndex", "DictionaryArray")


@dataclass(frozen=True)
class NamedColumns:
    """Columns by name. Indexing picks rows."""

    columns: dict[str, Column]
    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, rows: np.ndarray) -> "NamedColumns":
        return NamedColumns({name: _taken(column, rows) for name, column in self.columns.items()}, len(rows))


def _taken(values: Column, rows: np.ndarray) -> Column:
    """Some rows of a column. Booleans become an array again once their gaps are gone."""
    if isinstance(values, Categories) and values.kind == "boolean":
        return booleans(values.codes[rows])
    return values[rows]


class Labelled(dict[str, np.ndarray]):
    """A matrix with names for its columns, which is read as that matrix."""

    def __init__(self, names: Sequence[str], matrix: np.ndarray) -> None:
        super().__init__(zip(names, matrix.T, strict=True))
        self.matrix = matrix


def is_frame(value: Any) -> bool:
    """Whether it has named columns. This imports nothing."""
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    if isinstance(value, Mapping):
        return not hasattr(value, "tocsr")  # SciPy's DOK matrices are dictionaries.
    if isinstance(value, list):
        return _are_records(value)
    return isinstance(value, np.recarray) or hasattr(type(value), "columns")


def is_series(value: Any) -> bool:
    """Whether it is one column with a type of its own, which NumPy might lose."""
    if type(value).__name__ in _SERIES_TYPES:
        return True
    return type(value).__name__ == "ArrowExtensionArray" and _is_dictionary(value.dtype.pyarrow_dtype)


def series_name(value: Any) -> str | None:
    """None unless it is a series whose name is text."""
    name = getattr(value, "name", None) if is_series(value) else None
    return name if isinstance(name, str) and name else None


class Sheet:
    """A user's frame. Only the columns that are asked for are read, so the others may hold anything."""

    def __init__(self, frame: Any) -> None:
        if isinstance(frame, np.ndarray):
            frame = {name: frame[name] for name in frame.dtype.names or ()}
        elif isinstance(frame, list):
            frame = _from_records(frame)
        self._matrix = frame.matrix if isinstance(frame, Labelled) else None
        # Shallow copies: groups may be read long after a fit, when the user has sorted the frame in place.
        self.native: Any = None
        self._frame = None
        if isinstance(frame, Mapping):
            self.native, labels, self.n_rows = dict(frame), list(frame), _common_length(frame)
            check_aligned({"X": frame})
        elif _is_pandas(frame):  # Wrapping it would cost a tenth of a small fit.
            self.native, labels, self.n_rows = frame.copy(deep=False), frame.columns.tolist(), len(frame)
        else:
            self._frame = _wrapped(frame)
            labels, self.n_rows = self._frame.columns, len(self._frame)
        self._labels = {str(label): label for label in labels}
        self.names = tuple(self._labels)
        if len(self.names) < len(labels):
            (name, count), *_ = Counter(map(str, labels)).most_common()
            raise ValueError(f"The frame has {count} columns named {name!r}; each needs a name of its own.")

    def detach(self, watched: Sequence[str]) -> None:
        """Copy the columns that could later be read as groups, where the user could overwrite them first.

        A large frame's measurements are left out, as are the `watched` columns, whose changes a pass notices.
        """
        shared = isinstance(self.native, dict) or (self._frame is None and _writes_in_place())
        if not shared or self._matrix is not None:
            return
        small = self.n_rows * len(self.names) <= _SMALL_CELLS
        if small and not isinstance(self.native, dict):
            self.native = self.native.copy()
            return
        exposed = self.names if small else self._labels.keys() - watched
        for name in exposed:
            label = self._labels[name]
            values = self.native[label]
            mutable = isinstance(values, np.ndarray | list) or _is_pandas(values)
            if mutable and (small or not _has_fractions(values)):
                self.native[label] = values.copy()

    def require(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self._labels]:
            close = difflib.get_close_matches(absent[0], set(self.names) - set(names), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {listed(self.names or ['none'], 20)}."
            raise ValueError(f"The frame is missing column{'s' * (len(absent) > 1)} {listed(absent)}. {hint}")

    def column(self, name: str, exact: bool = False) -> Column:
        self.require([name])
        if self._frame is not None:
            return _from_series(name, self._frame.get_column(self._labels[name]), exact)
        values = self.native[self._labels[name]]
        return column(name, values if _length(values) is not None else [values] * self.n_rows, exact)

    def table(self, names: Sequence[str]) -> NamedColumns:
        self.require(names)
        if self._is_quicker_whole(len(names)):
            columns = dict(zip(self.names, self.native.to_numpy().T, strict=True))
            return NamedColumns({name: columns[name] for name in names}, self.n_rows)
        return NamedColumns({name: self.column(name) for name in names}, self.n_rows)

    def read(self, names: tuple[str, ...]) -> Any:
        """The columns as a matrix where all are numbers, and otherwise by name. Little is copied."""
        if self._matrix is not None and names == self.names:
            return self._matrix
        whole = bool(names) and names == self.names and self._holds_plain_numbers()
        if whole and self.n_rows * len(names) <= _SMALL_CELLS:
            return (self.native if self._frame is None else self._frame).to_numpy()
        table = self.table(names)
        columns = list(table.columns.values())
        if any(isinstance(part, Categories) or part.dtype == bool for part in columns):
            return table
        # Columns that are views of one array can be had as that array.
        owner = columns[0].base if whole and self._frame is None else None
        shared = owner is not None and all(part.base is owner for part in columns)
        return self.native.to_numpy() if shared else stacked(table)

    def _is_quicker_whole(self, n_wanted: int) -> bool:
        """Whether it is a pandas frame of float64 that costs less to copy than to ask for these columns."""
        most_cells = min(_SMALL_CELLS, _CELLS_PER_LOOKUP * n_wanted)
        if n_wanted <= _FEW_LOOKUPS or self.n_rows * len(self.names) > most_cells:
            return False
        return _is_pandas(self.native) and set(self.native.dtypes.to_numpy()) == {np.dtype(np.float64)}

    def _holds_plain_numbers(self) -> bool:
        if self._frame is not None:
            return all(type(dtype).__name__ in _PLAIN_TYPES for dtype in self._frame.schema.values())
        return _is_pandas(self.native) and all(map(_is_plain, self.native.dtypes.to_numpy()))

    def matrix(self, names: tuple[str, ...]) -> Any:
        """Columns that must be numbers."""
        found = self.read(names)
        return stacked(found) if isinstance(found, NamedColumns) else found


def stacked(table: NamedColumns) -> Any:
    """Columns that must be numbers, as a matrix."""
    columns = [numeric(name, part) for name, part in table.columns.items()]

    def make(rows: Any) -> np.ndarray:
        return np.array([part[rows] for part in columns], np.float64).T

    def matvec(rows: slice, coef: np.ndarray) -> np.ndarray:
        total = columns[0][rows] * coef[0]
        for part, factor in zip(columns[1:], coef[1:], strict=True):
            total += part[rows] * factor
        return total

    shape = table.n_rows, len(columns)
    return lazy.Lazy(shape, make, matvec=matvec).made_if_small() if columns else np.zeros(shape)


def numeric(name: str, values: Column) -> np.ndarray:
    """A column that must be numbers."""
    if not isinstance(values, Categories):
        return values
    if values.codes.max(initial=-1) >= 0 and not all(isinstance(v, int | float) for v in values.levels):
        raise ValueError(not_numbers(name, values))
    return np.array([np.nan if isinstance(v, str) else v for v in (*values.levels, np.nan)])[values.codes]


def column(name: str, values: Any, exact: bool = False) -> Column:
    """One column from a series, an array or a list. `exact` is as in `coded`."""
    if _is_pandas(values) and values.ndim == 1 and _is_plain(values.dtype):
        return values.to_numpy()
    if is_series(values):
        import narwhals.stable.v2 as nw

        if (labels := _declared_categories(values)) is not None:
            return labels
        return _from_series(name, nw.from_native(values, series_only=True), exact)
    array = np.asarray(values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per row, but has shape {array.shape}.")
    if array.dtype == bool and np.ma.is_masked(values):
        return booleans(np.where(values.mask.ravel(), -1, array))
    if array.dtype.kind in "fiub":
        numbers = np.where(values.mask.ravel(), np.nan, array) if np.ma.is_masked(values) else array
        converted = not hasattr(values, "dtype") or values.dtype != numbers.dtype
        if not (converted and may_be_rounded(numbers)):
            return numbers
        values = values.tolist() if np.ma.is_masked(values) else values
    if array.dtype.kind in "mM":
        return categories(array)
    if array.dtype.kind == "c":
        raise TypeError(f"Column {name!r} holds complex numbers; it must be real.")
    # NumPy would turn a NaN among strings into the string "nan".
    cells = np.asarray(values, object).ravel().tolist()
    try:
        codes, distinct = _factorized(cells)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Column {name!r} must hold one number or label in each row.") from error
    return coded(codes, distinct, exact=exact)


def _declared_categories(values: Any) -> Categories | None:
    """A pandas categorical or an Arrow dictionary, whatever holds it; None for any other series."""
    dtype = getattr(values, "dtype", None)
    if type(dtype).__name__ == "CategoricalDtype":
        categorical = getattr(values, "array", values)
        is_ordered = categorical.ordered or not categorical.categories.is_monotonic_increasing
        return declared(categorical.codes.astype(np.intp), categorical.categories.tolist(), is_ordered)
    arrow_type = getattr(values, "type", None) if dtype is None else getattr(dtype, "pyarrow_dtype", None)
    if not _is_dictionary(arrow_type):
        return None
    arrow = values if dtype is None else sys.modules["pyarrow"].array(values)
    codes = [np.zeros(0, np.intp)]
    entries: list[Any] = []
    # Arrow cannot unify dictionaries that hold a null, so they are set end to end.
    for chunk in getattr(arrow, "chunks", [arrow]):
        indices = chunk.indices.cast("int64").fill_null(-1).to_numpy()
        codes.append(np.where(indices < 0, -1, indices + len(entries)))
        entries += chunk.dictionary.to_pylist()
    places, distinct = _factorized(entries)
    return declared(
        np.append(places, -1)[np.concatenate(codes)], distinct, getattr(arrow_type, "ordered", False)
    )


def _is_dictionary(arrow_type: Any) -> bool:
    return type(arrow_type).__name__ == "DictionaryType"


def _from_series(name: str, series: Any, exact: bool) -> Column:
    import narwhals.stable.v2 as nw

    dtype, native = series.dtype, series.to_native()
    if (labels := _declared_categories(native)) is not None:
        return labels
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = None if dtype in (nw.Int128, nw.UInt128) else series.to_numpy()
        if values is None or values.dtype.kind not in "fiub":
            values = series.cast(nw.Float64).to_numpy()
        if dtype == nw.Boolean and values.dtype != bool:
            return booleans(np.nan_to_num(values, nan=-1).astype(np.intp))
        rounded = exact and not dtype.is_float() and may_be_rounded(values)
        return column(name, series.to_list(), exact) if rounded else values
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        if series.implementation.is_pandas_like():
            # pandas hashes text many times faster than it joins, which is how narwhals would recode it.
            codes, distinct = native.factorize()
            return coded(codes, distinct.tolist(), exact=exact)
        text = series.cast(nw.String)
        levels = list(dtype.categories) if dtype == nw.Enum else text.drop_nulls().unique().sort().to_list()
        codes = text.replace_strict(levels, range(len(levels)), default=-1, return_dtype=nw.Int64)
        codes = codes.fill_null(-1).to_numpy()
        return coded(codes, levels) if dtype == nw.String else declared(codes, levels, dtype == nw.Enum)
    return column(name, series.to_numpy(), exact)


def _factorized(cells: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Each cell's position among the distinct ones, or -1 where it is missing; and those, as they come."""
    places: dict[Any, int] = {}
    codes = [-1 if _is_missing(cell) else places.setdefault(cell, len(places)) for cell in cells]
    return np.array(codes, np.intp), list(places)


def _are_records(rows: list[Any]) -> bool:
    """Whether a list has a dictionary of single values for each row."""
    ends = rows[:1] + rows[-1:]
    return bool(ends) and all(
        isinstance(row, Mapping) and all(_length(cell) is None for cell in row.values()) for row in ends
    )


def _from_records(rows: list[Any]) -> dict[Any, list[Any]]:
    """A key that a row lacks is a missing value."""
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"Row {number} must be a dict, as row 0 is, not {type(row).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _writes_in_place() -> bool:
    """Whether a shallow copy of a pandas frame sees later writes, as before version 3."""
    return sys.modules["pandas"].__version__.startswith(("1.", "2."))


def _has_fractions(values: Any) -> bool:
    head = np.asarray(values)[:64] if getattr(values, "ndim", 0) == 1 else np.zeros(0)
    return head.dtype.kind == "f" and bool(np.any(head > np.floor(head)))


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _wrapped(frame: Any) -> Any:
    import narwhals.stable.v2 as nw

    if type(frame).__name__ == "RecordBatch":  # narwhals takes Arrow's tables, but not their pieces.
        frame = nw.dependencies.get_pyarrow().table(frame)
    frame = nw.from_native(frame)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame.clone()


def _length(values: Any) -> int | None:
    """None for a single value, which stands for every row."""
    single = isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
    return None if single else len(values)


def _common_length(columns: Mapping[Any, Any]) -> int:
    lengths = {name: length for name, values in columns.items() if (length := _length(values)) is not None}
    most = max(lengths.values(), default=min(len(columns), 1))
    for name, length in lengths.items():
        if length != most:
            raise ValueError(f"Column {name!r} has {length} rows, but others have {most}.")
    return most

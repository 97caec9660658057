"""Read pandas, polars and Arrow frames, and dictionaries of columns, into NumPy columns."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs import lazy
from jaxreg.inputs.categories import Categories, categories, coded, not_numbers

Column: TypeAlias = Any
"""A NumPy vector, with NaN where a value is missing, or `Categories`."""

_SMALL_CELLS = 2**18  # Up to here, copying a frame whole costs less than visiting each column.


@dataclass(frozen=True)
class Table:
    """Columns by name. Indexing picks rows."""

    columns: dict[str, Column]
    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, rows: np.ndarray) -> "Table":
        return Table({name: column[rows] for name, column in self.columns.items()}, len(rows))


def is_frame(value: Any) -> bool:
    """Whether it has named columns. This imports nothing."""
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    return isinstance(value, Mapping | np.recarray) or hasattr(type(value), "columns")


def is_series(value: Any) -> bool:
    return type(value).__name__ in ("Series", "ChunkedArray")


class Sheet:
    """A user's frame. Only the columns that are asked for are read, so the others may hold anything."""

    def __init__(self, frame: Any) -> None:
        self.native, self._frame = frame, None
        if isinstance(frame, np.ndarray):
            frame = self.native = {name: frame[name] for name in frame.dtype.names or ()}
        if isinstance(frame, Mapping):
            labels, lengths = list(frame), {name: np.size(values) for name, values in frame.items()}
            self.n_rows = max(lengths.values(), default=0)
            if short := [
                name for name, values in frame.items() if np.ndim(values) and len(values) != self.n_rows
            ]:
                raise ValueError(
                    f"Column {short[0]!r} has shape {np.shape(frame[short[0]])}, not ({self.n_rows},)."
                )
        else:
            import narwhals as nw

            frame = nw.from_native(frame)
            self._frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
            self.native, labels, self.n_rows = self._frame.to_native(), self._frame.columns, len(self._frame)
        self._labels = {str(label): label for label in labels}
        self.names = tuple(self._labels)
        if len(self.names) < len(labels):
            raise ValueError(f"The frame's column names must differ as text, but are {listed(labels)}.")

    def require(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self._labels]:
            close = difflib.get_close_matches(absent[0], set(self.names) - set(names), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {listed(self.names or ['none'], 20)}."
            raise ValueError(f"The frame is missing column{'s' * (len(absent) > 1)} {listed(absent)}. {hint}")

    def column(self, name: str) -> Column:
        self.require([name])
        if self._frame is not None:
            return _from_series(name, self._frame.get_column(self._labels[name]))
        values = self.native[self._labels[name]]
        return column(name, values if np.ndim(values) else [values] * self.n_rows)

    def table(self, names: Sequence[str]) -> Table:
        self.require(names)
        return Table({name: self.column(name) for name in names}, self.n_rows)

    def read(self, names: tuple[str, ...]) -> Any:
        """The columns as a matrix where all are numbers, and otherwise as a `Table`. Little is copied."""
        whole = self._frame is not None and names == self.names and self._frame.implementation.is_pandas()
        if whole and self.n_rows * len(names) <= _SMALL_CELLS and _all_numpy_numbers(self.native):
            return self.native.to_numpy()
        table = self.table(names)
        columns = list(table.columns.values())
        if any(isinstance(part, Categories) or part.dtype == bool for part in columns):
            return table
        if (
            whole
            and columns
            and all(part.base is not None and part.base is columns[0].base for part in columns)
        ):
            return self.native.to_numpy()
        return stacked(table)

    def matrix(self, names: tuple[str, ...]) -> Any:
        """Columns that must be numbers."""
        found = self.read(names)
        return stacked(found) if isinstance(found, Table) else found


def stacked(table: Table) -> Any:
    """Columns that must be numbers, as a matrix."""
    columns = [numeric(name, part) for name, part in table.columns.items()]

    def make(rows: Any) -> np.ndarray:
        return np.array([part[rows] for part in columns], np.float64).T

    return lazy.matrix((table.n_rows, len(columns)), make) if columns else np.zeros((table.n_rows, 0))


def numeric(name: str, values: Column) -> np.ndarray:
    """A column that must be numbers."""
    if not isinstance(values, Categories):
        return values
    if values.codes.max(initial=-1) >= 0 and not all(isinstance(v, int | float) for v in values.levels):
        raise ValueError(not_numbers(name, values))
    return np.array([np.nan if isinstance(v, str) else v for v in (*values.levels, np.nan)])[values.codes]


def column(name: str, values: Any) -> Column:
    """One column from a series, an array or a list."""
    if is_series(values):
        import narwhals as nw

        return _from_series(name, nw.from_native(values, series_only=True))
    array = np.asarray(values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per row, but has shape {array.shape}.")
    if array.dtype.kind in "fiub":
        return np.where(values.mask.ravel(), np.nan, array) if np.ma.is_masked(values) else array
    if array.dtype.kind in "mM":
        return categories(array)
    if array.dtype.kind == "c":
        raise TypeError(f"Column {name!r} holds complex numbers; it must be real.")
    # NumPy would turn a NaN among strings into the string "nan".
    cells = np.asarray(values, object).ravel().tolist()
    places: dict[Any, int] = {}
    try:
        codes = [-1 if _is_missing(cell) else places.setdefault(cell, len(places)) for cell in cells]
    except (TypeError, ValueError) as error:
        raise TypeError(f"Column {name!r} must hold one number or label in each row.") from error
    return coded(np.array(codes, np.intp), list(places))


def _from_series(name: str, series: Any) -> Column:
    import narwhals as nw

    dtype, native = series.dtype, series.to_native()
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = series.to_numpy()
        return values if values.dtype.kind in "fiub" else series.cast(nw.Float64).to_numpy()
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        if series.implementation.is_pandas_like():
            # pandas hashes text many times faster than it joins, which is how narwhals would recode it.
            if hasattr(native, "cat"):
                return coded(
                    native.cat.codes.to_numpy(np.intp), native.cat.categories.tolist(), declared=True
                )
            codes, distinct = native.factorize()
            return coded(codes, distinct.tolist())
        text = series.cast(nw.String)
        levels = list(dtype.categories) if dtype == nw.Enum else text.drop_nulls().unique().sort().to_list()
        codes = text.replace_strict(levels, range(len(levels)), default=-1, return_dtype=nw.Int64)
        return coded(codes.fill_null(-1).to_numpy(), levels, declared=dtype != nw.String)
    return column(name, series.to_numpy())


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _all_numpy_numbers(frame: Any) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in frame.dtypes.to_numpy())

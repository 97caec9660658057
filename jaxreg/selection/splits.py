"""Seeded ways to divide rows: into training and test sets, or into folds."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.errors import whole
from jaxreg.inputs import frames, sources
from jaxreg.inputs.categories import Categories, categories

Pair = tuple[np.ndarray, np.ndarray]
"""The positions of a fold's training rows, and of its held-out rows."""
_SORTED = re.compile(
    r"\D*0+\D*|(0000|00:00).*"
)  # With zeros for digits: one number, or the largest unit first.
_MOST_POSITIONS = 2**28


def split(
    *tables: Any,
    test: float = 0.2,
    validation: float = 0.0,
    seed: int = 0,
    shuffle: bool = True,
    groups: Any = None,
    stratify: Any = None,
) -> list[Any]:
    """Each array, list or frame as `train, test`, or with `validation` as `train, validation, test`.

    Args:
        tables: With equally many rows. Each keeps its type.
        test: A share of the rows, or a whole number of them.
        validation: Likewise.
        seed: Decides the shuffle.
        shuffle: With False, the last rows are the test set, as a time series needs.
        groups: A label per row, or a column of the first frame by name. Rows with one label stay together,
            so sizes are approximate.
        stratify: Labels, given likewise. Every set gets about the same mix of labels.

    >>> X_train, X_test, y_train, y_test = split(np.eye(10), np.arange(10))
    >>> X_train.shape, y_test.shape
    ((8, 10), (2,))
    """
    if not tables:
        raise TypeError("split needs at least one array or frame.")
    lengths = [_length(table) for table in tables]
    if len(set(lengths)) > 1:
        raise ValueError(f"Everything to split must have equally many rows, not {lengths}.")
    numbered = {f"argument {i + 1}": table for i, table in enumerate(tables)}
    check_aligned(numbered | {"groups": groups, "stratify": stratify})
    frame = next(filter(frames.is_frame, tables), None)
    groups, stratify = _labels(frame, groups, "groups"), _labels(frame, stratify, "stratify")
    sets = split_rows(lengths[0], test, validation, seed, shuffle, groups, stratify)
    return [_take(table, rows) for table in tables for rows in sets]


def split_rows(
    n_rows: int, test: float, validation: float, seed: int, shuffle: bool, groups: Any, stratify: Any
) -> list[np.ndarray]:
    """The positions in each set of `split`."""
    held = [_count("validation", validation, n_rows)] if validation else []
    held.append(_count("test", test, n_rows))
    if sum(held) >= n_rows:
        raise ValueError(f"Holding out {sum(held)} of {n_rows} rows leaves none to train on.")
    if stratify is not None and (groups is not None or not shuffle):
        raise ValueError("stratify cannot be combined with groups, or with shuffle=False.")
    rng, cuts = np.random.default_rng(seed), n_rows - np.cumsum(held[::-1])[::-1]
    order = rng.permutation(n_rows) if shuffle else np.arange(n_rows)
    if stratify is not None:
        labels = _ranks("stratify", stratify, n_rows)
        order, sizes = order[np.argsort(labels[order], kind="stable")], np.bincount(labels)
        within = np.arange(n_rows) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        order = order[np.argsort((within + 0.5) / np.repeat(sizes, sizes), kind="stable")]
    if groups is not None:
        labels = _ranks("groups", groups, n_rows)
        first = np.unique(labels, return_index=True)[1]
        places = (rng.permutation(len(first)) if shuffle else first)[labels]
        order = np.argsort(places, kind="stable")
        cuts = _between_groups(places[order], cuts, "groups")
    return np.split(order, cuts)


def k_fold(
    n_rows: int, k: int = 5, *, seed: int = 0, shuffle: bool = True, stratify: Any = None
) -> list[Pair]:
    """`k` pairs `(train, held_out)` of row positions, in which every row is held out once.

    With `stratify`, a label per row, every fold gets about the same mix of labels.

    >>> [held_out.tolist() for _, held_out in k_fold(6, 3, shuffle=False)]
    [[0, 1], [2, 3], [4, 5]]
    """
    _check_folds(k, whole("n_rows", n_rows), "rows")
    order = np.random.default_rng(seed).permutation(n_rows) if shuffle else np.arange(n_rows)
    folds = np.empty(n_rows, np.int32)
    if stratify is None:
        folds[order] = np.repeat(np.arange(k), n_rows // k + (np.arange(k) < n_rows % k))
    else:
        order = order[np.argsort(_ranks("stratify", stratify, n_rows)[order], kind="stable")]
        folds[order] = np.arange(n_rows) % k
    return _pairs(folds, k)


def group_folds(groups: Any, k: int = 5, *, seed: int = 0) -> list[Pair]:
    """`k` folds of about equal size that never part the rows of one group.

    >>> sorted(held_out.tolist() for _, held_out in group_folds(["a", "b", "a", "b"], 2))
    [[0, 2], [1, 3]]
    """
    labels = _ranks("groups", groups, _length(groups))
    sizes = np.bincount(labels)
    _check_folds(k, len(sizes), "groups")
    order, folds = np.random.default_rng(seed).permutation(len(sizes)), np.empty(len(sizes), np.int32)
    loads = [0] * k
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        folds[group] = lightest = loads.index(min(loads))
        loads[lightest] += sizes[group]
    return _pairs(folds[labels], k)


def time_folds(times: Any, k: int = 5, *, gap: int = 0) -> list[Pair]:
    """`k` folds that train on the past and hold out the stretch after it.

    `times` is one time per row, or the number of rows where they are already in order. Rows of equal time
    stay together. The last `gap` rows before each held-out stretch are left out of its training.

    >>> [(train.tolist(), held_out.tolist()) for train, held_out in time_folds(6, 2)]
    [([0, 1], [2, 3]), ([0, 1, 2, 3], [4, 5])]
    """
    column = _categories("times", np.arange(times) if isinstance(times, int | np.integer) else times)
    check_times(column)
    moments = _ranks("times", column, len(column))
    order = np.argsort(moments, kind="stable")
    _check_folds(k, len(order) - 1, "rows after the first")
    starts = _between_groups(
        moments[order], len(order) - len(order) // (k + 1) * np.arange(k, 0, -1), "times"
    )
    if whole("gap", gap) >= starts[0]:
        raise ValueError(f"gap must be below {starts[0]}, the first fold's rows, not {gap}.")
    stops = np.append(starts[1:], len(order))
    return [(order[: start - gap], order[start:stop]) for start, stop in zip(starts, stops, strict=True)]


def _pairs(folds: np.ndarray, k: int) -> list[Pair]:
    if k > 100 and k * len(folds) > _MOST_POSITIONS:
        raise ValueError(
            f"{k:,} folds of {len(folds):,} rows would list over {_MOST_POSITIONS:,} positions. "
            'Use 100 folds or fewer, or folds="loo".'
        )
    return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(k)]


def _between_groups(labels: np.ndarray, cuts: np.ndarray, name: str) -> np.ndarray:
    """The nearest cuts of sorted labels that part no equal ones, and leave no piece empty."""
    edges, steps = np.flatnonzero(np.diff(labels)) + 1, np.arange(len(cuts))
    if len(edges) < len(cuts):
        raise ValueError(f"{name} has {len(edges) + 1} different values; {len(cuts) + 1} are needed.")
    nearest = np.array([np.argmin(np.abs(edges - cut)) for cut in cuts])
    return edges[np.minimum(np.maximum.accumulate(nearest - steps), len(edges) - len(cuts)) + steps]


def _check_folds(k: int, most: int, things: str) -> None:
    if not 2 <= whole("The number of folds", k) <= most:
        raise ValueError(f"The number of folds must be from 2 to the number of {things}, {most}, not {k}.")


def _count(name: str, size: Any, n_rows: int) -> int:
    if isinstance(size, int | np.integer) and size >= 1:
        return int(size)
    if not (isinstance(size, float | np.floating) and 0 < size < 1):
        raise ValueError(f"{name} must be a share between 0 and 1, or a whole number of rows, not {size!r}.")
    # Rounding first keeps 7% of 100 rows from becoming 8.
    return max(math.ceil(round(float(size) * n_rows, 6)), 1)


def _ranks(name: str, labels: Any, n_rows: int) -> np.ndarray:
    """Each label's rank among the different ones."""
    found = _categories(name, labels)
    if len(found) != n_rows:
        raise ValueError(f"{name} must have one value for each of {n_rows} rows, but has {len(found)}.")
    for row in np.flatnonzero(found.codes < 0)[:1]:
        raise ValueError(f"{name} is missing in row {row}.")
    return (np.cumsum(found.counts > 0) - 1)[found.codes]


def _categories(name: str, labels: Any) -> Categories:
    return labels if isinstance(labels, Categories) else categories(frames.column(name, labels, exact=True))


def check_times(times: Any) -> None:
    """Refuse text whose alphabetical order need not be that of time, as with "31/01/2020" or "9" and "10"."""
    if not isinstance(times, Categories) or times.kind != "text":
        return
    forms = {re.sub(r"\d", "0", label) for label in times.present}
    is_iso = all(form.startswith("0000-00") for form in forms)
    if not (is_iso or (len(forms) == 1 and _SORTED.fullmatch(min(forms)))):
        raise ValueError(
            f"times holds text that may not sort in order of time, such as {times.present[0]!r}. "
            "Convert it to dates, numbers or an ordered category."
        )


def _labels(frame: Any, labels: Any, name: str) -> Any:
    """Labels as they were given, or those of the column that they name."""
    if not isinstance(labels, str):
        return labels
    sheet = None if frame is None else frames.Sheet(frame)
    return categories(sources.named(sheet, labels, name, True))


def _length(table: Any) -> int:
    if shape := getattr(table, "shape", None):
        return shape[0]
    if frames.is_frame(table):
        return frames.Sheet(table).n_rows
    if isinstance(table, str) or not hasattr(table, "__len__") or shape == ():
        raise TypeError(f"Expected an array, a list or a frame, not {type(table).__name__}.")
    return len(table)


def _take(table: Any, rows: np.ndarray) -> Any:
    import narwhals

    if isinstance(table, list | tuple | range):
        return [table[row] for row in rows]
    if hasattr(table, "tocsr"):  # Of SciPy's sparse formats, only some can be indexed.
        return table.tocsr()[rows].asformat(table.format)
    if isinstance(table, Mapping):
        return {name: _take(part, rows) if np.ndim(part) else part for name, part in table.items()}
    wrapped = narwhals.from_native(table, allow_series=True, pass_through=True)
    return narwhals.to_native(wrapped[rows], pass_through=True)

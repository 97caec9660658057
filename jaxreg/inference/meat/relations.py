"""Read `groups`, `times` and `lags`, the arguments that say which rows are related."""

import operator
from typing import Any

import numpy as np

from jaxreg.inference.bread.cases import Cases, positions
from jaxreg.inference.meat.dependence import Clusters, Series
from jaxreg.inputs import frames
from jaxreg.inputs.data import Data
from jaxreg.rows import sparse_safe

_MOST_WAYS = 5  # Each subset of the ways takes a pass over the rows, and five have 31.


def ways_of(groups: Any, n_rows: float) -> list[Any]:
    """`groups` as one column's name, or one label for each row, for each way of clustering."""
    if groups is None:
        return []
    if _is_list_of_ways(groups, n_rows):
        ways = list(groups)
    elif frames.is_frame(groups):
        ways = [groups[name] for name in frames.Sheet(groups).names]
    elif getattr(groups, "ndim", 1) == 2 and groups.shape[0] > groups.shape[1] > 1:
        ways = list(groups.T)
    else:
        ways = [groups]
    if len(ways) > _MOST_WAYS:
        raise ValueError(f"groups has {len(ways)} ways of clustering; errors take up to {_MOST_WAYS}.")
    return ways


def _is_list_of_ways(groups: Any, n_rows: float) -> bool:
    """A list that is as long as the data holds a label for each row."""
    if not isinstance(groups, list | tuple) or not 0 < len(groups) < n_rows:
        return False
    if all(isinstance(way, str) for way in groups):
        return len(groups) <= _MOST_WAYS
    return all(hasattr(way, "__len__") for way in groups)


def kept_name(kind: str, ways: list[Any], times: Any, lags: int | None) -> str | None:
    """What these errors are kept and saved under. None if they rest on an array, which may change."""
    if not all(isinstance(way, str) for way in ways) or not isinstance(times, str | None):
        return None
    if ways:
        return f"errors clustered by {' and '.join(map(repr, sorted(map(str, ways))))}"
    order = "" if times is None else f" by {str(times)!r}"
    reach = "" if lags is None else f" with lags={lags}"
    return f"{kind} errors{order}{reach}"


def clusters_of(data: Data, ways: list[Any]) -> Clusters | None:
    if len(ways) > 1:
        _refuse_if_shared(data, "Errors clustered in several ways")
    return Clusters.of([data.groups(way) for way in ways]) if ways else None


def series_of(cases: Cases, data: Data, times: Any, lags: int | None) -> Series:
    _refuse_if_shared(data, "HAC errors")
    if times is None and cases.n_rows != cases.problem.n_rows:
        raise ValueError("With frequencies, HAC errors need times: a row's cases have no order of their own.")
    codes = None if times is None else data.times(times)
    parts = cases.rows.reduce(sparse_safe(lambda block: [positions(block)]), merge=operator.add)
    fitted = np.concatenate(parts)
    return Series.of(np.arange(fitted.max() + 1) if codes is None else codes, fitted, lags)


def _refuse_if_shared(data: Data, subject: str) -> None:
    if getattr(data, "shared", False):
        raise ValueError(f"{subject} need all rows in one process, and this fit's are spread over several.")

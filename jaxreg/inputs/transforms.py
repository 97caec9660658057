"""The transforms of a formula that learn from the fitted rows.

Each is called with `CountedValues` and the formula's arguments, and gives plain numbers. `APPLY` turns those
and any rows into columns, one to a row, so that predictions and saved fits repeat the transform exactly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.features import functions

_MOST_COLUMNS = 1000


class CountedValues(NamedTuple):
    """A column's values, each as often as its frequency."""

    values: np.ndarray
    frequencies: np.ndarray | None

    @property
    def size(self) -> float:
        return len(self.values) if self.frequencies is None else self.frequencies.sum()

    def total(self, per_row: np.ndarray) -> float:
        return float(per_row.sum() if self.frequencies is None else per_row @ self.frequencies)

    def quantiles(self, shares: np.ndarray, low: float, high: float) -> np.ndarray:
        """Of the values from `low` to `high`, interpolated as NumPy and R do."""
        inside = (low <= self.values) & (self.values <= high)
        values = self.values[inside]
        if self.frequencies is None:
            return np.quantile(values, shares)
        order = np.argsort(values)
        ends = np.cumsum(self.frequencies[inside][order])
        ranks = shares * (ends[-1] - 1)
        below, above = values[order[np.searchsorted(ends, [np.floor(ranks), np.ceil(ranks)], "right")]]
        return below + ranks % 1 * (above - below)


def _center(x: CountedValues) -> dict[str, Any]:
    return _scale(x, scale=False)


def _scale(x: CountedValues, center: bool = True, scale: bool = True, ddof: float = 1) -> dict[str, Any]:
    mean = x.total(x.values) / x.size if center else 0.0
    spread = float(np.sqrt(np.divide(x.total((x.values - mean) ** 2), x.size - ddof))) if scale else 1.0
    return {"kind": "scale", "mean": mean, "spread": spread or 1.0}


def _standardize(
    x: CountedValues, center: bool = True, rescale: bool = True, ddof: float = 0
) -> dict[str, Any]:
    return _scale(x, center, rescale, ddof)


def _poly(sample: CountedValues, degree: float = 1, raw: bool = False) -> dict[str, Any]:
    """Polynomials that are orthonormal over the rows, as in R, by their three-term recurrence."""
    x, count = sample.values, _count("degree", degree, 1)
    if raw:
        return {"kind": "powers", "degree": count}
    if len(np.unique(x)) <= count:
        raise ValueError(f"its degree must be below the number of distinct values, {len(np.unique(x))}")
    first = float(sample.size**-0.5)
    before, last, steps = np.zeros(len(x)), np.full(len(x), first), [[0.0, 0.0]]
    for _ in range(count):
        shift = sample.total(x * last**2)
        column = (x - shift) * last - steps[-1][1] * before
        steps.append([shift, sample.total(column**2) ** 0.5])
        before, last = last, column / steps[-1][1]
    return {"kind": "orthogonal", "first": first, "steps": steps[1:]}


def _orthogonal(x: np.ndarray, first: float, steps: list[list[float]]) -> np.ndarray:
    columns, back = [np.zeros(len(x)), np.full(len(x), first)], 0.0
    for shift, norm in steps:
        columns.append(((x - shift) * columns[-1] - back * columns[-2]) / norm)
        back = norm
    return np.array(columns[2:])


def _bs(
    x: CountedValues,
    df: float | None = None,
    knots: list[float] | None = None,
    degree: float = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> dict[str, Any]:
    """B-splines, with knots at quantiles unless they are given."""
    order = _count("degree", degree, 0)
    if df is not None and knots is not None:
        raise ValueError("give df or knots, not both")
    inner = 0 if df is None else _count("df", df, order + include_intercept) - order - include_intercept
    at = _knots(x, inner, knots, lower_bound, upper_bound)
    return {"kind": "bs", "knots": at, "degree": order, "skip": int(not include_intercept)}


def _ns(
    x: CountedValues,
    df: float | None = None,
    knots: list[float] | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> dict[str, Any]:
    """Natural cubic splines in `df` columns, which the intercept completes."""
    if (df is None) == (knots is None):
        raise ValueError("give either df or knots")
    inner = 0 if df is None else _count("df", df, 1) - 1
    return {"kind": "natural", "knots": _knots(x, inner, knots, lower_bound, upper_bound)}


def natural_splines(knots: list[float]) -> Any:
    """SciPy's function, which holds between the end knots."""
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, np.eye(len(knots))[1:], axis=1, bc_type="natural")


def _natural(x: np.ndarray, knots: list[float]) -> np.ndarray:
    spline = natural_splines(knots)
    inside = np.clip(x, knots[0], knots[-1])
    return spline(inside) + spline(inside, 1) * (x - inside)


def _knots(x: CountedValues, count: int, given: Any, low: Any, high: Any) -> list[float]:
    low = x.values.min() if low is None else low
    high = x.values.max() if high is None else high
    if given is None:
        given = x.quantiles(np.linspace(0, 1, count + 2)[1:-1], low, high)
    return list(functions.knots("its column", given, low, high))


def _count(name: str, number: float, least: int) -> int:
    if not least <= number <= _MOST_COLUMNS or number != int(number):
        raise ValueError(f"{name} must be a whole number from {least} to {_MOST_COLUMNS}, not {number:g}")
    return int(number)


LEARN: dict[str, Callable[..., dict[str, Any]]] = {
    "center": _center,
    "scale": _scale,
    "standardize": _standardize,
    "poly": _poly,
    "bs": _bs,
    "ns": _ns,
}
APPLY: dict[str, Callable[..., np.ndarray]] = {
    "scale": lambda x, mean, spread: (x - mean) / spread,
    "powers": lambda x, degree: x ** np.arange(1, _count("degree", degree, 1) + 1)[:, None],
    "orthogonal": _orthogonal,
    "bs": lambda x, knots, degree, skip: functions.Spline(tuple(knots), _count("degree", degree, 0), skip)(x),
    "natural": _natural,
}

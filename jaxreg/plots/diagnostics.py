"""The figures of one fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxreg.plots.axes import axes

_POINTS, _LINE, _GUIDE = "C0", "C3", "0.45"
_HALF_LEVEL = 0.3  # Of the distance between two levels.
_MOST_LEVELS_NAMED, _LETTERS_ACROSS = 30, 55  # What fits under axes of the usual width.
_MOST_VECTOR = 5000  # Points that a vector file holds one by one.
_LABEL_SIZE = 0.2, 0.06  # The shares of the axes' width and height that a row's number takes.
_MOST_SEARCHED_POINTS = 100_000  # A legend finds its place among so many in a twentieth of a second.


def curve(
    points: tuple[np.ndarray, np.ndarray],
    line: tuple[np.ndarray, np.ndarray],
    bands: Mapping[str, np.ndarray],
    labels: tuple[str, str],
    ax: Any = None,
    trend: bool = False,
    is_binned: bool = False,
) -> Any:
    """Points, the fitted line, and bands along it, the widest first."""
    ax = axes(ax, *labels)
    (_means if is_binned else _scatter)(ax, *points)
    for index, (label, band) in enumerate(bands.items()):
        alpha = 0.12 if index < len(bands) - 1 or trend else 0.3
        ax.fill_between(line[0], *band.T, color=_LINE, alpha=alpha, linewidth=0, label=label, zorder=2.1)
    ax.plot(*line, color=_LINE, label="fit", zorder=2.2)
    if trend:
        _trend(ax, *points)
    _legend(ax)
    return ax


def levels(
    points: tuple[np.ndarray, np.ndarray],
    fitted: np.ndarray,
    bands: Mapping[str, np.ndarray],
    names: Sequence[str],
    labels: tuple[str, str],
    ax: Any = None,
    is_binned: bool = False,
) -> Any:
    """`curve` for the levels of a category, which lie at 0, 1, 2 and so on."""
    ax, places = axes(ax, *labels), np.arange(len(names))
    if is_binned:
        _means(ax, *points)
    else:
        jitter = np.random.default_rng(0).uniform(-_HALF_LEVEL, _HALF_LEVEL, len(points[0]))
        _scatter(ax, points[0] + jitter, points[1])
    for index, (label, band) in enumerate(bands.items()):
        style = {"color": _LINE, "alpha": 0.12 if index < len(bands) - 1 else 0.3, "zorder": 2.1}
        _bars(ax, places, band, 2 * _HALF_LEVEL, label=label, **style)
    ax.hlines(fitted, places - _HALF_LEVEL, places + _HALF_LEVEL, color=_LINE, label="fit", zorder=2.2)
    _name_levels(ax, names)
    _legend(ax)
    return ax


def outcomes(
    points: tuple[np.ndarray, np.ndarray],
    line: tuple[np.ndarray, np.ndarray],
    band: np.ndarray | None,
    names: Sequence[str],
    level_names: Sequence[str] | None,
    labels: tuple[str, str],
    ax: Any = None,
) -> Any:
    """`curve` or `levels` in a colour for each of `names`, which the second axis of the means runs over."""
    ax, (places, means), width = axes(ax, *labels), line, 2 * _HALF_LEVEL / len(names)
    handles = []
    for k, name in enumerate(names):
        colour, shift = f"C{k}", 0.0 if level_names is None else (k + 0.5) * width - _HALF_LEVEL
        ax.plot(points[0] + shift, points[1][:, k], "o", color=colour, markersize=4)
        if level_names is None:
            handles += ax.plot(places, means[:, k], color=colour, label=name)
        else:
            sides = places + shift - width / 2, places + shift + width / 2
            handles.append(ax.hlines(means[:, k], *sides, color=colour, label=name))
        if band is not None and level_names is None:
            ax.fill_between(places, *band[:, k].T, color=colour, alpha=0.2, linewidth=0)
        elif band is not None:
            _bars(ax, places + shift, band[:, k], width, color=colour, alpha=0.2)
    if level_names is not None:
        _name_levels(ax, level_names)
    # The names go in afterwards, since a legend may leave out one that starts with an underscore.
    legend = _legend(ax, handles=handles, labels=[" "] * len(names))
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    return ax


def residuals(fitted: np.ndarray, misses: np.ndarray, label: str, ax: Any = None) -> Any:
    """Against the fitted values, with their local mean."""
    ax = axes(ax, "fitted value", label)
    _scatter(ax, fitted, misses)
    ax.axhline(0, color=_GUIDE, linewidth=1)
    if _trend(ax, fitted, misses):
        _legend(ax)
    return ax


def quantiles(misses: np.ndarray, label: str, ax: Any = None) -> Any:
    """Against the normal distribution's, with a line through the quartiles."""
    ax, count = axes(ax, "normal quantile", label), len(misses)
    normal = ndtri((np.arange(count) + 0.625) / (count + 0.25))
    # The middle is a solid line long before every row is drawn; the tails keep all of theirs.
    shown = np.unique(np.searchsorted(normal, np.linspace(normal[0], normal[-1], 4000)).clip(0, count - 1))
    ax.plot(normal[shown], np.sort(misses)[shown], "o", color=_POINTS, markersize=3.5, markeredgewidth=0)
    low, high = np.quantile(misses, [0.25, 0.75])
    ax.plot(
        normal[[0, -1]], (low + high) / 2 + normal[[0, -1]] * (high - low) / (2 * ndtri(0.75)), color=_LINE
    )
    return ax


def influence(
    rows: np.ndarray, leverage: np.ndarray, studentised: np.ndarray, distance: np.ndarray, ax: Any = None
) -> Any:
    """The rows with the largest Cook's distances are ringed, in proportion, and numbered."""
    ax, alone = axes(ax, "leverage", "studentised residual"), np.isnan(distance)
    studentised, distance = np.nan_to_num(studentised), np.nan_to_num(distance)
    _scatter(ax, leverage, studentised)
    ax.axhline(0, color=_GUIDE, linewidth=1)
    top = np.argsort(-distance)[: min(5, max(len(rows) // 5, 1))]
    if largest := distance.max():
        areas, label = 40 + 360 * distance[top] / largest, f"largest Cook's distances, up to {largest:.2g}"
        ax.scatter(leverage[top], studentised[top], areas, "none", edgecolors=_LINE, label=label, zorder=3)
        _legend(ax, markerscale=0.5)
    placed: list[np.ndarray] = []
    reach = leverage.max() or 1
    for row in [*top, *np.flatnonzero(alone)[:3]]:
        spot = np.array([leverage[row] / reach, studentised[row] / (np.ptp(studentised) or 1)])
        if all(np.any(np.abs(spot - other) > _LABEL_SIZE) for other in placed):
            placed.append(spot)
            where = leverage[row], studentised[row]
            ax.annotate(f"row {rows[row]}", where, (11, 0), textcoords="offset points", va="center", size=8)
    ax.margins(0.08)
    ax.set_xlim(-0.02 * reach, 1.2 * reach)
    return ax


def coefficients(
    names: Sequence[str], estimates: np.ndarray, intervals: np.ndarray | None, label: str, ax: Any = None
) -> Any:
    """Each estimate with its interval, the first on top."""
    ax = axes(ax, label, "", height=min(max(2.2, 0.9 + 0.26 * len(names)), 16))
    places = np.arange(len(names))
    ax.axvline(0, color=_GUIDE, linewidth=1)
    if intervals is not None:
        ax.hlines(places, *intervals.T, color=_POINTS, linewidth=2)
    ax.plot(estimates, places, "o", color=_POINTS, markersize=5)
    step = -(-len(names) // 80) or 1
    ax.set_yticks(places[::step], names[::step], parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def _scatter(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """Smaller and fainter as they grow in number, and as an image once a vector file would be heavy."""
    size, alpha = np.clip(30 / len(x) ** 0.28, 2, 5.5), np.clip(12 / len(x) ** 0.4, 0.2, 0.85)
    ax.plot(
        x, y, "o", color=_POINTS, ms=size, alpha=alpha, markeredgewidth=0, rasterized=len(x) > _MOST_VECTOR
    )


def _means(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    if len(x):
        ax.plot(x, y, "o", color=_POINTS, markersize=5, label="observed mean", zorder=2.3)


def _bars(ax: Any, places: np.ndarray, band: np.ndarray, width: float, **style: Any) -> None:
    for bar in ax.bar(places, band[:, 1] - band[:, 0], width, band[:, 0], **style):
        bar.sticky_edges.y.clear()  # A bar's base would otherwise get no margin.


def _name_levels(ax: Any, names: Sequence[str]) -> None:
    step = -(-len(names) // _MOST_LEVELS_NAMED)
    is_crowded = (max(map(len, names)) + 1) * len(names[::step]) > _LETTERS_ACROSS
    ax.set_xticks(range(0, len(names), step), names[::step], parse_math=False, rotation=90 * is_crowded)
    ax.grid(False, axis="x")


def _trend(ax: Any, x: np.ndarray, y: np.ndarray) -> bool:
    """The means of equally many neighbours, where there are enough rows."""
    count = min(len(x) // 15, int(2 * len(x) ** 0.25))
    if count < 3:
        return False
    bins = np.searchsorted(np.quantile(x, np.linspace(0, 1, count + 1)[1:-1]), x)
    sizes = np.bincount(bins)
    means = [np.bincount(bins, values)[sizes > 0] / sizes[sizes > 0] for values in (x, y)]
    ax.plot(*means, "o-", color="k", linewidth=1.2, markersize=3, label="local mean", zorder=2.3)
    return True


def _legend(ax: Any, **style: Any) -> Any:
    """Inside the axes, which leaves their title's place free. The search for a gap visits every point."""
    is_crowded = sum(len(line.get_xdata()) for line in ax.lines) > _MOST_SEARCHED_POINTS
    return ax.legend(loc="upper right" if is_crowded else "best", fontsize="small", **style)

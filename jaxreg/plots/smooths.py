"""The figures of smooths and random effects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from jaxreg.plots.axes import axes, name_lines, show_dates

_GUIDE = "0.45"
_PANELS_IN_A_ROW, _PANEL_INCHES = 3, (4.2, 3.2)
_RUG_TICKS = 200  # At quantiles of the rows, since more would merge into a bar.
_MOST_NAMED_CURVES, _MOST_NAMED_LEVELS = 10, 25


class Drawn(NamedTuple):
    """One curve, or one set of random effects."""

    label: str
    """What it is crossed with, if anything."""
    edf: float
    values: np.ndarray
    ends: np.ndarray | None


def panels(given: Any, count: int) -> Sequence[Any]:
    """The user's axes, or a grid in a new figure."""
    if given is not None:
        if len(found := list(np.ravel(given))) != count:
            raise ValueError(f"axes must hold {count} matplotlib Axes, one for each panel, not {len(found)}.")
        return found
    n_rows = -(-count // _PANELS_IN_A_ROW)
    n_columns = -(-count // n_rows)
    figure = plt.figure(figsize=np.multiply(_PANEL_INCHES, (n_columns, n_rows)), layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, place + 1) for place in range(count)]


def curves(
    grid: np.ndarray,
    parts: Sequence[Drawn],
    rug: np.ndarray | None,
    labels: tuple[str, str],
    is_dated: bool,
    ax: Any,
) -> None:
    """Each curve in its band, over a rug that shows where the rows lie."""
    ax, lines = axes(ax, *labels), []
    for part in parts:
        lines += ax.plot(grid, part.values)
        if part.ends is not None:
            ax.fill_between(grid, *part.ends.T, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    if rug is not None:
        ticks = np.sort(rug)[:: -(-len(rug) // _RUG_TICKS)]
        ax.vlines(ticks, 0, 0.03, _GUIDE, linewidth=0.5, transform=ax.get_xaxis_transform())
    if is_dated:
        show_dates(ax)
    _name_parts(ax, lines, parts)


def effects(levels: Sequence[Any], parts: Sequence[Drawn], label: str, ax: Any) -> None:
    """Each level's effect with its interval, from the least to the greatest."""
    ax, lines = axes(ax, "level" if len(levels) <= _MOST_NAMED_LEVELS else "rank of the level", label), []
    order, places = np.argsort(parts[0].values), np.arange(1, len(levels) + 1)
    ax.axhline(0, color=_GUIDE, linewidth=1)
    for number, part in enumerate(parts):
        dodged = places + 0.6 * (number - (len(parts) - 1) / 2) / len(parts)
        lines += ax.plot(dodged, part.values[order], "o", markersize=3)
        if part.ends is not None:
            ax.vlines(dodged, *part.ends[order].T, lines[-1].get_color(), linewidth=1, alpha=0.5)
    if len(levels) <= _MOST_NAMED_LEVELS:
        ax.set_xticks(places, [str(levels[j]) for j in order], rotation=90, size="small", parse_math=False)
    _name_parts(ax, lines, parts, "upper left")


def _name_parts(ax: Any, lines: Sequence[Any], parts: Sequence[Drawn], place: str = "best") -> None:
    if len(parts) <= _MOST_NAMED_CURVES:
        names = [f"{part.label}, " * bool(part.label) + f"edf {part.edf:z.1f}" for part in parts]
        name_lines(ax, lines, names, fontsize="small", loc=place)

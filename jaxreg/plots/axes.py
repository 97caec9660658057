"""What every figure starts from. Text from the user is drawn as it is, never as mathematics."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter


def axes(
    ax: Any,
    x_label: str = "",
    y_label: str = "",
    title: str | None = None,
    height: float = 4,
    grid: bool = True,
) -> Any:
    """The user's axes, or those of a new figure, with their labels."""
    if ax is None:
        ax = plt.subplots(figsize=(6.4, height), layout="constrained")[1]
    elif not isinstance(ax, plt.Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}; pass the rest by keyword.")
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    if title is not None:
        ax.set_title(title, parse_math=False)
    if grid:
        ax.grid(alpha=0.3)
    return ax


def name_lines(ax: Any, lines: Sequence[Any], names: Sequence[Any], **style: Any) -> None:
    """A legend of the user's names."""
    for text in ax.legend(lines, [str(name) for name in names], **style).get_texts():
        text.set_parse_math(False)


def show_dates(ax: Any) -> None:
    """On an x axis that counts days from 1970."""
    locator = AutoDateLocator(minticks=3, maxticks=7)
    ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))

"""The tables and figures that the experiments share."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd


def shown(rows: dict[Any, dict[str, Any]], index: str = "") -> pd.DataFrame:
    """Print named rows as a table, and return it."""
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(columns=index or None)
    print(table.to_string(float_format="{:.4g}".format))
    return table


def panels(columns: int, rows: int = 1) -> tuple[Any, Any]:
    """A figure, and its axes in reading order."""
    size = (min(4.6 * columns, 12), 3.7 if rows == 1 else 3.1 * rows)
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for ax in axes.flat:
        ax.grid(alpha=0.3)
    return figure, axes.ravel()

"""The learning curves of a training run."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from jaxreg.plots.axes import axes

_WIDE_RANGE = 20  # Losses that span more than this factor get a logarithmic axis.
_MOST_MARKERS = 30


def learning_curves(values: np.ndarray, validation: np.ndarray | None, best: int | None, ax: Any) -> Any:
    """The losses by epoch, with a ring round the least validation loss."""
    ax = axes(ax, "epoch", "loss")
    epochs = np.arange(1, len(values) + 1)
    marker = "." if len(values) <= _MOST_MARKERS else None
    ax.plot(epochs, values, marker=marker, label="training")
    shown = values
    if validation is not None:
        ax.plot(epochs, validation, marker=marker, label="validation")
        shown = np.append(values, validation[np.isfinite(validation)])
        if best is not None:
            ring = {"s": 70, "facecolors": "none", "edgecolors": "0.1", "zorder": 3}
            ax.scatter([best], [validation[best - 1]], label=f"best: epoch {best}", **ring)
    if len(shown) and 0 < _WIDE_RANGE * shown.min() < shown.max():
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax

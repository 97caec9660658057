"""The figure of a race between solvers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.plots.axes import axes, name_lines


def gaps(runs: Mapping[str, tuple[np.ndarray, np.ndarray]], ax: Any = None) -> Any:
    """Each run's `(steps, gaps)` on logarithmic axes."""
    ax = axes(ax, "step", "objective above the optimum")
    every = np.concatenate([gap for _, gap in runs.values()])
    floor = every[every > 0].min() if np.any(every > 0) else 1e-16
    lines = [ax.plot(steps, np.maximum(gap, floor))[0] for steps, gap in runs.values()]
    ax.set_yscale("log")
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_xlim(0, None)
    name_lines(ax, lines, list(runs))
    return ax

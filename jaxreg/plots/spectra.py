"""The figure of a Hessian's spectral density."""

from typing import Any

import numpy as np

from jaxreg.plots.axes import axes

_WIDTH_SHARE = 0.01  # Of the spectrum's range: about what 80 Lanczos steps resolve.
_POINTS = 1000
_FAINTEST = 0.03  # Of the peak that one eigenvalue alone makes.


def density(nodes: np.ndarray, weights: np.ndarray, size: int, width: float | None, ax: Any) -> Any:
    """The nodes under a Gaussian kernel. The axis is logarithmic, so that single outliers show."""
    ax = axes(ax, "eigenvalue", "density")
    if width is None:
        width = _WIDTH_SHARE * (max(nodes[-1], 0) - min(nodes[0], 0) or 1)
    grid = np.linspace(nodes[0] - 4 * width, nodes[-1] + 4 * width, _POINTS)
    peak = 1 / (width * np.sqrt(2 * np.pi))
    heights = peak * np.exp(-(((grid[:, None] - nodes) / width) ** 2) / 2) @ weights
    floor = _FAINTEST * peak / size
    (line,) = ax.plot(grid, heights)
    ax.fill_between(grid, floor, np.maximum(heights, floor), color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_yscale("log", nonpositive="clip")
    ax.set_ylim(floor, 2 * max(heights.max(), floor))
    return ax

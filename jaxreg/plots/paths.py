"""The iterates of a race, on the contours of its objective."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import listed
from jaxreg.fitting.races.landscape import Landscape
from jaxreg.plots.axes import axes, name_lines
from jaxreg.plots.race import diverges

_GRID, _LEVELS = 45, 14
_MARGIN = 0.15  # Of the paths' extent, on each side.
_MOST_POINTS = 100  # Of each path, in finding the leading directions.
_MOST_MARKERS = 60
_ROUNDING = 1e-12  # Relative to the places.
_HEADROOM = 2  # Times its first gap: a diverging run is in view until it passes this.


class _Plane(NamedTuple):
    """The points `origin + place @ axes`. The axes are orthonormal."""

    origin: np.ndarray
    axes: np.ndarray
    labels: list[str]

    def places(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ self.axes.T


def paths(
    iterates: Mapping[str, np.ndarray],
    gaps: Mapping[str, np.ndarray],
    optimum: np.ndarray,
    landscape: Landscape,
    params: Any,
    ax: Any,
) -> Any:
    """Each path, projected on the plane of two parameters or of the paths' leading directions."""
    if len(optimum) < 2:
        raise ValueError("plot_paths needs two parameters or more, and this objective has one.")
    in_view = [path[: _steps_in_view(gaps[name])] for name, path in iterates.items()]
    if params is None and len(optimum) > 2:
        plane = _leading_plane(in_view, optimum)
    else:
        plane = _parameter_plane((0, 1) if params is None else params, landscape.names(), optimum)

    ax = axes(ax, plane.labels[0], plane.labels[1], height=4.8, grid=False)
    low, high = _window(plane.places(np.vstack([optimum, *in_view])))
    _draw_contours(ax, landscape, plane, low, high)
    lines = []
    for name, path in iterates.items():
        # Far outside the window, a diverging run's segments would only cross it again and again.
        shown = plane.places(path[: _steps_in_view(gaps[name]) + 1])
        lines += ax.plot(*shown.T, ".-", linewidth=1.1, markersize=4, markevery=slice(_MOST_MARKERS))
    ax.scatter(*plane.places(optimum), marker="*", s=130, color="0.1", zorder=3)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    name_lines(ax, lines, list(iterates), loc="best")
    return ax


def _steps_in_view(gaps: np.ndarray) -> int:
    is_too_high = gaps > _HEADROOM * abs(gaps[0])
    return int(np.argmax(is_too_high)) if diverges(gaps) and is_too_high.any() else len(gaps)


def _parameter_plane(params: Any, names: Sequence[str], optimum: np.ndarray) -> _Plane:
    def position(param: Any) -> int:
        if isinstance(param, str) and param in names:
            return names.index(param)
        if isinstance(param, int | np.integer) and -len(names) <= param < len(names):
            return int(param) % len(names)
        raise ValueError(f"There is no parameter {param!r}. Give a position, or one of {listed(names)}.")

    chosen = [position(param) for param in params] if np.ndim(params) == 1 else []
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise ValueError(f"params must be two different parameters, not {params!r}.")
    origin, units = optimum.copy(), np.zeros((2, len(optimum)))
    origin[chosen] = 0
    units[[0, 1], chosen] = 1
    return _Plane(origin, units, [names[k] for k in chosen])


def _leading_plane(runs: list[np.ndarray], optimum: np.ndarray) -> _Plane:
    """The principal directions about the optimum. Steps are sampled geometrically: the first move most."""
    samples = [run[np.unique(np.geomspace(1, len(run), _MOST_POINTS).astype(int)) - 1] for run in runs]
    moves = np.vstack([optimum, *samples]) - optimum
    _, lengths, directions = np.linalg.svd(moves, full_matrices=False)
    shares = lengths**2 / (lengths @ lengths or 1)
    labels = [f"direction {k + 1} ({shares[k]:.0%} of the paths' spread)" for k in range(2)]
    return _Plane(optimum, directions[:2], labels)


def _window(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = places.min(axis=0), places.max(axis=0)
    extent = high - low
    is_flat = extent <= _ROUNDING * (abs(places).max() or 1)  # No path leaves one line, but for rounding.
    margin = np.where(is_flat, extent.max() / 2 or 1, _MARGIN * extent)
    return low - margin, high + margin


def _draw_contours(ax: Any, landscape: Landscape, plane: _Plane, low: np.ndarray, high: np.ndarray) -> None:
    grid = np.stack(np.meshgrid(*np.linspace(low, high, _GRID).T), axis=-1)
    heights = np.ma.masked_invalid(landscape.values(plane.origin, plane.axes, grid.reshape(-1, 2)))
    if heights.count() and heights.max() > heights.min():
        # A bowl's square root is a cone, which a coarse grid resolves and whose contours are evenly spaced.
        roots = np.ma.sqrt(heights - heights.min()).reshape(_GRID, _GRID)
        levels = np.unique(np.quantile(roots.compressed(), np.linspace(0.1, 0.99, _LEVELS) ** 1.5))
        ax.contour(grid[..., 0], grid[..., 1], roots, levels, colors="0.75", linewidths=0.7, zorder=0)

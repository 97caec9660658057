"""The figure of a race between solvers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection

from jaxreg.plots.axes import axes, name_lines

_HEADROOM = 100  # Times the first gap: a run that goes higher leaves the axes.
_DEPTH = 1e-20  # Of the top of the axis. Gaps below it are of no interest.
_MARGIN = 3  # As a factor, above and below the lines.
_BAND = 0.1, 0.9
_CEILING = 1e150  # Quantiles and the axis's transform need finite numbers.


class GapCurve(NamedTuple):
    steps: np.ndarray
    gaps: np.ndarray
    """A row for each seed."""
    step_length: float
    """On the x axis."""
    rate: float | None
    """The factor by which theory says that a step shrinks the gap."""


def diverges(gaps: np.ndarray) -> bool:
    """Whether a run ends above its start."""
    return not gaps[-1] <= gaps[0]


def gaps(curves: Mapping[str, GapCurve], x_label: str, y_label: str, ax: Any) -> Any:
    """The gaps on a logarithmic axis, where linear convergence is a line. Diverging runs set no limit."""
    ax = axes(ax, x_label, y_label)
    middles = [np.median(np.minimum(curve.gaps, _CEILING), axis=0) for curve in curves.values()]
    least, top = _limits(middles)
    floor = max(least, _DEPTH * top)
    lines, ends, has_theory = [], [], False
    for curve, middle in zip(curves.values(), middles, strict=True):
        x = curve.steps * curve.step_length
        lines += ax.plot(x, np.maximum(middle, least), linewidth=1.8)
        color = lines[-1].get_color()
        if len(curve.gaps) > 1:
            band = np.quantile(np.clip(curve.gaps, least, _CEILING), _BAND, axis=0)
            ax.fill_between(x, *band, color=color, alpha=0.25, linewidth=0)
        if curve.rate and middle[0] > 0:
            _draw_theory(ax, curve, middle[0], (floor, top), color)
            has_theory = True
        ends.append(0 if diverges(middle) else x[-1])
    right = max(ends) or max(line.get_xdata()[np.argmax(np.minimum(line.get_ydata(), top))] for line in lines)
    ax.set_yscale("log")
    ax.set(xlim=(0, 1.02 * right or 1), ylim=(floor / _MARGIN, top * _MARGIN))
    name_lines(ax, lines, list(curves), loc="best", title="dashed: theory" if has_theory else None)
    return ax


def _limits(runs: list[np.ndarray]) -> tuple[float, float]:
    """The least gap above zero, and the greatest to show."""
    every = np.concatenate(runs)
    positive = every[every > 0]
    if not len(positive):
        return _DEPTH, 1.0
    first = max(max(run[0] for run in runs), positive.min())
    return positive.min(), min(positive.max(), _HEADROOM * first)


def _draw_theory(ax: Any, curve: GapCurve, first: float, limits: tuple[float, float], color: Any) -> None:
    """A straight line from the first gap, to the run's end or the edge of the axes."""
    assert curve.rate is not None
    slope, steps = np.log(curve.rate), float(curve.steps[-1])
    if slope:
        edge = limits[0] if slope < 0 else limits[1] * _MARGIN
        steps = min(steps, np.log(edge / first) / slope)
    ends = [(0, first), (steps * curve.step_length, first * np.exp(slope * steps))]
    ax.add_collection(LineCollection([ends], colors=[color], linestyles="--", linewidths=1), autolim=False)

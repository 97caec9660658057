"""Figures for convexity checks."""

from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import SymLogNorm

from jaxreg.convexity.domain import Box, flat_function, flatten
from jaxreg.convexity.report import Report
from jaxreg.plots.axes import axes
from jaxreg.runtime import using_xla

_FINE, _COARSE = 401, 101  # Points on a chord. They are odd, so that one is its middle.
_FEW_VARIABLES = 100  # With more, each point is costly.
_ROUNDING = 1e-12  # Relative to the largest eigenvalue.


def plot_chord(report: Report, ax: Any = None, title: str | None = None) -> Any:
    """The function along the witness of a "not convex" report, with the chord that passes under it.

    >>> from jaxreg.convexity import check
    >>> ax = plot_chord(check(lambda x: -abs(x), like=0.0))
    >>> ax.get_xlabel()
    'x'
    >>> plt.close(ax.figure)
    """
    if not isinstance(report, Report):
        raise TypeError(f"plot_chord draws the report of convexity.check, not {type(report).__name__}.")
    if report.witness is None or report.witness_values is None or report.function is None:
        raise ValueError(
            f"Only a 'not convex' report has a chord to draw, and this one is '{report.verdict}'."
        )
    (a, layout), (b, _) = flatten(report.witness[0]), flatten(report.witness[1])
    fractions = np.linspace(0, 1, _FINE if len(a) <= _FEW_VARIABLES else _COARSE)
    points = a + fractions[:, None] * (b - a)
    with using_xla():
        values = np.array(jax.lax.map(flat_function(report.function, layout, ()), points))
    along = points[:, 0] if len(a) == 1 else fractions
    first, middle, last = report.witness_values
    chord, half = first + fractions * (last - first), len(along) // 2

    ax = axes(ax, title=title, height=4.4, grid=False)
    ax.plot(along, values, label="function")
    ax.plot(along[[0, -1]], [first, last], "o--", color="C3", label="chord")
    ax.fill_between(along, chord, values, where=values > chord, color="C3", alpha=0.15, linewidth=0)
    ax.plot(
        along[[half, half]],
        [chord[half], middle],
        ".-",
        color="black",
        label=f"gap {middle - chord[half]:.3g}",
    )
    ax.set(xlabel="x" if len(a) == 1 else "fraction of the way from a to b", ylabel="value")
    ax.legend()
    return ax


def plot_min_eigenvalue(
    fn: Callable[..., Any],
    box: Box,
    args: tuple[Any, ...] = (),
    *,
    like: Any = None,
    resolution: int = 120,
    ax: Any = None,
    title: str | None = None,
) -> Any:
    """A map of the Hessian's least eigenvalue over a finite box in two variables: red where it is negative.

    >>> ax = plot_min_eigenvalue(lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, Box([-2, -2], [2, 2]))
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('x[0]', 'x[1]')
    >>> plt.close(ax.figure)
    """
    if not isinstance(box, Box):
        raise TypeError(f"box must be a Box, not {type(box).__name__}.")
    low, high, layout = box.flatten(like)
    if layout.size != 2 or not np.all(np.isfinite(high - low) & (low < high)):
        raise ValueError("The map needs a box in exactly two variables, with finite ends that differ.")
    if not isinstance(resolution, int | np.integer) or resolution < 2:
        raise ValueError(f"resolution must be a whole number, 2 or more, not {resolution!r}.")
    # The cells' centres stay clear of the ends, where the function may be undefined.
    xs, ys = (low + (np.arange(resolution)[:, None] + 0.5) / resolution * (high - low)).T
    points = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    with using_xla():
        hessians = np.array(
            jax.lax.map(jax.hessian(flat_function(fn, layout, args)), points, batch_size=resolution)
        )
    finite = np.isfinite(hessians).all(axis=(1, 2))
    spectra = np.linalg.eigvalsh(np.where(finite[:, None, None], hessians, 0.0))
    # An eigenvalue that is zero but for rounding must not be drawn as negative.
    least = np.where(np.abs(spectra[:, 0]) > _ROUNDING * np.abs(spectra[:, 1]), spectra[:, 0], 0.0)
    grid = np.ma.masked_array(least, ~finite).reshape(resolution, resolution)

    ax = axes(ax, title=title, height=4.4, grid=False)
    limit = float(np.abs(least).max()) or 1.0
    colours = plt.get_cmap("RdBu").with_extremes(bad="0.7")
    mesh = ax.pcolormesh(xs, ys, grid, cmap=colours, norm=SymLogNorm(limit / 100, vmin=-limit, vmax=limit))
    if least.min() < 0 < least.max():
        ax.contour(xs, ys, grid, levels=[0], colors="black", linewidths=1)
    ax.figure.colorbar(mesh, ax=ax, label="least eigenvalue of the Hessian")
    names = [
        "x" + jax.tree_util.keystr(path) + "".join(f"[{i}]" for i in index)
        for path, leaf in jax.tree.leaves_with_path(layout.unflatten(low))
        for index in np.ndindex(leaf.shape)
    ]
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)
    return ax

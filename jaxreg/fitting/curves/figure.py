"""What `CurveFit.plot` draws."""

from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.errors import listed
from jaxreg.fitting.curves.probes import are_close
from jaxreg.inference.covariance import ErrorOptions, NoErrorsError
from jaxreg.inference.diagnostics.figures import bands_around

_GRID = 200
_MOST_BARS = 200  # More error bars than this would hide the curve.


class _Line(NamedTuple):
    """The curve as it is drawn."""

    places: np.ndarray
    linear: np.ndarray
    """The model's values there."""
    jacobian: np.ndarray | None
    """None where the places are fitted values, which stand for no one input."""


def draw(curve: Any, ax: Any, along: str | None, errors: ErrorOptions, level: float) -> Any:
    from jaxreg.plots import diagnostics

    residuals, is_used = curve.residuals.ravel(), curve._weights > 0
    inputs, y = _inputs(curve), curve.data.y.ravel()
    if along is None and len(inputs) == len(jax.tree.leaves(curve.data.x)) == 1:
        (along,) = inputs
    if along is None:
        fitted = curve._fitted[is_used]
        linear = np.linspace(fitted.min(), fitted.max(), _GRID)
        line, places = _Line(curve.loss.mean(linear), linear, None), y - residuals
    elif along not in inputs:
        choice = f"; this curve has {listed(list(inputs))}" if inputs else ", and this curve has none"
        raise ValueError(f"along must name an input with one number for each target, not {along!r}{choice}.")
    elif len(inputs) == 1:
        line, places = _on_sole_input(curve, along, is_used), inputs[along]
    else:
        line, places = _on_grid(curve, along, _grid(inputs[along][is_used]), is_used), inputs[along]
        y = curve.predict(_varied(curve, along, places, is_used)).ravel() + residuals

    bands: dict[str, np.ndarray] = {}
    with suppress(NoErrorsError), np.errstate(all="ignore"):
        estimates = curve._estimates(*errors)
        bands = bands_around(curve._linearized, estimates, line.jacobian, line.linear, level)
    has_bars = curve.data.has_sigma and is_used.sum() <= _MOST_BARS
    if has_bars and np.ptp(curve.data.weights[is_used]):
        # No one band holds new targets whose errors differ.
        bands = {label: band for label, band in bands.items() if "new targets" not in label}
    points = places[is_used], y[is_used]
    labels = along or "fitted value", "y, other inputs held fixed" if along and len(inputs) > 1 else "y"
    drawn = line.places, curve.loss.mean(line.linear)
    ax = diagnostics.curve(points, drawn, bands, labels, ax, trend=along is None)
    if has_bars:
        ax.errorbar(*points, curve.data.weights[is_used] ** -0.5, fmt="none", ecolor="C0", lw=0.8, alpha=0.6)
    return ax


def _inputs(curve: Any) -> dict[str, np.ndarray]:
    """Those with one number for each target, flat and by name."""
    shape = curve.data.y.squeeze().shape
    pairs = jax.tree.flatten_with_path(curve.data.x)[0]
    return {
        _name(path): leaf.ravel() for path, leaf in pairs if leaf.squeeze().shape == shape == (leaf.size,)
    }


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "x"


def _grid(values: np.ndarray) -> np.ndarray:
    """Even steps, and some of the values themselves, which lie closer where the curve matters more."""
    some = np.unique(np.quantile(values, np.linspace(0, 1, _GRID), method="lower"))
    if values.dtype.kind != "f":  # They may be indices.
        return some
    return np.union1d(some, np.linspace(some[0], some[-1], _GRID))


def _on_sole_input(curve: Any, name: str, is_used: np.ndarray) -> _Line:
    """On a grid if the model gives its fitted values there too, and otherwise on the fitted rows."""
    values = _inputs(curve)[name][is_used]
    places, rows = np.unique(values, return_index=True)
    fitted = curve._fitted[is_used][rows]
    with suppress(TypeError, ValueError, IndexError):
        line = _on_grid(curve, name, _grid(values), is_used)
        _, among_rows, on_line = np.intersect1d(places, line.places, return_indices=True)
        if are_close(fitted[among_rows], line.linear[on_line]):
            return line
    return _Line(places, fitted, curve._jacobian(curve.data.x)[is_used][rows])


def _on_grid(curve: Any, name: str, places: np.ndarray, is_used: np.ndarray) -> _Line:
    x = _varied(curve, name, places, is_used)
    linear = curve.predict(x, scale="linear")
    if linear.size != len(places):
        raise ValueError(f"The model cannot be drawn along {name!r}: it does not work row by row.")
    return _Line(places, linear.ravel(), curve._jacobian(x))


def _varied(curve: Any, name: str, places: np.ndarray, is_used: np.ndarray) -> Any:
    """Inputs in which one takes these values, and each other its median."""
    inputs = _inputs(curve)

    def replaced(path: Any, leaf: np.ndarray) -> np.ndarray:
        own = _name(path)
        if own not in inputs:
            return leaf
        median = np.quantile(inputs[own][is_used], 0.5, method="lower")
        values = places if own == name else np.full(len(places), median, leaf.dtype)
        return values.reshape([1 if length == 1 else -1 for length in leaf.shape])

    return jax.tree.map_with_path(replaced, curve.data.x)

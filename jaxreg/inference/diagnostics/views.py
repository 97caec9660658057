"""What `Fit.plot` shows: the fit along one axis, and the rows to compare it with."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference.diagnostics.influence import Fitted
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.frames import NamedColumns
from jaxreg.inputs.smooths import as_days
from jaxreg.losses import Loss

_GRID = 200
_FEWEST_BINS, _MOST_BINS = 5, 25
_ROWS_IN_A_BIN = 30  # Between those limits. The mean of fewer labels or counts is mostly noise.


class Swept:
    """What `swept` asks of a fit."""

    _has_absorbed = False
    """Whether predictions hold absorbed effects, whose errors are not known."""

    def _held(self: Any, X: Any) -> tuple[Any, np.ndarray]:
        """`linear`, with what is not among the inputs held fixed."""
        return self.linear(X, 0 if self.has_offset else None)


class FitView(NamedTuple):
    places: np.ndarray
    """Where the fit is drawn."""
    linear: np.ndarray
    """Its linear predictions there."""
    x: Any
    """Its columns there; None where the places are fitted values, which stand for no one input."""
    points: tuple[np.ndarray, np.ndarray]
    labels: tuple[str, str]
    is_binned: bool
    """Whether a point is the mean of several rows."""
    levels: list[str] | None = None
    """For a categorical input, the names of the places."""


class Sweep(NamedTuple):
    """The fit as one input varies. The first five fields are as in `FitView`."""

    places: np.ndarray
    linear: np.ndarray
    x: Any
    labels: tuple[str, str]
    levels: list[str] | None
    values: np.ndarray
    """Each row's place."""
    held: np.ndarray
    """Each row's linear prediction, with all but this input held fixed."""
    has_others: bool
    """Whether there is anything to hold."""


def by_fitted_value(fit: Any, rows: Fitted) -> FitView:
    """Targets of 0 and 1 would be two stripes, so they are binned."""
    linear, means = np.linspace(rows.linear.min(), rows.linear.max(), _GRID), fit.loss.mean(rows.linear)
    points = means, rows.y
    if is_binned := fit.loss.is_binary and _has_link(fit.loss):
        places, observed = _bin_means(_bins(means), _weights(fit, rows), *points)
        points = places, observed
    return FitView(fit.loss.mean(linear), linear, None, points, ("fitted value", fit.target), is_binned)


def along_input(fit: Any, rows: Fitted, name: str) -> FitView:
    """With the other inputs held fixed, and what they add to each row taken out of its target."""
    loss, sweep = fit.loss, swept(fit, rows, name, fit.target)
    y, fitted, held = rows.y, loss.mean(rows.linear), loss.mean(sweep.held)
    if is_binned := _has_link(loss):
        points = binned(fit, rows, sweep, loss, y, fitted, held)
    else:
        points = sweep.values, _moved(loss, y, fitted, held) if sweep.has_others else y
    return FitView(sweep.places, sweep.linear, sweep.x, points, sweep.labels, is_binned, sweep.levels)


def swept(fit: Any, rows: Fitted, name: str, target: str) -> Sweep:
    column = _input(fit, name)
    has_others = len(fit.encoder.inputs) > 1 or fit.has_offset or fit._has_absorbed

    def predictions(values: Any) -> tuple[Any, np.ndarray]:
        return fit._held(_varied(fit, name, values, rows.rows))

    if isinstance(column, Categories):
        present, values = np.unique(column.codes[rows.rows], return_inverse=True)
        levels = [column.levels[code] for code in present]
        places, names, (x, linear) = np.arange(len(levels)), list(map(str, levels)), predictions(levels)
        held = linear[values]
    else:
        values = column[rows.rows].astype(float)
        places, names = np.linspace(values.min(), values.max(), _GRID), None
        x, linear = predictions(places)
        held = predictions(values)[1] if has_others else rows.linear
    labels = name, target + ", other inputs held fixed" * has_others
    return Sweep(places, linear, x, labels, names, values, held, has_others)


def binned(fit: Any, rows: Fitted, sweep: Sweep, scale: Loss, *means: np.ndarray) -> tuple[Any, Any]:
    """The bins' places and observed means, from the rows' targets, fitted means and held means."""
    bins = _bins(sweep.values) if sweep.levels is None else sweep.values
    places, y, fitted, held = _bin_means(bins, _weights(fit, rows), sweep.values, *means)
    return places, _moved(scale, y, fitted, held) if sweep.has_others else y


def drawn(view: FitView, means: np.ndarray, bands: dict[str, np.ndarray], ax: Any) -> Any:
    from jaxreg.plots import diagnostics

    if view.levels is not None:
        return diagnostics.levels(view.points, means, bands, view.levels, view.labels, ax, view.is_binned)
    has_trend = view.x is None and not view.is_binned
    return diagnostics.curve(
        view.points, (view.places, means), bands, view.labels, ax, has_trend, view.is_binned
    )


def _has_link(loss: Loss) -> bool:
    return loss.family.mean is not None


def _weights(fit: Any, rows: Fitted) -> np.ndarray:
    frequencies = fit.data.frequencies
    return rows.weights if frequencies is None else rows.weights * frequencies[rows.rows]


def _bins(values: np.ndarray) -> np.ndarray:
    """Each row's bin: its own value if there are few, and otherwise one of about equally many rows."""
    distinct, places = np.unique(values, return_inverse=True)
    count = np.clip(len(values) // _ROWS_IN_A_BIN, _FEWEST_BINS, _MOST_BINS)
    if len(distinct) <= _MOST_BINS:
        return places
    edges = np.quantile(values, np.linspace(0, 1, count + 1)[1:-1])
    return np.searchsorted(edges, values)


def _bin_means(bins: np.ndarray, weights: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    totals = np.bincount(bins, weights)
    return [np.bincount(bins, weights * column)[totals > 0] / totals[totals > 0] for column in columns]


@np.errstate(all="ignore")
def _moved(loss: Loss, observed: np.ndarray, fitted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """As far from `held` as `observed` is from `fitted`. For counts, `held` times observed over expected."""
    link = loss.family.link
    if link is None:
        return held + (observed - fitted)
    return loss.mean(link(held) + link(observed) - link(fitted))


def _inputs(fit: Any) -> dict[str, Any]:
    inputs = fit.data.resident.inputs
    if isinstance(inputs, NamedColumns):
        return inputs.columns | as_days(fit.encoder.design, inputs)
    return dict(zip(fit.encoder.inputs, np.asarray(inputs).T, strict=True))


def _input(fit: Any, name: str) -> Any:
    """As `Categories` if the fit takes it so."""
    inputs, design = _inputs(fit), fit.encoder.design
    if name not in inputs:
        choice = f"; this fit has {listed(list(inputs))}" if inputs else ", and this fit has none"
        raise ValueError(f"along must name an input, not {name!r}{choice}.")
    column = inputs[name]
    counts = [len(f.levels) for f in design.factors if f.levels and name in f.inputs] if design else []
    if not counts and getattr(column, "dtype", None) != np.bool_:
        return column
    labels = categories(column)
    is_cut = len(labels.present) > max([*counts, _MOST_BINS])  # A measurement, as in C(age > 50).
    return column if is_cut else labels


def _varied(fit: Any, name: str, values: Any, rows: np.ndarray) -> Any:
    """Input in which one column takes these values, and each other a typical one."""

    def typical(column: Any) -> Any:
        if isinstance(column, Categories):
            return column.levels[np.bincount(column.codes[rows]).argmax()]
        return np.partition(column[rows], len(rows) // 2)[len(rows) // 2]

    columns = {key: values if key == name else typical(column) for key, column in _inputs(fit).items()}
    return columns if fit.encoder.by_name else np.column_stack(np.broadcast_arrays(*columns.values()))

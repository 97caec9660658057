"""The methods of a fit that draw it. Each takes matplotlib axes, or makes its own, and returns them."""

from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference import families, influence, intervals
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.reference import Reference
from jaxreg.inputs.categories import Categories
from jaxreg.inputs.frames import NamedColumns

_GRID = 200


class Figures:
    def plot(
        self: Any,
        ax: Any = None,
        *,
        along: str | None = None,
        kind: str | None = None,
        groups: Any = None,
        times: Any = None,
        lags: int | None = None,
        level: float = 0.95,
    ) -> Any:
        """The fit among its rows, with the bands of its mean and of new targets where they are valid.

        With one input, the fit is drawn along it; with several, the targets against their fitted values.
        `along` names an input to vary while the others stay at their median or commonest level; each
        point is then the curve plus that row's residual.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).plot(ax).get_xlabel()
        'x0'
        """
        from jaxreg.plots import diagnostics

        rows, loss = self._analysis.computed("plots", influence.fitted), self.loss
        if along is None and self.data.sole_input is not None and not self.has_offset:
            along = self.data.sole_input[0]
        means, x = loss.mean(rows.linear), None
        if along is None:
            linear, name = np.linspace(rows.linear.min(), rows.linear.max(), _GRID), "fitted value"
            points, places = (means, rows.y), loss.mean(linear)
        else:
            values = _numeric_input(self, along)[rows.rows]
            name, places = along, np.linspace(values.min(), values.max(), _GRID)
            x, linear = self.linear(_varied(self, along, places, rows.rows), 0 if self.has_offset else None)
            points = values, rows.y
            if len(self.encoder.inputs) > 1 or self.has_offset:
                held = self.predict(_varied(self, along, values, rows.rows), 0 if self.has_offset else None)
                points = values, held + (rows.y - means)
        bands: dict[str, np.ndarray] = {}
        with suppress(NoErrorsError), np.errstate(all="ignore"):
            bands = bands_around(self, self._estimates(kind, groups, times, lags), x, linear, level)
        target = self.target + ", other inputs held fixed" * (points[1] is not rows.y)
        line = places, loss.mean(linear)
        return diagnostics.curve(points, line, bands, (name, target), ax, trend=along is None)

    def plot_residuals(self: Any, ax: Any = None) -> Any:
        """Residuals against fitted values. A bend shows a missing term, and a funnel unequal variances.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).plot_residuals(ax).get_ylabel()
        'residual'
        """
        from jaxreg.plots import diagnostics

        rows = self._analysis.computed("plots", influence.fitted)
        means = self.loss.mean(rows.linear)
        if self.loss.is_squared and self.has_weights:
            return diagnostics.residuals(
                means, (rows.y - means) * np.sqrt(rows.weights), "weighted residual", ax
            )
        return diagnostics.residuals(means, rows.y - means, "residual", ax)

    def plot_qq(self: Any, ax: Any = None) -> Any:
        """The residuals' quantiles against the normal distribution's. Heavy tails leave the line.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).plot_qq(ax).get_xlabel()
        'normal quantile'
        """
        from jaxreg.plots import diagnostics

        rows = self._analysis.computed("plots", influence.fitted)
        likelihood, prefix = families.distribution(self.loss), ""
        if self.loss.is_squared:
            prefix = "weighted " * self.has_weights
        elif likelihood is not None:
            prefix = "randomised quantile " if likelihood.discrete else "deviance "
        residuals = families.normal_residuals(self.loss, rows.linear, rows.y, rows.weights)
        return diagnostics.quantiles(residuals, f"{prefix}residual", ax)

    def plot_influence(self: Any, ax: Any = None) -> Any:
        """Studentised residuals against leverage, with the most influential rows numbered.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4, 10], [3, 5, 8, 9, 10]).plot_influence(ax).texts[0].get_text()
        'row 4'
        """
        from jaxreg.plots import diagnostics

        rows, leverage, studentised, distance = self.influence()
        return diagnostics.influence(rows, leverage, studentised, distance, ax)


def bands_around(
    fit: Any, estimates: Estimates, x: Any, linear: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    """Around the predictions at `x`; with no `x`, around those of rows of average leverage."""
    analysis, bands = fit._analysis, {}
    covariance, columns = estimates.covariance, fit.problem.columns
    if x is None:
        constant, slopes = np.split(covariance.root, [int(fit.has_intercept)])
        spread = np.sum(constant**2) + np.sum((columns.factor.root @ slopes) ** 2)
        critical = Reference(covariance.dof).critical(level)
        mean = intervals.MeanErrors(np.full(len(linear), np.sqrt(spread)), np.full(len(linear), critical))
    else:
        mean = intervals.mean_errors(x, estimates.span, covariance, level)
    if intervals.covers_targets(fit.loss) and fit.loss.family.name != "quantile":
        band = intervals.target_interval(analysis, covariance, linear, mean, None, level)
        bands[f"{100 * level:g}% of new targets"] = band
    if x is not None and not covariance.is_biased:
        band = intervals.mean_interval(fit.loss, linear, mean.half_width)
        bands[f"{100 * level:g}% interval of the fit"] = band
    return bands


def _inputs(fit: Any) -> dict[str, Any]:
    inputs = fit.data.resident.inputs
    if isinstance(inputs, NamedColumns):
        return inputs.columns
    return dict(zip(fit.encoder.inputs, np.asarray(inputs).T, strict=True))


def _numeric_input(fit: Any, name: str) -> np.ndarray:
    inputs, design = _inputs(fit), fit.encoder.design
    levelled = (
        {part for f in design.factors if f.levels is not None for part in f.inputs} if design else set()
    )
    numeric = [
        key for key, values in inputs.items() if key not in levelled and not isinstance(values, Categories)
    ]
    if name not in numeric:
        choice = f"; this fit has {listed(numeric)}" if numeric else ", and this fit has none"
        raise ValueError(f"along must name a numeric input, not {name!r}{choice}.")
    return inputs[name].astype(float)


def _varied(fit: Any, name: str, values: np.ndarray, rows: np.ndarray) -> Any:
    """Input in which one column takes these values, and each other a typical one."""

    def typical(column: Any) -> Any:
        if isinstance(column, Categories):
            return column.levels[np.bincount(column.codes[rows]).argmax()]
        return np.partition(column[rows], len(rows) // 2)[len(rows) // 2]

    columns = {key: values if key == name else typical(column) for key, column in _inputs(fit).items()}
    return columns if fit.encoder.by_name else np.column_stack(np.broadcast_arrays(*columns.values()))

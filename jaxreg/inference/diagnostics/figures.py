"""The methods of a fit that draw it. Each takes matplotlib axes, or makes its own, and returns them."""

from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.diagnostics import influence, views
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.predictions import intervals
from jaxreg.inference.reference import Reference
from jaxreg.inputs.smooths import as_days


class Figures(views.Swept):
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
        `along` names an input, numeric or categorical, to vary while the others stay at their median or
        commonest level; each point is then the curve plus that row's residual. Under a link, as for counts
        or labels, the points are the observed means of bins of rows, moved likewise on the link's scale.

        >>> import jaxreg, matplotlib.figure
        >>> ax = matplotlib.figure.Figure().subplots()
        >>> jaxreg.fit([1, 2, 3, 4], [3, 5, 8, 9]).plot(ax).get_xlabel()
        'x0'
        """
        from jaxreg.plots.axes import show_dates

        rows = self._analysis.computed("plots", influence.fitted)
        if along is None and len(self.encoder.inputs) == 1 and self.data.source and not self.has_offset:
            (along,) = self.encoder.inputs
        view = views.by_fitted_value(self, rows) if along is None else views.along_input(self, rows, along)
        bands: dict[str, np.ndarray] = {}
        with suppress(NoErrorsError), np.errstate(all="ignore"):
            estimates = self._estimates(kind, groups, times, lags)
            if not self._has_absorbed:
                bands = bands_around(self, estimates, view.x, view.linear, level, not view.is_binned)
        ax = views.drawn(view, self.loss.mean(view.linear), bands, ax)
        if along is not None and along in as_days(self.encoder.design, self.data.resident.inputs):
            show_dates(ax)
        return ax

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
    fit: Any, estimates: Estimates, x: Any, linear: np.ndarray, level: float, of_targets: bool = True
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
    linear = linear + mean.correction
    if of_targets and intervals.covers_targets(fit.loss) and fit.loss.family.name != "quantile":
        band = intervals.target_interval(analysis, covariance, linear, mean, None, level)
        bands[f"{100 * level:g}% of new targets"] = band
    if x is not None and not covariance.is_biased:
        band = intervals.mean_interval(fit.loss, linear, mean.half_width)
        bands[f"{100 * level:g}% interval of the fit"] = band
    return bands

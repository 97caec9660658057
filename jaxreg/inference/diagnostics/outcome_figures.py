"""`plot` for a fit of several predictors: each column of `predict`, with its band by the delta method."""

from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.errors import listed
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.diagnostics import influence, views
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.predictions.means import Mean
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.rows.host import even_spans
from jaxreg.rows.workspace import working

_MOST_OUTCOMES = 10  # Matplotlib's colours repeat after these.


class OutcomeFigures(views.Swept):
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
        """The mean, or each class's probability, along one input and among binned rows, as in `Fit.plot`.

        Censored times have no observed mean, so a Weibull fit is drawn alone.

        >>> import jaxreg, matplotlib.figure
        >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
        >>> fit.plot(matplotlib.figure.Figure().subplots()).get_legend_handles_labels()[1]
        ['a', 'b', 'c']
        """
        from jaxreg.plots import diagnostics

        names = _outcomes(self)
        if along is None and len(self.encoder.inputs) != 1:
            raise ValueError(f"along must name the input to draw: {listed(list(self.encoder.inputs))}.")
        rows = self._analysis.computed("plots", influence.fitted)
        sweep = views.swept(self, rows, self.encoder.inputs[0] if along is None else along, _label(self))
        # The band is formed, and the points are moved, where the link of this loss takes the means.
        scale = losses.logistic if len(names) > 1 else losses.poisson if rows.y.min() >= 0 else losses.squared
        means, points, band = _means(self, sweep.linear), _binned(self, rows, sweep, scale), None
        with suppress(NoErrorsError):
            band = _band(self, self._estimates(kind, groups, times, lags), sweep, scale, level)
        if len(names) > 1:
            line = sweep.places, means
            return diagnostics.outcomes(points, line, band, names, sweep.levels, sweep.labels, ax)
        bands = {} if band is None else {f"{100 * level:g}% interval of the fit": band[:, 0]}
        points = points[0], points[1][:, 0]
        view = views.FitView(sweep.places, sweep.linear, sweep.x, points, sweep.labels, True, sweep.levels)
        return views.drawn(view, means[:, 0], bands, ax)


def _outcomes(fit: Any) -> list[str]:
    if not (fit.loss.is_multinomial or isinstance(fit.loss, Likelihood)):
        raise ValueError(f"{fit.loss} loss has no mean to plot. Draw the columns of predict instead.")
    names = fit.outcomes(is_linear=False)
    if len(names) > _MOST_OUTCOMES:
        raise ValueError(f"plot draws up to {_MOST_OUTCOMES} classes, and this fit has {len(names):,}.")
    return names


def _label(fit: Any) -> str:
    if fit.loss.is_multinomial or fit.has_labels:
        return "probability"
    return fit.target if len(fit.loss.target_names) == 1 else f"mean {fit.loss.target_names[0]}"


def _means(fit: Any, linear: np.ndarray) -> np.ndarray:
    """A column for each outcome."""
    return fit.loss.mean(linear).reshape(len(linear), -1)


def _binned(fit: Any, rows: influence.Fitted, sweep: views.Sweep, scale: losses.Loss) -> tuple[Any, Any]:
    """The bins' places, and their observed means of each outcome."""
    fitted, y = _means(fit, rows.linear), rows.y
    if y.ndim == 1:
        y = y[:, None] if fitted.shape[1] == 1 else np.equal.outer(y, np.arange(fitted.shape[1]))
    elif fit.loss.is_multinomial:
        trials = y.sum(axis=1)
        rows, y = rows._replace(weights=rows.weights * trials), y / np.where(trials, trials, 1)[:, None]
    else:
        return np.zeros(0), np.zeros((0, 1))
    each = zip(y.T, fitted.T, _means(fit, sweep.held).T, strict=True)
    places, observed = zip(*(views.binned(fit, rows, sweep, scale, *parts) for parts in each), strict=True)
    return places[0], np.column_stack(observed)


def _band(fit: Any, estimates: Estimates, sweep: views.Sweep, scale: losses.Loss, level: float) -> np.ndarray:
    """By place, then outcome: the two ends."""
    with working():
        mean = Mean(fit.loss, is_linear=False)
        spans = even_spans(len(sweep.linear), mean.rows_per_block)
        parts = zip(*(mean.derivatives(sweep.linear[span].T, 1) for span in spans), strict=True)
        values, slopes = (np.concatenate(part, axis=-1) for part in parts)
    columns = np.asarray(sweep.x[:], float)
    if fit.loss.has_layout or fit.has_intercept:
        columns = np.column_stack([np.ones(len(columns)), columns])
    values, gradients = values.T, np.einsum("opi,ij->iopj", slopes, columns)
    jacobian = fit.layout.flat(gradients) if fit.loss.has_layout else gradients
    found = estimates.of_function(values.ravel(), jacobian.reshape(values.size, -1), are_working=True)
    reach = (found.errors * found.reference.critical(level)).reshape(values.shape)
    with np.errstate(all="ignore"):
        if (link := scale.family.link) is not None:
            reach /= values * (1 - values) if scale.is_binary else values  # Times the link's slope.
            values = link(values)
        return scale.mean(np.stack([values - reach, values + reach], axis=-1))

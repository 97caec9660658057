"""A model's squared error, split into bias, variance and noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.errors import whole
from jaxreg.fitting.resampling import counts
from jaxreg.inputs import frames
from jaxreg.losses.predictors import VectorLoss
from jaxreg.rows.workspace import working
from jaxreg.selection import wording
from jaxreg.selection.fold_fits import fit_folds
from jaxreg.selection.models import grouped
from jaxreg.selection.neighbours import neighbours
from jaxreg.selection.study import Study

_REASONS = {"underfits": "the extra error is mostly bias", "overfits": "the extra error is mostly variance"}


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance:
    """The result of `bias_variance`. Each list or array has one entry for each of the `candidates`.

    The error's parts are `bias_squared`, `variance` and `noise`, and their sum is least at `best_index`.

    >>> bias_variance(range(20), range(20), degree=0).statement
    'The model underfits: the extra error is mostly bias.'
    """

    candidates: list[dict[str, Any]]
    bias_squared: np.ndarray
    variance: np.ndarray
    noise: float
    best_index: int
    verdicts: list[str]
    """Each is "underfits", "overfits" or "good"."""

    @property
    def error(self) -> np.ndarray:
        """The expected squared error on a new row: the sum of the three parts."""
        return self.bias_squared + self.variance + self.noise

    @property
    def labels(self) -> list[str]:
        """Each candidate in a few words."""
        return [wording.label(candidate) for candidate in self.candidates]

    @property
    def statement(self) -> str:
        """The verdicts in plain words."""
        if len(self.verdicts) > 1:
            return wording.statement(self.labels, self.verdicts, self.best_index, _REASONS)
        verdict = self.verdicts[0]
        if verdict == "good":
            return "The error is mostly noise."
        return f"The model {verdict}: {_REASONS[verdict]}."

    def plot(self, ax: Any = None) -> Any:
        """Draw the three parts and their sum by candidate, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = bias_variance(range(20), range(20), {"degree": [0, 1]}, repeats=10)
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_ylabel()
        'squared error'
        """
        from jaxreg.plots.selection import bias_variance

        return bias_variance(self, ax)

    def __repr__(self) -> str:
        columns = {"candidate": self.labels, "bias²": self.bias_squared, "variance": self.variance}
        columns |= {"noise": [self.noise] * len(self.labels), "error": self.error, "verdict": self.verdicts}
        return f"{wording.table(columns)}\n{self.statement}"


def bias_variance(
    X: Any, y: Any, candidates: Any = None, *, truth: Any = None, repeats: int = 100, **keywords: Any
) -> BiasVariance:
    """Split the squared error into bias², variance and noise, by refitting to bootstrap resamples.

    Each row is judged only by the fits that did not draw it.

    Args:
        X: As in `fit`.
        y: The targets.
        candidates: As in `search`; left out, the one model that the keywords describe.
        truth: The targets without their noise, in a simulation. Left out, the noise is estimated from how
            the residuals of neighbouring rows differ, which counts any finer pattern as noise.
        repeats: How many resamples. With `groups`, whole groups are drawn.

    >>> x = np.linspace(-1, 1, 40)
    >>> y = x**2 + 0.05 * np.random.default_rng(0).standard_normal(40)
    >>> bias_variance(x, y, {"degree": [1, 2, 10]}, truth=x**2).verdicts
    ['underfits', 'good', 'overfits']
    """
    for name in {"folds", "metric", "times"} & set(keywords):
        raise TypeError(f"bias_variance resamples rows and splits the squared error, so it takes no {name}.")
    repeats = whole("repeats", repeats, least=10)
    study = Study.of(X, y, [{}] if candidates is None else candidates, **keywords)
    data, models = study.data, study.models
    if isinstance(models[0].loss, VectorLoss):
        raise ValueError(
            f"bias_variance splits the squared error of one prediction, and {models[0].loss} loss has "
            "several. Use validation_curve or learning_curve."
        )
    with working(data.rows.n_columns, study.progress):
        rows, mean, variance, count = _out_of_bag(study, repeats)
    weights, y = None if data.weights is None else data.weights[rows], data.y[rows]

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=-1, weights=weights)

    if truth is None:
        chosen, nearest = neighbours(study, rows)
        residuals = y - mean
        apart = (residuals[:, chosen] - residuals[:, nearest]) ** 2 / 2
        noise = min(
            np.average(apart, 1, None if weights is None else weights[chosen]).min(),
            average(residuals**2).min(),
        )
        bias = average(residuals**2) - noise
    else:
        truth = frames.numeric("truth", data.resident.aligned(truth, "truth"))[rows]
        if not np.isfinite(truth).all():
            row = data.resident.position(rows[np.isfinite(truth).argmin()])
            raise ValueError(f"truth must be finite, but is not in row {row}.")
        noise, bias = average((y - truth) ** 2), average((mean - truth) ** 2)
    # The resamples' mean carries this one sample's variance, and a little of its own. Neither is bias.
    bias, variance = np.maximum(bias - average(variance * (1 + 1 / count)), 0), average(variance)
    best, rounding = int(np.argmin(bias + variance)), 1e-20 * average(y**2)
    if len(models) > 1:
        fine = bias + variance <= 1.1 * (bias + variance)[best] + 0.1 * noise + rounding
        biased = bias - bias[best] > variance - variance[best]
    else:
        fine, biased = bias + variance <= 0.25 * noise + rounding, bias > variance
    verdicts = np.where(fine, "good", np.where(biased, "underfits", "overfits")).tolist()
    return BiasVariance(study.choices, bias, variance, float(noise), best, verdicts)


def _out_of_bag(study: Study, repeats: int) -> tuple[np.ndarray, ...]:
    """The rows left out twice or more, and by model their predictions' mean, variance and count."""
    rows, y = study.scheme.rows, study.data.y
    units = np.arange(len(rows)) if study.scheme.groups is None else study.scheme.groups[rows]

    def resamples() -> Any:
        for repeat in range(repeats):
            draws = counts(study.scheme.seed, repeat, units.max() + 1)[units]
            if draws.any() and not draws.all():
                yield np.repeat(rows, draws), rows[draws == 0]

    study.check_levels(resamples())
    sums = np.zeros((3, len(study.models), len(y)))
    for members, group in grouped(study.data, study.models):
        for fits in fit_folds(group, resamples()):
            held = fits.fold.pair[1]
            # Sums of residuals, unlike sums of predictions, keep their digits when y is far from zero.
            errors = group.loss.mean(fits.predictions(fits.fold.test)) - y[held]
            sums[:, np.array(members)[:, None], held] += [errors**0, errors, errors**2]
    rows = np.flatnonzero(sums[0, 0] > 1)
    if len(rows) < 2:
        raise ValueError("bias_variance needs at least 2 rows, or with groups at least 2 groups.")
    count, total, squares = sums[:, :, rows]
    return rows, y[rows] + total / count, np.maximum(squares - total**2 / count, 0) / (count - 1), count

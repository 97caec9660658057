"""Why a model errs: learning curves, and the split of its error into bias, variance and noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.fitting.metrics import mean_of
from jaxreg.fitting.posing import working
from jaxreg.inputs import arrays
from jaxreg.rows import collect
from jaxreg.selection import wording
from jaxreg.selection.scoring import predictions
from jaxreg.selection.study import Model, Study

_NEIGHBOURS = 2000  # Rows among which the nearest are sought.
_LESSONS = {
    "overfits": "The model overfits: its held-out error is well above its training error. More rows, fewer "
    "features or a stronger penalty should help.",
    "underfits": "The model underfits: rows that lie close together err alike, so it misses a pattern. More "
    "rows will not help; richer features or a weaker penalty should.",
    "good": "The model fits well: its training and held-out errors have met, and its residuals show no pattern.",
}
_REASONS = {"underfits": "the extra error is mostly bias", "overfits": "the extra error is mostly variance"}


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve:
    """The result of `learning_curve`. Each array has one entry per size."""

    sizes: np.ndarray
    training: np.ndarray
    validation: np.ndarray
    stderr: np.ndarray
    metric: str
    verdict: str
    """At the largest size: "underfits", "overfits" or "good"."""

    @property
    def statement(self) -> str:
        """The verdict in plain words."""
        return _LESSONS[self.verdict]

    def plot(self, ax: Any = None) -> Any:
        """Draw both scores against the number of rows, and return the axes. Needs matplotlib."""
        from jaxreg.plots.selection import learning_curve

        return learning_curve(self, ax)

    def __repr__(self) -> str:
        columns = {"rows": self.sizes, f"training {self.metric}": self.training}
        return f"{wording.table(columns | {f'held-out {self.metric}': self.validation, '±': self.stderr})}\n{self.statement}"


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance:
    """The result of `bias_variance`. Each list or array has one entry per candidate."""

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
        return [wording.label(candidate) for candidate in self.candidates]

    @property
    def statement(self) -> str:
        """The verdicts in plain words."""
        if len(self.verdicts) > 1:
            return wording.statement(self.labels, self.verdicts, self.best_index, _REASONS)
        verdict = self.verdicts[0]
        return (
            f"The model {verdict}: {_REASONS[verdict]}."
            if verdict in _REASONS
            else "The error is mostly noise."
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the three parts and their sum by candidate, and return the axes. Needs matplotlib."""
        from jaxreg.plots.selection import bias_variance

        return bias_variance(self, ax)

    def __repr__(self) -> str:
        columns = {"candidate": self.labels, "bias²": self.bias_squared, "variance": self.variance}
        columns |= {"noise": [self.noise] * len(self.labels), "error": self.error, "verdict": self.verdicts}
        return f"{wording.table(columns)}\n{self.statement}"


def learning_curve(X: Any, y: Any, sizes: Any = None, folds: Any = 5, **keywords: Any) -> LearningCurve:
    """Training and held-out scores as the training rows grow, and whether the model underfits or overfits.

    `sizes` are numbers of rows, or shares of a fold's training rows; by default eight, up to all of them. The
    other arguments are as in `cross_validate`.

    >>> x = np.linspace(-1, 1, 200)
    >>> y = x**2 + 0.05 * np.random.default_rng(0).standard_normal(200)
    >>> learning_curve(x, y).verdict, learning_curve(x, y, degree=2).verdict
    ('underfits', 'good')
    """
    study, _, (model,) = Study.of(X, y, folds=folds, **keywords).among([{}])
    scheme, rng = study.scheme, np.random.default_rng(study.scheme.seed)
    pairs = [
        (_interleaved(rng.permutation(train), scheme.classes), test)
        for train, test in scheme.pairs(study.data)
    ]
    counts = _counts(sizes, min(len(train) for train, _ in pairs), model.expand(study.data).rows.n_columns)
    with working(study.data.rows.n_columns, study.progress):
        found = [study.estimate([model], [(np.sort(a[:count]), b) for a, b in pairs]) for count in counts]
        pattern = _missed_pattern(study, model)
    mean, stderr, training = (np.concatenate([each[i] for each in found]) for i in (0, 1, 3))
    held, own = study.errors(np.array([mean[-1], training[-1]]))
    # Both faults are measured as shares of the error, and the larger one names the verdict.
    gap = 1 - own / held if own >= 0 and held > 0 else (held - own) / (abs(held) + abs(own) or 1)
    exact = pattern is None
    verdict = (
        "good" if exact or max(gap - 0.15, pattern) <= 0 else "overfits" if gap > pattern else "underfits"
    )
    return LearningCurve(counts, training, mean, stderr, study.metric_name, verdict)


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
    if not isinstance(repeats, int | np.integer) or repeats < 10:
        raise ValueError(f"repeats must be a whole number, at least 10, not {repeats!r}.")
    study, choices, models = Study.of(X, y, **keywords).among([{}] if candidates is None else candidates)
    data = study.data
    with working(data.rows.n_columns, study.progress):
        rows, mean, variance, count = _out_of_bag(study, models, repeats)
    weights, y = None if data.weights is None else data.weights[rows], data.y[rows]

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=-1, weights=weights)

    if truth is None:
        chosen, nearest = _neighbours(study, rows)
        residuals = y - mean
        apart = (residuals[:, chosen] - residuals[:, nearest]) ** 2 / 2
        noise = min(
            np.average(apart, 1, None if weights is None else weights[chosen]).min(),
            average(residuals**2).min(),
        )
        bias = average(residuals**2) - noise
    else:
        truth = arrays.vector("truth", data.column(truth), len(data.y))[rows]
        noise, bias = average((y - truth) ** 2), average((mean - truth) ** 2)
    # The mean of finitely many fits still varies, and that is no bias.
    bias, variance = np.maximum(bias - average(variance / count), 0), average(variance)
    best, rounding = int(np.argmin(bias + variance)), 1e-20 * average(y**2)
    if len(models) > 1:
        fine = bias + variance <= 1.1 * (bias + variance)[best] + 0.1 * noise + rounding
        biased = bias - bias[best] > variance - variance[best]
    else:
        fine, biased = bias + variance <= 0.25 * noise + rounding, bias > variance
    verdicts = np.where(fine, "good", np.where(biased, "underfits", "overfits")).tolist()
    return BiasVariance(choices, bias, variance, float(noise), best, verdicts)


def _out_of_bag(study: Study, models: list[Model], repeats: int) -> tuple[np.ndarray, ...]:
    """The rows left out at least twice; by model, their predictions' mean and variance; and how many each has."""
    rows, y = study.scheme.rows, study.data.y
    units = np.arange(len(rows)) if study.scheme.groups is None else study.scheme.groups[rows]

    def resamples() -> Any:
        rng, size = np.random.default_rng(study.scheme.seed), units.max() + 1
        for _ in range(repeats):
            draws = np.bincount(rng.integers(size, size=size), minlength=size)[units]
            if draws.any() and not draws.all():
                yield np.repeat(rows, draws), rows[draws == 0]

    sums = np.zeros((3, len(models), len(y)))
    for members, sweep in study.sweeps(models):
        for fold, params, _ in sweep.run(resamples()):
            held = fold.test[0].positions
            # Sums of residuals, unlike sums of predictions, keep their digits when y is far from zero.
            misses = mean_of(sweep.loss, predictions(fold.test, params)) - y[held]
            sums[np.ix_(range(3), members, held)] += [misses**0, misses, misses**2]
    rows = np.flatnonzero(sums[0, 0] > 1)
    if len(rows) < 2:
        raise ValueError("bias_variance needs at least 2 rows, or with groups at least 2 groups.")
    count, total, squares = sums[:, :, rows]
    return rows, y[rows] + total / count, np.maximum(squares - total**2 / count, 0) / (count - 1), count


def _missed_pattern(study: Study, model: Model) -> float | None:
    """The share of the residuals' variance that neighbours have in common; 0 within chance, None if no error."""
    ((_, sweep),), rows = study.sweeps([model]), study.scheme.rows
    ((fold, params, _),), y = sweep.run([(rows, rows[:0])]), study.data.y[rows]
    residuals = y - mean_of(sweep.loss, predictions(fold.train, params)[0])
    if residuals.std() <= 1e-12 * np.abs(y).max() and len(rows) > 2 * params.shape[1]:
        return None
    chosen, nearest = _neighbours(study, rows)
    residuals -= residuals[chosen].mean()
    products, size = residuals[chosen] * residuals[nearest], np.mean(residuals[chosen] ** 2)
    # Many rows are each other's nearest, so their products count twice.
    clear = products.mean() > max(2.5 * products.std() * np.sqrt(2 / len(chosen)), 0.05 * size)
    return float(products.mean() / size) if clear else 0.0


def _neighbours(study: Study, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some indices into `rows`, and for each the nearest other one, by the standardised columns as given."""
    rng = np.random.default_rng(study.scheme.seed)
    chosen = rng.permutation(len(rows))[:_NEIGHBOURS]
    x = collect(study.data.take(rows[chosen], like=study.data.encoder).rows).x
    z = (x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
    # The jitter breaks ties, or all equal rows would choose the same neighbour.
    distances = np.vecdot(z, z) - 2 * z @ z.T + 1e-9 * rng.random((len(z), len(z)))
    np.fill_diagonal(distances, np.inf)
    return chosen, chosen[distances.argmin(axis=1)]


def _interleaved(rows: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """The rows with one of each class first, so that no training set has a single class."""
    if classes is None:
        return rows
    first = np.unique(classes[rows], return_index=True)[1]
    return np.append(rows[first], np.delete(rows, first))


def _counts(sizes: Any, most: int, n_columns: int) -> np.ndarray:
    if sizes is None:
        fewest = min(max(most // 20, 2 * n_columns + 3), max(most // 2, 1))
        return np.unique(np.geomspace(fewest, most, 8).round().astype(int))
    wanted = np.ravel(arrays.numbers("sizes", sizes))
    counts = np.ceil(wanted * most) if wanted.dtype.kind == "f" and np.all(wanted <= 1) else wanted
    if not counts.size or not np.all((counts >= 1) & (counts <= most) & (counts == np.round(counts))):
        raise ValueError(f"sizes must be shares up to 1, or whole numbers from 1 to {most}, not {sizes!r}.")
    return np.unique(counts.astype(int))

"""Learning curves: the errors as rows are added, and what they say of the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.inputs import arrays
from jaxreg.rows.workspace import working
from jaxreg.selection import wording
from jaxreg.selection.fold_fits import fit_all_rows
from jaxreg.selection.models import grouped
from jaxreg.selection.neighbours import neighbours
from jaxreg.selection.study import Study

_USUAL_GAP = 0.15  # The share by which training error may be below held-out error.
_LESSONS = {
    "overfits": "The model overfits: its held-out error is well above its training error. More rows, fewer "
    "features or a stronger penalty should help.",
    "underfits": "The model underfits: rows that lie close together err alike, so it misses a pattern. More "
    "rows will not help; richer features or a weaker penalty should.",
    "good": "The model fits well: its two errors are close, and its residuals show no pattern.",
}


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve:
    """The result of `learning_curve`. Each array has one entry for each of `sizes`, the rows fitted.

    `training` and `validation` are the mean scores in `metric`, and `stderr` is that of the latter.

    >>> learning_curve(range(20), range(20), sizes=[0.5, 1.0]).sizes
    array([ 8, 16])
    """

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
        """Draw both scores against the number of rows, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = learning_curve(range(20), range(20))
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_xlabel()
        'training rows'
        """
        from jaxreg.plots.selection import learning_curve

        return learning_curve(self, ax)

    def __repr__(self) -> str:
        columns = {"rows": self.sizes, f"training {self.metric}": self.training}
        columns |= {f"held-out {self.metric}": self.validation, "±": self.stderr}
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
    study = Study.of(X, y, folds=folds, **keywords)
    scheme, rng = study.scheme, np.random.default_rng(study.scheme.seed)
    pairs = [
        (_interleaved(rng.permutation(train), scheme.classes), test)
        for train, test in scheme.pairs(study.data)
    ]
    study.check_levels(pairs)
    n_coefs = study.models[0].expand(study.data).rows.n_columns * len(study.data.classes or [0])
    counts = _counts(sizes, min(len(train) for train, _ in pairs), n_coefs)
    with working(study.data.rows.n_columns, study.progress):
        found = [study.estimate([(np.sort(a[:count]), b) for a, b in pairs]) for count in counts]
        pattern = _missed_pattern(study)
    mean, stderr, training = (np.concatenate([each[i] for each in found]) for i in (0, 1, 3))
    last = found[-1]
    held, own = study.errors(np.append(last.mean - last.saturated, last.training - last.saturated_training))
    # Both faults are measured as shares of the error, and the larger one names the verdict.
    gap = 1 - own / held if own >= 0 and held > 0 else (held - own) / (abs(held) + abs(own) or 1)
    if pattern is None or max(gap - _USUAL_GAP, pattern) <= 0:
        verdict = "good"
    else:
        verdict = "overfits" if gap > pattern else "underfits"
    return LearningCurve(counts, training, mean, stderr, study.metric_name, verdict)


def _missed_pattern(study: Study) -> float | None:
    """The share of the residuals' variance that neighbours share: 0 within chance, None for an exact fit."""
    ((_, group),), rows = grouped(study.data, study.models), study.scheme.rows
    whole, y = fit_all_rows(group, rows), study.data.y[rows]
    (linear,) = whole.predictions(whole.fold.train)
    # A vector loss's slopes are its residuals, up to their sign.
    residuals = group.loss.slopes_at(linear.T, y).T if group.loss.is_vector else y - group.loss.mean(linear)
    if residuals.std() <= 1e-12 * np.abs(y).max() and len(rows) > 2 * whole.params[0].size:
        return None
    chosen, nearest = neighbours(study, rows)
    residuals = (residuals - residuals[chosen].mean(axis=0)).reshape(len(rows), -1)
    products, size = (residuals[chosen] * residuals[nearest]).mean(axis=1), np.mean(residuals[chosen] ** 2)
    # Many rows are each other's nearest, so their products count twice.
    clear = products.mean() > max(2.5 * products.std() * np.sqrt(2 / len(chosen)), 0.05 * size)
    return float(products.mean() / size) if clear else 0.0


def _interleaved(rows: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """The rows with one of each class first, so that no training set has a single class."""
    if classes is None:
        return rows
    first = np.unique(classes[rows], return_index=True)[1]
    return np.append(rows[first], np.delete(rows, first))


def _counts(sizes: Any, most: int, n_coefs: int) -> np.ndarray:
    if sizes is None:
        fewest = min(max(most // 20, 2 * n_coefs + 3), max(most // 2, 1))
        return np.unique(np.geomspace(fewest, most, 8).round().astype(int))
    wanted = np.ravel(arrays.numbers("sizes", sizes))
    counts = np.ceil(wanted * most) if wanted.dtype.kind == "f" and np.all(wanted <= 1) else wanted
    if not counts.size or not np.all((counts >= 1) & (counts <= most) & (counts == np.round(counts))):
        raise ValueError(f"sizes must be shares up to 1, or whole numbers from 1 to {most}, not {sizes!r}.")
    return np.unique(counts.astype(int))

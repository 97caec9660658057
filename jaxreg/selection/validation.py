"""Score one model, or compare candidates, on rows that they were not fitted to."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.fitting.linear.fit import fit_data
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.rows.workspace import working
from jaxreg.selection import wording
from jaxreg.selection.splits import Pair, split_rows
from jaxreg.selection.study import Study

_REASONS = {
    "underfits": "worse than the best on training and held-out rows alike",
    "overfits": "better than the best on training rows, but worse on held-out rows",
}


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`: the `mean` held-out score in `metric`, with its `stderr`.

    >>> cross_validate([0, 1, 2], [0, 1, 4], folds="loo")
    CrossValidation(3 folds: held-out mse 3 ± 0.82, training 0.222222)
    """

    mean: float
    stderr: float
    scores: np.ndarray
    """One per fold. In leave-one-out, each row's error: for "rmse" and "r2", the squared one."""
    training: float
    """The mean score on the rows that were fitted."""
    metric: str

    def __repr__(self) -> str:
        held = f"held-out {self.metric} {self.mean:.6g} ± {self.stderr:.2g}"
        return f"CrossValidation({len(self.scores)} folds: {held}, training {self.training:.6g})"


@dataclass(frozen=True, eq=False, repr=False)
class ValidationCurve:
    """The result of `validation_curve`. Each list or array has one entry for each of the `candidates`.

    `training` and `validation` are the mean scores in `metric`, and the latter is best at `best_index`.

    >>> validation_curve(range(10), range(10), {"degree": [0, 1]}).labels
    ['degree 0', 'degree 1']
    """

    candidates: list[dict[str, Any]]
    training: np.ndarray
    validation: np.ndarray
    stderr: np.ndarray
    """Of `validation`; zero for a single validation set."""
    metric: str
    best_index: int
    verdicts: list[str]
    """Each is "underfits", "overfits" or, where it is about as good as the best, "good"."""

    @property
    def labels(self) -> list[str]:
        """Each candidate in a few words."""
        return [wording.label(candidate) for candidate in self.candidates]

    @property
    def statement(self) -> str:
        """The verdicts in plain words."""
        return wording.statement(self.labels, self.verdicts, self.best_index, _REASONS)

    def plot(self, ax: Any = None) -> Any:
        """Draw both scores by candidate, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = validation_curve(range(10), range(10), {"degree": [0, 1]})
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_xlabel()
        'degree'
        """
        from jaxreg.plots.selection import validation_curve

        return validation_curve(self, ax)

    def __repr__(self) -> str:
        columns = {"candidate": self.labels, f"training {self.metric}": self.training}
        columns |= {f"held-out {self.metric}": self.validation, "±": self.stderr, "verdict": self.verdicts}
        return f"{wording.table(columns)}\n{self.statement}"


@dataclass(frozen=True, eq=False, repr=False)
class Search:
    """The result of `search`.

    >>> len(search(range(10), range(10), {"degree": [0, 1]}).test_rows)
    2
    """

    choice: dict[str, Any]
    """The winning candidate."""
    best: Fit | Any
    """The winner, refitted to the training and validation rows."""
    test_score: float | None
    """Its score on the test rows, which nothing else has seen; None with `test=0`."""
    test_rows: np.ndarray
    """Their positions among the rows as they were passed."""
    curve: ValidationCurve
    """Every candidate's scores, from which the choice was made."""

    def plot(self, ax: Any = None) -> Any:
        """Draw the validation curve, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = search(range(10), range(10), {"degree": [0, 1]})
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_ylabel()
        'mse'
        """
        return self.curve.plot(ax)

    def __repr__(self) -> str:
        if self.test_score is None:
            return repr(self.curve)
        result = f"its {self.curve.metric} on {len(self.test_rows):,} test rows is {self.test_score:.6g}"
        return f"{self.curve}\nRefitted to {self.best.n_rows:,} rows, {result}."


def cross_validate(X: Any, y: Any, folds: Any = 5, **keywords: Any) -> CrossValidation:
    """Score a model on each fold's held-out rows, having fitted it to the fold's training rows alone.

    Args:
        X: As in `fit`: an array, a frame, or a formula with the frame as `y`.
        y: The targets.
        folds: How many, shuffled by `seed` and, for classes, stratified; or "loo" for leave-one-out;
            or a list of `(train, held_out)` row positions; or a scikit-learn splitter.

    Keywords:
        metric: "mse", "rmse", "mae", "r2", "loss" or a function `(y, predicted)`; under a loss of several
            predictors, "loss", "accuracy" or a function.
            By default "mse" for squared loss, "mae" where a threshold is estimated, and otherwise "loss".
        groups: A label per row, or a column's name. No fold parts a group.
        times: A time per row, or a column's name. Each fold trains on the past.
        seed: Decides the shuffle.
        degree: Short for `features=features.polynomial(degree)`.
        loss, penalty, features, bounds, constraints, solver: As in `fit`.
        weights, offset, intercept, missing, progress: Likewise.
        frequencies: The rows are repeated so often, and the folds part those cases.

    >>> cross_validate([1, 2, 3, 4], [1, 2, 3, 8], folds=[([0, 1, 2], [3])], metric="mae").scores.round(9)
    array([4.])
    """
    study = Study.of(X, y, folds=folds, **keywords)
    with working(study.data.rows.n_columns, study.progress):
        mean, stderr, scores, training, _, _ = study.estimate()
    return CrossValidation(mean.item(), stderr.item(), scores[:, 0], training.item(), study.metric_name)


def leave_one_out(X: Any, y: Any, **keywords: Any) -> CrossValidation:
    """`cross_validate` with every row as its own fold. Least squares and ridge need no refits for it.

    >>> leave_one_out([0, 1, 2], [0, 1, 4]).scores.round(9)
    array([4., 1., 4.])
    """
    return cross_validate(X, y, folds="loo", **keywords)


def validation_curve(X: Any, y: Any, candidates: Any, folds: Any = 5, **keywords: Any) -> ValidationCurve:
    """Each candidate's training and held-out score on the same folds, and which underfit or overfit.

    `candidates` is as in `search`, and the other arguments as in `cross_validate`.

    >>> x = np.linspace(-1, 1, 40)
    >>> y = x**2 + 0.05 * np.random.default_rng(0).standard_normal(40)
    >>> validation_curve(x, y, {"degree": [1, 2, 15]}).verdicts
    ['underfits', 'good', 'overfits']
    """
    return _curve(Study.of(X, y, candidates, folds=folds, **keywords), None)


def search(
    X: Any,
    y: Any,
    candidates: Any,
    folds: Any = 5,
    *,
    test: float = 0.2,
    validation: float = 0.0,
    **keywords: Any,
) -> Search:
    """Set test rows aside, choose a candidate on the others, refit it to all of those, and test it once.

    Args:
        X: As in `fit`.
        y: The targets.
        candidates: Lists to combine in every way, as in `{"degree": [1, 2], "penalty": [None, l2(0.1)]}`, or
            a list of single choices. They may set degree, features, loss, penalty, bounds, constraints
            and solver.
        folds: As in `cross_validate`, whose other keywords apply too.
        test: The share or number of rows to test on; 0 for none. They respect `groups`, and with `times`
            are the latest.
        validation: A share or number of rows to choose on, in place of folds.

    >>> x = np.linspace(-1, 1, 100)
    >>> found = search(x, x**3 + 0.01 * np.cos(999 * x), {"degree": [1, 2, 3]})
    >>> found.choice, found.best.n_rows, found.test_score < 1e-4
    ({'degree': 3}, 80, True)
    """
    study = Study.of(X, y, candidates, folds=folds, **keywords)
    rows, *held = _set_aside(study, test, validation)
    pairs = [(rows, held[0])] if validation else None
    for held_out in held:
        study.check_levels([(rows, held_out)])
    rows, test_rows = np.union1d(rows, held[0]) if validation else rows, held[-1] if test else rows[:0]
    curve = _curve(replace(study, scheme=replace(study.scheme, rows=rows)), pairs)

    winner = study.models[curve.best_index]
    data = winner.expand(study.data)
    keys = {name: getattr(winner, name) for name in ("loss", "penalty", "bounds", "solver")}
    best = fit_data(data.take(rows) if test else data, progress=study.progress, **keys)
    score = None
    if test and best.encoder.null_direction is None:
        score = best.score_data(data.take(test_rows, like=best.encoder), study.metric)
    elif test:
        # A rare level may occur in the test rows alone. The fit would refuse it, where a fold does not.
        with working(data.rows.n_columns, study.progress):
            score = replace(study, models=[winner]).estimate([(rows, test_rows)]).mean.item()
    positions = test_rows if data.kept is None else data.kept[test_rows]
    return Search(study.choices[curve.best_index], best, score, positions, curve)


def _set_aside(study: Study, test: float, validation: float) -> list[np.ndarray]:
    """The training rows, then the validation and the test rows where there are any."""
    scheme, rows = study.scheme, study.scheme.rows
    if not (test or validation):
        return [rows]
    ordered = scheme.times is not None
    if scheme.times is not None:
        rows = rows[np.argsort(scheme.times[rows], kind="stable")]
    together = scheme.times if ordered else scheme.groups
    groups = None if together is None else together[rows]
    classes = scheme.classes[rows] if scheme.classes is not None and groups is None else None
    last, middle = (test, validation) if test else (validation, 0)
    sets = split_rows(len(rows), last, middle, scheme.seed, not ordered, groups, classes)
    return [np.sort(rows[each]) for each in sets]


def _curve(study: Study, pairs: list[Pair] | None) -> ValidationCurve:
    with working(study.data.rows.n_columns, study.progress):
        mean, stderr, _, training, saturated, saturated_training = study.estimate(pairs)
    held, own = study.errors(mean - saturated), study.errors(training - saturated_training)
    # Scores that differ by rounding alone are ties, and the earlier candidate takes them.
    rounding = 1e-12 * abs(held.min()) + 1e-13 * abs(own[np.isfinite(own)]).max(initial=0)
    best = int(np.argmax(held <= held.min() + rounding))
    fine = held <= held[best] + max(np.nan_to_num(stderr[best]), 0.01 * abs(held[best]), rounding)
    verdicts = np.where(fine, "good", np.where(own > own[best], "underfits", "overfits")).tolist()
    return ValidationCurve(study.choices, training, mean, stderr, study.metric_name, best, verdicts)

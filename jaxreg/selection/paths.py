"""`path`: a penalty's strengths from strong to weak, and the best of them by cross-validation."""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg import penalties
from jaxreg.errors import warn
from jaxreg.features.basis import Conversion
from jaxreg.fitting.fit import fit_data, fit_problem
from jaxreg.fitting.result import Fit
from jaxreg.fitting.setup import set_up
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.rows.workspace import working
from jaxreg.selection.estimates import Estimate, over_folds, over_rows
from jaxreg.selection.fold_fits import fit_all_rows, fit_folds, start_at
from jaxreg.selection.grid import default_strengths
from jaxreg.selection.models import ModelGroup
from jaxreg.selection.scoring import FoldFits
from jaxreg.selection.splits import Pair
from jaxreg.selection.study import MAX_MODELS, Study


class GridEdgeWarning(UserWarning):
    """The best strength is the weakest or the strongest that was given, so a better one may lie beyond.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = path(range(10), range(10), strengths=[1, 2])
    >>> caught[0].category.__name__
    'GridEdgeWarning'
    """


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """The result of `path`. Each array has one entry, or row, for each of `strengths`.

    `best` is the fit to all rows at `best_strength`, which has the best score, and `one_se` is the fit at
    `one_se_strength`.

    >>> path(range(10), range(10), strengths=2).coefs.round(3)
    array([[0.],
           [1.]])
    """

    strengths: np.ndarray
    coefs: np.ndarray
    """Fitted to all rows. Under a loss of several predictors, a second axis runs over `best.classes`."""
    intercepts: np.ndarray
    """Zeros where none was fitted."""
    names: tuple[str, ...]
    """Of the last axis of `coefs`."""
    cv_error: np.ndarray
    """The mean of the folds' scores, in `metric`."""
    cv_stderr: np.ndarray
    """Its standard error."""
    metric: str
    """The score's name."""
    best_strength: float
    best: Fit | Any
    one_se_strength: float
    """The strongest whose score is within one standard error of the best."""
    one_se: Fit | Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the held-out score against the strength, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = path(range(10), range(10), strengths=3)
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_ylabel()
        'mse'
        """
        from jaxreg.plots.selection import path_scores

        return path_scores(self, ax)

    def plot_coefs(self, ax: Any = None) -> Any:
        """Draw each coefficient against the strength, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> found = path(range(10), range(10), strengths=3)
        >>> found.plot_coefs(matplotlib.figure.Figure().subplots()).get_xlabel()
        'strength'
        """
        from jaxreg.plots.selection import path_coefs

        return path_coefs(self, ax)

    def __repr__(self) -> str:
        def line(title: str, strength: float, fit: Fit) -> str:
            score = self.cv_error[np.argmax(self.strengths == strength)]
            used = f"{np.count_nonzero(fit.coef)} of {fit.coef.size} coefficients not zero"
            return f"{title} strength {strength:.4g}, held-out {self.metric} {score:.6g}, {used}"

        ends = f"{self.strengths.max():.4g} to {self.strengths.min():.4g}"
        best, simple = (
            line("best:  ", self.best_strength, self.best),
            line("one_se:", self.one_se_strength, self.one_se),
        )
        return f"Path of {len(self.strengths)} strengths, from {ends}\n{best}\n{simple}"


def path(
    X: Any, y: Any, penalty: Any = penalties.l1, strengths: Any = None, folds: Any = 5, **keywords: Any
) -> Path:
    """Fit every strength of a penalty, each started from the last, and choose one by cross-validation.

    Args:
        X: As in `fit`: an array, a frame, or a formula with the frame as `y`.
        y: The targets.
        penalty: A function from a strength to a penalty, such as `penalties.l2`, or a penalty for the
            strengths to multiply, such as `penalties.elastic_net(1, 0.9, standardize=True)`.
        strengths: The strengths, or how many. By default 50 to 100, from the empty model to nearly the
            unpenalised one. A penalty of your own needs a list.
        folds: As in `cross_validate`, whose other keywords apply too.

    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 6))
    >>> found = path(X, 3 * X[:, 0] + rng.standard_normal(200))
    >>> found.coefs.shape, found.one_se.coef.round().astype(int)
    ((50, 6), array([3, 0, 0, 0, 0, 0]))
    """
    at_one = penalty(1.0) if callable(penalty) and not isinstance(penalty, Penalty) else penalty
    if not isinstance(at_one, Penalty):
        raise TypeError(f"penalty must be a Penalty, or a function such as penalties.l1, not {penalty!r}.")
    at = penalty.scaled if penalty is at_one else penalty
    study = Study.of(X, y, folds=folds, penalty=at_one, **keywords)
    (model,), scheme = study.models, study.scheme
    data = model.expand(study.data)
    given = strengths is not None and not isinstance(strengths, int | np.integer)
    if not given and strengths is not None and strengths < 2:
        raise ValueError(f"strengths must be a list, or a count of at least 2, not {strengths!r}.")
    if (operator.length_hint(strengths) if given else strengths or 0) > MAX_MODELS:
        raise ValueError(f"A path has at most {MAX_MODELS:,} strengths. A hundred are usually enough.")
    pairs = [] if scheme.leaves_one_out else scheme.pairs(data)
    with working(data.rows.n_columns, study.progress):
        unit = set_up(data, model.loss, at_one, model.bounds, data.intercept)
        if not (given or unit.penalty.piecewise_linear):
            name = type(at_one).__name__
            raise ValueError(f"Pass a list of strengths for {name}: only l1 and l2 penalties have defaults.")
        grid = _checked(strengths) if given else default_strengths(unit, data.encoder.names, strengths)
        order = np.argsort(-grid, kind="stable")
        group = ModelGroup(data, unit.loss, list(map(at, grid[order])), model.bounds, model.solver)
        if penalty is at_one or penalty in (penalties.l1, penalties.l2, penalties.elastic_net):
            group = replace(group, factors=grid[order])
        group = group.in_ridge_basis()
        estimate, whole = _estimated(group, pairs, scheme.rows, study.metric)
        errors = study.errors(estimate.mean)
        best = int(np.argmin(errors))
        simple = min(best, int(np.argmax(errors <= errors[best] + np.nan_to_num(estimate.stderr[best]))))
        fits = {j: _finished(group, j, whole, data, unit.columns) for j in dict.fromkeys((best, simple))}
        params = _reported(whole)

    ranked, back = grid[order], np.argsort(order)
    if given and ranked[0] > ranked[-1] and ranked[best] in (ranked[0], ranked[-1]) and ranked[best] > 0:
        side = "strongest" if best == 0 else "weakest"
        message = f"The best strength, {ranked[best]:.4g}, is the {side} given, at the edge of the grid."
        warn(f"{message} Extend the grid, or leave strengths out.", GridEdgeWarning)
    return Path(
        grid,
        params[back, ..., 1:],
        params[back, ..., 0],
        data.encoder.names,
        estimate.mean[back],
        estimate.stderr[back],
        study.metric_name,
        float(ranked[best]),
        fits[best],
        float(ranked[simple]),
        fits[simple],
    )


def _estimated(
    group: ModelGroup, pairs: list[Pair], rows: np.ndarray, metric: Any
) -> tuple[Estimate, FoldFits]:
    """The held-out scores, by leaving one out if there are no `pairs`, and the fits to all rows."""
    if not pairs:
        whole = fit_all_rows(group, rows)
        return over_rows(group, whole, metric), whole
    # In one run, the fit to all rows shares the folds' passes.
    fits = fit_folds(group, [*pairs, (rows, rows[:0])])
    estimate = over_folds(itertools.islice(fits, len(pairs)), metric, training=False)
    (whole,) = fits
    return estimate, whole


def _finished(group: ModelGroup, j: int, whole: FoldFits, data: Data, columns: Columns) -> Fit:
    """One strength as a `Fit`. Plain `columns` need no new first pass, and start from the answer."""
    loss, penalty, bounds, solver = group.loss, group.penalties[j], group.bounds, group.solver
    if data.encoder.expansion is not None:
        return fit_data(data, loss=loss, penalty=penalty, bounds=bounds, solver=solver, progress=False)
    problem = LinearProblem.of(columns, loss, penalty, bounds, data.naming)
    start = start_at(problem, whole.params[j, ..., not data.intercept :])
    return fit_problem(data, problem, solver, None if loss.family.convex is False else start)


def _reported(whole: FoldFits) -> np.ndarray:
    """The parameters of the columns that the names show."""
    data, params = whole.fold.source, whole.params.copy()
    own = params[..., not data.intercept :]
    if data.encoder.expansion is not None and data.encoder.is_conditioned:
        own[:] = own @ Conversion(data.encoder.expansion, data.intercept).matrix.T
    for j, fit in whole.separate.items():
        own[j] = fit.params
    return params


def _checked(strengths: Any) -> np.ndarray:
    grid = np.array(arrays.numbers("strengths", strengths), np.float64, ndmin=1)
    if grid.ndim != 1 or not grid.size or not np.all(np.isfinite(grid) & (grid >= 0)):
        raise ValueError(f"strengths must be a list of finite numbers, none negative, not {strengths!r}.")
    return grid

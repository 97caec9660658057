"""`path`: a penalty's strengths from strong to weak, and the best of them by cross-validation."""

import itertools
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg import penalties
from jaxreg.errors import warn
from jaxreg.features.basis import Conversion
from jaxreg.fitting.linear.fit import fit_data, fit_problem
from jaxreg.fitting.linear.setup import set_up
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.rows.workspace import working
from jaxreg.selection.estimates import Estimate, over_folds, over_rows
from jaxreg.selection.families import PenaltyFamily, without_constraints
from jaxreg.selection.fold_fits import fit_all_rows, fit_folds, fit_while_minima_exist, start_at
from jaxreg.selection.grid import default_strengths
from jaxreg.selection.models import Model, ModelGroup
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
    `one_se_strength`. With `folds=None` nothing is held out, and the fields from `cv_error` on are None.

    >>> path(range(10), range(10), strengths=2).coefs.round(3)
    array([[0.],
           [1.]])
    """

    strengths: np.ndarray
    coefs: np.ndarray
    """Fitted to all rows. Under a loss of several predictors, a second axis runs over `classes`."""
    intercepts: np.ndarray
    """Zeros where none was fitted. For a `DistributionalFit`, a column for each of `params` not in `coef`."""
    names: tuple[str, ...]
    """Of the last axis of `coefs`."""
    classes: tuple[Any, ...] = field(default=(), kw_only=True)
    """Under a loss of several predictors, their labels."""
    cv_error: np.ndarray | Any = None
    """The mean of the folds' scores, in `metric`."""
    cv_stderr: np.ndarray | Any = None
    """Its standard error."""
    metric: str | Any = None
    """The score's name."""
    best_strength: float | Any = None
    best: Fit | Any = None
    one_se_strength: float | Any = None
    """The strongest whose score is within one standard error of the best."""
    one_se: Fit | Any = None

    def plot(self, ax: Any = None) -> Any:
        """Draw the held-out score against the strength, and return the axes. Needs matplotlib.

        A path without folds has no scores, and draws its coefficients.

        >>> import matplotlib.figure
        >>> found = path(range(10), range(10), strengths=3)
        >>> found.plot(matplotlib.figure.Figure().subplots()).get_ylabel()
        'mse'
        """
        from jaxreg.plots.selection import path_scores

        return self.plot_coefs(ax) if self.cv_error is None else path_scores(self, ax)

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
        title = f"Path of {len(self.strengths)} strengths, from {ends}"
        if self.cv_error is None:
            ordered = self.coefs[[self.strengths.argmax(), self.strengths.argmin()]]
            first, last = map(np.count_nonzero, ordered)
            return f"{title}\n{first} to {last} of {ordered[0].size} coefficients not zero; no folds"
        best, simple = (
            line("best:  ", self.best_strength, self.best),
            line("one_se:", self.one_se_strength, self.one_se),
        )
        return f"{title}\n{best}\n{simple}"


def path(
    X: Any, y: Any, penalty: Any = penalties.l1, strengths: Any = None, folds: Any = 5, **keywords: Any
) -> Path:
    """Fit every strength of a penalty, each started from the last, and choose one by cross-validation.

    Args:
        X: As in `fit`: an array, a frame, or a formula with the frame as `y`.
        y: The targets.
        penalty: A function from a strength to a penalty, such as `penalties.l2`, or a penalty whose own
            strengths are multiplied, such as `penalties.elastic_net(1, 0.9, standardize=True)`. Under one
            that is not convex, such as MCP, each fit is the local minimum that is reached from the last.
        strengths: The strengths, or how many. By default 50 to 100, from the empty model to nearly the
            unpenalised one.
        folds: As in `cross_validate`, whose other keywords apply too. None fits the path alone.

    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 6))
    >>> found = path(X, 3 * X[:, 0] + rng.standard_normal(200))
    >>> found.coefs.shape, found.one_se.coef.round().astype(int)
    ((50, 6), array([3, 0, 0, 0, 0, 0]))
    >>> path([-1, 1], [-2, 2], strengths=[1.5, 1], folds=None).coefs.round(9)
    array([[0.5],
           [1. ]])
    """
    family = PenaltyFamily.of(penalty, keywords.pop("constraints", None))
    study = Study.of(X, y, folds=folds, penalty=family.at(1.0), **keywords)
    (model,), scheme = study.models, study.scheme
    data, given = model.expand(study.data), _given(strengths)
    pairs = [] if folds is None or scheme.leaves_one_out else scheme.pairs(data)
    with working(data.rows.n_columns, study.progress):
        unit = set_up(data, model.loss, model.penalty, model.bounds, data.intercept)
        grid = _default_grid(unit, data, model, family, strengths) if given is None else given
        ranked, whole = np.sort(grid)[::-1], None
        group = ModelGroup(data, unit.loss, list(map(family.at, ranked)), model.bounds, model.solver)
        group = replace(group, factors=ranked if family.is_proportional else None, is_path=True)
        group = group.in_ridge_basis()
        if given is None and not (unit.penalty.is_convex or unit.loss.family.attained):
            # A penalty that levels off lets the classes separate, and the path ends there.
            group, whole = fit_while_minima_exist(group, scheme.rows)
            grid = ranked = ranked[: len(group)]
        back = np.argsort(np.argsort(-grid, kind="stable"))
        if folds is None:
            return _uncompared(grid, back, group, whole or fit_all_rows(group, scheme.rows))
        estimate, whole = _estimated(group, pairs, scheme.rows, study.metric, whole)
        errors = study.errors(estimate.mean)
        best = int(np.argmin(errors))
        simple = min(best, int(np.argmax(errors <= errors[best] + np.nan_to_num(estimate.stderr[best]))))
        fits = {j: _finished(group, j, whole, data, unit.columns) for j in dict.fromkeys((best, simple))}
        found = _uncompared(grid, back, group, whole)
    if given is not None:
        _warn_at_edge(ranked, ranked[best])
    return replace(
        found,
        cv_error=estimate.mean[back],
        cv_stderr=estimate.stderr[back],
        metric=study.metric_name,
        best_strength=float(ranked[best]),
        best=fits[best],
        one_se_strength=float(ranked[simple]),
        one_se=fits[simple],
    )


def _given(strengths: Any) -> np.ndarray | None:
    """The user's own strengths, checked. None where they gave a count, or nothing."""
    if strengths is None:
        return None
    is_count = isinstance(strengths, int | np.integer)
    if (strengths if is_count else operator.length_hint(strengths)) > MAX_MODELS:
        raise ValueError(f"A path has at most {MAX_MODELS:,} strengths. A hundred are usually enough.")
    if is_count:
        if strengths < 2:
            raise ValueError(f"strengths must be a list, or a count of at least 2, not {strengths!r}.")
        return None
    grid = np.array(arrays.numbers("strengths", strengths), np.float64, ndmin=1)
    if grid.ndim != 1 or not grid.size or not np.all(np.isfinite(grid) & (grid >= 0)):
        raise ValueError(f"strengths must be a list of finite numbers, none negative, not {strengths!r}.")
    return grid


def _default_grid(
    unit: LinearProblem, data: Data, model: Model, family: PenaltyFamily, count: int | None
) -> np.ndarray:
    """`unit` is the problem at a strength of 1."""

    def under(penalty: Penalty) -> LinearProblem:
        return unit.of(unit.columns, unit.loss, penalty, model.bounds, data.naming)

    def problem_at(strength: float) -> LinearProblem:
        if family.is_proportional:  # A user's own penalty is then compiled only once.
            return replace(unit, penalty=unit.penalty.times(strength))
        return under(family.at(strength))

    free = under(without_constraints(family.at(1.0))) if unit.penalty.has_constraints else unit
    return default_strengths(free, problem_at, data.encoder.names, count)


def _warn_at_edge(ranked: np.ndarray, best: float) -> None:
    if ranked[0] > ranked[-1] and best in (ranked[0], ranked[-1]) and best > 0:
        side = "strongest" if best == ranked[0] else "weakest"
        message = f"The best strength, {best:.4g}, is the {side} given, at the edge of the grid."
        warn(f"{message} Extend the grid, or leave strengths out.", GridEdgeWarning)


def _uncompared(grid: np.ndarray, back: np.ndarray, group: ModelGroup, whole: FoldFits) -> Path:
    """The fits to all rows, without scores. `back` gives each strength's place in the group."""
    if group.loss.has_layout:
        first = whole.separate[0]
        flat, is_coef = np.array([whole.separate[j].params for j in back]), first.is_coef
        return Path(
            grid, flat[:, is_coef], flat[:, ~is_coef], tuple(itertools.compress(first.names, is_coef))
        )
    params, classes = _reported(whole), group.data.classes or ()
    if len(classes) != group.loss.n_predictors:
        classes = tuple(range(group.loss.n_predictors)) if group.loss.is_vector else ()
    return Path(grid, params[back, ..., 1:], params[back, ..., 0], group.data.encoder.names, classes=classes)


def _estimated(
    group: ModelGroup, pairs: list[Pair], rows: np.ndarray, metric: Any, whole: FoldFits | None
) -> tuple[Estimate, FoldFits]:
    """The held-out scores, by leaving one out if there are no `pairs`, and the fits to all rows."""
    if not pairs:
        whole = whole or fit_all_rows(group, rows)
        return over_rows(group, whole, metric), whole
    if whole is not None:
        return over_folds(fit_folds(group, pairs), metric, training=False), whole
    # In one run, the fit to all rows shares the folds' passes.
    fits = fit_folds(group, [*pairs, (rows, rows[:0])])
    estimate = over_folds(itertools.islice(fits, len(pairs)), metric, training=False)
    (whole,) = fits
    return estimate, whole


def _finished(group: ModelGroup, j: int, whole: FoldFits, data: Data, columns: Columns) -> Fit:
    """One strength as a `Fit`. Plain `columns` need no new first pass, and start from the answer."""
    loss, penalty, bounds, solver = group.loss, group.penalties[j], group.bounds, group.solver
    if loss.has_layout:
        own = whole.separate[j].params
        return fit_data(
            data, loss=loss, penalty=penalty, bounds=bounds, solver=solver, start=own, progress=False
        )
    problem = LinearProblem.of(columns, loss, penalty, bounds, data.naming)
    if data.encoder.expansion is not None:
        # Of several local minima, it must be the path's.
        params = None if problem.penalty.is_convex else _reported(whole)[j, ..., not data.intercept :]
        return fit_data(
            data, loss=loss, penalty=penalty, bounds=bounds, solver=solver, start=params, progress=False
        )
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

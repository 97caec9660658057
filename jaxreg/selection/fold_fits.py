"""Fit a group of models to every fold, by the route that shares the most work."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxreg import progress
from jaxreg.errors import ConvergenceWarning, NoMinimumError, listed, warn
from jaxreg.fitting.linear.fit import prepared, result_class
from jaxreg.fitting.linear.monomials import refitted_in_working_basis
from jaxreg.fitting.results.estimability import null_direction
from jaxreg.inputs.data import Data
from jaxreg.objectives import LinearProblem
from jaxreg.penalties import l2
from jaxreg.penalties.arguments import is_by_position
from jaxreg.penalties.l1_l2 import RESCUE_STRENGTH
from jaxreg.selection.folds import Fold, columns_of, fold_batches
from jaxreg.selection.levels import refuse_absent_class
from jaxreg.selection.models import CLEAR_CURVATURE, FEWEST_IN_PATH, ModelGroup
from jaxreg.selection.scoring import FoldFits
from jaxreg.selection.screened import screened_paths, suits_screening
from jaxreg.selection.splits import Pair
from jaxreg.solvers.base import Start, Status
from jaxreg.solvers.newton.gram_path import is_compressible, least_squares_points
from jaxreg.solvers.newton.lockstep import minimize_in_lockstep
from jaxreg.solvers.newton_step import default_tolerance
from jaxreg.solvers.pipeline import Minimum, find_minimum
from jaxreg.solvers.refinement.decimal_newton import is_doubtful

_GRAM_COLUMNS, _FEW_COLUMNS = 1000, 100  # Folds share Gram matrices up to the first, if they are not wide.

# Fits in lockstep...
_FEWEST_ROWS, _ROWS_PER_COLUMN = 2000, 20  # ...rely on good guesses, which need many rows.
_HESSIAN_CELLS = 2**26  # ...keep a Hessian each.
_MOST_INFLATION, _LEAST_RIDGE = 1e6, 1e-9  # ...need independent columns, or a ridge that sets them apart.

_FOLD_TOLERANCE = (
    1e-6  # In shared passes, for the fits of a fold. The last step, which is free, adds two digits.
)


def fit_folds(group: ModelGroup, pairs: Iterable[Pair]) -> Iterator[FoldFits]:
    """Fit the training rows of each pair. Call it inside `working`."""
    notices: dict[str, str] = {}
    done = 0
    with group.naming_bad_rows():
        for solvers in _started(group, pairs, notices):
            for solver in solvers:
                solver.finish()
                progress.report("folds", done := done + 1)
            yield from (solver.fits for solver in solvers)
    for message in notices.values():
        warn(message, ConvergenceWarning)


def fit_all_rows(group: ModelGroup, rows: np.ndarray) -> FoldFits:
    """The models on these rows, with none held out."""
    (fits,) = fit_folds(group, [(rows, rows[:0])])
    return fits


def fit_while_minima_exist(group: ModelGroup, rows: np.ndarray) -> tuple[ModelGroup, FoldFits]:
    """The models before the first that has no minimum on these rows, and their fits."""
    notices: dict[str, str] = {}
    ((solver,),) = _started(group, [(rows, rows[:0])], notices)
    fits, count = solver.fits, len(group)
    try:
        solver.finish()
    except NoMinimumError:
        if not (count := int(np.argmin(solver.is_final))):
            raise
    for message in notices.values():
        warn(message, ConvergenceWarning)
    return group.strongest(count), fits._replace(params=fits.params[:count], losses=fits.losses[:count])


def _started(
    group: ModelGroup, pairs: Iterable[Pair], notices: dict[str, str]
) -> Iterator[list["_FoldSolver"]]:
    """The folds in batches, each after the work that its folds can share."""
    if group.bounds is not None:
        group.columns(group.data)  # Bounds that leave no value are refused, as in `fit`.
    shares_parts = group.is_least_squares or _is_smooth_path(group) or suits_screening(group)
    for folds in fold_batches(group.data, pairs, group.may_change_basis, shares_parts):
        solvers = [_FoldSolver(group, fold, notices) for fold in folds]
        if _suits_lockstep(group, folds):
            _solve_in_lockstep(group, solvers)
        if suits_screening(group) and not any(solver.has_guess.any() for solver in solvers):
            _solve_by_screening(group, solvers)
        yield solvers


class _FoldSolver:
    """Fits a group to one fold, on the shared columns.

    A polynomial for which those are too nearly dependent is fitted separately, in the basis that `fit` finds
    for it. So is a model whose predictions would depend on which levels are the references; it then has a
    column for every level.
    """

    def __init__(self, group: ModelGroup, fold: Fold, notices: dict[str, str]) -> None:
        """`notices` gets one warning for each kind of fault."""
        refuse_absent_class(group.loss, group.data, fold.pair[0])
        self.group, self.fold, self.notices = group, fold, notices
        shape = (len(group), *group.predictor_shape, 1 + group.data.rows.n_columns)
        self.fits = FoldFits(fold, np.zeros(shape), [group.loss] * len(group), {})
        self.params = self.fits.params[..., not group.data.intercept :]
        self.has_guess, self.is_final = np.zeros((2, len(group)), bool)

    @property
    def tolerance(self) -> float:
        return _FOLD_TOLERANCE if self.fold.test else default_tolerance(self.params)

    def finish(self) -> None:
        if self.is_final.all():
            return
        if self.group.loss.has_layout or self.group.data.encoder.has_smooths:
            self._each_separately()
        elif _shares_gram(self.group, self.fold) or (
            self.group.is_least_squares and not self.has_guess.any()
        ):
            self._by_least_squares()
        else:
            self._by_warm_starts()

    def _each_separately(self) -> None:
        """Predictors with columns of their own have no table of `params` to share."""
        for j in range(len(self.group)):
            before = self.fits.separate.get(j - 1) if self.group.is_path else None
            self._fit_separately(j, None if before is None else before.params)
            self.is_final[j] = True

    def _by_least_squares(self) -> None:
        group, fold, last = self.group, self.fold, None
        if _shares_gram(group, fold):
            columns = columns_of(fold.train, group.loss)
        else:
            columns = group.columns(fold.training_data())
        problems = list(group.problems(columns))

        def solve(j: int, problem: LinearProblem) -> np.ndarray:
            nonlocal last
            if self._is_separate(j, problems[j]):
                return np.zeros(problem.size)
            minimum = self._solved(j, problem, last if group.may_start_warm(problem) else None)
            last = Start(minimum.solution.point)
            return minimum.params

        for j, problem in enumerate(problems):
            self._is_separate(j, problem)
        gram_suffices = [columns.whitener is not None] * len(group)
        if columns.whitener is None and group.is_dependent_by_coding_alone(columns):
            # Any minimiser will do for scores. Coefficients are reported, and only a ridge makes them unique.
            ridges = (problem.column_penalty.curvature.min() for problem in problems)
            gram_suffices = [bool(fold.test) or ridge > CLEAR_CURVATURE for ridge in ridges]
        left = np.flatnonzero(~self.is_final)
        points = least_squares_points(
            [problems[j] for j in left],
            [group.subsets[j] for j in left],
            lambda i, problem: solve(left[i], problem),
            [gram_suffices[j] for j in left],
        )
        self.params[left] = columns.scaling.to_outer(points)

    def _by_warm_starts(self) -> None:
        """The general solver on each model that is not yet final, from its guess or the model before."""
        previous = None
        for j, problem in enumerate(self.group.problems(self.group.columns(self.fold.training_data()))):
            if not (self.is_final[j] or self._is_separate(j, problem)):
                previous = self._solved(j, problem, self._start(j, problem, previous))
                self.params[j] = previous.params
            self.is_final[j] = True

    def _start(self, j: int, problem: LinearProblem, previous: Minimum | None) -> Start | None:
        """`previous` is the general solver's last answer."""
        if not self.group.may_start_warm(problem):
            return None
        if self.has_guess[j]:
            return start_at(problem, self.params[j])
        if j and self.has_guess[j - 1]:
            return start_at(problem, self.params[j - 1])
        return None if previous is None else _start_after(previous, problem)

    def _solved(self, j: int, problem: LinearProblem, start: Start | None) -> Minimum:
        """One model on the shared columns, and separately as well if those may have hidden its minimum."""
        minimum, is_rescued = self._minimum(self.group.data, problem, start)
        if is_rescued and self._may_take_every_level(j):
            self._fit_separately(j, every_level=True)
        elif self.group.has_powers and is_doubtful(minimum.problem, minimum.solution):
            self._fit_separately(j)
        else:
            self._note(j, minimum)
        return minimum

    def _is_separate(self, j: int, problem: LinearProblem) -> bool:
        """Fit a model separately if it is known to need that, as under a weaker l1 term than one that did."""
        group, separate = self.group, self.fits.separate
        if j in separate:
            return True
        before = separate.get(j - 1) if problem.constrained and group.nested is None else None
        has_references = bool(self.fold.test) and not group.data.every_level
        if has_references and null_direction(problem, self.fold.source) is not None:
            # The training rows do not determine the prediction in some cell, as when they lack a level.
            self._fit_separately(j, every_level=self._may_take_every_level(j))
        elif before is not None or group.lacks_digits(problem, j):
            self._fit_separately(j, before.params if before and group.loss.is_squared else None)
        return j in separate

    def _may_take_every_level(self, j: int) -> bool:
        data = self.group.data
        has_references = bool(data.encoder.categories) and not data.every_level
        return has_references and not is_by_position(self.group.penalties[j], self.group.bounds)

    def _fit_separately(self, j: int, start: np.ndarray | None = None, every_level: bool = False) -> None:
        group = self.group
        data = group.data if group.nested is None else group.nested[j]
        data = data.with_columns(data.features, True) if every_level else data
        data = data.take(self.fold.pair[0])
        data, problem, first = prepared(
            data, group.loss, group.penalties[j], group.bounds, [group.solver], start
        )
        data, minimum = refitted_in_working_basis(data, problem, self._minimum(data, problem, first)[0])
        fit = result_class(group.loss).of(minimum, data)
        # With every level, the shortest coefficients treat an absent one as the average of the others, as a
        # vanishing ridge would. With references they do not, and the fit goes on refusing it.
        self.fits.separate[j] = replace(fit, encoder=data.encoder) if data.every_level else fit
        self._note(j, minimum)

    def _note(self, j: int, minimum: Minimum) -> None:
        self.fits.losses[j] = minimum.problem.loss
        if minimum.solution.status not in (Status.STOPPED, Status.FIXED_LENGTH):
            self.notices["unfinished"] = f"Some fits did not converge. {minimum.solution.message}"

    def _minimum(
        self, data: Data, problem: LinearProblem, start: Start | None, is_rescue: bool = False
    ) -> tuple[Minimum, bool]:
        """The minimum, and whether it needed a small ridge, as when holding out rows separates a level."""
        try:
            return find_minimum(problem, self.group.solver, start, data.encoder.names), is_rescue
        except NoMinimumError as error:
            if not self.fold.test or is_rescue:
                raise
            if error.columns == ("intercept",):
                error.add_note("These were the training rows of a fold.")
                raise
            self.notices["no minimum"] = (
                f"In some folds the training rows leave no minimum, because of {listed(error.columns)}. "
                f"Those fits add penalties.l2({RESCUE_STRENGTH:g}, standardize=True); "
                "pass your own to change that."
            )
        ridge = problem.of(problem.columns, problem.loss, l2(RESCUE_STRENGTH, standardize=True)).penalty
        penalty = problem.penalty.with_curvature(problem.penalty.curvature + ridge.curvature)
        return self._minimum(data, replace(problem, penalty=penalty), None, is_rescue=True)


def start_at(problem: LinearProblem, params: np.ndarray) -> Start:
    return Start(problem.penalty.project(problem.scaling.to_inner(params).ravel()))


def _start_after(previous: Minimum, problem: LinearProblem) -> Start:
    """The minimum under another penalty, and its Hessian under this one."""
    point, hessian = previous.solution.point, previous.solution.hessian
    if hessian is None or not problem.columns.full:
        return Start(point)
    return Start(point, hessian - previous.problem.quadratic_hessian() + problem.quadratic_hessian())


def _shares_gram(group: ModelGroup, fold: Fold) -> bool:
    most = np.clip(len(fold.pair[0]), _FEW_COLUMNS, _GRAM_COLUMNS)
    return group.is_least_squares and bool(group.data.rows.n_columns <= most)


def _solve_by_screening(group: ModelGroup, solvers: list[_FoldSolver]) -> None:
    folds, params = [solver.fold for solver in solvers], [solver.params for solver in solvers]
    n_columns = group.data.rows.n_columns
    by_gram = all(
        _shares_gram(group, fold) and is_compressible(len(fold.pair[0]), n_columns) for fold in folds
    )
    found = screened_paths(group, folds, params, [solver.tolerance for solver in solvers], by_gram)
    for solver, is_final in zip(solvers, found, strict=True):
        solver.has_guess[: len(is_final)], solver.is_final[: len(is_final)] = True, is_final


def _is_smooth_path(group: ModelGroup) -> bool:
    loss = group.loss
    if group.solver is not None or loss.is_squared or loss.is_vector or len(group) < FEWEST_IN_PATH:
        return False
    return bool(loss.family.smooth and loss.family.convex) and not loss.needs_estimate


def _suits_lockstep(group: ModelGroup, folds: list[Fold]) -> bool:
    n_columns, n_rows = group.data.rows.n_columns, min(len(fold.pair[0]) for fold in folds)
    is_tall = n_rows >= max(_FEWEST_ROWS, _ROWS_PER_COLUMN * n_columns)
    return _is_smooth_path(group) and is_tall and 0 < len(folds) * len(group) * n_columns**2 <= _HESSIAN_CELLS


def _solve_in_lockstep(group: ModelGroup, solvers: list[_FoldSolver]) -> None:
    """Only for models that are sure to have a minimum, and whose minimisers all predict alike."""
    loss, folds = group.loss, [solver.fold for solver in solvers]
    columns = [columns_of(fold.train, loss) for fold in folds]
    if any(each.statistics.lowest == each.statistics.highest for each in columns):
        return
    parts = list(dict.fromkeys(part for fold in folds for part in fold.train))
    whole = LinearProblem.of(columns_of(parts, loss), loss)
    paths = [list(group.problems(each)) for each in columns]
    whitener, penalties = whole.columns.whitener, [problem.column_penalty for problem in paths[-1]]
    if not all(penalty.is_convex for penalty in penalties):
        return
    is_unique = np.array([penalty.curvature.min() > _LEAST_RIDGE for penalty in penalties])
    is_coercive = np.array([penalty.coercive.all() for penalty in penalties])
    if whitener is not None and np.sum(whitener**2) < _MOST_INFLATION:
        is_unique |= is_coercive
    predicts_uniquely = is_unique
    if not is_unique.all() and all(map(group.is_dependent_by_coding_alone, columns)):
        predicts_uniquely = is_unique | is_coercive
    if len(chosen := np.flatnonzero(predicts_uniquely)) < 2:
        return
    totals = np.array([part.summarized(loss).moments.weight for part in parts])
    found = minimize_in_lockstep(
        whole,
        [part.data.rows for part in parts],
        totals * [[part in fold.train for part in parts] for fold in folds],
        [[path[j] for j in chosen] for path in paths],
        [solver.tolerance for solver in solvers],
    )
    for solver, params in zip(solvers, found, strict=True):
        passed = np.isfinite(params).all(axis=1)
        solver.params[chosen[passed]], solver.has_guess[chosen[passed]] = params[passed], True
        # Any minimiser gives a fold its scores, but the coefficients of a fit to all rows are reported.
        solver.is_final = solver.has_guess & (is_unique | bool(solver.fold.test))

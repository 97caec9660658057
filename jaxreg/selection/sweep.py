"""Fit many models that differ only in their penalty or their columns, on every fold."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg import penalties, progress
from jaxreg.errors import ConvergenceWarning, NoMinimumError, listed, warn
from jaxreg.features.expansion import degree
from jaxreg.fitting.estimability import null_direction
from jaxreg.fitting.fit import any_basis_will_do, prepared
from jaxreg.fitting.monomials import in_ridge_basis, refitted_in_working_basis
from jaxreg.fitting.result import Fit
from jaxreg.fitting.setup import set_up
from jaxreg.inputs.data import Data
from jaxreg.linalg.dense import cholesky
from jaxreg.losses import Loss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import is_by_position
from jaxreg.penalties.l1_l2 import RESCUE_STRENGTH
from jaxreg.selection.folds import Fold, batches, columns_of
from jaxreg.selection.gram import CLEAR_CURVATURE, clear_rank, least_squares_points
from jaxreg.selection.lockstep import solve_folds
from jaxreg.selection.scoring import Fitted
from jaxreg.selection.splits import Pair
from jaxreg.solvers.base import Start, Status
from jaxreg.solvers.pipeline import Minimum, find_minimum
from jaxreg.solvers.refinement.decimal_newton import is_doubtful

_SAMPLE = 2048
_FAINT = 1e-10  # A standardised curvature below this leaves too few digits.


@dataclass(frozen=True)
class Sweep:
    """Models with one loss. `penalties` run from strongest to weakest, so that each starts the next.

    They share one set of columns. A polynomial model for which those are too nearly dependent is fitted
    alone, in the basis that `fit` finds for it. So is a model whose predictions in some fold would depend on
    which levels are the references; it then has a column for every level.
    """

    data: Data
    loss: Loss
    penalties: list[Penalty | None]
    bounds: Any = None
    solver: Any = None
    narrower: list[Data] | None = None
    """Each model's own data, where its columns are only some of these. Only for `is_quadratic` sweeps."""
    troubles: dict[str, str] = field(default_factory=dict)
    """One message for each kind of fault that the folds have had."""

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_squared and self.solver is None

    @property
    def is_unconstrained(self) -> bool:
        """Whether nothing refers to the coefficients themselves, so that the columns may change basis."""
        return all(any_basis_will_do(penalty, self.bounds, self.solver) for penalty in self.penalties)

    @cached_property
    def subsets(self) -> list[np.ndarray]:
        """Each model's columns."""
        if self.narrower is None:
            return [np.arange(self.data.rows.n_columns)] * len(self.penalties)
        places = {name: j for j, name in enumerate(self.data.encoder.names)}
        return [np.array([places[name] for name in own.encoder.names], int) for own in self.narrower]

    def in_ridge_basis(self) -> "Sweep":
        """Ridges on polynomials in the basis that `fit` would take for the weakest; otherwise unchanged."""
        data, count, given = self.data, len(self.data.y), [p for p in self.penalties if p is not None]
        if (
            not self._has_powers
            or data.encoder.learns
            or not any_basis_will_do(None, self.bounds, self.solver)
        ):
            return self
        if any(np.any(p.l1) or getattr(p.l2, "ndim", 0) or p.standardize for p in given):
            return self
        if not (ridges := [p.l2 for p in given if p.l2]):
            return self
        sample = data.take(np.arange(0, count, 1 + count // _SAMPLE), like=data.encoder)
        with self._naming_rows():
            trial = set_up(sample, self.loss, penalties.l2(min(ridges)), None, data.intercept)
        if in_ridge_basis(sample, trial)[0] is sample:
            return self
        steady = replace(self, data=data.conditioned(np.ones(data.rows.n_columns)))
        usable = steady._ridge_units is not None and np.isfinite(max(ridges) * steady._ridge_units).all()
        return steady if usable else self

    def problems(self, columns: Columns) -> list[LinearProblem]:
        """Every model on these rows of the shared columns."""
        return [
            LinearProblem.of(columns, self.loss, self.penalty(j), self.bounds)
            for j in range(len(self.penalties))
        ]

    def penalty(self, j: int) -> Penalty | None:
        """A model's penalty on the coefficients of the shared columns."""
        given, units = self.penalties[j], self._ridge_units
        return given if units is None or given is None else penalties.l2((given.l2 or 0) * units)

    def lacks_digits(self, problem: LinearProblem, j: int) -> bool:
        """Whether powers that no penalty holds are nearly dependent. With kinks or bounds it shows later."""
        columns, among = problem.columns, self.subsets[j]
        if not self._has_powers or self._ridge_units is not None:
            return False
        if problem.constrained or columns.whitener is not None:
            return False
        weak = (problem.penalty.curvature[columns.intercept :] <= _FAINT) & (columns.spreads > columns.noise)
        if not len(among := among[weak[among]]) or len(among) >= columns.n_rows:
            return len(among) > 0
        gram = columns.gram[np.ix_(among, among)] if columns.full else columns.subset(among).gram
        return not np.isfinite(cholesky(gram - _FAINT * np.eye(len(among))).sum())

    def run(self, pairs: Iterable[Pair]) -> Iterator[Fitted]:
        """Fit the training rows of each pair. Call it inside `working`."""
        if self.bounds is not None:
            self._posed(self.data)  # Bounds that leave no value are refused, as in `fit`.
        done, share = 0, self.is_quadratic or self._is_smooth_path
        with self._naming_rows():
            for folds in batches(self.data, pairs, self.is_unconstrained, share):
                fits, together = [], self._can_share_passes(folds)
                guesses = (
                    solve_folds(folds, self.loss, self.problems, self._is_tied_by_coding_alone)
                    if together
                    else []
                )
                for fold, guess in itertools.zip_longest(folds, guesses):
                    fits.append(self._quadratic(fold) if self.is_quadratic else self._one_by_one(fold, guess))
                    progress.report("folds", done := done + 1)
                yield from fits
        while self.troubles:
            warn(self.troubles.popitem()[1], ConvergenceWarning)

    def on_all(self, rows: np.ndarray) -> Fitted:
        """The models on these rows, with none held out."""
        (fitted,) = self.run([(rows, rows[:0])])
        return fitted

    @contextmanager
    def _naming_rows(self) -> Iterator[None]:
        """Work on some of the rows. A bad one is then named as `fit` would, by the user's own numbering."""
        try:
            yield
        except ValueError:
            try:
                self._posed(self.data)
            except ValueError as error:
                raise error from None
            raise

    @cached_property
    def _has_powers(self) -> bool:
        expansion = self.data.encoder.expansion
        return expansion is not None and any(degree(term) > 1 for term in expansion.terms)

    @property
    def _ridge_units(self) -> np.ndarray | None:
        """In a ridge's basis, the strengths that stand for a strength of 1 on the monomials."""
        expansion = self.data.encoder.expansion
        return expansion.mixing.strengths if expansion and expansion.mixing else None

    @property
    def _is_smooth_path(self) -> bool:
        family, default = self.loss.family, self.solver is None and not self.loss.is_squared
        return default and family.smooth and family.convex is True and len(self.penalties) >= 4

    def _can_share_passes(self, folds: list[Fold]) -> bool:
        """Shared passes keep a Hessian per fit, and rely on good guesses, which need many rows per column."""
        width, fewest = self.data.rows.n_columns, min(len(fold.pair[0]) for fold in folds)
        cells = len(folds) * len(self.penalties) * width**2
        return self._is_smooth_path and 0 < cells <= 2**26 and fewest >= max(2000, 20 * width)

    def _posed(self, data: Data) -> Columns:
        return set_up(data, self.loss, self.penalty(0), self.bounds, data.intercept).columns

    def _empty(self, fold: Fold) -> Fitted:
        count = len(self.penalties)
        return Fitted(fold, np.zeros((count, 1 + self.data.rows.n_columns)), [self.loss] * count, {})

    def _quadratic(self, fold: Fold) -> Fitted:
        narrow = self.data.rows.n_columns <= min(1000, max(len(fold.pair[0]), 100))
        columns = columns_of(fold.train, self.loss) if narrow else self._posed(fold.training_data())
        fitted, problems, last = self._empty(fold), self.problems(columns), None

        def solve(j: int, problem: LinearProblem) -> np.ndarray:
            nonlocal last
            if self._goes_alone(fitted, j, problems[j]):
                return np.zeros(problem.size)
            minimum = self._solved(fitted, j, problem, last if self.narrower is None else None)
            last = Start(minimum.solution.point)
            return minimum.params

        for j, problem in enumerate(problems):
            self._goes_alone(fitted, j, problem)
        points = least_squares_points(problems, self.subsets, solve, self._gram_suffices(fold, problems))
        fitted.params[:, not columns.intercept :] = columns.scaling.to_outer(points)
        return fitted

    def _gram_suffices(self, fold: Fold, problems: list[LinearProblem]) -> list[bool]:
        columns = problems[0].columns
        if columns.whitener is not None or not self._is_tied_by_coding_alone(columns):
            return [columns.whitener is not None] * len(problems)
        # Any minimiser will do for scores. Coefficients are reported, and only a ridge makes them unique.
        ridges = (problem.penalty.curvature[columns.intercept :].min() for problem in problems)
        return [bool(fold.test) or ridge > CLEAR_CURVATURE for ridge in ridges]

    def _is_tied_by_coding_alone(self, columns: Columns) -> bool:
        """Whether the columns are dependent only because every level has one.

        All minimisers then predict alike, on any row.
        """
        return self.data.every_level and columns.full and clear_rank(columns) == self._rank_of_terms

    @cached_property
    def _rank_of_terms(self) -> int | None:
        """The number of columns with reference levels; None where features pick a level by its own name."""
        with suppress(ValueError):
            return self.data.with_columns(self.data.features, False).rows.n_columns
        return None

    def _one_by_one(self, fold: Fold, guess: tuple[np.ndarray, np.ndarray] | None) -> Fitted:
        """The general solver on each model that is not yet final, started from the model before."""
        fitted, final, start = self._empty(fold), np.zeros(len(self.penalties), bool), None
        params = fitted.params[:, not self.data.intercept :]
        if guess is not None:
            found, final = guess
            params[final] = found[final]
        if final.all():
            return fitted
        columns = self._posed(fold.training_data())
        for j in np.flatnonzero(~final).tolist():
            problem = LinearProblem.of(columns, self.loss, self.penalty(j), self.bounds)
            if self._goes_alone(fitted, j, problem):
                continue
            ridge = np.diag(problem.penalty.curvature) if columns.full else None
            if guess is not None and np.isfinite(found[j]).all():
                start = Start(problem.penalty.project(columns.scaling.to_inner(found[j])))
            elif j and final[j - 1]:
                start = Start(problem.penalty.project(columns.scaling.to_inner(params[j - 1])))
            elif start is not None and start.hessian is not None:
                start = Start(start.point, start.hessian + ridge)
            minimum = self._solved(fitted, j, problem, start)
            params[j], point, hessian = minimum.params, minimum.solution.point, minimum.solution.hessian
            # Where a loss is not convex the start picks the minimum, and it must be the one that `fit` picks.
            if self.loss.family.convex is not False:
                start = Start(point, None if hessian is None or ridge is None else hessian - ridge)
        return fitted

    def _solved(self, fitted: Fitted, j: int, problem: LinearProblem, start: Start | None) -> Minimum:
        """One model on the shared columns, and alone as well if those may have hidden its minimum."""
        minimum = self._minimum(self.data, problem, start, may_rescue=bool(fitted.fold.test))
        was_rescued = not np.array_equal(minimum.problem.penalty.curvature, problem.penalty.curvature)
        if was_rescued and self._may_take_every_level(j):
            self._fit_alone(fitted, j, every_level=True)
        elif self._has_powers and is_doubtful(minimum.problem, minimum.solution):
            self._fit_alone(fitted, j)
        else:
            self._note(fitted, j, minimum)
        return minimum

    def _goes_alone(self, fitted: Fitted, j: int, problem: LinearProblem) -> bool:
        """Fit a model alone if it is known to need that, as it does under a weaker kink than one that did."""
        if j in fitted.alone:
            return True
        before = fitted.alone.get(j - 1) if problem.constrained and self.narrower is None else None
        if self._leaves_levels_open(fitted.fold, problem):
            self._fit_alone(fitted, j, every_level=self._may_take_every_level(j))
        elif before is not None or self.lacks_digits(problem, j):
            self._fit_alone(fitted, j, before.params if before and self.loss.is_squared else None)
        return j in fitted.alone

    def _leaves_levels_open(self, fold: Fold, problem: LinearProblem) -> bool:
        """Whether the training rows do not determine the prediction in some cell, as if they lack a level."""
        return (
            bool(fold.test) and not self.data.every_level and null_direction(problem, fold.source) is not None
        )

    def _may_take_every_level(self, j: int) -> bool:
        has_references = bool(self.data.encoder.categories) and not self.data.every_level
        return has_references and not is_by_position(self.penalties[j], self.bounds)

    def _fit_alone(
        self, fitted: Fitted, j: int, start: np.ndarray | None = None, every_level: bool = False
    ) -> None:
        data = self.data if self.narrower is None else self.narrower[j]
        data = data.with_columns(data.features, True) if every_level else data
        data = data.take(fitted.fold.pair[0])
        data, problem, first = prepared(data, self.loss, self.penalties[j], self.bounds, [self.solver], start)
        data, minimum = refitted_in_working_basis(
            data, problem, self._minimum(data, problem, first, bool(fitted.fold.test))
        )
        fit = Fit.of(minimum, data)
        # With every level, the shortest coefficients treat an absent one as the average of the others, as a
        # vanishing ridge would. With references they do not, and the fit goes on refusing it.
        fitted.alone[j] = replace(fit, encoder=data.encoder) if data.every_level else fit
        self._note(fitted, j, minimum)

    def _note(self, fitted: Fitted, j: int, minimum: Minimum) -> None:
        fitted.losses[j] = minimum.problem.loss
        if minimum.solution.status not in (Status.STOPPED, Status.FIXED_LENGTH):
            self.troubles["unfinished"] = f"Some fits did not converge. {minimum.solution.message}"

    def _minimum(
        self, data: Data, problem: LinearProblem, start: Start | None, may_rescue: bool = False
    ) -> Minimum:
        try:
            return find_minimum(problem, self.solver, start, data.encoder.names)
        except NoMinimumError as error:
            if not may_rescue:
                raise
            if error.columns == ("intercept",):
                error.add_note("These were the training rows of a fold.")
                raise
            # Holding out rows can separate a rare level that the whole data does not.
            self.troubles["no minimum"] = (
                f"In some folds the training rows leave no minimum, because of {listed(error.columns)}. "
                f"Those fits add penalties.l2({RESCUE_STRENGTH:g}, standardize=True); "
                "pass your own to change that."
            )
        extra = LinearProblem.of(
            problem.columns, self.loss, penalties.l2(RESCUE_STRENGTH, standardize=True)
        ).penalty
        eased = problem.penalty.with_curvature(problem.penalty.curvature + extra.curvature)
        return self._minimum(data, replace(problem, penalty=eased), None)

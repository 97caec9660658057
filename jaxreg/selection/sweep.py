"""Fit many models that differ only in their penalty or their columns, on every fold."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg import penalties, progress
from jaxreg.errors import ConvergenceWarning, NoMinimumError, listed
from jaxreg.fitting.fit import any_basis_will_do
from jaxreg.fitting.monomials import steadied
from jaxreg.fitting.posing import pose
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss
from jaxreg.penalties import RESCUE_STRENGTH, Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.selection.folds import Fold, batches, columns_of
from jaxreg.selection.gram import least_squares_points
from jaxreg.selection.lockstep import minimise_together
from jaxreg.selection.splits import Pair
from jaxreg.solvers.host.minimum import Minimum, find_minimum
from jaxreg.solvers.newton import default_tolerance
from jaxreg.solvers.skeleton import Start

FOLD_TOLERANCE = 1e-6
"""The optimality test for a fold's fit in shared passes. The last step, which is free, adds two digits."""
_SAMPLE = 2048


class Fitted(NamedTuple):
    """A fold's models."""

    fold: Fold
    params: np.ndarray
    """A row per model: the intercept, or zero, then the coefficients."""
    losses: list[Loss]
    """As they were minimised, with any estimated threshold."""


@dataclass(frozen=True)
class Sweep:
    """Models with one loss. `penalties` run from strongest to weakest, so that each starts the next."""

    data: Data
    loss: Loss
    penalties: list[Penalty | None]
    bounds: Any = None
    solver: Any = None
    subsets: list[np.ndarray] | None = None
    """Each model's columns, where it does not use all. Only for `is_quadratic` sweeps."""
    troubles: dict[str, str] = field(default_factory=dict)
    """One message for each kind of fault that the folds have had."""

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_squared and self.solver is None

    @property
    def is_unconstrained(self) -> bool:
        """Whether nothing refers to the coefficients themselves, so that the columns may change basis."""
        return all(p is None and any_basis_will_do(p, self.bounds, self.solver) for p in self.penalties)

    def steadied(self) -> "Sweep":
        """Ridges on polynomials in the basis that `fit` would take for the weakest; otherwise unchanged."""
        data, count = self.data, len(self.data.y)
        if data.encoder.expansion is None or data.encoder.learns:
            return self
        ridges: list[Any] = [p.l2 for p in self.penalties if p and not (np.any(p.l1) or p.standardize)]
        if len(ridges) < len(self.penalties) or not any_basis_will_do(None, self.bounds, self.solver):
            return self
        if any(ridge is None or np.ndim(ridge) for ridge in ridges) or not (weakest := min(ridges)) > 0:
            return self
        sample = data.take(np.arange(0, count, 1 + count // _SAMPLE), like=data.encoder)
        try:
            trial = pose(sample, self.loss, penalties.l2(weakest), None, data.intercept)
        except ValueError:
            self.check_rows()
            raise
        if steadied(sample, trial)[0] is sample:
            return self
        data = data.conditioned(np.ones(data.rows.n_columns))
        mixing = data.encoder.expansion and data.encoder.expansion.mixing
        if not mixing or not np.isfinite(max(ridges) * mixing.strengths).all():
            return self
        return replace(self, data=data, penalties=[penalties.l2(a * mixing.strengths) for a in ridges])

    def run(self, pairs: Iterable[Pair]) -> Iterator[Fitted]:
        """Fit the training rows of each pair. Call it inside `working`."""
        if self.bounds is not None:
            self.check_rows()
        done = 0
        try:
            for folds in batches(
                self.data, pairs, self.is_unconstrained, self.is_quadratic or self._is_smooth_path
            ):
                guesses = self._together(folds) if self._can_share_passes(folds) else [None] * len(folds)
                fits = []
                for fold, guess in zip(folds, guesses, strict=True):
                    fits.append(self._quadratic(fold) if self.is_quadratic else self._one_by_one(fold, guess))
                    progress.report("folds", done := done + 1)
                yield from fits
        except ValueError:
            self.check_rows()
            raise
        while self.troubles:
            warnings.warn(self.troubles.popitem()[1], ConvergenceWarning, stacklevel=2)

    def check_rows(self) -> None:
        """Raise what `fit` would for a bad row or bound, so that it is named by the user's own numbering."""
        try:
            self._posed(self.data)
        except ValueError as error:
            raise error from None

    def _posed(self, data: Data) -> Columns:
        return pose(data, self.loss, self.penalties[0], self.bounds, data.intercept).columns

    def _problems(self, columns: Columns) -> list[Problem]:
        return [Problem.of(columns, self.loss, penalty, self.bounds) for penalty in self.penalties]

    def _quadratic(self, fold: Fold) -> Fitted:
        width = self.data.rows.n_columns
        narrow = width <= min(1000, max(len(fold.pair[0]), 100))
        columns = columns_of(fold.train, self.loss) if narrow else self._posed(fold.training_data())
        if (
            self.is_unconstrained
            and fold.source.encoder.is_conditioned
            and columns.whitener is None
            and len(fold.source.y) > columns.n_rows
        ):
            # The basis for all rows does not suit these, as when they cover a small part of the range.
            ((alone,),) = batches(self.data, [fold.pair], conditioned=True, share=False)
            return self._quadratic(alone)
        last: list[Start] = []

        def solve(problem: Problem) -> np.ndarray:
            minimum = self._minimum(problem, last.pop() if last and self.subsets is None else None)
            last[:] = [Start(minimum.solution.point)]
            return minimum.params

        subsets = self.subsets or [np.arange(width)] * len(self.penalties)
        points = least_squares_points(self._problems(columns), subsets, solve)
        return self._fitted(fold, columns.frame.to_user(points), [self.loss] * len(points))

    @property
    def _is_smooth_path(self) -> bool:
        family, default = self.loss.family, self.solver is None and not self.loss.is_squared
        return default and family.smooth and family.convex is True and len(self.penalties) >= 4

    def _can_share_passes(self, folds: list[Fold]) -> bool:
        """Shared passes keep a Hessian per fit, and rely on good guesses, which need many rows per column."""
        width, fewest = self.data.rows.n_columns, min(len(fold.pair[0]) for fold in folds)
        cells = len(folds) * len(self.penalties) * width**2
        return self._is_smooth_path and 0 < cells <= 2**26 and fewest >= max(2000, 20 * width)

    def _together(self, folds: list[Fold]) -> list[Any]:
        """For each fold, the parameters that shared passes found, and which of them are final."""
        parts = list(dict.fromkeys(part for fold in folds for part in fold.train))
        whole = Problem.of(columns_of(parts, self.loss), self.loss)
        whitener, skip = whole.columns.whitener, int(whole.frame.intercept)
        terms = []
        for fold in folds:
            columns = columns_of(fold.train, self.loss)
            if columns.survey.lowest == columns.survey.highest:
                return [None] * len(folds)
            units = np.append(np.ones(skip), whole.frame.scale / columns.frame.scale)
            terms.append([problem.penalty.rescaled(units) for problem in self._problems(columns)])
        # Only the general solver can tell that no minimum exists, or choose among many.
        unique = whitener is not None and np.sum(whitener**2) < 1e6
        safe = np.flatnonzero(
            [
                np.all((each.l2 > 1e-9)[skip:] | (unique & (each.l1 + each.l2 > 0))[skip:])
                for each in terms[-1]
            ]
        )
        if len(safe) < 2:
            return [None] * len(folds)
        weights = [
            [part.surveyed(self.loss).moments.weight * (part in f.train) for part in parts] for f in folds
        ]
        tol = [FOLD_TOLERANCE if fold.test else default_tolerance(whole.penalty.l1) for fold in folds]
        points = np.full((len(folds), len(self.penalties), whole.size), np.nan)
        passed = np.zeros(points.shape[:2], bool)
        points[:, safe], passed[:, safe] = minimise_together(
            whole,
            [part.data.rows for part in parts],
            np.array(weights),
            [[row[j] for j in safe] for row in terms],
            tol,
        )
        return list(zip(whole.frame.to_user(points), passed, strict=True))

    def _one_by_one(self, fold: Fold, guess: tuple[np.ndarray, np.ndarray] | None) -> Fitted:
        """The general solver on each model that is not yet final, started from the model before."""
        count, size = len(self.penalties), self.data.rows.n_columns + self.data.intercept
        params, final = guess or (np.empty((count, size)), np.zeros(count, bool))
        losses, start = [self.loss] * count, None
        columns = None if final.all() else self._posed(fold.training_data())
        for j in np.flatnonzero(~final):
            assert columns is not None
            problem = Problem.of(columns, self.loss, self.penalties[j], self.bounds)
            ridge = np.diag(problem.penalty.l2) if columns.full else None
            if j and final[j - 1]:
                start = Start(problem.penalty.clip(columns.frame.from_user(params[j - 1])))
            elif start is not None:
                start = Start(start.point, None if start.hessian is None else start.hessian + ridge)
            minimum = self._minimum(problem, start, may_rescue=bool(fold.test))
            params[j], losses[j], hessian = minimum.params, minimum.problem.loss, minimum.solution.hessian
            # Where a loss is not convex the start picks the minimum, and it must be the one that `fit` picks.
            if self.loss.family.convex is not False:
                start = Start(
                    minimum.solution.point, None if hessian is None or ridge is None else hessian - ridge
                )
        return self._fitted(fold, params, losses)

    def _minimum(self, problem: Problem, start: Start | None, may_rescue: bool = False) -> Minimum:
        try:
            minimum = find_minimum(problem, self.solver, start, self.data.encoder.names)
        except NoMinimumError as error:
            if not may_rescue or error.columns == ("intercept",):
                if may_rescue:
                    error.add_note("These were the training rows of a fold.")
                raise
            # Holding out rows can separate a rare level that the whole data does not.
            self.troubles["no minimum"] = (
                f"In some folds the training rows leave no minimum, because of {listed(error.columns)}. "
                f"Those fits add penalties.l2({RESCUE_STRENGTH:g}, standardize=True); "
                "pass your own to change that."
            )
            extra = Problem.of(
                problem.columns, self.loss, penalties.l2(RESCUE_STRENGTH, standardize=True)
            ).penalty.l2
            eased = problem.penalty._replace(l2=problem.penalty.l2 + extra)
            return self._minimum(replace(problem, penalty=eased), None)
        if minimum.solution.failure and not minimum.solution.expected:
            self.troubles["unfinished"] = f"Some fits did not converge. {minimum.solution.failure}"
        return minimum

    def _fitted(self, fold: Fold, params: np.ndarray, losses: list[Loss]) -> Fitted:
        return Fitted(fold, np.pad(params, ((0, 0), (int(not self.data.intercept), 0))), losses)

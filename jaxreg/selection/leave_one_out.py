"""Each row's prediction by the model that was fitted without it."""

import operator

import numpy as np

from jaxreg.fitting.linear.setup import set_up
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block
from jaxreg.selection.fold_fits import fit_folds
from jaxreg.selection.folds import relearned
from jaxreg.selection.models import ModelGroup
from jaxreg.solvers.newton.gram_path import proportions

MAX_REFITS = 5000
"""The most rows for which leave-one-out refits the model, where it has no formula."""
_EXACT_FIT = 1e-9  # A leverage this near to 1 is 1.
_LEAST_DIVISOR, _LEAST_EXACT_DIVISOR = 1e-6, 1e-13  # Below these, `1 - leverage` leaves too few digits.


def left_out_predictions(group: ModelGroup, rows: np.ndarray) -> np.ndarray:
    """Linear predictions by model, row and any predictor: from a formula if there is one, else by refits."""
    if len(rows) < 2:
        raise ValueError("Leave-one-out needs at least 2 rows.")
    if _has_formula(group):
        found = _by_formula(group, rows)
        unknown = np.flatnonzero(np.isnan(found).any(axis=0))
    else:
        found, unknown = np.empty((len(group), len(rows), *group.predictor_shape)), np.arange(len(rows))
    if len(unknown) > MAX_REFITS:
        raise ValueError(
            f"Leave-one-out would refit {len(unknown):,} times; the limit is {MAX_REFITS:,}. Use folds=10. "
            "It needs no refits for squared loss with no penalty or an unstandardised l2 penalty."
        )
    pairs = ((np.delete(rows, i), rows[i : i + 1]) for i in unknown)
    for fits, i in zip(fit_folds(group, pairs), unknown, strict=True):
        found[:, i] = fits.predictions(fits.fold.test)[:, 0]
    return found


def _has_formula(group: ModelGroup) -> bool:
    """Whether leaving a row out changes the normal equations by that row alone."""
    are_ridges = all(penalty.is_quadratic and not penalty.standardize for penalty in group.penalties)
    return group.is_least_squares and are_ridges and group.bounds is None and not group.data.encoder.learns


def _by_formula(group: ModelGroup, rows: np.ndarray) -> np.ndarray:
    data = group.data if len(rows) == len(group.data.y) else relearned(group.data, rows)
    data = data.conditioned() if group.may_change_basis else data
    whole = set_up(data, group.loss, None, None, data.intercept).columns
    problems = list(group.problems(whole))
    if not data.encoder.is_conditioned and any(map(group.lacks_digits, problems, range(len(problems)))):
        return np.full((len(problems), len(rows)), np.nan)
    if group.nested is not None:
        own = (group.problem(whole.subset(among), j) for j, among in enumerate(group.subsets))
        return np.vstack([_hat_formula(problem, np.ones(1)) for problem in own])
    factors = proportions(np.array([problem.penalty.curvature for problem in problems]))
    if factors is None:
        return np.vstack([_hat_formula(problem, np.ones(1)) for problem in problems])
    # One basis stays accurate for strengths within five decades of its own.
    table, bands = np.empty((len(problems), len(rows))), np.log10(factors / factors.min()) // 10
    for band in np.unique(bands):
        among = np.flatnonzero(bands == band)
        middle = among[np.argmin(np.abs(np.log(factors[among]) - np.log(factors[among]).mean()))]
        table[among] = _hat_formula(problems[middle], factors[among] / factors[middle])
    return table


def _hat_formula(problem: LinearProblem, factors: np.ndarray) -> np.ndarray:
    """`y - residual / (1 - leverage)` for each multiple of the ridge; NaN where the leverage is about 1.

    The objective is a mean, so without a row the penalty weighs `1 - share` as much against the others' sum.
    A basis in which both the Gram matrix and the penalty are diagonal makes that free, row by row.
    """
    columns, skip = problem.columns, int(problem.scaling.intercept)
    root, target, _ = columns.factor
    basis, lengths = whitening(problem), np.sqrt(problem.column_penalty.curvature)
    if lengths.any() and basis.size:
        basis = basis @ np.linalg.svd(lengths[:, None] * basis, full_matrices=False)[2].T
    rotated = root @ basis
    gram, ridge, cross = (rotated**2).sum(axis=0), lengths**2 @ basis**2, target @ rotated

    def left_out(block: Block) -> list[np.ndarray]:
        z = problem.scaling.standardized(block.x) @ basis
        share = np.full(1, 1 / problem.weight) if block.weight is None else block.weight / problem.weight
        squares, found = z**2 / gram, np.empty((len(factors), len(z)))
        # Least squares fits some rows exactly. For them these two are zero, and must not be rounding.
        slack, residuals = 1 - share * (skip + squares.sum(axis=1)), block.response - columns.response_center
        exact = np.abs(slack) < _EXACT_FIT
        slack, residuals = np.where(exact, 0, [slack, residuals - z @ (cross / gram)])
        for factor, row in zip(factors, found, strict=True):
            stiffness = factor * (1 - share)[:, None] * ridge
            shrinkage = stiffness / (gram + stiffness)
            divisor = slack + share * np.vecdot(squares, shrinkage)
            row[:] = block.y - (residuals + np.vecdot(z, shrinkage * (cross / gram))) / divisor
            row[~(divisor > np.where(exact, _LEAST_EXACT_DIVISOR, _LEAST_DIVISOR))] = np.nan
        return [found]

    return np.hstack(problem.rows.reduce(left_out, merge=operator.add))

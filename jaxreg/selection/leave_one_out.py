"""Each row's prediction by the model that was fitted without it."""

import operator

import numpy as np

from jaxreg.fitting.setup import set_up
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block
from jaxreg.selection.folds import relearned
from jaxreg.selection.gram import proportions
from jaxreg.selection.sweep import Sweep

MAX_REFITS = 5000
"""The most rows for which leave-one-out refits the model, where it has no formula."""


def left_out_predictions(sweep: Sweep, rows: np.ndarray) -> np.ndarray:
    """The linear predictions, by model and row: by formula where there is one, else by refitting."""
    if len(rows) < 2:
        raise ValueError("Leave-one-out needs at least 2 rows.")
    found = (
        _by_formula(sweep, rows)
        if _has_formula(sweep)
        else np.full((len(sweep.penalties), len(rows)), np.nan)
    )
    unknown = np.flatnonzero(np.isnan(found).any(axis=0))
    if len(unknown) > MAX_REFITS:
        raise ValueError(
            f"Leave-one-out would refit {len(unknown):,} times; the limit is {MAX_REFITS:,}. Use folds=10. "
            "It needs no refits for squared loss with no penalty or an unstandardised l2 penalty."
        )
    pairs = ((np.delete(rows, i), rows[i : i + 1]) for i in unknown)
    for fitted, i in zip(sweep.run(pairs), unknown, strict=True):
        found[:, i] = fitted.predictions(fitted.fold.test)[:, 0]
    return found


def _has_formula(sweep: Sweep) -> bool:
    """Whether leaving a row out changes the normal equations by that row alone."""
    ridge = all(p is None or not (np.any(p.l1) or p.standardize) for p in sweep.penalties)
    return sweep.is_quadratic and ridge and sweep.bounds is None and not sweep.data.encoder.learns


def _by_formula(sweep: Sweep, rows: np.ndarray) -> np.ndarray:
    data = sweep.data if len(rows) == len(sweep.data.y) else relearned(sweep.data, rows)
    data = data.conditioned() if sweep.is_unconstrained else data
    whole = set_up(data, sweep.loss, None, None, data.intercept).columns
    problems = sweep.problems(whole)
    if not data.encoder.is_conditioned and any(map(sweep.lacks_digits, problems, range(len(problems)))):
        return np.full((len(problems), len(rows)), np.nan)
    if sweep.narrower is not None:
        own = (
            LinearProblem.of(whole.subset(among), sweep.loss, sweep.penalty(j))
            for j, among in enumerate(sweep.subsets)
        )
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
    (root, target, _), basis, lengths = (
        columns.factor,
        whitening(problem),
        np.sqrt(problem.penalty.curvature[skip:]),
    )
    if lengths.any() and basis.size:
        basis = basis @ np.linalg.svd(lengths[:, None] * basis, full_matrices=False)[2].T
    seen = root @ basis
    gram, ridge, cross = (seen**2).sum(axis=0), lengths**2 @ basis**2, target @ seen

    def left_out(block: Block) -> list[np.ndarray]:
        z = problem.scaling.standardized(block.x) @ basis
        share = np.full(1, 1 / problem.weight) if block.weight is None else block.weight / problem.weight
        squares, found = z**2 / gram, np.empty((len(factors), len(z)))
        # Least squares fits some rows exactly. For them these two are zero, and must not be rounding.
        slack, misses = 1 - share * (skip + squares.sum(axis=1)), block.response - columns.response_center
        exact = np.abs(slack) < 1e-9
        slack, misses = np.where(exact, 0, [slack, misses - z @ (cross / gram)])
        for factor, row in zip(factors, found, strict=True):
            stiffness = factor * (1 - share)[:, None] * ridge
            shrinkage = stiffness / (gram + stiffness)
            room = slack + share * np.vecdot(squares, shrinkage)
            row[:] = block.y - (misses + np.vecdot(z, shrinkage * (cross / gram))) / room
            row[~(room > np.where(exact, 1e-13, 1e-6))] = np.nan
        return [found]

    return np.hstack(problem.rows.reduce(left_out, merge=operator.add))

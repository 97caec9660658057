"""Squared loss under many penalties, or on many subsets of the columns, with no further pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS
from jaxreg.design.moments import Moments
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, HostRows

CLEAR_CURVATURE = 1e-6
"""A standardised curvature above this leaves the Gram matrix ten digits."""


def least_squares_points(
    problems: Sequence[LinearProblem],
    subsets: Sequence[np.ndarray],
    solve: Callable[[int, LinearProblem], np.ndarray],
    gram_suffices: Sequence[bool],
) -> np.ndarray:
    """The minimiser of each problem, with the coefficients outside its subset at zero. All share columns.

    Direct methods go first. What they cannot do, or leave short of optimal, goes to `solve(j, problem)`.
    `gram_suffices` says for each problem whether the Gram matrix has the digits to solve it.
    """
    columns, skip = problems[0].columns, int(problems[0].scaling.intercept)
    terms = [problem.penalty.take(slice(skip, None)) for problem in problems]
    coefs = np.full((len(problems), len(columns.spreads)), np.nan)
    plain = all(len(among) == coefs.shape[1] for among in subsets) and not any(
        p.constrained for p in problems
    )
    if plain and len(terms) > 2 and (not any(gram_suffices) or coefs.shape[1] > 200):
        coefs = _ridge_path(columns, np.array([each.curvature for each in terms]))

    small, previous = None, np.zeros(coefs.shape[1])
    for j, (problem, each, among, coef) in enumerate(zip(problems, terms, subsets, coefs, strict=True)):
        done = _is_optimal(columns, each, among, coef)
        if not done and gram_suffices[j]:
            coef[:] = 0
            coef[among] = _from_gram(columns, each.take(among), among, previous[among])
            done = _is_optimal(columns, each, among, coef)
        if not done:
            small = small or _compressed(columns)
            coef[:] = 0
            coef[among] = _in_general(problem, small, among, partial(solve, j))
        previous = coef
    return np.hstack([np.full((len(coefs), skip), columns.response_center), coefs])


def clear_rank(columns: Columns) -> int:
    """How many columns are independent by a wide margin, from a pivoted Cholesky factorisation."""
    return int(scipy.linalg.lapack.dpstrf(columns.gram, tol=CLEAR_CURVATURE)[2])


def mean_squared_errors(moments: Moments, params: np.ndarray) -> np.ndarray | None:
    """The error of each `[intercept, *coef]` on the rows of these moments; None if too many digits cancel."""
    assert moments.scatter is not None
    coefs, mean = params[:, 1:], moments.origin + moments.shift
    spread = np.vecdot(coefs @ moments.scatter - 2 * moments.cross, coefs) + moments.squares[-1]
    errors = spread / moments.weight + (params[:, 0] + coefs @ mean[:-1] - mean[-1]) ** 2
    size = (
        np.abs(coefs) @ np.sqrt(moments.squares[:-1]) + np.sqrt(moments.squares[-1])
    ) ** 2 / moments.weight
    return errors if np.all(EPS * size < 1e-10 * errors) else None


def proportions(ridges: np.ndarray) -> np.ndarray | None:
    """Each row as a positive multiple of the middle one, where it is one."""
    middle = ridges[np.argsort(ridges.sum(axis=1))[len(ridges) // 2]]
    factors = ridges.sum(axis=1) / middle.sum()
    return (
        factors if np.all(factors > 0) and np.allclose(ridges, factors[:, None] * middle, 1e-13, 0) else None
    )


def _from_gram(columns: Columns, terms: Regularizer, among: np.ndarray, start: np.ndarray) -> np.ndarray:
    hessian, cross = columns.gram[among][:, among] + np.diag(terms.curvature), columns.cross[among]
    if columns.whitener is None:
        # As in Newton's method, a floor at the level of rounding keeps a singular matrix solvable.
        hessian += np.diag(8 * EPS * np.sqrt(len(among)) * hessian.diagonal())
    if not terms.constrained.any():
        return cholesky_solve(cholesky(hessian), cross)
    start = terms.project(start)
    return terms.minimize_model(hessian, hessian @ start - cross, start)


def _ridge_path(columns: Columns, ridges: np.ndarray) -> np.ndarray:
    """Every ridge from one singular value decomposition; NaN unless they differ by a factor alone."""
    factors = proportions(ridges)
    if factors is None or not ridges.all():
        return np.full(ridges.shape, np.nan)
    (root, target, _), lengths = columns.factor, np.sqrt(ridges[0] / factors[0])
    left, sizes, right = scipy.linalg.svd(root / lengths, full_matrices=False, check_finite=False)
    sizes[sizes < 64 * EPS * sizes.max(initial=0)] = 0
    return (target @ left * sizes / (sizes**2 + factors[:, None])) @ right / lengths


def _is_optimal(columns: Columns, terms: Regularizer, among: np.ndarray, coef: np.ndarray) -> bool:
    """Whether the least subgradient is down to rounding."""
    if np.isnan(coef).any():
        return False
    pulls = columns.gram @ coef if columns.full else (columns.factor.root @ coef) @ columns.factor.root
    push = terms.kkt_residual(coef, pulls - columns.cross + terms.curvature * coef)[among]
    return bool(np.abs(push).max(initial=0) <= 1e-12 * (np.abs(coef).sum() + columns.response_spread))


def _compressed(columns: Columns) -> Columns:
    """A few rows with the same objective, less its intercept, in the same units."""
    if not columns.full or columns.n_rows <= 4 * len(columns.spreads):
        return columns
    root, target, rest = columns.factor
    x, y = np.vstack([root, 0 * root[:1]]) * columns.scaling.scale, np.append(target, np.sqrt(rest))
    small = Columns(HostRows(Block(x * np.sqrt(len(y)), y * np.sqrt(len(y)))), intercept=False)
    # The new rows are known no better than the ones that they stand for.
    small.noise = np.maximum(small.noise, columns.noise * columns.scaling.scale / small.scaling.scale)
    return small


def _in_general(
    problem: LinearProblem, small: Columns, among: np.ndarray, solve: Callable[[LinearProblem], np.ndarray]
) -> np.ndarray:
    skip, scale = int(problem.scaling.intercept), problem.scaling.scale
    if not len(among):
        return np.zeros(0)
    columns = small if len(among) == len(scale) else small.subset(among)
    kept = np.append(np.arange(columns.intercept), among + skip)
    inner = LinearProblem.with_penalty(columns, problem.loss, problem.user_penalty.take(kept))
    return solve(replace(inner, constrained=problem.constrained))[columns.intercept :] * scale[among]

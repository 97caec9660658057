"""Squared loss under many penalties, or on many subsets of the columns, with no further pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky, cholesky_solve, solve_where
from jaxreg.objectives import Columns, Evaluation, LinearProblem
from jaxreg.rows import Block, HostRows
from jaxreg.solvers.certify.kkt import is_stationary

_SVD_COLUMNS = 200  # From here, one SVD is quicker than a Cholesky factorisation for each ridge.
_FEW_COLUMNS = 50  # Up to here, most steps along a path keep the active set.
_ROWS_PER_COLUMN = 4  # With more, a triangular factor is worth making to stand for the rows.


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
    columns = problems[0].columns
    skip, n_columns = int(columns.intercept), columns.rows.n_columns
    points = np.full((len(problems), skip + n_columns), np.nan)
    points[:, :skip] = columns.response_center
    are_ridges = not any(problem.constrained for problem in problems)
    suits_svd = len(problems) > 2 and (n_columns > _SVD_COLUMNS or not any(gram_suffices))
    if are_ridges and suits_svd and all(len(among) == n_columns for among in subsets):
        points[:, skip:] = _ridge_path(columns, np.array([p.column_penalty.curvature for p in problems]))

    small = None
    for j, (problem, among, point) in enumerate(zip(problems, subsets, points, strict=True)):
        coef, is_done = point[skip:], _is_optimal(problem, among, point)
        if is_done:
            continue
        coef[:] = 0
        if gram_suffices[j] and problem.penalty.piecewise_linear and len(among):
            previous = points[j - 1, skip + among] if j else coef[among]
            for candidate in _from_gram(problem, among, previous):
                coef[among] = candidate
                if is_done := _is_optimal(problem, among, point):
                    break
        if not is_done and len(among):
            small = small or compressed(columns)
            params = solve(j, restated(problem, small, among))
            coef[among] = params[small.intercept :] * columns.scaling.scale[among]
    return points


def proportions(ridges: np.ndarray) -> np.ndarray | None:
    """Each row as a positive multiple of the middle one, where it is one."""
    middle = ridges[np.argsort(ridges.sum(axis=1))[len(ridges) // 2]]
    factors = ridges.sum(axis=1) / middle.sum()
    if np.all(factors > 0) and np.allclose(ridges, factors[:, None] * middle, rtol=500 * EPS, atol=0):
        return factors
    return None


def _from_gram(problem: LinearProblem, among: np.ndarray, start: np.ndarray) -> Iterator[np.ndarray]:
    """Candidates, cheapest first. The objective is its own quadratic model, so one Newton step solves it."""
    columns, penalty = problem.columns, problem.column_penalty
    gram, cross = columns.gram, columns.cross
    if len(among) < len(cross):
        gram, cross, penalty = gram[np.ix_(among, among)], cross[among], penalty.take(among)
    hessian = gram + np.diag(penalty.curvature)
    if columns.whitener is None:
        # As in Newton's method, a floor at the level of rounding keeps a singular matrix solvable.
        hessian += np.diag(8 * EPS * np.sqrt(len(among)) * hessian.diagonal())
    if not problem.constrained:
        yield cholesky_solve(cholesky(hessian), cross)
        return
    start = penalty.project(start)
    gradient = hessian @ start - cross
    if len(among) <= _FEW_COLUMNS:
        step = solve_where(hessian, gradient + penalty.nonsmooth_gradient(start), penalty.is_free(start))
        yield penalty.project(start - step)
    yield penalty.minimize_model(hessian, gradient, start)


def _ridge_path(columns: Columns, ridges: np.ndarray) -> np.ndarray:
    """Every ridge from one singular value decomposition; NaN unless they differ by a factor alone."""
    factors = proportions(ridges)
    if factors is None or not ridges.all():
        return np.full(ridges.shape, np.nan)
    (root, target, _), lengths = columns.factor, np.sqrt(ridges[0] / factors[0])
    left, sizes, right = scipy.linalg.svd(root / lengths, full_matrices=False, check_finite=False)
    sizes[sizes < 64 * EPS * sizes.max(initial=0)] = 0
    return (target @ left * sizes / (sizes**2 + factors[:, None])) @ right / lengths


def _is_optimal(problem: LinearProblem, among: np.ndarray, point: np.ndarray) -> bool:
    """Whether the KKT residual of these columns is down to rounding."""
    columns, skip = problem.columns, int(problem.columns.intercept)
    if np.isnan(coef := point[skip:]).any():
        return False
    products = columns.gram @ coef if columns.full else (columns.factor.root @ coef) @ columns.factor.root
    gradient = problem.quadratic_times(point)
    gradient[skip + among] += (products - columns.cross)[among]
    size = abs(coef).sum() + columns.response_spread
    at = Evaluation(np.nan, gradient, None, slope=0.0, curvature=1.0, size=size, rounding=0.0, slack=0.0)
    return is_stationary(problem, point, at, tol=0.0)


def is_compressible(n_rows: int, n_columns: int) -> bool:
    return n_rows > _ROWS_PER_COLUMN * n_columns


def compressed(columns: Columns) -> Columns:
    """A few rows with the same objective, less its intercept, in the same units."""
    if not (columns.full and is_compressible(columns.n_rows, columns.rows.n_columns)):
        return columns
    root, target, rest = columns.factor
    x, y = np.vstack([root, 0 * root[:1]]) * columns.scaling.scale, np.append(target, np.sqrt(rest))
    small = Columns(HostRows(Block(x * np.sqrt(len(y)), y * np.sqrt(len(y)))), intercept=False)
    # The new rows are known no better than the ones that they stand for.
    small.noise = np.maximum(small.noise, columns.noise * columns.scaling.scale / small.scaling.scale)
    return small


def restated(problem: LinearProblem, small: Columns, among: np.ndarray) -> LinearProblem:
    """The problem on some columns of the `compressed` rows."""
    columns = small if len(among) == small.rows.n_columns else small.subset(among)
    kept = np.append(np.arange(columns.intercept), among + problem.columns.intercept)
    inner = LinearProblem.with_penalty(columns, problem.loss, problem.user_penalty.take(kept))
    return replace(inner, constrained=problem.constrained)

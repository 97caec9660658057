"""When a group of models is a path that `solvers/path/` can follow, and the folds as it takes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxreg.fitting.results.estimability import null_direction
from jaxreg.objectives import LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.l1_l2 import ElasticNet
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.sums import parts_of
from jaxreg.rows import HostRows
from jaxreg.rows.sparse import SparseRows
from jaxreg.selection.families import is_concave
from jaxreg.selection.folds import Fold, columns_of
from jaxreg.selection.models import FEWEST_IN_PATH, ModelGroup
from jaxreg.solvers.newton.gram_path import compressed, restated
from jaxreg.solvers.newton_step import default_tolerance
from jaxreg.solvers.path.driver import follow_paths
from jaxreg.solvers.path.follower import PathProblem
from jaxreg.solvers.path.table import Table

_FEW_COLUMNS = 100  # Up to here, a lasso is quicker one strength at a time, on the Gram matrix.
_TINY_CELLS = 2**18  # Up to here, a fold too can afford the tolerance of a fit to all rows.
_SMALL_CELLS = 2**22  # Up to here, a fold too can afford the search for the minimiser of least norm.


def suits_screening(group: ModelGroup) -> bool:
    """Whether it has a smooth convex loss, rows in memory, and several penalties with blocks."""
    family, data = group.loss.family, group.data
    if group.solver is not None or group.nested is not None or group.has_powers or data.device is not None:
        return False
    if group.loss.needs_estimate or group.loss.has_layout:
        return False
    is_lasso = group.is_least_squares and all(isinstance(each, ElasticNet) for each in group.penalties)
    if is_lasso and data.rows.n_columns <= _FEW_COLUMNS:
        return False
    is_in_memory = type(data.rows) in (HostRows, SparseRows) and data.rows.n_columns > 0
    return bool(family.smooth and family.convex) and is_in_memory and _count_suitable(group) >= FEWEST_IN_PATH


def screened_paths(
    group: ModelGroup,
    folds: Sequence[Fold],
    params: Sequence[np.ndarray],
    tols: Sequence[float],
    by_gram: bool,
) -> list[np.ndarray]:
    """Fill in each fold's `params` for the first few strengths, or as a rule for all.

    Returns for each fold whether each of those is final. The others are minimisers, but not of least norm.
    With `by_gram`, a triangular factor of the Gram matrix stands for the rows of a least-squares problem.
    """
    firsts = [group.problem(columns_of(fold.train, group.loss, full=by_gram), 0) for fold in folds]
    if not all(_is_regular(first, fold) for first, fold in zip(firsts, folds, strict=True)):
        return [np.zeros(0, bool)] * len(folds)
    count, paths = _count_suitable(group), []
    # Several folds share one source. A single one may have learned columns of its own.
    data = folds[0].source if len(folds) > 1 else folds[0].training_data()
    table = None if by_gram else Table(data.rows, [first.scaling for first in firsts])
    for first, fold, own, tol in zip(firsts, folds, params, tols, strict=True):
        tol = tol if first.n_rows * first.width > _TINY_CELLS else default_tolerance(own)
        penalty_at, checks = partial(group.penalty_beside, first), _wants_least_norm(first, fold)
        if table is None:
            paths.append(_on_factor(first, penalty_at, own[:count], tol, checks))
        else:
            rows = np.sort(fold.pair[0]) if len(folds) > 1 else np.arange(len(table))
            paths.append(PathProblem(first, penalty_at, table, rows, own[:count], tol, checks))
    are_final = follow_paths(paths)
    if by_gram and data.intercept:
        for first, own in zip(firsts, params, strict=True):
            own[:, 0] = first.columns.response_center - own[:, 1:] @ first.scaling.center
    return are_final


def _on_factor(
    first: LinearProblem,
    penalty_at: Callable[[int], Regularizer],
    params: np.ndarray,
    tol: float,
    checks: bool,
) -> PathProblem:
    """The same path on the few rows of a triangular factor, which leave out the intercept."""
    skip, among = int(first.scaling.intercept), np.arange(first.rows.n_columns)
    small = restated(first, compressed(first.columns), among)
    ratios = small.scaling.scale / first.scaling.scale

    def small_penalty_at(j: int) -> Regularizer:
        return penalty_at(j).take(skip + among).rescaled(ratios)

    table = Table(small.rows, [small.scaling])
    return PathProblem(small, small_penalty_at, table, np.arange(len(table)), params[:, skip:], tol, checks)


def _count_suitable(group: ModelGroup) -> int:
    """How many penalties, from the first on. A ridge under least squares has a closed form."""

    def is_suitable(j: int, penalty: Penalty) -> bool:
        is_zero = penalty.is_zero or (group.factors is not None and not group.factors[j])
        has_closed_form = group.loss.is_squared and penalty.is_quadratic and group.bounds is None
        needs_own_start = is_concave(penalty) and not group.is_path
        is_alike = _block_structure(penalty) == _block_structure(group.penalties[0])
        return penalty.has_blocks and is_alike and not (is_zero or has_closed_form or needs_own_start)

    return next((j for j, each in enumerate(group.penalties) if not is_suitable(j, each)), len(group))


def _block_structure(penalty: Penalty) -> list[tuple[type, Any]]:
    """Equal for penalties that keep or drop the same columns together."""
    return [(type(part), getattr(part, "groups", None)) for part in parts_of(penalty)]


def _is_regular(first: LinearProblem, fold: Fold) -> bool:
    """Sparse columns cannot be shifted, and a level that the rows leave undetermined needs other columns."""
    if first.rows.sparse and first.scaling.distant:
        return False
    return null_direction(first, fold.source) is None


def _wants_least_norm(first: LinearProblem, fold: Fold) -> bool:
    """Finding it takes a dense factor of the tied columns, for each strength."""
    if fold.test:
        return first.n_rows * first.width <= _SMALL_CELLS
    return not first.columns.stays_sparse

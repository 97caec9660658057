"""Bounds on affine functions under constraints, by weak duality.

If `G x <= h` and `m >= 0`, then `c' x >= (c + G' m)' x - m' h`, and the box bounds the last product.
Any multipliers `m` give a true bound, so they may come from a guess or from a linear programme.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.feasible import ROUNDING, FeasibleSet, Rows
from jaxreg.convexity.proof.facts import Facts, conclude
from jaxreg.convexity.proof.sums import dense
from jaxreg.convexity.spectra import is_positive_semidefinite

_MOST_ENTRIES = 4_000_000  # The work is dense, and holds about ten such arrays.
_FEW_ROWS = 8  # Each of so few is tried for every function.
_COST_OF_A_PROGRAMME, _COST_OF_A_CONE = 100, 10  # In the budget's units.


def of_affine(feasible: FeasibleSet, coefficients: Any, budget: Budget, thorough: bool) -> Facts:
    """The facts of `A x + b`, given the sparse `[A, b]`. Only a `thorough` search solves programmes."""
    if math.prod(coefficients.shape) > _MOST_ENTRIES:
        raise GiveUp("an affine function is too large to bound")
    matrix = dense(coefficients)
    lo, hi = (sign * _floor(feasible, sign * matrix, budget, thorough) for sign in (1, -1))
    varies = feasible.varies(coefficients[:, :-1])
    is_constant = ~varies & np.isfinite(lo) & (np.abs(hi - lo) <= ROUNDING * np.abs(lo))
    bounds = Interval(lo, np.where(is_constant, lo, hi))
    # An affine function that is not constant takes no extreme value in the interior.
    return conclude(True, bounds, above=varies, below=varies, convex=True, concave=True)


def _floor(feasible: FeasibleSet, matrix: np.ndarray, budget: Budget, thorough: bool) -> np.ndarray:
    equalities = feasible.equalities
    rows = Rows.stacked([feasible.inequalities, equalities, Rows(-equalities.matrix, -equalities.limits)])
    floor = _on_box(feasible, _without_cones(feasible, matrix, budget), np.abs(matrix))
    for multipliers in _single_rows(feasible, rows, matrix[:, :-1]):
        floor = np.fmax(floor, _by_duality(feasible, rows, matrix, multipliers))
    # What a rule needs is nearly always a sign, so a programme is solved only where that can be had.
    if thorough and len(rows.limits) and np.all(matrix @ np.append(feasible.center, 1) > 0):
        doubtful = np.flatnonzero(floor < 0)
        distinct, kinds = np.unique(matrix[doubtful], axis=0, return_inverse=True)
        for kind, row in enumerate(distinct):
            budget.spend(_COST_OF_A_PROGRAMME)
            bound = _by_duality(feasible, rows, row[None], _optimal_multipliers(feasible, rows, row[:-1]))[0]
            if not bound >= 0:
                break
            floor[doubtful[kinds.ravel() == kind]] = bound
    return floor


def _by_duality(feasible: FeasibleSet, rows: Rows, matrix: np.ndarray, multipliers: Any) -> np.ndarray:
    """`multipliers` is sparse, with a row for each function."""
    whole = scipy.sparse.hstack([rows.matrix, -rows.limits[:, None]], format="csr")
    return _on_box(
        feasible, matrix + dense(multipliers @ whole), np.abs(matrix) + dense(multipliers @ abs(whole))
    )


def _on_box(feasible: FeasibleSet, matrix: np.ndarray, gross: np.ndarray) -> np.ndarray:
    """The least values on the box. What has cancelled to within the rounding of `gross` is zero."""
    ends = np.where(matrix > 0, np.append(feasible.low, 1), np.append(feasible.high, 1))
    terms = np.where(np.abs(matrix) <= ROUNDING * gross, 0.0, matrix * ends)
    least, sizes = terms.sum(axis=1), np.abs(terms).sum(axis=1)
    return np.where(np.isfinite(least), np.where(np.abs(least) <= ROUNDING * sizes, 0.0, least), -np.inf)


def _without_cones(feasible: FeasibleSet, matrix: np.ndarray, budget: Budget) -> np.ndarray:
    """`trace(W X)` is never negative if `W` is positive semi-definite, so such a term may be left out."""
    matrix = matrix.copy()
    for cone in feasible.cones:
        weights = matrix[:, cone] / feasible.lengths[cone] ** 2
        is_candidate = (np.trace(weights, axis1=1, axis2=2) > 0) & np.triu(weights, 1).any(axis=(1, 2))
        for lane in np.flatnonzero(is_candidate):
            budget.spend(_COST_OF_A_CONE)
            if is_positive_semidefinite(weights[lane]):
                matrix[lane, cone] = 0
    return matrix


def _single_rows(feasible: FeasibleSet, rows: Rows, slopes: np.ndarray) -> Iterator[Any]:
    """Multiples of one row that cancel an entry. They are best for a parallel row, and on a simplex."""
    count, lanes = len(rows.limits), np.arange(len(slopes))
    choices = [np.full(len(slopes), row) for row in range(max(count - _FEW_ROWS, 0), count)]
    if count > _FEW_ROWS:
        choices.append(_parallel_rows(rows, -slopes))
    for chosen in choices:
        entries = dense(rows.matrix[chosen])
        ratios = np.where(entries != 0, -slopes / entries, np.nan)
        for extreme in (np.fmin, np.fmax):
            sizes = np.fmax(extreme.reduce(ratios, axis=1), 0.0)
            yield scipy.sparse.csr_array((sizes, (lanes, chosen)), (len(slopes), count))


def _parallel_rows(rows: Rows, slopes: np.ndarray) -> np.ndarray:
    """For each slope, a row in the same direction if there is one, and then that with the lowest limit."""
    probe = np.random.default_rng(0).normal(size=slopes.shape[1])
    lengths = abs(rows.matrix).sum(axis=1)
    keys = (rows.matrix @ probe / lengths).astype(np.float32)
    wanted = (slopes @ probe / np.abs(slopes).sum(axis=1)).astype(np.float32)
    order = np.lexsort((rows.limits / lengths, keys))
    return order[np.minimum(np.searchsorted(keys[order], wanted), len(order) - 1)]


def _optimal_multipliers(feasible: FeasibleSet, rows: Rows, slope: np.ndarray) -> Any:
    bounds = np.column_stack([feasible.low, feasible.high])
    found = scipy.optimize.linprog(slope, rows.matrix, rows.limits, bounds=bounds)
    multipliers = np.maximum(-found.ineqlin.marginals, 0) if found.success else np.zeros(len(rows.limits))
    return scipy.sparse.csr_array(multipliers[None])

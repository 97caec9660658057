"""Least squares and ridge regression by a factorisation, refined as far as the data calls for."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxreg.backend import EPS
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.dense import cholesky_solve
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.kernel import Kernel, kernel
from jaxreg.objectives.whitening import ridge_whitener, whitening
from jaxreg.rows import Rows
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.base import Iterate, LocalModel, Solution, Solver, Start
from jaxreg.solvers.plan import Algorithm, Plan, suits_kernel

_SMALL = 2**17  # Up to this many cells, extra precision costs about a millisecond.
_NEGLIGIBLE = 1e-4  # In a large fit, a parameter below this share of the others needs no digits of its own.
_TINY = 1e-300
# The error bound that a large fit accepts unrefined. It is generous, and a second pass can double the time.
_ERROR_IN_MEMORY, _ERROR_ON_DEVICES, _ERROR_ON_STREAMS = 1e-10, 1e-9, 3e-9
# The bound from which one step in working precision leaves 13 digits, or ten in a large fit...
_ONE_PASS, _ONE_PASS_IF_COSTLY = 3e-12, 1e-7
_AVERAGING_ROWS = 400  # ...if rounding averages out over so many rows,
_CANCELLED_PREDICTIONS, _CANCELLED_INTERCEPT = 4, 100  # ...and no terms are so many times their sum.
_MOST_REFINEMENTS = 8
_BOUND_MARGIN = 100  # For stopping on the bound of the next correction, without computing it.


@dataclass(frozen=True)
class ClosedForm(Solver):
    """The normal equations, for squared loss with no penalty or an l2 penalty.

    It factorises the centred and scaled columns: by Cholesky, or by QR where they are nearly dependent.
    Small or ill-conditioned problems are then refined in extra precision; large ones until an error bound
    promises ten digits.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 3], [3, 5, 7], solver=ClosedForm()).params
    array([1., 2.])
    """

    takes_any_coordinates: ClassVar[bool] = False

    def objection(self, problem: LinearProblem) -> str | None:
        if not problem.loss.is_squared:
            return f"{problem.loss} loss"
        if not problem.constrained:
            return None
        return "an l1 penalty or bounds" if problem.penalty.piecewise_linear else "this penalty"

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        wide = kernel(problem, least_squares=True) if suits_kernel(problem) else None
        params, value = _by_columns(problem) if wide is None else _by_rows(problem, wide)
        origin = np.zeros(problem.size) if start is None else start.point
        points = np.array([origin, problem.scaling.to_inner(params)])
        first, last = (gram.cheaply(problem, point, hessian=False) for point in points)
        history = Iterate(points, np.array([first.value, value]), np.array([first.gradient, last.gradient]))
        dependent = None if wide is None or wide.ridge.any() else wide.dependent
        ran = Plan(algorithm=Algorithm.NORMAL_EQUATIONS)
        return Solution(
            points[1], value, history, model=LocalModel(last), plan=ran, params=params, dependent=dependent
        )


def newton_step(basis: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Given a `whitening` of the coefficients. Centred columns are orthogonal to the intercept's."""
    skip = len(gradient) - len(basis)
    return -np.concatenate([gradient[:skip], basis @ (gradient[skip:] @ basis)])


def _by_columns(problem: LinearProblem) -> tuple[np.ndarray, float]:
    """The parameters in the user's units and the value, from a factor of the columns.

    Iterative refinement follows, in the cheapest precision whose error bound is small enough.
    """
    columns, scaling, skip = problem.columns, problem.scaling, int(problem.scaling.intercept)
    by_ridge = ridge_whitener(problem) if columns.whitener is None else None
    basis = whitening(problem) if by_ridge is None else by_ridge
    is_cholesky = columns.whitener is not None or by_ridge is not None
    cross = columns.cross @ basis if is_cholesky else columns.factor.target @ (columns.factor.root @ basis)
    coef = basis @ cross
    point = scaling.padded(coef, columns.response_center)
    params = scaling.to_outer(point)

    def corrected(at: Evaluation) -> tuple[np.ndarray, np.ndarray, float]:
        move = newton_step(basis, at.gradient)
        return move, params + scaling.to_outer(move), max(at.value + at.gradient @ move / 2, 0.0)

    is_costly = columns.n_rows * problem.size > _SMALL or problem.rows.streamed
    size = abs(coef).sum() + columns.response_spread
    sizes = np.maximum(abs(np.concatenate([params[:skip], coef])), _NEGLIGIBLE * size if is_costly else _TINY)
    # A residual's rounding, times this, bounds each parameter's relative error.
    growth = EPS * (_sensitivities(scaling, basis) / sizes).max()
    if is_cholesky and is_costly:
        at, allowed = gram.from_gram(problem, point, hessian=False), _error_without_a_pass(problem.rows)
        if growth * size < allowed and at.rounding < allowed * at.value:
            return params, at.value
    if is_cholesky and growth * size < _error_for_one_pass(problem, params, size, is_costly):
        return corrected(gram.from_rows(problem, point, hessian=False))[1:]
    for _ in range(_MOST_REFINEMENTS):
        if columns.stays_sparse:  # Extra precision would work through every zero.
            at = gram.from_rows(problem, scaling.to_inner(params), hessian=False)
        else:
            at = gram.exactly(problem, params)
        move, params, value = corrected(at)
        length = abs(move[skip:]).max(initial=0.0)
        next_is_rounding = is_cholesky and not scaling.distant and _BOUND_MARGIN * growth * length < EPS
        if length <= EPS * size / 8 or next_is_rounding:
            break
    return params, value


def _sensitivities(scaling: Standardization, basis: np.ndarray) -> np.ndarray:
    """How far each parameter moves, at most, under a unit error in the normal equations."""
    inflation, lever = np.einsum("ij,ij->i", basis, basis), (scaling.center / scaling.scale) @ basis
    return np.sqrt(scaling.padded(inflation, 1 + lever @ lever) * (1 + inflation.sum()))


def _error_without_a_pass(rows: Rows) -> float:
    if rows.streamed:
        return _ERROR_ON_STREAMS
    return _ERROR_ON_DEVICES if isinstance(rows, ShardedRows) else _ERROR_IN_MEMORY


def _error_for_one_pass(problem: LinearProblem, params: np.ndarray, size: float, is_costly: bool) -> float:
    """The error bound up to which one step in working precision will do."""
    if is_costly:
        return _ONE_PASS_IF_COSTLY
    if problem.columns.n_rows < _AVERAGING_ROWS:
        return 0.0
    if not problem.scaling.intercept:
        return _ONE_PASS
    # Far centres make the predictions, or the intercept, small differences of large terms.
    terms = abs(problem.scaling.center) @ abs(params[1:])
    cancels = terms > _CANCELLED_PREDICTIONS * size or terms > _CANCELLED_INTERCEPT * abs(params[0])
    return 0.0 if cancels else _ONE_PASS


def _by_rows(problem: LinearProblem, wide: Kernel) -> tuple[np.ndarray, float]:
    """The same from a factor of the rows, with two rounds of refinement."""
    columns, weights = problem.columns, wide.block.weights / problem.weight
    response = wide.block.response - columns.response_center
    duals, coef, residuals = np.zeros_like(response), np.zeros_like(wide.lengths), response
    for _ in range(3):
        change = cholesky_solve(wide.root, residuals - duals * wide.ridge)
        duals, coef = duals + change, coef + change @ wide.rows
        residuals = response - wide.rows @ coef
        level = weights @ residuals if columns.intercept else 0.0
        residuals = residuals - level
    point = problem.scaling.padded(coef / wide.lengths, columns.response_center + level)
    penalty = coef @ coef / 2 if wide.ridge.any() else 0.0
    return problem.scaling.to_outer(point), weights @ residuals**2 / 2 + penalty

"""Least squares and ridge regression by a factorisation, refined as far as the data calls for."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky_solve
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.kernel import Kernel, kernel
from jaxreg.objectives.whitening import ridge_whitener, whitening
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.base import Iterate, LocalModel, Solution, Solver, Start
from jaxreg.solvers.plan import Algorithm, Plan

_SMALL = 2**17  # Up to this many cells, extra precision costs about a millisecond.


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
        return "an l1 penalty or bounds" if problem.constrained else None

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        wide = kernel(problem, least_squares=True)
        params, value = _by_columns(problem) if wide is None else _by_rows(problem, wide)
        points = np.array(
            [np.zeros(problem.size) if start is None else start.point, problem.scaling.to_inner(params)]
        )
        first, last = (gram.cheaply(problem, point, hessian=False) for point in points)
        history = Iterate(points, np.array([first.value, value]), np.array([first.gradient, last.gradient]))
        dependent = None if wide is None or wide.ridge.any() else wide.dependent
        ran = Plan(algorithm=Algorithm.NORMAL_EQUATIONS)
        return Solution(
            points[1], value, history, model=LocalModel(last), plan=ran, params=params, dependent=dependent
        )


def _by_columns(problem: LinearProblem) -> tuple[np.ndarray, float]:
    """The parameters in the user's units and the value, from a factor of the columns."""
    columns, scaling, skip = problem.columns, problem.scaling, int(problem.scaling.intercept)
    by_ridge = ridge_whitener(problem) if columns.whitener is None else None
    basis = whitening(problem) if by_ridge is None else by_ridge
    trusted = columns.whitener is not None or by_ridge is not None
    coef = basis @ (
        columns.cross @ basis if trusted else columns.factor.target @ (columns.factor.root @ basis)
    )
    point = np.concatenate([[columns.response_center] * skip, coef])
    params = scaling.to_outer(point)

    def corrected(at: Evaluation) -> tuple[np.ndarray, np.ndarray, float]:
        move = -np.concatenate([at.gradient[:skip], basis @ (at.gradient[skip:] @ basis)])
        return move, params + scaling.to_outer(move), max(at.value + at.gradient @ move / 2, 0.0)

    # Each parameter's error is about `eps * sensitivity * size`, to be compared with the parameter itself.
    inflation, size = np.einsum("ij,ij->i", basis, basis), np.abs(coef).sum() + columns.response_spread
    lever = (scaling.center / scaling.scale) @ basis
    sensitivity = np.sqrt(np.concatenate([[1 + lever @ lever] * skip, inflation]) * (1 + inflation.sum()))
    costly = columns.n_rows * problem.size > _SMALL or problem.rows.streamed
    sizes = np.maximum(np.abs(np.concatenate([params[:skip], coef])), 1e-4 * size * costly + 1e-300)
    growth = EPS * (sensitivity / sizes).max()

    if trusted and costly:
        at = gram.from_gram(problem, point, hessian=False)
        # Both bounds are generous, and on a stream or a device a second pass would double the time.
        allowed = 3e-9 if problem.rows.streamed else 1e-9 if isinstance(problem.rows, ShardedRows) else 1e-10
        if growth * size < allowed and at.rounding < allowed * at.value:
            return params, at.value
    # Over hundreds of rows rounding averages out, so working precision leaves about 13 digits, unless far
    # centres make the predictions, or the intercept, small differences of large terms.
    cancels = skip and np.abs(scaling.center) @ np.abs(params[1:]) > min(4 * size, 100 * abs(params[0]))
    if trusted and growth * size < (1e-7 if costly else 3e-12 * (columns.n_rows >= 400 and not cancels)):
        return corrected(gram.from_rows(problem, point, hessian=False))[1:]
    for _ in range(8):
        if columns.stays_sparse:
            # Extra precision would work through every zero.
            at = gram.from_rows(problem, scaling.to_inner(params), hessian=False)
        else:
            at = gram.exactly(problem, params)
        move, params, value = corrected(at)
        length = np.abs(move[skip:]).max(initial=0.0)
        if length <= EPS * size / 8 or (trusted and not scaling.distant and 100 * growth * length < EPS):
            break
    return params, value


def _by_rows(problem: LinearProblem, wide: Kernel) -> tuple[np.ndarray, float]:
    """The same from a factor of the rows, with two rounds of refinement."""
    columns, weights = problem.columns, wide.block.weights / problem.weight
    response = wide.block.response - columns.response_center
    duals, shrunk, misses = np.zeros_like(response), np.zeros_like(wide.lengths), response
    for _ in range(3):
        change = cholesky_solve(wide.root, misses - duals * wide.ridge)
        duals, shrunk = duals + change, shrunk + change @ wide.rows
        misses = response - wide.rows @ shrunk
        level = columns.intercept * (weights @ misses)
        misses = misses - level
    point = np.concatenate([[columns.response_center + level] * columns.intercept, shrunk / wide.lengths])
    return problem.scaling.to_outer(point), (weights @ misses**2 + shrunk @ shrunk * wide.ridge.any()) / 2

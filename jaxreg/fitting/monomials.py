"""Move a polynomial fit to a working basis, and report it as the coefficients of monomials."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.errors import NoMinimumError
from jaxreg.features.basis import FEW_MIXED, MOST_COLUMNS, Conversion
from jaxreg.fitting.setup import set_up
from jaxreg.inputs import lazy
from jaxreg.inputs.data import Data
from jaxreg.linalg import compensated
from jaxreg.linalg.dense import power_of_two
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.gram import exact_sums
from jaxreg.objectives.whitening import whitening
from jaxreg.penalties import Penalty
from jaxreg.rows import Block
from jaxreg.solvers.base import Status
from jaxreg.solvers.history import History
from jaxreg.solvers.least_squares import ClosedForm
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.pipeline import Minimum, find_minimum
from jaxreg.solvers.quantile.solver import InteriorPoint
from jaxreg.solvers.refinement import decimal_newton

_SMALL = 2**16  # Up to this many cells, extra precision costs a few milliseconds.
_MOST_RESTRAINED = 300  # A step takes the cube of this many decimal operations.


class Reported(NamedTuple):
    params: np.ndarray
    working_params: np.ndarray
    basis: np.ndarray | None
    history: History
    dependent: np.ndarray


def in_ridge_basis(data: Data, problem: LinearProblem) -> tuple[Data, LinearProblem]:
    """A ridge problem in a working basis, where it is too weak to make up for the monomials' rounding."""
    skip, columns, ridge = int(problem.scaling.intercept), problem.columns, problem.column_penalty.curvature
    if data.encoder.expansion is None or problem.loss.is_vector or problem.constrained or not ridge.any():
        return data, problem
    if ridge.min() > 1e-10 or columns.whitener is not None or len(ridge) > MOST_COLUMNS:
        return data, problem
    # Many columns cost more to mix, which pays only where the monomials would leave under nine digits.
    if len(ridge) > FEW_MIXED and columns.full and np.sum(whitening(problem) ** 2) < 1e14:
        return data, problem
    steady = data.conditioned(problem.user_penalty.curvature[skip:])
    mixing = steady.encoder.is_conditioned and steady.encoder.expansion and steady.encoder.expansion.mixing
    if not mixing or not np.isfinite(mixing.strengths).all():
        return data, problem
    return steady, set_up(steady, problem.loss, Penalty(None, mixing.strengths), None, data.intercept)


def refitted_in_working_basis(data: Data, problem: LinearProblem, minimum: Minimum) -> tuple[Data, Minimum]:
    """The minimum under l1 terms or bounds, found again in a working basis if the powers are too alike."""
    if data.encoder.expansion is None or not isinstance(minimum.solver, Newton | InteriorPoint):
        return data, minimum
    if not decimal_newton.is_doubtful(minimum.problem, minimum.solution):
        return data, minimum
    steady, terms = data.conditioned(), problem.user_penalty
    if not steady.encoder.is_conditioned or steady.encoder.expansion is None:
        return data, minimum
    inner, expansion = set_up(steady, problem.loss, None, None, data.intercept), steady.encoder.expansion
    conversion = Conversion(expansion, data.intercept)
    if not terms.threshold.any():
        # Bounds that the free fit respects change nothing, and leave it its standard errors.
        ridge = LinearProblem.of(
            problem.columns, problem.loss, Penalty(None, terms.curvature[data.intercept :])
        )
        own, free = in_ridge_basis(data, ridge) if terms.curvature.any() else (steady, inner)
        with suppress(NoMinimumError):
            unbounded = find_minimum(free, None, None, data.encoder.names)
            params = reported(unbounded, own).params
            if np.all((terms.low < params) & (params < terms.high)):
                return own, unbounded
    if problem.rows.n_columns > _MOST_RESTRAINED:
        failure = (
            "These powers are too nearly dependent for float64, and with an l1 penalty or bounds only "
            f"{_MOST_RESTRAINED} columns can be solved in more digits. Centre x, lower the degree, or give "
            "the penalty standardize=True."
        )
        return data, minimum._replace(solution=minimum.solution.failing(Status.ILL_CONDITIONED, failure))
    inner, found = decimal_newton.minimize_in_decimals(inner, terms, conversion.inverse(), minimum.params)
    steady = replace(steady, encoder=replace(steady.encoder, expansion=replace(expansion, restraint=terms)))
    found = replace(found, plan=minimum.solution.plan)
    return steady, Minimum(inner, Newton(), found, inner.scaling.to_outer(found.point), np.zeros(0, int))


def reported(minimum: Minimum, data: Data) -> Reported:
    """The minimum in the columns that the names show."""
    problem, solver, solution, working, dependent = minimum
    points, gradients = problem.scaling.to_outer(solution.history.point), solution.history.gradient
    gradients = problem.scaling.gradient_to_outer(gradients)
    if data.encoder.expansion is None or not data.encoder.is_conditioned:
        return Reported(working, working, None, History.of(solution, points, gradients), dependent)

    conversion = Conversion(data.encoder.expansion, problem.scaling.intercept)
    matrix, low = conversion.matrix, np.zeros(problem.size)
    history = History.of(solution, points @ matrix.T, conversion.solve(gradients.T, transposed=True).T)
    if data.encoder.expansion.restraint is not None and solution.params is not None:
        history.params[-1] = solution.params
        return Reported(solution.params, working, matrix, history, dependent)
    # A coefficient that is a small difference of large terms needs more digits than the working ones have.
    # Among many, a few are small by chance, and their standard errors dwarf that loss.
    sizes = np.abs(matrix @ working)
    if problem.n_rows * problem.size <= _SMALL:
        cancels = np.any(np.abs(matrix).sum(axis=1) * np.abs(working).max() > 300 * sizes)
    else:
        cancels = np.mean(np.abs(matrix) @ np.abs(working) > 1e4 * sizes) > 0.02
    at_hand = data.source is not None and problem.rows.own is problem.rows
    if isinstance(solver, ClosedForm) and cancels and at_hand and data.encoder.expansion.mixing is None:
        working, low = compensated.two_sum(working, _correction(problem, data, working))
    move = 0 * working
    if len(dependent):
        move, dependent = _shortening(problem, matrix, working)
    params = conversion.exactly(working, low, move)
    # The move changes no fitted row's prediction, unless it is so long that its rounding does.
    sizes = np.append(
        [1] * problem.scaling.intercept, abs(problem.scaling.center) + problem.columns.deviations
    )
    working = working + move if abs(move) @ sizes <= 1e4 * abs(working) @ sizes else working
    if isinstance(solver, ClosedForm):
        history = replace(history, params=np.array([history.params[0], params]))
    return Reported(params, working, matrix, history, dependent)


def _correction(problem: LinearProblem, data: Data, params: np.ndarray) -> np.ndarray:
    """One Newton step for squared loss, from columns, residuals and sums in extra precision."""
    source, expansion, scaling = data.resident, data.encoder.expansion, problem.scaling
    assert expansion is not None
    expansion = replace(expansion, terms=((),) * scaling.intercept + expansion.terms)
    x = data.encoder.unexpanded(source.inputs)

    def sums(span: slice) -> compensated.Pair:
        y, weights, offset = (
            part if part is None else part[span].astype(float)
            for part in (source.y, source.weights, source.offset)
        )
        return exact_sums(
            compensated.Pair(*expansion.exactly(x[span])), Block(None, y, weights, offset), params, 1
        )

    total = reduce(compensated.Pair.plus, map(sums, lazy.spans((x.shape[0], max(4 * len(params), 16)))))
    gradient, skip = (
        scaling.gradient_to_inner((total.high + total.low)[:-1] / problem.weight),
        int(scaling.intercept),
    )
    basis = whitening(problem)
    return scaling.to_outer(-np.append(gradient[:skip], basis @ (gradient[skip:] @ basis)))


def _shortening(
    problem: LinearProblem, matrix: np.ndarray, params: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The move to the equally good parameters with the shortest coefficients, and the monomials involved."""
    scaling, skip, count = problem.scaling, int(problem.scaling.intercept), problem.rows.n_columns
    free = problem.columns.dependence(np.arange(count)).rescaled(scaling.scale).null_space(count)
    free = np.vstack([-(scaling.center @ free)[None][:skip], free])
    moves, sizes = matrix[skip:] @ free, np.abs(matrix[skip:]) @ np.abs(free)
    moves[np.abs(moves) <= 1e-12 * sizes] = 0
    lengths = power_of_two(np.abs(moves).max(axis=0))
    shares = (
        scipy.linalg.lstsq(moves / lengths, -matrix[skip:] @ params, 1e-13, lapack_driver="gelsy")[0]
        / lengths
    )
    return free @ shares, np.flatnonzero(moves.any(axis=1))

"""Move a polynomial fit to a working basis, and report it as the coefficients of monomials."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.errors import NoMinimumError
from jaxreg.features.basis import FEW_MIXED, MOST_COLUMNS, Conversion
from jaxreg.fitting.history import History
from jaxreg.fitting.posing import pose
from jaxreg.inputs import lazy
from jaxreg.inputs.data import Data
from jaxreg.linalg import compensated
from jaxreg.linalg.dense import power_of_two
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem
from jaxreg.problem.least_squares import exact_sums
from jaxreg.problem.whitening import whitening
from jaxreg.rows import Block
from jaxreg.solvers.closed_form import ClosedForm
from jaxreg.solvers.exact import InteriorPoint, Newton
from jaxreg.solvers.host import precise
from jaxreg.solvers.host.minimum import Minimum, find_minimum

_SMALL = 2**16  # Up to this many cells, extra precision costs a few milliseconds.
_MOST_RESTRAINED = 300  # A step takes the cube of this many decimal operations.


class Reported(NamedTuple):
    params: np.ndarray
    working_params: np.ndarray
    basis: np.ndarray | None
    history: History
    dependent: np.ndarray


def steadied(data: Data, problem: Problem) -> tuple[Data, Problem]:
    """A ridge problem in a working basis, where it is too weak to make up for the monomials' rounding."""
    skip, columns = int(problem.frame.intercept), problem.columns
    ridge = problem.penalty.l2[skip:]
    if data.encoder.expansion is None or problem.constrained or not ridge.any():
        return data, problem
    if ridge.min() > 1e-10 or columns.whitener is not None or len(ridge) > MOST_COLUMNS:
        return data, problem
    # Many columns cost more to mix, which pays only where the monomials would leave under nine digits.
    if len(ridge) > FEW_MIXED and columns.full and np.sum(whitening(problem) ** 2) < 1e14:
        return data, problem
    steady = data.conditioned(problem.user_terms.l2[skip:])
    mixing = steady.encoder.is_conditioned and steady.encoder.expansion and steady.encoder.expansion.mixing
    if not mixing or not np.isfinite(mixing.strengths).all():
        return data, problem
    return steady, pose(steady, problem.loss, Penalty(None, mixing.strengths), None, data.intercept)


def restrained(data: Data, problem: Problem, minimum: Minimum) -> tuple[Data, Minimum]:
    """The minimum under l1 terms or bounds, found again in a working basis if the powers are too alike."""
    if data.encoder.expansion is None or not isinstance(minimum.solver, Newton | InteriorPoint):
        return data, minimum
    if not precise.is_doubtful(minimum.problem, minimum.solution):
        return data, minimum
    steady, terms = data.conditioned(), problem.user_terms
    if not steady.encoder.is_conditioned or steady.encoder.expansion is None:
        return data, minimum
    inner, expansion = pose(steady, problem.loss, None, None, data.intercept), steady.encoder.expansion
    conversion = Conversion(expansion, data.intercept)
    if not terms.l1.any():
        # Bounds that the free fit respects change nothing, and leave it its standard errors.
        ridge = Problem.of(problem.columns, problem.loss, Penalty(None, terms.l2[data.intercept :]))
        own, free = steadied(data, ridge) if terms.l2.any() else (steady, inner)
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
        return data, minimum._replace(solution=replace(minimum.solution, failure=failure))
    inner, found = precise.minimise_precisely(inner, terms, conversion.inverse(), minimum.params)
    steady = replace(steady, encoder=replace(steady.encoder, expansion=replace(expansion, restraint=terms)))
    return steady, Minimum(inner, Newton(), found, inner.frame.to_user(found.point), np.zeros(0, int))


def reported(minimum: Minimum, data: Data) -> Reported:
    """The minimum in the columns that the names show."""
    problem, solver, solution, working, dependent = minimum
    points, gradients = problem.frame.to_user(solution.trail.point), solution.trail.gradient
    gradients = problem.frame.gradient_to_user(gradients)
    if data.encoder.expansion is None or not data.encoder.is_conditioned:
        return Reported(working, working, None, History.of(solution, points, gradients), dependent)

    conversion = Conversion(data.encoder.expansion, problem.frame.intercept)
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
    sizes = np.append([1] * problem.frame.intercept, abs(problem.frame.center) + problem.columns.deviations)
    working = working + move if abs(move) @ sizes <= 1e4 * abs(working) @ sizes else working
    if isinstance(solver, ClosedForm):
        history = replace(history, params=np.array([history.params[0], params]))
    return Reported(params, working, matrix, history, dependent)


def _correction(problem: Problem, data: Data, params: np.ndarray) -> np.ndarray:
    """One Newton step for squared loss, from columns, residuals and sums in extra precision."""
    source, expansion, frame = data.resident, data.encoder.expansion, problem.frame
    assert expansion is not None
    expansion = replace(expansion, terms=((),) * frame.intercept + expansion.terms)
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
        frame.gradient_from_user((total.high + total.low)[:-1] / problem.weight),
        int(frame.intercept),
    )
    basis = whitening(problem)
    return frame.to_user(-np.append(gradient[:skip], basis @ (gradient[skip:] @ basis)))


def _shortening(problem: Problem, matrix: np.ndarray, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The move to the equally good parameters with the shortest coefficients, and the monomials involved."""
    frame, skip, count = problem.frame, int(problem.frame.intercept), problem.rows.n_columns
    free = problem.columns.dependence(np.arange(count)).rescaled(frame.scale).null_space(count)
    free = np.vstack([-(frame.center @ free)[None][:skip], free])
    moves, sizes = matrix[skip:] @ free, np.abs(matrix[skip:]) @ np.abs(free)
    moves[np.abs(moves) <= 1e-12 * sizes] = 0
    lengths = power_of_two(np.abs(moves).max(axis=0))
    shares = (
        scipy.linalg.lstsq(moves / lengths, -matrix[skip:] @ params, 1e-13, lapack_driver="gelsy")[0]
        / lengths
    )
    return free @ shares, np.flatnonzero(moves.any(axis=1))

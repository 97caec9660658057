"""Move a polynomial fit to a working basis, and report it as the coefficients of monomials."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.design.reparam import Chain, Reparam
from jaxreg.errors import NoMinimumError
from jaxreg.features.basis import FEW_MIXED, MOST_COLUMNS, Conversion
from jaxreg.features.expansion import Expansion
from jaxreg.fitting.linear.setup import set_up
from jaxreg.inputs import lazy
from jaxreg.inputs.data import Data
from jaxreg.linalg import compensated
from jaxreg.linalg.dense import power_of_two
from jaxreg.objectives import LinearProblem, gram
from jaxreg.objectives.whitening import whitening
from jaxreg.penalties import Penalty
from jaxreg.penalties.l1_l2 import ridge_regularizer
from jaxreg.rows import Block
from jaxreg.solvers.base import Status
from jaxreg.solvers.history import History
from jaxreg.solvers.least_squares import ClosedForm, newton_step
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.pipeline import Minimum, find_minimum
from jaxreg.solvers.quantile.solver import InteriorPoint
from jaxreg.solvers.refinement import decimal_newton

_MOST_IN_DECIMALS = 300  # A step takes the cube of this many decimal operations.
_AMPLE_RIDGE = 1e-10  # On standardised columns, one that makes up for the monomials' rounding.
_MOST_INFLATION = 1e14  # The sum of the variance inflation factors that still leaves nine digits.
_SMALL = 2**16  # Up to this many cells, extra precision costs a few milliseconds.
# A coefficient cancels if its terms are so many times its size: in a small fit, and in a large one.
_CANCELS_IF_SMALL, _CANCELS = 300, 1e4
_CANCELS_BY_CHANCE = 0.02  # The share of many coefficients that do. Their standard errors dwarf that loss.
_LONGEST_NULL_MOVE = 1e4  # In predictions. A longer one would change them by its rounding.
_NULL_ROUNDING = 1e-12  # As a share of its terms, the rounding of a null vector's entry.

_TOO_MANY = (
    "These powers are too nearly dependent for float64, and with an l1 penalty or bounds only "
    f"{_MOST_IN_DECIMALS} columns can be solved in more digits. Centre x, lower the degree, or give "
    "the penalty standardize=True."
)


class Reported(NamedTuple):
    """Under a vector loss, the parameters have a row for each predictor."""

    params: np.ndarray
    working_params: np.ndarray
    basis: np.ndarray | None
    """Where they differ, `params.ravel() = basis @ working_params.ravel()`."""
    history: History
    dependent: np.ndarray


def in_ridge_basis(data: Data, problem: LinearProblem) -> tuple[Data, LinearProblem]:
    """A ridge problem in a working basis, where it is too weak to make up for the monomials' rounding."""
    if data.encoder.expansion is None or problem.constrained:
        return data, problem
    columns, ridge = problem.columns, problem.column_penalty.curvature
    if (
        not ridge.any()
        or ridge.min() > _AMPLE_RIDGE
        or columns.whitener is not None
        or len(ridge) > MOST_COLUMNS
    ):
        return data, problem
    # Many columns cost more to mix, which pays only where the monomials leave few digits.
    if len(ridge) > FEW_MIXED and columns.full and np.sum(whitening(problem) ** 2) < _MOST_INFLATION:
        return data, problem
    working = data.conditioned(problem.user_penalty.curvature[data.intercept :])
    mixing = working.encoder.expansion and working.encoder.expansion.mixing
    if not (mixing and working.encoder.is_conditioned and np.isfinite(mixing.strengths).all()):
        return data, problem
    return working, set_up(working, problem.loss, Penalty(None, mixing.strengths), None, data.intercept)


def refitted_in_working_basis(data: Data, problem: LinearProblem, minimum: Minimum) -> tuple[Data, Minimum]:
    """The minimum under l1 terms or bounds, found again in a working basis if the powers are too alike."""
    if data.encoder.expansion is None or not isinstance(minimum.solver, Newton | InteriorPoint):
        return data, minimum
    if not decimal_newton.is_doubtful(minimum.problem, minimum.solution):
        return data, minimum
    working, terms = data.conditioned(), problem.user_penalty
    expansion = working.encoder.expansion
    if expansion is None or not working.encoder.is_conditioned:
        return data, minimum
    bare = set_up(working, problem.loss, None, None, data.intercept)
    conversion = Conversion(expansion, data.intercept)
    if not terms.in_nonsmooth_term.any():
        # Bounds that the free fit respects change nothing, and leave it its standard errors.
        ridge = LinearProblem.with_penalty(problem.columns, problem.loss, ridge_regularizer(terms.curvature))
        own, free = in_ridge_basis(data, ridge) if terms.curvature.any() else (working, bare)
        with suppress(NoMinimumError):
            unbounded = find_minimum(free, None, None, data.encoder.names)
            if terms.is_free(reported(unbounded, own).params).all():
                return own, unbounded
    if problem.rows.n_columns > _MOST_IN_DECIMALS:
        return data, minimum._replace(solution=minimum.solution.failing(Status.ILL_CONDITIONED, _TOO_MANY))
    bare, found = decimal_newton.minimize_in_decimals(bare, terms, conversion.inverse(), minimum.params)
    encoder = replace(working.encoder, expansion=replace(expansion, restraint=terms))
    found = replace(found, plan=minimum.solution.plan)
    refitted = Minimum(bare, Newton(), found, bare.scaling.to_outer(found.point), np.zeros(0, int))
    return replace(working, encoder=encoder), refitted


def reported(minimum: Minimum, data: Data) -> Reported:
    """The minimum in the columns that the names show."""
    problem, solver, solution, working, dependent = minimum
    expansion = data.encoder.expansion
    if expansion is None or not data.encoder.is_conditioned:
        return Reported(working, working, None, _history(minimum, problem.scaling), dependent)

    conversion = Conversion(expansion, problem.scaling.intercept)
    history = _history(minimum, Chain(conversion, problem.scaling))
    if expansion.restraint is not None and solution.params is not None:
        history.params[-1] = solution.params
        return Reported(solution.params, working, conversion.matrix, history, dependent)
    low = move = np.zeros_like(working)
    is_refinable = isinstance(solver, ClosedForm) and expansion.mixing is None
    is_at_hand = data.source is not None and problem.rows.own is problem.rows
    if is_refinable and is_at_hand and _cancels(problem, conversion.matrix, working):
        working, low = compensated.two_sum(working, _correction(problem, data, expansion, working))
    if len(dependent):
        move, dependent = _move_to_least_norm(problem, conversion.matrix, working)
    params = conversion.to_outer_exactly(working, low, move)
    sizes = problem.scaling.padded(abs(problem.scaling.center) + problem.columns.deviations)
    if np.sum(abs(move) @ sizes) <= _LONGEST_NULL_MOVE * np.sum(abs(working) @ sizes):
        working = working + move
    if isinstance(solver, ClosedForm):
        history.params[-1] = params
    return Reported(params, working, problem.block_diagonal(conversion.matrix), history, dependent)


def _history(minimum: Minimum, reparam: Reparam) -> History:
    problem, (points, _, gradients) = minimum.problem, minimum.solution.history
    gradients = problem.per_predictor(reparam).gradient_to_outer(gradients)
    return History.of(minimum.solution, reparam.to_outer(problem.shaped(points)), gradients)


def _cancels(problem: LinearProblem, matrix: np.ndarray, working: np.ndarray) -> bool:
    """Whether coefficients are small differences of large terms, and need more digits than `working` has."""
    sizes = abs(matrix @ working)
    if problem.n_rows * problem.size <= _SMALL:
        return bool(np.any(abs(matrix).sum(axis=1) * abs(working).max() > _CANCELS_IF_SMALL * sizes))
    return bool(np.mean(abs(matrix) @ abs(working) > _CANCELS * sizes) > _CANCELS_BY_CHANCE)


def _correction(problem: LinearProblem, data: Data, expansion: Expansion, params: np.ndarray) -> np.ndarray:
    """One Newton step for squared loss, from columns, residuals and sums in extra precision."""
    source, scaling = data.resident, problem.scaling
    expansion = replace(expansion, terms=((),) * scaling.intercept + expansion.terms)
    x, vectors = data.encoder.unexpanded(source.inputs), (source.y, source.weights, source.offset)

    def sums(span: slice) -> compensated.Pair:
        y, weights, offset = (None if part is None else part[span].astype(float) for part in vectors)
        return gram.exact_sums(expansion.exactly(x[span]), Block(None, y, weights, offset), params, 1)

    high, low = reduce(compensated.Pair.plus, map(sums, lazy.spans((x.shape[0], max(4 * len(params), 16)))))
    gradient = scaling.gradient_to_inner((high + low)[:-1] / problem.weight)
    return scaling.to_outer(newton_step(whitening(problem), gradient))


def _move_to_least_norm(
    problem: LinearProblem, matrix: np.ndarray, working: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The move to the equally good parameters with the shortest coefficients, and the monomials involved."""
    scaling, skip, count = problem.scaling, int(problem.scaling.intercept), problem.rows.n_columns
    null = problem.columns.dependence(np.arange(count)).rescaled(scaling.scale).null_space(count)
    null = np.vstack([-(scaling.center @ null)[None][:skip], null])
    moves = matrix[skip:] @ null
    moves[abs(moves) <= _NULL_ROUNDING * (abs(matrix[skip:]) @ abs(null))] = 0
    lengths, coef = power_of_two(abs(moves).max(axis=0)), matrix[skip:] @ working.T
    shares = scipy.linalg.lstsq(moves / lengths, -coef, _NULL_ROUNDING / 10, lapack_driver="gelsy")[0]
    return shares.T / lengths @ null.T, np.flatnonzero(moves.any(axis=1))

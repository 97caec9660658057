"""Coefficients that only light or flat rows determine are solved again, on those rows alone.

A group whose weights, or whose Poisson means, are 1e-14 of the others' moves the objective by less than its
rounding, so no test on the whole can tell its right coefficient from a wrong one. Its directions are the null
space of the other rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.design.columns import Columns
from jaxreg.design.reparam import Basis, Chain
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.null_space import held_null_space
from jaxreg.rows import Block, sparse_safe
from jaxreg.solvers.base import Iterate, Solution, Start, stacked
from jaxreg.solvers.certify.certificate import FLAT
from jaxreg.solvers.certify.recession import RecessionError
from jaxreg.solvers.newton.restart import WEIGHTLESS

_MATTERS = 10 * FLAT  # A row with this share of the usual weight and slope or curvature counts in the whole.
_NO_CHANGE = 1e-10  # Along a unit direction of the null space, a prediction's rounding.
_OWN_DIRECTION = 0.5  # The leverage that light rows must have together.


def refined(
    problem: LinearProblem, found: Solution, run: Callable[[LinearProblem, Start], Solution]
) -> Solution:
    """The solution, moved to the best point along the directions that change no other row's prediction."""
    if found.failed or not problem.columns.full or problem.loss.has_layout:
        return found
    if not (found.flat or _light_rows_decide(problem)):
        return found
    point, penalty = found.point, problem.column_penalty
    at, usual = problem.at_hand.evaluate(point, hessian=False), problem.weight / problem.n_rows

    def matters(block: Block) -> np.ndarray:
        _, slopes, curvatures = problem.loss.derivatives(problem.predict(block, point), block.y)
        slopes, curvatures = problem.row_sizes(slopes, curvatures)
        shares = block.weights / (_MATTERS * usual)
        is_steep = shares * slopes >= max(at.slope, at.curvature)
        is_curved = shares * curvatures >= at.curvature
        return (is_steep | is_curved) & (shares >= 1)

    among = np.sort(problem.columns.dependence(np.flatnonzero(~penalty.penalized & ~penalty.bounded)).kept)
    basis = held_null_space(problem, matters, among) if len(among) else None
    if basis is None or not len(basis):
        return found

    def alone(block: Block) -> Block:
        changes = problem.scaling.matrix(block.x) @ basis.T
        changes[matters(block)[:, None] | (abs(changes) < _NO_CHANGE)] = 0
        weight = block.weights * np.where(changes.any(axis=1), 1, WEIGHTLESS)
        return block._replace(x=changes, weight=weight, offset=problem.predict(block, point).T)

    part = LinearProblem.of(Columns(problem.rows.map(alone, len(basis)), intercept=False), problem.loss)
    moves = problem.per_predictor(Chain(Basis(basis.T, np.linalg.pinv(basis), False), part.scaling))
    try:
        best = run(part, Start(np.zeros(part.size)))
    except RecessionError as recession:
        raise RecessionError(moves.to_outer(recession.direction), recession.unbounded) from None
    point = point + moves.to_outer(best.point)
    history = stacked([found.history, Iterate(point, found.history.value[-1], found.history.gradient[-1])])
    found = replace(found, point=point, history=history, params=None)
    return found.failing(best.status, best.message) if best.failed else found


def _light_rows_decide(problem: LinearProblem) -> bool:
    """Whether rows of tiny weight hold enough leverage to have a direction to themselves."""
    columns, limit = problem.columns, FLAT * problem.weight / problem.n_rows
    if columns.statistics.lightest >= limit:
        return False
    if columns.whitener is None:
        return True

    @sparse_safe
    def light_gram(block: Block) -> np.ndarray:
        light = block.take(np.append(np.flatnonzero(block.weights < limit), 0))
        return problem.scaling.design(light.x).gram(light.weights * (light.weights < limit))

    skip = int(problem.scaling.intercept)
    products = problem.rows.reduce(light_gram)[skip:, skip:] / problem.weight
    return bool(np.sum((products @ columns.whitener) * columns.whitener) > _OWN_DIRECTION)

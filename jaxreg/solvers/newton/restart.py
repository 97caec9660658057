"""Standardise anew, without the rows that a fit has settled.

A distant row would otherwise squeeze all others into the last digits of its column.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.design.columns import Columns
from jaxreg.design.reparam import Chain, Inverse
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.linear import Parent
from jaxreg.rows import Block
from jaxreg.solvers.base import LocalModel, Solution, Status
from jaxreg.solvers.certify.certificate import check_for_recession, is_flat
from jaxreg.solvers.certify.vector_recession import VANISHED

Resume = Callable[[LinearProblem, np.ndarray, bool], Solution]
"""Go on from a point, with or without further restarts."""

_SETTLED = 1e-6  # Of the usual slope and curvature.
WEIGHTLESS = 1e-200
"""A factor on a row's weight that removes it from all sums, and leaves no block empty."""
_NEW_SCALE = 1e-3  # A column must shrink to this share for a restart to gain digits.
_LOST_SCALE = 1e-60  # One that shrinks further varied only in the settled rows.


def restarted_if_needed(problem: LinearProblem, solution: Solution, resume: Resume) -> Solution:
    """The solution, or its sequel if it ran out of steps or ended with a direction of no curvature."""
    if not (solution.failed or is_flat(problem, solution, VANISHED)):
        return solution
    unsettled = _without_settled_rows(problem, solution.point)
    if unsettled is None and solution.status is not Status.STEP_LIMIT:
        return solution
    check_for_recession(problem, solution)
    if unsettled is None:
        return replace(resume(problem, solution.point, False).after(solution), plan=solution.plan)

    assert unsettled.parent is not None
    reparam, scaling = unsettled.parent.reparam, unsettled.per_predictor(unsettled.scaling)
    inner, point = replace(unsettled, rows=problem.rows), reparam.to_inner(solution.point)
    guess = resume(unsettled, point, True)
    guessed = guess.point if guess.params is None else scaling.to_inner(guess.params)
    if inner.evaluate(guessed, hessian=False).value < solution.value:
        point = guessed
    rest = resume(inner, point, False)
    assert rest.model is not None
    at = rest.model.at
    check_for_recession(inner, rest)
    # The Hessian would lose in the old coordinates the digits that the new ones gained.
    model = LocalModel(at._replace(gradient=reparam.gradient_to_outer(at.gradient), hessian=None))
    sequel = rest.to_outer(reparam).after(solution)
    return replace(sequel, params=scaling.to_outer(rest.point), model=model, plan=solution.plan)


def _without_settled_rows(problem: LinearProblem, point: np.ndarray) -> LinearProblem | None:
    """The problem on the rows that still have a slope or a curvature, if their scale is very different."""
    old, at = problem.columns, problem.evaluate(point, hessian=False)

    def unsettled(block: Block) -> Block:
        _, slopes, curvatures = problem.loss.derivatives(problem.predict(block, point), block.y)
        slopes, curvatures = problem.row_sizes(slopes, curvatures)
        is_settled = (slopes < _SETTLED * at.slope) & (curvatures < _SETTLED * at.curvature)
        return block._replace(weight=block.weights * np.where(is_settled, WEIGHTLESS, 1))

    rows = problem.rows.map(unsettled, problem.rows.n_columns)
    columns = Columns(rows, old.intercept)
    ratios = columns.scaling.scale / old.scaling.scale
    is_constant = (columns.spreads <= columns.noise) | (ratios < _LOST_SCALE)
    if ratios.min(initial=1) > _NEW_SCALE or np.any(is_constant & (old.spreads > old.noise)):
        return None
    if problem.loss.has_layout:
        new = problem.with_penalty(columns, problem.loss, problem.user_penalty)
    else:
        penalty = problem.penalty.rescaled(old.scaling.padded(ratios)[problem.places])
        new = replace(problem, columns=columns, penalty=penalty)
    parent = Parent(problem, problem.per_predictor(Chain(Inverse(problem.scaling), new.scaling)))
    return replace(new, rows=rows, parent=parent)

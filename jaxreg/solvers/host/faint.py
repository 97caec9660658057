"""Coefficients that only faint rows determine are solved again, on those rows alone.

A group whose weights, or whose Poisson means, are 1e-14 of the others' moves the objective by less than its
rounding, so no test on the whole can tell its right coefficient from a wrong one.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.problem import Columns, Problem
from jaxreg.problem.derivatives import row_terms
from jaxreg.problem.stillness import still_directions
from jaxreg.rows import Block, thrifty
from jaxreg.solvers.host.escape import EscapeError
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked

FAINT = 1e-4
"""A share of the usual weight or curvature."""


def with_faint_rows(problem: Problem, found: Solution, run: Callable[[Problem, Start], Solution]) -> Solution:
    """The solution, moved to the best point along the directions that change no other row's prediction."""
    if found.failure or not problem.columns.full or not (found.flat or light_rows_decide(problem)):
        return found
    frame, point, (l1, l2, low, high) = problem.frame, found.point, problem.penalty
    at, usual = problem.at_hand.evaluate(point, hessian=False), problem.weight / problem.n_rows

    def matters(block: Block) -> np.ndarray:
        _, slopes, curvatures = row_terms(problem.loss, frame.predict(block, point), block.y)
        shares = block.weights / (10 * FAINT * usual)
        felt = (shares * abs(slopes) >= max(at.slope, at.curvature)) | (
            shares * abs(curvatures) >= at.curvature
        )
        return felt & (shares >= 1)

    free = np.flatnonzero(((l1 + l2 == 0) & (low == -np.inf) & (high == np.inf))[frame.intercept :])
    among = np.sort(problem.columns.dependence(free).kept)
    if not len(among) or (basis := still_directions(problem, matters, among)) is None or not len(basis):
        return found

    def alone(block: Block) -> Block:
        changes = frame.design(block.x) @ basis.T
        changes[matters(block)[:, None] | (abs(changes) < 1e-10)] = 0
        weight = block.weights * np.where(changes.any(axis=1), 1, 1e-200)
        return block._replace(x=changes, weight=weight, offset=frame.predict(block, point))

    try:
        part = Problem.of(Columns(problem.rows.map(alone, len(basis)), intercept=False), problem.loss)
        best = run(part, Start(np.zeros(len(basis))))
    except EscapeError as escape:
        raise EscapeError(part.frame.to_user(escape.direction) @ basis, escape.unbounded) from None
    point = point + part.frame.to_user(best.point) @ basis
    trail = stacked([found.trail, Visit(point, found.trail.value[-1], found.trail.gradient[-1])])
    return replace(found, point=point, trail=trail, params=None, failure=best.failure)


def light_rows_decide(problem: Problem) -> bool:
    """Whether rows of tiny weight hold enough leverage to have a direction to themselves."""
    columns, limit = problem.columns, FAINT * problem.weight / problem.n_rows
    if columns.survey.lightest >= limit or columns.whitener is None:
        return bool(columns.survey.lightest < limit)

    @thrifty
    def gram(block: Block) -> np.ndarray:
        light = block.take(np.append(np.flatnonzero(block.weights < limit), 0))
        return problem.frame.gram(light.x, light.weights * (light.weights < limit))

    products = (
        problem.rows.reduce(gram)[problem.frame.intercept :, problem.frame.intercept :] / problem.weight
    )
    return bool(np.sum((products @ columns.whitener) * columns.whitener) > 0.5)

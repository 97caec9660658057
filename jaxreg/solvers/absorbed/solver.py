"""From a problem with absorbed effects to its minimum. The plain pipeline finishes and certifies it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.design.elimination import TOLERANCE, Elimination, Partialled
from jaxreg.objectives.absorbed import AbsorbedProblem
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.whitening import whitening
from jaxreg.solvers.absorbed import nuisance
from jaxreg.solvers.absorbed.irls import (
    MOST_STEPS,
    IrlsRun,
    Point,
    Projection,
    irls,
    refuse_hidden_recession,
)
from jaxreg.solvers.base import Iterate, Start, Status, stacked
from jaxreg.solvers.pipeline import Minimum, find_minimum
from jaxreg.solvers.plan import Coordinates
from jaxreg.solvers.start import undefined_loss

_START_TOLERANCE = 1e-4  # Of an elimination whose result is only a start.

_FAILURES = {
    Status.STEP_LIMIT: f"Newton's method had not converged after {MOST_STEPS} steps. Check that the loss is "
    "smooth, and that each level has a minimum.",
    Status.NO_PROGRESS: "Newton's method found no better point, yet the optimality test fails. With absorbed "
    "effects the loss must be smooth.",
    Status.ILL_CONDITIONED: "The absorbed factors are so weakly connected that their effects were not found "
    "to full accuracy. Absorb fewer factors.",
}


class Absorbed(NamedTuple):
    minimum: Minimum
    """That of the concentrated problem."""
    effects: np.ndarray
    column_effects: np.ndarray
    """What was partialled out of each column."""
    problem: AbsorbedProblem
    """As it was solved: an estimated parameter is in its loss."""
    stage: int
    """That of `Elimination` which the factors needed."""


def find_absorbed_minimum(problem: AbsorbedProblem, signs: np.ndarray, names: Sequence[str]) -> Absorbed:
    """`signs` are the `recession_signs`, by position. It raises `SeparationError` if there is no minimum."""
    block, indicators = problem.block, problem.indicators
    signs = signs if block.kept is None else signs[block.kept]
    offset = 0.0 if block.offset is None else block.offset
    elimination = Elimination(indicators, None if block.weight is None else problem.shares)
    table = np.empty((indicators.n_rows, block.x.shape[1] + 1))
    table[:, :-1], table[:, -1] = block.x, block.response
    _, effects, is_solved = elimination.partial_out(table)
    columns = Partialled(table[:, :-1], effects[:, :-1], is_solved)
    known = block.y - table[:, -1]  # The offset and the effects' part of the response.
    effects = effects[:, -1]
    plain = problem.concentrated(columns, known)
    if problem.loss.is_squared:
        minimum = _with_history(find_minimum(plain, None, None, names), None, is_solved)
        effects = effects - columns.effects @ minimum.params
        return Absorbed(minimum, effects, columns.effects, problem, elimination.stage)

    basis = whitening(plain) / plain.scaling.scale[:, None]
    projection = Projection(elimination, table, columns.effects, basis)
    coef = basis @ (basis.T @ (plain.columns.cross * plain.scaling.scale))
    least_squares = Point(coef, effects - columns.effects @ coef, columns.residuals @ coef + known)
    if problem.loss.needs_scale:
        problem, end = nuisance.with_estimated_scale(problem, projection, least_squares)
    elif problem.loss.needs_estimate:
        point, _ = _start(problem.with_parameter(1.0), projection, least_squares, offset)
        problem, end = nuisance.with_estimated_alpha(problem, projection, point, signs)
    else:
        end = irls(problem, projection, *_start(problem, projection, least_squares, offset), signs)

    *_, slopes, curvatures = problem.terms(end.point.predictions)
    refuse_hidden_recession(problem, projection, end.point, signs, slopes)
    if not (curvatures.any() or end.status is Status.STOPPED):
        raise ValueError(f"{problem.loss} loss has no curvature, and absorbed effects need a smooth loss.")
    if curvatures.min() < 0 or end.status is not Status.STOPPED:
        projection.reweight(problem.information(curvatures), 0.0, TOLERANCE)
    columns, coef = projection.columns, end.point.coef
    plain = problem.concentrated(columns, end.point.predictions - columns.residuals @ coef)
    minimum = find_minimum(replace(plain, has_minimum=True), None, Start(plain.scaling.to_inner(coef)), names)
    effects = end.point.effects + columns.effects @ (coef - minimum.params)
    minimum = _with_history(minimum, end, columns.is_solved)
    return Absorbed(minimum, effects, columns.effects, problem, projection.elimination.stage)


def _with_history(minimum: Minimum, end: IrlsRun | None, is_solved: bool) -> Minimum:
    """With the steps that led to it, and any failure of theirs."""
    solution, scaling = minimum.solution, minimum.problem.scaling
    plan = replace(solution.plan, coordinates=(Coordinates.PARTIALLED,), sample_rows=0)
    solution = replace(solution, plan=plan)
    status = Status.STOPPED if is_solved else Status.ILL_CONDITIONED
    if end is not None:
        points, values, gradients = stacked(end.iterates)
        earlier = Iterate(scaling.to_inner(points), values, scaling.gradient_to_inner(gradients))
        solution = replace(solution, history=stacked([earlier, solution.history]))
        status = status if end.status is Status.STOPPED else end.status
    if status is not Status.STOPPED:
        solution = solution.failing(status, _FAILURES[status])
    return minimum._replace(solution=solution)


def _start(
    problem: AbsorbedProblem, projection: Projection, least_squares: Point, offset: np.ndarray | float
) -> tuple[Point, float]:
    """The best of a constant and a regression, and a typical distance from a prediction to its best."""
    baseline, indicators, link = problem.baseline, problem.indicators, problem.loss.family.link
    level = starts(baseline, constant=True)[0]
    effects = np.zeros(indicators.n_levels)
    effects[indicators.spans[0]] = level
    constant = Point(0 * least_squares.coef, effects, np.full(indicators.n_rows, level) + offset)
    regression = least_squares if link is None else _on_link_scale(problem, projection, offset)
    values = np.array([problem.terms(each.predictions).value for each in (constant, regression)])
    values[np.isnan(values)] = np.inf
    if values.min() == np.inf:
        raise undefined_loss(baseline, level)
    point = regression if values[1] < values[0] else constant
    if link is not None and not problem.loss.is_custom:
        return point, 1.0
    terms = problem.terms(point.predictions)
    slope, curvature = problem.shares @ abs(terms.slopes), problem.shares @ abs(terms.curvatures)
    at = baseline.evaluate(level, hessian=False)._replace(slope=slope, curvature=curvature)
    unit = float(trust_radius(baseline, at))
    if problem.loss.family.convex is False and link is None:
        point = nuisance.resistant_start(problem, projection, least_squares)
    return point, unit


def _on_link_scale(problem: AbsorbedProblem, projection: Projection, offset: np.ndarray | float) -> Point:
    """One step from means halfway between each target and its level's mean, which the link can take."""
    y, indicators = problem.block.y, problem.indicators
    codes = indicators.codes[indicators.by_size[0]]
    means = np.bincount(codes, y) / np.bincount(codes)
    assert problem.loss.family.link is not None
    guess = np.asarray(problem.loss.family.link((y + means[codes]) / 2), float)
    curvatures = abs(problem.terms(guess).curvatures)
    if not np.isfinite(guess.sum() + curvatures.sum()):
        guess, curvatures = np.zeros(len(y)), np.ones(len(y))
    found = projection.regress(problem.information(curvatures), guess - offset, _START_TOLERANCE)
    return found._replace(predictions=found.predictions + offset)

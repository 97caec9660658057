"""From a posed problem to its one answer, whatever the solver."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg.errors import NoMinimumError, listed
from jaxreg.linalg.quadratic import is_inside
from jaxreg.problem import Problem
from jaxreg.solvers.choice import choose, default_solver
from jaxreg.solvers.closed_form import ClosedForm
from jaxreg.solvers.host.escape import EscapeError
from jaxreg.solvers.host.scale import with_estimated_scale
from jaxreg.solvers.host.separation import Separation, separation
from jaxreg.solvers.skeleton import Solution, Solver, Start, nothing_to_fit


class Minimum(NamedTuple):
    problem: Problem
    """As it was solved: an estimated threshold is in its loss."""
    solver: Solver
    solution: Solution
    params: np.ndarray
    """In the user's units."""
    dependent: np.ndarray
    """The columns whose coefficients the objective does not determine."""


def find_minimum(problem: Problem, solver: Any, start: Start | None, names: Sequence[str]) -> Minimum:
    """Solve, and of equally good answers take the shortest. `names` are the columns', for messages."""
    chosen = choose(problem, solver)
    largest = max(-problem.columns.survey.lowest, problem.columns.survey.highest)
    if largest and not isinstance(chosen, ClosedForm) and not 1e-60 < largest < 1e100:
        raise ValueError(f"The largest target is {largest:.1e}, outside 1e-60 to 1e100. Rescale y.")
    try:
        if not problem.size:
            solution = nothing_to_fit(problem)
        elif problem.loss.needs_scale:
            problem, solution = with_estimated_scale(problem, start, chosen.run, _by_default)
        else:
            if start is None and problem.loss.family.convex is False:
                start = Start(_by_default(replace(problem, loss=losses.absolute), None).point)
            solution = chosen.run(problem, start)
    except EscapeError as escape:
        if escape.unbounded:
            raise NoMinimumError(
                "No minimum exists: on these targets the loss has no lower bound. Check that y is in the "
                "range that the loss expects; a log-loss needs 0 and 1.",
                ["intercept"] * problem.frame.intercept + list(names),
            ) from None
        found = separation(problem, escape.direction, lambda part: _by_default(part, None))
        raise _no_minimum(problem, found, [names[column] for column in found.columns]) from None
    params, dependent = shortest(problem, solution, solution.point)
    return Minimum(problem, chosen, solution, params, dependent)


def _by_default(problem: Problem, start: Start | None) -> Solution:
    return default_solver(problem).run(problem, start)


def shortest(problem: Problem, solution: Solution, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shortest parameters in the user's units with the point's predictions and penalty, and the columns
    that could move."""
    frame, skip = problem.frame, int(problem.frame.intercept)
    params = frame.to_user(point) if solution.params is None else solution.params
    if problem.columns.whitener is not None:
        return params, np.zeros(0, int)
    if solution.dependent is not None:
        return params, solution.dependent
    (l1, l2, low, high), coef = problem.penalty.take(slice(skip, None)), params[skip:]
    movable = (l2 == 0) & (l1 == 0)
    if solution.gradient is not None:
        # Under l1, weight can shift among the columns that pull equally hard, each keeping its sign.
        slope, inside = solution.gradient[skip:], is_inside(point[skip:], l1, low, high)
        side = np.where(l1 > 0, np.copysign(1, np.where(coef != 0, coef, -slope)), 0)
        allowed = 1e-7 * np.where(l1 > 0, l1, np.abs(solution.trail.gradient[0]).max())
        movable = (l2 == 0) & (inside | (np.abs(slope + l1 * side) <= allowed))
        low, high = np.where(side > 0, np.maximum(low, 0), low), np.where(side < 0, np.minimum(high, 0), high)
    dependence = problem.columns.dependence(np.flatnonzero(movable & (low < high)))
    if not len(dependence.dropped):
        return params, dependence.dropped
    best = dependence.rescaled(frame.scale).shortest(coef, low / frame.scale, high / frame.scale)
    best[(l1 > 0) & (np.abs(best * frame.scale) < 1e-13 * np.abs(best * frame.scale).max())] = 0
    best = np.clip(best, low / frame.scale, high / frame.scale)
    # Near-ties and extreme units can defeat the projection; the answer in hand is a minimiser too.
    drift = np.abs(dependence.shift((best - coef) * frame.scale)).max(initial=0)
    dearer = l1 @ (np.abs(best * frame.scale) - np.abs(coef * frame.scale)) > 1e-9 * abs(solution.value)
    best = best if drift <= 1e-11 * np.abs(coef * frame.scale).max() and not dearer else coef
    # The old intercept may be a large sum, whose rounding the new one need not inherit.
    level, moved = (point[:skip], -best) if solution.params is None else (params[:skip], coef - best)
    level = level + problem.columns.residues @ ((coef - best) * frame.scale)
    return np.append(level + frame.center @ moved, best), dependence.involved


def _no_minimum(problem: Problem, found: Separation, names: list[str]) -> NoMinimumError:
    if not names:
        cause = (
            "the loss falls for ever as the intercept grows, as it does when every target is 0 or every one 1"
        )
        return NoMinimumError(f"No minimum exists: {cause}. Check y.", ["intercept"], found.rows)
    many = len(names) > 1
    if problem.loss.is_custom:
        effect = f"let{'s' * (not many)} the loss fall for ever (as when classes are separated)"
    elif problem.loss.is_binary:
        effect = f"separate{'s' * (not many)} the classes"
    else:
        effect = f"single{'s' * (not many)} out rows whose targets are all zero"
    subject, coefficients = (
        ("columns", "their coefficients grow") if many else ("column", "its coefficient grows")
    )
    if found.is_complete:
        advice = "Every row is fitted perfectly in the limit. Add a penalty such as penalties.l2(1e-3)."
    else:
        rows = f"{len(found.rows):,} row{'s' * (len(found.rows) != 1)}"
        advice = (
            f"Drop the {rows} in this error's .rows, which say nothing about the other coefficients. "
            "A penalty such as penalties.l2(1e-3) gives a minimum too, but changes the estimates."
        )
    return NoMinimumError(
        f"No minimum exists: {subject} {listed(names)} {effect}, so {coefficients} without bound. {advice}",
        names,
        found.rows,
    )

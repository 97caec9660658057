"""A first point at which the loss is finite, and not absurd."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.derivatives import row_terms
from jaxreg.problem.local import LocalModel
from jaxreg.problem.start import starts
from jaxreg.rows import Block
from jaxreg.solvers.host.escape import extent
from jaxreg.solvers.skeleton import Start

E = TypeVar("E", bound=Evaluation | LocalModel)


def first_finite(
    problem: Problem, start: Start | None, evaluate: Callable[[np.ndarray], E]
) -> tuple[np.ndarray, E]:
    """The user's start, or the best default one at which the loss is finite, with its evaluation."""
    candidates = [start.point] if start else starts(problem)
    for point in candidates:
        at = evaluate(point)
        if np.isfinite(at.value):
            return point, at
    raise undefined_loss(problem, candidates[0])


def undefined_loss(problem: Problem, point: np.ndarray) -> ValueError:
    """The error for a start at which the loss is not finite, naming the first such row."""

    def first(block: Block) -> list[tuple[int, float, float]]:
        predictions = problem.frame.predict(block, point)
        bad = np.flatnonzero(~np.isfinite(row_terms(problem.loss, predictions, block.y)[0]))
        return [(block.position(row), predictions[row], block.y[row]) for row in bad[:1]]

    found = problem.rows.reduce(first, merge=lambda a, b: a or b)
    place = "in row {}, for prediction {:g} and target {:g}".format(*found[0]) if found else "in sum"
    return ValueError(
        f"loss is not finite {place}. Check the targets' range, or pass a start= where the loss is defined."
    )


def sensible(
    problem: Problem, point: np.ndarray, at: Evaluation, evaluate: Callable[[np.ndarray], Evaluation]
) -> tuple[np.ndarray, Evaluation]:
    """The default start instead of a wild one, from which Newton's method gains only a factor of e a step."""
    ordinary = 1e4 * extent(problem)
    if problem.loss.family.convex is False or (at.slope <= ordinary and at.value <= ordinary**2):
        return point, at
    usual = starts(problem)[0]
    return (
        (usual, evaluate(usual)) if problem.evaluate(usual, hessian=False).value < at.value else (point, at)
    )

"""A first point at which the loss is finite, and not absurd."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.hessian_operator import HessianOperator
from jaxreg.objectives.start import extent, starts
from jaxreg.rows import Block
from jaxreg.solvers.base import Start

_WILD = 1e4  # Times the size of an ordinary prediction.
E = TypeVar("E", bound=Evaluation | HessianOperator)


def first_finite(
    problem: LinearProblem, start: Start | None, evaluate: Callable[[np.ndarray], E]
) -> tuple[np.ndarray, E]:
    """The user's start, or the best default one at which the loss is finite, with its evaluation."""
    candidates = [start.point] if start else starts(problem)
    for point in candidates:
        at = evaluate(point)
        if np.isfinite(at.value):
            return point, at
    raise undefined_loss(problem, candidates[0])


def undefined_loss(problem: LinearProblem, point: np.ndarray) -> ValueError:
    """The error for a start at which the loss is not finite, naming the first such row."""

    def first(block: Block) -> list[tuple[int, str, str]]:
        predictions = problem.predict(block, point)
        bad = np.flatnonzero(~np.isfinite(problem.loss.derivatives(predictions, block.y)[0]))
        return [(block.position(row), _shown(predictions.T[row]), _shown(block.y[row])) for row in bad[:1]]

    found = problem.rows.reduce(first, merge=lambda a, b: a or b)
    place = "in row {}, for prediction {} and target {}".format(*found[0]) if found else "in sum"
    return ValueError(
        f"loss is not finite {place}. Check the targets' range, or pass a start= where the loss is defined."
    )


def _shown(numbers: np.ndarray) -> str:
    return ", ".join(f"{number:g}" for number in np.ravel(numbers))


def default_if_wild(
    problem: LinearProblem, point: np.ndarray, at: Evaluation, evaluate: Callable[[np.ndarray], Evaluation]
) -> tuple[np.ndarray, Evaluation]:
    """The default start instead of a wild one, from which Newton's method gains only a factor of e a step."""
    ordinary = _WILD * extent(problem)
    if problem.loss.family.convex is False or (at.slope <= ordinary and at.value <= ordinary**2):
        return point, at
    usual = starts(problem)[0]
    return (
        (usual, evaluate(usual)) if problem.evaluate(usual, hessian=False).value < at.value else (point, at)
    )

"""Keep the units of several predictors in step with their curvatures.

Newton's damping and its optimality test compare the predictors. Where a scale parameter falls by orders of
magnitude, the curvature of the mean that it scales rises by twice as many, and they stop being comparable.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.backend import EPS
from jaxreg.errors import NoMinimumError
from jaxreg.linalg.dense import power_of_two
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.solvers.base import Iterate, Solution, Start, Status

_MOST_IMBALANCE = 1e6  # Between two predictors' curvatures.
_MOST_ROUNDS = 6
_ROUNDING_UNITS = 1e3  # A unit of fewer rounding errors of the predictions measures only those.
_COLLAPSE = (
    "No minimum exists: the columns fit the targets exactly, so their scale falls toward zero for ever. "
    "Use fewer columns or more rows."
)


def with_balanced_units(
    problem: RaggedProblem, start: Start | None, solve: Callable[[RaggedProblem, Start | None], Solution]
) -> tuple[RaggedProblem, Solution]:
    """The problem in units that suit its minimum, and its solution."""
    solution = solve(problem, start)
    for _ in range(_MOST_ROUNDS):
        curvatures = _curvatures(problem, solution)
        if not is_unbalanced(curvatures) or solution.status is Status.FIXED_LENGTH:
            break
        ratios = power_of_two(np.where(curvatures > 0, curvatures, 1) ** -0.5)
        problem, growth = problem.in_units(problem.scaling.units * ratios), 1 / ratios[problem.layout.owners]
        points, values, gradients = solution.history
        earlier = replace(solution, history=Iterate(points * growth, values, gradients / growth))
        point = solution.point * growth
        if problem.magnitude(point) * EPS * _ROUNDING_UNITS > 1:
            raise NoMinimumError(_COLLAPSE)
        solution = solve(problem, Start(point)).after(earlier)
    return problem, solution


def is_unbalanced(curvatures: np.ndarray) -> bool:
    curvatures = curvatures[curvatures > 0]
    return bool(len(curvatures) and _MOST_IMBALANCE * curvatures.min() < curvatures.max() < np.inf)


def predictor_curvatures(problem: RaggedProblem, hessian: np.ndarray) -> np.ndarray:
    """The loss's mean curvature in each predictor; zero for one that has no parameters."""
    layout = problem.layout
    count, diagonal = len(layout.predictors), abs(hessian.diagonal() - problem.penalty.curvature)
    sizes = np.bincount(layout.owners, problem.units, count)
    return np.bincount(layout.owners, diagonal, count) / np.where(sizes > 0, sizes, np.inf)


def _curvatures(problem: RaggedProblem, solution: Solution) -> np.ndarray:
    hessian = solution.hessian
    if hessian is None:
        hessian = problem.at_hand.evaluate(solution.point).hessian
    return predictor_curvatures(problem, hessian)

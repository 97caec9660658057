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

_MOST_IMBALANCE = 1e6  # Between two predictors' curvatures, or one's and the 1 that its unit should give.
_MOST_ROUNDS = 6
_ROUNDING_UNITS = 1e3  # A unit of fewer rounding errors of the predictions measures only those.
_MOST_SHRINKAGE = 1e30  # Of a unit. Predictions of exactly zero have no rounding to meet.
_COLLAPSE = (
    "No minimum exists: the columns fit the observed targets exactly, so their scale falls toward zero for "
    "ever. Use fewer columns or more rows."
)


def with_balanced_units(
    problem: RaggedProblem, start: Start | None, solve: Callable[[RaggedProblem, Start | None], Solution]
) -> tuple[RaggedProblem, Solution]:
    """The problem in units that suit its minimum, and its solution."""
    solution, first_units = solve(problem, start), problem.scaling.units
    for _ in range(_MOST_ROUNDS):
        curvatures = _curvatures(problem, solution)
        known = curvatures[(curvatures > 0) & (curvatures < np.inf)]
        if solution.status is Status.FIXED_LENGTH or not len(known):
            break
        ratios = power_of_two(np.where(np.isin(curvatures, known), curvatures, 1) ** -0.5)
        balanced, growth = problem.in_units(problem.scaling.units * ratios), 1 / ratios[problem.layout.owners]
        shrinkage = (first_units / balanced.scaling.units).max()
        is_rounding = balanced.magnitude(solution.point * growth) * EPS * _ROUNDING_UNITS > 1
        if shrinkage > (_ROUNDING_UNITS if is_rounding else _MOST_SHRINKAGE):
            raise NoMinimumError(_COLLAPSE)
        if known.max() < _MOST_IMBALANCE * known.min(initial=1):
            break
        points, values, gradients = solution.history
        earlier = replace(solution, history=Iterate(points * growth, values, gradients / growth))
        problem, solution = balanced, solve(balanced, Start(solution.point * growth)).after(earlier)
    return problem, solution


def _curvatures(problem: RaggedProblem, solution: Solution) -> np.ndarray:
    """The loss's mean curvature in each predictor; zero for one that has no parameters."""
    hessian, layout = solution.hessian, problem.layout
    if hessian is None:
        hessian = problem.at_hand.evaluate(solution.point).hessian
    count, diagonal = len(layout.predictors), abs(hessian.diagonal() - problem.penalty.curvature)
    sizes = np.bincount(layout.owners, problem.units, count)
    return np.bincount(layout.owners, diagonal, count) / np.where(sizes > 0, sizes, np.inf)

"""A loss's own parameter beside absorbed effects: a robust threshold, or the negative binomial's alpha."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg import losses
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.absorbed import AbsorbedProblem, OwnRows
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.absorbed.newton import Descent, Point, Projection, descend
from jaxreg.solvers.base import Status
from jaxreg.solvers.nuisance.alpha import implied_alpha
from jaxreg.solvers.nuisance.fixed_point import MOST_ROUNDS, Tried, next_value
from jaxreg.solvers.nuisance.scale import NORMAL_MAD

_SETTLED = 1e-9
_COLLAPSED = 1e-6  # Beside the first threshold, one that is on its way to zero.
_NO_RECESSION = np.zeros(1)


def resistant_start(problem: AbsorbedProblem, projection: Projection, point: Point) -> Point:
    """For a loss that is not convex. The start picks the minimum, so outliers must not lead it astray."""
    if not (scale := _residual_scale(problem, point)):
        return point
    return descend(replace(problem, loss=losses.huber(scale)), projection, point, scale, _NO_RECESSION).point


def with_estimated_scale(
    problem: AbsorbedProblem, projection: Projection, point: Point
) -> tuple[AbsorbedProblem, Descent]:
    """Solve `threshold = tuning * median(|r|) / 0.6745`, for the residuals `r` of that threshold's fit."""
    if problem.loss.family.convex is False:
        point = resistant_start(problem, projection, point)
    tuning = problem.loss.family.tuning or 0.0
    first = tuning * _residual_scale(problem, point)

    def run(threshold: float, point: Point) -> tuple[Descent, float]:
        if threshold <= _COLLAPSED * max(first, _COLLAPSED * abs(point.predictions).mean()):
            raise ValueError(
                f"The absorbed effects fit half of the rows exactly, which leaves {problem.loss} no scale. "
                "Pass the threshold."
            )
        end = descend(problem.with_parameter(threshold), projection, point, threshold, _NO_RECESSION)
        return end, tuning * _residual_scale(problem, end.point)

    return _fixed_point(problem, run, first, point)


def with_estimated_alpha(
    problem: AbsorbedProblem, projection: Projection, point: Point, signs: np.ndarray
) -> tuple[AbsorbedProblem, Descent]:
    """By maximum likelihood, in turn with the coefficients and the effects."""

    def run(alpha: float, point: Point) -> tuple[Descent, float]:
        end = descend(problem.with_parameter(alpha), projection, point, 1.0, signs)
        fitted = problem.block._replace(x=problem.block.x[:, :0], offset=end.point.predictions)
        at_means = LinearProblem.of(Columns(OwnRows(fitted), False), problem.loss)
        return end, implied_alpha(at_means, np.zeros(0), alpha)

    problem, end = _fixed_point(problem, run, 1.0, point)
    return replace(problem, loss=replace(problem.loss, is_estimated=True)), end


def _fixed_point(
    problem: AbsorbedProblem, run: Callable[[float, Point], tuple[Descent, float]], value: float, point: Point
) -> tuple[AbsorbedProblem, Descent]:
    """`run` fits at one value of the parameter, and gives the value that its fit implies."""
    tried: Tried = []
    for _ in range(MOST_ROUNDS):
        end, implied = run(value, point)
        if end.status is not Status.STOPPED or abs(implied - value) <= _SETTLED * value:
            return problem.with_parameter(value), end
        if tried and abs(value - tried[-1][0]) < _SETTLED * value / 100:
            tried = []  # The bracket closed on a jump between local minima.
        tried.append((value, implied - value))
        # Secants would only approach a limit of zero.
        point, value = end.point, next_value(tried, implied) if implied else 0.0
    raise ValueError(
        f"Beside these absorbed effects, the parameter of {problem.loss} did not settle. Pass it."
    )


def _residual_scale(problem: AbsorbedProblem, point: Point) -> float:
    return weighted_median(abs(point.predictions - problem.block.y), problem.block.weight) / NORMAL_MAD

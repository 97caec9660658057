"""A loss's own parameter beside absorbed effects: a robust threshold, or the negative binomial's alpha."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg import losses
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.absorbed import AbsorbedProblem, OwnRows
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.absorbed.irls import IrlsRun, Point, Projection, irls
from jaxreg.solvers.base import Status
from jaxreg.solvers.nuisance.alpha import implied_alpha
from jaxreg.solvers.nuisance.fixed_point import MOST_ROUNDS, Tried, next_value, recorded
from jaxreg.solvers.nuisance.scale import NORMAL_MAD

_SETTLED = 1e-9  # The share by which the parameter may differ from the one that its fit implies.
_COLLAPSED = 1e-6  # Beside the first threshold, one that is on its way to zero.
_NO_RECESSION = np.zeros(1)  # The `recession_signs` of a loss that always has a minimum.


def resistant_start(problem: AbsorbedProblem, projection: Projection, point: Point) -> Point:
    """For a loss that is not convex. The start picks the minimum, so outliers must not lead it astray."""
    if not (scale := _residual_scale(problem, point)):
        return point
    return irls(replace(problem, loss=losses.huber(scale)), projection, point, scale, _NO_RECESSION).point


def with_estimated_scale(
    problem: AbsorbedProblem, projection: Projection, point: Point
) -> tuple[AbsorbedProblem, IrlsRun]:
    """Solve `threshold = tuning * median(|r|) / 0.6745`, for the residuals `r` of that threshold's fit."""
    if problem.loss.family.convex is False:
        point = resistant_start(problem, projection, point)
    tuning = problem.loss.family.tuning or 0.0
    first = tuning * _residual_scale(problem, point)

    def run(threshold: float, point: Point) -> tuple[IrlsRun, float]:
        if threshold <= _COLLAPSED * max(first, _COLLAPSED * abs(point.predictions).mean()):
            raise ValueError(
                f"The absorbed effects fit half of the rows exactly, which leaves {problem.loss} no scale. "
                "Pass the threshold."
            )
        end = irls(problem.with_parameter(threshold), projection, point, threshold, _NO_RECESSION)
        return end, tuning * _residual_scale(problem, end.point)

    return _fixed_point(problem, run, first, point)


def with_estimated_alpha(
    problem: AbsorbedProblem, projection: Projection, point: Point, signs: np.ndarray
) -> tuple[AbsorbedProblem, IrlsRun]:
    """By maximum likelihood, in turn with the coefficients and the effects."""

    def run(alpha: float, point: Point) -> tuple[IrlsRun, float]:
        end = irls(problem.with_parameter(alpha), projection, point, 1.0, signs)
        fitted = problem.block._replace(x=problem.block.x[:, :0], offset=end.point.predictions)
        at_means = LinearProblem.of(Columns(OwnRows(fitted), False), problem.loss)
        return end, implied_alpha(at_means, np.zeros(0), alpha)

    problem, end = _fixed_point(problem, run, 1.0, point)
    return replace(problem, loss=replace(problem.loss, is_estimated=True)), end


def _fixed_point(
    problem: AbsorbedProblem, run: Callable[[float, Point], tuple[IrlsRun, float]], value: float, point: Point
) -> tuple[AbsorbedProblem, IrlsRun]:
    """`run` fits at one value of the parameter, and gives the value that its fit implies."""
    tried: Tried = []
    for _ in range(MOST_ROUNDS):
        end, implied = run(value, point)
        if end.status is not Status.STOPPED or abs(implied - value) <= _SETTLED * value:
            return problem.with_parameter(value), end
        tried = recorded(tried, value, implied, _SETTLED)
        # Secants would only approach a limit of zero.
        point, value = end.point, next_value(tried, implied) if implied else 0.0
    raise ValueError(
        f"Beside these absorbed effects, the parameter of {problem.loss} did not settle. Pass it."
    )


def _residual_scale(problem: AbsorbedProblem, point: Point) -> float:
    return weighted_median(abs(point.predictions - problem.block.y), problem.block.weight) / NORMAL_MAD

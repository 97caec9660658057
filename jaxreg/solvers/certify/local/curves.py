"""The optimality test on a curve, with the Gauss-Newton Hessian."""

from dataclasses import dataclass

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.objectives import Evaluation
from jaxreg.objectives.curve import CurveProblem
from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.certify.local.certify import certify
from jaxreg.solvers.certify.local.model import Candidate, Sample
from jaxreg.solvers.certify.local.verdict import Verdict
from jaxreg.solvers.newton_step import is_finite

_LEEWAY = 10
"""A solver tests a damped step, or stops on a duality gap. The test's own measure may be this much larger."""


@dataclass(frozen=True)
class CurveObjective:
    problem: CurveProblem
    width: Array | None
    """For a loss with kinks, the half-width of the secants that stand for its derivatives."""

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.problem.penalty.low, self.problem.penalty.high

    def sample(self, point: Array, vector: Array) -> Sample:
        return _sample(self.problem.evaluate(point, self.width), vector)

    def response(self, point: Array, direction: Array, yardstick: Array) -> Response:
        return self.problem.response(point, direction, yardstick)


def allowance(at: Evaluation, tol: float) -> Array:
    """How far above the minimum Levenberg-Marquardt may stop.

    Its `tol` bounds the cosine between the rows' slopes and the Jacobian's columns: for least squares, the
    relative offset of Bates and Watts (1981).
    """
    curvature = namespace(at.gradient).where(at.curvature > 0, at.curvature, np.inf)
    return _LEEWAY * ((tol * at.slope) ** 2 / curvature + at.slack)


def certify_curve(
    objective: CurveObjective, point: np.ndarray, at: Evaluation, start: np.ndarray, tolerance: float
) -> Verdict:
    """The verdict at a point that was reached from `start`, and whose evaluation is `at`."""
    candidate = _with_true_zeros(objective, curve_candidate(objective.problem, point, at, tolerance), start)
    hessian = objective.problem.evaluate(candidate.point, objective.width).hessian
    return certify(objective, candidate, hessian).unless_run_off(point, start)


def curve_candidate(problem: CurveProblem, point: Array, at: Evaluation, tolerance: Array) -> Candidate:
    """Its significant change is the residuals' variance over their number, in the units of the loss."""
    curvature = namespace(point).where(at.curvature > 0, at.curvature, np.inf)
    significant = at.slope**2 / curvature / len(problem.curve.y)
    return Candidate(point, _sample(at, point), abs(at.hessian.diagonal()), tolerance, significant)


def _with_true_zeros(objective: CurveObjective, candidate: Candidate, start: np.ndarray) -> Candidate:
    """A height that is zero but for rounding leaves its shape's parameters truly idle, and not just faint."""
    problem = objective.problem
    zeroed = problem.penalty.project(np.where(candidate.vanished(start), 0, candidate.point))
    at = problem.evaluate(zeroed, objective.width)
    if not (is_finite(at) and at.value <= candidate.at.value + candidate.slack):
        return candidate
    return curve_candidate(objective.problem, zeroed, at, candidate.tolerance)


def _sample(at: Evaluation, vector: Array) -> Sample:
    return Sample(at.value, at.gradient, at.hessian @ vector, at.rounding)

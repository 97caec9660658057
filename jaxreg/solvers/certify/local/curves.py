"""The optimality test on a curve, with the Gauss-Newton Hessian."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.objectives import Evaluation
from jaxreg.objectives.curve import CurveProblem
from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.candidate import NEAR_ZERO, Candidate, Sample, sizes
from jaxreg.solvers.certify.local.certificate import verdict_by_hessian
from jaxreg.solvers.certify.local.verdict import Finding, Verdict
from jaxreg.solvers.newton_step import is_finite

NUDGE = 0.1  # The share by which parameters are moved off a special value, such as zero or one another's.
_LEEWAY = 10  # A solver tests a damped step or a duality gap, which may be this much below our measure.


@dataclass(frozen=True)
class CurveTest:
    """An `OptimalityTest`."""

    problem: CurveProblem
    start: Array
    tol: float
    """A bound on the cosine between the rows' slopes and the Jacobian's columns: for least squares, the
    relative offset of Bates and Watts (1981)."""
    names: Sequence[str] = ()
    step_tol: float = 0.0
    """A first-order solver may also stop short by this share of the parameters."""
    width: Array | None = None
    """For a loss with kinks, the half-width of the secants that stand for its derivatives."""

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.problem.penalty.low, self.problem.penalty.high

    def sample(self, point: np.ndarray, vector: np.ndarray | None = None) -> Sample:
        at = self.problem.evaluate(point, self.width)
        return Sample(at.value, at.gradient, at.rounding, None if vector is None else at.hessian @ vector)

    def response(self, point: np.ndarray, direction: np.ndarray, generic: np.ndarray) -> Response:
        return self.problem.response(point, direction, generic)

    def verdict(self, solution: Solution) -> Verdict:
        point, width = solution.point, solution.width
        problem = self.problem.finite_at(point, width)
        test = replace(self, problem=problem, width=width)
        at = problem.evaluate(point, width)
        candidate = test.candidate(point, at)
        zeroed = test.with_true_zeros(candidate)
        new = problem.evaluate(zeroed, width)
        if is_finite(new) and new.value <= at.value + candidate.slack:
            at, candidate = new, replace(test.candidate(zeroed, new), tolerance=candidate.tolerance)
        verdict = verdict_by_hessian(candidate, at.hessian).unless_diverged(self.start)
        # If it is flat because a height is zero, the result should say zero.
        return verdict._replace(point=point, lowest=point) if verdict.finding is Finding.MINIMUM else verdict

    def candidate(self, point: Array, at: Evaluation) -> Candidate:
        diagonal = abs(at.hessian.diagonal())
        # For least squares, the residuals' variance; and so in the units of any loss.
        variance = at.slope**2 / namespace(point).where(at.curvature > 0, at.curvature, np.inf)
        tolerance = _LEEWAY * (self.tol**2 * variance + at.slack)
        if self.step_tol:
            tolerance += self.step_tol**2 * (diagonal @ point**2)
        sample = Sample(at.value, at.gradient, at.rounding)
        return Candidate(self, point, sample, diagonal, tolerance, variance / len(self.problem.curve.y))

    def with_true_zeros(self, candidate: Candidate) -> Array:
        """Its point, with zeros for what is zero but for rounding. Such a height makes its shape inert."""
        point = candidate.point
        is_small = abs(point) <= NEAR_ZERO * sizes(self.start)
        has_no_effect = candidate.diagonal * point**2 <= candidate.resolution
        return self.problem.penalty.project(namespace(point).where(is_small & has_no_effect, 0, point))


def least_norm_mean(near: Array, far: Array) -> Array:
    """The shortest weighted mean of the gradients on the two sides of a kink, as `minimum` gives a model.

    Give them in coordinates where the Hessian is the identity. Its negative is then Newton's step along the
    kink, and it is zero at a minimum there. Where there is no kink it is about `near`.
    """
    xp, jump = namespace(near), near - far
    squared = jump @ jump
    share = xp.clip(near @ jump / xp.where(squared > 0, squared, 1), 0, 1)
    return xp.where(xp.isfinite(squared), near - share * jump, near)

"""One descent on a curve, under either driver."""

from dataclasses import replace

import numpy as np

from jaxreg import losses
from jaxreg.backend import Array, epsilon, namespace
from jaxreg.objectives import Evaluation
from jaxreg.objectives.curve import CurveProblem
from jaxreg.solvers.continuation import Descent, descend
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.loops import each
from jaxreg.solvers.newton_step import NewtonState
from jaxreg.solvers.nonlinear.marquardt import FIRST_STEP, CompiledOnce, MarquardtMethod, first_metric

PILOT_TOL = 1e-3
"""The tolerance of a descent whose end is only a start."""


def descend_curve(
    problem: CurveProblem,
    start: Array,
    tol: float,
    max_steps: int,
    watch: Watch | None = None,
    even: bool = False,
) -> Descent:
    """Levenberg-Marquardt; for a loss that may have kinks, Newton's method on ever narrower secants."""
    xp = namespace(start)
    if not problem.loss.family.smooth:
        return descend(problem.measured_at(start), start, problem.evaluate(start), tol, max_steps, watch)

    def begin(method: MarquardtMethod, at: Evaluation) -> NewtonState:
        typical = xp.where(at.slope * at.curvature > 0, at.slope / at.curvature, 1)
        radius = typical if even else FIRST_STEP * typical
        return replace(method, metric=first_metric(start, at, even)).init(start, at, radius)

    penalty = problem.penalty if problem.constrained else None
    patience = MarquardtMethod.patience + max_steps // 3
    unmeasured = np.eye(len(start), dtype=start.dtype)  # `begin` replaces it.
    # The Gauss-Newton Hessian shows no saddle, so looking for one would be wasted.
    method = MarquardtMethod(penalty, unmeasured, tol, bool(problem.loss.family.convex), patience)
    if xp is np:
        state = drive(method, problem.evaluate, begin(method, problem.evaluate(start)), max_steps, watch)
    else:
        state = CompiledOnce(method, begin).run(problem.evaluate, start, max_steps)
    return Descent(state, xp.zeros_like(state.at.slope)[()], start, 0 * state.count)


def linear_parameters(problem: CurveProblem, point: Array) -> Array:
    """Which parameters move the predictions along a straight line, as a height or a baseline does.

    While those are far off, the other parameters' slopes mislead. So a second attempt fits them alone first.
    """
    xp = namespace(point)

    def is_linear(j: Array) -> Array:
        move = (xp.arange(len(point)) == j) * xp.where(point == 0, 1, point) / 2
        behind, here, ahead = each(problem.predict, xp.stack([point - move, point, point + move]))
        return abs(ahead - 2 * here + behind).max() < epsilon(point) ** 0.5 * abs(ahead - behind).max()

    return each(is_linear, xp.arange(len(point)))


def pilot(problem: CurveProblem) -> CurveProblem | None:
    """A problem whose minimum is a good start for this one, if it needs one."""
    loss = problem.loss
    if loss.family.convex is False:
        return replace(problem, loss=losses.absolute)
    if loss.family.smooth:
        return None
    smooth = replace(loss, family=replace(loss.family, smooth=True))
    return replace(problem, loss=smooth if loss.is_custom else losses.squared)

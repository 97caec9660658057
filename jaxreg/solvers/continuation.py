"""Newton's method for any loss: on its own derivatives where that works, else on ever narrower secants.

At a kink the Hessian is zero or infinite. Secants over `prediction ± width` are the derivatives of a smoothed
loss, on which Newton's method works; each stage divides the width by five. The run ends when the exact
derivatives pass the optimality test, or when the secants' duality gap is negligible.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxreg.backend import EPS, Array, Integer, Scalar, epsilon, namespace, rarely, select, while_loop
from jaxreg.objectives import Evaluation
from jaxreg.objectives.base import Objective
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.newton_step import FIRST_RADIUS, NewtonState, default_tolerance, newton_method
from jaxreg.solvers.smoothing import SecantMethod

_UNSMOOTHED_PATIENCE = 1000  # Rejections.
_NARROWING = 5
_FIRST_RADIUS_IN_WIDTHS = 10
_FINEST = 100  # In rounding units of a prediction, the least width.
_WANTED_GAP, _TOLERABLE_GAP = 1 / 25, 200  # In tolerances. The latter is for when rounding ends the stages.
_LEVEL = 100  # In tolerances, the root of a decrement that the certificate accepts without a duality gap.


class Descent(NamedTuple):
    state: NewtonState
    width: Scalar
    """The half-width of the secants on which it ended; zero for exact derivatives."""
    previous: Array
    """The solution of the stage before."""
    stages: Array
    close: Array = False
    """Whether its duality gap would do, should rounding defeat the next stage."""


def _with_least_slope(evaluate: Callable[[Array], Evaluation], least: Scalar, point: Array) -> Evaluation:
    """On separated classes the slopes vanish together with the gradient, and the test would never pass."""
    at = evaluate(point)
    return at._replace(slope=namespace(point).maximum(at.slope, least))


def descend(
    problem: Objective,
    start: Array,
    at: Evaluation,
    tol: Scalar,
    max_steps: int,
    watch: Watch | None = None,
    evaluate: Callable[[Array], Evaluation] | None = None,
) -> Descent:
    """Minimise from `start`, whose evaluation is `at`. `evaluate` may stand in for the problem's own."""
    xp, exact, unit = namespace(start), newton_method(problem, tol), trust_radius(problem, at)
    evaluate, zero = evaluate or problem.evaluate, xp.zeros((), int)
    if problem.loss.is_vector:
        # No smoothing eases a loss that bends sharply beside its targets, so it may need many rejections.
        exact = replace(exact, patience=_UNSMOOTHED_PATIENCE)
        evaluate = partial(_with_least_slope, evaluate, epsilon(start) ** 0.25 * at.slope)
    if problem.loss.family.smooth or problem.loss.is_vector:
        state = drive(exact, evaluate, exact.init(start, at, FIRST_RADIUS * unit), max_steps, watch)
        return Descent(state, 0 * unit, start, zero, zero > 0)

    # The point errs by about the root of the gap. A gap is a sum without cancellation, so float32 can and
    # must bring it as low as float64 does.
    gap_tol = xp.where(tol <= default_tolerance(start), xp.minimum(tol, default_tolerance(EPS)), tol)

    def unsmoothed(point: Array, at: Evaluation, count: Integer, patience: int, steps: int) -> NewtonState:
        """Exact derivatives, given up as soon as they look unpromising."""
        method = replace(exact, patience=patience)
        state = method.init(point, at, FIRST_RADIUS * unit)._replace(count=count)
        limit = xp.where(at.curvature > 0, xp.minimum(count + steps, max_steps), count)
        return drive(method, evaluate, state, limit, watch)

    def smoothed(guess: Array, width: Scalar, count: Integer) -> NewtonState:
        method = SecantMethod(exact.penalty, exact.metric, tol, exact.convex, width=width)
        state = method.init(guess, problem.evaluate(guess, width), _FIRST_RADIUS_IN_WIDTHS * width)
        limit = xp.minimum(count + 200 + 30 * len(start), max_steps)
        state = drive(
            method, lambda trial: problem.evaluate(trial, width), state._replace(count=count), limit, watch
        )
        return state._replace(search=None)

    def stage(last: Descent) -> Descent:
        width, point = last.width / _NARROWING, last.state.point
        # Once the rows on kinks are known, the solution moves linearly with the width.
        guess = point + (point - last.previous) / _NARROWING * ((point != 0) & (last.stages > 1))
        state = smoothed(problem.penalty.project(guess), width, last.state.count + 1)

        is_solved, is_finest = state.status == CONVERGED, width < _FINEST * epsilon(start) * state.at.size
        # Wild targets inflate the value and the first width, but not the point.
        extent = xp.clip(state.at.size, epsilon(start) ** 3 * unit, unit)
        scale = xp.minimum(abs(state.at.value), state.at.slope * extent)
        is_done = is_solved & (is_finest | (state.at.slack <= _WANTED_GAP * gap_tol * scale))
        is_close = is_solved & (state.at.slack <= _TOLERABLE_GAP * tol * scale)
        status = xp.where(is_done, CONVERGED, xp.where(is_finest, STALLED, RUNNING)).astype(zero.dtype)
        new = Descent(state._replace(status=status), width, point, last.stages + 1, is_close)

        def polished() -> Descent:
            end = unsmoothed(state.point, evaluate(state.point), state.count, patience=0, steps=6)
            # Without curvature in the rows, the exact derivatives' test is too easily passed.
            is_level = end.decrement <= xp.minimum(gap_tol, (_LEVEL * tol) ** 2) * scale
            is_sure = (end.status == CONVERGED) & ((end.at.curvature > 0) | is_level)
            unpolished = new._replace(state=new.state._replace(count=end.count))
            return select(is_sure, new._replace(state=end, width=0 * width), unpolished)

        settled = last._replace(state=last.state._replace(status=zero + CONVERGED))
        return select(
            last.close & ~is_solved, settled, rarely(is_solved & (status == RUNNING), polished, new)
        )

    def is_unfinished(last: Descent) -> Array:
        may_go_on = (last.state.status == RUNNING) | ((last.stages == 0) & (last.state.status == STALLED))
        return may_go_on & (last.state.count < max_steps)

    state = unsmoothed(start, at, zero, patience=5, steps=40)
    width = xp.where(state.status == CONVERGED, 0, _NARROWING * unit)
    return while_loop(is_unfinished, stage, Descent(state, width, state.point, zero, zero > 0))

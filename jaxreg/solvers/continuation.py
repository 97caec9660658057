"""Newton's method for any loss: on its own derivatives where that works, else on ever narrower secants.

At a kink the Hessian is zero or infinite. Secants over `prediction ± width` are the derivatives of a smoothed
loss, on which Newton's method works; each stage divides the width by five. The run ends when the exact
derivatives pass the optimality test, or when the secants' duality gap is negligible.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxreg.backend import EPS, Array, epsilon, namespace, rarely, select, while_loop
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.newton_step import (
    FIRST_RADIUS,
    NewtonState,
    default_tolerance,
    newton_method,
)
from jaxreg.solvers.smoothing import SecantMethod

_NARROWING = 5


class Descent(NamedTuple):
    state: NewtonState
    width: Array
    """The half-width of the secants on which it ended; zero for exact derivatives."""
    previous: Array
    """The solution of the stage before."""
    stages: Array
    close: Array = False
    """Whether its duality gap would do, should rounding defeat the next stage."""


def _with_least_slope(evaluate: Callable[[Array], Evaluation], least: Array, point: Array) -> Evaluation:
    """On separated classes the slopes vanish together with the gradient, and the test would never pass."""
    at = evaluate(point)
    return at._replace(slope=namespace(point).maximum(at.slope, least))


def descend(
    problem: LinearProblem,
    start: Array,
    at: Evaluation,
    tol: Array,
    max_steps: int,
    watch: Watch | None = None,
    evaluate: Callable[[Array], Evaluation] | None = None,
) -> Descent:
    """Minimise from `start`, whose evaluation is `at`. `evaluate` may stand in for the problem's own."""
    xp, exact, unit = namespace(start), newton_method(problem, tol), trust_radius(problem, at)
    evaluate, zero = evaluate or problem.evaluate, xp.zeros((), int)
    if problem.loss.is_vector:
        # No smoothing eases a loss that bends sharply beside its targets, so it may need many rejections.
        exact = replace(exact, patience=exact.patience + max_steps // 10)
        evaluate = partial(_with_least_slope, evaluate, epsilon(start) ** 0.25 * at.slope)
    if problem.loss.family.smooth or problem.loss.is_vector:
        state = drive(exact, evaluate, exact.init(start, at, FIRST_RADIUS * unit), max_steps, watch)
        return Descent(state, 0 * unit, start, zero, zero > 0)

    # The point errs by about the root of the gap. A gap is a sum without cancellation, so float32 can and
    # must bring it as low as float64 does.
    share = xp.where(tol <= default_tolerance(start), xp.minimum(tol, EPS**0.55), tol)

    def attempt(point: Array, at: Evaluation, count: Array, patience: int, steps: int) -> NewtonState:
        """Exact derivatives, given up as soon as they look unpromising."""
        method = replace(exact, patience=patience)
        state = method.init(point, at, FIRST_RADIUS * unit)._replace(count=count)
        limit = xp.where(at.curvature > 0, xp.minimum(count + steps, max_steps), count)
        return drive(method, evaluate, state, limit, watch)

    def stage(last: Descent) -> Descent:
        width, point = last.width / _NARROWING, last.state.point
        # Once the rows on kinks are known, the solution moves linearly with the width.
        guess = point + (point - last.previous) / _NARROWING * ((point != 0) & (last.stages > 1))
        guess = problem.penalty.project(guess)
        method = SecantMethod(exact.penalty, exact.metric, tol, exact.convex, width=width)
        state = method.init(guess, problem.evaluate(guess, width), 10 * width)._replace(
            count=last.state.count + 1
        )
        limit = xp.minimum(state.count + 200 + 30 * len(start), max_steps)
        state = drive(method, lambda trial: problem.evaluate(trial, width), state, limit, watch)._replace(
            search=None
        )

        balanced, finest = state.status == CONVERGED, width < 100 * epsilon(start) * state.at.size
        # Wild targets inflate the value and the first width, but not the point.
        extent = xp.clip(state.at.size, epsilon(start) ** 3 * unit, unit)
        bulk = xp.minimum(abs(state.at.value), state.at.slope * extent)
        small, close = state.at.slack <= share * bulk / 25, balanced & (state.at.slack <= 200 * tol * bulk)
        status = xp.where(balanced & (small | finest), CONVERGED, xp.where(finest, STALLED, RUNNING))
        smoothed = Descent(
            state._replace(status=status.astype(zero.dtype)), width, point, last.stages + 1, close
        )
        settled = last._replace(state=last.state._replace(status=zero + CONVERGED))

        def finish() -> Descent:
            polished = attempt(state.point, evaluate(state.point), state.count, patience=0, steps=6)
            spent = smoothed._replace(state=smoothed.state._replace(count=polished.count))
            # Without curvature in the rows, the exact derivatives' test is too easily passed.
            sure = (polished.status == CONVERGED) & (
                (polished.at.curvature > 0) | (polished.decrement <= share * bulk)
            )
            return select(sure, smoothed._replace(state=polished, width=0 * width), spent)

        return select(
            last.close & ~balanced, settled, rarely(balanced & (status == RUNNING), finish, smoothed)
        )

    def unfinished(last: Descent) -> Array:
        going = (last.state.status == RUNNING) | ((last.stages == 0) & (last.state.status == STALLED))
        return going & (last.state.count < max_steps)

    state = attempt(start, at, zero, patience=5, steps=40)
    width = xp.where(state.status == CONVERGED, 0, _NARROWING * unit)
    return while_loop(unfinished, stage, Descent(state, width, state.point, zero, zero > 0))

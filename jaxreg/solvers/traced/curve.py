"""A curve's minimum inside a trace, with its derivatives."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array, Integer, epsilon, rarely, select
from jaxreg.losses import Loss
from jaxreg.objectives.curve import Curve, CurveProblem
from jaxreg.objectives.traced import terms_at
from jaxreg.solvers.base import CONVERGED, STALLED
from jaxreg.solvers.certify.local.curves import CurveTest
from jaxreg.solvers.certify.local.rank import Secants, certify_by_rank
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import is_finite
from jaxreg.solvers.nonlinear.curve_descent import PILOT_TOL, descend_curve, linear_parameters, pilot
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.implicit import (
    Contacts,
    attached,
    nan_derivative_unless,
    row_balance,
    secant_contacts,
)

_MOST_ATTEMPTS = 6  # They share the solver's steps.
_PILOT_STEPS = 200
_SMOOTH_TOL = 1e-5  # Far below a standard error. Gauss-Newton steps gain the last digits slowly.


class _Result(NamedTuple):
    point: Array
    value: Array
    converged: Array
    width: Array
    """Of the secants on which it ended."""


class _Attempt(NamedTuple):
    result: _Result
    steps: Array
    rounding: Array
    """Of the value."""
    onward: Array
    """Whether to go on, from `next_start`."""
    next_start: Array


class _Search(NamedTuple):
    """The best result so far, and the next attempt."""

    best: _Result
    start: Array
    held: Array
    restarted: Array
    attempts_left: Array
    steps_left: Integer


def solve_curve(problem: CurveProblem, start: Array, solver: Newton) -> tuple[Array, Array]:
    """The point, which can be differentiated, and whether it converged."""
    search = in_groups(jax.jit(partial(_search, solver)))
    point, converged, contacts = search(*stop_gradient((problem, start)))
    inputs = problem.curve, problem.loss, contacts
    point = attached(_gradient, jax.jacfwd(_gradient), point, inputs, problem.penalty)
    return nan_derivative_unless(converged, point), converged


# `vmap` traces this again, after the caller's setting has ended.
@jax.default_matmul_precision("highest")
def _search(solver: Newton, problem: CurveProblem, start: Array) -> tuple[Array, Array, Contacts | None]:
    curve, loss, bounds = problem.curve, problem.loss, problem.penalty
    best = _best_attempt(problem, solver, _piloted(problem, solver, bounds.project(start)))
    converged = best.converged & jnp.all(curve.shares >= 0) & jnp.all(bounds.low <= bounds.high)
    if loss.family.smooth:
        return best.point, converged, None
    at, predictions = problem.evaluate(best.point), curve.predict(best.point)
    terms = partial(terms_at, loss, predictions, curve.targets, at.size)
    unit = curve.shares @ abs(predictions - curve.targets)
    return best.point, converged, secant_contacts(terms, best.width, at.slope, unit)


def _piloted(problem: CurveProblem, solver: Newton, start: Array) -> Array:
    """The start, or the minimum under a gentler loss where that is better."""
    rough = pilot(problem)
    if rough is None:
        return start
    max_steps = min(solver.max_steps, _PILOT_STEPS)
    point = descend_curve(rough, _piloted(rough, solver, start), PILOT_TOL, max_steps).state.point
    return jnp.where(problem.evaluate(point).value < problem.evaluate(start).value, point, start)


def _best_attempt(problem: CurveProblem, solver: Newton, start: Array) -> _Result:
    """After a doubtful end, go on from the Gauss-Newton point, or restart with the linear parameters."""
    curve = problem.curve
    variance = curve.shares @ (curve.targets - curve.shares @ curve.targets) ** 2

    def advance(search: _Search) -> _Search:
        attempt = _attempt(problem, solver, search, start)
        old, new = search.best, attempt.result
        tied = new.value <= old.value + epsilon(start) ** 0.5 * abs(old.value) + attempt.rounding
        best = select((new.value < old.value) | (tied & new.converged & ~old.converged), new, old)
        # Such a fit may have stepped across a pole of the model.
        worse_than_constant = problem.loss.is_squared & (2 * best.value > variance) & (variance > 0)
        doubtful = (~best.converged | worse_than_constant) & jnp.isfinite(best.value)
        steps_left = search.steps_left - attempt.steps
        onward = attempt.onward & (search.restarted | (search.attempts_left > _MOST_ATTEMPTS // 2 + 1))
        restart = doubtful & ~onward & ~search.restarted & (steps_left > 0)
        going = restart | (doubtful & onward & (steps_left > 0))
        return _Search(
            best,
            jnp.where(restart, start, attempt.next_start),
            rarely(restart, lambda: ~linear_parameters(problem, start), jnp.zeros_like(search.held)),
            search.restarted | restart,
            jnp.where(going, search.attempts_left - 1, 0),
            steps_left,
        )

    zero, no = jnp.zeros((), start.dtype), jnp.asarray(False)
    nothing = _Result(start, zero + jnp.inf, no, zero)
    first = _Search(nothing, start, jnp.zeros(len(start), bool), no, _MOST_ATTEMPTS, solver.max_steps)
    return jax.lax.while_loop(lambda search: search.attempts_left > 0, advance, first).best


def _attempt(problem: CurveProblem, solver: Newton, search: _Search, first: Array) -> _Attempt:
    smooth = problem.loss.family.smooth
    tol = solver.tol if solver.tol is not None else max(solver.tolerance(first), _SMOOTH_TOL * smooth)
    end = descend_curve(replace(problem, moving=~search.held), search.start, tol, search.steps_left)
    point, at, status = end.state.point, end.state.at, end.state.status
    secants = None
    if not smooth:
        # A trace cannot choose between the two kinds of derivative, and secants this narrow are as exact.
        width = jnp.where(end.width > 0, end.width, epsilon(first) ** 0.5 * at.size)
        at, secants = problem.evaluate(point, width), Secants(width, end.width > 0)
    stopped = (status == CONVERGED) | (smooth & (status == STALLED) & is_finite(at))
    tested = stopped & ~search.held.any()
    passed, next_start = certify_by_rank(CurveTest(problem, first, tol), secants, point, at)
    onward = search.held.any() | (tested & jnp.any(next_start != point))
    found = _Result(point, at.value, tested & passed, end.width)
    next_start = jnp.where(tested, next_start, point)
    return _Attempt(found, end.state.count, at.rounding, onward, next_start)


@jax.default_matmul_precision("highest")
def _gradient(point: Array, inputs: tuple[Curve, Loss, Contacts | None]) -> Array:
    curve, loss, contacts = inputs
    table = curve.linearized(point)
    return table.design @ (table.shares * row_balance(loss, table.offset, table.y, contacts)[0])

"""A function's minimum inside a trace, with its derivatives."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array, Integer, Scalar, epsilon, rarely, select
from jaxreg.objectives.derivatives import DENSE, MAX_DENSE, TracedDerivatives
from jaxreg.objectives.differentiable import Smooth, transposable
from jaxreg.objectives.function import FunctionProblem
from jaxreg.objectives.lagrangian import Lagrangian
from jaxreg.objectives.rewriting import STEEP
from jaxreg.penalties.l1_l2 import ridge_regularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.smoothing import kernels
from jaxreg.smoothing.interpreter import Kinked
from jaxreg.solvers.base import CONVERGED, RUNNING
from jaxreg.solvers.certify.local.functions import FunctionTest
from jaxreg.solvers.nonlinear import kinks, rounds
from jaxreg.solvers.nonlinear.damped_newton import DampedNewton, DampedNewtonState
from jaxreg.solvers.nonlinear.rounds import Round
from jaxreg.solvers.traced.batching import in_groups
from jaxreg.solvers.traced.implicit import attached, attached_root, nan_derivative_unless

_MOST_DESCENTS = 3
_VISIBLE = 0.25  # As a power of the rounding unit: a move off a saddle, as a share of the objective's scale.
_PLUNGE = -0.5  # Likewise: a decrease by so many times the first value has no bound.
_FARTHER = 2  # Times the parameters: where an asymptote would show as a lower value.


class Found(NamedTuple):
    point: Array
    converged: Array
    steps: Integer
    is_on_kink: Array
    multipliers: Array | None = None
    stiffness: Array | None = None


def solve_function(problem: FunctionProblem, start: Array, tol: float, max_steps: int) -> Found:
    """Its point and multipliers can be differentiated."""
    found = in_groups(jax.jit(partial(_search, tol, max_steps)))(*stop_gradient((problem, start)))
    if problem.rows is None:
        springs = _springs(*stop_gradient((problem.function, problem.penalty)), found)
        point = _minimizer(problem.function, problem.penalty, found.point, springs)
        return found._replace(point=nan_derivative_unless(found.converged, point))

    # The minimum is a fixed point of the rounds, at any stiffness. A low one keeps the most digits.
    lagrangian = Lagrangian(problem.function, problem.rows, found.multipliers, found.stiffness)
    springs = _springs(*stop_gradient((lagrangian, problem.penalty)), found)
    inputs, roots = (lagrangian, problem.penalty, found.point, springs), jnp.sqrt(found.stiffness)
    multipliers = roots * attached_root(_change, found.multipliers / roots, inputs)
    point = _minimizer(replace(lagrangian, multipliers=multipliers), *inputs[1:])
    valid = partial(nan_derivative_unless, found.converged)
    return found._replace(point=valid(point), multipliers=valid(multipliers))


def _minimizer(
    function: Smooth, penalty: Regularizer | None, point: Array, springs: "_Springs | None"
) -> Array:
    """`point`, with the derivatives of a minimum within the bounds."""
    penalty = ridge_regularizer(0 * point) if penalty is None else penalty
    hessian = _hessian if len(point) <= MAX_DENSE or not penalty.piecewise_linear else None
    return attached(_gradient, hessian, point, (function.guarded(STEEP), springs, penalty.curvature), penalty)


def _change(scaled: Array, inputs: tuple[Any, ...]) -> Array:
    """What a round does to the multipliers, in units of the stiffnesses' roots."""
    roots = jnp.sqrt(inputs[0].stiffness)
    lagrangian = replace(inputs[0], multipliers=scaled * roots)
    values = lagrangian.rows.function(_minimizer(lagrangian, *inputs[1:]))
    return lagrangian.next_multipliers(values) / roots - scaled


# `vmap` traces this again, after the caller's setting has ended.
@jax.default_matmul_precision("highest")
def _search(tol: float, max_steps: int, problem: FunctionProblem, start: Array) -> Found:
    if problem.rows is None:
        return _minimum(problem.function, problem.penalty, start, tol, max_steps)

    def one_round(carry: tuple[Round, Found]) -> tuple[Round, Found]:
        last, steps = carry[0], carry[1].steps
        limit = jnp.minimum(rounds.STEPS_PER_ROUND, max_steps - steps)
        found = _minimum(last.lagrangian(problem), problem.penalty, last.point, tol, limit)
        at = rounds.measured(problem, found.point, 0)
        has_plunged = ~(at.values[0] > -(epsilon(start) ** _PLUNGE) * scale)
        return rounds.next_round(problem, last, found.point, at, has_plunged), found._replace(
            steps=steps + found.steps
        )

    def goes_on(carry: tuple[Round, Found]) -> Array:
        state, found = carry
        return (state.status == RUNNING) & (state.count < rounds.MOST_ROUNDS) & (found.steps < max_steps)

    at, no = rounds.measured(problem, start, 1), jnp.asarray(False)
    scale = (abs(at.values[0]) + at.lengths[0] + 1) / epsilon(start) ** 0.5
    first = rounds.first_round(problem, start, at), Found(start, no, jnp.zeros((), jnp.int32), no)
    state, found = jax.lax.while_loop(goes_on, one_round, first)
    converged = found.converged & (state.status == CONVERGED)
    return Found(
        state.point, converged, found.steps, found.is_on_kink, state.multipliers, state.first_stiffness
    )


def _minimum(
    function: Smooth, penalty: Regularizer | None, start: Array, tol: float, limit: Integer
) -> Found:
    """Within the bounds. Where kinks defeat Newton's method, they are smoothed."""
    smoothings = kinks.smoothings_of(function, penalty, start)
    first = _descents(function.guarded(STEEP), penalty, start, tol, limit)
    if smoothings is None:
        return first

    def value_at(point: Array) -> Scalar:
        point = point if penalty is None else penalty.project(point)
        return smoothings(kernels.exact, point) + (0 if penalty is None else penalty.value(point))

    def smoothed() -> Found:
        end = kinks.narrowed(smoothings, penalty, first.point, value_at(start))
        # A small gap does not tell a minimum from an asymptote.
        axes = jnp.eye(min(len(start), DENSE), len(start), dtype=start.dtype)
        farther = jnp.vstack([axes * end.point, end.point - start]) * _FARTHER + end.point[None]
        is_lowest = ~(
            jax.lax.map(value_at, farther) < end.value - epsilon(start) ** 0.5 * abs(end.value)
        ).any()
        return Found(end.point, end.is_close & is_lowest, first.steps + 1, jnp.asarray(True))

    return rarely(~first.converged, smoothed, first)


def _descents(
    function: Smooth, penalty: Regularizer | None, start: Array, tol: float, limit: Integer
) -> Found:
    """A descent that ends on a saddle is followed by another from beside it."""
    box = (-jnp.inf, jnp.inf) if penalty is None else (penalty.low, penalty.high)
    test = FunctionTest(TracedDerivatives(function, start, box), tol, penalty)

    def attempt(carry: tuple[Found, Array, Integer]) -> tuple[Found, Array, Integer]:
        last, point, left = carry
        descent = DampedNewton(function, penalty, start, jnp.asarray(tol, start.dtype))
        end = descent.run(DampedNewtonState.before(point), limit - last.steps)[0]
        converged = (end.status == CONVERGED) & test.passes_in_trace(end.point)
        found = Found(end.point, converged, last.steps + jnp.maximum(end.count, 1), last.is_on_kink)
        if len(start) > DENSE:
            return found, point, 0 * left
        onward = rarely(~converged & (end.status == CONVERGED), lambda: _off_saddle(descent, end), end.point)
        return found, onward, (onward != end.point).any() * (left - 1)

    no = jnp.asarray(False)
    first: tuple[Found, Array, Integer]
    first = Found(start, no, jnp.zeros((), jnp.int32), no), start, _MOST_DESCENTS
    return jax.lax.while_loop(lambda carry: carry[2] > 0, attempt, first)[0]


def _off_saddle(descent: DampedNewton, end: DampedNewtonState) -> Array:
    """A point along the most negative curvature, if there is any; otherwise the point itself."""
    point, penalty, eps = end.point, descent.penalty, epsilon(end.point)
    units = jax.lax.rsqrt(end.scales)
    if penalty is not None:
        units = jnp.where(penalty.is_free(point) | (end.gradient == 0) & ~penalty.in_nonsmooth_term, units, 0)
    hessian = jax.vmap(descent.evaluate(point)[2])(jnp.diag(units)) * units[None]
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(hessian))
    scale = abs(end.value) + end.scales @ point**2
    move = eps**_VISIBLE * jnp.sqrt(scale + (scale == 0)) * units * vectors[:, 0]
    ahead, behind = (point + side * move for side in (1, -1))
    if penalty is not None:
        ahead, behind = penalty.project(ahead), penalty.project(behind)
        ahead = jnp.where(
            end.scales @ (ahead - point) ** 2 >= end.scales @ (behind - point) ** 2, ahead, behind
        )
    return jnp.where(values[0] < -(eps**0.5), ahead, point)


class _Springs(NamedTuple):
    """A fine smoothing, which holds a minimum on its kinks."""

    is_on_kink: Array
    widths: Array
    shift: Array
    """From the exact minimum to the smoothed one."""
    rules: Any


def _springs(function: Smooth, penalty: Regularizer | None, found: Found) -> _Springs | None:
    point = found.point
    smoothings = kinks.smoothings_of(function, penalty, point)
    if smoothings is None:
        return None
    # Wider springs would give way, and narrower ones would round the Hessian away.
    fine = kinks.narrowing_at(smoothings, penalty, point).follow(last_level=epsilon(point) ** 0.5)
    return _Springs(
        found.is_on_kink, fine.widths, fine.center - point, cast(Kinked, smoothings.function).rules
    )


@jax.default_matmul_precision("highest")
def _gradient(point: Array, inputs: tuple[Smooth, _Springs | None, Array]) -> Array:
    function, springs, ridge = inputs
    if springs is not None:
        kinked = replace(Kinked.without_rules(function, point), rules=springs.rules)
        smoothed = kernels.smoothed_gradient(kinked, point + springs.shift, springs.widths)
        return select(springs.is_on_kink, smoothed, kernels.exact_gradient(kinked, point)) + ridge * point

    def of(point: Array, function: Smooth) -> Array:
        return jax.grad(function)(point)

    return (transposable(of) if function.is_forward_only else of)(point, function) + ridge * point


def _hessian(point: Array, inputs: tuple[Smooth, _Springs | None, Array]) -> Array:
    function, springs, ridge = inputs
    if springs is None and function.is_reverse_only:
        return TracedDerivatives(function, point, (-jnp.inf, jnp.inf)).hessian(point) + jnp.diag(ridge)
    return jax.jacfwd(_gradient)(point, inputs)

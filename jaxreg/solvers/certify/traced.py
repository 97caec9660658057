"""`certify` in fixed shapes: the one check of a linear model's solution inside a trace.

First the KKT residual, or a duality gap. A small gradient proves nothing on separated classes, where it tends
to zero, so then the Hessian is searched for a flat direction. A trace cannot raise, and only says yes or no.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.backend import Array, epsilon, rarely
from jaxreg.linalg.dense import cholesky_solve, cholesky_where, has_cholesky
from jaxreg.objectives import Evaluation
from jaxreg.objectives.traced import TracedProblem
from jaxreg.solvers.base import Solver
from jaxreg.solvers.certify import kkt
from jaxreg.solvers.newton_step import slope_noise

_LEAST_TOLERANCE = 0.38  # As a power of the rounding unit: 1e-6 in float64, and 2e-3 in float32.
_FLAT = 1e-3  # Below this share of the first curvature, a direction deserves a closer look.
_VANISHED = 0.6  # As a power of the rounding unit: below this share, a curvature counts as none.
_TAIL = 10  # On an exponential tail, the curvature is within this factor of the gradient.
_FADED = 0.7  # A Newton step along such a tail divides the curvature by e.
_SPENT = 0.01  # Below this share of the first slope, a row has nothing left to gain.


class Run(NamedTuple):
    """Where a solver ended, and what it knows there."""

    point: Array
    stopped: Array
    """Whether the solver's own test passed."""
    steps: Array
    at: Evaluation
    tol: float
    """That of the solver's own test."""
    first: Evaluation | None = None
    """At the default start, whose curvature tells what is flat. None where a minimum is sure to exist."""
    gap: Array | None = None
    """A duality gap, which stands in for the gradient."""
    is_smoothed: Array | bool = False
    """Whether `at` holds secants."""


def certify(problem: TracedProblem, solver: Solver, run: Run) -> Array:
    """Whether the run converged. It makes a pass only if it sees a flat direction."""
    tol = max(solver.certified_tolerance, epsilon(run.point) ** _LEAST_TOLERANCE)
    is_optimal = _is_stationary(problem, run, tol) if run.gap is None else _has_small_gap(problem, run, tol)
    is_optimal &= run.stopped
    if run.first is None or problem.loss.family.attained:
        return is_optimal
    return is_optimal & ~_is_receding(problem, run, run.first, is_optimal)


def _is_stationary(problem: TracedProblem, run: Run, tol: float) -> Array:
    """Whether no single parameter can lower the objective by more than `tol` allows."""
    allowed = tol * run.at.slope + kkt.ROUNDING_MARGIN * slope_noise(run.at) * problem.size**0.5
    return kkt.scaled_residual(problem, run.point, run.at) <= allowed


def _has_small_gap(problem: TracedProblem, run: Run, tol: float) -> Array:
    """Whether the duality gap is small beside the objective, or within the predictions' rounding."""
    size = run.at.size + problem.columns.response_spread
    rounding = epsilon(size) * size + jnp.finfo(size.dtype).tiny ** 0.25
    return run.gap <= tol * abs(run.at.value) + kkt.GAP_ROUNDING * problem.size**0.5 * rounding


def _is_receding(problem: TracedProblem, run: Run, first: Evaluation, is_optimal: Array) -> Array:
    """Whether a stationary point lies on a direction of recession, along which the curvature vanishes."""
    penalty, loss = problem.penalty, problem.loss
    free = penalty.is_free(run.point) & ~penalty.in_nonsmooth_term & (problem.metric.diagonal() > 0)

    def is_flat(hessian: Array, share: Array | float, among: Array) -> Array:
        return ~has_cholesky(hessian - share * first.curvature * problem.metric, among)

    if not loss.is_vector:
        share = min(_FLAT + 100 * run.tol**2 * len(problem.block.y), 1)
        is_suspect = is_optimal & is_flat(run.at.hessian, share, free) & jnp.logical_not(run.is_smoothed)
        return rarely(
            is_suspect, lambda: _curvature_fades(problem, run.point, first, free), jnp.asarray(False)
        )

    # A row's curvature may fade for one class and stay for the others, so flatness alone must decide.
    free &= ~penalty.coercive
    gradient = jnp.linalg.norm(run.at.gradient * free) / jnp.where(first.slope > 0, first.slope, 1)
    # Adding one number to all classes is flat too, and is no separation. Bounds keep it out of the gauge.
    shifts = loss.is_shift_invariant & problem.shaped(free).all(axis=0)  # type: ignore[attr-defined]
    stiffening = first.curvature * jnp.tile(jnp.diag(shifts), (loss.n_predictors,) * 2)
    return is_flat(run.at.hessian + stiffening, epsilon(gradient) ** _VANISHED + _TAIL * gradient, free)


def _curvature_fades(problem: TracedProblem, point: Array, first: Evaluation, free: Array) -> Array:
    """Whether it is lost in rounding, or one more Newton step cuts it, where at a minimum nothing changes."""
    eps, design, is_built_in = epsilon(point), problem.design, not problem.loss.is_custom
    at = problem.evaluate(point)
    _, slopes, before = problem.terms(point)

    root = cholesky_where(at.hessian + 4 * eps * jnp.diag(at.hessian.diagonal()), free)
    step = cholesky_solve(root, at.gradient * free)
    after = problem.terms(point - step)[2]
    is_moved = abs(design.matvec(step)) > 10 * eps**0.5 * at.size
    fades = jnp.any(is_moved & (after > 0) & (after < _FADED * before))

    # A user's loss may be flat by design, as a hinge is; a built-in one has no curvature only by underflow.
    is_spent = (abs(slopes) < _SPENT * first.slope) & ((before > 0) | is_built_in)
    rounding = 8 * eps * at.curvature
    floored = at.hessian + rounding * jnp.eye(len(free), dtype=point.dtype)
    is_lost = ~has_cholesky(floored - 8 * rounding * design.gram(problem.block.weights * is_spent), free)
    return fades | (is_lost & ((at.curvature > 0) | is_built_in))

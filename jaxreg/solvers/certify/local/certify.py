"""Whether a point is a local minimum of a curve's loss or of a function, whichever solver found it.

The test uses only the point, and the scales that hold there. A small gradient proves nothing: it is as small
on an asymptote, or on a plateau. So the test asks for evidence that a minimum lies close by:

1. Most minima are regular. The Hessian is positive definite, the Newton decrement is negligible, and the
   quadratic model holds over many Newton steps. Then a minimum is near, as in Kantorovich's theorem.
2. Otherwise the objective is profiled along each doubtful direction. It must rise on both sides, or be level
   for a true reason: a redundant parameter or a hinge, and not underflow, saturation or a fading tail.

The second part is in `directions.py`. It is too large to compile, so a trace takes `rank.py` instead.
"""

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.dense import cholesky_solve, cholesky_where
from jaxreg.solvers.certify.local.directions import verdict_along
from jaxreg.solvers.certify.local.model import (
    NOISE_SHARE,
    PROBE_STEPS,
    Candidate,
    Model,
    Objective,
    dense_model,
    least_curvature,
    parameter_scales,
)
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

_MOST_AXES = 16
"""Of more parameters, only those whose curvature changes fastest are profiled one by one."""
_TURN_LEEWAY = 16
"""Gauss-Newton's Hessian lacks a term, so the gradient need turn as it foretells only within this factor."""


def certify(objective: Objective, candidate: Candidate, hessian: np.ndarray) -> Verdict:
    """The verdict, given the Hessian at the candidate or its Gauss-Newton approximation."""
    point, free = candidate.point, candidate.free(objective.bounds)
    # A model with noise of its own, such as an adaptive integrator, is smooth only on a coarser scale.
    coarse = candidate._replace(tolerance=candidate.tolerance + NOISE_SHARE * candidate.significant)
    if any(_is_regular(objective, scale, hessian, free) for scale in (candidate, coarse)):
        return Verdict.clear(point, candidate.at.value)
    model = dense_model(candidate, hessian, free)
    dead = free & (candidate.at.gradient == 0) & ~np.any(hessian != 0, axis=0)
    axes = np.eye(len(point)) * free
    if len(point) > _MOST_AXES:
        axes = axes[np.argsort(-curvature_changes(objective, candidate, model) * free)[:_MOST_AXES]]
    return examine(objective, candidate, model, axes, dead, free)


def _is_regular(objective: Objective, candidate: Candidate, hessian: Array, free: Array) -> Array:
    """The first part of the test, at the cost of one evaluation."""
    point, at = candidate.point, candidate.at
    root = cholesky_where(hessian, free)
    if not np.isfinite(root).all():
        return False

    # The inverse of the root's transpose. In these coordinates the Hessian is the identity.
    whitener = root @ cholesky_solve(root, np.diag(free * 1.0))
    # Pivots can hide a singular Hessian. The trace of its scaled inverse bounds the least eigenvalue.
    if not least_curvature(point) * np.sum(whitener**2 * candidate.diagonal) < 1:
        return False
    slopes = whitener @ at.gradient
    decrement = slopes @ slopes
    radius = _probe_radius(candidate, np.minimum(decrement, 2 * candidate.slack))
    downhill = np.where(slopes > 0, -radius, radius)
    probe = np.clip(point + downhill @ whitener, *objective.bounds)
    move = probe - point
    there, expected = objective.sample(probe, move), hessian @ move
    steady = abs(whitener @ (there.product - expected)).max() <= radius / 2
    turn, expected_turn = (there.gradient - at.gradient) @ move, expected @ move
    turns = (_TURN_LEEWAY * turn >= expected_turn) & (turn <= _TURN_LEEWAY * expected_turn)
    # Derivatives that are all noise can agree by chance, but not with the values too.
    quiet = abs(there.value - at.value) <= _TURN_LEEWAY * expected_turn + 100 * candidate.slack
    return (decrement <= 2 * candidate.slack) & steady & turns & quiet


def _probe_radius(candidate: Candidate, decrement: Array) -> Array:
    negligible = decrement + candidate.tolerance + candidate.resolution
    return PROBE_STEPS * negligible**0.5


def curvature_changes(objective: Objective, candidate: Candidate, model: Model) -> Array:
    """For each parameter, by what share the curvature changes over a small move of all of them."""
    point, scales = candidate.point, parameter_scales(candidate)
    radius = _probe_radius(candidate, abs(candidate.at.gradient @ model.newton_step))
    # A saturated parameter would be thrown so far that it upset all the others.
    lengths = np.minimum(radius * scales, np.where(point == 0, np.inf, abs(point) / 2))
    lengths = lengths * (candidate.diagonal > 0)
    probe = np.clip(point + np.where(candidate.at.gradient > 0, -lengths, lengths), *objective.bounds)
    change = objective.sample(probe, probe - point).product - model.times(probe - point)
    return np.nan_to_num(abs(change) * scales**2 / np.where(lengths > 0, lengths, np.inf), nan=np.inf)


def examine(
    objective: Objective, candidate: Candidate, model: Model, axes: Array, dead: Array, free: Array
) -> Verdict:
    """The second part of the test. `dead` parameters have neither slope nor curvature."""
    point = candidate.point
    rng = np.random.default_rng(0)
    all_dead = dead * parameter_scales(candidate) * rng.uniform(1, 2, len(point))
    # A fall of third order, as in `x * y * z`, shows only where the weak directions are mixed.
    weak = np.asarray([model.is_weak(candidate, direction) for direction in model.weakest])
    mixture = (weak * rng.uniform(-1, 1, len(weak))) @ model.weakest
    others = np.stack([all_dead, model.newton_step, point * free, mixture * (weak.sum() > 1)])
    directions = np.concatenate([axes, others, model.weakest])

    verdict = Verdict.clear(point, candidate.at.value)
    if dead.all() and objective.response(point, all_dead, all_dead).has_slope:
        # Nothing here shows the way, and a blind search would end anywhere.
        return verdict._replace(finding=Finding.PLATEAU, direction=dead * 1.0)
    for direction in directions:
        if direction.any() and np.isfinite(direction.sum()):
            verdict = verdict.combined(verdict_along(objective, candidate, model, dead, direction))
    return verdict

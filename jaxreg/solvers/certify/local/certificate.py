"""`certify`: whether a curve's or a function's solution is a local minimum, whichever solver found it.

A small gradient proves nothing: it is as small on an asymptote, or on a plateau. So the test asks for
evidence that a minimum lies close by, in the scales that hold at the point.

1. Most minima are regular. The Hessian is positive definite, the Newton decrement is negligible, and the
   quadratic model holds over many Newton steps. Then a minimum is near, as in Kantorovich's theorem.
2. Otherwise the objective is profiled along each doubtful direction (`directions.py`). It must rise on both
   sides, or be level for a true reason: a redundant parameter or a hinge, not saturation or a fading tail.

`curves.py` and `functions.py` supply the derivatives and tolerances. A traced curve takes `rank.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from jaxreg.backend import Array, Product, cond, namespace
from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.candidate import (
    LEAST_CURVATURE,
    NOISE_SHARE,
    Candidate,
    Oracle,
    SpectralModel,
    whitener_where,
)
from jaxreg.solvers.certify.local.directions import verdict_by_profiles
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

_MOST_AXES = 16  # Of more parameters, only those whose curvature changes fastest are profiled one by one.
_MODEL_LEEWAY = 16  # Gauss-Newton's Hessian lacks a term, so it predicts only to within this factor.
_VALUE_LEEWAY = 100  # In slacks: how far a value may stray besides.


class OptimalityTest(Oracle, Protocol):
    """A curve's or a function's, with the tolerance of the solver that ran."""

    @property
    def names(self) -> Sequence[str]:
        """Of the parameters, if messages are to name them."""

    def verdict(self, solution: Solution) -> Verdict: ...


def certify(test: OptimalityTest, solution: Solution) -> tuple[Solution, Verdict | None]:
    """The solution with `converged` and `flat` set, and the verdict, unless the solver itself had failed."""
    if solution.failed:
        return solution, None
    verdict = test.verdict(solution)
    if verdict.passed:
        return replace(solution, converged=True, flat=verdict.finding is Finding.FLAT), verdict
    return verdict.failed(solution, test.names), verdict


def verdict_by_hessian(candidate: Candidate, hessian: np.ndarray) -> Verdict:
    """Both parts of the test, given the Hessian or its Gauss-Newton approximation."""
    # A model with noise of its own, such as an adaptive integrator, is smooth only on a coarser scale.
    coarse = replace(candidate, tolerance=candidate.tolerance + NOISE_SHARE * candidate.significant)
    if is_regular(candidate, hessian) or is_regular(coarse, hessian):
        return Verdict.minimum(candidate)
    model = SpectralModel.of(candidate, hessian)
    axes = np.arange(len(hessian))
    if len(axes) > _MOST_AXES:
        changes = curvature_changes(candidate, model.times, model.newton_step)
        axes = np.argsort(-changes * candidate.free)[:_MOST_AXES]
    verdict = verdict_by_profiles(candidate, model, axes)
    if verdict.finding is Finding.MINIMUM and _is_mostly_null(candidate, hessian):
        return verdict._replace(finding=Finding.FLAT)
    return verdict


def _is_mostly_null(candidate: Candidate, hessian: np.ndarray) -> bool:
    """Whether most directions have no curvature, as in a network whose valley bends too much to follow."""
    among = candidate.free & (candidate.diagonal > 0)
    scales = candidate.scales[among]
    values = np.linalg.eigvalsh(hessian[np.ix_(among, among)] * scales * scales[:, None])
    return bool(2 * np.sum(abs(values) < LEAST_CURVATURE) > len(values))


def curvature_changes(candidate: Candidate, times: Product, newton_step: Array) -> Array:
    """For each parameter, by what share the curvature changes over a small move of all of them."""
    xp = namespace(newton_step)
    point, gradient, scales = candidate.point, candidate.at.gradient, candidate.scales
    radius = candidate.probe_radius(abs(gradient @ newton_step))
    # A saturated parameter would be thrown so far that it upset all the others.
    lengths = xp.minimum(radius * scales, xp.where(point == 0, np.inf, abs(point) / 2))
    lengths = xp.where(candidate.diagonal > 0, lengths, 0)
    probe = candidate.project(point + xp.where(gradient > 0, -lengths, lengths))
    change = candidate.oracle.sample(probe, probe - point).product - times(probe - point)
    return xp.nan_to_num(abs(change) * scales**2 / xp.where(lengths > 0, lengths, np.inf), nan=np.inf)


def is_regular(candidate: Candidate, hessian: Array) -> Array:
    """The first part of the test, at the cost of one evaluation. It serves in a trace too."""
    xp, point, at = namespace(hessian), candidate.point, candidate.at
    whitener = whitener_where(hessian, candidate.free)
    # Pivots can hide a singular Hessian. The trace of its scaled inverse bounds the least eigenvalue.
    is_definite = LEAST_CURVATURE * xp.sum(whitener**2 @ candidate.diagonal) < 1
    slopes = whitener @ at.gradient
    decrement = slopes @ slopes
    is_near = is_definite & (decrement <= 2 * candidate.slack)

    def model_holds() -> Array:
        radius = candidate.probe_radius(decrement)
        downhill = xp.where(slopes > 0, -radius, radius) @ whitener
        probe = candidate.project(point + xp.where(is_near, downhill, 0))
        move = probe - point
        at_probe = candidate.oracle.sample(probe, move)
        product = hessian @ move
        predicted = product @ move
        slope_change = (at_probe.gradient - at.gradient) @ move
        hessians_agree = abs(whitener @ (at_probe.product - product)).max() <= radius / 2
        least, most = predicted / _MODEL_LEEWAY, predicted * _MODEL_LEEWAY
        slopes_agree = (least <= slope_change) & (slope_change <= most)
        # Derivatives that are all noise can agree by chance, but not with the values too.
        allowed = most + _VALUE_LEEWAY * candidate.slack
        return hessians_agree & slopes_agree & (abs(at_probe.value - at.value) <= allowed)

    return cond(is_near, model_holds, lambda: is_near)

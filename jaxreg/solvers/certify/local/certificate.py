"""`certify`: whether a curve's or a function's solution is a local minimum, whichever solver found it.

A small gradient proves nothing: it is as small on an asymptote, or on a plateau. So the test asks for
evidence that a minimum lies close by, in the scales that hold at the point.

1. Most minima are regular. The Hessian is positive definite, the Newton decrement is negligible, and the
   quadratic model holds over many Newton steps. Then a minimum is near, as in Kantorovich's theorem.
2. Otherwise the objective is profiled along each doubtful direction (`directions.py`). It must rise on both
   sides, or be level for a true reason: a redundant parameter or a hinge, not saturation or a fading tail.

`curves.py` and `functions.py` supply the derivatives and tolerances. A trace takes `rank.py` instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.candidate import (
    LEAST_CURVATURE,
    NOISE_SHARE,
    Candidate,
    Oracle,
    Quadratic,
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
    return solution.failing(*verdict.failure(test.names)), verdict


def verdict_by_hessian(candidate: Candidate, hessian: np.ndarray) -> Verdict:
    """Both parts of the test, given the Hessian or its Gauss-Newton approximation."""
    # A model with noise of its own, such as an adaptive integrator, is smooth only on a coarser scale.
    coarse = replace(candidate, tolerance=candidate.tolerance + NOISE_SHARE * candidate.significant)
    if _is_regular(candidate, hessian) or _is_regular(coarse, hessian):
        return Verdict.minimum(candidate)
    model = Quadratic.of(candidate, hessian)
    axes = np.arange(len(hessian))
    if len(axes) > _MOST_AXES:
        axes = np.argsort(-curvature_changes(candidate, model) * candidate.free)[:_MOST_AXES]
    return verdict_by_profiles(candidate, model, axes)


def curvature_changes(candidate: Candidate, model: Quadratic) -> np.ndarray:
    """For each parameter, by what share the curvature changes over a small move of all of them."""
    point, gradient, scales = candidate.point, candidate.at.gradient, candidate.scales
    radius = candidate.probe_radius(abs(gradient @ model.newton_step))
    # A saturated parameter would be thrown so far that it upset all the others.
    lengths = np.minimum(radius * scales, np.where(point == 0, np.inf, abs(point) / 2))
    lengths = lengths * (candidate.diagonal > 0)
    probe = candidate.project(point + np.where(gradient > 0, -lengths, lengths))
    change = candidate.oracle.sample(probe, probe - point).product - model.times(probe - point)
    return np.nan_to_num(abs(change) * scales**2 / np.where(lengths > 0, lengths, np.inf), nan=np.inf)


def _is_regular(candidate: Candidate, hessian: np.ndarray) -> bool:
    """The first part of the test, at the cost of one evaluation."""
    point, at = candidate.point, candidate.at
    whitener = whitener_where(hessian, candidate.free)
    # Pivots can hide a singular Hessian. The trace of its scaled inverse bounds the least eigenvalue.
    if not LEAST_CURVATURE * np.sum(whitener**2 * candidate.diagonal) < 1:
        return False
    slopes = whitener @ at.gradient
    decrement = slopes @ slopes
    if not decrement <= 2 * candidate.slack:
        return False

    radius = candidate.probe_radius(decrement)
    probe = candidate.project(point + np.where(slopes > 0, -radius, radius) @ whitener)
    move = probe - point
    there, product = candidate.oracle.sample(probe, move), hessian @ move
    predicted, slope_change = product @ move, (there.gradient - at.gradient) @ move
    hessians_agree = abs(whitener @ (there.product - product)).max() <= radius / 2
    slopes_agree = predicted / _MODEL_LEEWAY <= slope_change <= _MODEL_LEEWAY * predicted
    # Derivatives that are all noise can agree by chance, but not with the values too.
    values_agree = abs(there.value - at.value) <= _MODEL_LEEWAY * predicted + _VALUE_LEEWAY * candidate.slack
    return hessians_agree and slopes_agree and values_agree

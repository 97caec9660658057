"""The optimality test on a user's function: with its Hessian, or with that one's products alone."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxreg.backend import Array, epsilon, namespace, rarely
from jaxreg.linalg.dense import solve_where
from jaxreg.objectives.derivatives import DENSE, TracedDerivatives, least_sizes, rounding
from jaxreg.objectives.rewriting import STEEP, Response
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.candidate import (
    NEAR_ZERO,
    PROBE_STEPS,
    Candidate,
    Sample,
    SpectralModel,
    sizes,
)
from jaxreg.solvers.certify.local.certificate import is_regular, verdict_by_hessian
from jaxreg.solvers.certify.local.directions import verdict_by_profiles
from jaxreg.solvers.certify.local.faces import Face, meets_kkt_conditions
from jaxreg.solvers.certify.local.products import STEADY, Probed, probed
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

_NOMINAL_ROWS = 100  # A function has no standard errors. Its value is read as a sum of so many squares.
_MOST_DECREMENT = 1e4  # In slacks. A degenerate minimum stays far below this, and a kink far above.
_SAMPLING_RADIUS = 1e-9  # Of the parameters: beyond rounding, and within the solver's steps across a kink.
_BALANCED = 1e-6  # The most that sampled gradients of unit size may leave when they cancel.
_DEGENERATE = 0.25  # As a power of the rounding unit: the share of the digits that a quartic minimum has.
_MOST_AXES = 8  # That are profiled, where the Hessian is not formed.


@dataclass(frozen=True)
class FunctionTest:
    """An `OptimalityTest`."""

    derivatives: Any
    """`Derivatives`, or for `passes_in_trace`, `TracedDerivatives`."""
    tol: float
    """A bound on Newton's step, as a share of the parameters."""
    penalty: Regularizer | None = None
    face: Face | None = None
    """What stands for the penalty around the point under test."""

    names = ()

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.derivatives.box if self.face is None else (self.face.low, self.face.high)

    def value(self, point: np.ndarray) -> float:
        """The whole objective at the nearest point within the bounds."""
        if self.penalty is None:
            return self.derivatives.evaluate(point)[0]
        point = self.penalty.clip(point)
        return self.derivatives.evaluate(point)[0] + self.penalty.value(point)

    def sample(self, point: Array, vector: Array | None = None) -> Sample:
        xp = namespace(point)
        value, gradient, product = self.derivatives.evaluate(point, vector)
        noise = rounding(point, value, xp.where(xp.isfinite(gradient), gradient, 0))
        if (face := self.face) is not None:
            value, gradient = value + face.value(point), gradient + face.slope + face.curvature * point
            product = product if vector is None else product + face.curvature * vector
        return Sample(value, gradient, noise, product)

    def response(self, point: np.ndarray, direction: np.ndarray, generic: np.ndarray) -> Response:
        return self.derivatives.response(point, direction, generic)

    def verdict(self, solution: Solution) -> Verdict:
        test = self._on_face(solution.point)
        verdict = test._verdict_near(solution.point, solution.history.point)
        if verdict.passed and not test._holds_on_kinks(verdict.point):
            return verdict._replace(finding=Finding.LOWER_POINT)
        return test._unless_bound_is_steep(verdict) if verdict.passed and test.face else verdict

    def passes_in_trace(self, point: Array) -> Array:
        """A stricter test in fixed shapes: the free parameters' Hessian must be positive definite."""
        test = self._on_face(point)
        if len(point) > DENSE:
            return test._probed(point).is_regular & test._holds_on_kinks(point)
        hessian = test._hessian(point)
        candidate = test._candidate(point, test.sample(point), abs(hessian.diagonal()))
        passes = is_regular(candidate, hessian)
        passes = rarely(~passes, lambda: test._turns_upward(candidate, hessian), passes)
        return passes & test._holds_on_kinks(point)

    def _on_face(self, point: Array) -> "FunctionTest":
        if self.penalty is None:
            return self
        return replace(self, face=Face.of(self.penalty, point, self.derivatives.evaluate(point)[1]))

    def _holds_on_kinks(self, point: Array) -> Array:
        """The test of the parameters that the face has pinned, where the face itself is not that test."""
        if self.penalty is None or self.penalty.piecewise_linear:
            return np.True_
        at = self.sample(point)
        return meets_kkt_conditions(self.penalty, point, at.value, at.gradient, self._hessian(point))

    def _verdict_near(self, point: np.ndarray, visited: np.ndarray) -> Verdict:
        """No step is small beside a parameter that tends to zero, as under `x**4`, so zero is tried first."""
        at = self.sample(point)
        vanished = abs(point) <= max(NEAR_ZERO, self.tol) * abs(visited).max(axis=0)
        zeroed = np.clip(np.where(vanished, 0.0, point), *self.bounds)
        if np.any(zeroed != point):
            new = self.sample(zeroed)
            is_level = (abs(new.gradient) <= abs(at.gradient)) | (zeroed <= self.bounds[0])
            if new.value <= at.value and is_level[vanished].all():
                verdict = self._verdict_at(zeroed, new)
                if verdict.passed or verdict.finding in (Finding.SADDLE, Finding.DOMAIN_EDGE):
                    return verdict
        return self._verdict_at(point, at).unless_diverged(visited[0])

    def _verdict_at(self, point: np.ndarray, at: Sample) -> Verdict:
        if len(point) > DENSE:
            found = Probed(*map(np.asarray, self.derivatives.run(_probed, point, self.tol, self.face)))
            candidate = self._candidate(point, at, found.diagonal)
            if found.is_regular:
                return Verdict.minimum(candidate)
            times = partial(self._times, point)
            model = SpectralModel(
                times, found.newton_step, np.zeros_like, found.weakest[None], found.is_inert
            )
            axes = np.argsort(-found.changes)[:_MOST_AXES]
            verdict = verdict_by_profiles(candidate, model, axes[found.changes[axes] > STEADY])
        else:
            hessian = self._hessian(point)
            candidate = self._candidate(point, at, abs(hessian.diagonal()))
            if is_regular(candidate, hessian):
                return Verdict.minimum(candidate)
            model = SpectralModel.of(candidate, hessian)
            verdict = verdict_by_hessian(candidate, hessian)
        # At a kink every profile can rise, though the objective falls along the kink itself.
        is_stationary = abs(at.gradient @ model.newton_step) <= _MOST_DECREMENT * candidate.slack
        if not verdict.passed or is_stationary:
            return verdict
        if len(point) <= DENSE and self._gradients_balance(candidate):
            return verdict
        return verdict._replace(finding=Finding.NONSMOOTH)

    def _unless_bound_is_steep(self, verdict: Verdict) -> Verdict:
        """An infinite slope on a bound, as of `-sqrt(x)`, is guarded to zero. Just inside, it shows."""
        point = verdict.point
        low, high = self.bounds
        signs = 1.0 * (point <= low) - (point >= high)
        inward = signs * _SAMPLING_RADIUS * least_sizes(self.derivatives.start)
        if not (inward.any() and self.derivatives.function.primitives & (STEEP | {"log"})):
            return verdict
        if not self.derivatives.is_singular(point):
            return verdict
        is_downhill = self.sample(np.clip(point + inward, low, high)).gradient * inward < 0
        inside = np.clip(point + is_downhill * inward, low, high)
        if not (value := self.sample(inside).value) < verdict.least:
            return verdict
        return verdict._replace(finding=Finding.LOWER_POINT, lowest=inside, least=value)

    def _turns_upward(self, candidate: Candidate, hessian: Array) -> Array:
        """For a minimum such as that of `x**4`: Newton's step is negligible, and a few overshoot."""
        xp, point, gradient = namespace(hessian), candidate.point, candidate.at.gradient
        step = -solve_where(hessian, gradient, candidate.free)
        size = xp.maximum(abs(point), least_sizes(self.derivatives.start))
        is_negligible = (abs(step) <= epsilon(point) ** _DEGENERATE * size).all()
        beyond = candidate.project(point + PROBE_STEPS * xp.where(is_negligible, step, 0))
        return is_negligible & (self.sample(beyond).gradient @ step > 0)

    def _hessian(self, point: Array) -> Array:
        xp, hessian = namespace(point), self.derivatives.hessian(point)
        hessian = xp.where(xp.isfinite(hessian), hessian, 0)
        return hessian if self.face is None else hessian + xp.diag(self.face.curvature)

    def _candidate(self, point: Array, at: Sample, diagonal: Array) -> Candidate:
        tolerance = self.tol**2 * (diagonal @ point**2)
        return Candidate(self, point, at, diagonal, tolerance, abs(at.value) / _NOMINAL_ROWS)

    def _times(self, point: Array, vector: Array) -> Array:
        return self.sample(point, vector).product

    def _probed(self, point: Array) -> Probed:
        """Only in a trace."""
        times = self.derivatives.linearized(point)[2]
        ridge = 0 if self.face is None else self.face.curvature
        candidate_with = partial(self._candidate, point, self.sample(point))
        return probed(lambda vector: times(vector) + ridge * vector, point, candidate_with)

    def _gradients_balance(self, candidate: Candidate) -> bool:
        """Whether zero is a weighted mean of gradients nearby: Clarke's condition, by gradient sampling."""
        from scipy.optimize import nnls

        point = candidate.point
        random = np.random.default_rng(0).standard_normal((2 * len(point), len(point)))
        moves = np.vstack([np.eye(len(point)), random]) * _SAMPLING_RADIUS * sizes(point)
        nearby = candidate.project(point + candidate.free * np.vstack([moves, -moves]))
        gradients = np.array([self.sample(each).gradient for each in nearby]) * candidate.free
        if not np.isfinite(gradients).all():
            return False
        gradients /= np.maximum(abs(gradients).max(axis=0), np.finfo(float).tiny)
        # The last equation makes the weights add up to one.
        equations = np.vstack([gradients.T, np.ones(len(gradients))])
        return nnls(equations, np.eye(len(equations))[-1])[1] < _BALANCED


def _probed(derivatives: TracedDerivatives, point: Array, tol: float, face: Face | None) -> Probed:
    return FunctionTest(derivatives, tol, face=face)._probed(point)

"""The optimality test on a user's function: with its Hessian, or with that one's products alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxreg.linalg.krylov import conjugate_gradients, equilibrated
from jaxreg.objectives.function import Derivatives, rounding
from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.base import Solution
from jaxreg.solvers.certify.local.candidate import (
    VANISHED,
    WEAK_CURVATURE,
    Candidate,
    Quadratic,
    Sample,
    sizes,
)
from jaxreg.solvers.certify.local.certificate import curvature_changes, verdict_by_hessian
from jaxreg.solvers.certify.local.directions import verdict_by_profiles
from jaxreg.solvers.certify.local.verdict import Finding, Verdict

DENSE = 100
"""The most parameters for which the Hessian is formed, at one product for each."""

_NOMINAL_ROWS = 100  # A function has no standard errors. Its value is read as a sum of so many squares.
_MOST_DECREMENT = 1e4  # In slacks. A degenerate minimum stays far below this, and a kink far above.
_SAMPLING_RADIUS = 1e-9  # Of the parameters: beyond rounding, and within the solver's steps across a kink.
_BALANCED = 1e-6  # The most that sampled gradients of unit size may leave when they cancel.
# Without the Hessian:
_MOST_AXES = 8
_STEADY = 1 / 2  # The share by which the curvature may change over a probe, as for a whole Hessian.
_SHIFT = 1e-14  # Rounding alone must not pass for negative curvature.
_PROBE_RESIDUAL = 1e-3  # Over the number of parameters: far below a random vector's part along any one.
_STEP_RESIDUAL = 1e-2  # Only the step's rough size and direction are needed.


@dataclass(frozen=True)
class FunctionTest:
    """An `OptimalityTest`."""

    derivatives: Derivatives
    tol: float
    """A bound on Newton's step, as a share of the parameters."""

    bounds = (-np.inf, np.inf)
    names = ()

    def sample(self, point: np.ndarray, vector: np.ndarray | None = None) -> Sample:
        value, gradient, product = self.derivatives.evaluate(point, vector)
        slopes = np.nan_to_num(abs(gradient), posinf=0)
        return Sample(value, gradient, rounding(point, value, slopes), product)

    def response(self, point: np.ndarray, direction: np.ndarray, yardstick: np.ndarray) -> Response:
        return self.derivatives.response(point, direction, yardstick)

    def verdict(self, solution: Solution) -> Verdict:
        """No step is small beside a parameter that tends to zero, as under `x**4`, so zero is tried first."""
        point, visited = solution.point, solution.history.point
        at = self.sample(point)
        vanished = abs(point) <= max(VANISHED, self.tol) * abs(visited).max(axis=0)
        zeroed = np.where(vanished, 0.0, point)
        if np.any(zeroed != point):
            new = self.sample(zeroed)
            if new.value <= at.value and np.all(abs(new.gradient[vanished]) <= abs(at.gradient[vanished])):
                verdict = self._verdict_at(zeroed, new)
                if verdict.passed or verdict.finding in (Finding.SADDLE, Finding.DOMAIN_EDGE):
                    return verdict
        return self._verdict_at(point, at).unless_diverged(visited[0])

    def _verdict_at(self, point: np.ndarray, at: Sample) -> Verdict:
        if len(point) > DENSE:
            candidate, model, verdict = self._by_products(point, at)
        else:
            hessian = np.nan_to_num(self.derivatives.hessian(point), posinf=0, neginf=0)
            candidate = self._candidate(point, at, abs(hessian.diagonal()))
            model, verdict = Quadratic.of(candidate, hessian), verdict_by_hessian(candidate, hessian)
        # At a kink every profile can rise, though the objective falls along the kink itself.
        is_stationary = abs(at.gradient @ model.newton_step) <= _MOST_DECREMENT * candidate.slack
        if not verdict.passed or is_stationary or (len(point) <= DENSE and self._gradients_balance(point)):
            return verdict
        return verdict._replace(finding=Finding.NONSMOOTH)

    def _candidate(self, point: np.ndarray, at: Sample, diagonal: np.ndarray) -> Candidate:
        tolerance = self.tol**2 * (diagonal @ point**2)
        return Candidate(self, point, at, diagonal, tolerance, abs(at.value) / _NOMINAL_ROWS)

    def _by_products(self, point: np.ndarray, at: Sample) -> tuple[Candidate, Quadratic, Verdict]:
        rng, times = np.random.default_rng(0), partial(self.derivatives.hessian_times, point)
        roots = equilibrated(times, np.ones_like(point), rng)
        curved = times(rng.standard_normal(len(point)) / roots) != 0
        candidate = self._candidate(point, at, curved * roots**2)
        scales = candidate.scales

        def scaled(vector: np.ndarray) -> np.ndarray:
            return times(vector * scales) * scales

        # From a random right side, conjugate gradients meet any negative curvature (Royer, O'Neill and
        # Wright, 2020). If there is none, their solution leans towards the weakest.
        right = rng.standard_normal(len(point))
        solution, negative = conjugate_gradients(scaled, right, _SHIFT, _PROBE_RESIDUAL / len(point))
        weakest = solution if negative is None else negative
        step = scales * conjugate_gradients(scaled, -at.gradient * scales, _SHIFT, _STEP_RESIDUAL)[0]
        inert = ~curved & (at.gradient == 0)
        model = Quadratic(times, step, np.zeros_like, (weakest * scales)[None], inert)

        changes = curvature_changes(candidate, model)
        axes = np.argsort(-changes)[:_MOST_AXES]
        axes = axes[changes[axes] > _STEADY]
        is_definite = curved.all() and weakest @ scaled(weakest) > WEAK_CURVATURE * (weakest @ weakest)
        if is_definite and not len(axes) and abs(at.gradient @ step) <= 2 * candidate.slack:
            return candidate, model, Verdict.minimum(candidate)
        return candidate, model, verdict_by_profiles(candidate, model, axes)

    def _gradients_balance(self, point: np.ndarray) -> bool:
        """Whether zero is a weighted mean of gradients nearby: Clarke's condition, by gradient sampling."""
        from scipy.optimize import nnls

        random = np.random.default_rng(0).standard_normal((2 * len(point), len(point)))
        moves = np.vstack([np.eye(len(point)), random]) * _SAMPLING_RADIUS * sizes(point)
        gradients = np.array([self.sample(point + move).gradient for move in (*moves, *-moves)])
        if not np.isfinite(gradients).all():
            return False
        gradients /= np.maximum(abs(gradients).max(axis=0), np.finfo(float).tiny)
        # The last equation makes the weights add up to one.
        equations = np.vstack([gradients.T, np.ones(len(gradients))])
        return nnls(equations, np.eye(len(equations))[-1])[1] < _BALANCED

"""The optimality test on a user's function: with its Hessian, or with that one's products alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxreg.backend import EPS
from jaxreg.objectives.function import Derivatives
from jaxreg.objectives.rewriting import Response
from jaxreg.solvers.certify.local.certify import certify, curvature_changes, examine
from jaxreg.solvers.certify.local.model import (
    VANISHED,
    Candidate,
    Model,
    Sample,
    dense_model,
    parameter_scales,
    weak_curvature,
)
from jaxreg.solvers.certify.local.verdict import Finding, Verdict
from jaxreg.solvers.nonlinear.krylov import conjugate_gradients, equilibrated

DENSE = 100
"""The most parameters for which the Hessian is formed, at one product for each."""

_MOST_AXES = 8
_SAMPLED_RADIUS = 1e-9
_NOMINAL_ROWS = 100
"""A function has no standard errors. Its value is read as a sum of so many squares."""
_MOST_DECREMENT = 1e4
"""In units of the slack. A degenerate minimum stays far below this, and a kink far above."""


@dataclass(frozen=True)
class FunctionObjective:
    derivatives: Derivatives
    bounds = (-np.inf, np.inf)

    def sample(self, point: np.ndarray, vector: np.ndarray) -> Sample:
        value, gradient, product = self.derivatives.evaluate(point, vector)
        rounding = 8 * EPS * (abs(value) + np.nan_to_num(abs(gradient), posinf=0) @ abs(point))
        return Sample(value, gradient, product, rounding)

    def response(self, point: np.ndarray, direction: np.ndarray, yardstick: np.ndarray) -> Response:
        return self.derivatives.response(point, direction, yardstick)


def certify_function(
    derivatives: Derivatives, point: np.ndarray, visited: np.ndarray, tol: float
) -> tuple[np.ndarray, Verdict]:
    """The point that was tested, and the verdict. `tol` bounds Newton's step, as a share of the parameters.

    No step is small beside a parameter that tends to zero, as under `x**4`. So parameters that have all but
    vanished from their `visited` values are first tried at zero.
    """
    vanished = abs(point) <= max(VANISHED, tol) * abs(visited).max(axis=0)
    zeroed = np.where(vanished, 0.0, point)
    if np.any(zeroed != point):
        value, gradient = derivatives.value_and_gradient(point)
        new_value, new_gradient = derivatives.value_and_gradient(zeroed)
        if new_value <= value and np.all(abs(new_gradient[vanished]) <= abs(gradient[vanished])):
            verdict = _verdict(derivatives, zeroed, tol)
            if verdict.passed or verdict.finding in (Finding.SADDLE, Finding.WALL):
                return zeroed, verdict
    return point, _verdict(derivatives, point, tol).unless_run_off(point, visited[0])


def _verdict(derivatives: Derivatives, point: np.ndarray, tol: float) -> Verdict:
    objective = FunctionObjective(derivatives)
    at = objective.sample(point, np.zeros_like(point))
    if len(point) > DENSE:
        return _matrix_free(objective, point, at, tol)
    hessian = np.nan_to_num(derivatives.hessian(point), posinf=0, neginf=0)
    candidate = _candidate(point, at, abs(hessian.diagonal()), tol)
    verdict = certify(objective, candidate, hessian)
    model = dense_model(candidate, hessian, np.ones(len(point), bool))
    if verdict.passed and not _is_stationary(candidate, model) and not _gradients_balance(derivatives, point):
        return verdict._replace(finding=Finding.ROUGH)
    return verdict


def _candidate(point: np.ndarray, at: Sample, diagonal: np.ndarray, tol: float) -> Candidate:
    return Candidate(point, at, diagonal, tol**2 * (diagonal @ point**2), abs(at.value) / _NOMINAL_ROWS)


def _is_stationary(candidate: Candidate, model: Model) -> bool:
    """At a kink every profile can rise, though the objective falls along the kink itself."""
    return bool(abs(candidate.at.gradient @ model.newton_step) <= _MOST_DECREMENT * candidate.slack)


def _gradients_balance(derivatives: Derivatives, point: np.ndarray) -> bool:
    """Whether zero is a weighted mean of gradients nearby: Clarke's condition, by gradient sampling."""
    from scipy.optimize import nnls

    random = np.random.default_rng(0).standard_normal((2 * len(point), len(point)))
    moves = np.vstack([np.eye(len(point)), random]) * _SAMPLED_RADIUS * np.where(point == 0, 1, abs(point))
    gradients = np.array([derivatives.value_and_gradient(point + move)[1] for move in (*moves, *-moves)])
    if not np.isfinite(gradients).all():
        return False
    gradients /= np.maximum(abs(gradients).max(axis=0), np.finfo(float).tiny)
    # The last equation makes the weights add up to one.
    equations = np.vstack([gradients.T, np.ones(len(gradients))])
    return bool(nnls(equations, np.eye(len(equations))[-1])[1] < 1e-6)


def _matrix_free(objective: FunctionObjective, point: np.ndarray, at: Sample, tol: float) -> Verdict:
    rng, times = np.random.default_rng(0), partial(objective.derivatives.hessian_times, point)
    roots = equilibrated(times, np.ones_like(point), rng)
    curved = times(rng.standard_normal(len(point)) / roots) != 0
    candidate = _candidate(point, at, curved * roots**2, tol)
    scales = parameter_scales(candidate)

    def scaled(vector: np.ndarray) -> np.ndarray:
        return times(vector * scales) * scales

    # From a random right side, conjugate gradients meet any negative curvature (Royer, O'Neill and Wright,
    # 2020). If there is none, their solution leans towards the faintest.
    right = rng.standard_normal(len(point))
    solution, downward = conjugate_gradients(scaled, right, 1e-14, 1e-3 / len(point))
    weakest = solution if downward is None else downward
    step = conjugate_gradients(scaled, -at.gradient * scales, 1e-14, 1e-2)[0]
    model = Model(step * scales, (weakest * scales)[None], times, np.zeros_like)

    changes = curvature_changes(objective, candidate, model)
    doubtful = [j for j in np.argsort(-changes)[:_MOST_AXES] if changes[j] > 1 / 2]
    definite = weakest @ scaled(weakest) > weak_curvature(point) * (weakest @ weakest) and curved.all()
    if definite and not doubtful and abs(at.gradient @ model.newton_step) <= 2 * candidate.slack:
        return Verdict.clear(point, at.value)
    axes = (np.arange(len(point)) == np.array(doubtful)[:, None]).astype(float)
    dead, free = ~curved & (at.gradient == 0), np.ones(len(point), bool)
    verdict = examine(objective, candidate, model, axes, dead, free)
    if verdict.passed and not _is_stationary(candidate, model):
        return verdict._replace(finding=Finding.ROUGH)
    return verdict

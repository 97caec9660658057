"""Other people's solvers, for a convex `Objective`. None sees jaxreg's answer.

Each returns its point, or None where it cannot run or reports a failure.
"""

import copy

import numpy as np
import scipy.linalg
from scipy.optimize import Bounds, minimize

from tests.judge.objective import FAR_BOUND

_OUT_OF_STEPS = 1


def quasi_newton(objective):
    """SciPy's L-BFGS-B. An l1 term becomes smooth on a point's positive and negative parts."""
    if objective.formula.slope is None:
        return None
    basis = _basis(
        objective, keep=(objective.l1 > 0) | np.isfinite(objective.low) | np.isfinite(objective.high)
    )
    low, high = (np.broadcast_to(end, objective.shape) for end in (objective.low, objective.high))
    least = np.stack([np.maximum(low, 0), np.maximum(-high, 0)])
    most = np.stack([np.maximum(high, 0), np.maximum(-low, 0)])
    # Without an l1 term a coordinate needs only its first part.
    unsplit = np.broadcast_to(objective.l1 == 0, objective.shape)
    least[0][unsplit], most[0][unsplit] = low[unsplit], high[unsplit]
    least[1][unsplit], most[1][unsplit] = 0, 0

    def point_of(parts):
        positive, negative = parts.reshape(least.shape)
        return (positive - negative) @ basis.T

    def value_and_gradient(parts):
        point = point_of(parts)
        gradient = objective.gradient(point, objective.predict(point)) @ basis
        overlap = np.sum(objective.l1 * (parts.reshape(least.shape).sum(axis=0) - abs(point)))
        return objective.value(point) + overlap, np.ravel([objective.l1 + gradient, objective.l1 - gradient])

    parts = np.clip(0, least, most).ravel()
    limits = Bounds(least.ravel(), most.ravel())
    options = {"ftol": 1e-15, "gtol": 1e-12, "maxcor": 30, "maxiter": 2000, "maxls": 60}
    settings = {"jac": True, "method": "L-BFGS-B", "bounds": limits, "options": options}
    # A stale memory can stall it beside a bound, so it starts afresh from where it stopped.
    for _ in range(3):
        found = minimize(value_and_gradient, parts, **settings)
        parts = found.x
        if found.status == _OUT_OF_STEPS:
            return None
    return point_of(parts)


def interior_point(objective):
    """Clarabel, through cvxpy."""
    return _by_cvxpy(objective, whiten=False)


def whitened_interior_point(objective):
    """The same on orthogonal columns, for those that are nearly dependent."""
    return _by_cvxpy(objective, whiten=True)


def interior_point_without_outliers(objective):
    """The same with wild targets drawn in. That spares Clarabel's digits, and moves no robust fit."""
    if objective.formula.targets != "real":
        return None
    limit = 100 * (np.median(abs(objective.y)) + 1)
    tamed = copy.copy(objective)
    tamed.y = np.clip(objective.y, -limit, limit)
    return whitened_interior_point(tamed)


RIVALS = (quasi_newton, interior_point, whitened_interior_point, interior_point_without_outliers)
"""The quickest first."""


def _by_cvxpy(objective, whiten):
    import cvxpy as cp

    if objective.formula.conic is None:
        return None
    size = objective.shape[-1]
    basis = _basis(objective, keep=np.full(size, not whiten))
    variable = cp.Variable(objective.shape)
    predictions = (objective.design @ basis) @ variable.T + objective.offset
    value = objective.weights @ objective.formula.conic(cp, predictions, objective.y)

    def entries(chosen, factors=1.0):
        return variable @ (basis.T * factors)[:, chosen]

    if objective.l1.any():
        value += cp.sum(cp.abs(entries(objective.l1 > 0, objective.l1)))
    if objective.l2.any():
        value += cp.sum_squares(entries(objective.l2 > 0, np.sqrt(objective.l2))) / 2
    limits = []
    for sign, bound in ((1, objective.low), (-1, objective.high)):
        # A far bound would only spoil the solver's scaling.
        near = abs(bound) < FAR_BOUND
        if near.any():
            ends = np.broadcast_to(bound, objective.shape)[..., near]
            limits.append(sign * (entries(near) - ends) >= 0)
    problem = cp.Problem(cp.Minimize(value), limits)
    try:
        problem.solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    except cp.SolverError:
        return None
    return variable.value @ basis.T if problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE) else None


def _basis(objective, keep):
    """A square `B` that makes `design @ B` well conditioned. `B @ v` equals `v` where `keep` is true."""
    rows = np.vstack([np.sqrt(objective.weights)[:, None] * objective.design, np.diag(np.sqrt(objective.l2))])
    basis, free = np.eye(len(keep)), ~keep
    if not free.any():
        return basis
    left, values, right = scipy.linalg.svd(rows[:, free], full_matrices=False)
    independent = values > 1e-12
    whitener = right.T / np.where(independent, values, 1)
    basis[np.ix_(free, free)] = whitener
    basis[np.ix_(free, keep)] = -(whitener * independent) @ left.T @ rows[:, keep]
    return basis

"""Refuse an answer where nearly dependent columns hid a way down, under a penalty with no other remedy.

A Hessian squares the columns' condition number, so a solver can pass its test with a slope left along a
combination that nearly cancels. The columns' QR factor does not, and its Newton step is tried by value.
"""

import numpy as np
import scipy.linalg

from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import Solution, Status

_LENGTHS = 4.0 ** -np.arange(8)  # Of the step, which knows nothing of the penalty's kinks and curvature.
_LOWER = 1e-7  # As a share of the value: a point that is lower by less is as good.
_ROUNDING_MARGIN = 100
_EXACTLY_DEPENDENT = 1e-13  # A singular value of standardised columns.
_UNRESOLVED = (
    "Some columns are too nearly dependent to find the minimum under this penalty in float64. Centre them, "
    "drop some, or add a small l2 penalty with standardize=True."
)


def checked(problem: LinearProblem, found: Solution) -> Solution:
    """The solution, which has failed if a lower point lies along such a step."""
    penalty, columns, point = problem.penalty, problem.columns, found.point
    if found.failed or not problem.constrained or penalty.piecewise_linear or columns.whitener is not None:
        return found
    if problem.loss.has_layout:
        return found
    free = penalty.is_free(point)
    used: np.ndarray = np.any(free.reshape(-1, problem.width), axis=0)
    among = np.flatnonzero(used[problem.scaling.intercept :])
    if not 0 < len(among) < problem.n_rows:
        return found
    own = columns.subset(among)
    if own.are_independent(own.dependence(np.arange(len(among))).kept):
        return found

    at = problem.evaluate(point, found.width, hessian=False)
    gradient = (at.gradient + penalty.nonsmooth_gradient(point))[free]
    root = scipy.linalg.block_diag(np.eye(used.sum() - len(among)), own.factor.root)
    root = problem.block_diagonal(root)[:, free[np.tile(used, problem.loss.n_predictors)]]
    value = problem.evaluate(point, hessian=False).value
    margin = _LOWER * abs(value) + _ROUNDING_MARGIN * at.rounding + (found.gap or 0)
    for basis in _moves(problem, point, free):
        inverse = basis @ scipy.linalg.pinv(root @ basis, atol=_EXACTLY_DEPENDENT)
        step = np.zeros(problem.size)
        step[free] = -inverse @ (gradient @ inverse) / (at.curvature or 1)
        for length in _LENGTHS:
            trial = penalty.project(point + length * step)
            if problem.evaluate(trial, hessian=False).value < value - margin and penalty.is_feasible(trial):
                return found.failing(Status.ILL_CONDITIONED, _UNRESOLVED)
    return found


def _moves(problem: LinearProblem, point: np.ndarray, free: np.ndarray) -> list[np.ndarray]:
    """Bases for the free parameters: all their moves, and those that keep ties and binding constraints."""
    held = problem.penalty.held_rows(point)
    if held is None or not (rows := held[0][:, free]).any():
        return [np.eye(free.sum())]
    rows = rows[rows.any(axis=1)]
    within = scipy.linalg.null_space(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    return [np.eye(free.sum()), within] if within.size else [np.eye(free.sum())]

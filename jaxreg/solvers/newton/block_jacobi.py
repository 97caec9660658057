"""Preconditioners for several predictors, with a block for each that comes from the columns' Gram matrix."""

from functools import partial

import numpy as np
from scipy.linalg import blas

from jaxreg.backend import Array
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives import LinearProblem
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.solvers.newton.shifts import has_free_shifts
from jaxreg.solvers.newton.truncated import Preconditioner

_L1_FLOOR = 1e-3
"""The least share of curvature that the preconditioner and the damping see. Under l1, dependent columns are
not held at rest, and along a category's levels the step would otherwise cross hundreds of kinks."""
_LEAST_SHIFT = 0.03  # The least share of its blocks' curvature that a shift is taken to have.


def gram_hessian(problem: LinearProblem, stiffness: float) -> np.ndarray:
    """One predictor's Hessian if all rows had one curvature."""
    matrix = stiffness * problem.columns.metric
    matrix[np.diag_indices(len(matrix))] += _added_diagonal(problem, stiffness)
    return matrix


def _added_diagonal(problem: LinearProblem, stiffness: Array) -> np.ndarray:
    penalty = problem.predictor_penalty
    return penalty.curvature + _L1_FLOOR * stiffness * penalty.in_nonsmooth_term


def unconstrained(problem: LinearProblem, stiffness: float) -> Preconditioner:
    """All predictors share one block."""
    inverse = triangular_inverse(cholesky(gram_hessian(problem, stiffness)))
    # A shift of all predictors alike has only the gauge's curvature, and the ridge's.
    shift_roots = np.sqrt(1 + problem.predictor_penalty.curvature)

    def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
        rows = problem.shaped(vector)
        shift = problem.gauge * rows.mean(axis=0)
        return ((rows - shift) @ matrix + shift / shift_roots).ravel()

    return Preconditioner(partial(times, inverse.T), partial(times, inverse))


def on_face(problem: LinearProblem, stiffnesses: np.ndarray, moving: np.ndarray) -> Preconditioner:
    """Each predictor has its own stiffness, and a block over its own `moving` parameters."""
    moving = problem.shaped(moving)
    if has_free_shifts(problem):
        # Of a softmax's `diag(p) - p p'`, the blocks stand for the first term and `_coupling` for the second.
        stiffnesses = stiffnesses * len(moving) / (len(moving) - 1)
    blocks = [
        gram_hessian(problem, stiffness).compress(among, 0).compress(among, 1)
        for stiffness, among in zip(stiffnesses, moving, strict=True)
    ]
    roots = [cholesky(block) for block in blocks]
    directions, stretches = _coupling(problem, stiffnesses, moving)

    def solved(rows: np.ndarray, transposed: bool) -> np.ndarray:
        result = np.zeros_like(rows)
        for k in np.flatnonzero(moving.any(axis=1)):
            result[k, moving[k]] = blas.dtrsv(roots[k], rows[k, moving[k]], trans=transposed)
        return result

    def stretched(rows: np.ndarray) -> np.ndarray:
        return rows + stretches * directions * (directions * rows).sum(axis=0)

    def nearest(target: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        target, low, high = map(problem.shaped, (target, low, high))
        result = np.clip(target, low, high)
        for k in np.flatnonzero((result != target).any(axis=1)):
            among = k, moving[k]
            gradient = blocks[k] @ (result - target)[among]
            box = box_regularizer(low[among], high[among])
            result[among] = box.minimize_model(blocks[k], gradient, result[among])
        return result.ravel()

    return Preconditioner(
        lambda vector: solved(stretched(problem.shaped(vector)), False).ravel(),
        lambda vector: stretched(solved(problem.shaped(vector), True)).ravel(),
        nearest,
    )


def _coupling(problem: LinearProblem, stiffnesses: np.ndarray, moving: np.ndarray) -> tuple[Array, Array]:
    """For each column, the unit vector that shifts its moving coefficients alike, and how far to stretch it.

    A shift of nearly all classes changes little, so it has much less curvature than the blocks suppose.
    The stretch undoes that exactly if the columns are uncorrelated.
    """
    if not has_free_shifts(problem):
        return np.zeros(moving.shape), 0
    tiny, chances = np.finfo(float).tiny, stiffnesses[:, None] / stiffnesses.sum()
    of_loss = stiffnesses[:, None] * problem.shaped(problem.units)
    diagonal = of_loss + _added_diagonal(problem, stiffnesses[:, None]) + tiny
    squares = moving * chances * of_loss / diagonal
    directions = np.sqrt(squares / (squares.sum(axis=0) + tiny))
    of_gauge = problem.gauge * (directions / np.sqrt(diagonal)).sum(axis=0) ** 2 / len(moving)
    shares = np.maximum(1 - squares.sum(axis=0) + of_gauge, _LEAST_SHIFT)
    return directions, 1 / np.sqrt(shares) - 1

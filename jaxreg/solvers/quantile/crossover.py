"""Crossover: from the interior point method's last point to the kinks on which the minimum lies exactly."""

from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS, Array, epsilon, namespace, while_loop
from jaxreg.linalg.dense import least_norm_where
from jaxreg.solvers.quantile.frisch_newton import FrischNewton, InteriorState

_MOST_EDGES = 8
_EDGE_ROUNDING = 30  # In rounding units of the gradient, a slope along an edge that is none.
_RANK_TOLERANCE = 1e-12


def crossover(method: FrischNewton, state: InteriorState, unit: Array) -> tuple[Array, Array, Array]:
    """The point, the kinks that it lies on, and whether it walked downhill. `unit` is a typical residual."""
    xp, normals = namespace(state.trial), method.normals
    lengths = xp.sqrt(xp.einsum("ij,ij->j", normals, normals))
    # By complementary slackness, the active kinks are those whose duals stayed inside their intervals.
    active = state.slacks.max(axis=0) < state.duals.min(axis=0) * lengths * unit
    divisors = xp.where(active, lengths, 1)
    distances = method.residuals(state.trial) / divisors
    point = state.trial - least_norm_where(normals.T / divisors[:, None], distances, active)
    if xp is np and method.ridge.any():
        point = _minimum_on_face(method, point, active)
    if epsilon(point) > EPS:
        return _down_edges(method, point, active, lengths)
    return point, active, xp.asarray(False)


def _minimum_on_face(method: FrischNewton, point: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Under an l2 penalty, the minimum need be no vertex."""
    normals = method.normals[:, active]
    triangle = np.linalg.qr((normals / abs(normals).max(axis=0)).T, mode="r")
    free = scipy.linalg.null_space(triangle, _RANK_TOLERANCE)
    gradient = method.gradient(point, method.residuals(point) > 0)
    return point - free @ np.linalg.lstsq(free.T * method.ridge @ free, gradient @ free)[0]


def _down_edges(
    method: FrischNewton, point: Array, active: Array, lengths: Array
) -> tuple[Array, Array, Array]:
    """Simplex steps along the active kinks, each of which adds the first that it meets.

    In float32 the normal equations lose a direction once the other kinks are active, and stop on an edge.
    """
    xp, normals = namespace(point), method.normals
    rows = normals.T / (lengths + (lengths == 0))[:, None]
    rounding = _EDGE_ROUNDING * epsilon(point) * xp.linalg.norm(lengths)

    def walk(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        point, active, _, count = carry
        residuals = method.residuals(point)
        gradient = normals @ ((method.left + (residuals > 0)) * ~active)
        direction = least_norm_where(rows, rows @ gradient, active) - gradient
        rates = direction @ normals
        stops = xp.where(~active & (residuals * rates < 0), -residuals / (rates + (rates == 0)), xp.inf)
        moves = (xp.linalg.norm(direction) > rounding) & xp.isfinite(stops.min())
        met = moves & (xp.arange(len(stops)) == stops.argmin())
        return point + xp.where(moves, stops.min(), 0) * direction, active | met, moves, count + moves

    first = point, active, ~method.ridge.any(), xp.asarray(0)
    point, active, _, count = while_loop(lambda carry: carry[2] & (carry[3] < _MOST_EDGES), walk, first)
    return point, active, count > 0

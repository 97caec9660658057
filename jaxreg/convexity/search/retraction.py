"""Which points lie in a feasible set, and how to bring others into it. Points are rows."""

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.feasible import FeasibleSet

_SHORT_OF_A_FACE = 1 - 1e-9  # Rounding then keeps a point, and a midpoint, on the right side.
_LEAST_EIGENVALUE = 1e-12  # As a share of the largest: any solver then calls the matrix definite.
_PROJECTIONS = 8


def contains(feasible: FeasibleSet, points: np.ndarray, margin: float = 0.0) -> np.ndarray:
    """`margin` is the room needed in the constraints, as a share of their terms."""
    inside = np.all((points >= feasible.low) & (points <= feasible.high) & np.isfinite(points), axis=1)
    if feasible.is_box:
        return inside
    points = np.where(inside[:, None], points, feasible.center)
    inside &= np.all(
        feasible.inequalities.slack(points) >= np.maximum(margin, feasible.inequalities.rounding), axis=1
    )
    inside &= np.all(np.abs(feasible.equalities.slack(points)) <= feasible.equalities.rounding, axis=1)
    for cone in feasible.cones:
        values = np.linalg.eigvalsh(points[:, cone])
        inside &= values[:, 0] > max(margin, _LEAST_EIGENVALUE) * np.abs(values[:, -1])
    return inside


def retract(feasible: FeasibleSet, points: np.ndarray, shares: np.ndarray | float = 1.0) -> np.ndarray:
    """Points of the set stay. Each other one comes `shares` of the way from the centre to the boundary."""
    points = np.clip(points, feasible.low, feasible.high)
    if feasible.is_box:
        return points
    flat = points.reshape(-1, feasible.size)
    targets = _projected(feasible, np.nan_to_num(flat, posinf=0, neginf=0))
    centers = _centers(feasible, targets)
    steps = feasible.along(targets - centers)
    fractions = 1 / np.maximum(_gauge(feasible, centers, steps) / (shares * _SHORT_OF_A_FACE), 1)
    moved = centers + fractions[:, None] * steps
    moved = np.where(contains(feasible, moved)[:, None], moved, feasible.center)
    return np.where(contains(feasible, flat)[:, None], flat, moved).reshape(points.shape)


def _projected(feasible: FeasibleSet, points: np.ndarray) -> np.ndarray:
    """Alternating projections. A ray from the centre alone would seldom come near a corner."""
    for cone in feasible.cones:
        values, vectors = np.linalg.eigh(points[:, cone])
        points[:, cone] = vectors * np.abs(values)[:, None] @ vectors.swapaxes(1, 2)
    for _ in range(_PROJECTIONS if feasible.normals.size else 0):
        on_plane = feasible.center + feasible.along(points - feasible.center)
        points = np.clip(on_plane, feasible.low, feasible.high)
    return points


def _centers(feasible: FeasibleSet, points: np.ndarray) -> np.ndarray:
    """The centre at each point's own scale, where the set holds that, as a cone does."""
    scales = np.abs(points).max(axis=1, keepdims=True) / (np.abs(feasible.center).max() or 1.0)
    scaled = feasible.center * scales
    has_room = contains(feasible, scaled) & np.all(feasible.faces.slack(scaled) > np.sqrt(EPS), axis=1)
    return np.where(has_room[:, None], scaled, feasible.center)


def _gauge(feasible: FeasibleSet, centers: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Minkowski's functional: each step as a multiple of the one that would reach the boundary."""
    matrix, limits = feasible.faces
    gauge = ((matrix @ steps.T) / (limits[:, None] - matrix @ centers.T)).max(axis=0, initial=0)
    for cone in feasible.cones:
        whitener = np.linalg.inv(np.linalg.cholesky(centers[:, cone]))
        whitened = whitener @ steps[:, cone] @ whitener.swapaxes(1, 2)
        gauge = np.maximum(gauge, -np.linalg.eigvalsh(whitened)[:, 0])
    return gauge

"""Facts about sorted values, spectra, determinants and inverses."""

import itertools
from typing import Any

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.smooth import least_eigenvalue_bounds
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.lowering.graph import Node, order_of
from jaxreg.convexity.proof.facts import Facts, conclude, whole_line
from jaxreg.convexity.spectra import is_positive_definite, is_positive_semidefinite

_MOST_INDEFINITE = 8  # Each doubles the number of corners.


def sums_of_largest(node: Node, arg: Facts) -> Facts:
    """The sum of the k largest is a maximum of linear functions, and so is convex."""
    kind, width, count = node.data
    u = Facts(*(values.reshape(-1, width) for values in arg.values()))
    k = np.tile(np.arange(1, count + 1), node.size // count)

    def every(mask: np.ndarray) -> np.ndarray:
        return np.repeat(mask.all(axis=1), count)

    defined, bounds = every(u.defined), whole_line(node.size)
    if kind == "svdvals":
        return conclude(defined, bounds.at_least(0), convex=every(u.affine))
    if kind == "eigvalsh":
        return conclude(defined, bounds, convex=every(u.affine), concave=every(u.affine) & (k == count))
    lo, hi = u.lo.max(axis=1, keepdims=True), u.hi.max(axis=1, keepdims=True)
    floor = np.where(k == 1, np.repeat(lo, count), np.where(every(u.lo >= 0), 0.0, -np.inf))
    return conclude(
        defined,
        Interval(floor, np.where(k == 1, np.repeat(hi, count), np.inf)),
        above=(k == 1) & ~every(~(u.above & (u.lo == lo))),
        below=(k == 1) & every(u.below | (u.hi < hi)),
        convex=every(u.convex),
        concave=every(u.concave) & (k == width),
        alpha=np.where((k == 1) & every(u.lo >= 0), np.repeat(u.alpha.max(axis=1), count), np.inf),
    )


def spectrum(node: Node, arg: Facts, is_definite: bool) -> Facts:
    """The range of the values. Their curvature follows from that of their running sums."""
    kind, width, count = node.data
    rows = Facts(*(values.reshape(-1, width) for values in arg.values()))
    defined, bounds = np.repeat(rows.defined.all(axis=1), count), whole_line(node.size)
    if kind == "sorted":
        bounds = Interval(np.repeat(rows.lo.min(axis=1), count), np.repeat(rows.hi.max(axis=1), count))
        return conclude(defined, bounds, above=np.repeat(rows.above.all(axis=1), count))
    return conclude(defined, bounds.at_least(0) if is_definite or kind == "svdvals" else bounds, is_definite)


def of_definite_matrix(node: Node, is_defined: bool) -> Facts:
    """Pivots, and the reciprocals of an inverse's diagonal, are Schur complements: positive and concave."""
    line = whole_line(node.size)
    if node.op == "pivots":
        return conclude(is_defined, line.at_least(0), above=True, concave=True)
    if node.op != "inverse":
        return conclude(is_defined, line)
    diagonal = np.eye(order_of(node), dtype=bool).ravel()
    bounds = Interval(np.where(diagonal, 0.0, line.lo), line.hi)
    return conclude(is_defined, bounds, above=diagonal, alpha=np.where(diagonal, -1.0, np.inf))


def is_a_cone(coefficients: Any, feasible: FeasibleSet) -> bool:
    """Whether a sparse `[A, b]` is one of the definite matrices themselves, however large that is."""
    is_selection = np.all(np.diff(coefficients.indptr) == 1) and np.all(coefficients.data == 1)
    return bool(is_selection) and any(np.array_equal(coefficients.indices, c.ravel()) for c in feasible.cones)


def stays_definite(coefficients: np.ndarray, entries: Interval, feasible: FeasibleSet) -> bool:
    """Whether `A_0 + sum(x_i A_i)` is symmetric and positive definite in the interior of the set.

    Each column of `coefficients` is one flattened matrix, with `A_0` last. The least eigenvalue is concave,
    so it is enough that it is never negative, and positive at one point.
    """
    order = round(len(coefficients) ** 0.5)
    matrices = coefficients.T.reshape(-1, order, order)
    diagonals = np.sqrt(np.abs(np.diagonal(matrices, axis1=1, axis2=2)))
    allowed = 16 * EPS * (np.abs(matrices) + diagonals[:, :, None] * diagonals[:, None, :])
    if np.any(np.abs(matrices - matrices.swapaxes(1, 2)) > allowed):
        return False
    if least_eigenvalue_bounds(entries.lo.reshape(order, order), entries.hi.reshape(order, order))[0] > 0:
        return True
    worst, inward, corners = matrices[-1], np.zeros((order, order)), []
    for cone in feasible.cones:
        if _is_congruence(matrices[cone]):
            inward = inward + matrices[cone.diagonal()].sum(axis=0)
            matrices = np.where(np.isin(np.arange(len(matrices)), cone)[:, None, None], 0.0, matrices)
    # Over the box it is least at a corner, and a semi-definite A_i says at which end.
    for matrix, lo, hi in zip(matrices, feasible.low, feasible.high, strict=False):
        if not matrix.any():
            continue
        sign = 1 if is_positive_semidefinite(matrix) else -1 if is_positive_semidefinite(-matrix) else 0
        ends = [lo, hi] if sign == 0 else [lo if sign > 0 else hi]
        if not np.isfinite(ends).all():
            return False
        if sign:
            worst = worst + ends[0] * matrix
            inward = inward + sign * min(hi / 2 - lo / 2, 1) * matrix
        else:
            corners.append([end * matrix for end in ends])
    if len(corners) > _MOST_INDEFINITE:
        return False
    center = worst + inward + sum((a + b) / 2 for a, b in corners)
    return is_positive_definite(center) and all(
        is_positive_semidefinite(worst + sum(corner)) for corner in itertools.product(*corners)
    )


def _is_congruence(images: np.ndarray) -> bool:
    """Whether the map with these matrices for the entries of a symmetric `X` is `A X A'`."""
    squares = images[np.diag_indices(len(images))]
    diagonals = np.diagonal(squares, axis1=1, axis2=2)
    first, pivot = np.unravel_index(np.argmax(diagonals), diagonals.shape)
    if not diagonals[first, pivot] > 0:
        return False
    # The images are a_i a_i' on the diagonal and a_i a_j' + a_j a_i' off it, so one row of each gives A.
    column = squares[first, pivot] / np.sqrt(diagonals[first, pivot])
    mixed = images[first, :, pivot]
    columns = (mixed - np.outer(mixed[:, pivot] / (2 * column[pivot]), column)) / column[pivot]
    columns[first] = column
    outer = np.einsum("ia,jb->ijab", columns, columns)
    expected = outer + outer.swapaxes(0, 1) * ~np.eye(len(images), dtype=bool)[:, :, None, None]
    rows = np.abs(columns).max(axis=0)
    return bool(np.all(np.abs(images - expected) <= 64 * EPS * np.outer(rows, rows)))

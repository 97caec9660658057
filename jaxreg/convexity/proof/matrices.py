"""Facts about sorted values, spectra, determinants and inverses."""

import itertools

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.smooth import least_eigenvalue_bounds
from jaxreg.convexity.proof.facts import Facts, conclude, whole_line
from jaxreg.convexity.proof.graph import Node
from jaxreg.convexity.spectra import is_positive_definite, is_positive_semidefinite

_MOST_INDEFINITE = 8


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


def of_definite_matrix(node: Node, definite: bool) -> Facts:
    """On positive definite matrices, log det is concave and each `1 / inv(X)[i, i]` is too."""
    if node.op == "logdets":
        return conclude(definite, whole_line(node.size), concave=True)
    diagonal = np.eye(round(node.size**0.5), dtype=bool).ravel()
    bounds = Interval(np.where(diagonal, 0.0, -np.inf), np.full(node.size, np.inf))
    return conclude(definite, bounds, above=diagonal, alpha=np.where(diagonal, -1.0, np.inf))


def stays_definite(coefficients: np.ndarray, entries: Interval, box: Interval) -> bool:
    """Whether `A_0 + sum(x_i A_i)` is symmetric and positive definite inside the box.

    Each column of `coefficients` is one flattened matrix, with `A_0` last.
    """
    order = round(len(coefficients) ** 0.5)
    matrices = coefficients.T.reshape(-1, order, order)
    diagonals = np.sqrt(np.abs(np.diagonal(matrices, axis1=1, axis2=2)))
    allowed = 16 * EPS * (np.abs(matrices) + diagonals[:, :, None] * diagonals[:, None, :])
    if np.any(np.abs(matrices - matrices.swapaxes(1, 2)) > allowed):
        return False
    if least_eigenvalue_bounds(entries.lo.reshape(order, order), entries.hi.reshape(order, order))[0] > 0:
        return True
    # The least eigenvalue is concave, so it is least at a corner; a semi-definite A_i says which end.
    worst, inward, corners = matrices[-1], np.zeros((order, order)), []
    for matrix, lo, hi in zip(matrices, box.lo, box.hi, strict=False):
        if not matrix.any():
            continue
        sign = 1 if is_positive_semidefinite(matrix) else -1 if is_positive_semidefinite(-matrix) else 0
        ends = [lo, hi] if sign == 0 else [lo if sign > 0 else hi]
        if not np.isfinite(ends).all():
            return False
        if sign:
            worst, inward = worst + ends[0] * matrix, inward + sign * min(hi / 2 - lo / 2, 1) * matrix
        else:
            corners.append([end * matrix for end in ends])
    if len(corners) > _MOST_INDEFINITE:
        return False
    centre = worst + inward + sum((a + b) / 2 for a, b in corners)
    return is_positive_definite(centre) and all(
        is_positive_semidefinite(worst + sum(corner)) for corner in itertools.product(*corners)
    )

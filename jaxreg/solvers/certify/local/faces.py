"""A penalty at a function's candidate minimum: the part that is smooth there, and the test of the rest."""

from typing import NamedTuple

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.penalties.regularizer import Regularizer

# As powers of the rounding unit:
_MOST_DECREMENT = 0.75  # Of the objective's scale: what a proximal step may still gain.
_LEAST_CURVATURE = 0.5  # How far below zero an eigenvalue of the scaled Hessian may be.


class Face(NamedTuple):
    """Within `[low, high]`, the penalty is `level + slope @ x + curvature @ x**2 / 2`."""

    low: Array
    high: Array
    level: Scalar
    slope: Array
    curvature: Array

    @classmethod
    def of(cls, penalty: Regularizer, point: Array, gradient: Array) -> "Face":
        """It pins what sits on a kink of an l1 term, and all that is in any other nonsmooth term."""
        xp, is_pinned = namespace(point), penalty.in_nonsmooth_term
        low, high, slope = penalty.low, penalty.high, 0 * point
        if penalty.piecewise_linear:
            residual = penalty.kkt_residual(point, gradient + penalty.curvature * point)
            is_pinned = is_pinned & (point == 0) & (residual == 0)
            low, high = penalty.face(point, residual)
            slope = penalty.nonsmooth_gradient(point, -residual)
        low, high = xp.where(is_pinned, point, low), xp.where(is_pinned, point, high)
        return cls(low, high, penalty.nonsmooth_value(point) - slope @ point, slope, penalty.curvature)

    def value(self, point: Array) -> Scalar:
        return self.level + (self.slope + self.curvature * point / 2) @ point


def meets_kkt_conditions(
    penalty: Regularizer, point: Array, value: Scalar, gradient: Array, hessian: Array
) -> Array:
    """Those of first and second order, given the derivatives of the smooth terms."""
    xp, eps = namespace(point), epsilon(point)
    diagonal = abs(hessian.diagonal())
    diagonal = xp.maximum(diagonal, eps**_LEAST_CURVATURE * diagonal.max()) + ~diagonal.any()
    allowed = eps**_MOST_DECREMENT * (abs(value) + diagonal @ point**2)
    is_stationary = penalty.decrement(point, gradient, diagonal) <= allowed

    basis = xp.diag(penalty.is_free(point) / xp.sqrt(diagonal))
    if (held := penalty.held_rows(point)) is not None:
        basis -= basis @ xp.linalg.pinv(held[0] @ basis) @ held[0] @ basis
    reduced = basis.T @ (hessian + penalty.hessian(point) - xp.diag(penalty.curvature)) @ basis
    return is_stationary & (xp.linalg.eigvalsh(reduced)[0] >= -(eps**_LEAST_CURVATURE))

"""`Regularizer`: a penalty and bounds as a function of a solver's point."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxreg.backend import Array, Scalar, namespace


@dataclass(frozen=True)
class Regularizer(ABC):
    """`point @ (curvature * point) / 2` plus a nonsmooth term, within `[low, high]`. A pytree.

    The quadratic part is in an objective's gradient and Hessian. The rest is reached through the methods
    below, on NumPy and JAX arrays alike.
    """

    curvature: Array
    """The diagonal of the quadratic part's Hessian."""
    low: Array
    high: Array

    piecewise_linear = False
    """Whether the nonsmooth term is `threshold @ abs(point)`, which a linear programme can hold."""
    certifies_subproblems = False
    """Whether `minimize_model` stays at its point only where that is the minimum, and else fails with NaN."""

    @property
    @abstractmethod
    def is_separable(self) -> bool:
        """Whether it is a sum over the parameters, so that `prox` takes a step for each."""

    @property
    @abstractmethod
    def is_smooth(self) -> bool:
        """Whether the nonsmooth term is absent, or has no kink after all. Standard errors are then valid."""

    @abstractmethod
    def nonsmooth_value(self, points: Array) -> Array:
        """The nonsmooth term, for points along the last axis."""

    @abstractmethod
    def prox(self, point: Array, step: Array) -> Array:
        """The `x` within the bounds that minimises `nonsmooth_value(x) + |x - point|**2 / (2 step)`."""

    @abstractmethod
    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        """An element of the generalised Jacobian of `prox`: dense, sparse, or as a vector diagonal."""

    @abstractmethod
    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        """The least-norm subgradient, given the gradient of the smooth terms. It is zero at a minimum."""

    @abstractmethod
    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        """About twice what a proximal step can gain, where the Hessian's diagonal is `stiffness`."""

    @abstractmethod
    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        """The minimiser of the nonsmooth term plus the quadratic model around `point`."""

    @abstractmethod
    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        """The nonsmooth term's gradient. On a kink it is taken on the side that `toward` points to."""

    @abstractmethod
    def is_free(self, point: Array) -> Array:
        """Which parameters sit on neither a kink nor a bound."""

    @abstractmethod
    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        """The box around a point that holds no kink. A parameter on one takes the side that is downhill."""

    @property
    @abstractmethod
    def threshold(self) -> Array:
        """The size of gradient that a parameter at zero must exceed to move."""

    @property
    @abstractmethod
    def in_nonsmooth_term(self) -> Array:
        """Which parameters the nonsmooth term depends on."""

    @abstractmethod
    def rescaled(self, scale: Array) -> Self:
        """The same function of parameters that are multiplied by `scale`."""

    @abstractmethod
    def take(self, indices: Array) -> Self:
        """The function of these parameters, with the others at zero."""

    @abstractmethod
    def tiled(self, count: int) -> Self:
        """The sum over `count` sets of parameters, laid end to end."""

    @abstractmethod
    def times(self, factor: Array) -> Self:
        """The penalty multiplied by a number, within the same bounds."""

    def absorbing(self, other: "Regularizer") -> "Regularizer | None":
        """The sum of the two, if this kind can hold the other."""
        return None

    def with_box_of(self, other: "Regularizer") -> Self:
        """With the other's quadratic part added, and within its bounds too."""
        xp = namespace(self.low)
        low, high = xp.maximum(self.low, other.low), xp.minimum(self.high, other.high)
        return self.with_bounds(low, high).with_curvature(self.curvature + other.curvature)

    def admissible(self, steps: Array) -> Array:
        """Steps for which `prox` is known, and that are about as long as these."""
        return steps

    def springs(self, hessian: Array, gradient: Array, point: Array) -> Any:
        """At a minimum with these smooth terms, what holds it on kinks that `is_free` does not know of."""
        return None

    def gradient_on_springs(self, point: Array, springs: Any) -> Array:
        """`nonsmooth_gradient`, in a form whose derivatives describe that minimum."""
        return self.nonsmooth_gradient(point)

    def majorizer(self, point: Array) -> "Regularizer":
        """A convex one that touches this one at the point, and up to a constant lies above it."""
        return self

    @property
    def is_polyhedral(self) -> bool:
        """Whether it has only l1 terms and limits, of the parameters or of linear combinations of them."""
        return self.piecewise_linear

    @property
    def has_constraints(self) -> bool:
        """Whether there are linear constraints, besides the bounds."""
        return False

    @property
    def has_inequalities(self) -> bool:
        """Whether there are bounds, or linear constraints other than equalities."""
        return bool(self.bounded.any())

    def is_feasible(self, point: Array) -> Array:
        """Whether it meets the linear constraints, to rounding."""
        return np.True_

    def allows(self, direction: np.ndarray) -> bool:
        """Whether the linear constraints let a point move for ever in this direction."""
        return True

    def equalities(self) -> np.ndarray:
        """The rows of the linear equality constraints."""
        return np.zeros((0, self.size))

    def binding(self, point: np.ndarray) -> list[int]:
        """Which constraints have an inequality that holds as an equality."""
        return []

    def on_face_of(self, other: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The point, moved onto the kinks and limits that the other one is on."""
        return self.project(np.where(self.is_free(other), point, other))

    def held_rows(self, point: Array) -> tuple[Array, Array] | None:
        """`matrix @ point = values` for the combinations on a kink or a limit. Other rows are zero."""
        return None

    def multipliers(self, point: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
        """At a minimum, the Lagrange multipliers of each constraint, with a row for each predictor."""
        return []

    @property
    def is_convex(self) -> bool:
        return True

    @property
    def blocks(self) -> np.ndarray:
        """A label from 0 for each parameter, such that this is a sum over the labels."""
        if self.is_separable:
            return np.arange(self.size)
        return np.unique(np.where(self.in_nonsmooth_term, -1, np.arange(self.size)), return_inverse=True)[1]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def penalized(self) -> Array:
        """Which parameters have a penalty of any kind."""
        return self.in_nonsmooth_term | (self.curvature > 0)

    @property
    def coercive(self) -> Array:
        """Which parameters the penalty is known to keep from growing without bound."""
        return self.penalized

    @property
    def bounded(self) -> Array:
        xp = namespace(self.low)
        return xp.isfinite(self.low) | xp.isfinite(self.high)

    @property
    def constrained(self) -> Array:
        """Which parameters have a nonsmooth term or a bound, so that a linear solve cannot place them."""
        return self.in_nonsmooth_term | self.bounded

    def value(self, points: Array) -> Any:
        """The whole penalty, for points along the last axis."""
        return self.nonsmooth_value(points) + (points * self.curvature * points).sum(axis=-1) / 2

    def gradient(self, point: np.ndarray) -> np.ndarray:
        """That of the whole penalty, if it `is_smooth`."""
        return self.curvature * point + self.nonsmooth_gradient(point)

    def hessian(self, point: np.ndarray) -> np.ndarray:
        """Likewise."""
        return namespace(point).diag(self.curvature)

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        """The nonsmooth term's rise from one point to another."""
        return self.nonsmooth_value(after) - self.nonsmooth_value(before)

    def project(self, points: Array) -> Array:
        """The nearest points within the bounds and constraints."""
        return self.clip(points)

    def clip(self, points: Array) -> Array:
        """The nearest points within the bounds."""
        xp = namespace(self.low)
        return xp.minimum(xp.maximum(points, self.low), self.high)

    @property
    def rest(self) -> Array:
        """The point nearest to zero within the bounds."""
        return self.project(0 * self.curvature)

    def with_bounds(self, low: Array, high: Array) -> Self:
        return replace(self, low=low, high=high)

    def with_curvature(self, curvature: Array) -> Self:
        return replace(self, curvature=curvature)

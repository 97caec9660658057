"""The lasso, ridge and elastic net, whose proximal maps and subproblems have exact solutions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreg.backend import Array, Scalar, namespace
from jaxreg.linalg import decimals, quadratic
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.strengths import checked_strength, is_absent, is_by_position, levelled_by

RESCUE_STRENGTH = 1e-4
"""The standardised l2 strength with which a caller that must have a prediction refits separated data."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNet(Penalty):
    """`sum(l1 |coef| + l2 coef**2 / 2)`. A strength is None, an array, or a dict by name."""

    l1: Any = None
    l2: Any = None
    standardize: bool = field(default=False, metadata={"static": True})

    is_separable: ClassVar[bool] = True

    def __call__(self, coef: Array) -> Array:
        lasso, ridge = self._numbers()
        return (lasso * abs(coef) + ridge * coef**2 / 2).sum()

    def prox(self, coef: Array, step: Array) -> Array:
        lasso, ridge = self._numbers()
        return _soft_threshold(coef, step * lasso) / (1 + step * ridge)

    def __add__(self, other: Any) -> Penalty:
        is_alike = isinstance(other, ElasticNet) and other.standardize == self.standardize
        if not is_alike or self._is_by_name or other._is_by_name:
            return super().__add__(other)
        return ElasticNet(_plus(self.l1, other.l1), _plus(self.l2, other.l2), self.standardize)

    def regularizer(self, coefficients: Coefficients) -> "ElasticNetRegularizer":
        unit = coefficients.deviations if self.standardize else 1
        lasso = coefficients.per_parameter("The penalty's strength", self.l1, 0, unit)
        ridge = coefficients.per_parameter("The penalty's strength", self.l2, 0, unit * unit)
        unbounded = namespace(ridge).full_like(ridge, np.inf)
        return ElasticNetRegularizer(ridge, -unbounded, unbounded, lasso)

    def scaled(self, factor: Array) -> "ElasticNet":
        return jax.tree.map(lambda strength: strength * factor, self)

    @property
    def strengths(self) -> dict[str, Any]:
        return {name: part for name, part in {"l1": self.l1, "l2": self.l2}.items() if part is not None}

    @property
    def is_zero(self) -> bool:
        return is_absent(self.l1) and is_absent(self.l2)

    @property
    def is_quadratic(self) -> bool:
        return is_absent(self.l1)

    @property
    def is_strictly_convex(self) -> bool:
        return self.l2 is not None and not isinstance(self.l2, Mapping) and bool(np.all(self.l2))

    @property
    def is_by_position(self) -> bool:
        return is_by_position(self.l1) or is_by_position(self.l2)

    @property
    def levelled(self) -> EveryLevel:
        return levelled_by(self.l1, self.l2)

    @property
    def _is_by_name(self) -> bool:
        return isinstance(self.l1, Mapping) or isinstance(self.l2, Mapping)

    def _numbers(self) -> tuple[Array, Array]:
        if self._is_by_name:
            raise TypeError("A penalty with strengths by name has a value only within a fit.")
        return 0 if self.l1 is None else self.l1, 0 if self.l2 is None else self.l2


def _plus(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _soft_threshold(values: Array, threshold: Array) -> Array:
    xp = namespace(values)
    return xp.sign(values) * xp.maximum(abs(values) - threshold, 0)


def l2(strength: Any, *, standardize: bool = False) -> Penalty:
    """The ridge penalty, `strength / 2 * sum(coef**2)`.

    >>> import jaxreg
    >>> jaxreg.fit([-1, 1], [-2, 2], penalty=l2(1.0)).coef
    array([1.])
    """
    return ElasticNet(None, checked_strength(strength), standardize)


def l1(strength: Any, *, standardize: bool = False) -> Penalty:
    """The lasso penalty, `strength * sum(|coef|)`, which sets weak coefficients to exactly zero.

    >>> import jaxreg
    >>> jaxreg.fit([[-1, 1], [1, 1], [-1, -1], [1, -1]], [-2, 2.5, -2, 2], penalty=l1(1.0)).coef
    array([1.125, 0.   ])
    """
    return ElasticNet(checked_strength(strength), None, standardize)


def elastic_net(strength: Any, l1_ratio: float = 0.5, *, standardize: bool = False) -> Penalty:
    """`l1(strength * l1_ratio)` plus `l2(strength * (1 - l1_ratio))`.

    >>> float(elastic_net(1.0, 0.25).l2)
    0.75
    """
    if not isinstance(l1_ratio, jax.core.Tracer) and not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be between 0 and 1, not {l1_ratio!r}.")
    whole = ElasticNet(checked_strength(strength))
    return ElasticNet(whole.scaled(l1_ratio).l1, whole.scaled(1 - l1_ratio).l1, standardize)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNetRegularizer(Regularizer):
    """Its nonsmooth term is `l1 @ abs(point)`. The arrays may also hold decimals."""

    l1: Array

    piecewise_linear = True

    @property
    def is_separable(self) -> bool:
        return True

    @property
    def is_smooth(self) -> bool:
        return not self.l1.any()

    def nonsmooth_value(self, points: Array) -> Array:
        return abs(points) @ self.l1

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        # Subtracting first keeps the digits of a small step.
        return self.l1 @ (abs(after) - abs(before))

    def prox(self, point: Array, step: Array) -> Array:
        return self.project(_soft_threshold(point, step * self.l1))

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        return self.is_free(self.prox(point, steps)).astype(float)

    def absorbing(self, other: Regularizer) -> Regularizer | None:
        if type(other) is not ElasticNetRegularizer:
            return None
        return replace(self.with_box_of(other), l1=self.l1 + other.l1)

    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        return quadratic.least_subgradient(point, gradient, self.l1, self.low, self.high)

    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        xp, residual = namespace(point), self.kkt_residual(point, gradient)
        # A parameter that is next to its kink or bound has little to gain, however steep the way there.
        low, high = self.face(point, residual)
        room = xp.where(residual > 0, point - low, high - point)
        return xp.fmin(residual**2 / stiffness, abs(residual) * room).max(initial=0)

    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        solve = decimals.minimize_quadratic if point.dtype == object else quadratic.minimize_quadratic
        return solve(hessian, gradient, point, self.l1, self.low, self.high)

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        xp = namespace(point)
        return self.l1 * xp.sign(xp.where(point != 0, point, toward))

    def is_free(self, point: Array) -> Array:
        return quadratic.is_inside(point, self.l1, self.low, self.high)

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        return quadratic.room(point, residual, self.l1, self.low, self.high)

    @property
    def threshold(self) -> Array:
        return self.l1

    @property
    def in_nonsmooth_term(self) -> Array:
        return self.l1 > 0

    def rescaled(self, scale: Array) -> "ElasticNetRegularizer":
        curvature = self.curvature / scale / scale  # The square of an extreme scale would overflow.
        return ElasticNetRegularizer(curvature, self.low * scale, self.high * scale, self.l1 / scale)

    def take(self, indices: Array) -> "ElasticNetRegularizer":
        return self._mapped(lambda part: part[indices])

    def tiled(self, count: int) -> "ElasticNetRegularizer":
        return self._mapped(lambda part: namespace(part).tile(part, count))

    def times(self, factor: Array) -> "ElasticNetRegularizer":
        return ElasticNetRegularizer(factor * self.curvature, self.low, self.high, factor * self.l1)

    def beside(self, other: "ElasticNetRegularizer") -> "ElasticNetRegularizer":
        """The sum over this one's parameters and then the other's."""
        return jax.tree.map(lambda *both: namespace(self.low).concatenate(both), self, other)

    def _mapped(self, fn: Callable[[Array], Array]) -> "ElasticNetRegularizer":
        return ElasticNetRegularizer(fn(self.curvature), fn(self.low), fn(self.high), fn(self.l1))


def ridge_regularizer(curvature: Array) -> Regularizer:
    """A quadratic part alone."""
    zeros = namespace(curvature).zeros_like(curvature)
    return ElasticNetRegularizer(curvature, zeros - np.inf, zeros + np.inf, zeros)


def box_regularizer(low: Array, high: Array) -> ElasticNetRegularizer:
    """Bounds alone."""
    zeros = namespace(low).zeros_like(low)
    return ElasticNetRegularizer(zeros, low, high, zeros)

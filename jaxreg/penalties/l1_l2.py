"""The lasso, ridge and elastic net, whose proximal maps and subproblems have exact solutions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreg.backend import Array, Scalar, namespace
from jaxreg.linalg import decimals, quadratic
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.bounds import per_parameter
from jaxreg.penalties.regularizer import Regularizer

RESCUE_STRENGTH = 1e-4
"""The standardised l2 strength with which a caller that must have a prediction refits separated data."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNet(Penalty):
    """`sum(l1 |coef| + l2 coef**2 / 2)`. The strengths are None where absent."""

    l1: Array | None = None
    l2: Array | None = None
    standardize: bool = field(default=False, metadata={"static": True})

    is_separable: ClassVar[bool] = True

    def __call__(self, coef: Array) -> Array:
        lasso, ridge = (0 if part is None else part for part in (self.l1, self.l2))
        return (lasso * abs(coef) + ridge * coef**2 / 2).sum()

    def prox(self, coef: Array, step: Array) -> Array:
        lasso, ridge = (0 if part is None else part for part in (self.l1, self.l2))
        return _soft_threshold(coef, step * lasso) / (1 + step * ridge)

    def regularizer(self, deviations: Array, low: Array, high: Array) -> "ElasticNetRegularizer":
        intercept = len(low) > len(deviations)
        unit = deviations if self.standardize else 1
        lasso = per_parameter("The penalty's strength", self.l1, 0, deviations, intercept, unit)
        ridge = per_parameter("The penalty's strength", self.l2, 0, deviations, intercept, unit * unit)
        return ElasticNetRegularizer(ridge, low, high, lasso)

    def scaled(self, factor: Array) -> "ElasticNet":
        return jax.tree.map(lambda strength: strength * factor, self)

    @property
    def strengths(self) -> dict[str, Any]:
        return {name: part for name, part in {"l1": self.l1, "l2": self.l2}.items() if part is not None}

    def with_ridge(self, strength: float) -> Penalty:
        if self.is_zero:
            return l2(strength, standardize=True)
        return replace(self, l2=strength if self.l2 is None else self.l2 + strength)

    @property
    def is_zero(self) -> bool:
        return _is_absent(self.l1) and _is_absent(self.l2)

    @property
    def is_quadratic(self) -> bool:
        return _is_absent(self.l1)

    @property
    def is_strictly_convex(self) -> bool:
        return self.l2 is not None and bool(np.all(self.l2))

    @property
    def is_by_position(self) -> bool:
        return any(np.ndim(part) for part in (self.l1, self.l2) if part is not None)


def _soft_threshold(values: Array, threshold: Array) -> Array:
    xp = namespace(values)
    return xp.sign(values) * xp.maximum(abs(values) - threshold, 0)


def _is_absent(strength: Array | None) -> bool:
    """A traced strength may be anything."""
    return strength is None or not (isinstance(strength, jax.core.Tracer) or np.any(strength))


def l2(strength: Any, *, standardize: bool = False) -> Penalty:
    """The ridge penalty, `strength / 2 * sum(coef**2)`.

    >>> import jaxreg
    >>> jaxreg.fit([-1, 1], [-2, 2], penalty=l2(1.0)).coef
    array([1.])
    """
    return ElasticNet(None, _strength(strength), standardize)


def l1(strength: Any, *, standardize: bool = False) -> Penalty:
    """The lasso penalty, `strength * sum(|coef|)`, which sets weak coefficients to exactly zero.

    >>> import jaxreg
    >>> jaxreg.fit([[-1, 1], [1, 1], [-1, -1], [1, -1]], [-2, 2.5, -2, 2], penalty=l1(1.0)).coef
    array([1.125, 0.   ])
    """
    return ElasticNet(_strength(strength), None, standardize)


def elastic_net(strength: Any, l1_ratio: float = 0.5, *, standardize: bool = False) -> Penalty:
    """`l1(strength * l1_ratio)` plus `l2(strength * (1 - l1_ratio))`.

    >>> float(elastic_net(1.0, 0.25).l2)
    0.75
    """
    if not isinstance(l1_ratio, jax.core.Tracer) and not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be between 0 and 1, not {l1_ratio!r}.")
    strength = _strength(strength)
    return ElasticNet(strength * l1_ratio, strength * (1 - l1_ratio), standardize)


def _strength(strength: Any) -> Array:
    if isinstance(strength, jax.core.Tracer):
        return strength
    values = np.array(strength, dtype=np.float64)
    if values.ndim > 1 or not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(
            f"A penalty's strength must be finite and not negative, as one number or one per coefficient, "
            f"not {strength!r}."
        )
    return values[()]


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

    def _mapped(self, fn: Callable[[Array], Array]) -> "ElasticNetRegularizer":
        return ElasticNetRegularizer(fn(self.curvature), fn(self.low), fn(self.high), fn(self.l1))


def ridge_regularizer(curvature: Array) -> Regularizer:
    """A quadratic part alone."""
    zeros = namespace(curvature).zeros_like(curvature)
    return ElasticNetRegularizer(curvature, zeros - np.inf, zeros + np.inf, zeros)


def box_regularizer(low: Array, high: Array) -> Regularizer:
    """Bounds alone."""
    zeros = namespace(low).zeros_like(low)
    return ElasticNetRegularizer(zeros, low, high, zeros)

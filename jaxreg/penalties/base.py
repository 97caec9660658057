"""`Penalty`: what a user passes. A solver sees it as a `Regularizer`, together with the bounds."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.penalties.bounds import per_parameter
from jaxreg.penalties.proximal import ProximalRegularizer
from jaxreg.penalties.regularizer import Regularizer


class Penalty:
    """A convex function of the coefficients, which a fit adds to the mean loss.

    A new one is a subclass with `__call__` and `prox`, both written in JAX. `Penalty(l1, l2, standardize)`
    itself is `sum(l1 |coef| + l2 coef**2 / 2)`, with None for a part that is absent.

    >>> import jax.numpy as jnp
    >>> import jaxreg
    >>> class Shrink(Penalty):
    ...     def __call__(self, coef):
    ...         return jnp.linalg.norm(coef)
    ...
    ...     def prox(self, coef, step):
    ...         return coef * (1 - step / jnp.maximum(jnp.linalg.norm(coef), step))
    >>> jaxreg.fit([[-1, -1], [-1, 1], [1, -1], [1, 1]], [-7, 1, -1, 7], penalty=Shrink()).coef.round(9)
    array([2.4, 3.2])
    """

    standardize: bool = False
    """Whether `coef` means the coefficients of columns scaled to a standard deviation of 1."""
    is_separable: ClassVar[bool] = False
    """Whether it is a sum over the coefficients. It then takes bounds, and working sets on wide data."""
    is_smooth: ClassVar[bool] = False
    """Whether it has two derivatives everywhere. Its fits then have standard errors."""

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        from jaxreg.penalties.l1_l2 import ElasticNet  # It stands on this class.

        return super().__new__(ElasticNet if cls is Penalty else cls)

    def __call__(self, coef: Array) -> Array:
        raise NotImplementedError

    def prox(self, coef: Array, step: Array) -> Array:
        """The `x` that minimises `penalty(x) + |x - coef|**2 / (2 step)`.

        A separable penalty gets a `step` for each coefficient.

        >>> import jaxreg
        >>> jaxreg.penalties.l1(1.0).prox(np.array([3.0, -0.5]), 1.0) + 0
        array([2., 0.])
        """
        raise NotImplementedError

    def regularizer(self, deviations: Array, low: Array, high: Array) -> Regularizer:
        """This penalty within bounds, in the user's units. The bounds may start with an intercept's.

        :meta private:
        """
        name = type(self).__name__
        if type(self).prox is Penalty.prox or type(self).__call__ is Penalty.__call__:
            raise TypeError(f"{name} must define both __call__(coef) and prox(coef, step), as Penalty shows.")
        if namespace(low) is not np:
            raise ValueError(f"solve takes only l1 and l2 penalties, not {name}; use fit.")
        if not self.is_separable and np.isfinite([low, high]).any():
            raise ValueError(f"{name} cannot be combined with bounds, since it is not separable.")
        return ProximalRegularizer.of(self, deviations, low, high)

    @property
    def is_zero(self) -> bool:
        """Whether it is known to be zero everywhere.

        :meta private:
        """
        return False

    @property
    def is_quadratic(self) -> bool:
        """Whether it is known to be a weighted sum of squares, which factorisations can absorb.

        :meta private:
        """
        return False

    @property
    def is_strictly_convex(self) -> bool:
        """Whether it is known to curve upward in every coefficient.

        :meta private:
        """
        return False

    def scaled(self, factor: float) -> "Penalty":
        """This penalty times a number.

        :meta private:
        """
        return _Modified(self, factor, 0.0)

    @property
    def strengths(self) -> dict[str, Any]:
        """Its numbers by name, for a label.

        :meta private:
        """
        return dict(vars(self))

    def with_ridge(self, strength: float) -> "Penalty":
        """Plus an l2 penalty, on standardised columns if this one is zero, and otherwise on its own scale.

        :meta private:
        """
        return _Modified(self, 1.0, strength)

    @property
    def is_by_position(self) -> bool:
        """Whether it tells coefficients apart by their place. If not, every level of a category gets one."""
        return True


@dataclass(frozen=True)
class _Modified(Penalty):
    """`factor * penalty(coef) + ridge * |coef|**2 / 2`."""

    penalty: Penalty
    factor: float
    ridge: float

    def __post_init__(self) -> None:
        vars(self).update(
            {name: getattr(self.penalty, name) for name in ("standardize", "is_separable", "is_smooth")}
        )

    def __call__(self, coef: Array) -> Array:
        return self.factor * self.penalty(coef) + self.ridge * (coef**2).sum() / 2

    def regularizer(self, deviations: Array, low: Array, high: Array) -> Regularizer:
        own = self.penalty.regularizer(deviations, low, high).times(self.factor)
        intercept, unit = len(low) > len(deviations), deviations**2 if self.standardize else 1
        return own.with_curvature(
            own.curvature + per_parameter("ridge", self.ridge, 0, deviations, intercept, unit)
        )

    @property
    def is_strictly_convex(self) -> bool:
        return self.ridge > 0

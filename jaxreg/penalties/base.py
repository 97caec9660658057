"""`Penalty`: what a user passes. A solver sees it as a `Regularizer`, together with the bounds."""

from typing import Any, ClassVar

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.proximal import ProximalRegularizer
from jaxreg.penalties.regularizer import Regularizer

EveryLevel = bool | frozenset[str]
"""Which categories have a column for their first level too: all, none, or the terms with these names."""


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

    def __add__(self, other: Any) -> "Penalty":
        from jaxreg.penalties.sums import added  # It stands on this class.

        return added(self, other)

    def __radd__(self, other: Any) -> "Penalty":
        return self + other

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        """This penalty as a function of one predictor's parameters, in the user's units.

        :meta private:
        """
        name = type(self).__name__
        if type(self).prox is Penalty.prox or type(self).__call__ is Penalty.__call__:
            raise TypeError(f"{name} must define both __call__(coef) and prox(coef, step), as Penalty shows.")
        if namespace(coefficients.deviations) is not np:
            from jaxreg.penalties.plain import plain_regularizer  # It stands on this class.

            return plain_regularizer(self, coefficients, name, is_promised_convex=True)
        return ProximalRegularizer.of(self, coefficients)

    @property
    def has_blocks(self) -> bool:
        """Whether it is a sum over coefficients or over groups of them, so that a working set can serve.

        :meta private:
        """
        return self.is_separable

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
        from jaxreg.penalties.sums import Multiple  # It stands on this class.

        return Multiple(self, factor)

    @property
    def strengths(self) -> dict[str, Any]:
        """Its numbers by name, for a label.

        :meta private:
        """
        return dict(vars(self))

    @property
    def is_by_position(self) -> bool:
        """Whether it tells coefficients apart by their place. If not, every level of a category gets one."""
        return True

    @property
    def levelled(self) -> EveryLevel:
        """The categories that it reaches, unless it `is_by_position`.

        :meta private:
        """
        return True

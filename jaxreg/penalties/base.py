"""`Penalty`: what a user passes. A solver sees it as a `Regularizer`, together with the bounds."""

from typing import Any, ClassVar

from jaxreg.backend import Array
from jaxreg.penalties.regularizer import Regularizer


class Penalty:
    """A convex function of the coefficients, which a fit adds to the mean loss.

    `Penalty(l1, l2, standardize)` is `sum(l1 |coef| + l2 coef**2 / 2)`, with None for a part that is absent.
    With `standardize`, `coef` means the coefficients of standardised columns, in a call too.

    >>> float(Penalty(l1=1.0, l2=1.0)(np.array([3.0])))
    7.5
    """

    standardize: bool = False
    is_separable: ClassVar[bool] = False
    """Whether it is a sum over the coefficients, so that a wide fit can work on a few at a time."""

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        from jaxreg.penalties.l1_l2 import ElasticNet  # It stands on this class.

        return super().__new__(ElasticNet if cls is Penalty else cls)

    def __call__(self, coef: Array) -> Array:
        raise NotImplementedError

    def regularizer(self, deviations: Array, low: Array, high: Array) -> Regularizer:
        """This penalty within bounds, in the user's units. The bounds may start with an intercept's.

        :meta private:
        """
        raise TypeError(f"{type(self).__name__} is not a penalty that a fit can use.")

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
        raise TypeError(f"{type(self).__name__} cannot be scaled.")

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
        raise TypeError(f"{type(self).__name__} takes no ridge.")

    @property
    def is_by_position(self) -> bool:
        """Whether it treats coefficients differently by their place, and so rests on one list of columns.

        :meta private:
        """
        return True

"""`Objective`: what a method of steps needs of the function that it minimises."""

from typing import NamedTuple, Protocol

from jaxreg.backend import Array, Scalar
from jaxreg.losses.base import Loss
from jaxreg.penalties.regularizer import Regularizer


class Evaluation(NamedTuple):
    """An objective at one point, with the sizes that make tests on it free of units."""

    value: Scalar
    """The whole objective."""
    gradient: Array
    """Of all but the penalty's nonsmooth term; likewise the Hessian."""
    hessian: Array
    """None where it was not asked for."""
    slope: Scalar
    """The root mean square of the rows' slopes."""
    curvature: Scalar
    """The mean size of the rows' curvatures."""
    size: Scalar
    """How large the numbers are that add up to a prediction."""
    rounding: Scalar
    """How far rounding may have moved the value."""
    slack: Scalar
    """For secant derivatives, their duality gap; otherwise zero."""


class Objective(Protocol):
    """A smooth or smoothed function of a flat point, plus a penalty: a linear model or a curve."""

    @property
    def loss(self) -> Loss: ...

    @property
    def penalty(self) -> Regularizer: ...

    @property
    def constrained(self) -> bool:
        """Whether any parameter has a nonsmooth term or a bound."""

    @property
    def metric(self) -> Array:
        """`step' metric step` is the mean squared change in the predictions."""

    @property
    def response_spread(self) -> Scalar:
        """The targets' standard deviation, or without an intercept their root mean square."""

    def evaluate(self, point: Array, width: Scalar | None = None, hessian: bool = True) -> Evaluation:
        """With a `width`, the derivatives are those of the loss averaged over that half-width."""

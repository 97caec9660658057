"""An objective in a first-order solver's own units, with an optimality measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.design.reparam import Reparam
from jaxreg.penalties.regularizer import Regularizer

_EFFECT_MARGIN = 100  # An effect is resolved to this many times the tolerance.
_LEAST_SCALE = 5e10  # In rounding units. Times the default tolerance, it is still above rounding.


@dataclass(frozen=True)
class ScaledObjective(ABC):
    """A pytree. The solver's `u` is on the inner side of `reparam`, and its values are in `unit`s."""

    reparam: Reparam
    unit: Array
    penalty: Regularizer | None
    """For the nonsmooth term and the bounds on `u`, which `value` leaves out."""

    @abstractmethod
    def objective(self, params: Array, rows: Array | None) -> tuple[Array, Any]:
        """The smooth part, on all rows or estimated from some, and whatever `distance` needs of them."""

    @abstractmethod
    def distance(self, params: Array, gradient: Array, found: Any, /) -> Array:
        """How far from optimal a point with this KKT residual is, free of units."""

    def params(self, u: Array) -> Array:
        return self.reparam.to_outer(u)

    def value(self, u: Array, rows: Array | None = None) -> Array:
        return self.objective(self.params(u), rows)[0] / self.unit

    def kkt_residual(self, u: Array, gradient: Array) -> Array:
        """From the gradient of `value`, the objective's least-norm subgradient in the parameters."""
        gradient = gradient if self.penalty is None else self.penalty.kkt_residual(u, gradient)
        return self.reparam.gradient_to_outer(gradient * self.unit)

    def unravel(self, u: Array) -> Any:
        """The flat vector in the structure that the user knows."""
        return u


@dataclass(frozen=True)
class Setup:
    """A scaled objective, with what the host knows of it."""

    scaled: ScaledObjective
    start: np.ndarray
    spectrum: Callable[[], np.ndarray]
    """The Hessian's eigenvalues at the start in the solver's units, or at least the largest."""
    quadratic: bool
    count_rows: Callable[[], int]
    recheck: Callable[[np.ndarray], ScaledObjective] | None = None
    """`scaled` with its optimality measure taken afresh at a `u`, where that measure is only local."""
    is_in_user_units: bool = False
    """Whether `u` is a linear model's intercept and coefficients."""
    is_rescaled: bool = False
    spectrum_at: Callable[[np.ndarray], np.ndarray] | None = None
    """All eigenvalues in the solver's units, at a point in the outer coordinates, if they can be had."""


def gradient_scale(whole: Array, left: Array, effects: Array) -> Array:
    """The size against which a gradient is measured: as a rule, the `whole` slope that there was at first.

    That would leave a small effect unresolved, so it shrinks with the smallest of the `effects`. It stops at
    the slope that is `left`, which drowns any smaller effect, or where rounding sets in.
    """
    xp = namespace(effects)
    smallest = xp.where(effects == 0, xp.inf, abs(effects)).min(initial=xp.inf)
    floor = min(_LEAST_SCALE * epsilon(effects), 1) * whole
    return xp.clip(xp.maximum(left, _EFFECT_MARGIN * smallest), floor, whole)

"""What a first-order solver walks on: an objective in the solver's own units, with an optimality measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.penalties.regularizer import Regularizer


@dataclass(frozen=True)
class Surface(ABC):
    """A pytree. The solver's `u` stands for the parameters `origin + scale * u`; values are in `unit`s."""

    origin: Array
    scale: Array
    unit: Array
    kinks: Regularizer | None
    """The l1 terms and bounds on `u`, which `value` leaves out."""

    @abstractmethod
    def objective(self, params: Array, rows: Array | None) -> tuple[Array, Any]:
        """The smooth part, on all rows or estimated from some, and whatever `distance` needs of them."""

    @abstractmethod
    def distance(self, params: Array, gradient: Array, found: Any, /) -> Array:
        """How far from optimal a point with this least subgradient is, free of units."""

    def params(self, u: Array) -> Array:
        return self.origin + self.scale * u

    def value(self, u: Array, rows: Array | None = None) -> Array:
        return self.objective(self.params(u), rows)[0] / self.unit

    def steepest(self, u: Array, gradient: Array) -> Array:
        """From the gradient of `value`, the objective's least subgradient in the parameters."""
        gradient = gradient if self.kinks is None else self.kinks.kkt_residual(u, gradient)
        return gradient * self.unit / self.scale

    def unravel(self, u: Array) -> Any:
        """The flat vector in the structure that the user knows."""
        return u


@dataclass(frozen=True)
class Walk:
    """A surface, with what the host knows of it."""

    surface: Surface
    start: np.ndarray
    spectrum: Callable[[], np.ndarray]
    """The Hessian's eigenvalues at the start in the solver's units, or at least the largest."""
    quadratic: bool
    count_rows: Callable[[], int]
    recheck: Callable[[np.ndarray], Surface] | None = None
    """The surface with its optimality measure taken afresh at a `u`, where that measure is only local."""


def yardstick(whole: Array, left: Array, effects: Array) -> Array:
    """What a gradient must be tiny beside: the `whole` that there was to explain, as a rule.

    That would leave a faint effect unresolved, so it shrinks with the faintest, down to the misfit that is
    `left`, which drowns any fainter one, or to where rounding sets in.
    """
    xp = namespace(effects)
    faintest = xp.where(effects == 0, xp.inf, abs(effects)).min(initial=xp.inf)
    return xp.clip(xp.maximum(left, 100 * faintest), min(5e10 * epsilon(effects), 1) * whole, whole)

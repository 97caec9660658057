"""What a first-order solver walks on: an objective in the solver's own units, with an optimality measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.quadratic import least_subgradient
from jaxreg.penalties import Terms


@dataclass(frozen=True)
class Surface(ABC):
    """A pytree. The solver's `u` stands for the parameters `origin + scale * u`; values are in `unit`s."""

    origin: Array
    scale: Array
    unit: Array
    kinks: Terms | None
    """The l1 terms and bounds on `u`, which `value` leaves out."""

    @abstractmethod
    def objective(self, params: Array, rows: Array | None) -> Array:
        """The smooth part, on all rows or estimated from some."""

    @abstractmethod
    def distance(self, gradient: Array) -> Array:
        """How far from optimal a point with this least subgradient is, free of units."""

    def value(self, u: Array, rows: Array | None = None) -> Array:
        return self.objective(self.origin + self.scale * u, rows) / self.unit

    def steepest(self, u: Array, gradient: Array) -> Array:
        """From the gradient of `value`, the objective's least subgradient in the parameters."""
        gradient = gradient if self.kinks is None else least_subgradient(u, gradient, *self.kinks.kinks)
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

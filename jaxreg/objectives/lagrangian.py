"""Constraints as functions of the point, and their augmented Lagrangian (Rockafellar, 1974)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, namespace
from jaxreg.objectives import rewriting
from jaxreg.objectives.differentiable import Differentiable


class ConstraintRows(NamedTuple):
    """`low <= function(point) <= high`."""

    function: Differentiable
    low: Array
    high: Array

    def excess(self, values: Array, shifts: Array = 0) -> Array:
        """How far `values + shifts` lie beyond the limits: positive above, and negative below."""
        return _excess(values, shifts, self.low, self.high)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lagrangian:
    """A `Smooth`: the objective plus `stiffness / 2 * excess(values, multipliers / stiffness) ** 2`.

    At a feasible point whose multipliers it leaves as they are, its local minimum is the constrained one's.
    So the test of an unconstrained minimum is a KKT certificate here, second-order conditions included.
    """

    objective: Differentiable
    rows: ConstraintRows
    multipliers: Array
    stiffness: Array

    def __call__(self, point: Array) -> Array:
        rows, shifts = self.rows, self.multipliers / self.stiffness
        squares = squared_excess(rows.function(point), shifts, rows.low, rows.high)
        return self.objective(point) + self.stiffness @ squares / 2

    def next_multipliers(self, values: Array) -> Array:
        """Those that balance the objective's gradient at a minimum where the rows have these values."""
        return self.stiffness * self.rows.excess(values, self.multipliers / self.stiffness)

    def guarded(self, among: frozenset[str] = rewriting.SINGULAR) -> "Lagrangian":
        rows = self.rows._replace(function=self.rows.function.guarded(among))
        return replace(self, objective=self.objective.guarded(among), rows=rows)

    @property
    def primitives(self) -> frozenset[str]:
        return self.objective.primitives | self.rows.function.primitives

    @property
    def footprint(self) -> int:
        return max(self.objective.footprint, self.rows.function.footprint)

    @property
    def is_reverse_only(self) -> bool:
        return self.objective.is_reverse_only or self.rows.function.is_reverse_only

    @property
    def is_forward_only(self) -> bool:
        return self.objective.is_forward_only or self.rows.function.is_forward_only


@jax.jit
def squared_excess(values: Array, shifts: Array, low: Array, high: Array) -> Array:
    """It has a slope everywhere. By this name `smoothing/` knows to look for no kink in it."""
    return jnp.square(_excess(values, shifts, low, high))


def _excess(values: Array, shifts: Array, low: Array, high: Array) -> Array:
    # Subtracting the limit first keeps the digits of a small shift.
    xp, above, below = namespace(values), (values - high) + shifts, (values - low) + shifts
    return xp.where((above > 0) | (low == high), above, xp.where(below < 0, below, 0))

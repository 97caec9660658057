"""From an input's box and constraints to the variables that are free, and the set in which they lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxreg.backend import Array, namespace
from jaxreg.constraints import Constraint, PositiveDefinite
from jaxreg.convexity.domain import Layout
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.constraint import Limits, Nonlinear


@dataclass(frozen=True, eq=False)
class Variables:
    """An entry that the box fixes is no variable, and mirrored entries of a symmetric matrix are one."""

    feasible: FeasibleSet
    fixed: np.ndarray
    sources: np.ndarray
    """For each entry of the flat input, its place among the variables followed by `fixed`."""

    @classmethod
    def under(cls, constraints: Any, low: np.ndarray, high: np.ndarray, layout: Layout) -> "Variables":
        """From the constraints that `fit` and `minimize` take."""
        coefficients = Coefficients.of(np.ones(layout.size), False, layout)
        limits, cones = [], []
        for constraint in _listed(constraints):
            if isinstance(constraint, PositiveDefinite):
                cones += layout.matrices(constraint.name)
            else:
                limits.append(constraint.limits(coefficients))
        return cls.of(low, high, limits, cones)

    @classmethod
    def of(
        cls, low: np.ndarray, high: np.ndarray, limits: Sequence[Limits], cones: Sequence[np.ndarray] = ()
    ) -> "Variables":
        """`cones` has, for each positive definite matrix, the places of its entries in the flat input."""
        low, high, twins = low.copy(), high.copy(), np.arange(len(low))
        for floor in (each.floor for each in limits if each.floor is not None):
            low = np.maximum(low, floor)
        for cone in cones:
            low[cone], high[cone] = np.maximum(low[cone], low[cone.T]), np.minimum(high[cone], high[cone.T])
            low[cone.diagonal()] = np.maximum(low[cone.diagonal()], 0)
            twins[cone] = np.minimum(cone, cone.T)
        if np.any(low > high):
            raise ValueError("The box and the constraints leave no point.")

        is_fixed = low == high
        for cone in cones:
            is_fixed[cone] = False
        free, fixed = np.unique(twins[~is_fixed]), low[is_fixed]
        sources = np.where(is_fixed, len(free) + np.cumsum(is_fixed) - 1, np.searchsorted(free, twins))
        if not len(free):
            raise ValueError(
                "The box and the constraints leave a single point, so there is nothing to check."
            )

        matrix, row_low, row_high = _rows(limits, len(low))
        entries = np.ones(len(low)), (np.arange(len(low)), sources)
        matrix = matrix @ scipy.sparse.csr_array(entries, (len(low), len(free) + len(fixed)))
        shift = matrix[:, len(free) :] @ fixed
        feasible = FeasibleSet.of(
            low[free],
            high[free],
            matrix[:, : len(free)],
            (row_low - shift, row_high - shift),
            list({cone.min(): sources[cone] for cone in cones}.values()),
        )
        if not feasible.dimension:
            raise ValueError(
                "The box and the constraints leave a single point, so there is nothing to check."
            )
        return cls(feasible, fixed, sources)

    def input_at(self, point: Array) -> Array:
        """The flat input, in NumPy or in a trace."""
        if self.feasible.size == len(self.sources):
            return point
        return namespace(point).concatenate([point, self.fixed])[self.sources]

    def point_at(self, entries: np.ndarray) -> np.ndarray:
        """The variables of flat inputs, which lie along the last axis."""
        return entries[..., np.unique(self.sources, return_index=True)[1][: self.feasible.size]]


def _listed(constraints: Any) -> list[Constraint]:
    listed = constraints if isinstance(constraints, list | tuple) else [constraints]
    for constraint in [] if constraints is None else listed:
        if not isinstance(constraint, Constraint):
            raise TypeError(f"constraints must come from jaxreg.constraints, not be {constraint!r}.")
        if isinstance(constraint, Nonlinear):
            raise ValueError(
                "A check of convexity cannot use constraints.function. Leave it out: a proof on a larger set "
                "holds on a smaller one, and check_set says whether that one is convex."
            )
    return [] if constraints is None else list(listed)


def _rows(limits: Sequence[Limits], size: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """All the constraints as one `low <= matrix @ x <= high`."""
    limits = [Limits(np.zeros((0, size)), np.zeros(0), np.zeros(0)), *limits]
    matrix = scipy.sparse.vstack([scipy.sparse.csr_array(each.matrix) for each in limits], format="csr")
    low = np.concatenate([np.broadcast_to(each.low, each.matrix.shape[0]) for each in limits])
    high = np.concatenate([np.broadcast_to(each.high, each.matrix.shape[0]) for each in limits])
    return matrix, low, high

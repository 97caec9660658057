"""A problem as a sum of kinks, and the duality gap between a point and the rows' duals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxreg.backend import EPS
from jaxreg.design.gathered import Gathered, SparseDesign
from jaxreg.design.products import ImplicitDesign
from jaxreg.losses.lines import TwoLines
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.penalties.regularizer import Regularizer

_FEASIBLE = 1e-12  # As a share of the total steepness, a gradient that is only rounding.
_WILD = 10  # In typical residuals.


@dataclass(frozen=True)
class Kinks:
    """`floor + steepness @ (r * ((r > 0) - level)) + penalty(point)`, with `r = design @ point - places`.

    A row's dual lies between 0 and 1, and stands for the slope `steepness * (dual - level)`.
    """

    design: ImplicitDesign | SparseDesign
    places: np.ndarray
    level: np.ndarray
    steepness: np.ndarray
    floor: float
    penalty: Regularizer
    intercept: bool

    @classmethod
    def of(cls, problem: LinearProblem, rows: Gathered, lines: TwoLines) -> "Kinks":
        block, slope_range = rows.block, lines.right - lines.left
        shares = block.weights / problem.weight
        return cls(
            rows.design,
            places=lines.kink if block.offset is None else lines.kink - block.offset,
            level=-lines.left / np.where(slope_range > 0, slope_range, 1),
            steepness=shares * slope_range,
            floor=shares @ lines.floor,
            penalty=problem.penalty,
            intercept=problem.scaling.intercept,
        )

    @cached_property
    def total_steepness(self) -> float:
        return self.steepness.sum()

    def residuals(self, point: np.ndarray) -> np.ndarray:
        return self.design.matvec(point) - self.places

    def slopes(self, duals: np.ndarray) -> np.ndarray:
        return self.steepness * (duals - self.level)

    def value(self, point: np.ndarray, residuals: np.ndarray) -> float:
        return self.floor + self.complementarity(residuals, self.level) + self.penalty.value(point)

    def wanted_gap(self, point: np.ndarray, residuals: np.ndarray, unit: float, tol: float) -> float:
        """A share of what is left to lower, with wild residuals cut short; plus the predictions' rounding."""
        losses = self.complementarity(residuals.clip(-_WILD * unit, _WILD * unit), self.level)
        charge = self.penalty.value(point) - self.penalty.value(self.penalty.rest)
        rounding = ROUNDING_UNITS * EPS * (np.linalg.norm(point) + unit) * self.total_steepness
        return tol * (losses + charge) + rounding

    def complementarity(self, residuals: np.ndarray, duals: np.ndarray) -> float:
        """The gap's first part: how far the rows' losses lie above the lines with the duals' slopes."""
        return self.steepness @ (residuals * ((residuals > 0) - duals))

    def infeasibility(self, kkt_residual: np.ndarray) -> float:
        """Its second part: the most that those lines and the penalty can fall together.

        That is infinite if a parameter without an l2 penalty has a residual beyond rounding.
        """
        is_left = ~self.is_rounding(kkt_residual)
        curvature = self.penalty.curvature[is_left]
        return np.sum(kkt_residual[is_left] ** 2 / curvature) / 2 if curvature.all() else np.inf

    def is_rounding(self, gradient: np.ndarray) -> np.ndarray:
        return abs(gradient) <= _FEASIBLE * self.total_steepness

    def balanced(self, duals: np.ndarray) -> np.ndarray:
        """The duals, moved within their bounds so that the slopes sum to zero, as an intercept demands."""
        room = duals * (1 - duals)
        excess, most = self.slopes(duals).sum(), self.steepness @ room
        return duals - excess / most * room if self.intercept and abs(excess) < most else duals

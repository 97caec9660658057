"""The augmented Lagrangian of a sum of kinks, and semismooth Newton steps on it.

It is the sum of the kinks' Moreau envelopes, each shifted by its row's last dual. An envelope is quadratic
over a `width` and straight beyond, so a step involves only the rows that are near their kinks. The penalty's
nonsmooth term gets an envelope too, by its proximal map.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.linalg.roots import root_in_unit_interval
from jaxreg.solvers.multipliers.kinks import Kinks
from jaxreg.solvers.multipliers.newton_system import NewtonSystems

_DAMPING = 0.1  # At most, in the curvature of one row.
_LEAST_FADING = 1e-9
_BOLDER = 4  # What a step that meets little curvature divides the damping by, and a shortened one restores.
_PENALTY_STIFFNESS = 5  # The curvature of its envelope is that of so many times the root of the rows.
_LINE_SEARCH = 0.01  # The share of its first slope that a shortened step may leave.


class Duals(NamedTuple):
    rows: np.ndarray
    """Between 0 and 1."""
    penalty: np.ndarray
    """A subgradient of the nonsmooth term and the bounds."""


class Step(NamedTuple):
    """What was known at the point that a step left."""

    gradient: np.ndarray
    decrement: float
    duals: Duals


class Envelope:
    """The function, which `anchor` and `width` define, and a point on the way to its minimum."""

    def __init__(self, kinks: Kinks, start: np.ndarray, width: float, systems: NewtonSystems) -> None:
        self.kinks, self.systems = kinks, systems
        # The first duals make the losses level, and hold the start against the l2 penalty as far as they can.
        ridge_gradient = kinks.penalty.curvature * start
        self.anchor, self.width = (
            Duals(kinks.level, kinks.penalty.kkt_residual(start, ridge_gradient) - ridge_gradient),
            width,
        )
        # Residuals are updated, not computed anew, so that the small ones at the kinks keep their digits.
        self.point, self.residuals = start, kinks.residuals(start)
        self._caution = 1.0
        self._is_constrained = bool(kinks.penalty.constrained.any())
        # The loss's gradient under the duals last counted. A step changes few, so only their rows are read.
        self._counted, self._loss_gradient = kinks.level, np.zeros(len(start))

    def estimate(self) -> tuple[np.ndarray, np.ndarray, Duals]:
        """The answer so far: a point with exact zeros and within the bounds, its residuals, and the duals."""
        nearest, subgradient = self._proximal(self.point)
        residuals = self.residuals
        if self._is_constrained:
            residuals = residuals + self.kinks.design.matvec(nearest - self.point)
        return nearest, residuals, Duals(self._shifted().clip(0, 1), subgradient)

    def distance(self, duals: Duals) -> float:
        """Their squared distance from the anchor. Times the width, it is in the objective's units."""
        of_rows = self.kinks.steepness @ (duals.rows - self.anchor.rows) ** 2
        return of_rows + np.sum((duals.penalty - self.anchor.penalty) ** 2) / self._penalty_steepness

    def kkt_residual(self, point: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """The problem's own, under these duals of the rows: from all rows, without the updates' rounding."""
        kinks = self.kinks
        self._counted, self._loss_gradient = duals, kinks.design.rmatvec(kinks.slopes(duals))
        return kinks.penalty.kkt_residual(point, self._loss_gradient + kinks.penalty.curvature * point)

    def step(self, accuracy: float) -> Step:
        """One Newton step. `accuracy` is for conjugate gradients."""
        kinks, shifted = self.kinks, self._shifted()
        nearest, subgradient = self._proximal(self.point)
        duals = Duals(shifted.clip(0, 1), subgradient)
        is_bent = duals.rows == shifted
        rows = np.flatnonzero(is_bent | (duals.rows != self._counted))
        design, steepness = kinks.design.take(rows), kinks.steepness[rows]
        self._loss_gradient += design.rmatvec(steepness * (duals.rows[rows] - self._counted[rows]))
        self._counted = duals.rows

        gradient = self._loss_gradient + kinks.penalty.curvature * self.point + subgradient
        if kinks.is_rounding(2 * gradient).all():
            return Step(gradient, 0.0, duals)
        weights = steepness * is_bent[rows] / self.width
        move = self.systems.solve(design, weights, self._diagonal(nearest, gradient), -gradient, accuracy)
        step = Step(gradient, -gradient @ move, duals)
        if step.decrement > 0:
            changes = kinks.design.matvec(move)
            length, slope_left = self._line_search(step, shifted, move, changes)
            if length < 1:
                self._caution = min(self._caution * _BOLDER, 1)
            elif slope_left > 1 / 2:
                self._caution = max(self._caution / _BOLDER, _LEAST_FADING)
            self.point = self.point + length * move
            self.residuals = self.residuals + length * changes
        return step

    def _diagonal(self, nearest: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The penalty's curvature, and damping for where too few rows are at their kinks to fix a step."""
        penalty, of_one_row = self.kinks.penalty, self.kinks.total_steepness / len(self.residuals)
        fading = max(self._caution * min(abs(gradient).max() / of_one_row, 1), _LEAST_FADING)
        steepness: Any = _DAMPING * fading * of_one_row
        if self._is_constrained:
            steepness = steepness + self._penalty_steepness * ~penalty.is_free(nearest)
        return penalty.curvature + steepness / self.width

    def _line_search(
        self, step: Step, shifted: np.ndarray, move: np.ndarray, changes: np.ndarray
    ) -> tuple[float, float]:
        """1, or the share of the move at which its slope is about zero; and the share of the slope left."""
        rates = changes / self.width
        rows = np.flatnonzero((shifted + rates).clip(0, 1) != step.duals.rows)
        shifted, rates, duals = shifted[rows], rates[rows], step.duals.rows[rows]
        scores = self.kinks.steepness[rows] * changes[rows]
        curvature = self.kinks.penalty.curvature @ move**2

        def slope(length: float) -> float:
            rise = length * curvature + scores @ ((shifted + length * rates).clip(0, 1) - duals)
            if self._is_constrained:
                rise += move @ (self._proximal(self.point + length * move)[1] - step.duals.penalty)
            total = rise - step.decrement
            return total if abs(total) > _LINE_SEARCH * step.decrement else 0

        if (last := slope(1)) > 0:
            return root_in_unit_interval(slope), 0
        return 1, -last / step.decrement

    def _shifted(self) -> np.ndarray:
        """The rows' duals before they are clipped."""
        return self.anchor.rows + self.residuals / self.width

    @property
    def _penalty_steepness(self) -> float:
        return _PENALTY_STIFFNESS * self.kinks.total_steepness / len(self.residuals) ** 0.5

    def _proximal(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the nonsmooth term's envelope: the point that attains it, and its gradient."""
        if not self._is_constrained:
            return point, self.anchor.penalty
        penalty, step = self.kinks.penalty, self.width / self._penalty_steepness
        nearest = penalty.prox(point + step * self.anchor.penalty, step)
        quotient = self.anchor.penalty + (point - nearest) / step
        # Off the kinks the gradient is known exactly, whereas the quotient loses digits.
        return nearest, np.where(penalty.is_free(nearest), penalty.nonsmooth_gradient(nearest), quotient)

"""A polyhedral penalty as more kinks, beside those of the data's rows.

An l1 term is a kink at zero. So is a limit: an exact penalty, steeper than its Lagrange multiplier.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.objectives import LinearProblem
from jaxreg.penalties.composite import Composite
from jaxreg.penalties.regularizer import Regularizer


class PenaltyKinks(NamedTuple):
    penalty: Regularizer
    matrix: np.ndarray
    """The linear combinations that have kinks too."""
    slots: np.ndarray
    """Rows for the zero, the lower and the upper limit of each parameter and combination: its kink, or -1."""
    directions: Array
    """For each kink, a column whose product with the point is at its place there."""
    places: Array
    steepness: Array
    left: Array

    @classmethod
    def of(cls, problem: LinearProblem, slope_range: Array) -> "PenaltyKinks":
        penalty, xp = problem.penalty, namespace(problem.penalty.low)
        steepest = 2 * (slope_range + penalty.curvature * abs(penalty.rest))  # Above any gradient.
        matrix, term, l1 = np.zeros((0, penalty.size)), penalty, xp.minimum(penalty.threshold, steepest)
        if isinstance(penalty, Composite):
            matrix, term = penalty.as_term_of_images()
            lengths = np.append(np.ones(penalty.size), np.linalg.norm(matrix, axis=1))
            # One limit may hold all parameters. Where even this is too flat, the duality gap shows it.
            steepest = (steepest + 2 * penalty.threshold).sum() / (lengths + (lengths == 0))
            l1 = term.threshold
        places = xp.concatenate([0 * l1, term.low, term.high])
        steepness = xp.concatenate([2 * l1, steepest + 2 * l1, steepest + 2 * l1]) * xp.isfinite(places)
        places = xp.where(xp.isfinite(places), places, 0)
        left = xp.repeat(xp.asarray([-0.5, -1, 0], l1.dtype), term.size)

        used = np.flatnonzero(steepness) if xp is np else np.arange(3 * term.size * problem.constrained)
        slots = np.full((3, term.size), -1)
        slots.flat[used] = np.arange(len(used))
        directions = xp.asarray(np.vstack([np.eye(penalty.size), matrix])[used % term.size].T, l1.dtype)
        return cls(penalty, matrix, slots, directions, places[used], steepness[used], left[used])

    def exactly_on(self, active: Array, point: Array) -> Array:
        """From a point that is on the active kinks but for rounding."""
        xp, size = namespace(point), len(point)
        places = xp.pad(xp.where(active, self.places, -xp.inf), (0, 1), constant_values=-xp.inf)
        places = places[self.slots].max(axis=0)
        is_held = places > -xp.inf
        point = xp.where(is_held[:size], places[:size], point)
        if isinstance(self.penalty, Composite):
            point = self.penalty.on_face(point, np.where(is_held[size:], places[size:], self.matrix @ point))
        return self.penalty.project(point)

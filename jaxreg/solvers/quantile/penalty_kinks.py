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
    matrix: np.ndarray | None
    """The linear combinations that have kinks too."""
    owners: Array
    """For each parameter and then each combination, which kinks are its own."""
    places: Array
    steepness: Array
    left: Array

    @classmethod
    def of(cls, problem: LinearProblem, slope_range: Array) -> "PenaltyKinks":
        penalty, xp = problem.penalty, namespace(problem.penalty.low)
        steepest = 2 * (slope_range + penalty.curvature * abs(penalty.rest))  # Above any gradient.
        if isinstance(penalty, Composite):
            matrix, term = penalty.as_term_of_images()
            lengths = np.append(np.ones(penalty.size), np.linalg.norm(matrix, axis=1))
            # One limit may hold all parameters. Where even this is too flat, the duality gap shows it.
            steepest = (steepest + 2 * penalty.threshold).sum() / (lengths + (lengths == 0))
            l1 = term.threshold
        else:
            matrix, term, l1 = None, penalty, xp.minimum(penalty.threshold, steepest)
        places = xp.concatenate([0 * l1, term.low, term.high])
        steepness = xp.concatenate([2 * l1, steepest + 2 * l1, steepest + 2 * l1]) * xp.isfinite(places)
        left = xp.repeat(xp.asarray([-0.5, -1, 0], l1.dtype), term.size)
        used = np.flatnonzero(steepness) if xp is np else np.arange(3 * term.size * problem.constrained)
        owners = xp.asarray(np.arange(term.size)[:, None] == used[None] % term.size)
        places = xp.where(xp.isfinite(places), places, 0)
        return cls(penalty, matrix, owners, places[used], steepness[used], left[used])

    @property
    def directions(self) -> Array:
        """For each kink, a column whose product with the point is at its place there."""
        if self.matrix is None:
            return self.owners
        return np.hstack([np.eye(self.penalty.size), self.matrix.T])[:, self.owners.argmax(axis=0)]

    def exactly_on(self, active: Array, point: Array) -> Array:
        """From a point that is on the active kinks but for rounding."""
        xp, held, size = namespace(point), self.owners & active[None], len(point)
        places = xp.where(held, self.places[None], -xp.inf).max(axis=1, initial=-xp.inf)
        is_held = held.any(axis=1)
        point = xp.where(is_held[:size], places[:size], point)
        if isinstance(self.penalty, Composite):
            point = self.penalty.on_face(point, np.where(is_held[size:], places[size:], self.matrix @ point))
        return self.penalty.project(point)

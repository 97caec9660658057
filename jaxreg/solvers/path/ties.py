"""Where dependent columns allow many minimisers, move to that of least norm, as `fit` does.

The Hessian has a tiny floor on its diagonal. A solve inflates a vector's part in the null space by the
inverse of that floor, so the factor at hand serves as a projection on the null space.
"""

import numpy as np

from jaxreg.linalg.subsystems import FactoredSubsystems

_DEPENDENT = 1e-4  # If a projection leaves this share of a random entry, its column depends on others.
_ORTHOGONAL = 1e-7  # The share of the norm's gradient that may remain in the null space.
_STEPS = 3  # For copies of a column one is exact, but for the rounding of the floor.


class NullSpaces:
    """For each row of flags, that of the `usable` parameters' columns."""

    def __init__(self, hessian: FactoredSubsystems, floor: np.ndarray, usable: np.ndarray) -> None:
        self.hessian, self.floor, self.usable = hessian, floor, usable

    def projected(self, moves: np.ndarray) -> np.ndarray:
        return self.hessian.solve(self.usable, self.floor * moves)

    def reached(self, n_predictors: int) -> np.ndarray:
        """Which parameters they move. Two probes, in effect random, since one may miss some by chance."""
        angles = np.arange(len(self.floor)) ** 2.0
        return self._reached(np.sin(angles), n_predictors) | self._reached(np.cos(angles), n_predictors)

    def _reached(self, probe: np.ndarray, n_predictors: int) -> np.ndarray:
        probes = self.usable * probe
        if n_predictors > 1:
            # A shift of one column's coefficients in all predictors is no dependence among the columns.
            pulls = (probes * self.floor).reshape(len(probes), n_predictors, -1)
            can_shift = self.usable.reshape(pulls.shape).all(axis=1, keepdims=True)
            probes = (pulls - can_shift * pulls.mean(axis=1, keepdims=True)).reshape(
                probes.shape
            ) / self.floor
        return ~(abs(self.projected(probes)) < _DEPENDENT)


def shortened(
    spaces: NullSpaces,
    points: np.ndarray,
    weights: np.ndarray,
    faces: tuple[np.ndarray, np.ndarray],
    n_predictors: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The minimisers after projected gradient steps on `weights @ point**2`, and which reached its least.

    The others are left as they were. `faces` are the boxes in which the l1 term is linear.
    """
    is_tied = spaces.reached(n_predictors)
    if not is_tied.any():
        return points, np.ones(len(points), bool)

    def excess(points: np.ndarray) -> np.ndarray:
        """The norm's gradient within the null space, in units of the point."""
        within = spaces.floor * spaces.projected(is_tied * weights * points / spaces.floor)
        return np.divide(within, weights, out=np.zeros(points.shape), where=is_tied & (weights > 0))

    moved = points
    for _ in range(_STEPS):
        moved = moved - is_tied * spaces.projected(excess(moved))
    keeps_face = (faces[0] <= moved) & (moved <= faces[1])
    is_settled = keeps_face & (abs(excess(moved)) <= _ORTHOGONAL * abs(moved))
    is_least = np.all(is_settled | ~is_tied, axis=1)
    return np.where(is_least[:, None], moved, points), is_least

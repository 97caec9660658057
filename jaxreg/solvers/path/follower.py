"""One training set's way along a path: solve a window of strengths, check the other columns, move on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.start import starts
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.certify.certificate import FLAT
from jaxreg.solvers.path.restricted import Restricted
from jaxreg.solvers.path.screening import Screen
from jaxreg.solvers.path.table import Table
from jaxreg.solvers.path.window import solve_window

# A window has at most...
_SCREENED_STRENGTHS = 8  # ...these strengths, beyond which the forecast of the working set fails;
_MOST_STRENGTHS = 24  # ...these, if all columns are in the set;
_WINDOW_CELLS = 2**20  # ...these predictions in all;
_SPACING = 0.5  # ...this change in the predictions, in units of a row's Newton step, to share a Hessian.
_FORECAST_SHARE = 0.7  # Of a gradient's recent trend. Gradients level off as other columns enter.
_MOST_MATRIX_PARAMETERS = 5000  # Of a working set whose penalty needs the Hessian as a matrix.


class PathProblem(NamedTuple):
    """One training set under each strength."""

    first: LinearProblem
    """Under the strongest. Its loss must be smooth and convex."""
    penalty_at: Callable[[int], Regularizer]
    """In the coordinates of `first`."""
    table: Table
    rows: np.ndarray
    """Their positions in the table."""
    params: np.ndarray
    """Zeros that receive the answers, by strength and in the user's units."""
    tol: float
    wants_least_norm: bool


class Follower:
    """The first `done` strengths have passed the optimality test. It stops where it cannot vouch for one."""

    def __init__(self, path: PathProblem) -> None:
        self.path, self.screen = path, Screen(path.first)
        self.done, self.end = 0, len(path.params)
        self.is_least = np.ones(self.end, bool)
        """False for a strength that may have another minimiser of less norm."""
        self.point = starts(path.first, constant=True)[0]
        self.chosen = self.screen.in_use(self.point)
        self.restricted = Restricted(path.first, path.table, path.rows, np.flatnonzero(self.chosen))
        self.point[0] -= self.restricted.level
        self.velocity = np.zeros((path.first.loss.n_predictors, len(path.rows)))
        """How the predictions changed from one strength to the next."""
        self.length, self.usual_curvature = 1, 0.0

    @property
    def is_finished(self) -> bool:
        return self.done >= self.end

    def stop(self) -> None:
        self.end = 0

    def advance(self) -> np.ndarray:
        """Solve a window on the working set. Return the scores that `check` needs products with."""
        self.restricted = restricted = self.restricted.on(np.flatnonzero(self.chosen))
        self.penalties = [self.path.penalty_at(self.done + j) for j in range(self.length)]
        own = [penalty.take(restricted.places) for penalty in self.penalties]
        start = self.point[restricted.places]
        self.solved = solved = solve_window(restricted, own, start, self.velocity, self.path.tol)
        self.usual_curvature = self.usual_curvature or solved.model.curvature
        n_unchecked = 0 if self.chosen.all() else solved.count
        return solved.sums.scores[:n_unchecked]

    def check(self, products: np.ndarray) -> None:
        """Keep the strengths under which no other column would move, and plan the next window."""
        solved = self.solved
        if not solved.count or not self._has_minimum(solved.count - 1):
            self.stop()
            return
        gradients = self.path.table.gradients(self.path.first.scaling, products, solved.sums.scores)
        passed, violators = solved.count, np.zeros_like(self.chosen)
        for j, gradient in enumerate(gradients):
            outside = self.screen.violators(self.penalties[j], gradient, solved.sums.slopes[j], ~self.chosen)
            if outside.any():
                passed, violators = min(passed, j), violators | outside
        self._record(passed)
        if self.is_finished:
            return
        self._plan_window(passed)
        if len(gradients):
            self._plan_working_set(passed, gradients, violators)

    def _plan_window(self, passed: int) -> None:
        """Start at the first strength that failed, whose point is nearly right, or else at the last."""
        solved, nearest = self.solved, min(passed, self.solved.count - 1)
        self.point = self._padded(solved.points[nearest])
        if passed:
            self.velocity = (solved.sums.predictions[nearest] - solved.first_predictions) / (nearest + 1)
            self.length = self._next_length(solved.model.curvature / solved.sums.slopes[nearest])

    def _plan_working_set(self, passed: int, gradients: np.ndarray, violators: np.ndarray) -> None:
        """`gradients` are those of all columns, at each strength that was solved."""
        solved, last = self.solved, self.solved.count - 1
        kept = self.screen.in_use(abs(self.point) + abs(self._padded(solved.points[last])))
        kept |= self.screen.violators(
            self.penalties[last], gradients[last], solved.sums.slopes[last], self.chosen
        )
        if not passed:
            kept |= self.chosen  # Columns are dropped only after progress, which rules out cycling.
        forecast = _forecast(gradients, ahead=passed + self.length - solved.count)
        weakest = self.path.penalty_at(self.done + self.length - 1)
        self.chosen = self.screen.widened(kept, violators, weakest, forecast)
        size = np.count_nonzero(self.chosen) * self.path.first.loss.n_predictors
        if size > _MOST_MATRIX_PARAMETERS and solved.model.needs_matrix:
            self.stop()

    def _record(self, count: int) -> None:
        solved, problem, span = self.solved, self.path.first, slice(self.done, self.done + count)
        if not count:
            return
        chosen, skip = self.restricted.chosen, int(problem.scaling.intercept)
        points = solved.points[:count]
        if self.path.wants_least_norm:
            points, self.is_least[span] = solved.model.shortest(solved.sums.gradients[:count], points)
        points = points.reshape(count, *self.path.params.shape[1:-1], -1)
        self.path.params[span, ..., chosen] = problem.scaling.subset(chosen[skip:] - skip).to_outer(points)
        self.path.params[span, ..., 0] += self.restricted.level
        self.done += count

    def _has_minimum(self, j: int) -> bool:
        """Whether the loss clearly curves in the parameters that no penalty holds, as `certify` asks.

        On separated classes the gradient tends to zero too.
        """
        if self.path.first.loss.family.attained:
            return True
        point, penalty = self.solved.points[j], self.solved.model.penalties[j]
        is_loose = ~penalty.coercive & penalty.is_free(point)
        return self.restricted.is_curved(
            self.solved.sums.predictions[j], is_loose, FLAT * self.usual_curvature
        )

    def _next_length(self, steps_per_unit: float) -> int:
        length = _MOST_STRENGTHS if self.chosen.all() else _SCREENED_STRENGTHS
        length = min(length, _WINDOW_CELLS // self.velocity.size, self.end - self.done)
        if self.path.first.loss.is_squared:
            return max(length, 1)
        speed = np.sqrt(np.mean(self.velocity**2, axis=0) @ self.restricted.shares) * steps_per_unit
        length = int(np.fmin(length, _SPACING / speed))
        if not length:
            self.velocity[:] = 0  # So long a step says little of the next.
        # Where the start picks the minimum, it must be the exact one of the strength before.
        return max(length, 1) if self.path.first.penalty.is_convex else 1

    def _padded(self, point: np.ndarray) -> np.ndarray:
        """A point of the working set, among all parameters."""
        whole = np.zeros(self.path.first.size)
        whole[self.restricted.places] = point
        return whole


def _forecast(gradients: np.ndarray, ahead: int) -> np.ndarray:
    """The gradient so many strengths after the last of these."""
    if len(gradients) < 3 or ahead <= 0:
        return gradients[-1]
    return gradients[-1] + _FORECAST_SHARE * ahead * (gradients[-1] - gradients[-3]) / 2

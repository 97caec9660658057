"""A few neighbouring strengths on one working set, by proximal Newton steps that share one Hessian.

The quadratic model is followed along the strengths, which under squared loss and l1 solves them all. Then
each round takes all their exact gradients together, and corrects each fit with the same model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.anderson import Anderson
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.path.model import Model, kind_of_model
from jaxreg.solvers.path.restricted import Restricted, Sums

_MOST_ROUNDS = 60  # About four are usual. The general solver takes over after these.
_SUBPROBLEM_SHARE = 0.1  # Of the tolerance, since an iterative solver only estimates its residual.
_SLOW_RATE = 0.3  # If a round leaves more of the squared Newton decrement, the Hessian is taken anew.
_SHARED_HESSIANS = (
    3  # If a window needs more, its strengths lie too far apart, and it ends with the current one.
)
_DECREMENT_MARGIN = 10  # It sums over all parameters, whereas the KKT test takes the worst one.
_VALUE_ROUNDING = 8 * ROUNDING_UNITS * EPS  # Of the objective, a rise that does not count as one.


class Solved(NamedTuple):
    """By strength. Only the first `count` passed the optimality test."""

    count: int  # type: ignore[assignment]
    points: np.ndarray
    sums: Sums
    """From before the last step, which is too small to matter to them."""
    model: Model
    first_predictions: np.ndarray
    """At the start."""


def solve_window(
    restricted: Restricted,
    penalties: Sequence[Regularizer],
    start: np.ndarray,
    velocity: np.ndarray | float,
    tol: float,
) -> Solved:
    """`start` is the minimum under the strength before. `velocity` is the expected change of the predictions
    from one strength to the next, by which the first Hessian is taken in the middle of the window.
    """
    fits = _Fits(restricted, penalties, start)
    first_predictions = fits.sums.predictions[0].copy()
    middle = first_predictions + velocity * (len(penalties) + 1) / 2
    model = kind_of_model(penalties, may_split=True)(restricted, middle, penalties, len(penalties) // 2)
    live = np.arange(len(penalties))
    trials = model.path(
        fits.sums.gradients[0], start, _SUBPROBLEM_SHARE * fits.allowed(live, model.curvature, tol)
    )
    anderson, decrements, is_slow = Anderson(*trials.shape), np.full(len(live), np.inf), False
    end, n_hessians = len(penalties), 1
    for _ in range(_MOST_ROUNDS):
        anderson.forget(live[~fits.accept(live, trials)])
        if is_slow:
            if n_hessians >= _SHARED_HESSIANS:
                live, end = live[:1], int(live[0]) + 1
            n_hessians += 1
            kind = kind_of_model(penalties, may_split=False)
            model = kind(restricted, fits.sums.predictions[live[0]], penalties, live[0])
            anderson.forget(live)
            decrements[:] = np.inf
        allowed = fits.allowed(live, model.curvature, tol)
        gradients, points = fits.sums.gradients[live], fits.points[live]
        targets, changes = model.minimizers(live, gradients, points, _SUBPROBLEM_SHARE * allowed)
        moves, before = targets - points, decrements[live[0]]
        decrements[live] = np.vecdot(changes, moves)
        is_done = fits.are_optimal(live, decrements[live], model.curvature, allowed)
        is_slow = not (is_done[0] or decrements[live[0]] < _SLOW_RATE * before)
        fits.points[live[is_done]] = targets[is_done]  # The last step is free.
        live, moves, targets = live[~is_done], moves[~is_done], targets[~is_done]
        if not len(live) or not np.isfinite(moves.sum()):
            break
        trials = fits.trials(live, targets, anderson.extrapolated(live, moves, targets))
    return Solved(int(live[0]) if len(live) else end, fits.points, fits.sums, model, first_predictions)


class _Fits:
    """Each strength's lowest point so far. The methods take a row for each of `which` strengths."""

    def __init__(self, restricted: Restricted, penalties: Sequence[Regularizer], start: np.ndarray) -> None:
        self.restricted, self.penalties = restricted, penalties
        self.points = np.tile(start, (len(penalties), 1))
        self.sums = Sums(
            *(np.repeat(part, len(penalties), axis=0) for part in restricted.evaluate(start[None]))
        )
        self.values = self.sums.values + [penalty.value(start) for penalty in penalties]
        self.offset_size = restricted.problem.offset_size
        self.lengths = np.ones(len(penalties))
        """The share of its Newton step that each will try."""

    def accept(self, which: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """Move to the trials that do not raise the objective, and say which those are."""
        new = self.restricted.evaluate(trials)
        values = new.values + [self.penalties[j].value(trial) for j, trial in zip(which, trials, strict=True)]
        rounding = _VALUE_ROUNDING * (abs(self.values[which]) + self.sums.slopes[which] * self._sizes(which))
        is_lower = values <= self.values[which] + rounding
        for kept, part in zip((self.points, self.values, *self.sums), (trials, values, *new), strict=True):
            kept[which[is_lower]] = part if is_lower.all() else part[is_lower]
        self.lengths[which] = np.minimum(self.lengths[which] * np.where(is_lower, 4, 1 / 2), 1)
        return is_lower

    def allowed(self, which: np.ndarray, curvature: float, tol: float) -> np.ndarray:
        """The KKT residuals that are small beside the rows' slopes, or lost in rounding."""
        noise = ROUNDING_UNITS * EPS * self._sizes(which) * curvature * np.sqrt(self.points.shape[1])
        return tol * self.sums.slopes[which] + noise

    def are_optimal(
        self, which: np.ndarray, decrements: np.ndarray, curvature: float, allowed: np.ndarray
    ) -> np.ndarray:
        """Whether the KKT residuals and the squared Newton decrements are as small as is `allowed`."""
        is_optimal = decrements * curvature <= (_DECREMENT_MARGIN * allowed) ** 2
        for i in np.flatnonzero(is_optimal):
            penalty, point = self.penalties[which[i]], self.points[which[i]]
            residual = penalty.kkt_residual(point, self.sums.gradients[which[i]] + penalty.curvature * point)
            units = self.restricted.units + penalty.curvature / curvature
            is_optimal[i] = np.max(residual**2 / units) <= allowed[i] ** 2
        return is_optimal

    def trials(self, which: np.ndarray, targets: np.ndarray, extrapolated: np.ndarray) -> np.ndarray:
        """Part of the way to the target after a rejection. Otherwise the extrapolation, on its face."""
        trials = np.empty_like(targets)
        for i, j in enumerate(which):
            penalty, point = self.penalties[j], self.points[j]
            if self.lengths[j] < 1:
                trials[i] = point + self.lengths[j] * (targets[i] - point)
            else:
                trials[i] = np.where(
                    penalty.is_free(targets[i]), penalty.project(extrapolated[i]), targets[i]
                )
        return trials

    def _sizes(self, which: np.ndarray) -> np.ndarray:
        """`LinearProblem.magnitude` of each point."""
        return np.hypot(np.linalg.norm(self.points[which], axis=1), self.offset_size)

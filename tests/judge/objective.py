"""A linear model's objective on standardised columns, with what can be said of it without solving it."""

import numpy as np
import scipy.sparse
from scipy.optimize import linprog

from tests.judge.outcomes import UndecidedError

# A sum of margins below this is within the linear programme's own tolerance of zero.
_LEAST_MARGIN = 1e-6
FAR_BOUND = 1e7
"""In spreads of a column. A probability or a mean has underflowed long before a coefficient gets so far."""


class Objective:
    """The weighted mean loss plus the penalty, over the rows of positive weight.

    A point holds the intercept, if there is one, and then the standardised columns' coefficients. For a
    vector loss it has such a row for each prediction. `l1`, `l2`, `low` and `high` follow a row of the point.
    """

    def __init__(self, case, formula):
        n_rows = len(case.y)
        weights = np.ones(n_rows) if case.weights is None else case.weights
        used = weights > 0
        self.formula = formula
        self.X, self.y = case.X[used], case.y[used]
        self.weights = weights[used] / weights.sum()
        self.offset = np.zeros_like(self.y) if case.offset is None else case.offset[used]
        self.has_intercept = case.intercept

        centred = self.X
        if case.intercept:
            # In two steps, so that a constant column becomes exactly zero.
            centred = self.X - self.X[0]
            centred = centred - self.weights @ centred
        spread = np.sqrt(self.weights @ centred**2)
        self.scale = np.where(spread > 0, spread, 1)
        self.design = self.padded(centred / self.scale, 1)
        self.l1 = self.padded(case.l1 / self.scale, 0)
        self.l2 = self.padded(case.l2 / self.scale**2, 0)
        self.low = self.padded(case.low * self.scale, -np.inf)
        self.high = self.padded(case.high * self.scale, np.inf)
        self.shape = (*self.y.shape[1:], self.design.shape[1])

    def padded(self, values, for_intercept):
        """Values for the columns, with one for the intercept in front."""
        return np.insert(values, 0, for_intercept, axis=-1) if self.has_intercept else values

    def predict(self, point):
        return self.design @ point.T + self.offset

    def penalty(self, point):
        return np.sum(self.l1 * abs(point) + self.l2 * point**2 / 2)

    def value(self, point):
        return self.weights @ self.formula.value(self.predict(point), self.y) + self.penalty(point)

    def gradient(self, point, predictions):
        """Of all but the l1 term."""
        slopes = self.formula.slope(predictions, self.y)
        return (self.weights * slopes.T) @ self.design + self.l2 * point

    def kkt_residual(self, point, predictions, slack):
        """The largest entry of the least subgradient. Within `slack` of a bound counts as on it."""
        gradient = self.gradient(point, predictions)
        least = gradient + np.where(point > 0, self.l1, -self.l1)
        greatest = gradient + np.where(point < 0, -self.l1, self.l1)
        least[point <= self.low + slack] = -np.inf
        greatest[point >= self.high - slack] = np.inf
        return abs(np.clip(0, least, greatest)).max()

    def has_minimum(self, farthest=np.inf):
        """Whether no direction of recession exists. Bounds from `farthest` outwards are ignored."""
        margins = self._margins()
        if margins is None:
            return True
        free = self.l1 + self.l2 == 0
        may_fall = free & (self.low <= -farthest)
        may_rise = free & (self.high >= farthest)
        room = np.column_stack([-1.0 * may_fall, may_rise])
        room = np.tile(room, (margins.shape[1] // len(room), 1))
        found = linprog(-margins.sum(axis=0), -margins, np.zeros(margins.shape[0]), bounds=room)
        if not found.success:
            raise UndecidedError(f"the search for a direction of recession failed: {found.message}")
        return -found.fun < _LEAST_MARGIN

    def _margins(self):
        """A matrix `M` such that the loss falls for ever along `v` if `M v >= 0` and `M v` is not zero."""
        design, y = self.design, self.y
        match self.formula.targets:
            case "binary":
                return design * (2 * y - 1)[:, None]
            case "counts":
                return np.vstack([-design, design[y > 0]])
            case "classes" | "class counts":
                unit = np.eye(y.shape[1])
                pairs = zip(*np.nonzero(1 - unit), strict=True)
                blocks = [scipy.sparse.kron([unit[a] - unit[b]], design[y[:, a] > 0]) for a, b in pairs]
                return scipy.sparse.csr_array(scipy.sparse.vstack(blocks))
        return None

    def curvature_range(self, predictions):
        """The Hessian's least and greatest eigenvalue, leaving out directions that change nothing."""
        slope = self.formula.slope
        step = 1e-6 * (1 + abs(predictions))
        curvatures = (slope(predictions + step, self.y) - slope(predictions - step, self.y)) / (2 * step)
        rank = np.linalg.matrix_rank(np.vstack([self.design, np.diag(self.l1 + self.l2 > 0)]))
        rows = np.sqrt(self.weights * np.maximum(curvatures, 0))[:, None] * self.design
        roots = np.linalg.svd(np.vstack([rows, np.diag(np.sqrt(self.l2))]), compute_uv=False)
        return roots[rank - 1] ** 2, roots[0] ** 2

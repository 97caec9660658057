"""A penalty on ill-conditioned parameters, as Newton's method sees it from well-conditioned coordinates.

A point is `change @ params`, rounded. The way back would magnify that rounding until no parameter was zero or
within its bounds. So the penalty keeps the parameters, as decimals, of every point that it has been shown.
"""

from decimal import Decimal, getcontext
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.linalg import decimals
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer
from jaxreg.penalties.regularizer import Regularizer

_ASYMMETRY = 1e-14  # A float64 Hessian may be indefinite by this share, which exact pivots would expose.
_SPARE_DIGITS = 25  # Exactly dependent columns get a ridge so many digits above the decimals' rounding.


class _Preimage(NamedTuple):
    point: np.ndarray
    params: np.ndarray
    subgradient: np.ndarray
    """The penalty's, in the point's coordinates, from the subproblem that led there."""


class DecimalPenalty(ElasticNetRegularizer):
    """All of `terms` is its nonsmooth term. It serves `descend` alone, within one decimal context."""

    piecewise_linear = False

    def __init__(self, terms: Regularizer, change: np.ndarray) -> None:
        zeros = np.zeros(len(change))
        super().__init__(zeros, zeros - np.inf, zeros + np.inf, zeros + 1)
        self.terms, self.change = jax.tree.map(decimals.of, terms), change
        self._known: dict[bytes, _Preimage] = {}
        self._step: list[_Preimage] = []
        """Both ends of the last step."""
        self._stage: _Preimage | None = None
        """Where the last stage of smoothing ended."""

    def point_of(self, params: np.ndarray, subgradient: np.ndarray) -> np.ndarray:
        point = (self.change @ params).astype(float)
        self._known[point.tobytes()] = _Preimage(point, params, subgradient)
        return point

    def preimage(self, point: np.ndarray) -> _Preimage:
        """A point that no subproblem gave comes from a line search along the last step."""
        if point.tobytes() not in self._known:
            start, end = self._step
            share = min(max(_share(point, start, end), Decimal(0)), Decimal(1))
            params = start.params + share * (end.params - start.params)
            self._known[point.tobytes()] = _Preimage(point, params, end.subgradient)
        return self._known[point.tobytes()]

    def minimize_model(self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> np.ndarray:
        start, ridge = self.preimage(point), self.terms.curvature
        hessian = (hessian + hessian.T) / 2 + _ASYMMETRY * np.trace(hessian) * np.eye(len(point))
        exact = decimals.product(decimals.product(decimals.of(hessian), self.change).T, self.change)
        floor = exact.diagonal() * Decimal(10) ** (_SPARE_DIGITS - getcontext().prec)
        exact += np.diag(ridge + np.where(floor, floor, 1))
        slope = decimals.of(gradient) @ self.change + ridge * start.params
        params = self.terms.minimize_model(exact, slope, start.params)
        move = (self.change @ (params - start.params)).astype(float)
        trial = self.point_of(params, -(gradient + hessian @ move))
        self._step = [start, self.preimage(trial)]
        return trial

    def project(self, point: np.ndarray) -> np.ndarray:
        """A point that extrapolates the last two stages, unless a parameter would pass a kink or a bound."""
        before, last = self._stage or self._step[0], self._step[0]
        self._stage = last
        params = last.params + _share(point, last, before) * (before.params - last.params)
        is_within_bounds = np.array_equal(self.terms.project(params), params)
        if is_within_bounds and np.array_equal(np.sign(params), np.sign(last.params)):
            return self.point_of(params, last.subgradient)
        return last.point

    def nonsmooth_value(self, point: np.ndarray) -> float:
        return float(self.terms.value(self.preimage(point).params))

    def nonsmooth_change(self, before: np.ndarray, after: np.ndarray) -> float:
        old, new = (self.terms.value(self.preimage(point).params) for point in (before, after))
        return float(new - old)

    def nonsmooth_gradient(self, point: np.ndarray, toward: np.ndarray | float = 0) -> np.ndarray:
        """The slope of its chord over the last step, which lies above it."""
        start, end = (each.point for each in self._step)
        return self.nonsmooth_change(start, end) * (end - start) / ((end - start) @ (end - start) or 1)

    def kkt_residual(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient + self.preimage(point).subgradient

    def is_free(self, point: np.ndarray) -> np.ndarray:
        """Each coordinate mixes all parameters, so none can move alone."""
        return np.zeros(len(point), bool)


def _share(point: np.ndarray, start: _Preimage, end: _Preimage) -> Decimal:
    """How far along the line from `start` to `end` the point lies."""
    line = end.point - start.point
    return Decimal((point - start.point) @ line / (line @ line or 1))

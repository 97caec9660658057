"""Minimise a convex quadratic plus a sum of group norms, exactly, by Newton's method on the groups' radii.

A norm is the least of `(|z|**2 / radius + radius) / 2` over its radius. For given radii the problem is
therefore a ridge regression on the groups whose radius is not zero, which is regular even where the Hessian
is singular. Its least value is a smooth convex function of the radii, which need only stay at or above zero.
The slope in a radius is `(1 - |dual|**2) / 2`, where `dual = z / radius`, so an active-set Newton method on
the radii finds the groups of zeros together with the other groups' norms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from jaxreg.backend import EPS
from jaxreg.linalg import quadratic
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.linalg.partition import Partition

_ROUNDING = 64 * EPS  # Of a dual's norm.
_LAST_STEP = 1e-7  # A step of this share of the radii leaves an error of its square.
_FEWEST_RELEASED = 32
_LENGTHS = 1, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-4, 1e-6  # The shares of a step that are tried, in turn.
_RIDGES = 0, 1e-14, 1e-12, 1e-9  # Shares of its diagonal, to make up for rounding in a singular matrix.
_SPARE_ROUNDS = 100  # Beyond one for each group. A warm start takes about three.


class _Ridge(NamedTuple):
    """The minimum for given radii."""

    radii: np.ndarray
    point: np.ndarray
    slope: np.ndarray  # of the quadratic alone
    free: np.ndarray  # the entries on neither a kink nor a bound
    root: np.ndarray  # the Cholesky factor among them
    move: np.ndarray  # from the minimum before, with digits that the point has lost
    change: float  # in the quadratic and the l1 term


class _Model(NamedTuple):
    """How the duals' norms and the point respond to the radii of some groups."""

    among: np.ndarray
    hessian: np.ndarray
    """Minus the Jacobian of the norms, where they are 1."""
    direct: np.ndarray
    """Each entry's move for a unit of its group's radius, before the free ones adapt."""
    coupling: np.ndarray
    """They adapt by minus `inverse(root) @ coupling` for a unit of each radius."""


@dataclass(frozen=True)
class GroupQuadratic:
    """`d @ hessian @ d / 2 + sum(groups.norms(weights * x)) + l1 @ abs(x)` for a move `d` to `x`.

    The box `[low, high]` must hold zero wherever a weight is not zero.
    """

    hessian: np.ndarray
    groups: Partition
    weights: np.ndarray
    l1: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def minimize(self, slope: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The minimiser of this function plus `slope @ d`, where `d = x - start`."""
        at = self._ridge(self.groups.norms(self.weights * start), start, slope)
        for _ in range(_SPARE_ROUNDS + self.groups.count):
            duals = self._duals(at)
            norms = self.groups.norms(duals)
            among = _candidates(at.radii, norms)
            if not np.any(abs(norms[among] - 1) > _ROUNDING):
                break
            model = self._model(at, among, duals / (norms + (norms == 0))[self.groups.numbers])
            radii, norms = at.radii[among], norms[among]
            # Moré and Sorensen's form of the step is exact for a lone group of orthonormal columns.
            step = _nonnegative_step(model.hessian, 1 - norms, radii)
            is_short = np.all(abs(step) <= _LAST_STEP * radii)
            if is_short and (last := self._extrapolated(at, model, step)) is not None:
                return last
            gradient = (1 - norms**2) / 2
            if not gradient @ step < 0:
                step = _nonnegative_step(model.hessian * np.outer(norms, norms), gradient, radii)
            if (lower := self._searched(at, among, step)) is None:
                break
            at = lower
        return at.point

    def _ridge(self, radii: np.ndarray, point: np.ndarray, slope: np.ndarray) -> _Ridge:
        """The minimum for these radii, from any point and its slope."""
        own = radii[self.groups.numbers]
        is_dropped = (own == 0) & (self.weights > 0)
        ridge = self.weights * (self.weights / (own + (own == 0)))
        movable = ~is_dropped & (self.low < self.high) & (self.hessian.diagonal() + ridge > 0)
        dropped = np.flatnonzero(is_dropped & (point != 0))
        move = np.where(is_dropped, -point, 0)
        gradient = slope + move[dropped] @ self.hessian[dropped] + ridge * point

        free = np.flatnonzero(movable)
        matrix = self.hessian.take(free, 0).take(free, 1)
        matrix.flat[:: len(free) + 1] += ridge[free]
        terms = self.l1[free], self.low[free], self.high[free]
        if terms[0].any() or np.isfinite(terms[1:]).any():
            found = quadratic.minimize_quadratic(matrix, gradient[free], point[free], *terms)
            move[free] = found - point[free]
            reached, is_inside = point + move, quadratic.is_inside(found, *terms)
            reached[free] = found  # The sum can miss a bound by rounding.
            free, root = free[is_inside], _factor(matrix[np.ix_(is_inside, is_inside)])
        else:
            root = _factor(matrix)
            move[free] = -cholesky_solve(root, gradient[free])
            reached = point + move

        slope_change = self.hessian @ move
        change = move @ (slope + slope_change / 2) + self.l1 @ (abs(reached) - abs(point))
        # The l1 term may have emptied a group.
        radii = np.where(self.groups.sums(abs(self.weights * reached)) > 0, radii, 0)
        return _Ridge(radii, reached, slope + slope_change, free, root, move, change)

    def _duals(self, at: _Ridge) -> np.ndarray:
        """What balances the slopes, in units of the weights. At a minimum, no group's norm exceeds 1."""
        own, is_grouped = at.radii[self.groups.numbers], self.weights > 0
        at_zero = -quadratic.least_subgradient(at.point, at.slope, self.l1, self.low, self.high)
        at_zero *= is_grouped / (self.weights + ~is_grouped)
        return np.where(own > 0, self.weights * at.point / (own + (own == 0)), at_zero)

    def _model(self, at: _Ridge, among: np.ndarray, directions: np.ndarray) -> _Model:
        """The Hessian in the radii is a Schur complement, of the quadratic's Hessian or of the ridge's.

        The two are equal. Each entry takes the one that is the smaller there, so that the least cancels.
        """
        places = np.full(self.groups.count, -1)
        places[among] = np.arange(len(among))
        places, own = places[self.groups.numbers], at.radii[self.groups.numbers]
        directions = np.where(places >= 0, directions, 0)
        is_stiff = self.hessian.diagonal() * own > self.weights**2
        direct = np.where(is_stiff, 0, directions / (self.weights + (self.weights == 0)))
        by_ridge = np.where(is_stiff, directions / (own + (own == 0)), 0)

        soft = np.flatnonzero(direct)
        moves = np.zeros((len(among), len(soft)))
        moves[places[soft], np.arange(len(soft))] = direct[soft]
        slopes = moves @ self.hessian[soft]
        hessian = slopes[:, soft] @ moves.T
        hessian.flat[:: len(among) + 1] += self.groups.sums(by_ridge * directions)[among]
        floor = _ROUNDING * hessian.diagonal()

        coupling = slopes.take(at.free, 1)
        coupling[places[at.free], np.arange(len(at.free))] -= (self.weights * by_ridge)[at.free]
        coupling = blas.dtrsm(1.0, at.root, coupling.T, trans_a=True) if len(at.free) else coupling.T
        hessian -= coupling.T @ coupling
        np.fill_diagonal(hessian, np.maximum(hessian.diagonal(), 0) + floor)
        return _Model(among, hessian, direct, coupling)

    def _searched(self, at: _Ridge, among: np.ndarray, step: np.ndarray) -> _Ridge | None:
        """The first lower minimum along the step, or None where rounding hides any."""
        before = self.weights * at.point
        for length in _LENGTHS:
            radii = at.radii.copy()
            radii[among] += length * step
            if np.array_equal(radii, at.radii):
                break
            trial = self._ridge(radii, at.point, at.slope)
            rise = self.groups.norm_changes(before, self.weights * trial.move).sum()
            if trial.change + rise + self._gap(trial) - self._gap(at) < 0:
                return trial
        return None

    def _gap(self, at: _Ridge) -> float:
        """How far the ridge terms lie above the norms."""
        misses = self.groups.norms(self.weights * at.point) - at.radii
        return misses @ (misses / (at.radii + (at.radii == 0))) / 2

    def _extrapolated(self, at: _Ridge, model: _Model, step: np.ndarray) -> np.ndarray | None:
        """The point after a step so short that it is linear, unless an entry reaches or leaves a kink."""
        steps = np.zeros(self.groups.count)
        steps[model.among] = step
        move = model.direct * steps[self.groups.numbers]
        move[at.free] -= blas.dtrsv(at.root, model.coupling @ step)
        point, slope = at.point + move, at.slope + self.hessian @ move
        floor, ceiling = quadratic.room(at.point, slope, self.l1, self.low, self.high)
        if np.any((point < floor) | (point > ceiling)):
            return None
        norms = self.groups.norms(self._duals(at._replace(point=point, slope=slope)))
        is_held = (at.radii[self.groups.numbers] > 0) | (self.weights == 0)
        is_held[at.free] = False
        excess = quadratic.least_subgradient(point, slope, self.l1, self.low, self.high)[is_held]
        return None if excess.any() or np.any(norms[at.radii == 0] > 1 + _ROUNDING) else point


def _candidates(radii: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """The groups in use, and the worst violators among the others: at most as many again."""
    used, violators = np.flatnonzero(radii), np.flatnonzero((radii == 0) & (norms > 1 + _ROUNDING))
    worst = np.argsort(-norms[violators])[: max(len(used), _FEWEST_RELEASED)]
    return np.concatenate([used, violators[worst]])


def _nonnegative_step(hessian: np.ndarray, gradient: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The step that minimises a quadratic model, and leaves no radius below zero."""
    step = -cholesky_solve(cholesky(hessian), gradient)
    if np.all(radii + step >= 0):
        return step
    zeros = np.zeros_like(radii)
    return quadratic.minimize_quadratic(hessian, gradient, radii, zeros, zeros, zeros + np.inf) - radii


def _factor(matrix: np.ndarray) -> np.ndarray:
    for share in _RIDGES:
        root = cholesky(matrix + np.diag(share * matrix.diagonal()) if share else matrix)
        if not np.isnan(root[:1, :1]).any():
            break
    return root

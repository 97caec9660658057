"""The Frisch-Newton interior point method for a sum of kinks (Portnoy and Koenker, 1997).

It is primal-dual, with Mehrotra's predictor and corrector, and keeps a dual value for each kink.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.backend import Array, epsilon, namespace, select
from jaxreg.linalg.dense import cholesky, cholesky_solve, triangular_inverse
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.drivers import Watch, drive

_TO_BOUNDARY = 0.9995  # The share of the way to the boundary that a step takes, as in Portnoy and Koenker.
_LEAST_CENTERING = 0.01  # Before it is cubed.
_OVERSHOT = 1e-6  # At this share of the wanted gap, duals that are still infeasible will stay so.
_RUNAWAY = 1e12  # A gap of this many radii has diverged.
_QR_STEPS = 150

_Solve = Callable[[Array], tuple[Array, Array]]
"""The Newton system: from each kink's right-hand side to the move, and the change in the kink's dual."""


class InteriorState(NamedTuple):
    trial: Array
    """The change from the origin."""
    duals: Array
    """Two rows that add up to one: each kink's slope, as its distance from the left and the right slope."""
    slacks: Array
    """Two rows: the negative and the positive part of each residual."""
    gradient: Array
    """The one that the duals imply: their infeasibility."""
    origin: Array
    status: Array
    count: Array  # type: ignore[assignment]


@dataclass(frozen=True)
class FrischNewton:
    """Minimises `sum(max(left * r, (left + 1) * r)) + ridge @ (origin + x)**2 / 2`, with these `residuals`.

    Working on the change `x` from an origin means that a large common offset costs no digits.
    """

    normals: Array
    targets: Array
    left: Array
    ridge: Array
    origin: Array
    wanted_gap: Array
    radius: Array
    """Steps much longer than this are damped, or the point would drift along an endless set of minima."""
    by_qr: bool = False
    """QR keeps the digits that the normal equations lose. It needs NumPy."""

    def residuals(self, point: Array) -> Array:
        return point @ self.normals - self.targets

    def gradient(self, point: Array, duals: Array) -> Array:
        """With each kink's slope so far from its left one."""
        return self.normals @ (self.left + duals) + self.ridge * (self.origin + point)

    def init(self, barrier: Array) -> InteriorState:
        """Duals and slacks on the central path, however large some residuals are."""
        xp, point, half = namespace(self.origin), 0 * self.origin, -self.targets / 2
        smaller = barrier + barrier**2 / (xp.hypot(barrier, half) + abs(half))
        slacks = smaller[None] + 2 * xp.maximum(xp.stack([-half, half]), 0)
        duals, zero = barrier / slacks, xp.zeros((), int)
        return InteriorState(point, duals, slacks, self.gradient(point, duals[0]), self.origin, zero, zero)

    def step(self, state: InteriorState, residuals: Array) -> InteriorState:
        xp, point, duals, slacks = namespace(residuals), state.trial, state.duals, state.slacks
        signs, ratios = xp.asarray([[1], [-1]], residuals.dtype), slacks / duals
        weights, gap = 1 / (ratios[0] + ratios[1]), xp.vdot(duals, slacks)
        diagonal = self.ridge + gap / duals.size / (self.radius**2 + point @ point / 100)
        solve = (_by_qr if self.by_qr else _by_cholesky)(self.normals, weights, diagonal, state.gradient)

        def direction(wanted: Array) -> tuple[Array, ...]:
            """The Newton step that takes `duals * slacks` to `duals * wanted`, and its two lengths."""
            move, change = solve(weights * (residuals + wanted[0] - wanted[1]))
            d_duals = signs * change[None]
            d_slacks = wanted - slacks - ratios * d_duals
            lengths = _ratio_test(duals, d_duals), _ratio_test(slacks, d_slacks)
            # A quadratic term ties the duals to the point, so both must then move alike.
            common = xp.minimum(*lengths)
            return move, d_duals, d_slacks, *select(self.ridge.any(), (common, common), lengths)

        # The predictor aims at a gap of zero. The less it gains, the more the corrector centres.
        _, d_duals, d_slacks, dual_length, length = direction(xp.zeros((2, 1), residuals.dtype))
        shrinkage = xp.vdot(duals + dual_length * d_duals, slacks + length * d_slacks) / gap
        barrier = xp.clip(shrinkage, _LEAST_CENTERING, 1) ** 3 * gap / duals.size
        move, d_duals, d_slacks, dual_length, length = direction((barrier - d_duals * d_slacks) / duals)

        share = min(_TO_BOUNDARY, 1 - epsilon(residuals) ** 0.25)
        point, slacks = point + share * length * move, slacks + share * length * d_slacks
        duals = duals + share * dual_length * d_duals
        gradient, gap = self.gradient(point, duals[0]), xp.vdot(duals, slacks)
        is_optimal = (gap <= self.wanted_gap) & self.is_feasible(gradient)
        status = xp.where(is_optimal, CONVERGED, RUNNING).astype(state.status.dtype)
        new = InteriorState(point, duals, slacks, gradient, self.origin, status, state.count + 1)
        is_sound = (gap > _OVERSHOT * self.wanted_gap) & (gap < _RUNAWAY * self.radius)
        is_sound &= xp.isfinite(gradient.sum())
        return select(is_sound | is_optimal, new, state._replace(status=state.status + STALLED))

    def is_feasible(self, gradient: Array) -> Array:
        """Whether the duals are. The normal equations keep half of the digits, and QR nearly all."""
        return abs(gradient).max(initial=0) <= epsilon(gradient) ** (0.85 if self.by_qr else 0.5)

    def gap(self, point: Array, state: InteriorState) -> Array:
        """How far the value at `point` lies above the lower bound that the state's duals give."""
        xp, residuals, move = namespace(point), self.residuals(point), point - state.trial
        kinks = xp.maximum(-residuals * state.duals[0], residuals * state.duals[1]).sum()
        return kinks + abs(move @ state.gradient) + self.ridge @ move**2 / 2

    def run(
        self, barrier: Array, max_steps: int, watch: Watch | None, is_ill_conditioned: bool
    ) -> InteriorState:
        """By the normal equations; and on the host again by QR, where those may have lost too much."""
        state = drive(self, self.residuals, self.init(barrier), max_steps, watch)
        if namespace(self.origin) is not np or state.count >= max_steps:
            return state
        careful = replace(self, by_qr=True)
        if state.status == CONVERGED:
            # Along nearly dependent columns, a slight infeasibility can hide a long descent.
            if not is_ill_conditioned or careful.is_feasible(state.gradient):
                return state
            resumed = drive(careful, self.residuals, state._replace(status=0 * state.status), state.count + 2)
            if resumed.status == CONVERGED:
                return resumed
        again = drive(careful, self.residuals, careful.init(barrier), _QR_STEPS, watch)
        is_closer = again.status == STALLED and abs(again.gradient).max() < abs(state.gradient).max()
        return again if again.status == CONVERGED or is_closer else state


def _ratio_test(values: Array, changes: Array) -> Array:
    """How much of a change keeps the values positive; at most, what becomes a whole step."""
    return 1 / namespace(values).maximum(-(changes / values).min(), _TO_BOUNDARY)


def _by_cholesky(normals: Array, weights: Array, diagonal: Array, gradient: Array) -> _Solve:
    xp = namespace(normals)
    scaled = normals * xp.sqrt(weights)[None]
    matrix = scaled @ scaled.T
    rounding = 16 * epsilon(matrix) * matrix.diagonal()
    root = cholesky(matrix + xp.diag(diagonal + rounding + (matrix.diagonal() == 0)))

    def solve(right: Array) -> tuple[Array, Array]:
        move = -cholesky_solve(root, gradient + normals @ right)
        return move, right + weights * (move @ normals)

    return solve


def _by_qr(normals: np.ndarray, weights: np.ndarray, diagonal: np.ndarray, gradient: np.ndarray) -> _Solve:
    roots = np.sqrt(weights)
    table = np.vstack([(normals * roots).T, np.diag(np.sqrt(diagonal))])
    # Householder QR keeps small rows accurate when they come last (Cox and Higham, 1998).
    order = np.argsort(-np.abs(table).max(axis=1))
    q, root, columns = scipy.linalg.qr(table[order], mode="economic", pivoting=True, check_finite=False)
    q, inverse = q[np.argsort(order)[: len(roots)]], triangular_inverse(root)[np.argsort(columns)]

    def solve(right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rotated = gradient @ inverse + (right / roots) @ q
        return -inverse @ rotated, right - roots * (q @ rotated)

    return solve

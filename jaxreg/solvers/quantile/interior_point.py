"""A primal-dual interior point method for absolute and quantile loss, with any penalty and bounds.

It is the Frisch-Newton method of Portnoy and Koenker (1997), with Mehrotra's predictor and corrector. It
keeps a dual value for each row, so its rows are resident.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.backend import Array, epsilon, namespace, select, while_loop
from jaxreg.linalg.dense import cholesky, cholesky_solve, least_norm_where, triangular_inverse
from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.quantile.edges import down_edges

_Solve = Callable[[Array], tuple[Array, Array]]
"""From each row's pull to the move that restores the balance, and the change in the row's dual."""


class InteriorState(NamedTuple):
    origin: Array
    trial: Array
    """The change from the origin."""
    duals: Array
    """Two rows that add up to one: each kink's slope, as its distance from the left and the right slope."""
    slacks: Array
    """Two rows: the negative and the positive part of each residual."""
    imbalance: Array
    """The gradient that the duals imply; zero at the optimum."""
    status: Array
    count: Array  # type: ignore[assignment]


class Vertex(NamedTuple):
    """The method's answer and its certificate."""

    point: Array
    gap: Array
    converged: Array
    slopes: Array
    """The data rows' weighted slopes, which balance the penalty's."""


@dataclass(frozen=True)
class InteriorMethod:
    """Minimises `sum(max(left * r, (left + 1) * r)) + l2 . (origin + x)**2 / 2`, `r = x @ normals - targets`.

    Working on the change `x` from an origin means that a large common offset costs no digits.
    """

    normals: Array
    targets: Array
    left: Array
    l2: Array
    origin: Array
    enough: Array
    """The duality gap at which to stop."""
    reach: Array
    """Steps much longer than this are damped, or the point would drift along an endless set of minima."""
    careful: bool = False
    """Whether to solve by QR, which keeps the digits that the normal equations lose. It needs NumPy."""

    def residuals(self, point: Array) -> Array:
        return point @ self.normals - self.targets

    def init(self, barrier: Array) -> InteriorState:
        """Duals and slacks that are perfectly centred, however large some residuals are."""
        xp, point, half = namespace(self.origin), 0 * self.origin, -self.targets / 2
        smaller = barrier + barrier**2 / (xp.hypot(barrier, half) + abs(half))
        slacks = smaller[None] + 2 * xp.maximum(xp.stack([-half, half]), 0)
        duals, zero = barrier / slacks, xp.zeros((), int)
        return InteriorState(self.origin, point, duals, slacks, self._imbalance(point, duals), zero, zero)

    def step(self, state: InteriorState, residuals: Array) -> InteriorState:
        xp, eps, (_, point, duals, slacks, imbalance, *_) = namespace(residuals), epsilon(residuals), state
        signs, ratios = xp.asarray([[1], [-1]], residuals.dtype), slacks / duals
        weights = 1 / (ratios[0] + ratios[1])
        gap = xp.vdot(duals, slacks)
        added = self.l2 + gap / duals.size / (self.reach**2 + point @ point / 100)
        solve = (_by_qr if self.careful else _by_cholesky)(self.normals, weights, added, imbalance)

        def direction(wanted: Array) -> tuple[Array, ...]:
            """The Newton step that takes `duals * slacks` to `duals * wanted`, and how far it may go."""
            pull = weights * (residuals + wanted[0] - wanted[1])
            move, change = solve(pull)
            d_duals = signs * change[None]
            d_slacks = wanted - slacks - ratios * d_duals
            dual_room, room = (
                1 / xp.maximum(-(d / v).min(), 0.9995) for d, v in ((d_duals, duals), (d_slacks, slacks))
            )
            # A quadratic term ties the duals to the point, so both must then move alike.
            both = xp.minimum(room, dual_room)
            return move, d_duals, d_slacks, *select(self.l2.any(), (both, both), (dual_room, room))

        _, d_duals, d_slacks, dual_room, room = direction(xp.zeros((2, 1), residuals.dtype))
        shrinkage = xp.vdot(duals + dual_room * d_duals, slacks + room * d_slacks) / gap
        barrier = xp.clip(shrinkage, 0.01, 1) ** 3 * gap / duals.size
        move, d_duals, d_slacks, dual_room, room = direction((barrier - d_duals * d_slacks) / duals)

        safety = 1 - max(5e-4, eps**0.25)
        point, slacks = point + safety * room * move, slacks + safety * room * d_slacks
        duals = duals + safety * dual_room * d_duals
        imbalance, gap = self._imbalance(point, duals), xp.vdot(duals, slacks)
        status = xp.where((gap <= self.enough) & self.balanced(imbalance), CONVERGED, RUNNING)
        new = InteriorState(
            self.origin, point, duals, slacks, imbalance, status.astype(state.status.dtype), state.count + 1
        )
        going = xp.isfinite(imbalance.sum()) & (gap > 1e-6 * self.enough) & (gap < 1e12 * self.reach)
        sound = going | (status == CONVERGED)
        return select(sound, new, state._replace(status=state.status + STALLED))

    def balanced(self, imbalance: Array) -> Array:
        return abs(imbalance).max(initial=0) <= epsilon(imbalance) ** (0.85 if self.careful else 0.5)

    def gap(self, point: Array, state: InteriorState) -> Array:
        """How far the value at `point` lies above the lower bound that the state's balanced duals give."""
        xp, residuals, moved = namespace(point), self.residuals(point), point - state.trial
        kinks = xp.maximum(-residuals * state.duals[0], residuals * state.duals[1]).sum()
        return kinks + abs(moved @ state.imbalance) + self.l2 @ moved**2 / 2

    def _imbalance(self, point: Array, duals: Array) -> Array:
        return self.normals @ (self.left + duals[0]) + self.l2 * (self.origin + point)


def _by_cholesky(normals: Array, weights: Array, added: Array, imbalance: Array) -> _Solve:
    xp = namespace(normals)
    scaled = normals * xp.sqrt(weights)[None]
    matrix = scaled @ scaled.T
    root = cholesky(
        matrix + xp.diag(added + 16 * epsilon(matrix) * matrix.diagonal() + (matrix.diagonal() == 0))
    )

    def solve(pull: Array) -> tuple[Array, Array]:
        move = -cholesky_solve(root, imbalance + normals @ pull)
        return move, pull + weights * (move @ normals)

    return solve


def _by_qr(normals: np.ndarray, weights: np.ndarray, added: np.ndarray, imbalance: np.ndarray) -> _Solve:
    roots = np.sqrt(weights)
    table = np.vstack([(normals * roots).T, np.diag(np.sqrt(added))])
    # Householder QR keeps small rows accurate when they come last (Cox and Higham, 1998).
    order = np.argsort(-np.abs(table).max(axis=1))
    q, root, columns = scipy.linalg.qr(table[order], mode="economic", pivoting=True, check_finite=False)
    q, inverse = q[np.argsort(order)[: len(roots)]], triangular_inverse(root)[np.argsort(columns)]

    def solve(pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = imbalance @ inverse + (pull / roots) @ q
        return -inverse @ shares, pull - roots * (q @ shares)

    return solve


class _Kinks(NamedTuple):
    """l1 terms and bounds as extra rows."""

    owned: Array
    """For each parameter and each kink, whether the kink is that parameter's."""
    places: Array
    steepness: Array
    left: Array


def interior_point(
    problem: LinearProblem, block: Block, start: Array, tol: Array, max_steps: int, watch: Watch | None = None
) -> Vertex:
    """Minimise the problem's objective on the block, whose weights count as parts of the problem's.

    Precision is relative to the residuals at the start. Where wild targets made those far larger than the
    residuals at the end, the method runs again from there.
    """
    xp, design = namespace(start), problem.scaling.matrix(block.x)

    def solve(last: tuple[Vertex, Array, Array]) -> tuple[Vertex, Array, Array]:
        point = _levelled(problem, block, design, last[0].point)
        typical, unit = _typical_miss(problem, block.response - design @ point, point)
        vertex = _solve(problem, block, design, point, (typical, unit), tol, max_steps, watch)
        finer = _typical_miss(problem, block.response - design @ vertex.point, vertex.point)[1]
        finer = xp.maximum(finer, 1e-4 * problem.magnitude(vertex.point))
        coarse = (vertex.converged | (last[2] == 0)) & (tol * unit > xp.maximum(10 * tol, 1e-9) * finer)
        # A point that is exactly zero would otherwise be chased to ever smaller sizes.
        coarse &= (typical <= unit) | (last[2] < 2)
        return select(vertex.converged | (last[2] == 0), vertex, last[0]), coarse, last[2] + 1

    nothing = Vertex(start, 0 * start.sum(), xp.asarray(False), 0 * block.y)
    return while_loop(
        lambda last: last[1] & (last[2] < 25), solve, (nothing, xp.asarray(True), xp.asarray(0))
    )[0]


def _levelled(problem: LinearProblem, block: Block, design: Array, point: Array) -> Array:
    """The point with the best intercept for its coefficients: a weighted quantile of the residuals."""
    if not problem.scaling.intercept:
        return point
    xp, (left, right) = namespace(point), problem.loss.slopes or (0, 0)
    misses = block.response - design[:, 1:] @ point[1:]
    order = xp.argsort(misses)
    running = xp.cumsum(block.weights[order])
    level = misses[order[xp.argmax(running >= running[-1] * left / (left - right))]]
    return xp.concatenate([level[None], point[1:]])


def _typical_miss(problem: LinearProblem, misses: Array, point: Array) -> tuple[Array, Array]:
    """The median size of the residuals that exceed rounding, and the size that precision is relative to."""
    xp, sizes, size = namespace(point), namespace(point).sort(abs(misses)), problem.magnitude(point)
    floor = epsilon(point) * size + xp.finfo(point.dtype).tiny ** 0.25
    ties = xp.sum(sizes <= 100 * floor)
    typical = sizes[xp.minimum((ties + len(sizes)) // 2, len(sizes) - 1)]
    # Where most rows tie, the others may all be wild.
    unit = xp.where((2 * ties > len(sizes)) & (size > 0), xp.minimum(typical, size), typical)
    # Where the plane passes through every row, the penalty is all that is left to lower.
    penalty = problem.penalty
    floor += xp.maximum(penalty.value(point) - penalty.value(penalty.project(0 * point)), 0) * (
        typical < 1e6 * floor
    )
    return typical + floor, unit + floor


def _solve(
    problem: LinearProblem,
    block: Block,
    design: Array,
    start: Array,
    sizes: tuple[Array, Array],
    tol: Array,
    max_steps: int,
    watch: Watch | None,
) -> Vertex:
    xp, count, (left, right) = namespace(start), len(block.y), problem.loss.slopes or (0, 0)
    misses, spans = block.response - design @ start, block.weights / problem.weight * (right - left)
    kinks, (typical, unit) = _kinks(problem, right - left), sizes
    normals = xp.concatenate([design.T * spans[None], kinks.owned * kinks.steepness[None]], axis=1)
    normals = np.ascontiguousarray(normals) if xp is np else normals
    targets = xp.concatenate([misses * spans, (kinks.places - start @ kinks.owned) * kinks.steepness])
    lefts = xp.concatenate([xp.full(count, left / (right - left), start.dtype), kinks.left])
    enough, reach = tol * unit * (right - left), 100 * (typical + problem.magnitude(start))
    method = InteriorMethod(normals, targets, lefts, problem.penalty.curvature, start, enough, reach)
    # Too small a barrier jams the method, while too large a one costs only a step or two.
    barrier = xp.mean(spans * xp.minimum(abs(misses) + typical, 1e3 * typical))
    state = drive(method, method.residuals, method.init(barrier), max_steps, watch)
    if xp is np and state.count < max_steps:
        state = _checked(problem, replace(method, careful=True), state, barrier, watch)

    # The optimum lies exactly on the kinks whose duals stayed inside their intervals.
    lengths = xp.sqrt(xp.einsum("ij,ij->j", normals, normals))
    on_kink = state.slacks.max(axis=0) < state.duals.min(axis=0) * lengths * unit
    lengths = xp.where(on_kink, lengths, 1)
    off = least_norm_where(normals.T / lengths[:, None], method.residuals(state.trial) / lengths, on_kink)
    if xp is np and problem.penalty.curvature.any():
        off += _along_kinks(method, state.trial - off, on_kink)
    walked = False
    if epsilon(start) > 1e-10:
        reached, on_kink, walked = down_edges(
            method.normals, method.targets, lefts, state.trial - off, on_kink, ~method.l2.any()
        )
        off = state.trial - reached
    held = kinks.owned & on_kink[None, count:]
    places = xp.where(held, kinks.places[None], -xp.inf).max(axis=1, initial=-xp.inf)
    snapped = xp.where(held.any(axis=1), places, start + (state.trial - off))
    points = [problem.penalty.project(point) for point in (snapped, start + state.trial)]
    gaps = [method.gap(point - start, state) for point in points]
    # A distant minimum has its own rounding, but that must not excuse a point that has run away.
    size = xp.maximum(
        problem.magnitude(start), xp.minimum(problem.magnitude(points[1]), typical * epsilon(start) ** -0.6)
    )
    rounding = 8 * (epsilon(start) * size + xp.finfo(start.dtype).tiny ** 0.25) * problem.size**0.5
    point, gap = select(gaps[0] <= gaps[1] + method.enough + rounding, *zip(points, gaps, strict=True))
    point = select(xp.asarray(walked), points[0], point)
    converged = method.balanced(state.imbalance / 10) & (gap <= 100 * method.enough + rounding)
    return Vertex(point, gap, converged, (lefts + state.duals[0])[:count] * spans)


def _checked(
    problem: LinearProblem, careful: InteriorMethod, state: InteriorState, barrier: float, watch: Watch | None
) -> InteriorState:
    """The end of a run, or of a careful one where the normal equations may have lost too much.

    Along nearly dependent columns, an imbalance that is otherwise harmless can hide a long way down.
    """
    if state.status == CONVERGED:
        if (
            not problem.constrained
            or problem.columns.whitener is not None
            or careful.balanced(state.imbalance)
        ):
            return state
        resumed = drive(careful, careful.residuals, state._replace(status=0 * state.status), state.count + 2)
        if resumed.status == CONVERGED:
            return resumed
    again = drive(careful, careful.residuals, careful.init(barrier), 150, watch)
    closer = again.status == STALLED and abs(again.imbalance).max() < abs(state.imbalance).max()
    return again if again.status == CONVERGED or closer else state


def _along_kinks(method: InteriorMethod, point: np.ndarray, on_kink: np.ndarray) -> np.ndarray:
    """How far the point lies from the minimum on these kinks, which under an l2 penalty need be no vertex."""
    normals = method.normals[:, on_kink]
    free = scipy.linalg.null_space(np.linalg.qr((normals / abs(normals).max(axis=0)).T, mode="r"), 1e-12)
    slope = method.normals @ (method.left + (method.residuals(point) > 0)) + method.l2 * (
        method.origin + point
    )
    return free @ np.linalg.lstsq(free.T * method.l2 @ free, slope @ free)[0]


def _kinks(problem: LinearProblem, span: Array) -> _Kinks:
    """An l1 term is a row with a kink at zero. So is a bound, made steeper than anything can pull."""
    penalty = problem.penalty
    l1, l2, low, high = penalty.threshold, penalty.curvature, penalty.low, penalty.high
    xp, size = namespace(l1), problem.size
    pull = 2 * (span + l2 * abs(problem.penalty.project(0 * l1)))
    l1, places = xp.minimum(l1, pull), xp.concatenate([0 * l1, low, high])
    steepness = xp.concatenate([2 * l1, pull + 2 * l1, pull + 2 * l1]) * xp.isfinite(places)
    left = xp.repeat(xp.asarray([-0.5, -1, 0], l1.dtype), size)
    used = np.flatnonzero(steepness) if xp is np else np.arange(3 * size * problem.constrained)
    owned = xp.asarray(np.arange(size)[:, None] == used[None] % size)
    return _Kinks(owned, xp.where(xp.isfinite(places), places, 0)[used], steepness[used], left[used])

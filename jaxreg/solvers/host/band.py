"""Absolute and quantile loss on the host. Of many rows, only those near the plane need solving.

After Portnoy and Koenker (1997): locate the plane from a sample and a few smoothed steps, lump the rows on
either side of a band into two, solve exactly, and check that no lumped row changed sides.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.problem import Problem
from jaxreg.problem.sampling import Sample, sample
from jaxreg.problem.start import least_squares_point
from jaxreg.rows import Block, collect
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.continuation import newton_method
from jaxreg.solvers.device.band import vertex_there
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.lumps import Band
from jaxreg.solvers.host.smooth import minimise_smooth
from jaxreg.solvers.host.ties import Ties, distinct, on_plane
from jaxreg.solvers.host.vertex import snapped
from jaxreg.solvers.interior_point import InteriorState, Vertex, interior_point
from jaxreg.solvers.newton import default_tolerance
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked

_BAND_CELLS = 2**23
_AMPLE_CELLS = 2**19  # Solving on so many takes about as long as one pass over a short stream.
_MOST_TRIED = 8
_Solve = Callable[..., Vertex]


def minimise_kinked(
    problem: Problem, start: Start | None, tol: float, max_steps: int, whole: bool
) -> Solution:
    """The engine for absolute and quantile loss. With `whole` it uses all rows, and gives their slopes."""
    balance = _balance(problem)
    count = int(max(1000, 60 * problem.size, np.sqrt(problem.n_rows * problem.size) / 2) / balance**0.5)
    point = start.point if start else _first_guess(problem)
    if problem.columns.stays_sparse and (whole or 2 * count * problem.size > _BAND_CELLS):
        return _by_secants(problem, start, max_steps)

    def solve(
        problem: Problem, block: Block, point: np.ndarray, tol: float = tol, watch: Any = None
    ) -> Vertex:
        return _zeroed(problem, block, interior_point(problem, block, point, tol, max_steps, watch))

    if whole or problem.n_rows < 5 * count:
        return _on_all_rows(problem, point, solve)
    if isinstance(problem.rows, ShardedRows):
        vertex, trail, exact = vertex_there(problem, sample(problem, count), point, balance, tol, max_steps)
        return _solution(vertex, trail) if exact else _by_secants(problem, Start(trail.point[-2]), max_steps)
    found = _in_band(problem, *_located(problem, point, count, solve), solve)
    return found if isinstance(found, Solution) else _by_secants(problem, Start(found), max_steps)


def _zeroed(problem: Problem, block: Block, vertex: Vertex) -> Vertex:
    """A plane that is zero but for rounding must be exactly so, to meet the targets that are."""
    rest, size = problem.penalty.clip(0 * vertex.point), abs(vertex.point).sum()
    if rest.any() or not 0 < size <= 1e-9 * abs(block.response).max() + 1e-70:
        return vertex
    # Beyond both planes, a target's size adds the same to both values, and would only drown their difference.
    far = abs(problem.frame.design(block.x) @ vertex.point).max()
    near = Block(block.x, np.clip(block.response, -far, far), block.weight)
    level, tilted = _values(problem, near, np.array([rest, vertex.point]))
    return vertex._replace(point=rest) if level <= tilted else vertex


def _on_all_rows(problem: Problem, point: np.ndarray, solve: _Solve) -> Solution:
    block, visits = collect(problem.rows), []

    def watch(state: InteriorState) -> None:
        visits.append(Visit(state.origin + state.trial, np.nan, state.imbalance))

    vertex = solve(problem, block, point, watch=watch)
    rest = Visit(vertex.point, np.nan, visits[-1].gradient if visits else np.nan * point)
    trail = stacked([Visit(point, np.nan, visits[0].gradient if visits else rest.gradient), *visits, rest])
    trail = trail._replace(value=_values(problem, block, trail.point))
    return replace(_solution(vertex, trail), slopes=vertex.slopes)


class _Drawn(NamedTuple):
    """A sample's distinct rows."""

    block: Block
    costs: np.ndarray
    """For how many distinct rows of all each one stands. One that was drawn twice is taken to be its kind."""
    whitener: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, part: Sample) -> "_Drawn":
        block, copies = distinct(collect(part.problem.rows))
        return cls(block, np.where(copies > 1, 1, problem.n_rows / copies.sum()), part.whitener)

    def distances(self, problem: Problem, point: np.ndarray) -> np.ndarray:
        return abs(problem.frame.predict(self.block, point) - self.block.y)

    def reach(self, problem: Problem, point: np.ndarray, count: float, ties: Ties | None) -> float:
        """The widest band around a plane with about this many distinct rows, apart from lumped ties."""
        distances, costs = self.distances(problem, point), self.costs
        costs = costs if ties is None else costs * ~on_plane(problem, self.block, ties.point)
        order = np.argsort(distances)
        beyond = np.searchsorted(np.cumsum(costs[order]), count)
        # The next distance may be that of very many rows.
        return 0.999 * np.append(distances[order], np.inf)[beyond]


def _located(
    problem: Problem, point: np.ndarray, count: int, solve: _Solve
) -> tuple[_Drawn, np.ndarray, Ties | None]:
    """A sample, its plane, and the ties on that. Passes are dear on a stream, so its sample is larger."""
    ready = problem.rows.sample
    ample = max(
        count, min(8 * count, problem.n_rows // 5) if ready is None else min(32 * count, len(ready.y))
    )
    part = sample(problem, max(count, ample // 4) if problem.rows.streamed else count)
    drawn = _Drawn.of(problem, part)
    point = solve(part.problem, drawn.block, point, 1e-2).point
    distances, weights = drawn.distances(problem, point), drawn.block.weights
    commonest = np.bincount(np.unique(drawn.block.y, return_inverse=True)[1], weights).max()
    clustered = np.quantile(distances, 0.1) < 0.04 * distances.mean() + 1e-13 * problem.magnitude(point)
    if commonest < 0.02 * weights.sum() and not clustered:
        return drawn, point, None
    # Ties hold the plane only against a pull that is less than their share, sampling error included.
    part = sample(problem, ample)
    drawn = _Drawn.of(problem, part)
    vertex = solve(part.problem, drawn.block, point)
    is_dear = drawn.costs @ on_plane(problem, drawn.block, vertex.point) > _spare(problem)
    return drawn, vertex.point, Ties.of(problem, drawn.block, vertex) if is_dear else None


def _in_band(
    problem: Problem, drawn: _Drawn, rough: np.ndarray, ties: Ties | None, solve: _Solve
) -> Solution | np.ndarray:
    """The solution; or, where the band outgrows the memory for rows that are not at hand, a near point."""
    band, visits, count = _first_band(problem, drawn, rough, ties)
    room = np.inf if problem.rows.plain else max(_BAND_CELLS / (problem.size + 2), 4 * count)
    while (block := band.gathered(room)) is not None:
        vertex = solve(problem, block, band.center)
        if band.ties is not None and not band.ties.hold(vertex.point):
            if len(band.ties.cuts) > 1:
                return _in_band(problem, drawn, rough, None, solve)
            band = replace(band, ties=band.ties.cut(vertex.point - band.ties.point))
            continue
        if (
            len(band.tried) < _MOST_TRIED
            and (short := band.short_of(vertex.point, *drawn[:2], count)) is not None
        ):
            band = replace(band, tried=(*band.tried, short))
            continue
        is_all = band.ties is None and not np.isfinite(band.limit)
        excess, crossed = (0.0, 0) if is_all else band.crossings(vertex.point)
        if not crossed:
            value = _values(problem, block, vertex.point) + excess
            trail = stacked([*visits, Visit(vertex.point, value, 0 * rough)])
            return _solution(vertex._replace(gap=vertex.gap + excess), trail)
        if crossed < max(len(block.y), 4 * count) and len(band.tried) < _MOST_TRIED:
            band = replace(band, tried=(*band.tried, vertex.point))
        elif not np.isfinite(band.limit):
            band = replace(band, ties=None, tried=())
        else:
            count *= 4
            limit = max(2 * band.limit, drawn.reach(problem, band.center, count, band.ties))
            band = replace(band, limit=limit, tried=())
    return band.center


def _first_band(
    problem: Problem, drawn: _Drawn, rough: np.ndarray, ties: Ties | None
) -> tuple[Band, list[Visit], float]:
    """The band that should hold the solution, the steps that led to it, and about how many rows it has."""
    spare, repeats = _spare(problem), bool(np.mean(drawn.costs == 1) > 0.02)
    if repeats and drawn.costs.sum() < 4 * spare:
        return Band(problem, rough, np.inf, repeats=True), [], spare
    center, visits, count, limit = rough, list[Visit](), 0.0, 0.0
    if ties is None or ties.free.size:
        center, visits, count, limit = _smoothed(problem, drawn, rough, ties)
    if problem.rows.streamed or repeats or ties is not None:
        count, limit = max(count, spare), max(limit, drawn.reach(problem, center, spare, ties))
    limit = max(limit, 1e-12 * problem.magnitude(center), 1e-100)
    return Band(problem, center, limit, drawn.whitener, repeats, ties), visits, count


def _by_secants(problem: Problem, start: Start | None, max_steps: int) -> Solution:
    """The engine for any loss, which holds no rows. It takes many more steps, each of them a pass."""
    tol = default_tolerance(problem.penalty.l1)
    return snapped(problem, minimise_smooth(problem, start, tol, 20 * max_steps, Lookout()))


def _first_guess(problem: Problem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    point = least_squares_point(problem)
    point[problem.penalty.l1 + problem.penalty.l2 > 0] = 0
    return problem.penalty.clip(point)


def _smoothed(
    problem: Problem, drawn: _Drawn, point: np.ndarray, ties: Ties | None
) -> tuple[np.ndarray, list[Visit], float, float]:
    """A few Newton steps on all rows, on narrowing secants; then the band's rows, and its half-width."""
    balance, distances, visits = _balance(problem), drawn.distances(problem, point), []
    share = min(
        0.5, 2.5 * np.sqrt(balance * problem.size / max(len(distances), problem.n_rows / drawn.costs.max()))
    )
    floor = max(1e-13 * problem.magnitude(point), 1e-100)
    width = np.quantile(distances[distances > floor], share) if distances.max() > floor else floor
    # Secants would lift the plane off its ties, so the steps keep to the directions that those leave free.
    stiffness = 0 if ties is None else 1e8 * ties.design.T @ ties.design / len(ties.design)
    for _ in range(6):
        at = problem.evaluate(point, width)
        visits.append(Visit(point, at.value, at.gradient))
        at = at._replace(hessian=at.hessian + stiffness * at.curvature)
        move = newton_method(problem, 0).init(point, at, 10 * width).trial - point
        move = move if ties is None else ties.free @ (move @ ties.free)
        point = point + move
        # Smoothing over this share of rows leaves a random error in the plane, and a bias.
        wanted, bias = 6 * np.sqrt(problem.size * share / problem.n_rows), 0.1 * share**2 / balance
        if move @ problem.columns.metric @ move < width**2:
            if bias < wanted / 8:
                break
            share, width = share / 3.5, width / 3.5
    return point, visits, wanted * problem.n_rows, width * wanted / share


def _spare(problem: Problem) -> float:
    """How many rows may as well be solved on, since that costs less than another pass."""
    return max(_AMPLE_CELLS / problem.size, 30 * problem.size) / (1 if problem.rows.streamed else 16)


def _balance(problem: Problem) -> float:
    """1 for the median, and near 0 for an extreme quantile, which few rows decide."""
    left, right = problem.loss.slopes or (0, 0)
    return -4 * left * right / (right - left) ** 2


def _values(problem: Problem, block: Block, points: np.ndarray) -> np.ndarray:
    """The objective on a block, at each of some points."""
    left, right = problem.loss.slopes or (0, 0)
    residuals = points @ problem.frame.design(block.x).T - block.response
    values = np.maximum(left * residuals, right * residuals) @ block.weights / problem.weight
    return values + problem.penalty.value(points)


def _solution(vertex: Vertex, trail: Visit) -> Solution:
    failure = f"The interior point method stopped with a duality gap of {vertex.gap:.2g}; raise max_steps."
    return Solution(
        vertex.point, trail.value[-1], trail, None if vertex.converged else failure, gap=float(vertex.gap)
    )

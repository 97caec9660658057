"""Portnoy and Koenker's (1997) preprocessing: of many rows, only those near the plane need solving.

Locate the plane from a sample and a few smoothed steps, glob the rows on either side of a band around it,
solve exactly, and check that no globbed row changed sides.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.subsample import Sample, sample
from jaxreg.rows import Block, collect
from jaxreg.solvers.base import Iterate, stacked
from jaxreg.solvers.newton_step import newton_method
from jaxreg.solvers.plan import BAND_CELLS
from jaxreg.solvers.quantile.globs import Band
from jaxreg.solvers.quantile.interior_point import Vertex, slopes_of
from jaxreg.solvers.quantile.ties import Ties, distinct, on_plane, residuals, rounding

_AMPLE_CELLS = 2**19  # Solving on so many takes about as long as one pass over a short stream.
_PILOT_TOLERANCE = 1e-2  # Closer than its sampling error, a sample's plane is no better a guide.
_ROWS_FOR_TIES = 15  # In samples. With fewer rows in memory, ties cost less than looking for them.
_COMMON = 0.02  # The share of a sample's rows that repeat, or share a target, in discrete data.
_CROWDED = 0.04  # A tenth of the rows within this share of the mean distance: a third of a normal's.
_SMOOTHED_STEPS, _NARROWING = 6, 3.5
_HELD = 1e8  # In curvatures, the stiffness that keeps a step on the ties.
_LEAST_WIDTH = 1e-100
_MOST_TRIED, _WIDENING = 8, 4  # After so many planes, the band takes so many times the rows.

Solve = Callable[..., Vertex]
"""`solve(problem, block, start, tol)`, of which the last may be left out."""


class _Pilot(NamedTuple):
    """A sample's distinct rows."""

    block: Block
    costs: np.ndarray
    """For how many of all distinct rows each one stands: only for itself, if it was drawn twice."""
    whitener: np.ndarray | None

    @classmethod
    def of(cls, problem: LinearProblem, part: Sample) -> "_Pilot":
        block, copies = distinct(collect(part.problem.rows))
        return cls(block, np.where(copies > 1, 1, problem.n_rows / copies.sum()), part.whitener)

    @property
    def repeats(self) -> bool:
        return bool(np.mean(self.costs == 1) > _COMMON)

    def half_width(self, problem: LinearProblem, point: np.ndarray, count: float, ties: Ties | None) -> float:
        """That of the widest band around a plane with about this many distinct rows, apart from ties."""
        distances = abs(residuals(problem, self.block, point))
        costs = self.costs if ties is None else self.costs * ~on_plane(problem, self.block, ties.point)
        order = np.argsort(distances)
        beyond = np.searchsorted(np.cumsum(costs[order]), count)
        # The next distance may be that of very many rows, so stop just short of it.
        return 0.999 * np.append(distances[order], np.inf)[beyond]


def preprocessed(
    problem: LinearProblem, start: np.ndarray, count: int, solve: Solve
) -> tuple[Vertex, Iterate] | np.ndarray:
    """The vertex and its history; or, where the band outgrows the memory, a near point.

    The first sample has `count` rows or more.
    """
    ready = problem.rows.sample
    ample = min(8 * count, problem.n_rows // 5) if ready is None else min(32 * count, len(ready.y))
    # Passes are dear on a stream, so its sample is larger.
    part = sample(problem, max(count, ample // 4) if problem.rows.streamed else count)
    pilot = _Pilot.of(problem, part)
    point = solve(part.problem, pilot.block, start, _PILOT_TOLERANCE).point
    is_long = problem.rows.streamed or problem.n_rows > _ROWS_FOR_TIES * count
    if not (is_long and _may_tie(part.problem, pilot, point, solve)):
        return _in_band(problem, pilot, point, None, solve)
    # Ties hold the plane only against a gradient that is less than their share, sampling error included.
    part = sample(problem, max(count, ample))
    pilot = _Pilot.of(problem, part)
    vertex = solve(part.problem, pilot.block, point)
    are_many = pilot.costs @ on_plane(problem, pilot.block, vertex.point) > _affordable_rows(problem)
    ties = Ties.of(problem, pilot.block, vertex) if are_many else None
    return _in_band(problem, pilot, vertex.point, ties, solve)


def _may_tie(problem: LinearProblem, pilot: _Pilot, rough: np.ndarray, solve: Solve) -> bool:
    """Whether a sample hints at ties or repeats. It is solved exactly only if cheaper signs fail."""
    block, distances = pilot.block, abs(residuals(problem, pilot.block, rough))
    commonest = np.bincount(np.unique(block.y, return_inverse=True)[1], block.weights).max()
    is_discrete = commonest > _COMMON * block.weights.sum()
    is_level = problem.predict(block, rough).std() < distances.mean() / 2
    if is_discrete and (is_level or pilot.repeats):
        return True
    is_crowded = np.quantile(distances, 0.1) < _CROWDED * distances.mean() + rounding(problem, rough)
    if not (is_discrete or is_crowded):
        return False
    return on_plane(problem, block, solve(problem, block, rough).point).sum() > 2 * problem.size


def _in_band(
    problem: LinearProblem, pilot: _Pilot, rough: np.ndarray, ties: Ties | None, solve: Solve
) -> tuple[Vertex, Iterate] | np.ndarray:
    """Solve on the band, and add to it until no globbed row has changed sides."""
    band, iterates, count = _first_band(problem, pilot, rough, ties)
    room = np.inf if problem.rows.plain else max(BAND_CELLS / (problem.size + 2), _WIDENING * count)
    while (block := band.gathered(room)) is not None:
        vertex = solve(problem, block, band.center)
        if band.ties:
            vertex = moved(problem, block, vertex, band.ties.nearest(vertex.point))
        if band.ties and not band.ties.hold(vertex.point):
            # Either the globs were too coarse to hold the plane, or the sample's ties are not the true ones.
            if len(band.ties.cuts) > 1:
                return _in_band(problem, pilot, rough, None, solve)
            aim = band.ties.nearest(vertex.point)
            short = band.short_of(aim, pilot.block, pilot.costs, count)
            finer = band.ties.cut(vertex.point - band.ties.point)
            band = replace(band, ties=finer, tried=(*band.tried, aim if short is None else short))
            continue
        # Too few rows let the plane run far. The sample shows that, and which rows would have stopped it.
        short = band.short_of(vertex.point, pilot.block, pilot.costs, count)
        may_try = len(band.tried) < _MOST_TRIED
        if short is not None and may_try:
            band = replace(band, tried=(*band.tried, short))
            continue
        excess, n_crossed = band.crossings(vertex.point)
        if not n_crossed:
            last = Iterate(vertex.point, values(problem, block, vertex.point) + excess, 0 * rough)
            return vertex._replace(gap=vertex.gap + excess, slopes=None), stacked([*iterates, last])
        if may_try and n_crossed < max(len(block.y), _WIDENING * count):
            band = replace(band, tried=(*band.tried, vertex.point))
        elif band.limit == np.inf:
            band = replace(band, ties=None, tried=())
        else:
            count *= _WIDENING
            limit = max(2 * band.limit, pilot.half_width(problem, band.center, count, band.ties))
            band = replace(band, limit=limit, tried=())
    return band.center


def _first_band(
    problem: LinearProblem, pilot: _Pilot, center: np.ndarray, ties: Ties | None
) -> tuple[Band, list[Iterate], float]:
    """The band that should hold the solution, the steps that led to it, and about how many rows it has."""
    affordable, repeats = _affordable_rows(problem), pilot.repeats
    if repeats and pilot.costs.sum() < _WIDENING * affordable:
        return Band(problem, center, np.inf, repeats=True), [], affordable
    iterates, count, limit = list[Iterate](), 0.0, 0.0
    if ties is None or ties.free.size:
        center, iterates, count, limit = _smoothed(problem, pilot, center, ties)
    if problem.rows.streamed or repeats or ties is not None:
        count = max(count, affordable)
        limit = max(limit, pilot.half_width(problem, center, affordable, ties))
    limit = max(limit, 10 * rounding(problem, center), _LEAST_WIDTH)
    return Band(problem, center, limit, pilot.whitener, repeats, ties), iterates, count


def _smoothed(
    problem: LinearProblem, pilot: _Pilot, point: np.ndarray, ties: Ties | None
) -> tuple[np.ndarray, list[Iterate], float, float]:
    """A few Newton steps on all rows, on narrowing secants; then the band's rows, and its half-width.

    Errors are measured by the share of all rows that lie within them.
    """
    balance, distances, iterates = balance_of(problem), abs(residuals(problem, pilot.block, point)), []
    n_sampled = max(len(distances), problem.n_rows / pilot.costs.max())
    share = min(0.5, 2.5 * np.sqrt(balance * problem.size / n_sampled))  # So many of the pilot's errors.
    floor = max(rounding(problem, point), _LEAST_WIDTH)
    width = np.quantile(distances[distances > floor], share) if distances.max() > floor else floor
    # Secants would lift the plane off its ties, so the steps keep to the directions that those leave free.
    stiffness = 0 if ties is None else _HELD * ties.design.T @ ties.design / len(ties.design)
    for _ in range(_SMOOTHED_STEPS):
        at = problem.evaluate(point, width)
        iterates.append(Iterate(point, at.value, at.gradient))
        at = at._replace(hessian=at.hessian + stiffness * at.curvature)
        move = newton_method(problem, 0).init(point, at, 10 * width).trial - point
        point = point + move if ties is None else ties.nearest(point + move)
        # Smoothing leaves a random error in the plane, of which the band holds six, and a bias.
        in_band, bias = 6 * np.sqrt(problem.size * share / problem.n_rows), 0.1 * share**2 / balance
        if move @ problem.metric @ move < width**2:
            if bias < in_band / 8:
                break
            share, width = share / _NARROWING, width / _NARROWING
    return point, iterates, in_band * problem.n_rows, width * in_band / share


def _affordable_rows(problem: LinearProblem) -> float:
    """How many rows may as well be solved on, since that costs less than another pass."""
    return max(_AMPLE_CELLS / problem.size, 30 * problem.size) / (1 if problem.rows.streamed else 16)


def balance_of(problem: LinearProblem) -> float:
    """1 for the median, and near 0 for an extreme quantile, which few rows decide."""
    left, right = slopes_of(problem)
    return -4 * left * right / (right - left) ** 2


def values(problem: LinearProblem, block: Block, points: np.ndarray) -> np.ndarray:
    """The objective on a block, at each of some points."""
    return _check_loss(problem, block, residuals(problem, block, points)) + problem.penalty.value(points)


def moved(problem: LinearProblem, block: Block, vertex: Vertex, point: np.ndarray) -> Vertex:
    """The vertex with its free parameters at another point, if that is no worse on the block."""
    penalty = problem.penalty
    point = penalty.on_face_of(vertex.point, point)
    changes = problem.changes(block, point - vertex.point)
    # Beyond both planes, a target's size adds the same to both values, and would only drown their difference.
    before = np.clip(residuals(problem, block, vertex.point), -abs(changes), abs(changes))
    old, new = _check_loss(problem, block, np.array([before, before + changes]))
    is_worse = new + (penalty.value(point) - penalty.value(vertex.point)) > old
    return vertex if is_worse else vertex._replace(point=point)


def _check_loss(problem: LinearProblem, block: Block, residuals: np.ndarray) -> np.ndarray:
    left, right = slopes_of(problem)
    return np.maximum(left * residuals, right * residuals) @ block.weights / problem.weight

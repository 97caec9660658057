"""Absolute and quantile loss on the host. Of many rows, only those near the plane need solving.

After Portnoy and Koenker (1997): locate the plane from a sample and a few smoothed steps, lump the rows on
either side of a band into two, solve exactly, and check that no lumped row changed sides.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.linalg.quadratic import is_inside
from jaxreg.problem import Problem
from jaxreg.problem.sampling import sample
from jaxreg.problem.start import least_squares_point
from jaxreg.rows import Block, collect
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.device.band import vertex_there
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.locating import Drawn, Solve, balance_of, first_band, located
from jaxreg.solvers.host.smooth import minimise_smooth
from jaxreg.solvers.host.ties import Ties
from jaxreg.solvers.host.vertex import snapped
from jaxreg.solvers.interior_point import InteriorState, Vertex, interior_point
from jaxreg.solvers.newton import default_tolerance
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked

_BAND_CELLS = 2**23
_MOST_TRIED = 8


def minimise_kinked(
    problem: Problem, start: Start | None, tol: float, max_steps: int, whole: bool
) -> Solution:
    """The engine for absolute and quantile loss. With `whole` it uses all rows, and gives their slopes."""
    balance = balance_of(problem)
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
    drawn, rough, ties = located(problem, point, count, solve)
    found = _in_band(problem, drawn, rough, ties, solve)
    return found if isinstance(found, Solution) else _by_secants(problem, Start(found), max_steps)


def _zeroed(problem: Problem, block: Block, vertex: Vertex) -> Vertex:
    """A plane that is zero but for rounding must be exactly so, to meet the targets that are."""
    size = abs(vertex.point).sum()
    is_faint = 0 < size <= 1e-9 * abs(block.response).max() + 1e-70
    return _moved(problem, block, vertex, 0 * vertex.point) if is_faint else vertex


def _moved(problem: Problem, block: Block, vertex: Vertex, point: np.ndarray) -> Vertex:
    """The vertex at another point, if that is no worse on the block."""
    (left, right), penalty, design = (
        problem.loss.slopes or (0, 0),
        problem.penalty,
        problem.frame.design(block.x),
    )
    point = penalty.clip(np.where(is_inside(vertex.point, *penalty.kinks), point, vertex.point))
    moves = design @ (point - vertex.point)
    # Beyond both planes, a target's size adds the same to both values, and would only drown their difference.
    before = np.clip(design @ vertex.point - block.response, -abs(moves), abs(moves))
    old, new = (
        np.maximum(left * r, right * r) @ block.weights / problem.weight for r in (before, before + moves)
    )
    is_worse = new + (penalty.value(point) - penalty.value(vertex.point)) > old
    return vertex if is_worse else vertex._replace(point=point)


def _on_all_rows(problem: Problem, point: np.ndarray, solve: Solve) -> Solution:
    block, visits = collect(problem.rows), []

    def watch(state: InteriorState) -> None:
        visits.append(Visit(state.origin + state.trial, np.nan, state.imbalance))

    vertex = solve(problem, block, point, watch=watch)
    rest = Visit(vertex.point, np.nan, visits[-1].gradient if visits else np.nan * point)
    trail = stacked([Visit(point, np.nan, visits[0].gradient if visits else rest.gradient), *visits, rest])
    trail = trail._replace(value=_values(problem, block, trail.point))
    return replace(_solution(vertex, trail), slopes=vertex.slopes)


def _in_band(
    problem: Problem, drawn: Drawn, rough: np.ndarray, ties: Ties | None, solve: Solve
) -> Solution | np.ndarray:
    """The solution; or, where the band outgrows the memory for rows that are not at hand, a near point."""
    band, visits, count = first_band(problem, drawn, rough, ties)
    room = np.inf if problem.rows.plain else max(_BAND_CELLS / (problem.size + 2), 4 * count)
    while (block := band.gathered(room)) is not None:
        vertex = solve(problem, block, band.center)
        if band.ties:
            vertex = _moved(problem, block, vertex, band.ties.nearest(vertex.point))
        strays = band.ties and not band.ties.hold(vertex.point)
        aim = band.ties.nearest(vertex.point) if band.ties and strays else vertex.point
        # Too few rows let the plane run far. The sample shows that, and which rows would have stopped it.
        short = band.short_of(aim, drawn.block, drawn.costs, count)
        if band.ties and strays:
            # Either the lumps were too coarse to hold the plane, or the sample's ties are not the true ones.
            if len(band.ties.cuts) > 1:
                return _in_band(problem, drawn, rough, None, solve)
            finer = band.ties.cut(vertex.point - band.ties.point)
            band = replace(band, ties=finer, tried=(*band.tried, aim if short is None else short))
            continue
        if short is not None and len(band.tried) < _MOST_TRIED:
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


def _by_secants(problem: Problem, start: Start | None, max_steps: int) -> Solution:
    """The engine for any loss, which holds no rows. It takes many more steps, each of them a pass."""
    tol = default_tolerance(problem.penalty.l1)
    return snapped(problem, minimise_smooth(problem, start, tol, 20 * max_steps, Lookout()))


def _first_guess(problem: Problem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    point = least_squares_point(problem)
    point[problem.penalty.l1 + problem.penalty.l2 > 0] = 0
    return problem.penalty.clip(point)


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

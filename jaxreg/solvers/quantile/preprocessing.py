"""Absolute and quantile loss on the host. Of many rows, only those near the plane need solving.

After Portnoy and Koenker (1997): locate the plane from a sample and a few smoothed steps, lump the rows on
either side of a band into two, solve exactly, and check that no lumped row changed sides.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.start import least_squares_point
from jaxreg.rows import Block, collect
from jaxreg.solvers.base import Duality, Iterate, Solution, Start, Status, stacked
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.plan import BAND_CELLS, Algorithm, Plan, quantile_algorithm
from jaxreg.solvers.quantile.interior_point import InteriorState, Vertex, interior_point
from jaxreg.solvers.quantile.locating import Drawn, Solve, balance_of, first_band, located
from jaxreg.solvers.quantile.ties import Ties
from jaxreg.solvers.quantile.vertex import snapped

_MOST_TRIED = 8


def minimize_kinked(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """The engine for absolute and quantile loss."""
    algorithm, count = quantile_algorithm(problem, balance_of(problem))
    if algorithm is Algorithm.SMOOTHING:
        return _by_secants(problem, start, max_steps)
    found = _by_interior_point(
        problem, start.point if start else _first_guess(problem), count, tol, max_steps
    )
    return (
        found if found.plan.algorithm else replace(found, plan=Plan(algorithm=algorithm, sample_rows=count))
    )


def _by_interior_point(
    problem: LinearProblem, point: np.ndarray, count: int, tol: float, max_steps: int
) -> Solution:
    def solve(
        problem: LinearProblem, block: Block, point: np.ndarray, tol: float = tol, watch: Any = None
    ) -> Vertex:
        return _zeroed(problem, block, interior_point(problem, block, point, tol, max_steps, watch))

    if not count:
        return _on_all_rows(problem, point, solve)
    drawn, rough, ties = located(problem, point, count, solve)
    found = _in_band(problem, drawn, rough, ties, solve)
    return found if isinstance(found, Solution) else _by_secants(problem, Start(found), max_steps)


def _zeroed(problem: LinearProblem, block: Block, vertex: Vertex) -> Vertex:
    """A plane that is zero but for rounding must be exactly so, to meet the targets that are."""
    size = abs(vertex.point).sum()
    is_faint = 0 < size <= 1e-9 * abs(block.response).max() + 1e-70
    return _moved(problem, block, vertex, 0 * vertex.point) if is_faint else vertex


def _moved(problem: LinearProblem, block: Block, vertex: Vertex, point: np.ndarray) -> Vertex:
    """The vertex at another point, if that is no worse on the block."""
    (left, right), penalty, design = (
        problem.loss.slopes or (0, 0),
        problem.penalty,
        problem.scaling.matrix(block.x),
    )
    point = penalty.project(np.where(penalty.is_free(vertex.point), point, vertex.point))
    moves = design @ (point - vertex.point)
    # Beyond both planes, a target's size adds the same to both values, and would only drown their difference.
    before = np.clip(design @ vertex.point - block.response, -abs(moves), abs(moves))
    old, new = (
        np.maximum(left * r, right * r) @ block.weights / problem.weight for r in (before, before + moves)
    )
    is_worse = new + (penalty.value(point) - penalty.value(vertex.point)) > old
    return vertex if is_worse else vertex._replace(point=point)


def _on_all_rows(problem: LinearProblem, point: np.ndarray, solve: Solve) -> Solution:
    block, iterates = collect(problem.rows), []

    def watch(state: InteriorState) -> None:
        iterates.append(Iterate(state.origin + state.trial, np.nan, state.imbalance))

    vertex = solve(problem, block, point, watch=watch)
    rest = Iterate(vertex.point, np.nan, iterates[-1].gradient if iterates else np.nan * point)
    history = stacked(
        [Iterate(point, np.nan, iterates[0].gradient if iterates else rest.gradient), *iterates, rest]
    )
    history = history._replace(value=_values(problem, block, history.point))
    return replace(_solution(vertex, history), duality=Duality(float(vertex.gap), slopes=vertex.slopes))


def _in_band(
    problem: LinearProblem, drawn: Drawn, rough: np.ndarray, ties: Ties | None, solve: Solve
) -> Solution | np.ndarray:
    """The solution; or, where the band outgrows the memory for rows that are not at hand, a near point."""
    band, iterates, count = first_band(problem, drawn, rough, ties)
    room = np.inf if problem.rows.plain else max(BAND_CELLS / (problem.size + 2), 4 * count)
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
            history = stacked([*iterates, Iterate(vertex.point, value, 0 * rough)])
            return _solution(vertex._replace(gap=vertex.gap + excess), history)
        if crossed < max(len(block.y), 4 * count) and len(band.tried) < _MOST_TRIED:
            band = replace(band, tried=(*band.tried, vertex.point))
        elif not np.isfinite(band.limit):
            band = replace(band, ties=None, tried=())
        else:
            count *= 4
            limit = max(2 * band.limit, drawn.reach(problem, band.center, count, band.ties))
            band = replace(band, limit=limit, tried=())
    return band.center


def _by_secants(problem: LinearProblem, start: Start | None, max_steps: int) -> Solution:
    """The engine for any loss, which holds no rows. It takes many more steps, each of them a pass."""
    return snapped(problem, Newton(20 * max_steps).run(problem, start))


def _first_guess(problem: LinearProblem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    point = least_squares_point(problem)
    point[problem.penalty.threshold + problem.penalty.curvature > 0] = 0
    return problem.penalty.project(point)


def _values(problem: LinearProblem, block: Block, points: np.ndarray) -> np.ndarray:
    """The objective on a block, at each of some points."""
    left, right = problem.loss.slopes or (0, 0)
    residuals = points @ problem.scaling.matrix(block.x).T - block.response
    values = np.maximum(left * residuals, right * residuals) @ block.weights / problem.weight
    return values + problem.penalty.value(points)


def _solution(vertex: Vertex, history: Iterate) -> Solution:
    found = Solution(vertex.point, history.value[-1], history, duality=Duality(float(vertex.gap)))
    message = f"The interior point method stopped with a duality gap of {vertex.gap:.2g}; raise max_steps."
    return found if vertex.converged else found.failing(Status.STEP_LIMIT, message)

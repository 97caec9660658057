"""Absolute and quantile loss on the host. Of many rows, only those near the plane need solving.

After Portnoy and Koenker (1997): locate the plane from a sample and a few smoothed steps, lump the rows on
either side of a band into two, solve exactly, and check that no lumped row changed sides.
"""

from dataclasses import replace

import numpy as np

from jaxreg.problem import Problem
from jaxreg.problem.sampling import Sample, leverage, sample
from jaxreg.problem.start import least_squares_point
from jaxreg.rows import Block, collect
from jaxreg.rows.host import joined
from jaxreg.solvers.continuation import newton_method
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.smooth import minimise_smooth
from jaxreg.solvers.host.vertex import snapped
from jaxreg.solvers.interior_point import InteriorState, Vertex, interior_point
from jaxreg.solvers.newton import default_tolerance
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked

_BAND_CELLS = 2**23
_Split = tuple[list[Block], np.ndarray, int]


def minimise_kinked(
    problem: Problem, start: Start | None, tol: float, max_steps: int, whole: bool
) -> Solution:
    """The engine for absolute and quantile loss. With `whole` it uses all rows, and gives their slopes."""
    left, right = problem.loss.slopes or (0, 0)
    balance = -4 * left * right / (right - left) ** 2
    count = int(max(1000, 60 * problem.size, np.sqrt(problem.n_rows * problem.size) / 2) / balance**0.5)
    point = start.point if start else _first_guess(problem)
    if problem.columns.stays_sparse:
        return _by_secants(problem, start, max_steps)
    if whole or problem.n_rows < 5 * count:
        block, visits = collect(problem.rows), []

        def watch(state: InteriorState) -> None:
            visits.append(Visit(state.origin + state.trial, np.nan, state.imbalance))

        vertex = interior_point(problem, block, point, tol, max_steps, watch)
        rest = Visit(vertex.point, np.nan, visits[-1].gradient if visits else np.nan * point)
        trail = stacked(
            [Visit(point, np.nan, visits[0].gradient if visits else rest.gradient), *visits, rest]
        )
        trail = trail._replace(value=_values(problem, block, trail.point))
        return replace(_solution(vertex, trail), slopes=vertex.slopes)

    part = sample(problem, count)
    drawn = collect(part.problem.rows)
    rough = interior_point(part.problem, drawn, point, 1e-2, max_steps).point
    point, visits, wanted, limit = _smoothed(problem, part, drawn, rough, balance)
    distances = _distances(part, drawn, point)
    tried: list[np.ndarray] = []
    expected = wanted * problem.n_rows
    while True:
        # Rows that tie on the plane all fall in the band, and rows that are not in memory may be too many.
        room = max(_BAND_CELLS / (problem.size + 2), 4 * expected) if not problem.rows.plain else np.inf
        band = _band(problem, part, point, limit, tried, room)
        if band is None:
            return _by_secants(problem, Start(point), max_steps)
        vertex = interior_point(problem, band, point, tol, max_steps)
        excess, crossed = _crossings(problem, part, point, limit, tried, vertex.point)
        if not crossed or not np.isfinite(limit):
            value = _values(problem, band, vertex.point) + excess
            trail = stacked([*visits, Visit(vertex.point, value, 0 * point)])
            return _solution(vertex._replace(gap=vertex.gap + excess), trail)
        if crossed < len(band.y) and len(tried) < 4:
            tried.append(vertex.point)
        else:
            wanted, tried = 4 * wanted, []
            limit = max(2 * limit, np.quantile(distances, wanted)) if wanted < 0.9 else np.inf


def _by_secants(problem: Problem, start: Start | None, max_steps: int) -> Solution:
    """The engine for any loss, which holds no rows. It takes many more steps, each of them a pass."""
    tol = default_tolerance(problem.penalty.l1)
    return snapped(problem, minimise_smooth(problem, start, tol, 20 * max_steps, Lookout()))


def _first_guess(problem: Problem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    point = least_squares_point(problem)
    point[problem.penalty.l1 + problem.penalty.l2 > 0] = 0
    return problem.penalty.clip(point)


def _distances(part: Sample, drawn: Block, point: np.ndarray) -> np.ndarray:
    return np.abs(_residuals(part.problem, drawn, point))


def _smoothed(
    problem: Problem, part: Sample, drawn: Block, point: np.ndarray, balance: float
) -> tuple[np.ndarray, list[Visit], float, float]:
    """A few Newton steps on all rows, on narrowing secants; then the band's share of rows, and half-width."""
    share, visits = min(0.5, 2.5 * np.sqrt(balance * problem.size / len(drawn.y))), []
    width = max(np.quantile(_distances(part, drawn, point), share), 1e-9 * problem.magnitude(point), 1e-100)
    for _ in range(6):
        at = problem.evaluate(point, width)
        visits.append(Visit(point, at.value, at.gradient))
        move = newton_method(problem, 0).init(point, at, 10 * width).trial - point
        point = point + move
        # Smoothing over this share of rows leaves a random error in the plane, and a bias.
        wanted, bias = 6 * np.sqrt(problem.size * share / problem.n_rows), 0.1 * share**2 / balance
        if move @ problem.columns.metric @ move < width**2:
            if bias < wanted / 8:
                break
            share, width = share / 3.5, width / 3.5
    return point, visits, wanted, width * wanted / share


def _residuals(problem: Problem, block: Block, point: np.ndarray) -> np.ndarray:
    block, frame = problem.frame.prepared(block)
    return frame.predict(block, point) - block.y


def _sides(
    problem: Problem, part: Sample, block: Block, center: np.ndarray, limit: float, tried: list[np.ndarray]
) -> np.ndarray:
    """0 for the rows to solve on, and otherwise the sign of the residual at `center`."""
    residuals = _residuals(problem, block, center)
    if part.whitener is not None:
        limit = limit * np.sqrt(np.maximum(leverage(problem, block, part.whitener), 1))
    sides = (residuals > limit).astype(float) - (residuals < -limit)
    for point in tried:
        sides[sides * _residuals(problem, block, point) < 0] = 0
    return sides


def _band(
    problem: Problem, part: Sample, center: np.ndarray, limit: float, tried: list[np.ndarray], room: float
) -> Block | None:
    """The rows near the plane, unless they exceed `room`, and one mean row for either side.

    Their objective is nowhere above the true one.
    """

    def merge(a: _Split, b: _Split) -> _Split:
        return a[0] + b[0] if a[2] + b[2] <= room else [], a[1] + b[1], a[2] + b[2]

    def split(block: Block) -> _Split:
        sides = _sides(problem, part, block, center, limit, tried)
        shares = np.array([sides > 0, sides < 0]) * block.weights
        near, frame = problem.frame.prepared(block)
        totals = shares.sum(axis=1)
        sums = (shares @ near.x - np.outer(totals, frame.center)) * (problem.frame.scale / frame.scale)
        kept = block.take(np.flatnonzero(sides == 0))
        lumps = np.column_stack([sums, shares @ block.response, totals])
        return [Block(kept.x, kept.response, kept.weights)], lumps, len(kept.y)

    blocks, sums, count = problem.rows.reduce(split, merge=merge)
    if count > room:
        return None
    sums = sums[sums[:, -1] > 0]
    means = sums[:, :-1] / sums[:, -1:] + np.append(problem.frame.center, 0)
    return joined([*blocks, Block(means[:, :-1], means[:, -1], sums[:, -1])])


def _crossings(
    problem: Problem,
    part: Sample,
    center: np.ndarray,
    limit: float,
    tried: list[np.ndarray],
    point: np.ndarray,
) -> tuple[float, int]:
    """How much of the value at `point` the lumping hid, and how many lumped rows changed sides."""
    left, right = problem.loss.slopes or (0, 0)
    rounding = 1e-14 * problem.magnitude(point)

    def sums(block: Block) -> np.ndarray:
        near, frame = problem.frame.prepared(block._replace(offset=None))
        # Only a row whose prediction moved by the band's half-width can have crossed.
        block = block.take(np.flatnonzero(np.abs(frame.predict(near, point - center)) > limit))
        wrong = np.maximum(
            -_sides(problem, part, block, center, limit, tried) * _residuals(problem, block, point), 0
        )
        return np.array([(right - left) * (block.weights @ wrong), np.count_nonzero(wrong > rounding)])

    excess, crossed = problem.rows.reduce(sums)
    return excess / problem.weight, int(crossed)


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

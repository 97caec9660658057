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
from jaxreg.solvers.drivers import on_host
from jaxreg.solvers.interior_point import InteriorState, Vertex, interior_point
from jaxreg.solvers.skeleton import Solution, Start, Visit, stacked


def minimise_kinked(
    problem: Problem, start: Start | None, tol: float, max_steps: int, whole: bool
) -> Solution:
    """The engine for absolute and quantile loss. With `whole` it solves on all rows, and gives their slopes."""
    left, right = problem.loss.slopes or (0, 0)
    balance = -4 * left * right / (right - left) ** 2
    count = int(max(1000, 60 * problem.size, np.sqrt(problem.n_rows * problem.size) / 2) / balance**0.5)
    point = start.point if start else _first_guess(problem)
    if whole or problem.n_rows < 5 * count:
        block, visits = collect(problem.rows), []

        def watch(state: InteriorState) -> None:
            visits.append(Visit(point + state.trial, np.nan, state.imbalance))

        vertex = interior_point(problem, block, point, tol, max_steps, watch)
        rest = Visit(vertex.point, np.nan, visits[-1].gradient if visits else np.nan * point)
        trail = stacked(
            [Visit(point, np.nan, visits[0].gradient if visits else rest.gradient), *visits, rest]
        )
        residuals = trail.point @ problem.frame.design(block.x).T - block.response
        values = np.maximum(left * residuals, right * residuals) @ block.weights / problem.weight
        trail = trail._replace(value=values + problem.penalty.value(trail.point))
        return replace(_solution(vertex, trail), slopes=vertex.slopes)

    part = sample(problem, count)
    drawn = collect(part.problem.rows)
    rough = interior_point(part.problem, drawn, point, 1e-2, max_steps).point
    point, visits, share = _smoothed(problem, rough, _distances(part, drawn, rough), balance)
    distances, tried = _distances(part, drawn, point), []
    # The plane is now known to about this share of the rows, and the band is several times as wide.
    wanted = 6 * np.sqrt(problem.size * share / problem.n_rows)
    limit = np.quantile(distances, share) * wanted / share
    while True:
        band = _band(problem, part, point, limit, tried)
        vertex = interior_point(problem, band, point, tol, max_steps)
        value, excess, crossed = _verdict(problem, part, point, limit, tried, vertex.point)
        if not crossed or not np.isfinite(limit):
            trail = stacked([*visits, Visit(vertex.point, value, 0 * point)])
            return _solution(vertex._replace(gap=vertex.gap + excess), trail)
        if crossed < len(band.y) and len(tried) < 4:
            tried.append(vertex.point)
        else:
            wanted, tried = 4 * wanted, []
            limit = max(2 * limit, np.quantile(distances, wanted)) if wanted < 0.9 else np.inf


def _first_guess(problem: Problem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    point = least_squares_point(problem)
    point[problem.penalty.l1 + problem.penalty.l2 > 0] = 0
    return problem.penalty.clip(point)


def _distances(part: Sample, drawn: Block, point: np.ndarray) -> np.ndarray:
    return np.abs(_residuals(part.problem, drawn, point))


def _smoothed(
    problem: Problem, point: np.ndarray, distances: np.ndarray, balance: float
) -> tuple[np.ndarray, list[Visit], float]:
    """A few Newton steps on all rows, on secants that cover a small share of them."""
    share = min(0.5, 2.5 * np.sqrt(balance * problem.size / len(distances)))
    width = max(np.quantile(distances, share), 1e-9 * problem.magnitude(point), 1e-100)
    method = replace(newton_method(problem, np.sqrt(problem.size / problem.n_rows)), width=width)
    at = problem.evaluate(point, width)
    visits = [Visit(point, at.value, at.gradient)]
    state = on_host(
        method,
        lambda trial: problem.evaluate(trial, width),
        method.init(point, at, 100 * width),
        8,
        lambda state: visits.append(Visit(state.point, state.at.value, state.at.gradient)),
    )
    return state.point, visits, share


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


def _band(problem: Problem, part: Sample, center: np.ndarray, limit: float, tried: list[np.ndarray]) -> Block:
    """The rows near the plane, and one mean row for either side. Its objective is nowhere above the true one."""

    def split(block: Block) -> tuple[list[Block], np.ndarray]:
        sides = _sides(problem, part, block, center, limit, tried)
        shares = np.array([sides > 0, sides < 0]) * block.weights
        near, frame = problem.frame.prepared(block)
        totals = shares.sum(axis=1)
        sums = shares @ near.x - np.outer(totals, frame.center)
        kept = block.take(np.flatnonzero(sides == 0))
        response = shares @ (block.response - problem.columns.response_center)
        return [Block(kept.x, kept.response, kept.weights)], np.column_stack([sums, response, totals])

    blocks, sums = problem.rows.reduce(split, merge=lambda a, b: (a[0] + b[0], a[1] + b[1]))
    sums = sums[sums[:, -1] > 0]
    means = sums[:, :-1] / sums[:, -1:] + np.append(problem.frame.center, problem.columns.response_center)
    return joined([*blocks, Block(means[:, :-1], means[:, -1], sums[:, -1])])


def _verdict(
    problem: Problem,
    part: Sample,
    center: np.ndarray,
    limit: float,
    tried: list[np.ndarray],
    point: np.ndarray,
) -> tuple[float, float, int]:
    """The true value at `point`, what lumping hid of it, and how many lumped rows changed sides."""
    left, right = problem.loss.slopes or (0, 0)
    rounding = 1e-14 * problem.magnitude(point)

    def sums(block: Block) -> np.ndarray:
        residuals, weights = _residuals(problem, block, point), block.weights
        wrong = np.maximum(-_sides(problem, part, block, center, limit, tried) * residuals, 0)
        value = weights @ np.maximum(left * residuals, right * residuals)
        return np.array([value, (right - left) * (weights @ wrong), np.count_nonzero(wrong > rounding)])

    value, excess, crossed = problem.rows.reduce(sums)
    return value / problem.weight + problem.penalty.value(point), excess / problem.weight, int(crossed)


def _solution(vertex: Vertex, trail: Visit) -> Solution:
    failure = f"The interior point method stopped with a duality gap of {vertex.gap:.2g}; raise max_steps."
    return Solution(
        vertex.point, trail.value[-1], trail, None if vertex.converged else failure, gap=float(vertex.gap)
    )

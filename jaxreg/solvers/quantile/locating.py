"""Where a quantile's plane roughly lies, and how wide a band around it must be to hold the exact one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.subsample import Sample, sample
from jaxreg.rows import Block, collect
from jaxreg.solvers.base import Iterate
from jaxreg.solvers.newton_step import newton_method
from jaxreg.solvers.quantile.globs import Band
from jaxreg.solvers.quantile.interior_point import Vertex
from jaxreg.solvers.quantile.ties import Ties, distinct, on_plane, residuals

_AMPLE_CELLS = 2**19  # Solving on so many takes about as long as one pass over a short stream.
Solve = Callable[..., Vertex]
"""`solve(problem, block, start, tol)`, of which the last may be left out."""


class Drawn(NamedTuple):
    """A sample's distinct rows."""

    block: Block
    costs: np.ndarray
    """For how many of all distinct rows each one stands: only for itself, if it was drawn twice."""
    whitener: np.ndarray | None

    @classmethod
    def of(cls, problem: LinearProblem, part: Sample) -> "Drawn":
        block, copies = distinct(collect(part.problem.rows))
        return cls(block, np.where(copies > 1, 1, problem.n_rows / copies.sum()), part.whitener)

    @property
    def repeats(self) -> bool:
        return bool(np.mean(self.costs == 1) > 0.02)

    def distances(self, problem: LinearProblem, point: np.ndarray) -> np.ndarray:
        return abs(residuals(problem, self.block, point))

    def reach(self, problem: LinearProblem, point: np.ndarray, count: float, ties: Ties | None) -> float:
        """The widest band around a plane with about this many distinct rows, apart from lumped ties."""
        distances, costs = self.distances(problem, point), self.costs
        costs = costs if ties is None else costs * ~on_plane(problem, self.block, ties.point)
        order = np.argsort(distances)
        beyond = np.searchsorted(np.cumsum(costs[order]), count)
        # The next distance may be that of very many rows.
        return 0.999 * np.append(distances[order], np.inf)[beyond]


def located(
    problem: LinearProblem, point: np.ndarray, count: int, solve: Solve
) -> tuple[Drawn, np.ndarray, Ties | None]:
    """A sample of `count` rows or more, its plane, and the ties on that."""
    ready = problem.rows.sample
    ample = min(8 * count, problem.n_rows // 5) if ready is None else min(32 * count, len(ready.y))
    # Passes are dear on a stream, so its sample is larger.
    part = sample(problem, max(count, ample // 4) if problem.rows.streamed else count)
    drawn = Drawn.of(problem, part)
    point = solve(part.problem, drawn.block, point, 1e-2).point
    is_long = problem.rows.streamed or problem.n_rows > 15 * count
    if not (is_long and _may_tie(part.problem, drawn, point, solve)):
        return drawn, point, None
    # Ties hold the plane only against a pull that is less than their share, sampling error included.
    part = sample(problem, max(count, ample))
    drawn = Drawn.of(problem, part)
    vertex = solve(part.problem, drawn.block, point)
    is_dear = drawn.costs @ on_plane(problem, drawn.block, vertex.point) > _spare(problem)
    return drawn, vertex.point, Ties.of(problem, drawn.block, vertex) if is_dear else None


def _may_tie(problem: LinearProblem, drawn: Drawn, rough: np.ndarray, solve: Solve) -> bool:
    """Whether a sample hints at ties or repeats. It is solved exactly only if cheaper signs fail."""
    block, distances = drawn.block, drawn.distances(problem, rough)
    commonest = np.bincount(np.unique(block.y, return_inverse=True)[1], block.weights).max()
    is_discrete = commonest > 0.02 * block.weights.sum()
    is_level = problem.scaling.predict(block, rough).std() < distances.mean() / 2
    if is_discrete and (is_level or drawn.repeats):
        return True
    is_crowded = np.quantile(distances, 0.1) < 0.04 * distances.mean() + 1e-13 * problem.magnitude(rough)
    if not (is_discrete or is_crowded):
        return False
    return on_plane(problem, block, solve(problem, block, rough).point).sum() > 2 * problem.size


def first_band(
    problem: LinearProblem, drawn: Drawn, rough: np.ndarray, ties: Ties | None
) -> tuple[Band, list[Iterate], float]:
    """The band that should hold the solution, the steps that led to it, and about how many rows it has."""
    spare, repeats = _spare(problem), drawn.repeats
    if repeats and drawn.costs.sum() < 4 * spare:
        return Band(problem, rough, np.inf, repeats=True), [], spare
    center, iterates, count, limit = rough, list[Iterate](), 0.0, 0.0
    if ties is None or ties.free.size:
        center, iterates, count, limit = _smoothed(problem, drawn, rough, ties)
    if problem.rows.streamed or repeats or ties is not None:
        count, limit = max(count, spare), max(limit, drawn.reach(problem, center, spare, ties))
    limit = max(limit, 1e-12 * problem.magnitude(center), 1e-100)
    return Band(problem, center, limit, drawn.whitener, repeats, ties), iterates, count


def _smoothed(
    problem: LinearProblem, drawn: Drawn, point: np.ndarray, ties: Ties | None
) -> tuple[np.ndarray, list[Iterate], float, float]:
    """A few Newton steps on all rows, on narrowing secants; then the band's rows, and its half-width."""
    balance, distances, iterates = balance_of(problem), drawn.distances(problem, point), []
    n_drawn = max(len(distances), problem.n_rows / drawn.costs.max())
    share = min(0.5, 2.5 * np.sqrt(balance * problem.size / n_drawn))
    floor = max(1e-13 * problem.magnitude(point), 1e-100)
    width = np.quantile(distances[distances > floor], share) if distances.max() > floor else floor
    # Secants would lift the plane off its ties, so the steps keep to the directions that those leave free.
    stiffness = 0 if ties is None else 1e8 * ties.design.T @ ties.design / len(ties.design)
    for _ in range(6):
        at = problem.evaluate(point, width)
        iterates.append(Iterate(point, at.value, at.gradient))
        at = at._replace(hessian=at.hessian + stiffness * at.curvature)
        move = newton_method(problem, 0).init(point, at, 10 * width).trial - point
        point = point + move if ties is None else ties.nearest(point + move)
        # Smoothing over this share of rows leaves a random error in the plane, and a bias.
        wanted, bias = 6 * np.sqrt(problem.size * share / problem.n_rows), 0.1 * share**2 / balance
        if move @ problem.columns.metric @ move < width**2:
            if bias < wanted / 8:
                break
            share, width = share / 3.5, width / 3.5
    return point, iterates, wanted * problem.n_rows, width * wanted / share


def _spare(problem: LinearProblem) -> float:
    """How many rows may as well be solved on, since that costs less than another pass."""
    return max(_AMPLE_CELLS / problem.size, 30 * problem.size) / (1 if problem.rows.streamed else 16)


def balance_of(problem: LinearProblem) -> float:
    """1 for the median, and near 0 for an extreme quantile, which few rows decide."""
    left, right = problem.loss.slopes or (0, 0)
    return -4 * left * right / (right - left) ** 2

"""Absolute or quantile loss on one block of rows, stated as a sum of kinks and solved to a vertex."""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array, epsilon, namespace, select, while_loop
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.rows import Block
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.plan import is_well_conditioned
from jaxreg.solvers.quantile.crossover import crossover
from jaxreg.solvers.quantile.frisch_newton import FrischNewton
from jaxreg.solvers.quantile.penalty_kinks import PenaltyKinks

GAP_MARGIN = 100
"""The vertex may have this many times the gap that the interior point was held to."""
_FEASIBILITY_MARGIN = 10
# A run is repeated if it ends with residuals so much smaller, unless its gap is below this share of them.
_MUCH_FINER, _FINE_ENOUGH = 10, 1e-9
_LEAST_UNIT = 1e-4  # As a share of the predictions.
_MOST_RUNS = 25
_TIED, _PERFECT_FIT = 100, 1e6  # In rounding units: the residual of a row on the plane, and a typical one.
_RADIUS = 100  # In typical predictions.
_WILD = 1e3  # In typical residuals.


class Vertex(NamedTuple):
    """The method's answer and its certificate."""

    point: Array
    gap: Array
    status: Array
    slopes: Array
    """The data rows' weighted slopes, which balance the penalty's."""
    gradient: Array
    """The loss's, under those slopes."""
    steps: Array

    @property
    def converged(self) -> Array:
        return self.status == CONVERGED


def interior_point(
    problem: LinearProblem, block: Block, start: Array, tol: Array, max_steps: int, watch: Watch | None = None
) -> Vertex:
    """Minimise the problem's objective on the block, whose weights count as parts of the problem's.

    Precision is relative to the residuals at the start. Where wild targets made those far larger than the
    residuals at the end, the method runs again from there.
    """
    xp, design = namespace(start), problem.scaling.matrix(block.x)

    def run(carry: tuple[Vertex, Array, Array]) -> tuple[Vertex, Array, Array]:
        last, _, n_runs = carry
        point = _with_best_intercept(problem, block, design, last.point)
        typical, unit = _residual_sizes(problem, block.response - design @ point, point)
        vertex = _solve(problem, block, design, point, (typical, unit), tol, max_steps, watch)
        _, new_unit = _residual_sizes(problem, block.response - design @ vertex.point, vertex.point)
        new_unit = xp.maximum(new_unit, _LEAST_UNIT * problem.magnitude(vertex.point))
        is_kept = vertex.converged | (n_runs == 0)
        is_coarse = tol * unit > xp.maximum(_MUCH_FINER * tol, _FINE_ENOUGH) * new_unit
        # A point that is exactly zero would otherwise be chased to ever smaller sizes.
        is_coarse &= (typical <= unit) | (n_runs < 2)
        kept = select(is_kept, vertex, last)._replace(steps=last.steps + vertex.steps)
        return kept, is_kept & is_coarse, n_runs + 1

    nothing = Vertex(start, 0 * start.sum(), xp.asarray(RUNNING), 0 * block.y, 0 * start, xp.zeros((), int))
    first = nothing, xp.asarray(True), xp.asarray(0)
    return while_loop(lambda carry: carry[1] & (carry[2] < _MOST_RUNS), run, first)[0]


def slopes_of(problem: LinearProblem) -> tuple[Array, Array]:
    """The loss's, to the left and the right of its kink."""
    assert problem.loss.slopes is not None
    return problem.loss.slopes


def _with_best_intercept(problem: LinearProblem, block: Block, design: Array, point: Array) -> Array:
    """It is a weighted quantile of what the coefficients leave."""
    if not problem.scaling.intercept:
        return point
    xp, (left, right) = namespace(point), slopes_of(problem)
    rest = block.response - design[:, 1:] @ point[1:]
    order = xp.argsort(rest)
    running = xp.cumsum(block.weights[order])
    level = rest[order[xp.argmax(running >= running[-1] * left / (left - right))]]
    return xp.concatenate([level[None], point[1:]])


def _residual_sizes(problem: LinearProblem, residuals: Array, point: Array) -> tuple[Array, Array]:
    """The median size of those that exceed rounding, and the size that precision is relative to."""
    xp, penalty, size = namespace(point), problem.penalty, problem.magnitude(point)
    sizes, floor = xp.sort(abs(residuals)), _rounding(size)
    n_tied = xp.sum(sizes <= _TIED * floor)
    typical = sizes[xp.minimum((n_tied + len(sizes)) // 2, len(sizes) - 1)]
    # Where most rows tie, the others may all be wild.
    unit = xp.where((2 * n_tied > len(sizes)) & (size > 0), xp.minimum(typical, size), typical)
    # Where the plane passes through every row, the penalty is all that is left to lower.
    excess = xp.maximum(penalty.value(point) - penalty.value(penalty.rest), 0)
    floor += excess * (typical < _PERFECT_FIT * floor)
    return typical + floor, unit + floor


def _rounding(size: Array) -> Array:
    """Of a prediction of this size. Its floor can still be squared twice."""
    return epsilon(size) * size + namespace(size).finfo(size.dtype).tiny ** 0.25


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
    xp, n_rows, (typical, unit), (left, right) = namespace(start), len(block.y), sizes, slopes_of(problem)
    shortfalls, steepness = block.response - design @ start, block.weights / problem.weight * (right - left)
    kinks = PenaltyKinks.of(problem, right - left)
    normals = xp.concatenate([design.T * steepness[None], kinks.directions * kinks.steepness[None]], axis=1)
    method = FrischNewton(
        np.ascontiguousarray(normals) if xp is np else normals,
        xp.concatenate([shortfalls * steepness, (kinks.places - start @ kinks.directions) * kinks.steepness]),
        xp.concatenate([xp.full(n_rows, left / (right - left), start.dtype), kinks.left]),
        problem.penalty.curvature,
        start,
        wanted_gap=tol * unit * (right - left),
        radius=_RADIUS * (typical + problem.magnitude(start)),
    )
    # Too small a barrier jams the method, while too large a one costs only a step or two.
    barrier = xp.mean(steepness * xp.minimum(abs(shortfalls) + typical, _WILD * typical))
    is_dependent = xp is np and problem.constrained and problem.columns.whitener is None
    state = method.run(barrier, max_steps, watch, is_dependent and not is_well_conditioned(problem))

    move, active, has_walked = crossover(method, state, unit)
    vertex = kinks.exactly_on(active[n_rows:], start + move)
    interior = problem.penalty.project(start + state.trial)
    vertex_gap, interior_gap = method.gap(vertex - start, state), method.gap(interior - start, state)
    # A distant minimum has its own rounding, but that must not excuse a point that has run away.
    size = xp.minimum(problem.magnitude(interior), typical * epsilon(start) ** -0.6)
    rounding = ROUNDING_UNITS * _rounding(xp.maximum(size, problem.magnitude(start))) * problem.size**0.5
    is_no_worse = vertex_gap <= interior_gap + method.wanted_gap + rounding
    gap = select(is_no_worse, vertex_gap, interior_gap)
    is_feasible = method.is_feasible(state.gradient / _FEASIBILITY_MARGIN)
    is_optimal = is_feasible & (gap <= GAP_MARGIN * method.wanted_gap + rounding)
    status = xp.where(is_optimal, CONVERGED, xp.where(state.status == RUNNING, RUNNING, STALLED))
    slopes = (method.left + state.duals[0])[:n_rows] * steepness
    point = select(is_no_worse | has_walked, vertex, interior)
    return Vertex(point, gap, status, slopes, slopes @ design, state.count)

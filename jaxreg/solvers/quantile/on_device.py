"""Absolute and quantile loss as one program on the devices: the plan of `host/band.py`, in fixed shapes.

Its band is a fixed number of rows, those nearest the plane on each device. Only they and a sample travel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.devices import least, leverages, packed, residuals
from jaxreg.objectives.subsample import Sample
from jaxreg.rows import Block
from jaxreg.rows.mesh import AXIS, MeshRows, gathered, launch
from jaxreg.solvers.base import Iterate, stacked
from jaxreg.solvers.newton_step import newton_method
from jaxreg.solvers.quantile.interior_point import Vertex, interior_point

_SMOOTHED_STEPS, _ROUNDS = 8, 5


class _Round(NamedTuple):
    vertex: Vertex
    value: Array
    crossed: Array
    """How many lumped rows changed sides."""
    claims: Array
    """Each row's place in the queue for the band: below 1 once a plane has passed it, and least if far."""
    count: Array


def vertex_on_device(
    problem: LinearProblem, part: Sample, start: np.ndarray, balance: float, tol: float, max_steps: int
) -> tuple[Vertex, Iterate, bool]:
    """The last vertex, the trail to it, and whether it is that of all rows. Many ties can prevent that."""
    size, n_rows = problem.size, problem.n_rows
    share = last = min(0.5, 2.5 * np.sqrt(balance * size / part.problem.n_rows))
    # Smoothing over a share of the rows leaves a random error in the plane, and a bias, which must be less.
    while 0.1 * last**2 / balance > (error := np.sqrt(size * last / n_rows)) * 0.75:
        last /= 3.5
    sample, whole = packed(part.problem), packed(problem)
    rows = whole["rows"]
    room = min(-(-int(max(10 * error * n_rows, 20 * size, 1000)) // rows.mesh.size), len(rows.arrays[1]))
    numbers = (start, share, last / share, tol, max_steps)
    iterates, count, end = launch(_search, whole, sample, part.whitener, *numbers, constants=(room,))
    history = [Iterate(*(rows[:count] for rows in iterates)), Iterate(end.vertex.point, end.value, 0 * start)]
    return end.vertex, stacked(history), not end.crossed


def _search(
    room: int,
    whole: dict[str, Any],
    sample: dict[str, Any],
    whitener: Array | None,
    start: Array,
    share: Array,
    narrowing: Array,
    tol: Array,
    max_steps: Array,
) -> tuple[Iterate, Array, _Round]:
    problem, rows, scaling = LinearProblem(**whole), whole["rows"], whole["columns"].scaling
    drawn = gathered(Block(*sample["rows"].arrays))
    rough = interior_point(LinearProblem(**sample), drawn, start, 1e-2, max_steps).point
    distances, present = abs(scaling.matrix(drawn.x) @ rough - drawn.response), drawn.weights > 0
    width = least(distances, lambda near: (near & present).sum() >= share * present.sum())
    width = jnp.maximum(width, 1e-9 * problem.magnitude(rough) + 1e-100)
    center, iterates, count = _smoothed(problem, rough, width, narrowing * width)

    weights, first = rows.weights, residuals(rows, scaling, center)
    sides, (left, right) = jnp.where(first > 0, 1.0, -1.0), problem.loss.slopes or (0, 0)
    # The plane is less certain at a row that lies far from the others.
    doubt = 1 if whitener is None else jnp.sqrt(jnp.maximum(leverages(rows, scaling, whitener), 1))
    close = _first(abs(first) / doubt, weights > 0, room - room // 4)

    def solve(last: _Round) -> _Round:
        near = close | _first(last.claims, (weights > 0) & ~close, room // 4)
        vertex = interior_point(problem, _band(problem, rows, near, sides, room), center, tol, max_steps)
        misses = residuals(rows, scaling, vertex.point)
        wrong = jnp.where((weights > 0) & ~near, jnp.maximum(-sides * misses, 0), 0)
        values, crossed = (
            jnp.maximum(left * misses, right * misses),
            wrong > 1e-14 * problem.magnitude(center),
        )
        value, excess, crossed = jax.lax.psum((weights @ values, weights @ wrong, crossed.sum()), AXIS)
        return _Round(
            vertex._replace(gap=vertex.gap + (right - left) * excess / problem.weight, slopes=None),
            value / problem.weight + problem.penalty.value(vertex.point),
            crossed,
            jnp.where(wrong > 0, width / (width + wrong), last.claims),
            last.count + 1,
        )

    zero, none = jnp.zeros(()), jnp.zeros((), int)
    # Until rows cross, the spare room goes to the distant ones, without which a rare column would be adrift.
    claims = 1 + (abs(first) / width if whitener is None else 1 / doubt)
    before = _Round(Vertex(center, zero, zero > 0, None), zero, none + 1, claims, none)
    end = jax.lax.while_loop(lambda last: (last.crossed > 0) & (last.count < _ROUNDS), solve, before)
    return iterates, count, end._replace(claims=None)


def _smoothed(
    problem: LinearProblem, start: Array, widest: Array, narrowest: Array
) -> tuple[Array, Iterate, Array]:
    """A few Newton steps on all rows, on narrowing secants: where they end, their visits and their number."""

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, iterates, count, width = state
        at = problem.evaluate(point, width)
        move = newton_method(problem, 0).init(point, at, 10 * width).trial - point
        visit = Iterate(point, at.value, at.gradient)
        iterates = jax.tree.map(lambda rows, row: rows.at[count].set(row), iterates, visit)
        settled = move @ problem.columns.metric @ move < width**2
        return point + move, iterates, count + 1, jnp.where(settled, width / 3.5, width)

    points = jnp.zeros((_SMOOTHED_STEPS, len(start)))
    return jax.lax.while_loop(
        lambda state: (state[2] < _SMOOTHED_STEPS) & (state[3] > narrowest / 2),
        step,
        (start, Iterate(points, points[:, 0], points), 0, widest),
    )[:3]


def _first(keys: Array, among: Array, count: int) -> Array:
    """Which rows, `count` at most, have the least keys. Ties at the limit fill the room that others leave."""
    limit = least(keys, lambda chosen: (chosen & among).sum() > count)
    below, tied = among & (keys < limit), among & (keys == limit)
    return below | (tied & (jnp.cumsum(tied) <= count - below.sum()))


def _band(problem: LinearProblem, rows: MeshRows, near: Array, sides: Array, room: int) -> Block:
    """The `near` rows, and one mean row for either side. Their objective is nowhere above the true one."""
    chosen = jnp.searchsorted(jnp.cumsum(near), jnp.arange(room), side="right")
    kept = gathered(rows.take(chosen, rows.weights.at[chosen].get(mode="fill", fill_value=0)))

    def sums(block: Block) -> Array:
        lumps = jax.lax.dynamic_slice_in_dim(sides * ~near, block.first, len(block.y))
        centred, shares = (
            block.x - problem.scaling.center[None],
            [block.weights * (lumps == s) for s in (1, -1)],
        )
        return jnp.stack([jnp.hstack([one @ centred, one @ block.response, one.sum()]) for one in shares])

    totals = rows.reduce(sums)
    means, weight = totals[:, :-1] / totals[:, -1:], totals[:, -1]
    x = jnp.where(weight[:, None] > 0, means[:, :-1] + problem.scaling.center[None], kept.x[:1])
    y = jnp.where(weight > 0, means[:, -1], kept.response[0])
    return Block(jnp.vstack([kept.x, x]), jnp.append(kept.response, y), jnp.append(kept.weights, weight))

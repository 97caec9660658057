"""What a problem needs of rows that lie on devices, each in one program that leaves the rows there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.design.standardization import Standardization
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, Rows
from jaxreg.rows.median import halves
from jaxreg.rows.mesh import AXIS, MeshRows, across_devices, gathered, launch
from jaxreg.rows.shards import DeviceVector, ShardedRows, Shards

_SAMPLE_SHARE, _SAMPLE_CELLS = 32, 2**25  # One row in so many, up to so many cells.
_GOLDEN = (5**0.5 - 1) / 2
_UNCENTERED_CELLS = 2**22  # Below this, centring costs next to nothing.
_MOST_SQUARED_MEAN = 16  # In variances: the uncentred sums then lose about a digit.


class _Geometry(NamedTuple):
    """What a solver's steps read of `Columns`."""

    scaling: Standardization
    metric: np.ndarray
    spreads: np.ndarray
    statistics: SufficientStatistics
    weight: float
    response_spread: float


def packed(problem: LinearProblem) -> dict[str, Any]:
    """The problem as an argument of `launch`. There, `LinearProblem(**it)` has the rows of the mesh."""
    columns = problem.columns
    statistics = columns.statistics._replace(moments=None)  # type: ignore[arg-type]
    geometry = _Geometry(
        columns.scaling, columns.metric, columns.spreads, statistics, columns.weight, columns.response_spread
    )
    own = {name: getattr(problem, name) for name in LinearProblem.__dataclass_fields__}
    return own | {"rows": _mesh_rows(problem), "columns": geometry, "parent": None}


def _mesh_rows(problem: LinearProblem) -> MeshRows:
    assert isinstance(problem.rows, ShardedRows)
    return problem.rows.on_device


def uncentered_statistics(
    rows: Rows, block_statistics: Callable[..., SufficientStatistics], *args: Any
) -> SufficientStatistics | None:
    """The first pass as one bare `x.T @ x`, which copies nothing. None where it would lose over a digit."""
    if not isinstance(rows, ShardedRows) or rows.n_rows * rows.n_columns < _UNCENTERED_CELLS:
        return None
    x, _, weight, _ = rows.on_device.arrays
    if x.dtype != np.float64 or len(x) != rows.n_rows or weight is not None or rows.on_device.transforms:
        return None
    statistics = launch(_uncentered, rows.on_device, args, constants=(block_statistics,))
    moments = statistics.moments
    is_accurate = np.all(moments.weight * moments.shift**2 <= _MOST_SQUARED_MEAN * moments.squares)
    return statistics if is_accurate else None


def _uncentered(
    block_statistics: Callable[..., SufficientStatistics], rows: MeshRows, args: Any
) -> SufficientStatistics:
    x, *vectors = jax.tree.map(lambda array: array.astype(np.float64), rows.arrays)
    # The response's sums are those of a block without columns.
    block = Block(x[:, :0], *vectors)
    statistics = block_statistics(block, *args)
    own, sums = statistics.moments, x.sum(axis=0)
    mean, response = sums / len(x), block.response - own.origin[0] - own.shift[0]
    scatter = x.T @ x - sums[:, None] * mean[None]
    moments = own._replace(
        origin=jnp.append(jnp.zeros_like(mean), own.origin),
        shift=jnp.append(mean, own.shift),
        squares=jnp.append(scatter.diagonal(), own.squares),
        cross=response @ x - response.sum() * mean,
        scatter=scatter,
    )
    return across_devices(statistics._replace(moments=moments), True, SufficientStatistics.merge)


def draw(problem: LinearProblem, count: int, whitener: np.ndarray | None) -> ShardedRows:
    """At least `count` rows, reweighted to stand for all: evenly, or with a `whitener` half by leverage."""
    rows = _mesh_rows(problem)
    # A device is not much slower on many rows than on few, and a better start saves passes over all.
    count = max(count, min(problem.n_rows // _SAMPLE_SHARE, _SAMPLE_CELLS // problem.size))
    each = -(-count // rows.mesh.size)
    x, *vectors = launch(_sample, rows, problem.scaling, whitener, constants=(each,), kept=True)
    return ShardedRows(Block(Shards(x, len(x)), *jax.tree.map(DeviceVector, vectors)))


def probe(problem: LinearProblem, count: int) -> Block:
    """On the host, about `count` evenly spaced rows and those with the extreme targets, weighted."""
    rows = _mesh_rows(problem)
    block = Block(*launch(_probe, rows, constants=(-(-count // rows.mesh.size),)))
    return block.take(np.flatnonzero(block.weights))


def _sample(count: int, rows: MeshRows, scaling: Standardization, whitener: Array | None) -> tuple:
    chances = rows.weights > 0
    if whitener is not None:
        leverages = rows.each(lambda block: ((scaling.matrix(block.x) @ whitener) ** 2).mean(axis=1))
        chances = rows.weights * (1 + leverages)
    return rows.take(*_stratified(count, chances, rows.weights))[:4]


def _probe(count: int, rows: MeshRows) -> tuple:
    y, present = rows.arrays[1].astype(np.float64), rows.weights > 0
    ends = jnp.stack([jnp.where(present, y, np.inf).argmin(), jnp.where(present, y, -np.inf).argmax()])
    spaced, weights = _stratified(count, present, rows.weights)
    return gathered(rows.take(jnp.append(spaced, ends), jnp.append(weights, rows.weights[ends])))[:4]


def _stratified(count: int, chances: Array, weights: Array) -> tuple[Array, Array]:
    """One row from each of `count` stretches of equal chance, which suits sorted data, and their weights."""
    running = jnp.cumsum(chances, dtype=np.float64)
    # Multiples of the golden ratio place the rows within their stretches, in step with no period.
    stretch, places = running[-1] / count, jnp.arange(count) + jnp.arange(1, count + 1) * _GOLDEN % 1
    chosen = jnp.minimum(jnp.searchsorted(running, places * stretch, side="right"), len(running) - 1)
    return chosen, jnp.where(chances[chosen] > 0, weights[chosen] * stretch / chances[chosen], 0)


def median_residual(problem: LinearProblem, point: np.ndarray) -> float:
    """The weighted median of `|r|`. Integer weights give the median of repeated rows."""
    return float(launch(_median, _mesh_rows(problem), problem.scaling, point, problem.weight))


def _median(rows: MeshRows, scaling: Standardization, point: Array, weight: Array) -> Array:
    """By bisection on the floats' bits, which keep their order. Its 63 reads cost far less than a sort."""
    bits = abs(rows.each(lambda block: scaling.predict(block, point) - block.y)).view(np.int64)

    def quantile(wanted: Array) -> Array:
        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + (high - low) // 2
            is_enough = jax.lax.psum(jnp.where(bits <= middle, rows.weights, 0).sum(), AXIS) >= wanted
            return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

        ends = tuple(np.array([0, np.inf]).view(np.int64))
        return jax.lax.fori_loop(0, 63, halve, ends)[1].view(np.float64)

    return jax.lax.map(quantile, halves(weight)).mean()

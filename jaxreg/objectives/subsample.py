"""A small random sample that stands in for all rows, rare and extreme ones included."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives import devices
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, HostRows, collect, traceable
from jaxreg.rows.shards import ShardedRows

_ENOUGH_AT_HAND = 0.8  # A stream's own sample serves if it has this share of the rows wanted.
_RARE_VARIANCE = 0.08  # That of a class with under 9% of the rows.
_FLOOR = 1e-9  # It keeps the factor of dependent columns finite.
_FAITHFUL = 0.45, 1.8  # The range of a sample's variance in any direction, as a share of all rows'.


class Sample(NamedTuple):
    problem: LinearProblem
    """The same problem, in the same coordinates, on the sampled rows."""
    correction: np.ndarray
    """`C' H C` carries a Hessian on the sample to the geometry of all rows."""
    whitener: np.ndarray | None
    """Where rows had to be drawn by leverage, the matrix that measures it."""


def draw(problem: LinearProblem, count: int, whitener: np.ndarray | None = None) -> Block:
    """About `count` rows, reweighted to stand for all: evenly, or with a `whitener` half by leverage.

    Where one of two classes is rare, its rows make up half.
    """
    rows, n_rows, ready = problem.rows, problem.n_rows, problem.rows.sample
    if whitener is None and ready is not None and len(ready.y) >= _ENOUGH_AT_HAND * min(count, n_rows):
        rows, n_rows = HostRows(ready), len(ready.y)
    mean = problem.columns.statistics.target_sum / problem.weight
    is_rare = problem.loss.is_binary and 0 < mean * (1 - mean) < _RARE_VARIANCE
    has_rare_class = is_rare and rows is problem.rows

    def pick(block: Block) -> Block:
        size = len(block.y)
        random = np.random.default_rng(block.first)
        if whitener is None and not has_rare_class:
            # One row from each of equal stretches, which also suits sorted data.
            edges = np.linspace(0, size, min(-(-size * count // n_rows), size) + 1).astype(int)
            return block.take(edges[:-1] + (random.random(len(edges) - 1) * np.diff(edges)).astype(int))
        importance = 1.0 if whitener is None else (1 + leverage(problem, block, whitener)) / 2
        if has_rare_class:
            importance = (importance + (block.y - mean) ** 2 / (mean * (1 - mean))) / 2
        chances = np.minimum(count * importance * block.weights / problem.weight, 1)
        chosen = np.flatnonzero(random.random(size) < chances)
        return block._replace(weight=block.weights / chances).take(chosen)

    return collect(rows, pick)


def leverage(problem: LinearProblem, block: Block, whitener: np.ndarray) -> np.ndarray:
    """How far each row lies from the others, scaled to a mean of about 1."""
    white = problem.columns.scaling.matrix(block.x) @ whitener
    return np.einsum("ij,ij->i", white, white) / len(whitener)


@traceable
def _weight_and_gram(block: Block, scaling: Standardization) -> tuple[np.ndarray, np.ndarray]:
    return block.weights.sum(), scaling.design(block.x).gram(block.weights)


def sample(problem: LinearProblem, count: int) -> Sample:
    """An even sample if its Gram matrix is close to that of all rows, and otherwise one drawn by leverage."""
    floor = _FLOOR * np.eye(len(problem.columns.metric))
    root = cholesky(problem.columns.metric + floor)
    inverse = triangular_inverse(root)
    for whitener in (None, inverse):
        rows: ShardedRows | HostRows
        if isinstance(problem.rows, ShardedRows):
            rows = devices.draw(problem, count, whitener)
        else:
            rows = HostRows(draw(problem, count, whitener))
        weight, gram = rows.reduce(_weight_and_gram, problem.columns.scaling)
        gram = gram / weight + floor
        ratios = np.linalg.eigvalsh(inverse.T @ gram @ inverse)
        if ratios[0] > _FAITHFUL[0] and ratios[-1] < _FAITHFUL[1]:
            break
    if problem.loss.has_layout:
        correction = np.eye(problem.size)  # It would mix columns that only some predictors have.
    else:
        correction = problem.block_diagonal(triangular_inverse(cholesky(gram)) @ root)
    return Sample(replace(problem, rows=rows, n_rows=rows.n_rows, weight=weight), correction, whitener)


def sampling_error(problem: LinearProblem, part: LinearProblem, point: np.ndarray) -> np.ndarray:
    """Most of the error in the gradient on a sample, for a loss with a link: a control variate.

    Its slopes are nearly linear in prediction and target, and the first pass has that part's exact sum.
    """
    scaling, columns = problem.scaling, problem.columns
    if problem.loss.family.link is None or not (scaling.intercept and columns.full):
        return 0 * point
    # A device would take longer to send its sample than to read all rows again.
    if isinstance(part.rows, ShardedRows):
        return 0 * point
    block = collect(part.rows)
    fitted, shares = problem.changes(block, np.append(0, point[1:])), block.weights
    slopes = problem.loss.slopes_at(point[0] + fitted + (block.y - block.response), block.y)
    known = np.array([np.ones(len(fitted)), fitted, block.response - columns.response_center])
    line = np.linalg.lstsq((known * shares) @ known.T, known @ (shares * slopes))[0]
    # At far rows the slopes level off while the line goes on, which would add more error than it removes.
    leverages = shares * np.square(scaling.standardized(block.x)).sum(axis=1)
    if not leverages @ (slopes - line @ known) ** 2 < 0.5 * leverages @ slopes**2:
        return 0 * point
    exact = columns.metric @ np.append(line[0], line[1] * point[1:]) + line[2] * np.append(0, columns.cross)
    return scaling.design(block.x).rmatvec(shares * (line @ known)) / part.weight - exact

"""Where a solver starts when the user does not say, and how far predictions are likely to move."""

import numpy as np

from jaxreg.backend import Array, Scalar, namespace
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.losses.derivatives import off_kinks
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import devices
from jaxreg.objectives.base import Evaluation, Objective
from jaxreg.objectives.linear import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.rows import Block, HostRows, TracedRows, collect, sparse_safe
from jaxreg.rows.shards import ShardedRows

_PROBE_ROWS = 100
_OFF_THE_MEDIAN = 1 / 73  # No round share: at a row's own target, a loss's curvature may be infinite.
# Beside the targets' spread, the lengths of a row's Newton step that are believed.
_NEWTON_RANGE = 1e-6, 100
_ZERO_SIZE = 1e-30


def starts(problem: LinearProblem, constant: bool = False) -> Array:
    """Candidate starts, one per row, best first. With `constant`, only models that predict one value."""
    if isinstance(problem.loss, VectorLoss):
        return _origin(problem, problem.loss)[None]
    columns, family = problem.columns, problem.loss.family
    if problem.loss.is_squared:
        return _constants(problem, columns.response_center[None])
    xp, statistics = namespace(columns.spreads), columns.statistics
    mean, offset = statistics.target_sum / columns.weight, 0
    if problem.scaling.intercept:
        offset = xp.where(statistics.offset_squares > 0, mean - columns.response_center, 0)
    if family.link is not None:
        level = family.link(mean) - offset
        return _constants(problem, xp.stack([xp.where(xp.isfinite(level), level, 0), 0 * mean]))

    # Nothing says how a prediction relates to the target, so try the usual links on a few rows.
    probe = _probe(problem)
    levels = [xp.median(probe.response), mean - offset, 0 * mean]
    if problem.loss.is_custom:
        deviation = xp.median(abs(probe.response - levels[0]))
        levels[0] += _OFF_THE_MEDIAN * xp.where(deviation > 0, deviation, columns.response_spread / 10)
        links = (xp.log(abs(mean)), xp.log(abs(mean / (1 - mean))), 1 / mean)
        levels += [level - offset for level in links]
        levels += [0 * mean + 1, 0 * mean - 1]
    points = _constants(problem, xp.nan_to_num(xp.stack(levels), posinf=0, neginf=0))
    if not constant and columns.full:
        points = xp.concatenate([points, problem.penalty.project(least_squares_point(problem))[None]])
    return _best_first(problem, probe, points)


def _best_first(problem: LinearProblem, probe: Block, points: Array) -> Array:
    xp = namespace(points)
    predictions = points @ problem.scaling.matrix(probe.x).T + (probe.y - probe.response)[None]
    values = problem.loss.derivatives(off_kinks(predictions.ravel(), 0), xp.tile(probe.y, len(points)))[0]
    means = values.reshape(len(points), -1) @ probe.weights / probe.weights.sum()
    objectives = means + problem.penalty.value(points)
    return points[xp.argsort(xp.where(xp.isfinite(objectives), objectives, xp.inf))]


def least_squares_point(problem: LinearProblem) -> Array:
    """The unpenalised least-squares fit, roughly."""
    columns = problem.columns
    xp, coef = namespace(columns.spreads), _regress(problem, columns.cross)
    return xp.concatenate([columns.response_center[None], coef]) if columns.intercept else coef


def trust_radius(problem: Objective, at: Evaluation) -> Scalar:
    """A typical distance from a row's prediction to its best one, in the prediction's units."""
    xp, spread = namespace(at.gradient), problem.response_spread
    spread = xp.where(spread > 0, spread, xp.where(at.size > _ZERO_SIZE, at.size, 1))
    newton = at.slope / at.curvature
    # A row on a point of infinite curvature makes Newton's length meaningless.
    shortest, longest = _NEWTON_RANGE
    usable = (newton > shortest * xp.minimum(spread, 1)) & (newton < longest * xp.maximum(spread, 1))
    return xp.where(usable, newton, spread)


def extent(problem: LinearProblem) -> float:
    """A size that no ordinary prediction far exceeds."""
    statistics = problem.columns.statistics
    return 1 + max(-statistics.lowest, statistics.highest) + problem.offset_size


def _origin(problem: LinearProblem, loss: VectorLoss) -> Array:
    """The point whose intercepts are the loss's own origin."""
    xp, rest = namespace(problem.penalty.low), problem.penalty.rest
    if isinstance(problem, RaggedProblem):
        levels = loss.origin / problem.scaling.units
        return np.where(problem.layout.is_coef, rest, levels[problem.layout.owners])
    if loss.origin is None or not problem.scaling.intercept:
        return rest
    is_intercept = xp.arange(problem.width) == 0
    return xp.where(is_intercept[None], loss.origin[:, None], problem.shaped(rest)).ravel()


def _constants(problem: LinearProblem, levels: Array) -> Array:
    """The points that come nearest to predicting each level for every row."""
    columns = problem.columns
    xp, moments = namespace(levels), columns.statistics.moments
    if columns.intercept:
        one = (xp.arange(problem.size) == 0).astype(levels.dtype)
    elif columns.full and not problem.loss.is_squared:
        one = _regress(problem, (moments.origin + moments.shift)[:-1] / problem.scaling.scale)
    else:
        one = xp.zeros(problem.size, levels.dtype)
    return problem.penalty.project(levels[:, None] * one[None])


def _regress(problem: LinearProblem, cross: Array) -> Array:
    xp, gram = namespace(cross), problem.columns.gram
    ridge = xp.finfo(gram.dtype).eps ** 0.6  # Enough for dependent columns, in float32 too.
    return cholesky_solve(cholesky(gram + ridge * xp.eye(len(gram), dtype=gram.dtype)), cross)


def _probe(problem: LinearProblem) -> Block:
    if isinstance(problem.rows, TracedRows):
        return problem.rows.data
    if isinstance(problem.rows, ShardedRows):
        return devices.probe(problem, _PROBE_ROWS)
    rows = problem.rows if problem.rows.sample is None else HostRows(problem.rows.sample)
    stride = -(-(rows.n_rows or problem.n_rows) // _PROBE_ROWS)

    @sparse_safe
    def pick(block: Block) -> Block:
        # Evenly spaced rows, and the extreme targets, without which a rare event would go unseen.
        spaced = np.arange(0, len(block.y), stride)
        few = block.take(np.append(spaced, [block.y.argmin(), block.y.argmax()]))
        return few._replace(weight=few.weights * np.append(np.full(len(spaced), stride), [1, 1]))

    return collect(rows, pick)

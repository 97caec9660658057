"""From checked rows and the user's keywords to a problem."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.backend import select
from jaxreg.design.statistics import SufficientStatistics, block_statistics
from jaxreg.fitting.linear.predictors import settled_for
from jaxreg.fitting.linear.smooth_strengths import check_smooths, rows_for, smoothed, start_of
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss, as_loss
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.devices import uncentered_statistics
from jaxreg.objectives.ragged import problem_class
from jaxreg.objectives.rereading import checked
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty
from jaxreg.rows import Block, Rows, placed, sparse_safe, traceable
from jaxreg.solvers.base import Start
from jaxreg.solvers.plan import wants_gram


def set_up(data: Data, loss: Any, penalty: Penalty | None, bounds: Any, intercept: bool) -> LinearProblem:
    """Read the rows once, check them, and state the objective."""
    loss, names = as_loss(loss), data.encoder.names
    check_smooths(data, loss, penalty, bounds)
    if loss.is_estimated:  # Another fit's estimate is a given number to this one.
        loss = replace(loss, is_estimated=False)
    if isinstance(loss, VectorLoss):
        loss = settled_for(loss, data)
    rows = placed(rows_for(data, loss), data.device)
    full = wants_gram(rows, loss, as_penalty(penalty), bounds)
    statistics = _checked_statistics(rows, data, loss, full)
    rows = checked(rows, statistics) if rows.streamed else rows
    # Under a layout the columns are a union, and the layout says which predictors have an intercept.
    columns = Columns(rows, bool(intercept) or loss.has_layout, full, statistics)
    problem = problem_class(loss).of(columns, loss, penalty, bounds, data.naming)
    if bounds is not None:
        low, high = problem.penalty.low, problem.penalty.high
        for j in np.flatnonzero(~(low <= high) | (low == np.inf) | (high == -np.inf))[:1]:
            name = names[problem.places[j] - problem.columns.intercept]
            raise ValueError(f"bounds leave no value for {name!r}; low must not exceed high.")
    return smoothed(problem, data)


def starting(problem: LinearProblem, start: Any) -> Start | None:
    """The user's start, which follows `params`, in the problem's coordinates."""
    if start is None:
        return start_of(problem)
    params = arrays.numbers("start", start).astype(np.float64)
    shape = problem.shaped(problem.penalty.low).shape
    if problem.loss.is_vector and not (params.shape == shape and np.isfinite(params).all()):
        raise ValueError(
            f"start must hold finite numbers in the shape of params, {shape}, not {params.shape}."
        )
    params = np.ravel(params)
    if len(params) != problem.size or not np.isfinite(params).all():
        layout = "the intercept, then one per column" if problem.scaling.intercept else "one per column"
        raise ValueError(f"start must hold {problem.size} finite numbers ({layout}), not {start!r}.")
    return Start(problem.penalty.project(problem.per_predictor(problem.scaling).to_inner(params)))


def _checked_statistics(rows: Rows, data: Data, loss: Loss, full: bool) -> SufficientStatistics:
    """The first pass. Its sums show whether a value is bad, and only then is the value sought."""

    @sparse_safe
    def at_once(block: Block) -> SufficientStatistics:
        statistics = _statistics(block, loss, full)
        if not _is_sound(statistics):
            data.check_targets(block, loss)
            data.check_block(block)
        return statistics

    if rows.streamed:
        return rows.reduce(at_once, merge=SufficientStatistics.merge)
    quick = uncentered_statistics(rows, _statistics, loss, full) if full else None
    statistics = quick or rows.reduce(_statistics, loss, full, merge=SufficientStatistics.merge)
    if not _is_sound(statistics):
        rows.reduce(sparse_safe(lambda block: data.check_targets(block, loss)))
        data.check_finite()
    return statistics


@traceable
def _statistics(block: Block, loss: Loss, full: bool) -> SufficientStatistics:
    """With NaN as the sum of targets if the loss does not accept one."""
    statistics, targets = block_statistics(block, full), loss.family.targets
    if targets is None:
        return statistics
    return statistics._replace(
        target_sum=select(targets.accepts(block.y).all(), statistics.target_sum, np.nan)
    )


def _is_sound(statistics: SufficientStatistics) -> bool:
    return math.isfinite(statistics.moments.squares.sum() + statistics.target_sum)

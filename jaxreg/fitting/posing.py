"""From checked rows and the user's keywords to a problem."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from jaxreg import progress
from jaxreg.backend import select
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss, as_loss
from jaxreg.penalties import Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.problem.columns import Survey, block_survey, refuse_if_too_wide
from jaxreg.problem.devices import uncentred_survey
from jaxreg.problem.rereading import checked
from jaxreg.rows import Block, Rows, placed, portable, thrifty
from jaxreg.rows.threads import one_blas_thread
from jaxreg.runtime import own_settings
from jaxreg.solvers.skeleton import Start


@contextmanager
def working(n_columns: int = 0, show: bool | None = None) -> Iterator[None]:
    """The surroundings of host work: float64, a progress bar, and no noise from trials that overflow."""
    # Below this size, BLAS's threads would only spin on the cores that the blocks need.
    threads: Any = one_blas_thread() if n_columns <= 1000 else nullcontext()
    with own_settings(), np.errstate(all="ignore"), progress.showing(show), threads:
        yield


def pose(data: Data, loss: Any, penalty: Penalty | None, bounds: Any, intercept: bool) -> Problem:
    """Read the rows once, check them, and state the objective."""
    loss, names = as_loss(loss), data.encoder.names
    rows = placed(data.rows, data.device)
    full = _wants_gram(rows, loss, penalty, bounds)
    survey = _checked_survey(rows, data, loss, full)
    rows = checked(rows, survey) if rows.streamed else rows
    problem = Problem.of(Columns(rows, bool(intercept), full, survey), loss, penalty, bounds)
    if bounds is not None:
        _, _, low, high = problem.penalty
        for j in np.flatnonzero(~(low <= high) | (low == np.inf) | (high == -np.inf))[:1]:
            raise ValueError(f"bounds leave no value for {names[j - intercept]!r}; low must not exceed high.")
    return problem


def starting(problem: Problem, start: Any) -> Start | None:
    """The user's start, which follows `params`, in the problem's coordinates."""
    if start is None:
        return None
    params = np.ravel(arrays.numbers("start", start)).astype(np.float64)
    if len(params) != problem.size or not np.isfinite(params).all():
        layout = "the intercept, then one per column" if problem.frame.intercept else "one per column"
        raise ValueError(f"start must hold {problem.size} finite numbers ({layout}), not {start!r}.")
    return Start(problem.penalty.clip(problem.frame.from_user(params)))


def _wants_gram(rows: Rows, loss: Loss, penalty: Any, bounds: Any) -> bool:
    """Whether the first pass forms the Gram matrix. A fit that needs too large a matrix is refused."""
    l1, l2 = (penalty.l1, penalty.l2) if isinstance(penalty, Penalty) else (None, None)
    width, length = rows.n_columns, rows.n_rows or np.inf
    if l1 is not None and np.any(l1):
        # A working set takes many passes, and copies its columns where they are plain.
        few = rows.plain or (rows.sparse and length < 100 * width)
        return width <= min(500 if few else 3000, max(length, 100))
    is_ridge = l2 is not None and np.all(l2) and (bounds is None or loss.family.smooth) and not loss.slopes
    if rows.sparse and is_ridge and width > min(3000, max(length, 500)):
        return False
    if bounds is None or width <= length:
        refuse_if_too_wide(int(min(width, length)))
    return width <= max(length, 100)


def _checked_survey(rows: Rows, data: Data, loss: Loss, full: bool) -> Survey:
    """The first pass. Its sums show whether a value is bad, and only then is the value sought."""

    @thrifty
    def at_once(block: Block) -> Survey:
        survey = _survey(block, loss, full)
        if not _is_sound(survey):
            data.check_targets(block, loss)
            data.check_block(block)
        return survey

    if rows.streamed:
        return rows.reduce(at_once, merge=Survey.merge)
    quick = uncentred_survey(rows, _survey, loss, full) if full else None
    survey = quick or rows.reduce(_survey, loss, full, merge=Survey.merge)
    if not _is_sound(survey):
        rows.reduce(thrifty(lambda block: data.check_targets(block, loss)))
        data.check_finite()
    return survey


@portable
def _survey(block: Block, loss: Loss, full: bool) -> Survey:
    """With NaN as the sum of targets if the loss does not accept one."""
    survey, targets = block_survey(block, full), loss.family.targets
    if targets is None:
        return survey
    return survey._replace(target_sum=select(targets.accepts(block.y).all(), survey.target_sum, np.nan))


def _is_sound(survey: Survey) -> bool:
    return math.isfinite(survey.moments.squares.sum() + survey.target_sum)

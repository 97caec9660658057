"""From checked rows and the user's keywords to a problem."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

from jaxreg import progress
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss, as_loss
from jaxreg.penalties import Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.problem.columns import Survey, block_survey, refuse_if_too_wide
from jaxreg.rows import Block
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers.skeleton import Start


@contextmanager
def working(n_columns: int = 0, show: bool | None = None) -> Iterator[None]:
    """The surroundings of host work: float64, a progress bar, and no noise from trials that overflow."""
    # Below this size, BLAS's threads would only spin on the cores that the blocks need.
    threads: Any = one_blas_thread() if n_columns <= 1000 else nullcontext()
    with jax.enable_x64(True), np.errstate(all="ignore"), progress.showing(show), threads:
        yield


def pose(data: Data, loss: Any, penalty: Penalty | None, bounds: Any, intercept: bool) -> Problem:
    """Read the rows once, check them, and state the objective."""
    loss, rows, names = as_loss(loss), data.rows, data.encoder.names
    sparse = isinstance(penalty, Penalty) and penalty.l1 is not None and bool(np.any(penalty.l1))
    full = rows.n_columns <= (500 if sparse else np.inf) and rows.n_columns <= max(rows.n_rows or np.inf, 100)
    if not sparse and bounds is None:
        refuse_if_too_wide(int(min(rows.n_columns, rows.n_rows or np.inf)))
    survey = rows.reduce(_checked_survey, loss, full, merge=Survey.merge)
    if not np.isfinite(survey.moments.squares.sum()):
        data.check_finite()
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


def _checked_survey(block: Block, loss: Loss, full: bool) -> Survey:
    arrays.check_targets(block, loss)
    return block_survey(block, full)

"""`fit`: a linear model with any loss."""

import warnings
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.errors import RankWarning, listed
from jaxreg.fitting.history import warn_if_failed
from jaxreg.fitting.posing import pose, starting, working
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import Data, read
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem
from jaxreg.solvers.host.minimum import Minimum, find_minimum
from jaxreg.solvers.skeleton import Start


def fit(
    X: Any,
    y: Any,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    solver: Any = None,
    start: Any = None,
    weights: Any = None,
    offset: Any = None,
    bounds: tuple[Any, Any] | None = None,
    intercept: bool = True,
    progress: bool | None = None,
) -> Fit:
    """Minimise the weighted mean of `loss(intercept + X @ coef + offset, y)`, plus `penalty(coef)`.

    Args:
        X: One row per case; a vector is one column. It is never changed, and seldom copied.
        y: One target per row.
        loss: From `jaxreg.losses`, or any JAX function `loss(prediction, target)` of one row.
        penalty: From `jaxreg.penalties`.
        solver: From `jaxreg.solvers`, or an optax optimiser. By default, an exact one that suits the loss.
        start: The first parameters: the intercept, where there is one, then the coefficients.
        weights: One per row, zero or more. An integer weight acts as repeating the row.
        offset: A known part of each prediction.
        bounds: `(low, high)` for the coefficients; each is None, a number, or one per coefficient.
        intercept: Whether to fit a constant term.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    Raises:
        NoMinimumError: The objective falls for ever, as on separated classes.

    >>> fit([[1, 0], [2, 1], [3, 0], [4, 1]], [3, 8, 7, 12]).params
    array([1., 2., 3.])
    """
    data = read(X, y, weights, offset)
    with working(data.rows.n_columns, progress):
        problem = pose(data, loss, penalty, bounds, intercept)
        return fit_problem(data, problem, solver, starting(problem, start))


def fit_problem(data: Data, problem: Problem, solver: Any, start: Start | None) -> Fit:
    """Solve a posed problem, and warn of what the user should know. Call it inside `working`."""
    minimum = find_minimum(problem, solver, start, data.encoder.names)
    warn_if_failed(minimum.solution)
    if len(minimum.dependent):
        warnings.warn(_rank_message(minimum, data.encoder.names), RankWarning, stacklevel=3)
    return Fit.of(minimum, data)


def _rank_message(minimum: Minimum, names: tuple[str, ...]) -> str:
    columns, among = minimum.problem.columns, minimum.dependent
    constant = among[columns.spreads[among] <= columns.noise[among] * np.sqrt(len(names))]
    message = f"Column{'s' * (len(among) > 1)} {listed([names[j] for j in among])} "
    message += "are linearly dependent" if len(among) > 1 else "is constant"
    if len(names) + columns.intercept > columns.n_rows:
        message += f" (there are only {columns.n_rows} rows)"
    message += ", so many coefficient vectors fit equally well; this is the shortest."
    if columns.intercept and np.any(columns.frame.center[constant] != 0):
        return f"{message} A constant column repeats the intercept: drop it, or pass intercept=False."
    return f"{message} Drop a column, or add a penalty such as penalties.l2(1e-3)."

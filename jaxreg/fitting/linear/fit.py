"""`fit`: a linear model with any loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.features.basis import Conversion
from jaxreg.fitting.linear.absorbed import fit_absorbed
from jaxreg.fitting.linear.layouts import needs_layout
from jaxreg.fitting.linear.many import asks_for_many, fit_many
from jaxreg.fitting.linear.monomials import in_ridge_basis, refitted_in_working_basis
from jaxreg.fitting.linear.predictors import targets_of
from jaxreg.fitting.linear.setup import set_up, starting
from jaxreg.fitting.notices import blaming_given_rows, warn_if_failed, warn_of_dependence
from jaxreg.fitting.results.distributional_fit import DistributionalFit
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.fitting.results.vector_fit import VectorFit
from jaxreg.inputs.absorbed import has_bar
from jaxreg.inputs.data import Data, read
from jaxreg.objectives import LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level, with_constraints
from jaxreg.rows.processes import is_distributed
from jaxreg.rows.workspace import working
from jaxreg.solvers.base import Start
from jaxreg.solvers.pipeline import Minimum, find_minimum


def fit(
    X: Any,
    y: Any,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    features: Any = None,
    solver: Any = None,
    start: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    device: Any = None,
    distributed: bool = True,
    progress: bool | None = None,
) -> Fit | Any:
    """Minimise the weighted mean of `loss(intercept + X @ coef + offset, y)`, plus `penalty(coef)`.

    Args:
        X: An array, a sparse matrix or a frame with one row per case; a vector is one column. It is never
            changed, and seldom copied. Or a formula, such as `"y ~ a + log(b)"`. Factors after a bar, as in
            `"y ~ a | firm + year"`, are absorbed, which gives an `AbsorbedFit`. A loss of several predictors
            also takes a list with a formula for each, such as `["y ~ a + b", "~ 1"]`.
        y: One target per row, or after a formula the frame. With a frame, `y`, `weights`,
            `frequencies` and `offset` may each be the name of a column.
        loss: From `jaxreg.losses`, or any JAX function `loss(prediction, target)` of one row.
        penalty: From `jaxreg.penalties`. Under one strength for all, every level of a category has a
            coefficient.
        features: From `jaxreg.features`. The fit remembers them, so `predict` takes raw inputs.
        solver: From `jaxreg.solvers`, or an optax optimiser. By default, an exact one that suits the loss.
        start: The first parameters: the intercept, where there is one, then the coefficients.
        weights: One per row, zero or more: precisions, sampling weights or exposures. Their scale is free.
        frequencies: How many identical cases each row stands for. Every result is that of the repeated rows.
        offset: A known part of each prediction.
        bounds: `(low, high)` for the coefficients; each is None, a number, or one per coefficient.
            Or, as in SciPy, a list with a pair for each coefficient; or a dict of pairs by column or term.
        constraints: A list from `jaxreg.constraints`.
        intercept: Whether to fit a constant term. A formula's `- 1` also removes it.
        missing: "raise", or "drop" to leave out rows with a missing value and list them in `fit.dropped`.
        device: "cpu", "gpu", a JAX device, or a list of them to share the rows. By default a `jax.Array` is
            fitted where it lies, and host data on the host.
        distributed: Under `jax.distributed`, whether to fit the rows of all processes, which must then all
            make this call. With False, only this one's.
        progress: Whether to show a progress bar; by default on long work in a terminal or notebook.

    Returns:
        A `Fit`. A `y` of two or more columns, or a list of losses, gives `Fits`, one for each; a loss of a
        vector, such as `losses.multinomial`, gives a `VectorFit`; a list of formulas, or an ordinal, Tobit,
        Weibull or zero-inflated loss, gives a `DistributionalFit`.

    Raises:
        NoMinimumError: The objective falls for ever, as on separated classes.

    >>> fit([[1, 0], [2, 1], [3, 0], [4, 1]], [3, 8, 7, 12]).params
    array([1., 2., 3.])
    """
    if has_bar(X) and targets_of(loss) == "one":
        per_row = {"weights": weights, "frequencies": frequencies, "offset": offset}
        unserved = {
            "penalty": penalty,
            "bounds": bounds,
            "constraints": constraints or None,
            "solver": solver,
            "start": start,
            "device": device,
            "distributed": (distributed and is_distributed()) or None,
        }
        return fit_absorbed(
            X, y, per_row, unserved, loss=loss, features=features, missing=missing, progress=progress
        )
    penalty = with_constraints(penalty, constraints)
    reading: dict[str, Any] = {"weights": weights, "frequencies": frequencies, "offset": offset}
    reading |= {"intercept": intercept, "features": features, "missing": missing, "device": device}
    reading["every_level"] = wants_every_level(penalty, bounds)
    solving: dict[str, Any] = {"penalty": penalty, "solver": solver, "start": start, "bounds": bounds}
    solving["progress"] = progress
    if distributed and is_distributed():
        from jaxreg.fitting.linear.batches import fit_across_processes  # It stands on this module.

        return fit_across_processes(X, y, reading, loss=loss, **solving)
    if asks_for_many(X, y, loss):
        return fit_many(partial(fit_data, **solving), X, y, loss, reading)
    return fit_data(read(X, y, **reading, targets=targets_of(loss)), loss=loss, **solving)


def fit_data(
    data: Data,
    *,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    solver: Any = None,
    start: Any = None,
    bounds: Any = None,
    progress: bool | None = None,
    set_up: Callable[..., LinearProblem] = set_up,
) -> Fit:
    """`fit`, for rows that have been read."""
    with working(data.rows.n_columns, progress, data.rows.n_rows):
        data, problem, first = prepared(data, loss, penalty, bounds, [solver], start, set_up)
        with blaming_given_rows(data):
            minimum = find_minimum(problem, solver, first, data.encoder.names)
        return _result(*refitted_in_working_basis(data, problem, minimum))


def prepared(
    data: Data,
    loss: Any,
    penalty: Any,
    bounds: Any,
    solvers: list[Any],
    start: Any,
    set_up: Callable[..., LinearProblem] = set_up,
) -> tuple[Data, LinearProblem, Start | None]:
    """The data, problem and start, with polynomials in a well-conditioned basis where the solvers allow."""
    if needs_layout(loss, data.encoder):
        problem = set_up(data, loss, penalty, bounds, data.intercept)
        return data, problem, start_in(data, problem, start)
    if data.encoder.expansion is not None and all(any_basis_will_do(penalty, bounds, one) for one in solvers):
        data = data.conditioned()
    problem = set_up(data, loss, penalty, bounds, data.intercept)
    if all(any_basis_will_do(None, bounds, one) for one in solvers):
        data, problem = in_ridge_basis(data, problem)
    return data, problem, start_in(data, problem, start)


def start_in(data: Data, problem: LinearProblem, start: Any) -> Start | None:
    """From parameters as the user sees them, the point of a problem that `prepared` has made."""
    start = start if problem.loss.has_layout else data.padded(start)
    first = starting(problem, start)
    if start is not None and data.encoder.expansion is not None and data.encoder.is_conditioned:
        params = problem.shaped(np.ravel(start).astype(np.float64))
        first = starting(problem, Conversion(data.encoder.expansion, data.intercept).to_inner(params))
    return first


def fit_problem(data: Data, problem: LinearProblem, solver: Any, start: Start | None) -> Fit:
    """Solve a problem that is set up, and warn of what the user should know. Call it inside `working`."""
    return _result(data, find_minimum(problem, solver, start, data.encoder.names))


def _result(data: Data, minimum: Minimum) -> Fit:
    warn_if_failed(minimum.solution)
    result = result_class(minimum.problem.loss).of(minimum, data)
    if result.dependent:
        warn_of_dependence(minimum.problem.columns, minimum.dependent, result.dependent)
    return result


def result_class(loss: losses.Loss) -> Any:
    if loss.has_layout:
        return DistributionalFit
    return VectorFit if loss.is_vector else Fit


def any_basis_will_do(penalty: Any, bounds: Any, solver: Any) -> bool:
    """Whether nothing that the user asked for refers to the coefficients themselves."""
    unbounded = bounds is None or (isinstance(bounds, tuple | list) and all(end is None for end in bounds))
    return as_penalty(penalty).is_zero and unbounded and getattr(solver, "rescales", True)

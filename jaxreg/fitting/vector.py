"""`fit` for a loss that takes a vector of predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg.errors import NoMinimumError, listed
from jaxreg.fitting.classes import VectorFit
from jaxreg.fitting.estimability import beyond_coding, fitted_encoder
from jaxreg.fitting.history import History
from jaxreg.fitting.many import has_columns
from jaxreg.fitting.notices import warn_if_failed, warn_of_dependence
from jaxreg.fitting.posing import pose, working
from jaxreg.fitting.vector_errors import VectorErrors
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data, read
from jaxreg.penalties import Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.solvers import Newton
from jaxreg.solvers.choice import as_solver
from jaxreg.solvers.host.escape import EscapeError
from jaxreg.solvers.host.minimum import shortest
from jaxreg.solvers.host.vector import refuse_large_hessian, vector_minimum
from jaxreg.vector_losses import VectorLoss

_MOST_PARAMETERS = 50_000_000


def fit_vector(
    X: Any,
    y: Any,
    *,
    loss: VectorLoss,
    penalty: Penalty | None = None,
    solver: Any = None,
    start: Any = None,
    bounds: Any = None,
    progress: bool | None = None,
    **keywords: Any,
) -> VectorFit:
    """`keywords` are those of `read`."""
    if keywords.get("offset") is not None:
        raise ValueError(f"{loss} loss takes no offset.")
    several = has_columns(X, y)
    counted = loss.size is None or loss.is_multinomial
    data = read(X, y, **keywords, targets="many" if several else "labels" if counted else "one")
    count, names = len(data.classes or ()) if counted else loss.size or 0, data.encoder.names
    solver = Newton() if solver is None else as_solver(solver)
    with working(data.rows.n_columns, progress):
        linear = _posed(data, count, penalty, bounds)
        targets, frame = _targets(data, loss, counted and not several), linear.frame
        usual = _usual_start(data, linear, loss, targets, count)
        first = usual if start is None else frame.from_user(_checked_start(data.padded(start), usual.shape))
        try:
            solution, solved = vector_minimum(
                linear, targets, loss.settled(count, targets, np.float64), solver, first
            )
        except EscapeError as escape:
            raise _no_minimum(escape.direction, frame.intercept, names) from None
        rows, dependent = zip(*(shortest(linear, solution, row) for row in solution.point), strict=True)
        params = np.array(rows)
        if frame.intercept and solved.problem.gauge[0]:
            params[:, 0] -= params[:, 0].mean()
        slopes = frame.gradient_to_user(solution.trail.gradient).reshape(len(solution.trail.value), -1)
        among = beyond_coding(linear, data, np.unique(np.concatenate(dependent)))
        encoder = fitted_encoder(linear, data)
    warn_if_failed(solution)
    if len(among):
        warn_of_dependence(linear.columns, among, [names[j] for j in among])
    found = "the global minimum" if loss.is_multinomial else "a local minimum, global if the loss is convex"
    return VectorFit(
        params,
        float(solution.value),
        solution.failure is None,
        solution.failure or f"Converged to {found}.",
        History.of(solution, frame.to_user(solution.trail.point), slopes),
        data.classes if data.classes and len(data.classes) == count else tuple(range(count)),
        loss.frozen(),
        data.count_cases(linear.n_rows),
        encoder,
        VectorErrors(data, linear, solved, float(solution.value)),
    )


def _posed(data: Data, count: int, penalty: Penalty | None, bounds: Any) -> Problem:
    """The columns' frame, checks and penalty, which are those of a fit with one target: the row's number."""
    numbered = data.with_target(np.arange(len(data.y), dtype=np.float64))
    linear = pose(numbered, losses.squared, penalty, bounds, data.intercept)
    if count * linear.size > _MOST_PARAMETERS:
        raise ValueError(
            f"{count:,} classes or predictions of {linear.size:,} parameters each are over the limit of "
            f"{_MOST_PARAMETERS:,} in all."
        )
    if not linear.constrained:
        return linear
    refuse_large_hessian(count, linear.size)
    return linear if linear.columns.full else replace(linear, columns=Columns(linear.rows, data.intercept))


def _targets(data: Data, loss: VectorLoss, labelled: bool) -> np.ndarray:
    """The checked targets, with zeros in rows of weight zero."""
    if labelled:
        if len(classes := data.classes or ("",)) < 2:
            raise ValueError(f"y must hold at least two classes, but every row has {classes[0]!r}.")
        if len(classes) > max(20, len(data.y) / 2) and any(isinstance(c, float) and c % 1 for c in classes):
            raise ValueError(
                f"y must hold labels for {loss} loss, but it looks like measurements: it has "
                f"{len(classes):,} different values in {len(data.y):,} rows."
            )
        return np.asarray(data.y, np.int64)
    y = np.array(data.y, np.float64)
    if data.weights is not None:
        y[data.weights == 0] = 0
    fine = (np.isfinite(y) & ((y >= 0) | (not loss.is_multinomial))).reshape(len(y), -1).all(axis=1)
    for row in np.flatnonzero(~fine)[:1]:
        wanted = "finite" + " and not negative" * loss.is_multinomial
        raise ValueError(f"y must be {wanted}, but row {data.resident.position(row)} has {y[row]}.")
    return y


def _usual_start(data: Data, linear: Problem, loss: VectorLoss, y: np.ndarray, count: int) -> np.ndarray:
    """For classes, the best constant model; otherwise zero."""
    rows = np.zeros((count, linear.size))
    if loss.is_multinomial and data.intercept:
        shares = np.bincount(y, data.weights, count) if y.ndim == 1 else np.average(y, 0, data.weights)
        if not shares.all():
            raise NoMinimumError(
                f"No minimum exists: class {(data.classes or ())[shares.argmin()]!r} has no rows of positive "
                "weight, so its intercept falls for ever. Check y and weights.",
                ["intercept"],
            )
        rows[:, 0] = np.log(shares) - np.log(shares).mean()
    return rows


def _checked_start(start: Any, shape: tuple[int, ...]) -> np.ndarray:
    params = arrays.numbers("start", start).astype(np.float64)
    if params.shape != shape or not np.isfinite(params).all():
        raise ValueError(
            f"start must hold finite numbers in the shape of params, {shape}, not {params.shape}."
        )
    return params


def _no_minimum(direction: np.ndarray, intercept: bool, names: tuple[str, ...]) -> NoMinimumError:
    sizes = abs(direction[:, intercept:]).max(axis=0)
    least = max(0.1 * sizes.max(initial=0), 1e-6 * abs(direction).max())
    if not (among := [names[j] for j in np.flatnonzero(sizes > least)]):
        cause = "the loss falls for ever as an intercept grows"
        return NoMinimumError(f"No minimum exists: {cause}. Check y and weights.", ["intercept"])
    subject = f"columns {listed(among)} separate" if len(among) > 1 else f"column {listed(among)} separates"
    return NoMinimumError(
        f"No minimum exists: {subject} some classes from the others, so coefficients grow without bound. "
        "Add a penalty such as penalties.l2(1e-3).",
        among,
    )

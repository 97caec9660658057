"""Multi-class fits, and others whose loss takes a vector of predictions."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.errors import NoMinimumError, RankWarning, listed
from jaxreg.fitting.history import History, warn_if_failed
from jaxreg.fitting.posing import pose, working
from jaxreg.fitting.saving import Saving
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data, read
from jaxreg.inputs.encoder import Encoder
from jaxreg.linalg.quadratic import least_subgradient
from jaxreg.penalties import Penalty, Terms
from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.columns import refuse_if_too_wide
from jaxreg.problem.function import Function
from jaxreg.problem.resident import Table
from jaxreg.problem.vector import VectorProblem
from jaxreg.problem.whitening import whitening
from jaxreg.rows import Block, HostRows, collect
from jaxreg.solvers import Newton, Solver
from jaxreg.solvers.choice import as_solver
from jaxreg.solvers.host.smooth import failure
from jaxreg.solvers.newton import NewtonState
from jaxreg.solvers.skeleton import Solution, Visit, stacked
from jaxreg.solvers.vector import minimise_vector, way_out
from jaxreg.vector_losses import VectorLoss


@dataclass(frozen=True, eq=False, repr=False)
class VectorFit(Saving):
    """A fit with one row of parameters for each class, or each entry of the prediction.

    >>> import jaxreg
    >>> fit = jaxreg.fit([0, 0, 0, 0, 1, 1, 1], list("aabcabc"), loss=jaxreg.losses.multinomial)
    >>> fit.classes, fit.predict([0]).round(6), fit.classify([0]).tolist()
    (('a', 'b', 'c'), array([[0.5 , 0.25, 0.25]]), ['a'])
    """

    params: np.ndarray
    """Each row holds the intercept, where there is one, then the coefficients."""
    value: float
    converged: bool
    message: str
    history: History
    classes: tuple[Any, ...]
    """What each row of `params` stands for: the labels in sorted order, or the columns of `y`."""
    loss: VectorLoss
    n_rows: int
    encoder: Encoder

    @property
    def has_intercept(self) -> bool:
        return self.params.shape[1] > len(self.encoder.names)

    @property
    def coef(self) -> np.ndarray:
        return self.params[:, self.has_intercept :]

    @property
    def intercept(self) -> np.ndarray:
        """Zeros where none was fitted."""
        return self.params[:, 0] if self.has_intercept else np.zeros(len(self.params))

    @property
    def names(self) -> list[str]:
        """One per column of `params`."""
        return ["intercept"] * self.has_intercept + list(self.encoder.names)

    @np.errstate(all="ignore")
    def predict(self, X: Any, scale: str = "mean") -> np.ndarray:
        """A column for each class: probabilities for `multinomial`, unless `scale="linear"`."""
        if scale not in ("mean", "linear"):
            raise ValueError(f"scale must be 'mean' or 'linear', not {scale!r}.")
        x = self.encoder(X)
        linear = x @ self.coef.T + self.intercept
        if not np.isfinite(linear).all():
            arrays.check_finite(HostRows(Block(x, np.zeros(len(linear)))), self.encoder.names)
        if scale == "linear" or not self.loss.is_multinomial:
            return linear
        odds = np.exp(linear - linear.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def classify(self, X: Any) -> np.ndarray:
        """The class with the largest prediction, for each row."""
        return np.asarray(self.classes)[self.predict(X, "linear").argmax(axis=1)]

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"VectorFit({self.loss}, {self.n_rows} rows, {state}: params of shape {self.params.shape})"


def has_columns(X: Any, y: Any) -> bool:
    """Whether `y` is a table of two or more columns. It reads no more than a first row."""
    if isinstance(X, str):
        return False
    shape = (len(y), *np.shape(y[0])) if isinstance(y, list | tuple) and y else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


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
    """`fit` for a vector loss. `keywords` are those of `read`."""
    if keywords.get("offset") is not None:
        raise ValueError(f"{loss} loss takes no offset.")
    several = has_columns(X, y)
    labelled = not several and (loss.size is None or loss.is_multinomial)
    data = read(X, y, **keywords, targets="many" if several else "labels" if labelled else "one")
    solver = Newton() if solver is None else as_solver(solver)
    with working(data.rows.n_columns, progress):
        count = len(data.classes or ()) if labelled or loss.size is None or loss.is_multinomial else loss.size
        classes = data.classes if data.classes and len(data.classes) == count else tuple(range(count))
        # The columns' frame, checks and penalty are those of a fit with one target.
        linear = pose(
            data.with_target(np.zeros(len(data.y))), losses.squared, penalty, bounds, data.intercept
        )
        basis, problem = _posed(linear, loss, _targets(data, loss, labelled), count)
        skip, shape = int(data.intercept), (count, linear.size)

        def to_user(points: np.ndarray) -> np.ndarray:
            return linear.frame.to_user(points.reshape(*points.shape[:-1], count, -1) @ basis.T)

        point = np.zeros(count * basis.shape[1]) if start is None else _start(linear, problem, start, shape)
        solution, escape = _minimum(problem, solver, problem.penalty.clip(point), linear.constrained)
        if escape is not None:
            raise _no_minimum((escape.reshape(count, -1) @ basis.T)[:, skip:], escape, data.encoder.names)
        params = _shortest(linear, to_user(solution.point), data.encoder.names)
        if skip and problem.gauge[0]:
            params[:, 0] -= params[:, 0].mean()
        slopes = solution.trail.gradient.reshape(-1, count, basis.shape[1]) @ np.linalg.pinv(basis)
        slopes = linear.frame.gradient_to_user(slopes).reshape(len(slopes), -1)
    warn_if_failed(solution)
    found = "the global minimum" if loss.is_multinomial else "a local minimum, global if the loss is convex"
    return VectorFit(
        params,
        float(solution.value),
        solution.failure is None,
        solution.failure or f"Converged to {found}.",
        History.of(solution, to_user(solution.trail.point), slopes),
        classes,
        loss,
        linear.n_rows,
        data.encoder,
    )


def _targets(data: Data, loss: VectorLoss, labelled: bool) -> np.ndarray:
    """The checked targets of the rows of positive weight."""
    y = np.asarray(data.y, np.int64 if labelled else np.float64)
    used = np.ones(len(y), bool) if data.weights is None else data.weights > 0
    fine = (np.isfinite(y) & ((y >= 0) | (not loss.is_multinomial))).reshape(len(y), -1).all(axis=1) | ~used
    if not fine.all():
        wanted = "finite" + " and not negative" * loss.is_multinomial
        row = np.argmin(fine)
        raise ValueError(f"y must be {wanted}, but row {data.resident.position(row)} has {y[row]}.")
    if labelled and len(data.classes or ()) < 2:
        raise ValueError(
            f"y must hold at least two classes, but every row has {(data.classes or ('',))[0]!r}."
        )
    return y[used]


def _posed(linear: Problem, loss: VectorLoss, y: np.ndarray, count: int) -> tuple[np.ndarray, VectorProblem]:
    """A basis for one row of parameters, well conditioned unless there are kinks, and the problem in it."""
    skip, basis, kinks = int(linear.frame.intercept), np.eye(linear.size), linear.penalty
    if not linear.constrained:
        whitener = whitening(linear, 1 / count)
        basis = np.zeros((linear.size, skip + whitener.shape[1]))
        basis[:skip, :skip], basis[skip:, skip:] = 1, whitener / np.sqrt(count)
        kinks = Terms(*np.outer([0, 0, -np.inf, np.inf], np.ones(basis.shape[1])))
    if not basis.size:
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    refuse_if_too_wide(count * basis.shape[1])
    block = collect(linear.rows, lambda block: block._replace(x=linear.frame.design(block.x) @ basis))
    table = Table(np.ascontiguousarray(block.x.T), y, block.weights / linear.weight, 0.0)
    ridge = basis.T @ (linear.penalty.l2[:, None] * basis)
    return basis, VectorProblem.of(table, loss.settled(count, y, np.float64), ridge, kinks)


def _start(linear: Problem, problem: VectorProblem, start: Any, shape: tuple[int, int]) -> np.ndarray:
    """The point that predicts as the user's start does."""
    params = arrays.numbers("start", start).astype(np.float64)
    if params.shape != shape or not np.isfinite(params).all():
        raise ValueError(
            f"start must hold finite numbers in the shape of params, {shape}, not {params.shape}."
        )
    points = linear.frame.from_user(params)
    if linear.constrained:
        return points.ravel()
    predictions = collect(
        linear.rows, lambda block: block._replace(x=linear.frame.design(block.x) @ points.T)
    ).x
    return np.linalg.lstsq(problem.table.design.T, predictions)[0].T.ravel()


def _minimum(
    problem: VectorProblem, solver: Solver, start: np.ndarray, constrained: bool
) -> tuple[Solution, np.ndarray | None]:
    """The solver's run, and a direction that shows that there is no minimum, if there is one."""

    def visit(point: np.ndarray, at: Evaluation) -> Visit:
        return Visit(point, at.value, least_subgradient(point, at.gradient, *penalty.kinks))

    def watch(state: NewtonState) -> None:
        if state.moved:
            visits.append(visit(state.point, state.at))

    first, penalty, exact = problem.evaluate(start), problem.penalty, isinstance(solver, Newton)
    if not np.isfinite(first.value + first.gradient.sum()):
        raise ValueError("loss is not finite at the start. Check the targets' range, or pass a start=.")
    if constrained and not exact:
        raise ValueError(f"With {problem.loss} loss, only Newton takes an l1 penalty or bounds.")
    visits, metric = [visit(start, first)], problem.table.gram(1)
    newton = solver if isinstance(solver, Newton) else Newton()
    state = minimise_vector(problem, metric, newton, start, first, problem.evaluate, constrained, watch)
    # Gradients vanish on separated data too; only Newton's steps show that no minimum exists.
    escape = way_out(problem, state, first)
    if exact or escape is not None:
        return Solution(state.point, state.at.value, stacked(visits), failure(state)), escape

    def objective(point: Array, x: Array, y: Array, weights: Array) -> Array:
        rows = point.reshape(problem.count, -1)
        values = jax.vmap(problem.loss)(x @ rows.T, y)
        pull = rows @ problem.ridge + rows.mean(axis=0) * problem.gauge
        return (weights * values).mean() + (pull * rows).sum() / 2

    design, y, shares, _ = problem.table
    return solver.run_function(*Function.of(objective, start, (design.T, y, shares * len(y)))), None


def _shortest(linear: Problem, params: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Of the equally good parameters on dependent columns, the shortest; with a warning."""
    frame, skip = linear.frame, int(linear.frame.intercept)
    free = (~linear.penalty.constrained & (linear.penalty.l2 == 0))[skip:]
    dependence = linear.columns.dependence(np.flatnonzero(free)).rescaled(frame.scale)
    if not len(dependence.dropped):
        return params
    warnings.warn(
        f"The columns {listed([names[j] for j in dependence.involved])} are constant or linearly dependent, "
        "so many coefficients fit equally well; these are the shortest. Drop a column, or add a penalty.",
        RankWarning,
        stacklevel=4,
    )
    best = np.array([dependence.shortest(coef, -np.inf, np.inf) for coef in params[:, skip:]])
    return np.column_stack([params[:, :skip] + ((params[:, skip:] - best) @ frame.center)[:, None], best])


def _no_minimum(moves: np.ndarray, direction: np.ndarray, names: tuple[str, ...]) -> NoMinimumError:
    sizes = abs(moves).max(axis=0)
    among = [
        names[j] for j in np.flatnonzero(sizes > max(0.1 * sizes.max(initial=0), 1e-6 * abs(direction).max()))
    ]
    if not among:
        cause = "an intercept falls for ever, as it does when a class has no rows of positive weight"
        return NoMinimumError(f"No minimum exists: {cause}. Check y and weights.", ["intercept"])
    subject = f"columns {listed(among)} separate" if len(among) > 1 else f"column {listed(among)} separates"
    return NoMinimumError(
        f"No minimum exists: {subject} some classes from the others, so coefficients grow without bound. "
        "Add a penalty such as penalties.l2(1e-3).",
        among,
    )

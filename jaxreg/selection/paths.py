"""`path`: a penalty's strengths from strong to weak, and the best of them by cross-validation."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg import penalties
from jaxreg.fitting.fit import fit_problem
from jaxreg.fitting.posing import pose, working
from jaxreg.fitting.result import Fit
from jaxreg.inputs import arrays
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem
from jaxreg.selection.estimates import over_folds, over_rows
from jaxreg.selection.grid import default_strengths
from jaxreg.selection.study import Study
from jaxreg.selection.sweep import Fitted, Sweep
from jaxreg.solvers.skeleton import Start


class GridEdgeWarning(UserWarning):
    """The best strength is the weakest or the strongest that was given, so a better one may lie beyond.

    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = path(range(10), range(10), strengths=[1, 2])
    >>> caught[0].category.__name__
    'GridEdgeWarning'
    """


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """The result of `path`. Each array has one entry, or row, per strength.

    >>> path(range(10), range(10), strengths=2).coefs.round(3)
    array([[0.],
           [1.]])
    """

    strengths: np.ndarray
    coefs: np.ndarray
    """Fitted to all rows."""
    intercepts: np.ndarray
    names: tuple[str, ...]
    """Of the columns of `coefs`."""
    cv_error: np.ndarray
    """The mean of the folds' scores, in `metric`."""
    cv_stderr: np.ndarray
    metric: str
    best_strength: float
    best: Fit
    one_se_strength: float
    """The strongest whose score is within one standard error of the best."""
    one_se: Fit

    def plot(self, ax: Any = None) -> Any:
        """Draw the held-out score against the strength, and return the axes. Needs matplotlib."""
        from jaxreg.plots.selection import path_scores

        return path_scores(self, ax)

    def plot_coefs(self, ax: Any = None) -> Any:
        """Draw each coefficient against the strength, and return the axes. Needs matplotlib."""
        from jaxreg.plots.selection import path_coefs

        return path_coefs(self, ax)

    def __repr__(self) -> str:
        def line(label: str, strength: float, fit: Fit) -> str:
            score = self.cv_error[np.argmax(self.strengths == strength)]
            used = f"{np.count_nonzero(fit.coef)} of {len(self.names)} coefficients not zero"
            return f"{label} strength {strength:.4g}, held-out {self.metric} {score:.6g}, {used}"

        ends = f"{self.strengths.max():.4g} to {self.strengths.min():.4g}"
        best, simple = (
            line("best:  ", self.best_strength, self.best),
            line("one_se:", self.one_se_strength, self.one_se),
        )
        return f"Path of {len(self.strengths)} strengths, from {ends}\n{best}\n{simple}"


def path(
    X: Any, y: Any, penalty: Any = penalties.l1, strengths: Any = None, folds: Any = 5, **keywords: Any
) -> Path:
    """Fit every strength of a penalty, each started from the last, and choose one by cross-validation.

    Args:
        X: As in `fit`: an array, a frame, or a formula with the frame as `y`.
        y: The targets.
        penalty: A function from a strength to a penalty, such as `penalties.l2`, or a penalty for the
            strengths to multiply, such as `penalties.elastic_net(1, 0.9, standardize=True)`.
        strengths: The strengths, or how many. By default 50 to 100, from the empty model to nearly the
            unpenalised one.
        folds: As in `cross_validate`, whose other keywords apply too.

    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 6))
    >>> found = path(X, 3 * X[:, 0] + rng.standard_normal(200))
    >>> found.coefs.shape, found.one_se.coef.round().astype(int)
    ((50, 6), array([3, 0, 0, 0, 0, 0]))
    """
    at = _as_function(penalty)
    study, _, (model,) = Study.of(X, y, folds=folds, **keywords).among([{}])
    data, scheme, count = model.expand(study.data), study.scheme, strengths
    given = strengths is not None and not isinstance(strengths, int | np.integer)
    if not given and count is not None and count < 2:
        raise ValueError(f"strengths must be a list, or a count of at least 2, not {count!r}.")
    pairs = [] if scheme.leaves_one_out else scheme.pairs(data)
    with working(data.rows.n_columns, study.progress):
        grid = _checked(strengths) if given else None
        unit = pose(data, model.loss, at(1.0), model.bounds, data.intercept)
        grid = default_strengths(unit, data.encoder.names, count) if grid is None else grid
        order = np.argsort(-grid, kind="stable")
        sweep = Sweep(data, unit.loss, [at(strength) for strength in grid[order]], model.bounds, model.solver)
        if (sweep := sweep.steadied()).data is not data:
            data, unit = sweep.data, pose(sweep.data, unit.loss, sweep.penalties[0], None, data.intercept)
        wholes: list[Fitted] = []

        def held_out() -> Iterator[Fitted]:
            for fitted in sweep.run([*pairs, (scheme.rows, scheme.rows[:0])]):
                if fitted.fold.test:
                    yield fitted
                else:
                    wholes.append(fitted)

        if pairs:
            estimate = over_folds(held_out(), study.metric, training=False)
        else:
            wholes += sweep.run([(scheme.rows, scheme.rows[:0])])
            estimate = over_rows(sweep, wholes[0], study.metric)
        params, errors = wholes[0].params, study.errors(estimate.mean)
        best = int(np.argmin(errors))
        simple = min(best, int(np.argmax(errors <= errors[best] + np.nan_to_num(estimate.stderr[best]))))

        fits = {}
        for j in dict.fromkeys((best, simple)):
            problem = Problem.of(unit.columns, unit.loss, sweep.penalties[j], model.bounds)
            point = problem.penalty.clip(problem.frame.from_user(params[j, int(not data.intercept) :]))
            start = None if unit.loss.family.convex is False else Start(point)
            fits[j] = fit_problem(data, problem, model.solver, start)

    if (basis := fits[best].basis) is not None:
        params[:, -len(basis) :] = params[:, -len(basis) :] @ basis.T
    ranked, back = grid[order], np.argsort(order)
    if given and ranked[0] > ranked[-1] and ranked[best] in (ranked[0], ranked[-1]) and ranked[best] > 0:
        side = "strongest" if best == 0 else "weakest"
        message = f"The best strength, {ranked[best]:.4g}, is the {side} given, at the edge of the grid."
        warnings.warn(f"{message} Extend the grid, or leave strengths out.", GridEdgeWarning, stacklevel=2)
    return Path(
        grid,
        params[back, 1:],
        params[back, 0],
        data.encoder.names,
        estimate.mean[back],
        estimate.stderr[back],
        study.metric_name,
        float(ranked[best]),
        fits[best],
        float(ranked[simple]),
        fits[simple],
    )


def _as_function(penalty: Any) -> Callable[[float], Penalty]:
    if isinstance(penalty, Penalty):
        return lambda strength: jax.tree.map(lambda part: strength * part, penalty)
    if not callable(penalty) or not isinstance(penalty(1.0), Penalty):
        raise TypeError(
            f"penalty must be penalties.l1, l2 or elastic_net, or one made by them, not {penalty!r}."
        )
    return penalty


def _checked(strengths: Any) -> np.ndarray:
    grid = np.array(arrays.numbers("strengths", strengths), np.float64, ndmin=1)
    if grid.ndim != 1 or not grid.size or not np.all(np.isfinite(grid) & (grid >= 0)):
        raise ValueError(f"strengths must be a list of finite numbers, none negative, not {strengths!r}.")
    return grid

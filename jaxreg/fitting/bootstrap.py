"""`bootstrap`: the same fit on many resamplings of the rows."""

import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jaxreg import losses, progress
from jaxreg.errors import ConvergenceWarning, NoMinimumError
from jaxreg.fitting.fit import fit_data
from jaxreg.fitting.posing import working
from jaxreg.fitting.result import Fit
from jaxreg.inputs.data import read
from jaxreg.penalties import Penalty
from jaxreg.problem import Columns, Problem
from jaxreg.rows import Block, HostRows, collect
from jaxreg.rows.threads import parallel_map
from jaxreg.solvers.host.minimum import find_minimum
from jaxreg.solvers.host.reweighted import Reweighted
from jaxreg.solvers.skeleton import Start

_GROUP_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The fit on all rows, and the parameters from each resampling.

    >>> found = bootstrap(np.arange(50), 3 * np.arange(50) + np.arange(50) % 2, draws=200)
    >>> found.params.shape, found.conf_int()[1].round(1)
    ((200, 2), array([3., 3.]))
    """

    fit: Fit
    params: np.ndarray = field(repr=False)
    """One row per draw; NaN where the draw had no unique minimum."""

    @property
    def converged(self) -> np.ndarray:
        """For each draw, whether it counts."""
        return np.isfinite(self.params).all(axis=1)

    def stderr(self) -> np.ndarray:
        """Each parameter's standard deviation over the draws."""
        return self.params[self.converged].std(axis=0, ddof=1)

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """A row `(low, high)` of percentiles for each parameter."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level!r}.")
        return np.quantile(self.params[self.converged], [(1 - level) / 2, (1 + level) / 2], axis=0).T


def bootstrap(
    X: Any,
    y: Any,
    *,
    draws: int = 1000,
    seed: int = 0,
    groups: Any = None,
    loss: Any = losses.squared,
    penalty: Penalty | None = None,
    bounds: Any = None,
    progress: bool | None = None,
    **keywords: Any,
) -> Bootstrap:
    """Fit `draws` samples of the rows, drawn with replacement; with `groups`, of whole groups of rows.

    The other keywords are `fit`'s, but for `solver` and `start`. A row keeps its weight. Features, and the
    scales of a standardised penalty, stay as on all rows; the threshold of `huber()` is estimated anew.

    >>> bootstrap([0, 0, 1, 1] * 25, [0, 2, 5, 7] * 25).stderr().round(1)
    array([0.1, 0.2])
    """
    if not isinstance(draws, int | np.integer) or draws < 2:
        raise ValueError(f"draws must be a whole number, 2 or more, not {draws!r}.")
    data = read(X, y, aside=groups, **keywords)
    whole = fit_data(data, loss=loss, penalty=penalty, bounds=bounds, progress=progress)
    if whole.dependent:
        raise ValueError("The columns are linearly dependent, so no draw would determine their coefficients.")
    labels = None
    if groups is not None:
        labels = data.groups(groups)[slice(None) if data.weights is None else data.weights > 0]
        labels = np.unique(labels, return_inverse=True)[1]
    assert whole.problem is not None
    with working(data.rows.n_columns, progress):
        problem = replace(whole.problem, loss=loss) if getattr(loss, "needs_scale", False) else whole.problem
        params = _resampled(problem, whole.working_params, labels, draws, seed)
    found = Bootstrap(whole, params if whole.basis is None else params @ whole.basis.T)
    failed = int(draws - found.converged.sum())
    cause = "had no unique minimum, as when a rare category is left out or the classes are separated"
    if failed > draws - 2:
        raise ValueError(f"{failed} of {draws} draws {cause}. Add a penalty such as penalties.l2(1e-3).")
    if failed:
        message = (
            f"{failed} of {draws} draws {cause}. Errors and intervals leave them out, and may be too small."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return found


def counts(seed: int, draw: int, size: int) -> np.ndarray:
    """How often a draw picks each of `size` rows or groups."""
    return np.bincount(np.random.default_rng([seed, draw]).integers(size, size=size), minlength=size)


def _resampled(
    problem: Problem, params: np.ndarray, labels: np.ndarray | None, draws: int, seed: int
) -> np.ndarray:
    block, point = collect(problem.rows), problem.frame.from_user(params)
    size = len(block.y) if labels is None else labels.max() + 1
    together, length = Reweighted.of(problem, block, point), max(1, _GROUP_CELLS // len(block.y))

    def weights(draw: int) -> np.ndarray:
        return counts(seed, draw, size)[slice(None) if labels is None else labels] * block.weights

    def some(together: Reweighted, first: int) -> np.ndarray:
        return together.minima(np.array([weights(draw) for draw in range(first, min(first + length, draws))]))

    found = np.full((draws, problem.size), np.nan)
    if together is not None:
        with parallel_map(partial(some, together), range(0, draws, length)) as results:
            for first, points in zip(range(0, draws, length), results, strict=True):
                found[first : first + length] = problem.frame.to_user(points)
                progress.report("resampling", first, draws)
    for draw in np.flatnonzero(np.isnan(found).any(axis=1)).tolist():
        with progress.showing(False):
            found[draw] = _alone(problem, block._replace(weight=weights(draw)), params)
        progress.report("resampling", draw, draws)
    return found


def _alone(problem: Problem, block: Block, start: np.ndarray) -> np.ndarray:
    """One draw by the default solver."""
    skip = int(problem.frame.intercept)
    terms = problem.penalty.rescaled(np.append(np.ones(skip), 1 / problem.frame.scale))
    drawn = Problem.with_terms(
        Columns(HostRows(block), bool(skip), problem.columns.full), problem.loss, terms
    )
    try:
        minimum = find_minimum(drawn, None, Start(drawn.frame.from_user(start)), [""] * problem.size)
    except NoMinimumError:
        return np.nan * start
    return np.nan * start if minimum.solution.failure or len(minimum.dependent) else minimum.params

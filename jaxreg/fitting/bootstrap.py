"""`bootstrap`: the same fit on many resamplings of the rows."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg import losses, progress
from jaxreg.errors import ConvergenceWarning, NoMinimumError, warn, whole
from jaxreg.fitting.linear.fit import any_basis_will_do, fit_data
from jaxreg.fitting.linear.layouts import started
from jaxreg.fitting.linear.monomials import refitted_in_working_basis, reported
from jaxreg.fitting.linear.predictors import targets_of
from jaxreg.fitting.linear.setup import set_up
from jaxreg.fitting.resampling import Resampling
from jaxreg.fitting.results.scalar_fit import Fit
from jaxreg.inference.analysis import FIRTH_IS_CLASSICAL
from jaxreg.inference.bread.cases import Cases
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.meat.cluster_support import ClusteredDesign
from jaxreg.inference.reference import Reference, covers
from jaxreg.inputs.data import Data, read
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, wants_every_level, with_constraints
from jaxreg.rows import Block, Rows, collect
from jaxreg.rows.host import ShortBlocks, even_spans
from jaxreg.rows.placement import rows_of
from jaxreg.rows.sparse import SparseRows
from jaxreg.rows.threads import parallel_map
from jaxreg.rows.workspace import working
from jaxreg.solvers.base import Start
from jaxreg.solvers.newton.batched import BatchedNewton
from jaxreg.solvers.pipeline import find_minimum

_GROUP_CELLS, _MAX_CELLS = 2**18, 2**27
_BOUNDED = (
    "A bound holds the fit and its draws, so their percentiles are no confidence intervals; params and "
    "stderr() give their spread. For intervals, relax the bound."
)
_BIASED = (
    "The penalty shrinks every draw toward zero, so the draws' percentiles are no confidence intervals; "
    "params and stderr() give their spread. For intervals, leave the penalty out."
)


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The fit on all rows, and the parameters from each resampling.

    >>> found = bootstrap(np.arange(50), 3 * np.arange(50) + np.arange(50) % 2, draws=200)
    >>> found.params.shape, found.conf_int()[1].round(1)
    ((200, 2), array([3., 3.]))
    """

    fit: Fit | Any
    """On the rows as they were given."""
    params: np.ndarray = field(repr=False)
    """By draw, in the shape of `fit.params`; NaN where the draw had no unique minimum."""
    _reference: Reference | str = field(repr=False)
    """How the estimates over their errors are distributed; or the reason that no interval is valid."""

    @property
    def converged(self) -> np.ndarray:
        """For each draw, whether it counts."""
        return np.isfinite(self.params).reshape(len(self.params), -1).all(axis=1)

    def stderr(self) -> np.ndarray:
        """Each parameter's standard deviation over the draws; NaN if too few rows or groups bear on it.

        >>> bootstrap([0, 0, 1, 1] * 25, [0, 2, 5, 7] * 25).stderr().round(1)
        array([0.1, 0.2])
        """
        errors = self.params[self.converged].std(axis=0, ddof=1)
        if isinstance(self._reference, str):
            return errors
        return np.where(np.isnan(self._reference.scale), np.nan, errors)

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """The percentiles `(low, high)` of each parameter, along a last axis.

        Where few rows or groups bear on a parameter, percentiles are too narrow and Student's t is used.

        Raises:
            NoErrorsError: A penalty biases the estimates, or a bound holds them.

        >>> bootstrap([0, 0, 1, 1] * 25, [0, 2, 5, 7] * 25).conf_int(0.9)[1].round(1)
        array([4.7, 5.3])
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level!r}.")
        if isinstance(self._reference, str):
            raise NoErrorsError(self._reference)
        ends = np.quantile(self.params[self.converged], [(1 - level) / 2, (1 + level) / 2], axis=0)
        margins = np.multiply.outer([-1, 1], self.stderr() * self._reference.critical(level))
        ends = np.where(covers(Reference(np.inf), self._reference), ends, self.fit.params + margins)
        return np.moveaxis(ends, 0, -1)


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
    constraints: Any = None,
    weights: Any = None,
    frequencies: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    missing: str = "raise",
    device: Any = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Fit `draws` samples of the rows, drawn with replacement; with `groups`, of whole groups of rows.

    The other keywords are `fit`'s, but for `solver` and `start`. A row keeps its weight. Features, and the
    scales of a standardised penalty, stay as on all rows; a loss's own threshold or alpha is estimated anew.

    >>> bootstrap([0, 0, 1, 1] * 25, [0, 2, 5, 7] * 25).stderr().round(1)
    array([0.1, 0.2])
    """
    draws = whole("draws", draws, least=2)
    if isinstance(loss, losses.Loss) and loss.is_firth:
        raise NoErrorsError(FIRTH_IS_CLASSICAL)
    penalty = with_constraints(penalty, constraints)
    data = read(
        X,
        y,
        weights,
        offset,
        intercept=intercept,
        features=features,
        missing=missing,
        device=device,
        targets=targets_of(loss),
        aside=groups,
        frequencies=frequencies,
        every_level=wants_every_level(penalty, bounds),
    )
    if data.encoder.has_smooths:
        raise ValueError(
            "bootstrap cannot be combined with smooths or random effects: its draws would show neither their "
            "bias nor the spread of the levels. The fit's own stderr() and conf_int() allow for both."
        )
    fit = fit_data(data, loss=loss, penalty=penalty, bounds=bounds, progress=progress)
    if draws * fit.params.size > _MAX_CELLS:
        raise ValueError(f"{draws:,} draws would hold over {_MAX_CELLS:,} parameters in all. Ask for fewer.")
    if fit.dependent:
        raise ValueError("The columns are linearly dependent, so no draw would determine their coefficients.")
    codes = None if groups is None else data.groups(groups)
    resampling = Resampling.of(data, codes, seed)
    assert fit.problem is not None
    with working(data.rows.n_columns, progress):
        if fit.basis is None or (as_penalty(penalty).is_quadratic and any_basis_will_do(None, bounds, None)):
            problem = (
                replace(fit.problem, loss=loss) if getattr(loss, "needs_estimate", False) else fit.problem
            )
            params = _resampled(problem, resampling, draws, fit.working_params)
            params = params if fit.basis is None else params @ fit.basis.T
        else:
            # The fit's working basis knows nothing of l1 terms or bounds, so each draw finds its own.
            problem = set_up(data, loss, penalty, bounds, data.intercept)
            params = _resampled(problem, resampling, draws, None, data)
    found = Bootstrap(fit, params, _reference(fit, codes))
    failed = int(draws - found.converged.sum())
    cause = "had no unique minimum, as when a rare category is left out or the classes are separated"
    if failed > draws - 2:
        raise ValueError(f"{failed} of {draws} draws {cause}. Add a penalty such as penalties.l2(1e-3).")
    if failed:
        message = (
            f"{failed} of {draws} draws {cause}. Errors and intervals leave them out, and may be too small."
        )
        warn(message, ConvergenceWarning)
    return found


def _reference(fit: Fit, codes: np.ndarray | None) -> Reference | str:
    """The draws vary as the plain sandwich says, which is too little where few rows or groups count."""
    assert fit.problem is not None and fit.data is not None
    if fit._analysis.penalized and _is_biased(fit):
        return _BIASED
    if fit._analysis.refusal:
        return _BOUNDED
    cases = Cases(fit.problem, fit.data.frequencies, fit.n_rows)
    with working(fit.problem.size):
        if codes is None:
            support = cases.row_support()
        else:
            design = ClusteredDesign.of(cases, codes)
            support = design.support(*design.sums(), factor=1.0)
        support = support.taken(fit.problem.places[: fit.problem.width])
        parameters = np.eye(fit.problem.width) if fit.basis is None else fit.basis
        return support.reference(fit.problem.scaling.gradient_to_inner(parameters), np.inf)


def _is_biased(fit: Fit) -> bool:
    try:
        return fit._analysis.covariance().is_biased
    except NoErrorsError:
        return True


def _resampled(
    problem: LinearProblem,
    resampling: Resampling,
    draws: int,
    params: np.ndarray | None,
    monomials: Data | None = None,
) -> np.ndarray:
    """Each draw's parameters, started from `params`: all at once where that works, and else one by one."""
    block = _all_rows(problem.rows)
    found = problem.shaped(np.full((draws, problem.size), np.nan))
    batched = None if params is None else BatchedNewton.of(problem, problem.scaling.to_inner(params))
    if batched is not None:

        def of_span(span: slice) -> np.ndarray:
            factors = np.array([resampling.factors(draw) for draw in range(draws)[span]])
            return problem.scaling.to_outer(batched.minima(factors * block.weights))

        spans = even_spans(draws, _GROUP_CELLS // len(block.y))
        with parallel_map(of_span, spans) as results:
            for span, found[span] in zip(spans, results, strict=True):
                progress.report("resampling", span.start, draws)
    for draw in np.flatnonzero(np.isnan(found.reshape(draws, -1)).any(axis=1)).tolist():
        with progress.showing(False), suppress(NoMinimumError):
            drawn = block._replace(weight=resampling.factors(draw) * block.weights)
            found[draw] = _refitted(problem, drawn, params, monomials)
        progress.report("resampling", draw, draws)
    return found


def _all_rows(rows: Rows) -> Block:
    """Those of positive weight. Sparse ones stay sparse."""
    if isinstance(rows, ShortBlocks):
        rows = rows.source
    if isinstance(rows, SparseRows):
        return rows.data.run(slice(0, rows.n_rows), lambda part: part)
    return collect(rows)


def _refitted(
    problem: LinearProblem, block: Block, start: np.ndarray | None, monomials: Data | None
) -> np.ndarray | float:
    """One draw by the default solver, or NaN. `monomials` are given if they may need a working basis."""
    columns = Columns(rows_of(block), problem.columns.intercept, problem.columns.full)
    # A draw may lack what a likelihood needs, such as a category.
    loss = started(problem.loss, columns.rows) if isinstance(problem.loss, Likelihood) else problem.loss
    drawn = problem.with_penalty(columns, loss, problem.user_penalty)
    first = None if start is None else Start(drawn.scaling.to_inner(start).ravel())
    minimum = find_minimum(drawn, None, first, [""] * problem.rows.n_columns)
    params, dependent = minimum.params, minimum.dependent
    if monomials is not None:
        data, minimum = refitted_in_working_basis(monomials.reweighted(block.weights), drawn, minimum)
        params, *_, dependent = reported(minimum, data)
    # Of the ways in which l1 lets columns share an effect, as a category's levels do, the shortest counts.
    has_l1 = problem.column_penalty.in_nonsmooth_term & problem.penalty.piecewise_linear
    is_unique = not len(dependent) if problem.loss.has_layout else has_l1[dependent].all()
    return params if is_unique and minimum.solution.converged else np.nan

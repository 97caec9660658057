"""How well a fit describes its rows: R squared, deviance and the log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.bread.predictors import VectorOptimum
from jaxreg.inference.bread.ragged import RaggedOptimum
from jaxreg.inference.predictions.weighting import are_whole_trials, kind_of_targets
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block, sparse_safe
from jaxreg.solvers.certify.recession import RecessionError
from jaxreg.solvers.pipeline import solve

_ALL = 1 - 1e-10  # A share of a column's squares that leaves only rounding.


@dataclass(frozen=True)
class Goodness:
    """What has no meaning for a fit is None."""

    r2: float
    """NaN for several predictors."""
    constant: bool
    """Whether the model holds a constant, against which it is then measured."""
    n_free: float | None
    """The number of independent parameters, where nothing holds them back; with smooths, `edf`."""
    deviance: float | None = None
    pseudo_r2: float | None = None
    log_likelihood: float | None = None

    def __post_init__(self) -> None:
        lacks_deviance = (self.deviance is None) != (self.pseudo_r2 is None)
        lacks_count = self.n_free is None and self.log_likelihood is not None
        if lacks_deviance or lacks_count:
            raise ValueError("The measures of fit lack one that another implies.")


def goodness(optimum: Optimum, n_free: float | None, weighted: bool) -> Goodness:
    """Unweighted least squares needs no pass over the rows."""
    problem, likelihood, columns = optimum.baseline, optimum.distribution, optimum.baseline.columns
    constant = columns.intercept or _spans_a_constant(problem)
    if isinstance(optimum, RaggedOptimum):
        return _of_distribution(optimum, n_free)
    if isinstance(optimum, VectorOptimum):
        return _of_several_predictors(optimum, n_free, constant)
    n_free = None if n_free is None else n_free - optimum.n_restricted + optimum.n_absorbed
    total = (
        columns.statistics.moments.squares[-1] if constant else columns.response_spread**2 * columns.weight
    )
    if optimum.loss.is_squared:
        deviance = pearson = 2 * max(optimum.total_loss, 0.0)
        r2 = pseudo_r2 = _explained(deviance, total)
    elif likelihood is None:
        squares = optimum.rows.reduce(
            lambda block: block.weights @ (block.y - optimum.predictions(block)) ** 2
        )
        return Goodness(_explained(squares, total), constant, n_free)
    else:
        sums = optimum.rows.reduce(lambda block: _sums(block, optimum, likelihood))
        squares, total, deviance, pearson = map(float, sums)
        r2, gain = _explained(squares, total), _null_loss(problem, constant) - optimum.total_loss
        pseudo_r2 = _explained(deviance, deviance + 2 * gain)
    log_likelihood = None
    if n_free is not None and optimum.loss.family.log_density is not None:
        log_likelihood = _sum_of_log_densities(optimum, optimum.loss.family.log_density, weighted)
        n_free += optimum.loss.is_estimated
    elif n_free is not None and likelihood is not None and likelihood.constant is not None:
        # Least squares takes the variance that maximises the likelihood, and the others Pearson's.
        dof = optimum.n_rows - (0 if optimum.loss.is_squared else n_free)
        dispersion = 1.0 if optimum.is_dispersion_known else (pearson / dof if dof else 0.0)
        log_likelihood = _log_likelihood(optimum, likelihood, dispersion, weighted) if dispersion else np.inf
    return Goodness(r2, constant, n_free, deviance, pseudo_r2, log_likelihood)


def _of_several_predictors(optimum: VectorOptimum, rank: float | None, constant: bool) -> Goodness:
    """Only multinomial loss is known to be a likelihood."""
    n_free = None if rank is None else rank * optimum.contrasts.shape[1] - optimum.n_restricted
    if not optimum.loss.is_multinomial:
        return Goodness(np.nan, constant, n_free)
    optimum.check_targets()
    least_loss, log_orders, n_fractions = optimum.rows.reduce(_sums_of_counts)
    deviance = float(2 * max(optimum.total_loss - least_loss, 0.0))
    gain = _null_loss(optimum.problem, constant) - optimum.total_loss
    log_likelihood = None if n_free is None or n_fractions else float(log_orders - optimum.total_loss)
    return Goodness(
        np.nan, constant, n_free, deviance, _explained(deviance, deviance + 2 * gain), log_likelihood
    )


def _of_distribution(optimum: RaggedOptimum, rank: float | None) -> Goodness:
    """Of these models only the ordinal one has perfect predictions, and so a deviance."""
    problem, loss = optimum.problem, optimum.loss
    n_free = None if rank is None else rank - optimum.n_restricted
    found = Goodness(np.nan, not problem.layout.is_coef.all(), n_free)
    if not isinstance(loss, Likelihood):
        return found
    if n_free is not None:
        constants = optimum.rows.reduce(
            sparse_safe(lambda block: block.weights @ loss.log_constants(block.y))
        )
        found = replace(found, log_likelihood=float(constants - optimum.total_loss))
    if not problem.layout.is_anchored:
        return found
    null_loss = solve(problem.without_columns()).value * problem.weight
    return replace(
        found, deviance=2 * optimum.total_loss, pseudo_r2=_explained(optimum.total_loss, null_loss)
    )


@sparse_safe
def _sums_of_counts(block: Block) -> np.ndarray:
    """The loss of perfect predictions, the log multinomial coefficients, and the rows with fractions."""
    from scipy.special import gammaln, xlogy

    if block.y.ndim == 1:
        return np.zeros(3)
    counts, trials = block.y, block.y.sum(axis=1)
    least_loss = xlogy(trials, trials) - xlogy(counts, counts).sum(axis=1)
    log_orders = gammaln(trials + 1) - gammaln(counts + 1).sum(axis=1)
    return np.array([least_loss, log_orders, (counts % 1).any(axis=1)]) @ block.weights


def _spans_a_constant(problem: LinearProblem) -> bool:
    """Whether the columns explain a column of ones, as all the levels of a category do."""
    columns, moments = problem.columns, problem.columns.statistics.moments
    if not columns.full:
        return False
    means = (moments.origin + moments.shift)[:-1] / columns.scaling.scale
    explained = np.sum((means @ whitening(LinearProblem.of(columns, problem.loss))) ** 2)
    return bool(explained > _ALL)


def _sums(block: Block, optimum: Optimum, likelihood: families.Distribution) -> np.ndarray:
    """The squared residuals, the targets' squared deviations, the deviance and Pearson's statistic."""
    loss, columns, predictions = optimum.loss, optimum.problem.columns, optimum.predictions(block)
    mean, center = loss.mean(predictions), columns.statistics.target_sum / columns.weight
    deviances = families.unit_deviances(loss, predictions, block.y)
    pearson = likelihood.pearson(loss, mean, block.y)
    return np.array([(block.y - mean) ** 2, (block.y - center) ** 2, deviances, pearson]) @ block.weights


def _null_loss(problem: LinearProblem, constant: bool) -> float:
    """The least total loss with no columns: only a constant and the offset, where the fit has them."""
    null = LinearProblem.of(
        Columns(problem.columns.subset(np.arange(0)).rows, constant), problem.loss.uncorrected
    )
    try:
        found = solve(null, None) if constant else null.evaluate(np.zeros(0), hessian=False)
    except RecessionError:
        return np.nan  # Firth's correction fits targets that are all alike, which leave nothing to explain.
    return float(found.value * null.weight)


def _sum_of_log_densities(optimum: Optimum, log_density: Callable[..., Any], weighted: bool) -> float | None:
    """A weight counts cases. None for weighted targets that are not counts."""
    if weighted and kind_of_targets(optimum) != "counts":
        return None

    @sparse_safe
    def total(block: Block) -> float:
        return block.weights @ log_density(optimum.predictions(block), block.y, *optimum.loss.parameters)

    return float(optimum.rows.reduce(total))


def _log_likelihood(
    optimum: Optimum, likelihood: families.Distribution, dispersion: float, weighted: bool
) -> float | None:
    """None for weighted counts that are neither whole numbers nor whole numbers over their weights.

    Likewise for shares that are not whole numbers over whole trials.
    """
    loss, constant = optimum.loss, likelihood.constant
    if weighted and likelihood.discrete and not loss.is_binary:
        constants = {"counts": constant, "rates": likelihood.rate_constant, "amounts": None}
        constant = constants[kind_of_targets(optimum)]
    if constant is None or (loss.is_share and not are_whole_trials(optimum)):
        return None

    def block_total(block: Block) -> float:
        precisions = optimum.case_weights(block) / dispersion
        return optimum.cases(block) @ constant(block.y, precisions, *loss.parameters)

    if (loss.is_squared and not weighted) or loss.is_binary:
        total = optimum.n_rows * constant(0.0, 1 / dispersion)
    else:
        total = optimum.rows.reduce(block_total)
    return float(total - optimum.total_loss / dispersion)


def _explained(left: float, total: float) -> float:
    return float(1 - left / total) if total > 0 else np.nan

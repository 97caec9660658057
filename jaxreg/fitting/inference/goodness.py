"""How well a fit describes its rows: R squared, deviance and the log-likelihood."""

from dataclasses import dataclass

import numpy as np

from jaxreg.fitting.inference import families
from jaxreg.fitting.inference.curvature import Optimum
from jaxreg.problem import Problem
from jaxreg.rows import Block
from jaxreg.solvers.choice import default_solver


@dataclass(frozen=True)
class Goodness:
    """What has no meaning for a fit is None."""

    r2: float
    deviance: float | None = None
    pseudo_r2: float | None = None
    log_likelihood: float | None = None
    n_free: int | None = None
    """The number of independent parameters, where nothing holds them back."""


def goodness(optimum: Optimum, n_free: int | None, weighted: bool) -> Goodness:
    """Unweighted least squares needs no pass over the rows."""
    problem, likelihood = optimum.problem, optimum.distribution
    if optimum.loss.is_squared:
        deviance = pearson = 2 * max(optimum.total_loss, 0.0)
        r2, pseudo_r2 = _explained(deviance, problem.columns.response_spread**2 * problem.weight), None
    else:
        squares, total, deviance, pearson = map(float, optimum.rows.reduce(_sums, optimum))
        r2 = _explained(squares, total)
        if likelihood is None:
            return Goodness(r2, n_free=n_free)
        pseudo_r2 = _explained(deviance, deviance + 2 * (_null_loss(problem) - optimum.total_loss))
    log_likelihood = None
    if n_free is not None and likelihood is not None and likelihood.constant is not None:
        # Least squares takes the variance that maximises the likelihood, and the others Pearson's.
        dof = problem.n_rows - (0 if optimum.loss.is_squared else n_free)
        dispersion = (pearson / dof if dof else 0.0) if likelihood.dispersed else 1.0
        log_likelihood = _log_likelihood(optimum, likelihood, dispersion, weighted) if dispersion else np.inf
    return Goodness(r2, deviance, pseudo_r2, log_likelihood, n_free)


def _sums(block: Block, optimum: Optimum) -> np.ndarray:
    """The squared residuals, the targets' squared deviations, the deviance and Pearson's statistic."""
    loss, columns, predictions = optimum.loss, optimum.problem.columns, optimum.predictions(block)
    mean = families.mean(loss, predictions)
    squares = (block.y - mean) ** 2
    if optimum.distribution is None:
        return (
            np.array([squares, (block.response - columns.response_center) ** 2, 0 * mean, 0 * mean])
            @ block.weights
        )
    center = columns.survey.target_sum / columns.weight
    pearson = squares / optimum.distribution.variance(mean, *loss.parameters)
    deviances = families.unit_deviances(loss, predictions, block.y)
    return np.array([squares, (block.y - center) ** 2, deviances, pearson]) @ block.weights


def _null_loss(problem: Problem) -> float:
    """The least total loss with no columns: only the intercept and the offset, where the fit has them."""
    null = Problem.of(problem.columns.subset(np.arange(0)), problem.loss)
    if null.size:
        return float(default_solver(null).run(null, None).value * null.weight)
    return float(null.evaluate(np.zeros(0), hessian=False).value * null.weight)


def _log_likelihood(
    optimum: Optimum, likelihood: families.Distribution, dispersion: float, weighted: bool
) -> float:
    def constants(y: np.ndarray, weights: np.ndarray) -> float:
        assert likelihood.constant is not None
        return float(likelihood.constant(y, weights / dispersion, *optimum.loss.parameters).sum())

    if (optimum.loss.is_squared and not weighted) or families.is_binary(optimum.loss):
        constant = optimum.problem.n_rows * constants(np.zeros(1), np.ones(1))
    else:
        constant = optimum.rows.reduce(lambda block: constants(block.y, block.weights))
    return constant - optimum.total_loss / dispersion


def _explained(left: float, total: float) -> float:
    return float(1 - left / total) if total > 0 else np.nan

"""What a weighted fit shows of a new row's noise, in terms that do not depend on the weights' scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.inference.bread.curvature import Optimum
from jaxreg.rows import Block, sparse_safe

NOISE_SCORES = np.linspace(-4, 4, 161)
"""The normal scores at which the quantiles of residuals are kept."""
_WHOLE = 1e-6
"""A count that was divided by an exposure, perhaps in float32, comes back whole to this relative error."""


@dataclass(frozen=True)
class Weighting:
    column: str | None
    """The frame's column that held the weights."""
    typical_dispersion: float
    """The rows' mean variance, as a multiple of what the loss assumes, with no regard to their weights."""
    targets: str
    """"counts" if they are whole numbers, "rates" if they are so times their weights, or else "amounts"."""
    power: float = 1.0
    """A row's variance goes as its weight to minus this. Under a robust loss it is estimated."""
    noise: list[float] | None = None
    """Under a robust loss, the quantiles of the residual of a row of weight 1."""

    @classmethod
    def of(cls, optimum: Optimum, column: str | None) -> "Weighting":
        likelihood, loss = optimum.distribution, optimum.loss
        if likelihood is None:
            return cls(column, np.nan, "amounts", *_scaled_noise(optimum))
        if optimum.has_sigma:
            variances = optimum.rows.reduce(
                lambda block: optimum.cases(block) @ (1 / optimum.case_weights(block))
            )
            return cls(column, float(variances / optimum.n_rows), "amounts")

        @sparse_safe
        def pearson(block: Block) -> float:
            mean = loss.mean(optimum.predictions(block))
            return optimum.cases(block) @ likelihood.pearson(loss, mean, block.y)

        dispersion = np.divide(optimum.rows.reduce(pearson), optimum.expected.residual_dof)
        return cls(column, float(dispersion), kind_of_targets(optimum) if likelihood.discrete else "amounts")

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Weighting":
        if saved["noise"] is not None and len(saved["noise"]) != len(NOISE_SCORES):
            raise ValueError(f"noise must have {len(NOISE_SCORES)} quantiles.")
        return cls(**saved)


def kind_of_targets(optimum: Optimum) -> str:
    """As in `Weighting.targets`."""
    among_targets, among_weights, among_products = _count_fractions(optimum)
    # Over exposures such as 0.25 and 0.5, rates are whole numbers too.
    if not among_products and (among_targets or among_weights):
        return "rates"
    return "amounts" if among_targets else "counts"


def are_whole_trials(optimum: Optimum) -> bool:
    """Whether each weight is a whole number, and its target's share of that is one too."""
    return not _count_fractions(optimum)[1:].any()


def is_fraction(values: np.ndarray) -> np.ndarray:
    """For numbers from zero up, whether each is further from a whole one than rounding explains."""
    return np.abs(values - np.round(values)) > _WHOLE * values


def _count_fractions(optimum: Optimum) -> np.ndarray:
    """How many of the targets, of the weights and of their products are not whole numbers."""

    @sparse_safe
    def fractions(block: Block) -> np.ndarray:
        weights = optimum.case_weights(block)
        return np.sum(is_fraction(np.array([block.y, weights, block.y * weights])), axis=1)

    return optimum.rows.reduce(fractions)


def noise_quantiles(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """At `NOISE_SCORES`."""
    from scipy.special import ndtr

    order = np.argsort(residuals)
    # With equal weights these are Weibull's positions, i / (n + 1).
    weights = weights[order] / weights.mean()
    positions = (np.cumsum(weights) + (1 - weights) / 2) / (len(order) + 1)
    return np.interp(ndtr(NOISE_SCORES), positions, residuals[order])


def _scaled_noise(optimum: Optimum) -> tuple[float, list[float]]:
    """`power` and `noise`. The power is 1 for precisions and 0 for sampling weights."""
    sample = optimum.sample()
    residuals, logs = optimum.residuals(sample), np.log(sample.weights)
    off_fit = np.abs(residuals) > optimum.rounding(residuals)
    power = 1.0
    if off_fit.any() and np.ptp(logs[off_fit]) > _WHOLE:
        centered = logs[off_fit] - logs[off_fit].mean()
        power = float(np.clip(-centered @ np.log(residuals[off_fit] ** 2) / (centered @ centered), 0, 1))
    return power, noise_quantiles(residuals * sample.weights ** (power / 2), np.ones(len(logs))).tolist()

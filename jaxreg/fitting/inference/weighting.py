"""What a weighted fit shows of a new row's noise, in terms that do not depend on the weights' scale."""

from dataclasses import dataclass

import numpy as np

from jaxreg.fitting.inference.curvature import Optimum
from jaxreg.rows import Block, thrifty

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

    @classmethod
    def of(cls, optimum: Optimum, column: str | None) -> "Weighting":
        likelihood, loss = optimum.distribution, optimum.loss
        assert likelihood is not None

        @thrifty
        def pearson(block: Block) -> float:
            mean = loss.mean(optimum.predictions(block))
            return optimum.cases(block) @ likelihood.pearson(loss, mean, block.y)

        dispersion = np.divide(optimum.rows.reduce(pearson), optimum.expected.residual_dof)
        return cls(column, float(dispersion), kind_of_targets(optimum) if likelihood.discrete else "amounts")


def kind_of_targets(optimum: Optimum) -> str:
    """As in `Weighting.targets`."""

    @thrifty
    def fractions(block: Block) -> np.ndarray:
        values = np.array([block.y, block.y * optimum.case_weights(block)])
        return np.sum(np.abs(values - np.round(values)) > _WHOLE * values, axis=1)

    among_targets, among_products = optimum.rows.reduce(fractions)
    if not among_targets:
        return "counts"
    return "amounts" if among_products else "rates"

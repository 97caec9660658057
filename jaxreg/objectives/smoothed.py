"""A linear problem whose ridges have been learned, with what the learning found."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.objectives.linear import LinearProblem


class SmoothTerm(NamedTuple):
    """What a fit learned of one smooth or random effect.

    >>> import jaxreg
    >>> term = jaxreg.fit("y ~ re(g)", {"g": list("aabbcc"), "y": [1, 3, 4, 6, 7, 9]}).smooths["re(g)"]
    >>> round(term.edf, 2), round(term.deviation, 2)
    (1.78, 2.83)
    """

    edf: float
    """Its effective degrees of freedom: 1 for a straight line, and 0 for an effect that is shrunk away."""
    deviation: float | None = None
    """For a random effect, the standard deviation of its levels."""


class RandomPrior(NamedTuple):
    """The learned prior of one random effect."""

    columns: np.ndarray
    """Among the standardised parameters."""
    variances: np.ndarray
    """Its part of the diagonal of `prior_variance`, were its strength known."""
    dof: float
    """How well that is known: the learned log strength has the variance `2 / dof`."""


@dataclass(frozen=True, kw_only=True)
class SmoothedProblem(LinearProblem):
    """Its l2 penalty is a prior, so that errors allow for the bias which it brings."""

    terms: dict[str, SmoothTerm]
    edf: float
    prior_variance: np.ndarray
    """That of the summed penalty's gradient at the truth, which errors add to the variance of the scores."""
    random_priors: tuple[RandomPrior, ...]
    mean_shift: np.ndarray
    """From the posterior's mode to its mean, to first order (Tierney and Kadane, 1986)."""
    point: np.ndarray
    """Near the minimum."""
    hessian: np.ndarray
    """That of the objective, near that point."""

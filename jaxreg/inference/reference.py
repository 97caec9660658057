"""The distribution of an estimate over its standard error, to which intervals and tests refer.

A sandwich error may rest on a few rows or clusters however many there are in all, as a rare level's does. It
is then itself uncertain, which Bell and McCaffrey (2002) express as fewer degrees of freedom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.backend import EPS
from jaxreg.inference.coordinates import as_rows

LEAST_COVERAGE = 0.91
"""A conventional 95% interval is kept where the design lets it cover at least this often."""
LEAST_RETAINED = 1 / 3
"""Residuals that show less of a variance than this measure mostly the noise of other clusters."""


@dataclass(frozen=True)
class Reference:
    """`scale` times Student's t. Each field is one number, or one for each estimate."""

    dof: Any
    """Infinite for the normal distribution."""
    scale: Any = 1.0
    """NaN where no interval is valid."""

    def critical(self, level: float) -> Any:
        """How many standard errors an interval reaches to each side."""
        from scipy.special import stdtrit

        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as in 0.95, not {level!r}.")
        return -stdtrit(self.dof, (1 - level) / 2) * self.scale

    def p_values(self, ratios: Any) -> Any:
        """Two-sided, for estimates over their standard errors."""
        from scipy.special import stdtr

        return 2 * stdtr(self.dof, -np.abs(ratios) / self.scale)


@dataclass(frozen=True)
class Support:
    """How well the residuals can measure the variance of each standardised parameter.

    All of it follows from the design alone, for independent rows whose noise is as their weights say.
    """

    variance: np.ndarray
    """The parameters' variances under that model, up to a common factor."""
    retained: np.ndarray
    """The expected share of each that the sandwich finds. The fit absorbs the rest."""
    dof: np.ndarray
    """Satterthwaite's degrees of freedom."""

    def reference(self, contrasts: np.ndarray, most_dof: float) -> Reference:
        """For each row of contrasts. It takes after the parameters that make up its variance."""
        largest = np.abs(contrasts).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
        parts = (contrasts / largest) ** 2 * self.variance
        # A contrast of no variance has an interval of no width, so any shares will do.
        parts[~parts.any(axis=1)] = 1
        shares = parts / parts.sum(axis=1, keepdims=True)
        retained = shares @ self.retained
        dof = np.maximum(np.minimum(1 / (shares @ (1 / self.dof)), most_dof), 1)
        return Reference(dof, 1 / np.sqrt(np.where(retained < LEAST_RETAINED, np.nan, retained)))

    @classmethod
    def of_ways(cls, ways: Sequence["Support"]) -> "Support":
        """Of errors that are clustered in all these ways at once. Each way's chance error adds to theirs."""
        if len(ways) == 1:
            return ways[0]
        dof = 1 / np.sum([1 / way.dof for way in ways], axis=0)
        return cls(ways[0].variance, np.min([way.retained for way in ways], axis=0), dof)

    def beside(self, shares: np.ndarray) -> "Support":
        """Where these shares of the parameters' variances come from a prior, and not from the residuals."""
        measured = (1 - shares) * self.retained
        retained = shares + measured
        dof = self.dof / np.maximum(measured / np.maximum(retained, EPS), EPS) ** 2
        return Support(self.variance, retained, dof)

    def taken(self, places: np.ndarray) -> "Support":
        """For several predictors, whose parameters are those of these columns."""
        return Support(*(part[places] for part in vars(self).values()))

    @classmethod
    def from_json(cls, saved: dict[str, Any], size: int) -> "Support":
        return cls(*(np.array(saved[name], float).reshape(size) for name in ("variance", "retained", "dof")))


@dataclass(frozen=True)
class VarianceComponent:
    """The part of a covariance that is proportional to a random effect's learned variance."""

    root: np.ndarray
    dof: float
    """Those of the learned variance."""

    @classmethod
    def from_json(cls, saved: dict[str, Any], size: int) -> "VarianceComponent":
        return cls(as_rows(saved["root"], size), saved["dof"])


def with_components(
    reference: Reference, components: Sequence[VarianceComponent], shares: np.ndarray
) -> Reference:
    """By Satterthwaite's (1946) rule. `shares` has a row for each component, of each estimate's variance."""
    learned = np.array([1 / component.dof for component in components]) @ shares**2
    with np.errstate(divide="ignore"):
        dof = 1 / ((1 - shares.sum(axis=0)) ** 2 / reference.dof + learned)
    return Reference(np.minimum(np.maximum(dof, 1), reference.dof), reference.scale)


def covers(conventional: Reference, actual: Reference) -> np.ndarray:
    """Whether the conventional interval covers often enough, for estimates that follow `actual`."""
    return actual.p_values(conventional.critical(0.95)) <= 1 - LEAST_COVERAGE


def clustered_reference(support: Support, contrasts: np.ndarray, dof: float) -> Reference:
    """Student's t on `dof`, as every other tool has it, except for contrasts that it would not cover."""
    actual = support.reference(contrasts, dof)
    kept = covers(Reference(dof), actual)
    return Reference(np.where(kept, dof, actual.dof), np.where(kept, 1.0, actual.scale))

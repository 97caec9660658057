"""The likelihood-ratio test of one model against a smaller one that it contains (Wilks, 1938)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.inference.hypotheses import described
from jaxreg.linalg.dense import power_of_two

_TIE = 1e-6  # In the log-likelihood: two searches for one maximum differ by no more.
_ROUNDING = 1e-12  # Of a log-likelihood, which is a sum over many rows.
_IN_SPAN = 1e-5  # Of a column's spread. One that was derived in float32 is this near the others' span.


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """Twice the gain in log-likelihood, referred to the chi-squared distribution.

    >>> print(LikelihoodRatioTest(statistic=4.2, p_value=0.04, dof=1))
    chi2(1) = 4.2, p = 0.04
    """

    statistic: float
    """Twice the larger model's log-likelihood less the smaller's."""
    p_value: float
    """The chance of a statistic this large if the smaller model holds."""
    dof: int
    """How many more independent parameters the larger model has."""

    def __str__(self) -> str:
        return described(f"chi2({self.dof})", self.statistic, self.p_value)


class Maximum(NamedTuple):
    """What the test needs of a fit."""

    log_likelihood: float
    n_free: int
    """The number of independent parameters."""
    n_rows: int | None
    """None where it is not known."""


def likelihood_ratio(larger: Maximum, smaller: Maximum) -> LikelihoodRatioTest:
    """Raises a ValueError where the two are evidently not nested, or not on the same rows."""
    from scipy.special import chdtrc

    if larger.n_rows and smaller.n_rows and larger.n_rows != smaller.n_rows:
        raise ValueError(
            f"The fits must be on the same rows, but this one has {larger.n_rows:,} and the smaller has "
            f"{smaller.n_rows:,}."
        )
    dof, gain = larger.n_free - smaller.n_free, larger.log_likelihood - smaller.log_likelihood
    if dof < 1:
        way_out = "Call lr_test on the larger fit." if dof else "Compare models of one size by their aic."
        raise ValueError(
            f"The smaller model must have fewer independent parameters, but it has {smaller.n_free} and this "
            f"one has {larger.n_free}. {way_out}"
        )
    if gain < -tie(larger.log_likelihood):
        raise ValueError(
            f"The smaller model has the higher log-likelihood, by {-gain:.4g}. So it is not nested in this "
            "one, or the rows or the densities' constants differ, or this fit is only a local maximum."
        )
    statistic = 2 * max(gain, 0.0)
    return LikelihoodRatioTest(statistic, float(chdtrc(dof, statistic)), dof)


def tie(log_likelihood: float) -> float:
    """A difference from this log-likelihood that is too small to mean anything."""
    return _TIE + _ROUNDING * abs(log_likelihood)


def holds_other_data(smaller: Sequence[np.ndarray], larger: Sequence[np.ndarray]) -> bool:
    """Whether a smaller model's matrices evidently do not come from a larger one's, of as many rows.

    It may take columns that the larger works out for itself. But some column must be common to both; and if
    it takes as many matrices, so must every column of one that has the shape of its counterpart.
    """
    known = np.hstack(larger)
    foreign = [_are_foreign(table, known) for table in smaller]
    if np.concatenate(foreign).all():
        return True
    if len(smaller) != len(larger):
        return False
    pairs = zip(smaller, larger, foreign, strict=True)
    return any(own.shape == other.shape and columns.any() for own, other, columns in pairs)


def _are_foreign(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A linear combination of the known columns is not, nor is a function of a column of labels."""
    basis, centered = (table - table.mean(axis=0) for table in (known, columns))
    basis /= power_of_two(abs(basis).max(axis=0))
    left = centered - basis @ np.linalg.lstsq(basis, centered)[0]
    is_outside = np.linalg.norm(left, axis=0) > _IN_SPAN * np.linalg.norm(centered, axis=0)
    is_foreign = is_outside & (np.ptp(columns, axis=0) > 0)
    for j in np.flatnonzero(is_foreign):
        is_foreign[j] = not any(_follows_labels(columns[:, j], labels) for labels in known.T)
    return is_foreign


def _follows_labels(column: np.ndarray, labels: np.ndarray) -> bool:
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    return 2 * len(firsts) <= len(labels) and np.array_equal(column, column[firsts][codes])

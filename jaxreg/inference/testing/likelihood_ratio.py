"""The likelihood-ratio test of one model against a smaller one that it contains (Wilks, 1938)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxreg.inference.reference import Reference
from jaxreg.inference.testing.hypotheses import described, joint_dof
from jaxreg.linalg.dense import power_of_two

_TIE = 1e-6  # In the log-likelihood: two searches for one maximum differ by no more.
_ROUNDING = 1e-12  # Of a log-likelihood, which is a sum over many rows.
IN_SPAN = 1e-5  # Of a column's spread. One that was derived in float32 is this near the others' span.


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """Twice the gain in log-likelihood, referred to the chi-squared distribution; or an F test.

    >>> print(LikelihoodRatioTest(statistic=4.2, p_value=0.04, dof=1))
    chi2(1) = 4.2, p = 0.04
    """

    statistic: float
    """Twice the larger model's log-likelihood less the smaller's; or F, if there are `residual_dof`."""
    p_value: float
    """The chance of a statistic this large if the smaller model holds."""
    dof: int
    """How many more independent parameters the larger model has."""
    residual_dof: float | None = None
    """Those of the dispersion, where it is estimated."""
    scale: float | None = None
    """How many times too large the sandwich finds the statistic. `p_value` allows for it, if there is one."""

    def __str__(self) -> str:
        text = described(self)
        return text if self.scale is None else f"{text} after scaling down by {self.scale:.3g}"


def chi_squared_test(statistic: float, dof: int) -> LikelihoodRatioTest:
    from scipy.special import chdtrc

    return LikelihoodRatioTest(statistic, float(chdtrc(dof, statistic)), dof)


def f_test(statistic: float, dof: int, residual_dof: float) -> LikelihoodRatioTest:
    from scipy.special import fdtrc

    return LikelihoodRatioTest(statistic, float(fdtrc(dof, residual_dof, statistic)), dof, residual_dof)


def scaled_test(
    test: LikelihoodRatioTest, design_effects: np.ndarray, reference: Reference
) -> LikelihoodRatioTest:
    """With Rao and Scott's (1984) second-order correction, for a loss that is not the true likelihood.

    Twice the gain is then a sum of squared normals, whose variances are the `design_effects`.
    """
    from scipy.special import chdtrc, fdtrc

    scale = float(design_effects.mean() * np.mean(np.square(reference.scale)))
    ratio = test.statistic / scale / (test.dof if test.residual_dof is None else 1)
    dof = design_effects.sum() ** 2 / np.sum(design_effects**2)
    if np.min(reference.dof) == np.inf:
        return replace(test, p_value=float(chdtrc(dof, dof * ratio)), scale=scale)
    return replace(test, p_value=float(fdtrc(dof, joint_dof(reference.dof), ratio)), scale=scale)


class Maximum(NamedTuple):
    """What the test needs of a fit."""

    log_likelihood: float
    n_free: int
    """The number of independent parameters."""
    n_rows: int | None
    """None where it is not known."""


def likelihood_ratio(larger: Maximum, smaller: Maximum) -> LikelihoodRatioTest:
    """Raises a ValueError where the two are evidently not nested, or not on the same rows."""
    if larger.n_rows and smaller.n_rows and larger.n_rows != smaller.n_rows:
        raise ValueError(
            f"The fits must be on the same rows, but this one has {larger.n_rows:,} and the smaller has "
            f"{smaller.n_rows:,}."
        )
    gain = larger.log_likelihood - smaller.log_likelihood
    check_nested(larger.n_free, smaller.n_free, gain, larger.log_likelihood)
    return chi_squared_test(2 * max(gain, 0.0), larger.n_free - smaller.n_free)


def check_nested(n_larger: int, n_smaller: int, gain: float, log_likelihood: float) -> None:
    """By the numbers of independent parameters, and by the larger model's log-likelihood and its gain."""
    if (dof := n_larger - n_smaller) < 1:
        way_out = "Call lr_test on the larger fit." if dof else "Compare models of one size by their aic."
        raise ValueError(
            f"The smaller model must have fewer independent parameters, but it has {n_smaller} and this "
            f"one has {n_larger}. {way_out}"
        )
    if gain < -tie(log_likelihood):
        raise ValueError(
            f"The smaller model has the higher log-likelihood, by {-gain:.4g}. So it is not nested in this "
            "one, or the rows or the densities' constants differ, or this fit is only a local maximum."
        )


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
    is_outside = np.linalg.norm(left, axis=0) > IN_SPAN * np.linalg.norm(centered, axis=0)
    is_foreign = is_outside & (np.ptp(columns, axis=0) > 0)
    for j in np.flatnonzero(is_foreign):
        is_foreign[j] = not any(_follows_labels(columns[:, j], labels) for labels in known.T)
    return is_foreign


def _follows_labels(column: np.ndarray, labels: np.ndarray) -> bool:
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    return 2 * len(firsts) <= len(labels) and np.array_equal(column, column[firsts][codes])

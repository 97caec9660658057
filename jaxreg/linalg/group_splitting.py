"""Minimise convex quadratics that share a Hessian, each plus its own multiple of a sum of group norms.

It is Douglas-Rachford splitting, or ADMM, with Anderson acceleration. One inverse serves all the problems and
all their steps, so a step is a matrix product and a block soft-threshold.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.anderson import Anderson
from jaxreg.linalg.hessians import Hessian
from jaxreg.linalg.partition import Partition

_MOST_STEPS = 250  # Ten to a hundred are usual. Newton's method is quicker where more are needed.
_RELAXATION = 1.5
# The splitting converges fastest where a group's stiffness lies between the curvatures of the two terms.
_SHARE_OF_NORM = 0.3  # It is this share of the norm's curvature,
_LEAST_STIFFNESS = 0.03  # but at least this share of the quadratic's, and at most all of it.
_L1_STIFFNESS = 0.3  # The share for an entry with only an l1 term.
_TINY = np.finfo(float).tiny


class GroupTerms(NamedTuple):
    """For problem `i`, `factors[i] * sum(groups.norms(weights * x)) + thresholds[i] @ abs(x)`."""

    groups: Partition
    weights: np.ndarray
    factors: np.ndarray
    thresholds: np.ndarray


class GroupSplitting:
    """Within a group its metric follows the squared weights, which makes the proximal map explicit."""

    def __init__(self, hessian: Hessian, terms: GroupTerms, near: np.ndarray) -> None:
        """`near` is a point near the minimisers."""
        self.terms, self.diagonal = terms, hessian.diagonal
        groups, weights, is_grouped = terms.groups, terms.weights, terms.weights > 0
        self.stiffness = _stiffness(self.diagonal, terms, near)
        alone = self.diagonal * np.where(terms.thresholds.any(axis=0), _L1_STIFFNESS, _LEAST_STIFFNESS)
        self.metric = np.where(is_grouped, self.stiffness[groups.numbers] * weights**2, alone)
        self.inverse_times = hessian.shifted_inverse(self.metric)
        # For sums over all problems' groups at once. Entries without a weight share a last label.
        labels = np.where(is_grouped, groups.numbers, groups.count)
        self.labels = labels + (groups.count + 1) * np.arange(len(terms.factors))[:, None]
        self.radii = np.outer(terms.factors, np.append(1 / self.stiffness, 0))
        """By problem and label, the norm that the proximal map takes off."""

    def minimizers(
        self, which: np.ndarray, slopes: np.ndarray, starts: np.ndarray, enough: np.ndarray, share: float
    ) -> np.ndarray:
        """For `which` problems, given the quadratics' slopes at the starts. NaN where the steps ran out.

        A problem ends once its KKT residuals, over the roots of the Hessian's diagonal, are about `enough`,
        or this `share` of the first ones.
        """
        found, live = np.full(starts.shape, np.nan), np.arange(len(starts))
        roots, anderson = np.sqrt(self.metric), Anderson(*starts.shape)
        to_residual = (self.diagonal + self.metric) / np.sqrt(self.diagonal)
        shifted = starts - slopes / self.metric
        for step in range(_MOST_STEPS):
            points = self._prox(which[live], shifted)
            reflected = 2 * points - shifted - starts
            gaps = starts + self.inverse_times(self.metric * reflected - slopes) - points
            residuals = abs(gaps * to_residual).max(axis=1)
            if not step:
                enough = np.maximum(enough, share * residuals)
            if (is_done := residuals <= enough).any():
                found[live[is_done]] = points[is_done]
                live, shifted, gaps, starts, slopes, enough = (
                    part[~is_done] for part in (live, shifted, gaps, starts, slopes, enough)
                )
            if not len(live) or not np.isfinite(residuals.sum()):
                break
            shifted = anderson.extrapolated(live, gaps * roots, shifted + _RELAXATION * gaps)
        return found

    def _prox(self, which: np.ndarray, points: np.ndarray) -> np.ndarray:
        if self.terms.thresholds.any():
            thresholds = self.terms.thresholds[which] / self.metric
            points = points - np.clip(points, -thresholds, thresholds)
        labels, radii = self.labels[: len(which)], self.radii[which].ravel()
        norms = np.sqrt(np.bincount(labels.ravel(), np.ravel(points * self.terms.weights) ** 2, len(radii)))
        kept = 1 - radii / np.maximum(np.maximum(norms, radii), _TINY)
        return points * kept[labels] + 0.0  # The sum turns -0.0 into 0.0.


def _stiffness(diagonal: np.ndarray, terms: GroupTerms, near: np.ndarray) -> np.ndarray:
    """For each group, the metric of its weighted entries."""
    groups, is_grouped = terms.groups, terms.weights > 0
    logs = np.log(diagonal) - 2 * np.log(np.where(is_grouped, terms.weights, 1))
    of_quadratic = np.exp(groups.sums(logs * is_grouped) / np.maximum(groups.sums(1.0 * is_grouped), 1))
    radii = groups.norms(terms.weights * near)
    of_norm = np.divide(terms.factors.max(), radii, out=np.full(len(radii), np.inf), where=radii > 0)
    return np.clip(_SHARE_OF_NORM * of_norm, _LEAST_STIFFNESS * of_quadratic, of_quadratic)

"""Errors of a fit with smooths or random effects: the posterior's, with the learned penalty as the prior.

The prior adds the expected square of the smoothing bias to the estimates' variance. So a band covers at its
level on average across the curve (Nychka, 1988), though less at sharp peaks and more where the curve is flat.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference.bread.curvature import Bread, Optimum
from jaxreg.inference.coordinates import Whitened
from jaxreg.inference.reports.summary import Summary
from jaxreg.inputs.smooths import Ridge, Smooth, ridges, ridges_called
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives.smoothed import SmoothedProblem

_NEARLY_ALL = 0.9  # With more of its columns in use, a smooth is held back by its knots, not by its penalty.
_SHRUNK_AWAY = 0.05  # A smaller part of a degree of freedom does not count in a test.


class SmoothedOptimum(Optimum):
    problem: SmoothedProblem

    @property
    def n_fitted(self) -> int:
        return round(self.problem.edf)

    def prior_variance(self, bread: Bread) -> np.ndarray:
        return bread.whitened.finish(self.problem.prior_variance)

    @cached_property
    def whitened(self) -> Whitened:
        """They span every penalised direction, since the prior leaves a variance where no row reaches."""
        problem, columns = self.problem, self.problem.columns
        ridge, skip = problem.penalty.curvature, int(columns.intercept)
        dropped = columns.dependence(np.flatnonzero(ridge[skip:] == 0)).dropped
        kept = np.delete(np.arange(problem.size), skip + dropped)
        # The ridge is measured against the loss's curvature, as if that were alike in all rows.
        curvature = np.trace(problem.hessian - np.diag(ridge)) / np.trace(problem.metric)
        matrix = problem.metric + np.diag(ridge / curvature)
        basis = np.zeros((problem.size, len(kept)))
        basis[kept] = triangular_inverse(cholesky(matrix[np.ix_(kept, kept)]))
        return Whitened(problem.scaling, basis, False)

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.whitened.finish(self.problem.metric) * self.problem.weight

    def _fitted_dof(self, share: np.ndarray) -> float:
        return self.problem.edf

    def _penalty_part(self) -> np.ndarray:
        rooted = self.whitened.basis * np.sqrt(self.problem.weight * self.problem.penalty.curvature)[:, None]
        return rooted.T @ rooted


def with_smooths_spelled(fit: Any, hypothesis: Any) -> Any:
    """With each smooth that it names as the smoothest of its columns, one for each degree of freedom.

    The others are shrunk to nothing whatever the truth, so to count them would leave a test no power.
    """

    def spelled(name: str) -> list[str]:
        found = ridges_called(fit.encoder.design, name)
        smooths = [ridge for ridge in found if isinstance(ridge.factor, Smooth)]
        if name in fit.names or not smooths:
            return [name]
        counts = [max(math.ceil(fit.smooths[ridge.name].edf - _SHRUNK_AWAY), 1) for ridge in smooths]
        columns = np.concatenate([ridge.columns[:n] for ridge, n in zip(smooths, counts, strict=True)])
        return [fit.names[fit.has_intercept + column] for column in columns]

    if isinstance(hypothesis, str):
        return hypothesis if (names := spelled(hypothesis)) == [hypothesis] else names
    if isinstance(hypothesis, list | tuple) and all(isinstance(name, str) for name in hypothesis):
        return [one for name in hypothesis for one in spelled(name)]
    return hypothesis


def with_smooths(summary: Summary, fit: Any) -> Summary:
    """With a line for each smooth and random effect, in place of the rows of its coefficients."""
    if not (found := ridges(fit.encoder.design)):
        return summary
    facts = summary.facts | {"Degrees of freedom": f"{fit.edf:.2f} effective, in all"}
    for ridge in found:
        edf, deviation = fit.smooths[ridge.name]
        spread = "" if deviation is None else f", standard deviation {deviation:.4g}"
        facts[ridge.name] = f"edf {edf:z.2f} of {len(ridge.columns):,}{spread}"
    unlisted = tuple(dict.fromkeys(ridge.factor.name for ridge in found))
    notes = list(summary.notes)
    if cramped := [ridge.name for ridge in found if _lacks_knots(ridge, fit.smooths[ridge.name].edf)]:
        notes.append(
            f"The knots of {listed(cramped)} are nearly all in use. If the truth bends more than they can, "
            "the band does not cover it. Raise k to find out."
        )
    return replace(summary.keeping(~is_smoothed(fit)), facts=facts, unlisted=unlisted, notes=notes)


def _lacks_knots(ridge: Ridge, edf: float) -> bool:
    """A column of fewer values than `k` has a knot at each, and can use no more."""
    factor, n_columns = ridge.factor, len(ridge.columns)
    return (
        isinstance(factor, Smooth) and n_columns + 1 == factor.call.n_knots and edf > _NEARLY_ALL * n_columns
    )


def is_smoothed(fit: Any) -> np.ndarray:
    """Which of `params.ravel()` belong to smooths and random effects, and say little one by one."""
    marks = np.zeros(fit.params.size, bool)
    for ridge in ridges(fit.encoder.design):
        marks[fit.has_intercept + ridge.columns] = True
    return marks

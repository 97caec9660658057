"""Errors of a fit with smooths or random effects: the posterior's, with the learned penalty as the prior.

The prior adds the expected square of the smoothing bias to the estimates' variance. So a band covers at its
level on average across the curve (Nychka, 1988), though less at sharp peaks and more where the curve is flat.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.inference.coordinates import Whitened
from jaxreg.inference.curvature import Bread, Optimum
from jaxreg.inference.summary import Summary
from jaxreg.inputs.smooths import RandomEffect, ridges
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives.smoothed import SmoothedProblem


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


def new_level_variances(fit: Any, X: Any) -> Iterator[tuple[np.ndarray, int]]:
    """For each random effect, its variance in the rows whose level is new, and its degrees of freedom."""
    design = fit.encoder.design
    random = [ridge for ridge in ridges(design) if isinstance(ridge.factor, RandomEffect)]
    table = fit.encoder.read(X) if random else None
    for ridge in random:
        if (is_new := ridge.factor.codes(table) < 0).any():
            multiples = ridge.multiples(design, table)
            yield (
                is_new * (multiples * fit.smooths[ridge.name].deviation) ** 2,
                max(len(ridge.columns) - 1, 1),
            )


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
    return replace(summary.keeping(~is_smoothed(fit)), facts=facts, unlisted=unlisted)


def is_smoothed(fit: Any) -> np.ndarray:
    """Which of `params.ravel()` belong to smooths and random effects, and say little one by one."""
    marks = np.zeros(fit.params.size, bool)
    for ridge in ridges(fit.encoder.design):
        marks[fit.has_intercept + ridge.columns] = True
    return marks

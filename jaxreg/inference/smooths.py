"""Errors of a fit with smooths or random effects: the posterior's, with the learned penalty as the prior.

The prior adds the expected square of the smoothing bias to the estimates' variance. So a band covers at its
level on average across the curve (Nychka, 1988), though less at sharp peaks and more where the curve is flat.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.inference.coordinates import Whitened
from jaxreg.inference.curvature import Bread, Optimum
from jaxreg.inference.summary import Summary
from jaxreg.inputs.smooths import ridges
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.objectives.smoothed import SmoothedProblem


class SmoothedOptimum(Optimum):
    problem: SmoothedProblem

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
        return float(np.trace(share))

    def _penalty_part(self) -> np.ndarray:
        rooted = self.whitened.basis * np.sqrt(self.problem.weight * self.problem.penalty.curvature)[:, None]
        return rooted.T @ rooted


class Smooths:
    """The members of a fit that describe its smooths."""

    @property
    def edf(self: Any) -> float | None:
        """The effective degrees of freedom in all, the intercept included. `aic` and `bic` count these.

        Without smooths it is the number of independent parameters; None under a penalty that was given.

        >>> import jaxreg
        >>> x = np.linspace(0, 1, 50)
        >>> wave = {"x": x, "y": np.sin(6 * x) + np.cos(99 * x) / 3}
        >>> round(jaxreg.fit("y ~ s(x)", wave).edf), jaxreg.fit("y ~ x", wave).edf
        (7, 2)
        """
        return self._analysis.goodness.n_free


def with_smooths(summary: Summary, fit: Any) -> Summary:
    """With a line for each smooth and random effect, in place of the rows of its coefficients."""
    if not (found := ridges(fit.encoder.design)):
        return summary
    shown = np.ones(len(fit.params), bool)
    facts = summary.facts | {"Degrees of freedom": f"{fit.edf:.2f} effective, in all"}
    for ridge in found:
        shown[fit.has_intercept + ridge.columns] = False
        edf, deviation = fit.smooths[ridge.name]
        spread = "" if deviation is None else f", standard deviation {deviation:.4g}"
        facts[ridge.name] = f"edf {edf:z.2f} of {len(ridge.columns):,}{spread}"
    rows = np.flatnonzero(shown)
    table = {
        key: column[rows] if isinstance(column, np.ndarray) else [column[j] for j in rows]
        for key, column in summary.table.items()
    }
    return replace(summary, facts=facts, table=table)

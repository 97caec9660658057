"""Likelihood-ratio tests and profiles of linear fits: which fits have them, and on which kind of errors."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.curvature import Optimum
from jaxreg.inference.likelihood_ratio import LikelihoodRatioTest, check_nested
from jaxreg.inference.nesting import lacking_axes, matching_rows
from jaxreg.inference.submodels import Submodels
from jaxreg.rows import Block

T = TypeVar("T")

_OVERDISPERSED = 2.0
"""Counts are taken to vary more than their loss says once their dispersion passes 1 by this many of its
standard errors. An excess that goes unnoticed is then too small to raise a test's size by much."""


def with_submodels(fit: Any, wanted: str, task: Callable[[Submodels], T], errors: dict[str, Any]) -> T:
    """`errors` holds `kind`, `groups` and the like, as the user gave them."""
    optimum = _optimum(fit, wanted)
    if all(value is None for value in errors.values()) and _has_classical_counts(fit):
        errors = errors | {"kind": "classical"}
    submodels = Submodels(optimum, fit._estimates(**errors))
    return fit._analysis.computed(wanted, lambda _: task(submodels))


def refuse_limits(fit: Any, wanted: str) -> None:
    """Refits keep the fit's equalities, but not its inequalities."""
    if fit.problem is None:
        return
    restraint = fit.encoder.expansion and fit.encoder.expansion.restraint
    if restraint or fit.problem.penalty.has_inequalities:
        raise NoErrorsError(
            f"A refit could meet a bound or an inequality, where {wanted} would not hold. Fit without them."
        )


def ratio_test(larger: Any, smaller: Any, errors: dict[str, Any]) -> LikelihoodRatioTest:
    own, other = _optimum(larger, "lr_test"), _optimum(smaller, "lr_test")
    if larger.data.source is None or smaller.data.source is None:
        raise ValueError("lr_test compares the fits row by row, and these came in batches. Use anova().")
    if not _is_same_loss(larger, smaller):
        raise ValueError(
            f"The fits must have the same loss, but this one has {larger.loss} and the smaller has "
            f"{smaller.loss}. Compare them by their aic."
        )
    matches = matching_rows(larger.data.source, smaller.data.source)

    def task(submodels: Submodels) -> LikelihoodRatioTest:
        x = smaller.encoder.matrix(smaller.data.source.inputs)
        axes = lacking_axes(own, other, x, matches, smaller.names)
        size, rise = submodels.basis.shape[1], other.total_loss - own.total_loss
        dispersion = 1.0 if own.is_dispersion_known else own.observed.dispersion
        check_nested(size, size - axes.shape[1], rise / dispersion, own.total_loss / dispersion)
        return submodels.test(rise, axes)

    return with_submodels(larger, "lr_test", task, errors)


def _optimum(fit: Any, wanted: str) -> Optimum:
    """It raises where a difference of losses would mean nothing."""
    analysis = fit._analysis
    optimum: Optimum = analysis.computed(wanted, lambda optimum: optimum)
    if fit.encoder.has_smooths:
        raise NoErrorsError(
            f"Smooths and random effects are penalised, so {wanted} does not hold for them. Compare fits by "
            "their aic, or use wald_test."
        )
    if analysis.penalized:
        raise NoErrorsError(
            f"A penalty has moved the estimates off the likelihood's maximum, which {wanted} needs. Fit "
            "without it."
        )
    if analysis.refusal:
        raise NoErrorsError(analysis.refusal)
    if families.is_robust(fit.loss) or optimum.is_kinked:
        raise NoErrorsError(
            f"{fit.loss} loss is no smooth log-likelihood, which {wanted} needs. Use wald_test or the usual "
            "conf_int."
        )
    if not fit.converged:
        raise NoErrorsError(f"A fit did not converge, and {wanted} needs the minimum. {fit.message}")
    return optimum


def _has_classical_counts(fit: Any) -> bool:
    """Whether the targets are counts that vary no more than their loss says, by Pearson's statistic."""
    likelihood = families.distribution(fit.loss)
    if likelihood is None or fit.has_weights or fit._analysis.default_kind == "classical":
        return False
    covariance = fit._analysis.covariance("classical")
    excess = (covariance.dispersion - 1) * np.sqrt(max(covariance.residual_dof, 0) / 2)
    return not excess > _OVERDISPERSED


def _is_same_loss(larger: Any, smaller: Any) -> bool:
    own, other = larger.loss, smaller.loss
    if own.n_predictors != other.n_predictors or own.is_custom != other.is_custom:
        return False
    if not own.is_custom:
        return own.family == other.family and own.parameters == other.parameters
    # A user's functions are the same if they have the same values.
    problem = smaller.problem
    point = problem.per_predictor(problem.scaling).to_inner(smaller.working_params.ravel())

    def totals(block: Block) -> np.ndarray:
        linear = problem.predict(block, point)
        return np.array([loss.derivatives(linear, block.y)[0] for loss in (own, other)]) @ block.weights

    return bool(
        np.isclose(*larger._analysis.computed("lr_test", lambda _: problem.rows.reduce(totals)), 1e-10, 0)
    )

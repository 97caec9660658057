"""Likelihood-ratio tests and profiles of linear fits: which fits have them, and on which kind of errors."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.covariance import ErrorOptions, NoErrorsError
from jaxreg.inference.diagnostics.dispersion import varies_as_assumed
from jaxreg.inference.predictions.weighting import are_whole_trials, kind_of_targets
from jaxreg.inference.testing.anova import Anova, terms_of, type_two_tests
from jaxreg.inference.testing.likelihood_ratio import LikelihoodRatioTest, check_nested
from jaxreg.inference.testing.nesting import lacking_axes
from jaxreg.inference.testing.submodels import Submodels
from jaxreg.losses import poisson
from jaxreg.rows import Block

T = TypeVar("T")

_SAME_LOSS = 1e-10  # Relative. Two ways to write one function differ by no more.


def ratio_test(larger: Any, smaller: Any, errors: ErrorOptions) -> LikelihoodRatioTest:
    own, other = _optimum(larger, "lr_test"), _optimum(smaller, "lr_test")
    if larger.data.source is None or smaller.data.source is None:
        raise ValueError("lr_test compares the fits row by row, and these came in batches. Use anova().")
    if larger.loss.is_firth:
        raise ValueError(
            "Two fits with Firth's correction have different penalties. Use anova(), which keeps one."
        )
    if not _is_same_loss(larger, smaller):
        raise ValueError(
            f"The fits must have the same loss, but this one has {larger.loss} and the smaller has "
            f"{smaller.loss}. Compare them by their aic."
        )

    def task(submodels: Submodels) -> LikelihoodRatioTest:
        names = smaller.encoder.parameter_names(other.problem.columns.intercept)
        axes = lacking_axes(own, other, larger.data, smaller.data, names)
        size, rise = submodels.basis.shape[1], other.total_loss - own.total_loss
        if larger.loss.is_estimated and smaller.loss.is_estimated:
            rise = _gain_in_log_likelihood(larger, smaller)
        dispersion = 1.0 if own.is_dispersion_known else own.observed.dispersion
        check_nested(size, size - axes.shape[1], rise / dispersion, own.total_loss / dispersion)
        return submodels.test(rise, axes)

    return _with_submodels(larger, "lr_test", task, errors)


def term_tests(fit: Any, errors: ErrorOptions) -> Anova:
    def task(submodels: Submodels) -> Anova:
        terms = terms_of(fit.encoder, fit.params.shape, fit.layout if fit.loss.has_layout else None)
        facts = {"Tests": "likelihood ratio, type II", "Variance": submodels.estimates.covariance.label}
        title = f"{fit.formula or fit.target}: {fit.loss} loss"
        return Anova([term.name for term in terms], type_two_tests(terms, submodels), title, facts)

    _refuse_limits(fit, "anova")
    return _with_submodels(fit, "anova", task, errors)


def profile_intervals(fit: Any, chosen: np.ndarray, level: float, errors: ErrorOptions) -> np.ndarray:
    """Of the parameters at these positions."""

    def task(submodels: Submodels) -> np.ndarray:
        names = fit.flat_names
        return np.reshape([submodels.interval(j, names[j], level) for j in chosen], (-1, 2))

    _refuse_limits(fit, "a profile")
    return _with_submodels(fit, "a profile", task, errors)


def _with_submodels(fit: Any, wanted: str, task: Callable[[Submodels], T], errors: ErrorOptions) -> T:
    optimum = _optimum(fit, wanted)
    if all(value is None for value in errors) and _has_classical_counts(fit):
        errors = errors._replace(kind="classical")
    submodels = Submodels(optimum, fit._estimates(*errors))
    return fit._analysis.computed(wanted, lambda _: task(submodels))


def _refuse_limits(fit: Any, wanted: str) -> None:
    """Refits keep the fit's equalities, but not its inequalities."""
    if fit.problem is None:
        return
    restraint = fit.encoder.expansion and fit.encoder.expansion.restraint
    if restraint or fit.problem.penalty.has_inequalities:
        raise NoErrorsError(
            f"A refit could meet a bound or an inequality, where {wanted} would not hold. Fit without them."
        )


def _optimum(fit: Any, wanted: str) -> Optimum:
    """It raises where a difference of losses would mean nothing."""
    analysis = fit._analysis
    optimum: Optimum = analysis.computed(wanted, lambda optimum: optimum)
    if fit.encoder.has_smooths:
        raise NoErrorsError(
            f"Smooths and random effects are penalised, so {wanted} does not hold for them. Compare fits by "
            "their aic, or use wald_test."
        )
    # Under other losses the effects' noise inflates the ratio; and only least squares needs no refits.
    is_served = fit.loss.is_squared or (wanted == "lr_test" and fit.loss == poisson)
    if optimum.n_absorbed and not is_served:
        raise ValueError(
            f"With absorbed effects, {wanted} is not available for {fit.loss} loss. Use wald_test or the "
            "usual conf_int."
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
    """Whether the targets are counts that vary as their loss says, though their default errors allow more."""
    analysis = fit._analysis
    if fit.loss.is_custom or analysis.default_kind == "classical":
        return False
    if fit.has_weights and not analysis.computed("errors", _weights_are_sizes):
        return False
    return analysis.computed("errors", varies_as_assumed)


def _weights_are_sizes(optimum: Optimum) -> bool:
    """Whether they are the trials of shares, or the exposures of Poisson rates."""
    if optimum.loss.is_share:
        return are_whole_trials(optimum)
    return optimum.loss == poisson and kind_of_targets(optimum) == "rates"


def _gain_in_log_likelihood(larger: Any, smaller: Any) -> float:
    """Where each fit has its own alpha, the terms that the loss leaves out no longer cancel."""
    if larger.log_likelihood is None:
        raise NoErrorsError("These weighted targets are not counts, so they have no likelihood. Use anova().")
    return larger.log_likelihood - smaller.log_likelihood


def _is_same_loss(larger: Any, smaller: Any) -> bool:
    own, other = larger.loss, smaller.loss
    if own.n_predictors != other.n_predictors or own.is_custom != other.is_custom:
        return False
    if not own.is_custom:
        are_estimated = own.is_estimated and other.is_estimated
        return own.family == other.family and (are_estimated or own.parameters == other.parameters)
    # A user's functions are the same if they have the same values.
    optimum = _optimum(smaller, "lr_test")

    def totals(block: Block) -> np.ndarray:
        linear = optimum.predictions(block)
        return np.array([loss.derivatives(linear, block.y)[0] for loss in (own, other)]) @ block.weights

    first, second = smaller._analysis.computed("lr_test", lambda _: optimum.rows.reduce(totals))
    return bool(abs(first - second) <= _SAME_LOSS * abs(second))

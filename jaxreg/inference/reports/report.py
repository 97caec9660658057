"""What a summary says: the measures that have a meaning for this fit, and what the reader should know."""

from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inference import families
from jaxreg.inference.analysis import Analysis
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.reports.ratios import ratio_columns, ratio_name
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.smooths import is_smoothed

_MOST_TESTED = 500  # Beyond it, a test of all slopes would take longer than the rest of the summary.
_MOST_CENTERS = 20  # Corrected estimates that a note lists.
_OVERDISPERSED = 1.2  # Classical errors are then a tenth too small.
_MISFIT = 1e-3  # A right model with the right sigma draws a caution this often.


def summarize(fit: Any, estimates: Estimates | str, analysis: Analysis, level: float) -> Summary:
    """`estimates` is the reason where there are no valid errors."""
    subject = fit.formula or fit.target
    title = f"{subject}: {fit.loss} loss" if subject else f"{fit.loss} loss"
    facts = {"Rows": f"{fit.n_rows:,}"} | _measures(fit, analysis.goodness.constant)
    table = {"name": fit.flat_names, "estimate": fit.params.flatten()} | name_columns(fit)
    notes = [str(fit.dropped)] * bool(fit.dropped)
    warnings = []
    if not fit.converged:
        warnings.append(f"The fit did not converge, so none of these numbers can be trusted. {fit.message}")
    if isinstance(estimates, str):
        warnings.append(estimates)
        ratio, statistic, cautions = None, "t", []
    else:
        covariance = estimates.covariance
        statistic = covariance.statistic
        table |= error_columns(estimates, level)
        of_errors, misfit = _facts_of_errors(fit, estimates, analysis)
        facts |= of_errors
        warnings += _withheld(fit, estimates)
        cautions = misfit + _cautions(fit, covariance, analysis.has_sigma)
        if ratio := None if covariance.is_biased else ratio_name(fit):
            table |= ratio_columns(fit, estimates, level)
            if fit.loss.is_vector and fit.loss.is_multinomial:
                cautions.append(f"The odds ratios are those of each class against {str(fit.classes[0])!r}.")
    keys = ("r2", "adjusted_r2") if fit.loss.is_squared else ("pseudo_r2",)
    return Summary(
        title,
        facts,
        table,
        notes + warnings + cautions,
        level,
        statistic,
        ratio,
        measures_of(fit, *keys, "log_likelihood", "aic", "bic"),
        fit.target,
        str(fit.loss),
        tuple(warnings),
    )


def name_columns(fit: Any) -> dict[str, Any]:
    """The columns of a summary's table by which its rows are looked up."""
    if fit.params.ndim == 1:
        return {"name": fit.flat_names}
    return {"name": fit.flat_names, "class": [str(label) for label in fit.classes for _ in fit.names]}


def measures_of(fit: Any, *keys: str) -> dict[str, float]:
    """The number of rows, and those of these attributes that have a value."""
    values = {key: getattr(fit, key) for key in ("n_rows", *keys)}
    return {key: value for key, value in values.items() if value is not None}


def _facts_of_errors(fit: Any, estimates: Estimates, analysis: Analysis) -> tuple[dict[str, str], list[str]]:
    """And a note if the residuals contradict a known sigma."""
    covariance, constant = estimates.covariance, analysis.goodness.constant
    facts: dict[str, str] = {}
    misfit: list[str] = []
    if analysis.has_sigma:
        facts["Chi-squared"], misfit = _against_sigma(fit.deviance, covariance.residual_dof)
    elif _is_dispersed(fit):
        name, power = ("Residual s.d.", 0.5) if fit.loss.is_squared else ("Dispersion", 1)
        dof = round(covariance.residual_dof, 2)
        facts[name] = f"{covariance.dispersion**power:.5g} on {dof:,.10g} degrees of freedom"
    has_intercepts = not fit.is_coef.all()
    if 0 < fit.coef.size <= _MOST_TESTED and not analysis.penalized and constant == has_intercepts:
        with suppress(NoErrorsError):
            slopes = np.equal.outer(np.flatnonzero(fit.is_coef), np.arange(fit.params.size)) * 1.0
            facts["All slopes zero"] = str(estimates.wald(slopes, np.zeros(len(slopes))))
    facts["Standard errors"] = covariance.label
    return facts, misfit


def error_columns(estimates: Estimates, level: float) -> dict[str, np.ndarray]:
    """The columns of a summary's table that follow the estimates."""
    columns = {"stderr": estimates.errors}
    if estimates.covariance.is_biased:
        return columns
    low, high = estimates.intervals(level).T
    return columns | {"statistic": estimates.ratios, "p_value": estimates.p_values, "low": low, "high": high}


def likelihood_fact(fit: Any) -> str:
    """The log-likelihood, with the criteria that the fit has."""
    criteria = {"AIC": fit.aic, "BIC": fit.bic}
    known = [f"{name} {value:,.2f}" for name, value in criteria.items() if value is not None]
    return ", ".join([f"{fit.log_likelihood:,.2f}", *known])


def _against_sigma(squares: float, dof: float) -> tuple[str, list[str]]:
    """The test that the residuals are as large as their known errors say, and a note if it fails."""
    from scipy.special import chdtrc

    fact = f"{squares:,.5g} on {dof:,.10g} degrees of freedom"
    if dof < 1:
        return fact, []
    chance = chdtrc(dof, squares)
    note = (
        f"The residuals are {np.sqrt(squares / dof):.2f} times as large as sigma says. The model is wrong, "
        "or sigma is too small, and then so are classical errors. Sandwich errors follow the residuals."
    )
    return f"{fact}, p = {chance:.3g}", [note] if chance < _MISFIT else []


def _is_overdispersed(covariance: Covariance) -> bool:
    """Whether the dispersion is material, by more than three of its standard errors."""
    error = np.sqrt(2 / max(covariance.residual_dof, 1))
    return bool(covariance.dispersion > _OVERDISPERSED + 3 * error)


def _is_dispersed(fit: Any) -> bool:
    likelihood = families.distribution(fit.loss)
    return likelihood is not None and likelihood.dispersed


def _measures(fit: Any, constant: bool) -> dict[str, str]:
    facts = {}
    if fit.loss.is_squared:
        adjusted = "" if fit.adjusted_r2 is None else f", adjusted {fit.adjusted_r2:z.4f}"
        facts["R squared" if constant else "R squared about 0"] = f"{fit.r2:z.4f}{adjusted}"
    elif fit.deviance is not None:
        facts["Deviance"] = f"{fit.deviance:,.6g}, pseudo R squared {fit.pseudo_r2:z.4f}"
    else:
        facts["Objective"] = f"{fit.value:.6g}"
    if fit.log_likelihood is not None:
        facts["Log-likelihood"] = likelihood_fact(fit)
    return facts


def _withheld(fit: Any, estimates: Estimates) -> list[str]:
    """Why the table has blanks, or intervals that are wider than its errors suggest."""

    def names(chosen: np.ndarray) -> str:
        return listed(list(compress(fit.flat_names, chosen)))

    notes, covariance, aliased = [], estimates.covariance, estimates.aliased
    if aliased.any():
        notes.append(
            f"No errors are given for {names(aliased)}: their columns are linearly dependent (aliased), so "
            "other values would fit equally well."
        )
    if covariance.is_biased:
        return [*notes, covariance.cause]
    if covariance.correction is not None:
        notes.append(_correction_note(fit, estimates))
    reference = estimates.reference
    is_listed = ~aliased & ~is_smoothed(fit)
    unmeasured = np.isnan(estimates.errors * reference.scale) & is_listed
    if unmeasured.any():
        notes.append(
            f"No intervals are given for {names(unmeasured)}: they rest on too few clusters or rows for the "
            "residuals to show their variance."
        )
    widened = (reference.scale != 1) & ~unmeasured & is_listed
    if covariance.n_groups is not None and widened.any():
        units = "spans of time" if covariance.label.startswith("HAC") else "clusters"
        notes.append(f"Few {units} bear on {names(widened)}, so their intervals are widened to match.")
    return notes


def _correction_note(fit: Any, estimates: Estimates) -> str:
    pairs = compress(zip(fit.names, estimates.centers, strict=True), ~is_smoothed(fit))
    centers = [f"{name} = {center:.6g}" for name, center in pairs]
    if len(centers) > _MOST_CENTERS:
        centers[_MOST_CENTERS:] = ["..."]
    return (
        "Few rows to a level bias these estimates. Intervals and tests are centred on corrected ones: "
        f"{', '.join(centers)}."
    )


def _cautions(fit: Any, covariance: Covariance, has_sigma: bool) -> list[str]:
    notes, classical = [], covariance.label == "classical"
    if fit.loss.is_vector and fit.loss.is_multinomial:
        notes.append(
            "Each parameter is measured from its mean over the classes. To compare two classes, give "
            "wald_test an equation between their parameters."
        )
    if fit.loss.is_firth:
        notes.append('Where classes are separated, conf_int(method="profile") and anova() are more accurate.')
    elif fit.has_weights and fit.loss.family.name == "binomial" and not classical:
        notes.append(
            "These errors allow a row's trials to be alike. Classical ones take them as independent."
        )
    elif fit.has_weights and not has_sigma:
        meaning = "precisions (inverse variances)" if _is_dispersed(fit) else "counts of identical cases"
        notes.append(
            f"These errors take the weights as {meaning}. Sandwich errors hold for any weights."
            if classical
            else "These errors take each row as one observation, whatever its weight. For rows that stand "
            "for several identical cases, pass frequencies=."
        )
    are_counts = fit.loss.family.targets is not None and not (_is_dispersed(fit) or fit.loss.is_binary)
    if classical and are_counts and not fit.has_weights and _is_overdispersed(covariance):
        notes.append(
            f"The counts vary {covariance.dispersion:.1f} times as much as {fit.loss} loss assumes, so "
            "classical errors are too small. Sandwich errors allow for that."
        )
    return notes

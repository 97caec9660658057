"""Intervals around predictions."""

from typing import Any

import numpy as np

from jaxreg.fitting.inference import families
from jaxreg.fitting.inference.analysis import NOISE_SCORES, Analysis
from jaxreg.fitting.inference.coordinates import Span, lengths
from jaxreg.fitting.inference.covariance import Covariance
from jaxreg.losses import Loss

_BLOCK_CELLS = 2**18


def prediction_errors(x: Any, span: Span, covariance: Covariance) -> np.ndarray:
    """Each row's standard error on the linear scale; NaN where aliased columns leave it undetermined."""
    errors, step = np.empty(x.shape[0]), max(_BLOCK_CELLS // max(x.shape[1], 1), 64)
    for first in range(0, len(errors), step):
        design = span.frame.design(np.asarray(x[first : first + step], float))
        errors[first : first + step] = np.where(
            span.determines(design), lengths(design @ covariance.root), np.nan
        )
    return errors


def mean_interval(loss: Loss, linear: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Formed on the linear scale, so that a probability stays within 0 and 1."""
    return loss.mean(np.column_stack([linear - reach, linear + reach]))


def covers_targets(loss: Loss) -> bool:
    """Whether `target_interval` knows how a new target is distributed."""
    likelihood = families.distribution(loss)
    return loss.is_squared or families.is_robust(loss) or bool(likelihood and likelihood.quantile)


def target_interval(
    analysis: Analysis,
    covariance: Covariance,
    linear: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    level: float,
) -> np.ndarray:
    """For a new target: its own noise, widened by the uncertainty of its mean."""
    from scipy.special import ndtri

    loss, critical = analysis.loss, covariance.critical(level)
    likelihood, tails = families.distribution(loss), np.array([1 - level, 1 + level]) / 2
    if loss.is_squared:
        return mean_interval(
            loss, linear, critical * np.hypot(errors, np.sqrt(covariance.dispersion / weights))
        )
    if families.is_robust(loss):
        if np.any(weights != 1):
            raise ValueError(f"Under {loss} loss a weight says nothing of a row's noise; leave weights out.")
        # The fit has drawn the residuals in; for least squares these factors would undo that exactly.
        low, middle, high = np.interp([-critical, 0, critical], NOISE_SCORES, analysis.noise)
        stretch = np.sqrt(analysis.n_rows / max(covariance.residual_dof, 1e-6))
        sides = np.hypot(stretch * np.array([middle - low, high - middle]), critical * errors[:, None])
        return (linear + middle)[:, None] + sides * [-1, 1]
    if likelihood is None or likelihood.quantile is None:
        raise ValueError(
            f"{loss} loss does not say how a new target is distributed. "
            "Pass mean=True for the confidence interval of the prediction itself."
        )
    # On a log link the mean's error is relative. The noise keeps its family and takes the total variance.
    mean, doubt = loss.mean(linear), np.expm1(errors**2)
    # Counts often vary more than their loss assumes, and an interval that ignored it would be far too narrow.
    dispersion = covariance.dispersion if likelihood.dispersed else np.fmax(covariance.dispersion, 1)
    variance = dispersion / weights * likelihood.variance(mean, *loss.parameters) + doubt * mean**2
    variance *= (critical / ndtri(tails[1])) ** 2
    return np.column_stack([likelihood.quantile(tail, mean, variance) for tail in tails])

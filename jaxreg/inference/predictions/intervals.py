"""Intervals around predictions."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.analysis import Analysis
from jaxreg.inference.coordinates import Span, lengths
from jaxreg.inference.covariance import Covariance
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.predictions.weighting import NOISE_SCORES
from jaxreg.inference.reference import Reference
from jaxreg.losses import Loss

_BLOCK_CELLS, _FEWEST_ROWS = 2**18, 64  # Of the new rows that are made dense at a time.
_LEAST_DOF = 1e-6  # Stands in for none, to keep a ratio finite.


class MeanErrors(NamedTuple):
    """On the linear scale, for each row."""

    errors: np.ndarray
    """The standard errors; NaN where aliased columns leave the prediction undetermined."""
    critical: np.ndarray
    """How many of them the confidence interval extends to each side."""
    bias: np.ndarray | float = 0.0
    """How far the prediction would move without the penalty."""
    correction: np.ndarray | float = 0.0
    """From the prediction to the centre of its intervals."""

    @property
    def half_width(self) -> np.ndarray:
        return self.errors * self.critical

    def plus(self, errors: np.ndarray, critical: Any) -> "MeanErrors":
        """With an independent error."""
        total, half_width = np.hypot(self.errors, errors), np.hypot(self.half_width, errors * critical)
        return self._replace(errors=total, critical=np.where(total > 0, half_width / total, self.critical))


@np.errstate(all="ignore")
def around_predictions(
    analysis: Analysis,
    estimates: Estimates,
    x: Any,
    linear: np.ndarray,
    level: float,
    is_of_mean: bool,
    weights: np.ndarray | None,
    further: Iterable[tuple[np.ndarray, int]] = (),
) -> np.ndarray:
    """A row `(low, high)` for each of these linear predictions, whose gradients are the rows of `x`.

    `further` are variances of the predictions that no parameter carries, with their degrees of freedom.
    """
    errors = mean_errors(x, estimates.span, estimates.covariance, level)
    for variances, dof in further:
        errors = errors.plus(np.sqrt(variances), Reference(dof).critical(level))
    linear = linear + errors.correction
    if is_of_mean:
        estimates.require_unbiased()
        return mean_interval(analysis.loss, linear, errors.half_width)
    return target_interval(analysis, estimates.covariance, linear, errors, weights, level)


def mean_errors(x: Any, span: Span, covariance: Covariance, level: float) -> MeanErrors:
    errors, critical, bias, correction = np.zeros((4, x.shape[0]))
    step = max(_BLOCK_CELLS // max(x.shape[1], 1), _FEWEST_ROWS)
    for first in range(0, len(errors), step):
        rows = slice(first, first + step)
        design = span.scaling.matrix(np.asarray(x[rows], float))
        errors[rows] = np.where(span.determines(design), lengths(design @ covariance.root), np.nan)
        critical[rows] = covariance.reference(design).critical(level)
        if covariance.bias is not None:
            bias[rows] = design @ covariance.bias
        if covariance.correction is not None:
            correction[rows] = design @ covariance.correction
    return MeanErrors(errors, critical, bias, correction)


def mean_interval(loss: Loss, linear: np.ndarray, half_width: np.ndarray) -> np.ndarray:
    """Formed on the linear scale, so that a probability stays within 0 and 1."""
    return loss.mean(np.column_stack([linear - half_width, linear + half_width]))


def check_new_weights(weights: np.ndarray) -> None:
    for row in np.flatnonzero(~(weights > 0))[:1]:
        raise ValueError(f"weights must be above zero, but row {row} has {weights[row]}.")


def covers_targets(loss: Loss) -> bool:
    """Whether `target_interval` knows how a new target is distributed."""
    likelihood = families.distribution(loss)
    return loss.is_squared or families.is_robust(loss) or bool(likelihood and likelihood.quantile)


def target_interval(
    analysis: Analysis,
    covariance: Covariance,
    linear: np.ndarray,
    mean: MeanErrors,
    weights: np.ndarray | None,
    level: float,
) -> np.ndarray:
    """For a new target: its own noise, widened by the uncertainty of its mean and by a penalty's bias.

    Without `weights`, the new rows are taken to be like the fitted ones.
    """
    around = partial(_around, analysis, covariance, mean=mean, weights=weights, level=level)
    if not covariance.is_biased:
        return around(linear)
    lower, upper = around(linear + np.minimum(mean.bias, 0)), around(linear + np.maximum(mean.bias, 0))
    return np.column_stack([lower[:, 0], upper[:, 1]])


def _around(
    analysis: Analysis,
    covariance: Covariance,
    linear: np.ndarray,
    mean: MeanErrors,
    weights: np.ndarray | None,
    level: float,
) -> np.ndarray:
    loss = analysis.loss
    critical = Reference(np.inf if analysis.has_sigma else covariance.dof).critical(level)
    if not covers_targets(loss):
        raise ValueError(
            f"{loss} loss does not say how a new target is distributed. "
            "Pass mean=True for the confidence interval of the prediction itself."
        )
    if families.is_robust(loss):
        noise, sizes = _robust_noise(analysis, weights)
        low, middle, high = np.interp([-critical, 0, critical], NOISE_SCORES, noise)
        # The fit has drawn the residuals in; for least squares this factor would undo that exactly.
        stretch = np.sqrt(analysis.n_rows / max(covariance.residual_dof, _LEAST_DOF))
        sides = np.hypot(stretch * np.outer(sizes, [middle - low, high - middle]), mean.half_width[:, None])
        return (linear + middle * sizes)[:, None] + sides * [-1, 1]
    dispersion = _dispersion(analysis, covariance, weights)
    if loss.is_squared:
        return mean_interval(loss, linear, np.hypot(mean.half_width, critical * np.sqrt(dispersion)))

    likelihood, normal = families.distribution(loss), Reference(np.inf).critical(level)
    assert likelihood is not None and likelihood.quantile is not None
    # The noise keeps its family and takes the total variance.
    center = loss.mean(linear)
    variance = dispersion * likelihood.variance(center, *loss.parameters) * (critical / normal) ** 2
    if loss.is_share:
        ends = mean_interval(loss, linear, mean.half_width)
        variance += ((ends[:, 1] - ends[:, 0]) / (2 * normal)) ** 2
        shares = np.column_stack([likelihood.quantile(tail, center, variance) for tail in _tails(level)])
        return _possible_shares(shares, weights, dispersion)
    # On a log link the mean's error is relative.
    variance += np.expm1(mean.errors**2) * (center * mean.critical / normal) ** 2
    quantile, targets = likelihood.quantile, analysis.weighting and analysis.weighting.targets
    if targets == "rates" and weights is not None:
        counts = (center * weights, variance * weights**2)
        return np.column_stack([quantile(tail, *counts) / weights for tail in _tails(level)])
    if targets in ("rates", "amounts") and likelihood.discrete:
        quantile = families.rate_quantile
    return np.column_stack([quantile(tail, center, variance) for tail in _tails(level)])


def _possible_shares(shares: np.ndarray, trials: np.ndarray | None, dispersion: Any) -> np.ndarray:
    """The nearest that these trials can give. Without them, an end within half a trial is included."""
    if trials is not None and not (trials % 1).any():
        return np.round(shares * trials[:, None]) / trials[:, None]
    half_trial = np.reshape(dispersion, (-1, 1)) / 2
    low, high = shares[:, :1], shares[:, 1:]
    return np.hstack([np.where(low < half_trial, 0, low), np.where(high > 1 - half_trial, 1, high)])


def _robust_noise(analysis: Analysis, weights: np.ndarray | None) -> tuple[Any, np.ndarray]:
    """The quantiles of a residual, and the new rows' multiples of them."""
    weighting = analysis.weighting
    if weights is not None and weighting is not None:
        return weighting.noise, weights ** (-weighting.power / 2)
    if weights is not None and np.any(weights != 1):
        raise ValueError(
            f"This {analysis.loss} fit has not learned how noise follows a weight; leave weights out."
        )
    return analysis.noise, np.ones(1)


def _dispersion(analysis: Analysis, covariance: Covariance, weights: np.ndarray | None) -> Any:
    """The new rows' variances, as multiples of what the loss assumes."""
    weighting, likelihood = analysis.weighting, families.distribution(analysis.loss)
    if weighting is not None:
        at_unit_weight = 1 if analysis.has_sigma else covariance.dispersion
        return weighting.typical_dispersion if weights is None else at_unit_weight / weights
    # Counts often vary more than their loss assumes, but less only by chance. A share's trials are unknown.
    least = 0 if analysis.loss.is_share or (likelihood is not None and likelihood.dispersed) else 1
    return np.fmax(covariance.dispersion, least) / (1 if weights is None else weights)


def _tails(level: float) -> tuple[float, float]:
    return (1 - level) / 2, (1 + level) / 2

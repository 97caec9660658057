"""The bias that noisy effects pass on to the slopes: the incidental parameters of Neyman and Scott (1948).

A level's effect errs by about `-sum(slopes) / sum(curvatures)`. Expanding the slopes' score to second order
in that error gives the leading term of the bias (Hahn and Newey, 2004), and the terms of several factors add
(Fernández-Val and Weidner, 2016). It vanishes for least squares and Poisson loss.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference import clusters
from jaxreg.inference.coordinates import lengths
from jaxreg.inference.covariance import Covariance
from jaxreg.losses import Loss, poisson, tweedie

_MOST_BIAS = 0.25  # In standard errors. With that much, a 95% interval still covers 94% of the time.
_MOST_REMAINDER = 0.5  # Likewise, for a pessimistic bound on what a correction leaves.
_CHANCE = 3.0  # In its own standard errors: a smaller estimate of the bias may be all noise.
_STEP = 0.1  # Of a typical distance to a row's best. A shorter difference would miss a jump in curvature.
_FARTHEST = 5.0  # In such distances. The expansion says nothing of an effect that errs by more.

_REFUSAL = (
    "The levels of the absorbed factors have so few rows that their noisy effects bias the slopes, by about "
    "{:.1f} standard errors, which is too much to correct reliably. So intervals and tests would not hold, "
    "and stderr() gives only the spread. Least squares and Poisson loss have no such bias."
)


class _Moments(NamedTuple):
    """For each row, with `g`, `h` and `t` for its loss's first three derivatives."""

    squares: np.ndarray
    """Of `g`."""
    curvatures: np.ndarray
    products: np.ndarray
    """Of `g` and `h`."""
    thirds: np.ndarray


def allowed_for(covariance: Covariance, optimum: Any) -> Covariance:
    """With a correction where the bias matters, or with a refusal where that too would leave much."""
    if optimum.loss.is_squared or optimum.loss in (poisson, tweedie(1)) or not covariance.root.size:
        return covariance
    bias, noise = _leading_bias(optimum)
    errors = np.maximum(lengths(covariance.root), np.finfo(float).tiny)
    ratio = np.max(abs(bias) / errors, where=abs(bias) > _CHANCE * noise, initial=0.0)
    if ratio <= _MOST_BIAS:
        return covariance
    # The next term is smaller by about as much as this one is beside the slopes.
    share = 1 - covariance.residual_dof / optimum.n_counted
    if not noise.any():
        share = max(share, np.linalg.norm(bias / errors) / np.linalg.norm(optimum.point / errors))
    if ratio * share <= _MOST_REMAINDER:
        return replace(covariance, correction=-bias)
    return replace(covariance, bias=-bias, cause=_REFUSAL.format(ratio))


def _leading_bias(optimum: Any) -> tuple[np.ndarray, np.ndarray]:
    """In standardised coordinates, with its standard errors."""
    block, whitened, loss = optimum.block, optimum.observed.whitened, optimum.loss
    predictions, weights = optimum.predictions(block), block.weights
    slopes, curvatures = optimum.derivatives(block)
    distance = np.sqrt(weights @ slopes**2 * weights.sum()) / (weights @ abs(curvatures))
    has_labels = (loss.is_binary or loss.is_custom) and bool(np.all((block.y == 0) | (block.y == 1)))
    if has_labels:
        moments = _expected_of_labels(loss, predictions, _STEP * distance)
    else:
        moments = _observed(loss, predictions, block.y, _STEP * distance)
        # The fit has drawn the slopes toward zero.
        kept = np.maximum(1 - optimum.absorbed_leverage(block), 1 / 2)
        moments = moments._replace(squares=moments.squares / kept, products=moments.products / kept)

    of_case, drifts = optimum.case_weights(block), np.zeros(len(weights))
    for codes in optimum.indicators.codes:
        information = np.bincount(codes, weights * abs(moments.curvatures)) + np.finfo(float).tiny ** 0.5
        variances = np.bincount(codes, weights * of_case * moments.squares) / information**2
        if not has_labels:
            variances = np.minimum(variances, (_FARTHEST * distance) ** 2)
        drifts += of_case * moments.products / information[codes] - moments.thirds * variances[codes] / 2

    units = optimum.indicators.codes[optimum.indicators.by_size[0]]
    parts = clusters.totals(units, (weights * drifts, whitened.rows(block)))[0][1] @ whitened.basis.T
    noise = np.zeros(parts.shape[1]) if has_labels else parts.std(axis=0) * np.sqrt(len(parts))
    return parts.sum(axis=0), noise


def _observed(loss: Loss, predictions: np.ndarray, y: np.ndarray, step: float) -> _Moments:
    _, slopes, curvatures = loss.derivatives(predictions, y)
    below, above = (loss.derivatives(predictions + move, y)[2] for move in (-step, step))
    return _Moments(slopes**2, curvatures, slopes * curvatures, (above - below) / (2 * step))


def _expected_of_labels(loss: Loss, predictions: np.ndarray, step: float) -> _Moments:
    """For targets of 0 and 1, under the chances at which each row's slope has a mean of zero."""
    of_zero, of_one = (_observed(loss, predictions, np.full(len(predictions), y), step) for y in (0.0, 1.0))
    up, down = np.sqrt(of_zero.squares), np.sqrt(of_one.squares)
    mixed = (np.array(of_zero) * down + np.array(of_one) * up) / (up + down)
    return _Moments(*np.where(np.isfinite(mixed), mixed, 0))

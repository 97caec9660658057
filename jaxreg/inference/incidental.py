"""The bias that noisy effects pass on to the slopes: the incidental parameters of Neyman and Scott (1948).

A level's effect errs by about `-sum(slopes) / sum(curvatures)`. Expanding the slopes' score to second order
in that error gives the leading term of the bias (Hahn and Newey, 2004), and the terms of several factors add
(Fernández-Val and Weidner, 2016). The whole bias is a series in the share of the rows that the effects use
up, which is about one over the rows to a level.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference import families
from jaxreg.inference.coordinates import lengths
from jaxreg.inference.covariance import MOST_BIAS, MOST_REMAINDER, Covariance
from jaxreg.inference.meat import clusters
from jaxreg.losses import Loss

_CHANCE = 2.5  # In its own standard errors: a smaller estimate of the bias may be all noise.
# Bounds on the series' second term, from simulated panels. It is larger where residuals give the moments.
_NEXT_OF_LABELS, _NEXT_OF_RESIDUALS = 0.5, 6.0
_MOST_SHARE = 0.24  # With four rows or fewer to a level, residuals show too little of the bias to bound it.
_STEP = 0.1  # Of a typical distance to a row's best. A shorter difference would miss a jump in curvature.
_PROBED_ROWS = 200

_REFUSAL = (
    "The absorbed factors have so few rows to a level that their noisy effects bias the slopes, by more than "
    "can be corrected. So intervals and tests would not hold, and stderr() gives only the spread. Least "
    "squares and Poisson loss have no such bias."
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
    if _has_none(optimum):
        return covariance
    has_labels = optimum.has_labels
    bias, noise = _leading_bias(optimum, has_labels)
    errors = np.maximum(lengths(covariance.root), np.finfo(float).tiny)
    ratio = np.max(abs(bias) / errors, where=abs(bias) > _CHANCE * noise, initial=0.0)
    share = 1 - covariance.residual_dof / optimum.n_counted
    if has_labels and ratio > MOST_BIAS:
        # Rows that are all but certain tell a level nothing, which shows in the bias beside the slopes.
        share = max(share, np.linalg.norm(bias / errors) / np.linalg.norm(optimum.point / errors))
    remainder = ratio * share * (share + (_NEXT_OF_LABELS if has_labels else _NEXT_OF_RESIDUALS))
    # A robust loss has no bias where the noise is symmetric or alike in all rows, so there it takes evidence.
    is_hidden = share > _MOST_SHARE and not (has_labels or families.is_robust(optimum.loss))
    if is_hidden or remainder > MOST_REMAINDER:
        return replace(covariance, bias=-bias, cause=_REFUSAL)
    return replace(covariance, correction=-bias) if ratio > MOST_BIAS else covariance


def _has_none(optimum: Any) -> bool:
    """Whether the curvature is `exp(a + b * prediction)` for any target, as for squared and Poisson loss."""
    block = optimum.block.take(np.linspace(0, len(optimum.block.y) - 1, _PROBED_ROWS).astype(np.intp))
    # The fitted ones alone may take too few values to show a bend.
    predictions = optimum.predictions(block) + np.linspace(-1, 1, _PROBED_ROWS)
    logs = np.log(optimum.loss.derivatives(predictions, block.y)[2])
    design = np.column_stack([np.ones(_PROBED_ROWS), predictions - predictions.mean()])
    return bool(np.isfinite(logs).all() and np.allclose(design @ np.linalg.lstsq(design, logs)[0], logs))


def _leading_bias(optimum: Any, has_labels: bool) -> tuple[np.ndarray, np.ndarray]:
    """In standardised coordinates, with its standard errors."""
    block, whitened, loss = optimum.block, optimum.observed.whitened, optimum.loss
    predictions, weights, of_case = optimum.predictions(block), block.weights, optimum.case_weights(block)
    (slopes, curvatures), indicators = optimum.derivatives(block), optimum.whole.indicators
    distance = np.sqrt(weights @ slopes**2 * weights.sum()) / (weights @ abs(curvatures))
    if has_labels:
        moments = _expected_of_labels(loss, predictions, _STEP * distance)
        if loss.is_share:
            moments = moments._replace(squares=moments.squares * optimum.expected.dispersion / of_case)
    else:
        moments = _observed(loss, predictions, block.y, _STEP * distance)
        # The fit has drawn the slopes toward zero.
        kept = np.maximum(1 - optimum.absorbed_leverage(block), 1 / 2)
        moments = moments._replace(squares=moments.squares / kept, products=moments.products / kept)

    drifts = np.zeros(len(weights))
    for codes in indicators.codes:
        information = np.bincount(codes, weights * abs(moments.curvatures)) + np.finfo(float).tiny ** 0.5
        variances = np.bincount(codes, weights * of_case * moments.squares) / information**2
        if not has_labels:  # A few levels of little curvature would drown the estimate in noise.
            variances = np.minimum(variances, distance**2)
        drifts += of_case * moments.products / information[codes] - moments.thirds * variances[codes] / 2

    z, units = whitened.rows(block), indicators.codes[indicators.by_size[0]]
    [(_, sums)] = clusters.totals(units, (weights * drifts, z), (weights * slopes, z))
    parts, scores = np.hsplit(sums, 2)
    bias = whitened.basis @ parts.sum(axis=0)
    if has_labels:
        return bias, np.zeros(len(bias))
    # What follows the levels' scores adds no noise, since the fit makes their sum zero.
    parts = (parts - scores @ np.linalg.lstsq(scores, parts)[0]) @ whitened.basis.T
    return bias, parts.std(axis=0) * np.sqrt(len(parts))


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

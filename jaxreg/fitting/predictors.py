"""What a loss of several predictors learns from the targets: its size, and where to start."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.errors import NoMinimumError
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.losses.predictors import VectorLoss

_MOST_PARAMETERS = 50_000_000
_FEW_CLASSES = 20  # So many are never mistaken for measurements.


def targets_of(loss: Any) -> str:
    """How `read` is to take `y` under this loss."""
    if not isinstance(loss, VectorLoss):
        return "one"
    return "labels" if loss.size is None or loss.is_multinomial else "numbers"


def settled_for(loss: VectorLoss, data: Data) -> VectorLoss:
    """The loss as it applies to these targets, which are checked. One that is settled already stays so."""
    if loss.origin is not None:
        return loss
    is_counted = loss.size is None or loss.is_multinomial
    count = len(data.classes or ()) if is_counted else loss.n_predictors
    width = data.intercept + data.rows.n_columns
    if count * width > _MOST_PARAMETERS:
        raise ValueError(
            f"{count:,} classes or predictions of {width:,} parameters each are over the limit of "
            f"{_MOST_PARAMETERS:,} in all."
        )
    if not width:
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    if data.offset is not None:
        arrays.check_offset_shape(data.offset, (count,))
    targets = _labels(loss, data) if is_counted and data.y.ndim == 1 else _numbers(loss, data)
    has_shares = loss.is_multinomial and data.intercept
    origin = _log_shares(data, targets, count) if has_shares else np.zeros(count)
    if data.offset is not None and data.intercept:
        origin = origin - _mean_offset(data)
    return replace(loss.settled(count, targets, np.float64), origin=origin)


def _labels(loss: VectorLoss, data: Data) -> np.ndarray:
    if len(classes := data.classes or ("",)) < 2:
        raise ValueError(f"y must hold at least two classes, but every row has {classes[0]!r}.")
    has_fractions = any(isinstance(label, float) and label % 1 for label in classes)
    if has_fractions and len(classes) > max(_FEW_CLASSES, len(data.y) / 2):
        raise ValueError(
            f"y must hold labels for {loss} loss, but it looks like measurements: it has "
            f"{len(classes):,} different values in {len(data.y):,} rows."
        )
    return np.asarray(data.y, np.int64)


def _numbers(loss: VectorLoss, data: Data) -> np.ndarray:
    """With zeros in the rows of weight zero."""
    y = np.array(data.y, np.float64)
    if data.weights is not None:
        y[data.weights == 0] = 0
    is_valid = np.isfinite(y) & (y >= 0) if loss.is_multinomial else np.isfinite(y)
    for row in np.flatnonzero(~is_valid.reshape(len(y), -1).all(axis=1))[:1]:
        wanted = "finite and not negative" if loss.is_multinomial else "finite"
        raise ValueError(f"y must be {wanted}, but row {data.resident.position(row)} has {y[row]}.")
    return y


def _mean_offset(data: Data) -> np.ndarray:
    if data.weights is None:
        return data.offset.mean(axis=0)
    counted = data.weights > 0
    return np.average(data.offset[counted], 0, data.weights[counted])


def _log_shares(data: Data, y: np.ndarray, count: int) -> np.ndarray:
    """The best constant model of the classes."""
    shares = np.bincount(y, data.weights, count) if y.ndim == 1 else np.average(y, 0, data.weights)
    if not shares.all():
        raise NoMinimumError(
            f"No minimum exists: class {(data.classes or ())[shares.argmin()]!r} has no rows of positive "
            "weight, so its intercept falls for ever. Check y and weights.",
            ["intercept"],
        )
    return np.log(shares) - np.log(shares).mean()

"""How far predictions lie from targets."""

from typing import Any

import numpy as np

from jaxreg.losses import Loss

METRICS = ("mse", "rmse", "mae", "r2", "loss")


def check_metric(metric: Any) -> None:
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, or a function (y, predicted), not {metric!r}.")


def is_linear(scale: str) -> bool:
    """Whether a prediction's `scale` is the one before the link."""
    if scale not in ("mean", "linear"):
        raise ValueError(f"scale must be 'mean' or 'linear', not {scale!r}.")
    return scale == "linear"


@np.errstate(all="ignore")
def on_scale(loss: Loss, linear: np.ndarray, scale: str) -> np.ndarray:
    return linear if is_linear(scale) else loss.mean(linear)


def row_errors(metric: str, loss: Loss, linear: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's loss, or its absolute or squared error. Call it inside `working`."""
    if metric == "loss":
        return (linear - y) ** 2 / 2 if loss.is_squared else loss.derivatives(linear, y)[0]
    misses = y - loss.mean(linear)
    return np.abs(misses) if metric == "mae" else misses**2


def measure(metric: Any, loss: Loss, linear: np.ndarray, y: np.ndarray, weights: Any = None) -> float:
    """The metric's weighted mean. A function is called as scikit-learn's are. Call it inside `working`."""
    check_metric(metric)
    y = np.asarray(y, np.float64)
    if weights is not None and not weights.all():
        linear, y, weights = (part[weights > 0] for part in (linear, y, weights))
    if callable(metric):
        return float(metric(y, loss.mean(linear), **({} if weights is None else {"sample_weight": weights})))
    error = np.average(row_errors(metric, loss, linear, y), weights=weights)
    if metric == "r2":
        spread = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
        return float(1 - error / spread) if np.ptp(y) else np.nan
    return float(np.sqrt(error) if metric == "rmse" else error)

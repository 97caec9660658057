"""How far predictions lie from targets.

Under a vector loss, predictions have a column for each predictor, and classes are given by their numbers or
as columns of counts.
"""

from typing import Any

import numpy as np

from jaxreg.losses import Loss
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.proportional_odds import Ordinal

METRICS = ("mse", "rmse", "mae", "r2", "loss")
VECTOR_METRICS = ("loss", "accuracy")


def default_metric(loss: Loss) -> str:
    return "loss" if loss.is_vector else "mse"


def has_one_mean(loss: Any) -> bool:
    """Whether a loss of several predictors gives a mean for a row's one target."""
    return isinstance(loss, Likelihood) and len(loss.target_names) == 1 and not isinstance(loss, Ordinal)


def check_metric(metric: Any, loss: Any = None) -> None:
    """`loss` may be as the user gave it."""
    known = VECTOR_METRICS if isinstance(loss, VectorLoss) and not has_one_mean(loss) else METRICS
    if not callable(metric) and metric not in known:
        raise ValueError(f"metric must be one of {known}, or a function (y, predicted), not {metric!r}.")


def is_linear(scale: str) -> bool:
    """Whether a prediction's `scale` is the one before the link."""
    if scale not in ("mean", "linear"):
        raise ValueError(f"scale must be 'mean' or 'linear', not {scale!r}.")
    return scale == "linear"


@np.errstate(all="ignore")
def on_scale(loss: Loss, linear: np.ndarray, scale: str) -> np.ndarray:
    return linear if is_linear(scale) else loss.mean(linear)


def residuals(loss: Loss, linear: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Targets less their predicted means. For classes, the counts less the expected counts."""
    if not isinstance(loss, VectorLoss) or has_one_mean(loss):
        return y - loss.mean(linear)
    if not loss.is_multinomial:
        raise ValueError(f"{loss} loss has no residuals: its predictions are not means of the target.")
    return -loss.slopes_at(linear.T, y).T


def row_errors(metric: str, loss: Loss, linear: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's loss, absolute or squared error, or share classified rightly. Call it inside `working`."""
    if metric == "accuracy":
        return _hits(loss.mean(linear) if isinstance(loss, Ordinal) else linear, y)
    if metric == "loss" and loss.is_estimated and loss.family.log_density is not None:
        # The loss leaves out terms in the estimated parameter, without which no two fits could be compared.
        return -loss.family.log_density(linear, y, *loss.parameters)
    if metric == "loss":
        return (linear - y) ** 2 / 2 if loss.is_squared else loss.derivatives(linear.T, y)[0]
    errors = residuals(loss, linear, y)
    return np.abs(errors) if metric == "mae" else errors**2


def _hits(linear: np.ndarray, y: np.ndarray) -> np.ndarray:
    chosen = linear.argmax(axis=1)
    if y.ndim == 1 and np.isin(y, np.arange(linear.shape[1])).all():
        return (chosen == y).astype(np.float64)
    if y.shape != linear.shape or (y < 0).any():
        raise ValueError("accuracy needs classes as targets: labels, or a column of counts for each class.")
    totals = y.sum(axis=1)
    return y[np.arange(len(y)), chosen] / np.where(totals > 0, totals, 1)


def measure(metric: Any, loss: Loss, linear: np.ndarray, y: np.ndarray, weights: Any = None) -> float:
    """The metric's weighted mean. A function is called as scikit-learn's are. Call it inside `working`."""
    check_metric(metric, loss)
    if not loss.is_vector:
        y = np.asarray(y, np.float64)
    if weights is not None and not weights.all():
        linear, y, weights = (part[weights > 0] for part in (linear, y, weights))
    if callable(metric):
        return float(metric(y, loss.mean(linear), **({} if weights is None else {"sample_weight": weights})))
    if metric == "accuracy" and y.ndim == 2:  # Each case counts once, however the cases are grouped in rows.
        weights = y.sum(axis=1) * (1 if weights is None else weights)
    error = np.average(row_errors(metric, loss, linear, y), weights=weights)
    if metric == "r2":
        spread = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
        return float(1 - error / spread) if np.ptp(y) else np.nan
    return float(np.sqrt(error) if metric == "rmse" else error)

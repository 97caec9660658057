"""Score a fold's models on its rows."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.fitting.metrics import measure
from jaxreg.losses import Loss
from jaxreg.rows import Block
from jaxreg.rows.base import thrifty
from jaxreg.rows.moments import Moments
from jaxreg.rows.threads import parallel_map
from jaxreg.selection.folds import Part
from jaxreg.selection.gram import mean_squared_errors

_CELLS = 2**23  # Predictions held at once.
_FROM_MSE = {
    "mse": lambda mse, variance: mse,
    "rmse": lambda mse, variance: np.sqrt(mse),
    "r2": lambda mse, variance: 1 - mse / variance,
    "loss": lambda mse, variance: mse / 2,
}


def predictions(parts: Sequence[Part], params: np.ndarray) -> np.ndarray:
    """The linear predictions, by model and row, of `[intercept, *coef]` on these parts."""

    @thrifty
    def linear(block: Block) -> list[np.ndarray]:
        found = np.ascontiguousarray((block.x @ params[:, 1:].T).T)
        found += params[:, :1] if block.offset is None else params[:, :1] + block.offset
        return [found]

    found = np.hstack(
        [piece for part in parts for piece in part.data.rows.reduce(linear, merge=operator.add)]
    )
    if not np.isfinite(found.sum() + sum(part.data.y.sum() for part in parts)):
        for part in parts:
            part.data.check_finite()
    return found


def targets(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray | None]:
    """The targets of these parts, and their weights if they have any."""
    weights = [part.data.weights for part in parts if part.data.weights is not None]
    y = np.concatenate([part.data.y for part in parts], dtype=np.float64)
    return y, np.concatenate(weights, dtype=np.float64) if weights else None


def scores(parts: Sequence[Part], params: np.ndarray, losses: Sequence[Loss], metric: Any) -> np.ndarray:
    """Each model's metric on the rows of these parts."""
    if losses[0].is_squared and (known := _from_sums(parts, params, metric)) is not None:
        return known
    y, weights = targets(parts)
    found, step = np.empty(len(params)), max(_CELLS // len(y), 1)
    for first in range(0, len(params), step):
        models = slice(first, first + step)
        runs = list(zip(losses[models], predictions(parts, params[models]), strict=True))
        with parallel_map(lambda run: measure(metric, run[0], run[1], y, weights), runs) as results:
            found[models] = list(results)
    return found


def _from_sums(parts: Sequence[Part], params: np.ndarray, metric: Any) -> np.ndarray | None:
    """Squared errors need no pass where the parts' sums are at hand."""
    sums = [part.survey.moments for part in parts if part.survey is not None]
    if (
        len(sums) < len(parts)
        or metric not in list(_FROM_MSE)
        or (metric == "r2" and parts[0].data.has_offset)
    ):
        return None
    moments = functools.reduce(Moments.merge, sums)
    errors, variance = mean_squared_errors(moments, params), moments.squares[-1] / moments.weight
    return None if errors is None or not variance > 0 else _FROM_MSE[metric](errors, variance)

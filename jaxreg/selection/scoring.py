"""A fold's fitted models, and their predictions and scores on its rows."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import EPS
from jaxreg.design.moments import Moments
from jaxreg.fitting.metrics import measure
from jaxreg.fitting.results.linear_fit import LinearFit
from jaxreg.losses import Loss
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.threads import parallel_map
from jaxreg.selection.folds import Fold, Part

_CELLS = 2**23  # Predictions held at once.
_FEW_USED = 0.25  # Up to this share of the columns, gathering them costs less than it saves.
_ACCURACY = 1e-10  # Of a squared error that is taken from sums.
_FROM_MSE = {
    "mse": lambda mse, variance: mse,
    "rmse": lambda mse, variance: np.sqrt(mse),
    "r2": lambda mse, variance: 1 - mse / variance,
    "loss": lambda mse, variance: mse / 2,
}


class FoldFits(NamedTuple):
    """A fold's models."""

    fold: Fold
    params: np.ndarray
    """By model, and any predictor: the intercept, or zero, then the coefficients of the fold's columns."""
    losses: list[Loss]
    """As they were minimised, with any estimated threshold."""
    separate: dict[int, LinearFit]
    """The models that needed columns of their own. These stand in for their rows of `params`."""

    def predictions(self, parts: Sequence[Part], models: slice = slice(None)) -> np.ndarray:
        """The linear predictions on these parts, by model, row and any predictor."""
        params = self.params[models]
        rows = params.reshape(-1, params.shape[-1])
        used = _used_columns(rows[:, 1:], parts)
        coefs = rows[:, 1:][:, used]

        @sparse_safe
        def linear(block: Block) -> list[np.ndarray]:
            x = block.x if isinstance(used, slice) else block.x[:, used]
            found = np.ascontiguousarray((x @ coefs.T).T)
            found += rows[:, :1]
            return [block.plus_offset(found.reshape(*params.shape[:-1], -1))]

        pieces = [piece for part in parts for piece in part.data.rows.reduce(linear, merge=operator.add)]
        found = np.concatenate(pieces, axis=-1).swapaxes(1, -1)
        if not np.isfinite(found.sum() + sum(part.data.y.sum() for part in parts)):
            for part in parts:
                part.data.check_finite()
        for own, j in zip(found, range(len(self.params))[models], strict=True):
            if j in self.separate:
                own[:] = np.concatenate(
                    [self.separate[j].predict_data(part.data, "linear") for part in parts]
                )
        return found

    def scores(self, parts: Sequence[Part], metric: Any) -> np.ndarray:
        """Each model's metric on the rows of these parts."""
        shares_columns = self.losses[0].is_squared and not self.separate
        if shares_columns and (known := _from_sums(parts, self.params, metric)) is not None:
            return known
        y, weights = targets(parts)
        found, step = np.empty(len(self.params)), max(_CELLS // (len(y) * self.losses[0].n_predictors), 1)
        for first in range(0, len(found), step):
            models = slice(first, first + step)
            runs = list(zip(self.losses[models], self.predictions(parts, models), strict=True))
            with parallel_map(lambda run: measure(metric, run[0], run[1], y, weights), runs) as results:
                found[models] = list(results)
        return found


def targets(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray | None]:
    """The targets of these parts, and their weights if they have any."""
    weights = [part.data.weights for part in parts if part.data.weights is not None]
    y = np.concatenate(
        [part.data.y for part in parts], dtype=None if parts[0].data.has_labels else np.float64
    )
    return y, np.concatenate(weights, dtype=np.float64) if weights else None


def _used_columns(coefs: np.ndarray, parts: Sequence[Part]) -> np.ndarray | slice:
    """Those that some model uses, if they are few. All, where only the predictions could show a NaN."""
    used = np.flatnonzero(coefs.any(axis=0))
    are_checked = all(part.statistics is not None for part in parts)
    return used if are_checked and 0 < len(used) < _FEW_USED * coefs.shape[1] else slice(None)


def _from_sums(parts: Sequence[Part], params: np.ndarray, metric: Any) -> np.ndarray | None:
    """Squared errors need no pass where the parts' sums are at hand, unless too many digits cancel."""
    sums = [part.statistics.moments for part in parts if part.statistics is not None]
    if len(sums) < len(parts) or any(each.scatter is None for each in sums):
        return None
    if callable(metric) or metric not in _FROM_MSE:
        return None
    if metric == "r2" and parts[0].data.offset is not None:
        return None
    moments = functools.reduce(Moments.merge, sums)
    coefs, mean, variances = params[:, 1:], moments.origin + moments.shift, moments.squares / moments.weight
    explained = np.vecdot(2 * moments.cross - coefs @ moments.scatter, coefs) / moments.weight
    errors = variances[-1] - explained + (params[:, 0] + coefs @ mean[:-1] - mean[-1]) ** 2
    rounding = EPS * (abs(coefs) @ np.sqrt(variances[:-1]) + np.sqrt(variances[-1])) ** 2
    if variances[-1] > 0 and np.all(rounding < _ACCURACY * errors):
        return _FROM_MSE[metric](errors, variances[-1])
    return None

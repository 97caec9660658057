"""From the folds' fits to one estimate of each model's error, with its standard error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.fitting.metrics import default_metric, measure, row_errors
from jaxreg.losses import Loss
from jaxreg.selection.folds import Part
from jaxreg.selection.leave_one_out import left_out_predictions
from jaxreg.selection.models import ModelGroup
from jaxreg.selection.scoring import FoldFits, targets

_FAR = 100  # On the linear scale, as good as infinity.


class Estimate(NamedTuple):
    """Scores, with the models along the last axis."""

    mean: np.ndarray
    stderr: np.ndarray
    folds: np.ndarray
    training: np.ndarray
    saturated: np.ndarray
    """The held-out score of perfect predictions: Poisson loss, for one, has a term in the targets alone."""
    saturated_training: np.ndarray


def over_folds(folds: Iterable[FoldFits], metric: Any, training: bool = True) -> Estimate:
    """The mean of the folds' scores. `stderr` leaves out the variation of the saturated score."""

    def scored(parts: list[Part], fits: FoldFits) -> np.ndarray:
        found, saturated = fits.scores(parts, metric), 0.0
        if _has_saturated_term(metric, fits.losses[0]):
            y, weights = targets(parts)
            saturated = np.average(_saturated(fits.losses[0], y), weights=weights)
        return np.array([found, np.full_like(found, saturated)])

    held, own = [], []
    for fits in folds:
        held.append(scored(fits.fold.test, fits))
        own.append(scored(fits.fold.train, fits) if training else np.nan * held[-1])
    (table, saturated), (fitting, saturated_fitting) = np.swapaxes(held, 0, 1), np.mean(own, axis=0)
    stderr = (table - saturated).std(axis=0) / np.sqrt(max(len(table) - 1, 1))
    return Estimate(table.mean(axis=0), stderr, table, fitting, saturated.mean(axis=0), saturated_fitting)


def over_rows(group: ModelGroup, whole: FoldFits, metric: Any) -> Estimate:
    """Leave-one-out: the score of all the left-out predictions together. `whole` is the fit to all rows."""
    (y, weights), parts = targets(whole.fold.train), whole.fold.train
    runs = list(zip(whole.losses, left_out_predictions(group, parts[0].positions), strict=True))
    mean = np.array([measure(metric, loss, linear, y, weights) for loss, linear in runs])
    by_row = default_metric(group.loss) if callable(metric) else metric
    errors = np.array([row_errors(by_row, loss, linear, y) for loss, linear in runs])

    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    least = _saturated(whole.losses[0], y) if _has_saturated_term(metric, group.loss) else np.zeros(len(y))
    level, saturated = errors @ shares, np.full(len(runs), least @ shares)
    stderr = np.sqrt((errors - least - (level - saturated)[:, None]) ** 2 @ shares**2)
    if callable(metric):
        stderr *= np.nan
    elif metric in ("r2", "rmse"):
        # The delta method: how far the metric moves with the mean squared error.
        stderr *= (1 - mean if metric == "r2" else mean / 2) / np.where(level > 0, level, 1)
    return Estimate(mean, stderr, errors.T, whole.scores(parts, metric), saturated, saturated)


def _has_saturated_term(metric: Any, loss: Loss) -> bool:
    return metric == "loss" and loss.family.link is not None


def _saturated(loss: Loss, y: np.ndarray) -> np.ndarray:
    """Each row's least loss."""
    assert loss.family.link is not None
    return row_errors("loss", loss, np.nan_to_num(loss.family.link(y), posinf=_FAR, neginf=-_FAR), y)

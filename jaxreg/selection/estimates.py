"""From the folds' fits to one estimate of each model's error, with its standard error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.fitting.metrics import measure, row_errors
from jaxreg.losses import Loss
from jaxreg.selection.folds import Part
from jaxreg.selection.leave_one_out import left_out_predictions
from jaxreg.selection.scoring import Fitted, targets
from jaxreg.selection.sweep import Sweep


class Estimate(NamedTuple):
    """Scores, with the models along the last axis."""

    mean: np.ndarray
    stderr: np.ndarray
    folds: np.ndarray
    training: np.ndarray
    floor: np.ndarray
    """The held-out score of perfect predictions: Poisson loss, for one, has a term in the targets alone."""
    training_floor: np.ndarray


def over_folds(fits: Iterable[Fitted], metric: Any, training: bool = True) -> Estimate:
    """The mean of the folds' scores. The floor's own variation is no error, so `stderr` leaves it out."""

    def scored(parts: list[Part], fitted: Fitted) -> np.ndarray:
        found, loss = fitted.scores(parts, metric), fitted.losses[0]
        if not _has_floor(metric, loss):
            return np.array([found, np.zeros_like(found)])
        y, weights = targets(parts)
        return np.array([found, np.full_like(found, np.average(_floors(loss, y), weights=weights))])

    held, own = [], []
    for fitted in fits:
        held.append(scored(fitted.fold.test, fitted))
        own.append(scored(fitted.fold.train, fitted) if training else np.nan * held[-1])
    (table, floors), (fitting, fitting_floor) = np.swapaxes(held, 0, 1), np.mean(own, axis=0)
    stderr = (table - floors).std(axis=0) / np.sqrt(max(len(table) - 1, 1))
    return Estimate(table.mean(axis=0), stderr, table, fitting, floors.mean(axis=0), fitting_floor)


def over_rows(sweep: Sweep, whole: Fitted, metric: Any) -> Estimate:
    """Leave-one-out: the score of all the left-out predictions together. `whole` is the fit to all rows."""
    (y, weights), parts = targets(whole.fold.train), whole.fold.train
    runs = list(zip(whole.losses, left_out_predictions(sweep, parts[0].positions), strict=True))
    mean = np.array([measure(metric, loss, linear, y, weights) for loss, linear in runs])
    errors = np.array([row_errors("mse" if callable(metric) else metric, *run, y) for run in runs])

    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    floors = _floors(sweep.loss, y) if _has_floor(metric, sweep.loss) else np.zeros(len(y))
    level, floor = errors @ shares, np.full(len(runs), floors @ shares)
    stderr = np.sqrt((errors - floors - (level - floor)[:, None]) ** 2 @ shares**2)
    if metric in ("r2", "rmse"):
        # The delta method: how far the metric moves with the mean squared error.
        stderr *= (1 - mean if metric == "r2" else mean / 2) / np.where(level > 0, level, 1)
    training = whole.scores(parts, metric)
    return Estimate(mean, np.nan * stderr if callable(metric) else stderr, errors.T, training, floor, floor)


def _has_floor(metric: Any, loss: Loss) -> bool:
    return metric == "loss" and loss.family.link is not None


def _floors(loss: Loss, y: np.ndarray) -> np.ndarray:
    """Each row's least loss. Where that lies at infinity, 100 on the linear scale is far enough."""
    assert loss.family.link is not None
    return row_errors("loss", loss, np.nan_to_num(loss.family.link(y), posinf=100, neginf=-100), y)

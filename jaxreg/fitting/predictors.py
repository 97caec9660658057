"""What a loss of several predictors learns from the targets: its size, and where to start."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import NoMinimumError
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.inputs.sources import Source
from jaxreg.losses.predictors import VectorLoss
from jaxreg.rows import Block

_MOST_PARAMETERS = 50_000_000
_FEW_CLASSES = 20  # So many are never mistaken for measurements.
_EXAMPLES = 16


class TargetSummary(NamedTuple):
    """What a vector loss needs to know of the rows of positive weight."""

    classes: tuple[Any, ...]
    """The labels, or the names of the columns of `y`. Empty for one number in each row."""
    examples: np.ndarray
    """A few rows' targets."""
    n_rows: int
    totals: np.ndarray | None
    """Each class's weight, where that is known."""
    mean_offset: np.ndarray | float

    @classmethod
    def of(cls, source: Source) -> "TargetSummary":
        """From rows whose labels, if they have any, are places among their `classes`."""
        counted = slice(None) if source.weights is None else source.weights > 0
        weights = None if source.weights is None else source.weights[counted]
        y, classes, totals = source.y[counted], source.classes or (), None
        is_labels = y.ndim == 1 and bool(classes)
        if classes:
            totals = np.bincount(y, weights, len(classes)) if is_labels else np.average(y, 0, weights)
        mean_offset = 0.0 if source.offset is None else np.average(source.offset[counted], 0, weights)
        examples = np.array(y[:_EXAMPLES], np.int64 if is_labels else np.float64)
        return cls(classes, examples, len(y), totals, mean_offset)


def targets_of(loss: Any) -> str:
    """How `read` is to take `y` under this loss."""
    if not isinstance(loss, VectorLoss):
        return "one"
    return "labels" if loss.size is None or loss.is_multinomial else "numbers"


def settled_for(loss: VectorLoss, data: Data) -> VectorLoss:
    """The loss as it applies to these rows, which are checked. One settled at this size stays so."""
    count = _size(loss, data.classes)
    if data.source is not None:
        check_rows(loss, count, Block(None, data.y, data.weights, data.offset), data.source.position)
    if loss.origin is not None and loss.size == count:
        return loss
    return settled(loss, TargetSummary.of(data.resident), data.rows.n_columns, data.intercept)


def settled(loss: VectorLoss, targets: TargetSummary, n_columns: int, intercept: bool) -> VectorLoss:
    """The loss with its size, and with the best constant predictions as its origin where they are known."""
    count, width = _size(loss, targets.classes), intercept + n_columns
    if count * width > _MOST_PARAMETERS:
        raise ValueError(
            f"{count:,} classes or predictions of {width:,} parameters each are over the limit of "
            f"{_MOST_PARAMETERS:,} in all."
        )
    if not width:
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    if targets_of(loss) == "labels" and targets.examples.ndim == 1:
        _check_labels(loss, targets)
    origin = np.zeros(count)
    if intercept and loss.is_multinomial and targets.totals is not None:
        origin = _log_shares(targets.classes, targets.totals)
    if np.shape(targets.mean_offset) == (count,):
        origin -= np.nan_to_num(targets.mean_offset)
    return replace(loss.settled(count, targets.examples, np.float64), origin=origin)


def check_rows(loss: VectorLoss, count: int, block: Block, position: Callable[[Any], Any]) -> None:
    """Name the first bad target or offset. The sums of a first pass would not show these."""

    def place(row: int) -> Any:
        return position(block.position(row))

    is_ignored = np.zeros(len(block.y), bool) if block.weight is None else block.weight == 0
    is_valid = np.isfinite(block.y) & (block.y >= 0) if loss.is_multinomial else np.isfinite(block.y)
    for row in np.flatnonzero(~(is_valid.reshape(len(block.y), -1).all(axis=1) | is_ignored))[:1]:
        wanted = "finite and not negative" if loss.is_multinomial else "finite"
        raise ValueError(f"y must be {wanted}, but row {place(row)} has {block.y[row]}.")
    if block.offset is None:
        return
    arrays.check_offset_shape(block.offset, (count,))
    offset = block.offset.reshape(len(block.y), count)
    for row, column in np.argwhere(~(np.isfinite(offset) | is_ignored[:, None]))[:1]:
        kind = "NaN" if np.isnan(offset[row, column]) else "infinity"
        raise ValueError(f"offset has {kind} in row {place(row)}, column {column}. Drop or fill such rows.")


def _size(loss: VectorLoss, classes: tuple[Any, ...] | None) -> int:
    return len(classes or ()) if targets_of(loss) == "labels" else loss.n_predictors


def _check_labels(loss: VectorLoss, targets: TargetSummary) -> None:
    classes = targets.classes or ("",)
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, but every row has {classes[0]!r}.")
    has_fractions = any(isinstance(label, float) and label % 1 for label in classes)
    if has_fractions and len(classes) > max(_FEW_CLASSES, targets.n_rows / 2):
        raise ValueError(
            f"y must hold labels for {loss} loss, but it looks like measurements: it has "
            f"{len(classes):,} different values in {targets.n_rows:,} rows."
        )


def _log_shares(classes: tuple[Any, ...], totals: np.ndarray) -> np.ndarray:
    """The best constant model of the classes."""
    if not totals.all():
        raise NoMinimumError(
            f"No minimum exists: class {classes[totals.argmin()]!r} has no rows of positive "
            "weight, so its intercept falls for ever. Check y and weights.",
            ["intercept"],
        )
    return np.log(totals) - np.log(totals).mean()

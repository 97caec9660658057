"""What a loss of several predictors learns from the targets: its size, and where to start."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.errors import NoMinimumError, listed
from jaxreg.fitting.linear.layouts import laid_out, needs_layout
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.sources import Source
from jaxreg.losses.likelihoods import Likelihood
from jaxreg.losses.predictors import VectorLoss
from jaxreg.losses.proportional_odds import MAX_CATEGORIES, Ordinal
from jaxreg.objectives.indexing import check_indices
from jaxreg.rows import Block

_MOST_PARAMETERS = 50_000_000
_FEW_CLASSES = 20  # So many are never mistaken for measurements.
_EXAMPLES = 16
_INDEX_ADVICE = "that size counts all the predictors and y has all the targets"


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
    if isinstance(loss, Ordinal):
        return "ordered"
    return "labels" if loss.size is None or loss.is_multinomial else "numbers"


def settled_for(loss: VectorLoss, data: Data) -> VectorLoss:
    """The loss as it applies to these rows, which are checked. One settled at this size stays so."""
    count, is_ragged = _size(loss, data.classes), needs_layout(loss, data.encoder)
    if data.encoder.offsets and not is_ragged:
        raise ValueError(
            f"{data.encoder.offsets[0]!r} is one number for each row, but this loss has several predictors. "
            "Pass offset= with a column for each."
        )
    if data.source is not None:
        block = Block(None, data.y, data.weights, data.offset)
        check_rows(loss, count, block, data.source.position, data.source.target, is_ragged)
    if loss.origin is None or loss.size != count or loss.has_layout:
        loss = settled(loss, TargetSummary.of(data.resident), data.encoder, data.intercept)
    return laid_out(loss, data) if is_ragged else loss


def settled(loss: VectorLoss, targets: TargetSummary, encoder: Encoder, intercept: bool) -> VectorLoss:
    """The loss with its size, and with the best constant predictions as its origin where they are known."""
    count, width = _size(loss, targets.classes), intercept + len(encoder.names)
    if count * width > _MOST_PARAMETERS:
        raise ValueError(
            f"{count:,} classes or predictions of {width:,} parameters each are over the limit of "
            f"{_MOST_PARAMETERS:,} in all."
        )
    if not (width or needs_layout(loss, encoder)):
        raise ValueError("X has no columns and there is no intercept, which leaves nothing to fit.")
    if targets_of(loss) != "numbers" and targets.examples.ndim == 1:
        _check_labels(loss, targets)
    origin = np.zeros(count)
    if intercept and loss.is_multinomial and targets.totals is not None:
        origin = _log_shares(targets.classes, targets.totals)
    if np.shape(targets.mean_offset) == (count,):
        origin -= np.nan_to_num(targets.mean_offset)
    loss = replace(loss, layout=None, units=None)
    loss = loss.settled(count, targets.examples, np.float64)
    if (program := loss.program) is not None:
        check_indices("loss", program.jaxpr, [*loss.constants, None, None], _INDEX_ADVICE)
    return replace(loss, origin=origin)


def check_rows(
    loss: VectorLoss,
    count: int,
    block: Block,
    position: Callable[[Any], Any],
    target: str,
    is_ragged: bool = False,
) -> None:
    """Name the first bad target or offset. The sums of a first pass would not show these."""

    def place(row: int) -> Any:
        return position(block.position(row))

    is_ignored = np.zeros(len(block.y), bool) if block.weight is None else block.weight == 0
    is_valid = np.isfinite(block.y) & (block.y >= 0) if loss.is_multinomial else np.isfinite(block.y)
    for row in np.flatnonzero(~(is_valid.reshape(len(block.y), -1).all(axis=1) | is_ignored))[:1]:
        wanted = "finite and not negative" if loss.is_multinomial else "finite"
        raise ValueError(f"{target} must be {wanted}, but row {place(row)} has {block.y[row]}.")
    if isinstance(loss, Likelihood):
        _check_columns(loss, block.y)
        for is_bad, rule in loss.faults(block.y):
            for row in np.flatnonzero(is_bad & ~is_ignored)[:1]:
                found = ", ".join(f"{value:.15g}" for value in np.ravel(block.y[row]))
                raise ValueError(
                    f"For {loss} loss, {target} must have {rule}, but row {place(row)} has {found}."
                )
    if block.offset is None:
        return
    if is_ragged and block.offset.ndim == 1:
        count = 1  # It is the first predictor's.
    arrays.check_offset_shape(block.offset, (count,))
    offset = block.offset.reshape(len(block.y), count)
    for row, column in np.argwhere(~(np.isfinite(offset) | is_ignored[:, None]))[:1]:
        kind = "NaN" if np.isnan(offset[row, column]) else "infinity"
        raise ValueError(f"offset has {kind} in row {place(row)}, column {column}. Drop or fill such rows.")


def _check_columns(loss: Likelihood, y: np.ndarray) -> None:
    names, given = loss.target_names, y.shape[1] if y.ndim == 2 else 1
    if given == len(names):
        return
    if len(names) == 1:
        raise ValueError(f"{loss} loss takes one target, but y has {given} columns.")
    raise ValueError(
        f"{loss} loss takes the targets {listed(names)}, but y has {given} column{'s' * (given > 1)}. Pass a "
        f"column for each, or a formula such as '{' + '.join(names)} ~ x'."
    )


def _size(loss: VectorLoss, classes: tuple[Any, ...] | None) -> int:
    return loss.n_predictors if targets_of(loss) == "numbers" else len(classes or ())


def _check_labels(loss: VectorLoss, targets: TargetSummary) -> None:
    classes = targets.classes or ("",)
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, but every row has {classes[0]!r}.")
    has_fractions = any(isinstance(label, float) and label % 1 for label in classes)
    if has_fractions and len(classes) > max(_FEW_CLASSES, targets.n_rows / 2):
        is_own = not (loss.is_multinomial or isinstance(loss, Likelihood))
        advice = " For a target that is a number, give losses.vector the size of a prediction." * is_own
        raise ValueError(
            f"y must hold labels for {loss} loss, but it looks like measurements: it has "
            f"{len(classes):,} different values in {targets.n_rows:,} rows.{advice}"
        )
    if isinstance(loss, Ordinal) and len(classes) > MAX_CATEGORIES:
        raise ValueError(f"y has {len(classes):,} categories, and ordinal loss takes {MAX_CATEGORIES:,}.")


def _log_shares(classes: tuple[Any, ...], totals: np.ndarray) -> np.ndarray:
    """The best constant model of the classes."""
    if not totals.all():
        raise NoMinimumError(
            f"No minimum exists: class {classes[totals.argmin()]!r} has no rows of positive "
            "weight, so its intercept falls for ever. Check y and weights.",
            ["intercept"],
        )
    return np.log(totals) - np.log(totals).mean()

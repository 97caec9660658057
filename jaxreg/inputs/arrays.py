"""Turn arrays and lists into numbers of the right shape, or say which argument, row and column is wrong."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np

from jaxreg.inputs import frames
from jaxreg.losses import Loss
from jaxreg.rows import Block, Rows, held, sparse_safe
from jaxreg.rows.matrix import Matrix

MAX_INPUTS = 2**23
"""A fit takes up to 600 bytes for each column, even an empty one: 5 GB at this limit."""

_MOST_CASES = 2**53
"""Beyond it, float64 skips whole numbers."""


def numbers(name: str, values: Any) -> np.ndarray:
    """`values` as a real array, without a copy where it already is one."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    if frames.is_frame(values):
        sheet = frames.Sheet(values)
        return np.asarray(sheet.matrix(sheet.names))
    if frames.is_series(values):
        return frames.numeric(name, frames.column(name, values))
    if np.ma.is_masked(values):
        raise ValueError(f"{name} is masked {_place(np.argwhere(values.mask)[0])}. Drop or fill those rows.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        row = next((i for i, item in enumerate(values) if np.shape(item) != np.shape(values[0])), 0)
        raise ValueError(f"{name} is ragged: row {row} differs in length from row 0.") from error
    if array.dtype.kind in "fiub" or array.dtype.name == "bfloat16":
        return array
    if array.dtype.kind == "c":
        index = np.unravel_index(np.argmax(array.imag != 0), array.shape)
        raise TypeError(
            f"{name} holds complex numbers, such as {array[index]} {_place(index)}; it must be real."
        )
    if array.dtype.kind in "mM":
        raise TypeError(f"{name} holds dates or durations; convert them to numbers in a unit of your choice.")
    if not array.ndim:
        raise TypeError(f"{name} must be an array of numbers, not {type(values).__name__}.")
    for index, cell in np.ndenumerate(np.asarray(values, dtype=object)):
        if isinstance(cell, str | bytes | complex) or not (cell is None or hasattr(cell, "__float__")):
            kind = "text" if isinstance(cell, str | bytes) else "a value that is not a real number"
            raise TypeError(f"{name} holds {kind}, {cell!r}, {_place(index)}; it must hold numbers.")
    return array.astype(np.float64)


def matrix(name: str, values: Any) -> Any:
    """A table of numbers; a vector is one column. It stays sparse, or on its devices."""
    shape: Any = getattr(values, "shape", ())
    if len(shape) == 2 and shape[1] > MAX_INPUTS:
        raise ValueError(
            f"{name} has {shape[1]:,} columns, and the limit is {MAX_INPUTS:,}. "
            "Leave out the empty columns, or hash into fewer."
        )
    if type(values) is not np.ndarray and (kept := held(name, values)) is not None:
        return kept
    array = numbers(name, values)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have one or two dimensions (rows, columns), but has shape {array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array


def vector(name: str, values: Any, n_rows: int) -> np.ndarray:
    """One number per row; a column vector is the same."""
    array = numbers(name, values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per row, but has shape {array.shape}.")
    check_length(name, array, n_rows)
    return array


def check_length(name: str, values: Sized, n_rows: int) -> None:
    if len(values) != n_rows:
        raise ValueError(f"{name} has {len(values)} rows, but X has {n_rows}.")


def check_offset_shape(offset: np.ndarray, row_shape: tuple[int, ...]) -> None:
    """`row_shape` is that of one row's prediction: `()`, or `(n_predictors,)` under a vector loss."""
    if math.prod(offset.shape[1:]) == math.prod(row_shape):
        return
    if not row_shape:
        raise ValueError(
            f"offset must have one value per row, but has shape {offset.shape}. Only a loss of several "
            "predictors, such as losses.multinomial, takes an offset with columns."
        )
    raise ValueError(
        f"offset must have {row_shape[0]} columns, one for each class or predictor, but has shape "
        f"{offset.shape}."
    )


def check_weights(weights: np.ndarray, position: Callable[[Any], int] = int) -> None:
    """`position` gives a row's number in the user's input."""
    if not (weights.min() >= 0 and weights.max() < np.inf):
        row = np.argmin((weights >= 0) & (weights < np.inf))
        raise ValueError(
            f"weights must be finite and not negative, but row {position(row)} has {weights[row]}."
        )


def check_frequencies(frequencies: np.ndarray, position: Callable[[Any], int] = int) -> None:
    """`position` gives a row's number in the user's input."""
    is_count = (frequencies >= 0) & (frequencies <= _MOST_CASES) & (frequencies == np.round(frequencies))
    for row in np.flatnonzero(~is_count)[:1]:
        raise ValueError(
            f"frequencies must be whole numbers from 0 to 2**53, but row {position(row)} has "
            f"{frequencies[row]}. For precisions or sampling weights, pass weights=."
        )


def check_finite(
    rows: Rows, names: Sequence[str], position: Callable[[Any], int] = int, target: str = "y"
) -> None:
    """Name the first NaN or infinity. This is a pass, so call it once sums have shown one."""

    @sparse_safe
    def first(block: Block) -> str:
        x = block.x
        if isinstance(x, Matrix):
            # Only a row that holds such a value has a product with zeros that is not zero.
            bad = np.flatnonzero(x @ np.zeros(x.shape[1]) != 0)[:1]
            block = block.take(bad) if len(bad) else block
            x = np.asarray(block.x) if len(bad) else None
        for name, values in (("X", x), (target, block.y), ("offset", block.offset)):
            if values is not None and not np.isfinite(values).all():
                row, *column = index = np.argwhere(~np.isfinite(values))[0]
                kind = "NaN" if np.isnan(values[tuple(index)]) else "infinity"
                where = "".join(f", column {j}" + f" ({names[j]!r})" * (name == "X") for j in column)
                at = position(block.position(row))
                return f"{name} has {kind} in row {at}{where}. Drop or fill such rows."
        return ""

    if fault := rows.reduce(first, merge=lambda a, b: a or b):
        raise ValueError(fault)


def check_targets(block: Block, loss: Loss, position: Callable[[Any], int] = int, target: str = "y") -> None:
    """Name the first finite target outside the loss's range."""
    targets = loss.family.targets
    if targets is not None and not (fine := targets.accepts(block.y) | ~np.isfinite(block.y)).all():
        row = np.argmin(fine)
        found = f"row {position(block.position(row))} has {block.y[row]:.15g}"
        is_share = loss.is_binary and 0 < block.y[row] < 1
        way_out = " For shares of trials, use losses.binomial." * bool(is_share)
        raise ValueError(f"{target} must be {targets.description} for {loss} loss, but {found}.{way_out}")


def _place(index: Sequence[Any]) -> str:
    return "in " + ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))

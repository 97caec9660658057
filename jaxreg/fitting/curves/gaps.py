"""Missing values in a curve's data.

A target that is left out keeps its place, with a frequency of zero. The model need not work row by row: were
the first time of a differential equation removed, its initial value would silently move to the second.
"""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced
from jaxreg.fitting.parameters import named_leaves
from jaxreg.inputs.missing import Dropped, unmasked


class Completed(NamedTuple):
    x: Any
    """Where a row had a gap, it repeats a complete one: in reverse mode a NaN would reach every slope."""
    is_whole: Array
    """Flat, for each target: whether nothing that it needs is missing."""
    dropped: Dropped
    """Empty in a trace, where no value is known."""


def gaps_as_nan(tree: Any) -> Any:
    """The pytree with NaN for masked values, and for None in a list of numbers."""

    def converted(leaf: Any) -> Any:
        return np.array(leaf, float) if _is_numbers_or_none(leaf) and _holds_none(leaf) else unmasked(leaf)

    return jax.tree.map(converted, tree, is_leaf=_is_numbers_or_none)


def completed(x: Any, y: Array, per_target: Mapping[str, Array]) -> Completed:
    """`x` is a pytree of arrays, and `per_target` has the flat weights and their like, by name."""
    xp: Any = jnp if is_traced((x, y, per_target)) else np
    n_rows = count_rows(y)
    gaps_in_x = {
        name: xp.isnan(xp.moveaxis(leaf, axis, 0)).reshape(n_rows, -1).any(axis=1, keepdims=True)
        for name, leaf in named_leaves("x", x).items()
        if (axis := row_axis(leaf, n_rows)) is not None
    }
    others = {"y": y, **per_target}
    gaps = gaps_in_x | {name: xp.isnan(values).reshape(n_rows, -1) for name, values in others.items()}
    is_missing = reduce(or_, gaps.values())

    lacks_input = reduce(or_, gaps_in_x.values(), xp.zeros((n_rows, 1), bool)).ravel()
    own_or_first = xp.where(lacks_input, xp.argmin(lacks_input), xp.arange(n_rows))
    filled = take_rows(x, xp.maximum.accumulate(own_or_first), n_rows)
    dropped = _tally(gaps, per_target) if xp is np else Dropped()
    return Completed(filled, ~is_missing.ravel(), dropped)


def count_rows(y: Array) -> int:
    """The length of the targets' first axis, but for axes of length 1."""
    return next((length for length in y.shape if length != 1), 1)


def row_axis(leaf: Array, n_rows: int) -> int | None:
    """An input's first axis, or else its last, as in SciPy's `curve_fit`. None if neither has the rows."""
    return next((axis for axis in (0, -1) if leaf.ndim and leaf.shape[axis] == n_rows), None)


def take_rows(x: Any, rows: Array, n_rows: int) -> Any:
    """Some rows of each input that has rows."""
    xp: Any = jnp if is_traced(rows) else np

    def taken(leaf: Array) -> Array:
        axis = row_axis(leaf, n_rows)
        return leaf if axis is None else xp.take(leaf, rows, axis)

    return jax.tree.map(taken, x)


def _tally(gaps: Mapping[str, np.ndarray], per_target: Mapping[str, np.ndarray]) -> Dropped:
    """A target that has no weight in any case may hold anything."""
    counts = np.ones(gaps["y"].shape, bool)
    for name, values in per_target.items():
        weightless = values == (np.inf if name == "sigma" else 0)
        counts &= ~weightless.reshape(counts.shape)
    found = {name: (mask & counts).any(axis=1) for name, mask in gaps.items()}
    numbers = {name: int(rows.sum()) for name, rows in found.items() if rows.any()}
    return Dropped(np.flatnonzero(reduce(or_, found.values())), numbers)


def _is_numbers_or_none(node: Any) -> bool:
    return isinstance(node, list) and all(
        item is None or isinstance(item, int | float | np.number) or _is_numbers_or_none(item)
        for item in node
    )


def _holds_none(node: Any) -> bool:
    return node is None or (isinstance(node, list) and any(map(_holds_none, node)))

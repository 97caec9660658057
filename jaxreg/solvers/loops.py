"""Loops over the rows of an array, in one spelling for the host and for a trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreg.backend import Array, namespace

T = TypeVar("T")


def each(fn: Callable[[Array], Any], rows: Array) -> Any:
    """`lax.map`: the results for all rows, stacked along a first axis."""
    if namespace(rows) is np:
        return jax.tree.map(lambda *results: np.stack(results), *map(fn, rows))
    return jax.lax.map(fn, rows)


def fold(fn: Callable[[T, Array], T], state: T, rows: Array) -> T:
    """`lax.scan` without outputs: the state after `fn` has taken in each row."""
    if namespace(rows) is np:
        for row in rows:
            state = fn(state, row)
        return state
    return jax.lax.scan(lambda state, row: (fn(state, row), None), state, rows)[0]

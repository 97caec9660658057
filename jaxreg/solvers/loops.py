"""A loop over the rows of an array, in one spelling for the host and for a trace."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.backend import Array, namespace


def each(fn: Callable[[Array], Any], rows: Array) -> Any:
    """`lax.map`: the results for all rows, stacked along a first axis."""
    if namespace(rows) is np:
        return jax.tree.map(lambda *results: np.stack(results), *map(fn, rows))
    return jax.lax.map(fn, rows)

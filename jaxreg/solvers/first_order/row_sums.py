"""Mini-batches of a user's objective, which may sum over the rows, average over them, or ignore them.

Repeating a batch's rows doubles the sums and leaves the rest as it is, which tells the two apart.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.objectives.function import Function
from jaxreg.tracing import specialized

_PROBE_ROWS = 32
_ROUNDING = 1e-10  # Of the value and the gradient: a smaller change is no sign of a sum.
_CURVED = 1e-6  # Of the first repeat's change: a sum's second repeat changes it by the same, to within this.


def has_row_sums(function: Function, point: np.ndarray) -> bool:
    """Whether part of it is a sum over the rows. Raise if it grows with the rows in any other way."""

    def with_repeats(function: Function, point: Array, rows: Array) -> list[Array]:
        pairs = [jax.value_and_grad(function.on_rows)(point, jnp.tile(rows, count)) for count in (1, 2, 3)]
        return [jnp.append(gradient, value) for value, gradient in pairs]

    rows = np.linspace(0, function.n_rows - 1, _PROBE_ROWS).astype(int)
    once, twice, thrice = map(
        np.asarray, specialized(with_repeats, function, point, rows)(function, point, rows)
    )
    growth, noise = np.linalg.norm(twice - once), _ROUNDING * np.linalg.norm(once)
    if np.linalg.norm(thrice - 2 * twice + once) > _CURVED * growth + noise:
        raise ValueError(
            "With batch_size, fn must be a mean or a sum over the rows, plus any penalty. This one is "
            "neither, so its batches would lead to another objective's minimum. Leave batch_size out."
        )
    return bool(growth > noise)


def estimate_with_sums(function: Function, point: Array, rows: Array) -> Array:
    """The value on a batch, with its sums scaled up to all rows."""
    once = function.on_rows(point, rows)
    sums = function.on_rows(point, jnp.tile(rows, 2)) - once
    return once + (function.n_rows / len(rows) - 1) * sums

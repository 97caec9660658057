"""Losses made of two straight lines."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.losses.base import Loss
from jaxreg.losses.registry import built_in_family, checked_number


def _absolute(p: Array, y: Array) -> Array:
    return jnp.abs(p - y)


def _quantile(p: Array, y: Array, level: Array) -> Array:
    return jnp.maximum((1 - level) * (p - y), -level * (p - y))


_QUANTILE = built_in_family("quantile", _quantile, smooth=False, slopes=lambda level: (-level, 1 - level))


absolute = Loss(built_in_family("absolute", _absolute, smooth=False, slopes=lambda: (-1.0, 1.0)))
"""`|r|`, which estimates the median.

>>> float(absolute(2.0, 5.0))
3.0
"""


def quantile(level: Any) -> Any:
    """`max((1 - level) r, -level r)`, which estimates that quantile of the target (Koenker and Bassett).

    Several levels give a tuple of losses, which `fit` takes in one call.

    >>> float(quantile(0.75)(0.0, 4.0))
    3.0
    """
    if not isinstance(level, jax.core.Tracer) and np.ndim(level) == 1:
        return tuple(quantile(one) for one in level)
    return Loss(_QUANTILE, (checked_number("quantile's level", level, below=1),))

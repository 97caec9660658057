"""Bounds as users write them, read into one number for each parameter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.backend import Array
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.strengths import is_by_position


def limits(bounds: Any, coefficients: Coefficients) -> tuple[Array, Array]:
    """The lower and the upper bound of each parameter."""
    low, high = _sides(bounds, coefficients.size)
    return (
        coefficients.per_parameter("The lower bound", low, -np.inf),
        coefficients.per_parameter("The upper bound", high, np.inf),
    )


def are_by_position(bounds: Any) -> bool:
    """Whether the bounds rest on one list of columns."""
    sides = bounds if isinstance(bounds, tuple | list) else [bounds]
    return any(isinstance(side, tuple | list) or is_by_position(side) for side in sides)


def _sides(bounds: Any, size: int) -> tuple[Any, Any]:
    """The lower and the upper bounds on `size` coefficients, from a pair, or a list or dict of pairs."""
    if bounds is None:
        return None, None
    if isinstance(bounds, Mapping):
        for key, pair in bounds.items():
            if not _is_pair(pair):
                raise TypeError(f"The bounds for {key!r} must be a pair (low, high), not {pair!r}.")
        return {key: low for key, (low, _) in bounds.items()}, {
            key: high for key, (_, high) in bounds.items()
        }
    pairs = [item for item in bounds if _is_pair(item)] if isinstance(bounds, list) else []
    # Two pairs could be the two sides as well, so only tuples pass for SciPy's.
    if pairs and size == len(bounds) == 2 and not all(isinstance(item, tuple) for item in bounds):
        raise ValueError(
            f"bounds={bounds!r} can be read in two ways. Write a tuple (low, high), or a list with a tuple "
            "(low, high) for each coefficient."
        )
    if pairs and len(pairs) == len(bounds):
        if len(pairs) != size:
            raise ValueError(
                f"bounds must list a pair for each of {size} coefficients, and none for the intercept, "
                f"but it has {len(pairs)}."
            )
        return [low for low, _ in pairs], [high for _, high in pairs]
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            "bounds must be a pair (low, high), each None, a number or one per coefficient; a list with "
            "a pair for each coefficient; or a dict of pairs by name."
        )
    return bounds[0], bounds[1]


def _is_pair(item: Any) -> bool:
    return len(item) == 2 if isinstance(item, tuple | list) else np.shape(item) == (2,)

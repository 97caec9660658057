"""Bounds and strengths as users write them, read into one number for each parameter."""

from typing import Any

import numpy as np

from jaxreg.backend import Array, namespace


def limits(bounds: Any, like: Array, intercept: bool) -> tuple[Array, Array]:
    """The lower and the upper bound of each parameter. `like` has an entry for each coefficient."""
    low, high = _sides(bounds, len(like))
    return (
        per_parameter("The lower bound", low, -np.inf, like, intercept),
        per_parameter("The upper bound", high, np.inf, like, intercept),
    )


def per_parameter(
    name: str, values: Any, absent: float, like: Array, intercept: bool, factor: Array = 1
) -> Array:
    """One number or one per coefficient, times `factor`. None, and the intercept's entry, are `absent`."""
    xp, size = namespace(like), len(like)
    if values is None:
        return xp.full(intercept + size, absent, like.dtype)
    if isinstance(values, tuple | list):
        values = [absent if value is None else value for value in values]
    values = xp.asarray(values, like.dtype)
    if values.shape not in ((), (size,)):
        raise ValueError(f"{name} has shape {values.shape}; pass one number, or {size}: one per coefficient.")
    values = xp.broadcast_to(values * factor, (size,))
    return xp.concatenate([xp.full(int(intercept), absent, like.dtype), values])


def _sides(bounds: Any, size: int) -> tuple[Any, Any]:
    """The lower and the upper bounds on `size` coefficients, from `(low, high)` or SciPy's list of pairs."""
    if bounds is None:
        return None, None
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
            "bounds must be a pair (low, high), each None, a number or one per coefficient; or a list with "
            "a pair for each coefficient."
        )
    return bounds[0], bounds[1]


def _is_pair(item: Any) -> bool:
    return len(item) == 2 if isinstance(item, tuple | list) else np.shape(item) == (2,)

"""A penalty's strength as users write it: one number, one per coefficient, or a dict by column or term."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreg.penalties.base import EveryLevel


def checked_strength(strength: Any) -> Any:
    """A copy in float64. A traced strength stays as it is."""
    if isinstance(strength, Mapping):
        return {key: checked_strength(value) for key, value in strength.items()}
    if isinstance(strength, jax.core.Tracer):
        return strength
    values = np.array(strength, dtype=np.float64)
    if values.ndim > 1 or not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(
            f"A penalty's strength must be finite and not negative, as one number or one per coefficient, "
            f"not {strength!r}."
        )
    return values[()]


def is_absent(strength: Any) -> bool:
    """Whether it is None or zero. A traced strength may be anything."""
    if isinstance(strength, Mapping):
        return all(map(is_absent, strength.values()))
    return strength is None or not (isinstance(strength, jax.core.Tracer) or np.any(strength))


def is_by_position(strength: Any) -> bool:
    """Whether it rests on one list of columns, as it does if it names a level's contrast to a reference."""
    if isinstance(strength, Mapping):
        return any(not isinstance(key, str) or "[T." in key for key in strength)
    return strength is not None and np.ndim(strength) > 0


def levelled_by(*strengths: Any) -> EveryLevel:
    """The categories that these strengths reach, if none of them is by position."""
    present = [strength for strength in strengths if not is_absent(strength)]
    if not all(isinstance(strength, Mapping) for strength in present):
        return True
    return frozenset(key for strength in present for key in strength if not is_absent(strength[key])) or False

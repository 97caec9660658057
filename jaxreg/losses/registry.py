"""The built-in families, by name."""

import math
from typing import Any

import jax
import numpy as np

from jaxreg.losses.base import Family

FAMILIES: dict[str, Family] = {}
"""The built-in families by name, which is how a saved fit refers to one."""


class _BuiltIn(Family):
    @property
    def is_built_in(self) -> bool:
        # A user's `dataclasses.replace` of a built-in family has this class too.
        return FAMILIES.get(self.name) is self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A built-in family is recognised by identity, so a copy or a pickle must give the same object.
        return (_built_in, (self.name,)) if self.is_built_in else super().__reduce_ex__(protocol)


def built_in_family(name: str, *args: Any, **facts: Any) -> Family:
    """A built-in family: convex, smooth and with a minimum on any data, unless its `facts` say otherwise."""
    facts = {"convex": True, "smooth": True, "attained": True} | facts
    return FAMILIES.setdefault(name, _BuiltIn(name, *args, **facts))


def _built_in(name: str) -> Family:
    return FAMILIES[name]


def checked_number(name: str, value: Any, above: float = 0, below: float = math.inf) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) or not above < value < below:
        raise ValueError(f"{name} must be one number between {above} and {below}, not {value!r}.")
    return float(value)

"""The built-in families, by name."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxreg.backend import is_traced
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


def is_number(value: Any) -> bool:
    """Whether it is one real number whose value is known, as a tracer's is not."""
    if isinstance(value, Real | Decimal):
        return True
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array) and not is_traced(value)
    return is_array and value.ndim == 0 and value.dtype.kind not in "cmMOSU"


def checked_number(name: str, value: Any, above: float = 0, below: float = math.inf) -> Any:
    """A loss's parameter as a float, strictly between these ends. A tracer passes unchecked."""
    if isinstance(value, jax.core.Tracer):
        return value
    if not (is_number(value) and above < float(value) < below):
        raise ValueError(f"{name} must be one number between {above} and {below}, not {value!r}.")
    return float(value)

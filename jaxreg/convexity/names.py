"""What the user calls a function's input and its data."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxreg.convexity.domain import Layout
from jaxreg.convexity.variables import Variables

_MOST_FUNCTIONS = 20  # Searched for arrays: the function, those that it calls, and so on.


@dataclass(frozen=True, eq=False)
class Names:
    """The names in which a proof is written."""

    variable: str = "x"
    leaves: dict[str, np.ndarray] = field(default_factory=dict)
    """For each leaf of the input, its entries' places among the variables followed by `fixed`."""
    fixed: np.ndarray = field(default_factory=lambda: np.zeros(0))
    data: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, fn: Callable[..., Any], args: tuple[Any, ...], layout: Layout, variables: Variables
    ) -> "Names":
        variable, *others = _parameters(fn, 1 + len(args))
        leaves = {variable + jax.tree_util.keystr(path): variables.sources[at] for path, at in layout.places}
        data = {
            name + jax.tree_util.keystr(path): leaf
            for name, value in zip(others, args, strict=True)
            for path, leaf in jax.tree.leaves_with_path(value)
        }
        data |= {name: value for name, value in _visible(fn).items() if name not in (variable, *others)}
        arrays = {name: value for name, value in data.items() if _is_array(value)}
        return cls(variable, leaves, variables.fixed, arrays)


def _parameters(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of the first positional parameters."""
    names = ["x", *(f"args[{k}]" for k in range(count - 1))]
    with suppress(TypeError, ValueError):  # A built-in function may have no signature.
        parameters = inspect.signature(fn).parameters.values()
        own = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:count]
        names[: len(own)] = own
    return names


def _visible(fn: Callable[..., Any]) -> dict[str, Any]:
    """The outer variables that a function and the functions among them read. The nearest of a name wins."""
    found: dict[str, Any] = {}
    functions = [fn]
    for function in functions:
        with suppress(TypeError, ValueError):  # It is no Python function, or one of its cells is empty.
            outer = inspect.getclosurevars(inspect.unwrap(function))
            fresh = {k: v for k, v in {**outer.globals, **outer.nonlocals}.items() if k not in found}
            found |= fresh
            functions += list(filter(inspect.isfunction, fresh.values()))[: _MOST_FUNCTIONS - len(functions)]
    return found


def _is_array(value: Any) -> bool:
    is_concrete = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and isinstance(value.dtype, np.dtype) and value.dtype.kind in "biufc"

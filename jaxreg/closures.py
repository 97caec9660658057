"""Trace a function on the NumPy arrays that it closes over, as they really are.

JAX converts a NumPy array once, and reuses the result in both 32-bit and 64-bit mode for as long as any jaxpr
holds it. So the user's traces could round ours, and ours could break the user's next `jit`.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

_NARROW = (np.float32, np.int32, np.uint32, np.complex64)


class _Generation:
    """Part of the key of JAX's caches of traces. It keeps ours from the user's; a new number drops ours."""

    context = jax.make_user_context(0)
    number = 1


def fresh_jaxpr(fn: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """`jax.make_jaxpr` with the result's shapes, past JAX's caches of `fn` and of its arrays."""

    def attempt() -> tuple[Any, Any, list[Any]]:
        with _Generation.context(_Generation.number):
            closed, shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
        return closed, shapes, _detach_arrays(closed)

    closed, shapes, arrays = attempt()
    if jax.enable_x64.value and (rounded := list(filter(_is_rounded, arrays))):
        _forget(rounded)
        closed, shapes, _ = attempt()
    return closed, shapes


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr and of those inside it."""
    yield from jaxpr.eqns
    for body in core.subjaxprs(jaxpr):
        yield from all_equations(body)


def inner_constants(equations: list[Any]) -> list[list[Any]]:
    """The lists in which the jaxprs that these equations call hold their constants."""
    params = (value for eqn in equations for value in eqn.params.values())
    parts = (part for value in params for part in (value if isinstance(value, tuple) else (value,)))
    return [part.consts for part in parts if isinstance(part, core.ClosedJaxpr) and part.consts]


def _detach_arrays(closed: Any) -> list[np.ndarray]:
    """Give the jaxpr arrays of its own, so that it keeps none of JAX's conversions alive. Return those."""
    equations, converted = list(all_equations(closed.jaxpr)), []
    for constants in (closed.consts, *inner_constants(equations)):
        for place, constant in enumerate(constants):
            if _is_converted(constant):
                converted.append(constant)
                constants[place] = np.asarray(constant).view(type(constant))
    # An array of no dimensions is a literal, and so part of the code: a later write must not reach it.
    for literal in (var for eqn in equations for var in eqn.invars if isinstance(var, core.Literal)):
        if _is_converted(literal.val):
            converted.append(literal.val)
            literal.val = np.array(literal.val).view(type(literal.val))
    return converted


def _is_converted(constant: Any) -> bool:
    """Whether it is in JAX's table of conversions, which holds weak references to its keys and values."""
    return isinstance(constant, np.ndarray) and weakref.getweakrefcount(constant) > 0


def _is_rounded(converted: np.ndarray) -> bool:
    """Whether it views a 32-bit copy that JAX made, and not the array that is its key in the table."""
    base = converted.base if converted.dtype in _NARROW else None
    return isinstance(base, np.ndarray) and base.flags.owndata and not weakref.getweakrefcount(base)


def _forget(rounded: list[np.ndarray]) -> None:
    """Make JAX convert these arrays anew. `jax.clear_caches` would cost the user all their compiled code."""
    for copy in rounded:
        for reference in weakref.getweakrefs(copy):
            if reference.__callback__ is not None:
                reference.__callback__(reference)  # With this the table drops an entry whose value has died.
    _Generation.number += 1

"""Exact derivatives of functions, splines and expanded columns, by the chain rule.

A slope of None is one that is known to be zero.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.features.expansion import Expansion, Monomial, Variables, lowered, value
from jaxreg.features.functions import KNOWN, Function, Spline
from jaxreg.losses.replay import on_rows

STEPS = (np.sign, np.floor, np.ceil, np.floor_divide)
"""The functions that are flat between their jumps."""


def as_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's namesake of one of NumPy's or SciPy's elementwise functions; any other function as it is."""
    if not isinstance(fn, np.ufunc):
        return fn
    return getattr(jnp, fn.__name__, None) or getattr(jax.scipy.special, fn.__name__, fn)


def chained(outer: Any, inner: Any) -> Any:
    """`outer * inner`, and zero wherever `inner` is, as in `sqrt(maximum(x, 0))` below zero."""
    return outer * inner if np.all(inner) else np.where(inner == 0, 0.0, outer * inner)


def summed(slopes: Sequence[Any]) -> Any:
    return reduce(np.add, slopes) if slopes else None


def partial_derivative(fn: np.ufunc, place: int, arguments: Sequence[Any]) -> np.ndarray:
    """Of a function of one or two numbers, by autodiff."""
    both = np.broadcast_arrays(arguments[0], arguments[-1])
    return on_rows(_Partial(fn, place), *(part.ravel() for part in both))[0].reshape(both[0].shape)


@dataclass(frozen=True)
class _Partial:
    fn: np.ufunc
    place: int

    def __call__(self, *both: jax.Array) -> tuple[jax.Array]:
        def along(varied: jax.Array) -> jax.Array:
            arguments = [varied if place == self.place else both[place] for place in range(self.fn.nin)]
            return as_jax(self.fn)(*arguments)

        return (jax.jvp(along, (both[self.place],), (jnp.ones_like(both[0]),))[1],)


def spline_slopes(spline: Spline, x: np.ndarray) -> np.ndarray | None:
    """The derivative of a B-spline is a difference of two that are one degree lower (de Boor, 1978)."""
    degree = spline.degree
    if not degree:
        return None
    knots = np.pad(spline.knots, degree - 1, mode="edge")
    lower = Spline(spline.knots, degree - 1, 0)(x) * (degree / (knots[degree:] - knots[:-degree]))[:, None]
    return -np.diff(lower, axis=0, prepend=0, append=0)[spline.skip :]


@lru_cache(64)
def _derivative(function: Function) -> Function:
    fn = as_jax(function.kept)
    try:
        return Function(lambda x: jax.grad(lambda at: jnp.asarray(fn(at), float))(x), function.name)
    except TypeError as error:
        raise ValueError(f"JAX cannot differentiate the feature {function.name!r}.") from error


def _transform_slopes(transform: Function | Spline, x: np.ndarray) -> np.ndarray | None:
    if isinstance(transform, Spline):
        return spline_slopes(transform, x)
    if transform.known is None:
        return _derivative(transform)(x)
    fn = KNOWN[transform.known]
    return None if fn in STEPS else partial_derivative(fn, 0, [x])[None]


def expanded_slopes(expansion: Expansion, variables: Variables, given: Mapping[int, Any]) -> dict[int, Any]:
    """The slopes of the expansion's columns, by position, from those of its input's. Zeros are left out."""
    slopes = dict(given)
    for start, (transform, argument, _) in zip(variables.starts, expansion.derived, strict=False):
        inner = summed(list(_product_rule(argument, variables, slopes)))
        outer = None if inner is None else _transform_slopes(transform, value(argument, variables))
        if outer is not None:
            slopes.update(enumerate(chained(outer, inner), start))
    steps = {step.term: step for step in expansion.steps}

    @cache
    def column(term: Monomial) -> Any:
        return column(steps[term].parent) * factor(term) if term else 1.0

    def factor(term: Monomial) -> np.ndarray:
        step = steps[term]
        return (variables[step.variable] - step.node) * step.scale

    found: dict[Monomial, Any] = {}
    for term, parent, variable, _, scale in expansion.steps:
        parts = [found[parent] * factor(term)] if parent in found else []
        if variable in slopes:
            parts.append(column(parent) * slopes[variable] * scale)
        if parts:
            found[term] = summed(parts)
    moving = {j: found[term] for j, term in enumerate(expansion.terms) if term in found}
    if expansion.mixing is None or not moving:
        return moving
    unmixed = np.array(np.broadcast_arrays(*moving.values()))
    return dict(enumerate(expansion.mixing.matrix[list(moving)].T @ unmixed))


def _product_rule(monomial: Monomial, variables: Variables, slopes: Mapping[int, Any]) -> Iterator[Any]:
    for variable, power in monomial:
        if variable in slopes:
            rest = lowered(monomial, variable)
            yield power * slopes[variable] * (value(rest, variables) if rest else 1.0)

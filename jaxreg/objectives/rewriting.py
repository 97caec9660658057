"""A user's function with some of its primitives replaced, to get derivatives that autodiff loses."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.lax import stop_gradient

from jaxreg.backend import Array, epsilon
from jaxreg.closures import fresh_jaxpr
from jaxreg.jaxprs import Traced, Walker, bind

STEEP = frozenset({"pow", "sqrt", "cbrt"})
"""Primitives that are finite at zero, but whose slope there is not."""

SINGULAR = STEEP | {"exp", "exp2", "expm1", "log", "log1p", "rsqrt", "div", "mul", "integer_pow"}
"""Those, and the primitives that make or pass on an infinite value."""

_CORNERS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k"}
_BRANCHES = {"select_n", "cond", "gt", "ge", "lt", "le"}
_JUMPS = {"sign", "rem", "floor", "ceil", "round"}
PIECEWISE = STEEP | _CORNERS | _BRANCHES | _JUMPS
"""Only these make a kink. Rounding can make the slope of a smooth function jump too."""

_PRODUCTS = frozenset({"mul", "div", "reduce_prod", "cumprod"})
# Each nears a limit as `exp(-rate * abs(operand) ** power)` does. These are the rate and the power.
_TAILS = {
    **dict.fromkeys(["exp", "expm1", "logistic"], (1, 1)),
    **dict.fromkeys(["erf", "erfc"], (1, 2)),
    "exp2": (math.log(2), 1),
    "tanh": (2, 1),
}
# Powers of the rounding unit. A tail is saturated below the first, and is then lifted to the second: enough
# to outlast an addition to 1, and too little to switch a hinge.
_SATURATED, _LIFTED = 0.8, 1 / 3
_SLOPES = 12
"""So many slopes of pure rounding seldom share a sign."""
_SYMMETRIC = 1e-3
"""Along a true redundancy, saturated terms vary by less than this share of what they do across it."""


class Response(NamedTuple):
    """How a function would vary along a direction, if nothing in it underflowed or saturated."""

    has_slope: Array
    """Whether it would have any slope. A hinge that is off, or a factor that is truly zero, gives none."""
    hides_slope: Array
    """Whether the saturated terms themselves would vary. Along a true redundancy they do not."""


def guarded(fn: Callable[[Array], Array], point: Array, among: frozenset[str]) -> Array:
    """`fn(point)`, in which an intermediate value that is infinite, or has an infinite slope, is a constant.

    The chain rule gives `inf * 0` for `(x / k) ** 0.5` at `x = 0` and for `norm(v) ** 2` at `v = 0`. This
    gives zero, by the double `where`, around the primitives named in `among`.
    """
    return _Guard(among).apply(fn, point)


def response(fn: Callable[[Array], Array], point: Array, direction: Array, generic: Array) -> Response:
    """That of the scalar `fn`. `generic` is a direction of the same size, in general position."""
    reverse_only = any(name.startswith("custom_vjp") for name in primitives(fresh_jaxpr(fn, point)[0].jaxpr))
    length = abs(direction).max()

    def value_and_slope(case: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        shift, along_generic, lifts = case
        nearby = point + shift * epsilon(point) ** 0.5 * direction
        tangent = jnp.where(along_generic, generic, direction) / length
        desaturated = partial(_Desaturation(lifts).apply, fn)
        if reverse_only:
            value, gradient = jax.value_and_grad(desaturated)(nearby)
            return value, gradient @ tangent
        return jax.jvp(desaturated, (nearby,), (tangent,))

    # One loop takes all the slopes, so that the function is compiled once.
    shifts = np.append(np.sin(np.arange(_SLOPES)), [0, 0, 0]).astype(point.dtype)
    along_generic = np.array([False] * _SLOPES + [False, True, True])
    lifts = np.array([True] * _SLOPES + [False, True, False])
    values, slopes = jax.lax.map(value_and_slope, (shifts, along_generic, lifts))
    lifted, (plain, lifted_across, plain_across) = slopes[:_SLOPES], slopes[_SLOPES:]
    # The slope of a parameter that cancels, as in `b / b`, is rounding, which does not keep its sign.
    has_slope = jnp.all(lifted > 0) | jnp.all(lifted < 0)
    hidden, hidden_across = abs(lifted[0] - plain), abs(lifted_across - plain_across)
    any_saturated = abs(values[0] - values[_SLOPES]) > epsilon(point) ** _SATURATED * abs(values[0])
    return Response(has_slope, has_slope & any_saturated & (hidden > _SYMMETRIC * hidden_across))


def primitives(jaxpr: Any) -> frozenset[str]:
    """The names of the primitives in a jaxpr, and in those inside it."""
    return frozenset().union(*map(primitives_of, jaxpr.eqns))


def primitives_of(eqn: Any) -> frozenset[str]:
    """The same for one equation."""
    bodies = (Traced.of(body).jaxpr for body in jaxprs_in_params(eqn.params))
    return frozenset({eqn.primitive.name}).union(*map(primitives, bodies))


class _Guard(Walker):
    opaque: ClassVar[tuple[str, ...]] = ("custom_", "while")
    """The beginnings of the names of primitives whose bodies are left as they are."""

    def __init__(self, replaced: frozenset[str]) -> None:
        self.replaced = replaced

    def apply(self, fn: Callable[[Array], Array], point: Array) -> Array:
        return self.run(Traced.of(fresh_jaxpr(fn, point)[0]), [point])[0]

    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name.startswith(self.opaque) or not primitives_of(eqn) & self.replaced:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            return list(results) if eqn.primitive.multiple_results else [results]
        return super().equation(eqn, operands)

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name not in self.replaced & SINGULAR or not _is_real(eqn.outvars[0].aval):
            return bind(eqn, operands)
        (plain,) = bind(eqn, stop_gradient(operands))
        singular = ~jnp.isfinite(plain)
        for operand in operands:
            singular |= ~jnp.isfinite(operand)
        if eqn.primitive.name in STEEP:
            singular |= (operands[0] == 0) & (plain == 0)
        safe = [jnp.where(singular, 1, operand) if _is_real(operand) else operand for operand in operands]
        return [jnp.where(singular, plain, bind(eqn, safe)[0])]


class _Desaturation(_Guard):
    """Lifts saturated values, and keeps the derivatives of their logarithms."""

    opaque: ClassVar = ("custom_vjp", "custom_linear_solve", "while")

    def __init__(self, lifts: Array) -> None:
        super().__init__(SINGULAR | _PRODUCTS | set(_TAILS))
        self.lifts = lifts

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name, output = eqn.primitive.name, eqn.outvars[0].aval
        if name not in self.replaced or not _is_real(output):
            return bind(eqn, operands)
        if name in _TAILS:
            return super().primitive(eqn, [self._drawn_in(operands[0], *_TAILS[name])])
        (result,) = super().primitive(eqn, operands)
        if name == "pow":
            base, exponent = operands
            usable = (base > 0) & jnp.isfinite(base)
            logarithm = exponent * jnp.log(jnp.where(usable, base, 1))
            drawn = self._drawn_in(logarithm, *_TAILS["exp"])
            return [jnp.where(usable & (drawn != logarithm), jnp.exp(drawn), result)]
        if name in _PRODUCTS:
            (of_signs,) = bind(eqn, [_of_unit_size(operand) for operand in operands])
            underflowed = self.lifts & (result == 0) & jnp.isfinite(of_signs) & (of_signs != 0)
            return [jnp.where(underflowed, epsilon(output) ** _LIFTED * of_signs, result)]
        return [result]

    def _drawn_in(self, operand: Array, rate: float, power: int) -> Array:
        """The operand, with its derivative, moved out of the range where a tail is saturated."""
        operand = jnp.asarray(operand)
        digits = -math.log(epsilon(operand))
        edge, inside = ((share * digits / rate) ** (1 / power) for share in (_SATURATED, _LIFTED))
        saturated = self.lifts & (abs(operand) > edge) & jnp.isfinite(operand)
        return jnp.where(saturated, jnp.sign(operand) * inside + (operand - stop_gradient(operand)), operand)


def _of_unit_size(operand: Array) -> Array:
    return operand / stop_gradient(jnp.where(operand == 0, 1, abs(operand)))


def _is_real(array: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(array), jnp.floating))

"""How much of a computed value is rounding: run the program again with every result disturbed.

A bound in terms of the final value would not do, since `(x + 1e8)^2 - 1e16` is noisy far beyond its size.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.jaxprs import Traced, Walker, bind

OFFSETS = 509
_ROUNDINGS = 32
_EXACT = {
    *("abs", "neg", "max", "min", "clamp", "sign", "floor", "ceil", "round", "select_n", "iota", "sort"),
    *("top_k", "reduce_max", "reduce_min", "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"),
    *("rev", "pad", "concatenate", "stack", "unstack", "split", "tile", "gather", "scatter"),
    *("dynamic_slice", "dynamic_update_slice"),
}
# These are right to a rounding or so. Any other primitive is trusted only to be right for nearby operands.
_BASIC = {"add", "sub", "mul", "div", "sqrt", "square", "pow", "integer_pow", "convert_element_type", "rem"}
_LEAVE_RANGE = {
    *("mul", "div", "pow", "integer_pow", "square"),
    *("exp", "exp2", "expm1", "sinh", "cosh", "logistic", "erfc", "convert_element_type"),
    *("igamma", "igammac", "regularized_incomplete_beta", "polygamma", "zeta"),
}
_SUMS_OF_PRODUCTS = {"dot_general", "conv_general_dilated"}
_PRODUCTS: dict[str, Callable[..., Any]] = {
    "reduce_prod": lambda logs, axes, **_: logs.sum(axes),
    "cumprod": lambda logs, axis, reverse, **_: jax.lax.cumsum(logs, axis, reverse),
}
# A number whose last bit lies between these places was probably rounded to single precision.
_SINGLE_BITS, _SHORT_BITS = 23, 15
# Library functions that are approximations, with their relative error.
_APPROXIMATE = {"log_ndtr": 1e-7}


class _Spoiling(Walker):
    """A loop that was stopped early gave a wrong value. A different one here counts all of it as noise."""

    def stopped(self, carry: list[Any], early: Any) -> list[Any]:
        def spoiled(value: Any) -> Any:
            if jnp.issubdtype(value.dtype, jnp.inexact):
                return jnp.where(early, jnp.nan, value)
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.extended)
            return value if is_key else jnp.where(early, ~value, value)

        return [spoiled(value) for value in carry]


def _apply(eqn: Any, operands: list[Any]) -> list[Any]:
    return _Spoiling().loop(eqn, operands) if eqn.primitive.name == "while" else bind(eqn, operands)


def _inside_range(value: Any) -> Any:
    limits = jnp.finfo(value.dtype)
    size = jnp.clip(jnp.abs(value), 4 * float(limits.tiny), float(limits.max) ** 0.95)
    return jnp.where(jnp.signbit(value.astype(float)), -size, size)


def _kept_in_range(eqn: Any, operands: list[Any], result: Any) -> Any:
    """Overflow and underflow replaced by numbers near the limits, to see whether they matter."""
    name = eqn.primitive.name
    if name in _PRODUCTS:
        # A partial product may have left the range although the whole is inside it.
        logarithm = _PRODUCTS[name](jnp.log(jnp.abs(operands[0])), **eqn.params)
        is_lost = jnp.isfinite(logarithm) & (_inside_range(result) != result)
        return jnp.where(is_lost, _inside_range(jnp.copysign(jnp.exp(logarithm), result)), result)
    if name in _SUMS_OF_PRODUCTS:
        sizes = bind(eqn, [jnp.abs(operand) for operand in operands])[0]
        counts = bind(eqn, [jnp.abs(jnp.sign(operand)) for operand in operands])[0]
        is_lost = (counts > 0) & (sizes < float(jnp.finfo(result.dtype).tiny))
        return jnp.where(is_lost, _inside_range(result), result)
    if name == "scatter":
        return jnp.where(jnp.isinf(result) & jnp.isfinite(operands[0]), _inside_range(result), result)
    if name in _LEAVE_RANGE:
        is_ordinary = reduce(operator.and_, (jnp.isfinite(operand) & (operand != 0) for operand in operands))
        return jnp.where(is_ordinary, _inside_range(result), result)
    return result


class Disturbed(Walker):
    """Each array of noise holds numbers between -1 and 1: `OFFSETS` more than the largest array has entries.

    `noise` disturbs results, and `constants_noise` the constants that were rounded to single precision.
    """

    def __init__(self, noise: Any, constants_noise: Any) -> None:
        self._noise, self._constants_noise, self._calls = noise, constants_noise, 0
        self._fixed: dict[int, Any] = {}

    def constant(self, value: Any) -> Any:
        return self._fixed.setdefault(id(value), value)

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*eqn.invars, *eqn.outvars)):
            return bind(eqn, operands)
        if all(id(operand) in self._fixed for operand in operands):
            return [self.constant(result) for result in _apply(eqn, operands)]
        operands = [self._rerounded(u, var.aval.dtype) for u, var in zip(operands, eqn.invars, strict=True)]
        name, dtypes = eqn.primitive.name, [var.aval.dtype for var in eqn.outvars]
        widens = name == "convert_element_type" and dtypes[0] == jnp.float64
        is_exact = name in _EXACT and eqn.params.get("update_jaxpr") is None
        if is_exact or widens or not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
            return _apply(eqn, operands)
        if name not in _BASIC:
            operands = [
                self._disturb(operand, var.aval.dtype)
                for operand, var in zip(operands, eqn.invars, strict=True)
            ]
        results = _apply(eqn, operands)
        if jnp.issubdtype(dtypes[0], jnp.floating):
            results[0] = _kept_in_range(eqn, operands, results[0])
        terms = max((getattr(var.aval, "size", 1) for var in eqn.invars), default=1) / max(
            eqn.outvars[0].aval.size, 1
        )
        growth = max(1.0, math.sqrt(terms) / 16)
        return [self._disturb(result, dtype, growth) for result, dtype in zip(results, dtypes, strict=True)]

    def loop(self, eqn: Any, operands: list[Any]) -> list[Any]:
        # Noise inside the loop would keep a test for convergence from ever passing.
        return self.primitive(eqn, operands)

    def call(self, eqn: Any, body: Traced, operands: list[Any]) -> list[Any]:
        results = self.run(body, operands)
        if body.name in _APPROXIMATE:
            return [
                result * (1 + _APPROXIMATE[body.name] * self._draw(self._noise, result)) for result in results
            ]
        return results

    def _draw(self, noise: Any, like: Any) -> Any:
        self._calls += 1
        start, size = self._calls * 37 % OFFSETS, math.prod(jnp.shape(like))
        draws = noise[start : start + size] if start + size <= len(noise) else jnp.resize(noise, (size,))
        return draws.reshape(jnp.shape(like)).astype(jnp.result_type(like))

    def _disturb(self, value: Any, dtype: Any, growth: float = 1.0) -> Any:
        if id(value) in self._fixed or not jnp.issubdtype(dtype, jnp.inexact):
            return value
        value = jnp.asarray(value, dtype)
        return value * (
            1 + _ROUNDINGS * growth * float(jnp.finfo(dtype).eps) * self._draw(self._noise, value)
        )

    def _rerounded(self, value: Any, dtype: Any) -> Any:
        """A constant as another rounding to single precision might have left it."""
        if id(value) not in self._fixed or dtype not in (np.float32, np.float64):
            return value
        if not isinstance(value, jax.core.Tracer) and not np.any(np.asarray(value, np.float32) == value):
            return value
        array, exponent_bits = jnp.asarray(value, dtype), jnp.finfo(dtype).nexp
        is_single = jax.lax.reduce_precision(array, exponent_bits, _SINGLE_BITS) == array
        is_short = jax.lax.reduce_precision(array, exponent_bits, _SHORT_BITS) == array
        factor = 1 + 2 * 2.0**-_SINGLE_BITS * self._draw(self._constants_noise, array)
        return self.constant(jnp.where(is_single & ~is_short, array * factor, array))

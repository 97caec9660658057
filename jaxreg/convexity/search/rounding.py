"""How much of a computed value is rounding: run the program again with every result disturbed.

A bound in terms of the final value would not do, since `(x + 1e8)^2 - 1e16` is noisy far beyond its size.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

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
    *("exp", "exp2", "expm1", "sinh", "cosh", "logistic", "erfc"),
}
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


class Disturbed(Walker):
    """`noise` holds numbers between -1 and 1: `OFFSETS` more than the largest array has entries."""

    def __init__(self, noise: Any) -> None:
        self._noise, self._calls = noise, 0
        # Values that do not depend on the input are rounded the same way every time: they are the function.
        self._fixed: dict[int, Any] = {}

    def constant(self, value: Any) -> Any:
        return self._fixed.setdefault(id(value), value)

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if all(id(operand) in self._fixed for operand in operands):
            return [self.constant(result) for result in _apply(eqn, operands)]
        name, dtypes = eqn.primitive.name, [var.aval.dtype for var in eqn.outvars]
        widens = name == "convert_element_type" and dtypes[0] == jnp.float64
        if name in _EXACT or widens or not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
            return _apply(eqn, operands)
        if name not in _BASIC:
            operands = [
                self._disturb(operand, var.aval.dtype)
                for operand, var in zip(operands, eqn.invars, strict=True)
            ]
        results = _apply(eqn, operands)
        if name in _LEAVE_RANGE and jnp.issubdtype(dtypes[0], jnp.floating):
            results = [self._keep_in_range(results[0], operands)]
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
            return [result * (1 + _APPROXIMATE[body.name] * self._draw(result)) for result in results]
        return results

    def _draw(self, like: Any) -> Any:
        self._calls += 1
        start, size = self._calls * 37 % OFFSETS, math.prod(jnp.shape(like))
        draws = (
            self._noise[start : start + size]
            if start + size <= len(self._noise)
            else jnp.resize(self._noise, (size,))
        )
        return draws.reshape(jnp.shape(like)).astype(jnp.result_type(like))

    def _disturb(self, value: Any, dtype: Any, growth: float = 1.0) -> Any:
        if id(value) in self._fixed or not jnp.issubdtype(dtype, jnp.inexact):
            return value
        value = jnp.asarray(value, dtype)
        return value * (1 + _ROUNDINGS * growth * float(jnp.finfo(dtype).eps) * self._draw(value))

    def _keep_in_range(self, result: Any, operands: list[Any]) -> Any:
        """Replace overflow and underflow by numbers near the limits, to see whether that matters."""
        limits, ordinary = jnp.finfo(result.dtype), True
        for operand in operands:
            ordinary = ordinary & jnp.isfinite(operand) & (operand != 0)
        inside = jnp.clip(jnp.abs(result), 4 * float(limits.tiny), float(limits.max) ** 0.95)
        return jnp.where(ordinary, jnp.copysign(inside, result), result)

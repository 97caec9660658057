"""A test of membership as a list of functions, none of which may be above zero."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.jaxprs import Scan, Traced, Walker, bind, bind_whole

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "transpose", "concatenate", "stack", "reduce_and"}


@dataclass(frozen=True)
class _Conjunction:
    """Truth values that are all true just where no entry of an `excess` is above zero, or reaches it."""

    value: Any
    excesses: tuple[Any, ...]


class _Reader(Walker):
    """Follows comparisons of real numbers through `&` and `all`. Any other use leaves plain truth values."""

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name, results = eqn.primitive.name, bind(eqn, _values(operands))
        if name in ("le", "lt", "ge", "gt", "eq") and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
            excess = operands[1] - operands[0] if name in ("ge", "gt") else operands[0] - operands[1]
            return [_Conjunction(results[0], (excess, -excess) if name == "eq" else (excess,))]
        keeps_all = name in _RESHAPES or name == "and" or eqn.params.get("new_dtype") == jnp.bool_
        if keeps_all and all(isinstance(u, _Conjunction) for u in operands) and results[0].size:
            return [_Conjunction(results[0], sum((u.excesses for u in operands), ()))]
        return results

    def cond(self, eqn: Any, index: Any, branches: list[Traced], operands: list[Any]) -> list[Any]:
        return bind(eqn, _values([index, *operands]))

    def scan(self, eqn: Any, loop: Scan) -> list[Any]:
        return bind(eqn, _values([*loop.fixed, *loop.carry, *loop.sliced]))

    def loop(self, eqn: Any, operands: list[Any]) -> list[Any]:
        return bind(eqn, _values(operands))

    def call(self, eqn: Any, body: Traced, operands: list[Any]) -> list[Any]:
        if any(var.aval.dtype == jnp.bool_ for var in eqn.outvars):
            return self.run(body, operands)
        # The call stays whole, so that the prover can recognise a library function.
        return bind_whole(eqn, _values(operands))


def _values(operands: list[Any]) -> list[Any]:
    return [u.value if isinstance(u, _Conjunction) else u for u in operands]


def excesses(predicate: Traced, point: Any) -> Any:
    """Functions whose sublevel sets at zero intersect in the set. Raises `GiveUp` if there are none."""
    (answer,) = _Reader().run(predicate, [point])
    if not isinstance(answer, _Conjunction):
        raise GiveUp("the test is not made of comparisons joined by & and all")
    return jnp.concatenate([jnp.ravel(excess) for excess in answer.excesses])

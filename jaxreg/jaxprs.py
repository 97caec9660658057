"""The one walker over jaxprs. Everything that differs between versions of JAX is here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxreg.closures import fresh_jaxpr

# A function with a custom derivative is read through its body, so that only its values count.
_BODIES = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_IDENTITIES = {"stop_gradient", "copy", "optimization_barrier", "name", "device_put", "sharding_constraint"}
# A search visits points that nobody meant a `while_loop` to see, and where it may never stop.
_MOST_TURNS = 1000
_BLAS_SPEED = 30  # Once it is batched, a product with a fixed matrix is so much faster than other work.


@dataclass(frozen=True)
class Traced:
    """A jaxpr and the constants that it closes over."""

    jaxpr: Any
    consts: tuple[Any, ...] = ()

    @classmethod
    def of(cls, body: Any) -> "Traced":
        return cls(getattr(body, "jaxpr", body), tuple(getattr(body, "consts", ())))

    @classmethod
    def called_by(cls, eqn: Any) -> "Traced | None":
        """The function that an equation calls, if that is all it does."""
        name = eqn.primitive.name
        return cls.of(eqn.params[_BODIES[name]]) if name in _BODIES else None

    @property
    def name(self) -> str:
        """The name of the Python function that was traced."""
        return str(getattr(self.jaxpr.debug_info, "func_name", "")).lstrip("_")

    @cached_property
    def length(self) -> int:
        """How many equations a compiler has to read."""
        return sum(1 + sum(body.length for body in _bodies(eqn)) for eqn in self.jaxpr.eqns)

    @cached_property
    def primitives(self) -> frozenset[str]:
        """The names of all that it uses, at any depth."""
        return primitives(self.jaxpr)

    @cached_property
    def is_stateful(self) -> bool:
        """Whether it uses a mutable array, so that an equation's operands do not fix its results."""
        variables = (var for eqn in self.jaxpr.eqns for var in eqn.invars)
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in variables):
            return True
        return any(body.is_stateful for eqn in self.jaxpr.eqns for body in _bodies(eqn))

    def footprint(self) -> tuple[int, int]:
        """The size of the largest intermediate array, and a rough count of operations, for one call."""
        largest, work = 1, 0
        for eqn in self.jaxpr.eqns:
            size = sum(getattr(var.aval, "size", 1) for var in eqn.outvars)
            reads = sum(getattr(var.aval, "size", 1) for var in eqn.invars)
            work += 1 + size + (reads // _BLAS_SPEED if eqn.primitive.name == "dot_general" else 0)
            largest = max(largest, size)
            turns = _MOST_TURNS if eqn.primitive.name == "while" else eqn.params.get("length", 1)
            for body in _bodies(eqn):
                inner_largest, inner_work = body.footprint()
                largest = max(largest, inner_largest)
                work += inner_work * turns
        return largest, work


def primitives(jaxpr: Any) -> frozenset[str]:
    """The names of the primitives in a jaxpr, and in those inside it."""
    return frozenset().union(*map(primitives_of, jaxpr.eqns))


def primitives_of(eqn: Any) -> frozenset[str]:
    """The same for one equation."""
    return frozenset({eqn.primitive.name}).union(*(primitives(body.jaxpr) for body in _bodies(eqn)))


def _bodies(eqn: Any) -> list[Traced]:
    return [Traced.of(body) for body in jaxprs_in_params(eqn.params)]


def traced(fn: Callable[..., Any], *shapes: tuple[int, ...]) -> Traced:
    """Trace `fn` on float64 arrays. Call it with 64-bit mode on."""
    try:
        closed = fresh_jaxpr(fn, *(jax.ShapeDtypeStruct(s, np.float64) for s in shapes))[0]
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX could not trace the function. Write it with jax.numpy, and with jnp.where in place of `if`."
        ) from error
    return Traced.of(closed)


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Apply an equation's own primitive."""
    results = eqn.primitive.bind(*operands, **eqn.params)
    return list(results) if eqn.primitive.multiple_results else [results]


def bind_whole(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The same for any equation, even a call with a derivative rule of its own."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@dataclass(frozen=True)
class Scan:
    """The parts of a `scan` equation."""

    body: Traced
    fixed: list[Any]
    carry: list[Any]
    sliced: list[Any]
    length: int
    reverse: bool


class Walker:
    """Evaluates a program on JAX arrays. Subclasses give its constants and primitives other meanings."""

    def run(self, program: Traced, operands: Sequence[Any]) -> list[Any]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values.update(zip(jaxpr.constvars, map(self.constant, program.consts), strict=True))

        def read(var: Any) -> Any:
            return self.constant(var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, [read(v) for v in eqn.invars]), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _IDENTITIES:
            return operands
        if (body := Traced.called_by(eqn)) is not None:
            return self.call(eqn, body, operands)
        if name == "cond":
            return self.cond(eqn, operands[0], [Traced.of(b) for b in eqn.params["branches"]], operands[1:])
        if name == "scan" and (loop := _split_scan(eqn, operands)):
            return self.scan(eqn, loop)
        if name == "while":
            return self.loop(eqn, operands)
        if name == "custom_linear_solve":
            lengths = eqn.params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            used = operands[start : start + lengths.solve] + operands[sum(lengths) :]
            return self.run(Traced.of(eqn.params["jaxprs"].solve), used)
        return self.primitive(eqn, operands)

    def constant(self, value: Any) -> Any:
        return value

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        return bind(eqn, operands)

    def call(self, eqn: Any, body: Traced, operands: list[Any]) -> list[Any]:
        return self.run(body, operands)

    def cond(self, eqn: Any, index: Any, branches: list[Traced], operands: list[Any]) -> list[Any]:
        if eqn.params.get("branches_platforms"):
            return bind(eqn, [index, *operands])
        return jax.lax.switch(index, [lambda b=b: self.nested().run(b, operands) for b in branches])

    def scan(self, eqn: Any, loop: Scan) -> list[Any]:
        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.nested().run(loop.body, [*loop.fixed, *carry, *slices])
            return results[: len(carry)], results[len(carry) :]

        carry, stacked = jax.lax.scan(step, loop.carry, loop.sliced, loop.length, loop.reverse)
        return [*carry, *stacked]

    def loop(self, eqn: Any, operands: list[Any]) -> list[Any]:
        """A `while_loop`, stopped after a fixed number of turns."""
        test, body = (Traced.of(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            return self.nested().run(test, [*operands[:first], *carry])[0]

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            # Under the user's own vmap there is a test for each lane, and finished lanes stand still.
            turns, carry = state
            live, results = goes_on(carry), self.nested().run(body, [*operands[first:second], *carry])
            if np.ndim(live):
                results = [jnp.where(live.T, new.T, old.T).T for new, old in zip(results, carry, strict=True)]
            return turns + 1, results

        _, carry = jax.lax.while_loop(
            lambda state: (state[0] < _MOST_TURNS) & jnp.any(goes_on(state[1])), step, (0, operands[second:])
        )
        return self.stopped(carry, jnp.any(goes_on(carry)))

    def stopped(self, carry: list[Any], early: Any) -> list[Any]:
        return carry

    def nested(self) -> "Walker":
        """The walker for the body of a branch or a loop, from which no traced value may escape."""
        return self


def _split_scan(eqn: Any, operands: list[Any]) -> Scan | None:
    """The parameters that count a scan's operands differ between versions, so read the ranks instead."""
    body = Traced.of(eqn.params["jaxpr"])
    inner = body.jaxpr
    if len(inner.invars) != len(eqn.invars) or len(inner.outvars) != len(eqn.outvars):
        return None
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, inner.invars, strict=True))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, inner.outvars, strict=True))
    fixed, carry, sliced = operands[: whole - carried], operands[whole - carried : whole], operands[whole:]
    return Scan(body, fixed, carry, sliced, eqn.params["length"], eqn.params["reverse"])

"""Find indices past the end of an array. JAX reads the last entry instead, without a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxreg.backend import Array, is_traced
from jaxreg.jaxprs import Scan, Traced, Walker, primitives, primitives_of

_READS = frozenset({"gather", "dynamic_slice"})
_ADVICE = "that start holds all the parameters"


def check_indices(subject: str, jaxpr: Any, known: Sequence[Any], advice: str = _ADVICE) -> Array:
    """Raise if the jaxpr reads past an end. Of traced indices, return whether they are all in range.

    `known` holds its constants and then its inputs, with None for those that vary, as the parameters do.
    """
    in_range: Array = True
    if not primitives(jaxpr) & _READS:
        return in_range
    with jax.ensure_compile_time_eval():
        for read in _Values(jaxpr, known).reads():
            starts, width, length = read.starts, read.width, read.length
            if is_traced(starts):
                in_range &= ((starts >= 0) & (starts + width <= length)).all()
                continue
            starts = np.asarray(starts).ravel()
            for place in np.flatnonzero((starts < 0) | (starts + width > length))[:1]:
                # JAX has already added the length to a negative index.
                index = starts[place] - length if starts[place] < 0 else starts[place] + width - 1
                where = f" (entry {place} of an array of indices)" if np.ptp(starts) else ""
                raise BadIndexError(
                    f"{subject} reads index {index}{where} of an axis of length {length}. "
                    f"Check that indices count from 0, and {advice}. "
                    "To read the nearest entry on purpose, pass the index through jnp.clip."
                )
    return in_range


class BadIndexError(IndexError, ValueError):
    """An `IndexError`, as from NumPy, and a `ValueError`, as for other bad input."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Read:
    """Of one axis, at known places."""

    starts: Array
    width: int = field(metadata={"static": True})
    length: int = field(metadata={"static": True})


class _ScanReads(Walker):
    """Gives a scan's reads in all its turns. Of its operands, those that are not known are None."""

    def scan(self, eqn: Any, loop: Scan) -> list[_Read]:
        def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[_Read]]:
            body = _Values(loop.body.jaxpr, [*loop.body.consts, *loop.fixed, *carry, *slices])
            pairs = zip(carry, loop.body.jaxpr.outvars, strict=False)
            return [None if old is None else body.value(var) for old, var in pairs], list(body.reads())

        def known_after(carry: list[Any]) -> list[Any]:
            slices = jax.tree.map(lambda rows: rows[0], loop.sliced)
            later = jax.eval_shape(lambda *operands: turn(*operands)[0], carry, slices)
            return [None if new is None else old for old, new in zip(carry, later, strict=True)]

        if not loop.length:
            return []
        # A counter is known in every turn. A sum of parameters is known only in the first.
        carry = loop.carry
        while len(jax.tree.leaves(fewer := known_after(carry))) < len(jax.tree.leaves(carry)):
            carry = fewer
        return jax.lax.scan(turn, carry, loop.sliced, loop.length, loop.reverse)[1]

    def primitive(self, eqn: Any, operands: list[Any]) -> list[_Read]:
        return []


class _Values:
    """The values in a jaxpr that follow from the known ones. Each is computed only if it is asked for."""

    def __init__(self, jaxpr: Any, known: Sequence[Any], outer: "_Values | None" = None) -> None:
        """With `outer`, the inputs in `known` are variables of that jaxpr."""
        self.jaxpr, self.outer = jaxpr, outer
        self.given = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))
        self.makers = {var: index for index, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self.results = cache(self._results)

    def value(self, var: Any) -> Any:
        if isinstance(var, Literal):
            return var.val
        if var not in self.given:
            results = self.results(self.makers[var])
            return results and results[self.jaxpr.eqns[self.makers[var]].outvars.index(var)]
        if self.outer is not None and var in self.jaxpr.invars:
            return self.outer.value(self.given[var])
        return self.given[var]

    def reads(self) -> Iterator[_Read]:
        """Those at known places. Data may be read past its end if a `where` can discard the result."""
        for eqn in self.jaxpr.eqns:
            if eqn.primitive.name in _READS:
                if eqn.outvars[0] not in self._masked or self.value(eqn.invars[0]) is None:
                    yield from self._reads_of(eqn)
            elif not primitives_of(eqn) & _READS:
                continue
            elif eqn.primitive.name == "scan":
                yield from _ScanReads().equation(eqn, [self.value(var) for var in eqn.invars])
            elif (call := Traced.called_by(eqn)) is not None:
                yield from _Values(call.jaxpr, [*call.consts, *eqn.invars], self).reads()
            else:
                for body in jaxprs_in_params(eqn.params):
                    inner = Traced.of(body).jaxpr
                    yield from _Values(inner, [None] * len([*inner.constvars, *inner.invars])).reads()

    @cached_property
    def _masked(self) -> set[Any]:
        """The variables that lead to a `where`."""
        masked: set[Any] = set()
        for eqn in reversed(self.jaxpr.eqns):
            if "select_n" in primitives_of(eqn) or masked.intersection(eqn.outvars):
                masked.update(var for var in eqn.invars if not isinstance(var, Literal))
        return masked

    def _reads_of(self, eqn: Any) -> Iterator[_Read]:
        lengths, widths = eqn.invars[0].aval.shape, eqn.params["slice_sizes"]
        if eqn.primitive.name == "dynamic_slice":
            starts = dict(enumerate(map(self.value, eqn.invars[1:])))
        elif eqn.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            indices, axes = self.value(eqn.invars[1]), eqn.params["dimension_numbers"].start_index_map
            starts = {} if indices is None else {axis: indices[..., i] for i, axis in enumerate(axes)}
        else:
            return  # The user has asked for clipping, or gets NaN.
        for axis, start in starts.items():
            if start is not None:
                yield _Read(start, widths[axis], lengths[axis])

    def _results(self, index: int) -> list[Any] | None:
        eqn = self.jaxpr.eqns[index]
        operands = []
        for var in eqn.invars:
            operands.append(self.value(var))
            if operands[-1] is None:
                return None
        return Walker().equation(eqn, operands)

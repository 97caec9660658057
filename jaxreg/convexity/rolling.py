"""Roll a Python loop up again, so that its cost in compiling does not grow with its length.

A loop over a thousand terms traces to thousands of equations. Those that do the same thing, at the same
distance from the input, become one equation on stacked operands, and a running total becomes one sum.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.jaxprs import Traced, Walker, bind, traced
from jaxreg.tracing import params_key as params_key

_SHORT, _FEW_TERMS = 150, 8  # A program of so few equations, or a sum of so few terms, stays as written.


@dataclass(frozen=True, eq=False)
class _Step:
    """`run(operands)`. Steps with one key and one level can be done together."""

    key: Hashable
    run: Callable[..., Any]
    operands: Sequence["_Value"] = ()
    level: int = 0
    is_total: bool = False
    """Whether `run` takes its operands as one stack."""
    serial: int = field(default_factory=itertools.count().__next__)
    """Steps are stacked in the order in which they were written, so that rows seldom need to be moved."""


@dataclass(frozen=True, eq=False)
class _Value:
    """One of a step's results. `terms` are the signs and values whose sum it is, if it is one."""

    step: _Step
    position: int = 0
    terms: tuple[tuple[int, "_Value"], ...] = ()


def rolled(program: Traced) -> Traced:
    """The same function of one vector in far fewer equations, or else the program as it is."""
    if program.length <= _SHORT or program.is_stateful:
        return program
    plan, start = _Plan(), _Value(_Step("input", lambda: None))
    goal = plan.lifted(plan.run(program, [start])[0], np.float64)
    groups = _groups(goal.step)
    # A callback has no batching rule.
    with suppress(NotImplementedError):
        if 2 * len(groups) < plan.count:
            return traced(partial(_evaluate, groups, goal), program.jaxpr.invars[0].aval.shape)
    return program


class _Plan(Walker):
    """Lists the steps, and does none."""

    def __init__(self) -> None:
        self.count = 0
        self._constants: dict[tuple[int, Any], tuple[Any, _Value]] = {}

    def lifted(self, value: Any, dtype: Any) -> _Value:
        """A constant as the result of a step without operands."""
        if isinstance(value, _Value):
            return value
        if (id(value), dtype) not in self._constants:
            array = value if jnp.issubdtype(dtype, jax.dtypes.extended) else np.asarray(value, dtype)
            step = _Step(("constant", array.shape, dtype), lambda: array)
            self._constants[id(value), dtype] = value, _Value(step)
        return self._constants[id(value), dtype][1]

    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if (body := Traced.called_by(eqn)) is not None and body.length > _SHORT:
            return self.run(body, operands)
        self.count += 1
        name, kinds = eqn.primitive.name, tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
        values = [self.lifted(value, dtype) for value, (_, dtype) in zip(operands, kinds, strict=True)]
        is_sum = name in ("add", "sub") and kinds[0] == kinds[1] and kinds[0][1] == np.float64
        terms = _terms(values[0], values[1], 1 if name == "add" else -1) if is_sum else ()
        if len(terms) > _FEW_TERMS:
            signs, parts = zip(*terms, strict=True)
            step = replace(_step((signs, kinds[0]), partial(_total, signs), parts), is_total=True)
        elif name == "slice" and eqn.params["strides"] is None:
            # With its place as an operand, `x[i]` is the same step for every `i`.
            sizes = eqn.outvars[0].aval.shape
            place = self.lifted(np.array(eqn.params["start_indices"], np.int64), np.int64)
            step = _step((name, sizes, kinds), partial(_slice, sizes), [*values, place])
        else:
            step = _step((name, params_key(eqn), kinds), partial(_Verbatim().equation, eqn), values)
        return [_Value(step, position, terms) for position in range(len(eqn.outvars))]


def _step(key: Hashable, run: Callable[..., Any], operands: Sequence[_Value]) -> _Step:
    return _Step(key, run, operands, 1 + max((value.step.level for value in operands), default=0))


def _terms(first: _Value, second: _Value, sign: int) -> tuple[tuple[int, _Value], ...]:
    """Those of `first + sign * second`. Two long sums are not joined, or doubling would never end."""
    left, right = (value.terms or ((1, value),) for value in (first, second))
    return (
        () if min(len(left), len(right)) > _FEW_TERMS else (*left, *((sign * s, term) for s, term in right))
    )


def _total(signs: tuple[int, ...], terms: Any) -> list[Any]:
    return [jnp.tensordot(np.array(signs), terms, 1)]


def _slice(sizes: tuple[int, ...], operands: list[Any]) -> list[Any]:
    return [jax.lax.dynamic_slice(operands[0], operands[1], sizes)]


class _Verbatim(Walker):
    """Repeats equations for another walker to read: calls keep their names, and loops run to their ends."""

    def call(self, eqn: Any, body: Traced, operands: list[Any]) -> list[Any]:
        def named(*given: Any) -> list[Any]:
            return self.run(body, given)

        named.__name__ = body.name
        return jax.jit(named)(*operands)

    def loop(self, eqn: Any, operands: list[Any]) -> list[Any]:
        return bind(eqn, operands)


def _groups(goal: _Step) -> list[list[_Step]]:
    """The steps that the goal needs, each group after those that it reads."""
    needed, pending = {goal: None}, [goal]
    while pending:
        fresh = dict.fromkeys(value.step for value in pending.pop().operands if value.step not in needed)
        needed |= fresh
        pending += fresh
    groups = defaultdict(list)
    for step in sorted(needed, key=lambda step: (step.level, step.serial)):
        groups[step.level, step.key].append(step)
    return list(groups.values())


def _evaluate(groups: list[list[_Step]], goal: _Value, x: Any) -> Any:
    results: list[list[Any]] = []
    places: dict[_Step, tuple[int, int]] = {}

    def stacked(values: Sequence[_Value]) -> Any:
        sources = dict.fromkeys((places[value.step][0], value.position) for value in values)
        parts = [results[group][position] for group, position in sources]
        starts = dict(zip(sources, np.cumsum([0, *map(len, parts)]), strict=False))
        rows = [starts[places[value.step][0], value.position] + places[value.step][1] for value in values]
        whole = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
        return whole if rows == list(range(len(whole))) else whole[np.array(rows)]

    def alone(value: _Value) -> Any:
        group, row = places[value.step]
        return results[group][value.position][row]

    for steps in groups:
        first, columns = steps[0], list(zip(*(step.operands for step in steps), strict=True))
        if first.level == 0:
            arrays = [x if step.key == "input" else step.run() for step in steps]
            found = [(np if isinstance(arrays[0], np.ndarray) else jnp).stack(arrays)]
        elif first.is_total:
            terms = stacked([value for step in steps for value in step.operands])
            found = jax.vmap(first.run)(terms.reshape(len(steps), len(columns), *terms.shape[1:]))
        else:
            axes = [0 if len(set(column)) > 1 else None for column in columns]
            operands = [stacked(column) if len(set(column)) > 1 else alone(column[0]) for column in columns]
            found = jax.vmap(first.run, (axes,), axis_size=len(steps))(operands)
        places |= {step: (len(results), row) for row, step in enumerate(steps)}
        results.append(found)
    return alone(goal)

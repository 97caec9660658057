"""`Kinked`: a function of a vector, evaluated exactly or with a width at each of its kinks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced
from jaxreg.jaxprs import Traced, Walker, bind, bind_whole
from jaxreg.runtime import using_xla
from jaxreg.smoothing import formulas
from jaxreg.smoothing.sites import ORDERINGS, ROOTS, SWITCHES, Site, Sites, flattened, ordered_axes, sites_of
from jaxreg.smoothing.switches import Rule, Switch, rules
from jaxreg.tracing import Program, compiled

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_OFF_ZERO = 0.4  # As a power of the least float: a number that changes no value, and has a square.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kinked:
    """A pytree whose leaves are the numbers that the function closes over."""

    program: Program = field(metadata={"static": True})
    constants: tuple[Array, ...]
    rules: Sequence[Rule] = ()
    """One for each switch."""

    @classmethod
    def of(
        cls,
        fn: Callable[[Array], Array],
        like: Any,
        on_host: bool = True,
        box: tuple[Array, Array] | None = None,
    ) -> "Kinked":
        """The scalar function as it behaves now on vectors like this one. It is tried only within the box."""
        found = cls.without_rules(fn, like)
        if not found.sites.switches:
            return found
        if not on_host:
            return replace(found, rules=_rules(*jax.lax.stop_gradient((found, box))))
        with using_xla():
            return replace(found, rules=jax.tree.map(np.asarray, compiled(_rules, found, box)(found, box)))

    @classmethod
    def without_rules(cls, fn: Callable[[Array], Array], like: Any) -> "Kinked":
        program, constants = flattened(fn, jax.ShapeDtypeStruct(like.shape, like.dtype))
        # The result outlives this moment, and the user may write to these arrays later.
        return cls(program, tuple(c if is_traced(c) else np.array(c) for c in constants))

    @property
    def sites(self) -> Sites:
        return sites_of(self.program.jaxpr)

    @property
    def n_widths(self) -> int:
        return self.sites.n_widths

    @property
    def shares(self) -> np.ndarray:
        counts = np.array([math.prod(site.shape) for site in self.sites.by_result.values()], int)
        return 1 / np.repeat(counts, counts)

    @property
    def footprint(self) -> int:
        """About the size of the largest array in a smoothed evaluation."""
        size = Traced(self.program.jaxpr).footprint()[0]
        return size**2 if any(eqn.primitive.name == "sort" for eqn in self.program.jaxpr.eqns) else size

    def exact(self, point: Array) -> Array:
        return _Interpreter(self).value(point)

    def smoothed(self, point: Array, widths: Array) -> Array:
        # Guards such as `where(squares > 0, sqrt(squares), 0)` would bypass the smoothing at exactly zero.
        nudge = jnp.finfo(point.dtype).tiny ** _OFF_ZERO * jnp.linspace(1, 2, len(point), dtype=point.dtype)
        return _Smoother(self, widths).value(point + nudge if self.sites.switches else point)


class _Interpreter(Walker):
    def __init__(self, function: Kinked) -> None:
        self.function, self.sites = function, function.sites.by_result
        self.margins: dict[Any, Array] = {}

    def value(self, point: Array) -> Array:
        return jnp.asarray(self.run(Traced(self.function.program.jaxpr, self.function.constants), [point])[0])

    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "stop_gradient":
            return operands
        if eqn.primitive.name in _COMPARISONS and self.function.sites.switches:
            difference = 1.0 * operands[0] - operands[1]
            self.margins[eqn.outvars[0]] = _COMPARISONS[eqn.primitive.name] * difference
        site = self.sites.get(eqn.outvars[0]) if eqn.outvars else None
        return bind_whole(eqn, operands) if site is None else self.site(eqn, site, operands)

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name not in ROOTS:
            return bind(eqn, operands)
        # At zero, a norm then has the subgradient zero in place of NaN.
        is_zero = operands[0] == 0
        return [jnp.where(is_zero, 0, bind(eqn, [jnp.where(is_zero, 1, operands[0]), *operands[1:]])[0])]

    def switch(self, eqn: Any, site: Site, operands: list[Any]) -> Switch:
        (taken,) = bind(eqn, operands)
        parts: tuple[Any, ...]
        if eqn.primitive.name == "mul":
            parts = operands[site.mask], operands[1 - site.mask], np.nan
        else:
            parts = operands[1], operands[2], self.margins.get(eqn.invars[0], np.nan)
        return Switch(taken, *(jnp.broadcast_to(part, site.shape).astype(taken.dtype) for part in parts))


class _Smoother(_Interpreter):
    def __init__(self, function: Kinked, widths: Array) -> None:
        super().__init__(function)
        self.widths, self.rules = widths, iter(function.rules)

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        width = self.widths[site.span].reshape(site.shape).astype(dtype)
        if name in ORDERINGS:
            return [_ordering(eqn, operands[0], width).astype(dtype), *bind(eqn, operands)[1:]]
        if name in SWITCHES:
            switch, holds = self.switch(eqn, site, operands), operands[0] != 0
            value = next(self.rules).smoothed(switch, name == "mul", holds, width)
        elif name in ROOTS:
            value = formulas.root(operands[0], 0.5 if name == "sqrt" else float(operands[1]), width)
        elif name == "abs":
            value = _absolute(operands[0], width)
        elif name == "clamp":
            low, inner, high = operands
            value = formulas.minimum(formulas.maximum(inner, low, width), high, width)
        else:
            extreme = formulas.maximum if name == "max" else formulas.minimum
            value = extreme(operands[0], operands[1], width)
        return [value.astype(dtype)]


def _absolute(value: Array, width: Array) -> Array:
    if jnp.iscomplexobj(value):
        return formulas.root(value.real**2 + value.imag**2, 0.5, width)
    return formulas.maximum(value, -value, width)


def _ordering(eqn: Any, values: Array, width: Array) -> Array:
    name, axes = eqn.primitive.name, ordered_axes(eqn)
    rows = jnp.moveaxis(values, axes, range(-len(axes), 0)).reshape(*width.shape, -1)
    if name == "reduce_max":
        return formulas.largest(rows, 1, width)[..., 0]
    if name == "reduce_min":
        return -formulas.largest(-rows, 1, width)[..., 0]
    if name == "top_k":
        return jnp.moveaxis(formulas.largest(rows, eqn.params["k"], width), -1, axes[0])
    return jnp.moveaxis(formulas.largest(rows, rows.shape[-1], width)[..., ::-1], -1, axes[0])


class _Recorder(_Interpreter):
    def __init__(self, function: Kinked) -> None:
        super().__init__(function)
        self.seen: list[Switch] = []

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name in SWITCHES:
            self.seen.append(self.switch(eqn, site, operands))
        return super().site(eqn, site, operands)


def _rules(function: Kinked, box: tuple[Array, Array] | None) -> list[Rule]:
    def record(point: Array) -> list[Switch]:
        recorder = _Recorder(function)
        recorder.value(point if box is None else jnp.clip(point, *box))
        return recorder.seen

    are_products = [name == "mul" for name in function.sites.switches]
    return rules(record, are_products, function.program.jaxpr.invars[0].aval)

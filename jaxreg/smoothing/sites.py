"""The sites of a function: the equations of its jaxpr at which it may have a kink."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr
from jaxreg.jaxprs import Scan, Traced, Walker, bind, bind_whole
from jaxreg.tracing import Program, trace

ELEMENTWISE = frozenset({"abs", "max", "min", "clamp"})
ROOTS = frozenset({"sqrt", "pow"})
ORDERINGS = frozenset({"reduce_max", "reduce_min", "sort", "top_k"})
SWITCHES = frozenset({"select_n", "mul"})
"""A `where`, or a product with a mask or a sign. Only trials can tell whether it is a maximum."""

_UNSMOOTHABLE = frozenset(
    {"svd", "eig", "eigh", "cummax", "cummin", "scatter-max", "scatter-min", "scatter_max", "scatter_min"}
    | {"reduce_window_max", "reduce_window_min"}
)
_CORNERS = ELEMENTWISE | ROOTS | ORDERINGS | _UNSMOOTHABLE | {"select_n", "cond"}
_JUMPS = frozenset({"sign", "floor", "ceil", "round"})
_SMOOTH_CALLS = frozenset({"logaddexp", "logaddexp2", "squared_excess"})  # The kinks in their bodies cancel.
_KEEPS_SIGN = frozenset({"reduce_sum", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type"})
_MOST_UNROLLED = 100  # Turns of a loop, each of which is compiled.
_MOST_COMPARISONS = 2**20  # A smooth ordering compares every value with a threshold for each rank.
_CACHE_SIZE = 128


class Site(NamedTuple):
    shape: tuple[int, ...]
    """That of its widths."""
    start: int
    """Where they lie among those of all sites."""
    mask: int = 0
    """In a product, which factor is the mask."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class Sites(NamedTuple):
    by_result: dict[Any, Site]
    """Under the first variable that each equation sets."""
    n_widths: int
    switches: tuple[str, ...]
    """The primitive of each site that is one."""
    is_smooth: bool
    """Whether no kink or jump was found."""
    unsmoothable: tuple[str, ...]
    """The operations that may have a kink, and have no stand-in."""


def flattened(fn: Callable[[Array], Array], like: Any) -> tuple[Program, tuple[Any, ...]]:
    """`trace`, with calls and short loops written out, so that each site is one equation."""
    nested = Traced.of(fresh_jaxpr(fn, like)[0])
    return trace(lambda point: _Inliner().run(nested, [point])[0], like)


@lru_cache(_CACHE_SIZE)
def sites_of(jaxpr: Any) -> Sites:
    """Those of a `flattened` function that depend on its argument, and that its gradient passes through."""
    varying, stepped, positive = _dependence(jaxpr)
    sites: dict[Any, Site] = {}
    count, is_smooth, switches, unsmoothable = 0, True, [], []
    for eqn in _differentiated(jaxpr):
        name, result = eqn.primitive.name, eqn.outvars[0]
        if not _is_among(result, varying):
            continue
        is_smooth &= not any(_is_among(var, stepped) for var in eqn.invars)
        if result in stepped or (name == "abs" and eqn.invars[0] in positive):
            continue
        if obstacle := _obstacle(eqn):
            unsmoothable.append(obstacle)
        elif (shape := _width_shape(eqn, stepped)) is not None:
            sites[result] = Site(shape, count, int(_is_among(eqn.invars[-1], stepped)))
            count += math.prod(shape)
            if name in SWITCHES:
                switches.append(name)
            # The root of a positive number is smooth, but may bend too sharply to do without a site.
            is_smooth &= name in ROOTS and _is_among(eqn.invars[0], positive)
    is_smooth &= not (unsmoothable or _is_among(jaxpr.outvars[0], stepped))
    return Sites(sites, count, tuple(switches), is_smooth, tuple(dict.fromkeys(unsmoothable)))


def ordered_axes(eqn: Any) -> tuple[int, ...]:
    """The axes along which an ordering compares."""
    ndim, params = eqn.invars[0].aval.ndim, eqn.params
    axes = params["axes"] if "axes" in params else [params.get("dimension", params.get("axis", -1))]
    return tuple(axis % ndim for axis in axes)


def _width_shape(eqn: Any, stepped: set[Any]) -> tuple[int, ...] | None:
    """None if the equation is no site."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in ORDERINGS:
        shape, axes = eqn.invars[0].aval.shape, ordered_axes(eqn)
        is_trivial = math.prod(shape[axis] for axis in axes) < 2
        return None if is_trivial else tuple(size for axis, size in enumerate(shape) if axis not in axes)
    if name == "pow":
        is_site = isinstance(eqn.invars[1], Literal) and 0 < eqn.invars[1].val < 1
    elif name == "select_n":
        is_site = len(eqn.invars) == 3 and _is_among(eqn.invars[0], stepped)
    elif name == "mul":
        is_site = any(_is_among(var, stepped) for var in eqn.invars)
    else:
        is_site = name in ELEMENTWISE | ROOTS
    is_real = jnp.issubdtype(result.dtype, jnp.floating)
    return result.shape if is_site and is_real else None


def _obstacle(eqn: Any) -> str | None:
    """What to call an equation whose kinks cannot be smoothed."""
    name = eqn.primitive.name
    if name in _UNSMOOTHABLE:
        return name
    if name == "sort" and len(eqn.invars) > 1:
        return "a sort by keys"
    if name in ("sort", "top_k"):
        length = eqn.invars[0].aval.shape[ordered_axes(eqn)[0]]
        if eqn.outvars[0].aval.size * length > _MOST_COMPARISONS:
            return f"a {name} of {length:,} values"
    if name in ("scan", "while") and _has_corners(eqn):
        return f"a loop of more than {_MOST_UNROLLED} turns" if name == "scan" else "a while_loop"
    return None


def _dependence(jaxpr: Any) -> tuple[set[Any], set[Any], set[Any]]:
    """The variables that depend on the argument; those that do so only in steps; and the positive ones."""
    varying = set(jaxpr.invars)
    stepped: set[Any] = set()
    positive: set[Any] = set()
    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [var for var in eqn.invars if _is_among(var, varying)]
        if not inputs:
            continue
        varying.update(eqn.outvars)
        is_flat = name in _JUMPS or stepped.issuperset(inputs)
        stepped.update(var for var in eqn.outvars if is_flat or not _is_continuous(var))
        is_lifted = name == "add" and any(isinstance(var, Literal) and var.val > 0 for var in eqn.invars)
        stays_positive = name in _KEEPS_SIGN and inputs[0] in positive
        if name == "exp" or stays_positive or (is_lifted and _is_sum_of_squares(inputs[0], jaxpr)):
            positive.add(eqn.outvars[0])
    return varying, stepped, positive


def _is_sum_of_squares(var: Any, jaxpr: Any) -> bool:
    for eqn in reversed(jaxpr.eqns):
        if var not in eqn.outvars:
            continue
        name = eqn.primitive.name
        if name not in _KEEPS_SIGN:
            is_own_product = name in ("mul", "dot_general") and eqn.invars[0] is eqn.invars[1]
            return is_own_product or name == "square" or (name == "integer_pow" and eqn.params["y"] % 2 == 0)
        var = eqn.invars[0]
    return False


def _differentiated(jaxpr: Any) -> list[Any]:
    """The equations that a gradient passes through. The maximum in a log-sum-exp is not among them."""
    needed, found = {var for var in jaxpr.outvars if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars) and eqn.primitive.name != "stop_gradient":
            found.append(eqn)
            needed.update(var for var in eqn.invars if not isinstance(var, Literal) and _is_continuous(var))
    return found[::-1]


def _is_among(var: Any, variables: set[Any]) -> bool:
    return not isinstance(var, Literal) and var in variables


def _is_continuous(var: Any) -> bool:
    return bool(jnp.issubdtype(var.aval.dtype, jnp.inexact))


def _has_corners(eqn: Any) -> bool:
    if (body := Traced.called_by(eqn)) is not None and body.name in _SMOOTH_CALLS:
        return False
    if eqn.primitive.name in _CORNERS and any(map(_is_continuous, eqn.outvars)):
        return True
    bodies = (Traced.of(inner).jaxpr for inner in jaxprs_in_params(eqn.params))
    return any(_has_corners(inner) for jaxpr in bodies for inner in jaxpr.eqns)


class _Inliner(Walker):
    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in ("stop_gradient", "while") or (name == "scan" and not _has_corners(eqn)):
            return bind_whole(eqn, operands)
        return super().equation(eqn, operands)

    def call(self, eqn: Any, body: Traced, operands: list[Any]) -> list[Any]:
        if body.name in _SMOOTH_CALLS:
            return bind_whole(eqn, operands)
        if body.name == "hypot":  # Its guard against overflow hides that it is a norm.
            return [jnp.sqrt(operands[0] ** 2 + operands[1] ** 2)]
        return self.run(body, operands)

    def primitive(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name in ("mul", "div"):
            operands = [_as_constant(*pair) for pair in zip(eqn.invars, operands, strict=True)]
        return bind(eqn, operands)

    def cond(self, eqn: Any, index: Any, branches: list[Traced], operands: list[Any]) -> list[Any]:
        if eqn.params.get("branches_platforms") or not (len(branches) == 2 or _has_corners(eqn)):
            return bind_whole(eqn, [index, *operands])
        results = [self.run(branch, operands) for branch in branches]
        return [jax.lax.select_n(index, *cases) for cases in zip(*results, strict=True)]

    def scan(self, eqn: Any, loop: Scan) -> list[Any]:
        if not 0 < loop.length <= _MOST_UNROLLED:
            return bind_whole(eqn, [*loop.fixed, *loop.carry, *loop.sliced])
        carry, rows, order = loop.carry, [], -1 if loop.reverse else 1
        for turn in range(loop.length)[::order]:
            results = self.run(loop.body, [*loop.fixed, *carry, *(part[turn] for part in loop.sliced)])
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return [*carry, *map(jnp.stack, zip(*rows[::order], strict=True))]


def _as_constant(var: Any, value: Any) -> Any:
    """A number in the code as an array that it closes over, so that another strength costs no compile."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or not _is_continuous(var):
        return value
    return jax.lax.reshape(np.array([value], var.aval.dtype), ())

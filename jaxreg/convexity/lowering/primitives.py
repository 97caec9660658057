"""JAX's elementwise primitives, in terms of the graph's few operations."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from jaxreg.convexity.lowering.graph import Graph, Node, constant_lanes


def _unequal(g: Graph, u: Node, v: Node) -> Node:
    return g.apply("max", g.greater(u, v), g.greater(v, u))


def _power(g: Graph, u: Node, v: Node) -> Node:
    if v.is_const:
        return g.apply("pow", u, v)
    return g.by_continuity(g.apply("exp", g.mul(v, g.apply("log", u))))


def _hyperbolic(g: Graph, u: Node, sign: int) -> Node:
    return g.mul(0.5, g.add(g.apply("exp", u), g.mul(sign, g.apply("exp", g.neg(u)))))


def _logistic(g: Graph, u: Node) -> Node:
    return g.div(1, g.add(1, g.apply("exp", g.neg(u))))


def _asin(g: Graph, u: Node) -> Node:
    return g.by_continuity(g.apply("atan", g.mul(u, g.apply("pow", g.sub(1, g.mul(u, u)), -0.5))))


def _multiply_add(g: Graph, u: Node, v: Node, w: Node) -> Node:
    return g.add(g.mul(u, v), w)


def _horner(g: Graph, u: Node, *ascending: Node) -> Node:
    return reduce(lambda total, coefficient: _multiply_add(g, total, u, coefficient), reversed(ascending))


def _cbrt(g: Graph, u: Node) -> Node:
    mirrored = g.neg(g.apply("pow", g.neg(u), 1 / 3))
    return g.apply("select", g.apply("step", g.neg(u)), mirrored, g.apply("pow", u, 1 / 3))


def _is_finite(g: Graph, u: Node) -> Node:
    is_infinite = np.isinf(constant_lanes(u))
    g.assumed_finite.append(g.take([u], np.flatnonzero(~is_infinite)))
    return g.const(~is_infinite)


def select(g: Graph, which: Node, *cases: Node) -> Node:
    if len(cases) == 2:
        return g.apply("select", which, cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        result = g.apply("select", g.apply("step", g.add(which, -number)), case, result)
    return result


def _bessel_i0e(g: Graph, u: Node) -> Node:
    return g.apply("exp", g.sub(g.apply("log_i0", u), g.apply("abs", u)))


def _polygamma(g: Graph, order: Node, u: Node) -> Node | None:
    for number, name in enumerate(("digamma", "trigamma")):
        if order.is_const and np.all(order.data == number):
            return g.apply(name, u)
    return None


def _same(name: str) -> Callable[..., Node]:
    return lambda g, *operands: g.apply(name, *operands)


RULES: dict[str, Callable[..., Node | None]] = {
    **{name: _same(name) for name in ("abs", "max", "exp", "log", "sin", "cos", "atan", "asinh")},
    **{name: _same(name) for name in ("erf", "lgamma", "digamma")},
    "add": Graph.add,
    "add_any": Graph.add,
    "sub": Graph.sub,
    "mul": Graph.mul,
    "div": Graph.div,
    "neg": Graph.neg,
    "min": Graph.min,
    "clamp": lambda g, low, u, high: g.min(g.apply("max", low, u), high),
    "pow": _power,
    "square": lambda g, u: g.mul(u, u),
    "sqrt": lambda g, u: g.apply("pow", u, 0.5),
    "rsqrt": lambda g, u: g.apply("pow", u, -0.5),
    "cbrt": _cbrt,
    "exp2": lambda g, u: g.apply("exp", g.mul(np.log(2), u)),
    "expm1": lambda g, u: g.add(g.apply("exp", u), -1),
    "log1p": lambda g, u: g.apply("log", g.add(1, u)),
    "log2": lambda g, u: g.mul(1 / np.log(2), g.apply("log", u)),
    "logistic": _logistic,
    "cosh": lambda g, u: _hyperbolic(g, u, 1),
    "sinh": lambda g, u: _hyperbolic(g, u, -1),
    "tanh": lambda g, u: g.add(g.mul(2, _logistic(g, g.mul(2, u))), -1),
    "atanh": lambda g, u: g.mul(0.5, g.apply("log", g.div(g.add(1, u), g.sub(1, u)))),
    "acosh": lambda g, u: g.apply("log", g.add(u, g.apply("pow", g.add(g.mul(u, u), -1), 0.5))),
    "tan": lambda g, u: g.div(g.apply("sin", u), g.apply("cos", u)),
    "asin": _asin,
    "acos": lambda g, u: g.sub(np.pi / 2, _asin(g, u)),
    "erfc": lambda g, u: g.sub(1, g.apply("erf", u)),
    "bessel_i0e": _bessel_i0e,
    "bessel_i1e": lambda g, u: g.mul(g.apply("bessel_ratio", u), _bessel_i0e(g, u)),
    "polygamma": _polygamma,
    "sign": lambda g, u: g.sub(g.apply("step", u), g.apply("step", g.neg(u))),
    "gt": Graph.greater,
    "lt": lambda g, u, v: g.greater(v, u),
    "ge": lambda g, u, v: g.sub(1, g.greater(v, u)),
    "le": lambda g, u, v: g.sub(1, g.greater(u, v)),
    "ne": _unequal,
    "eq": lambda g, u, v: g.sub(1, _unequal(g, u, v)),
    "is_finite": _is_finite,
    "select_n": select,
    "and": Graph.min,
    "or": _same("max"),
    "not": lambda g, u: g.sub(1, u),
    "fma": _multiply_add,
    "fmuladd": _multiply_add,
    "one_minus_square": lambda g, u: g.sub(1, g.mul(u, u)),
    "polynomial": _horner,
    "real": lambda _, u: u,
}
_LOGICAL = ("and", "or", "not")
# On integers the others round, which real arithmetic does not describe.
_EXACT_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "min", "max", "select_n", "clamp")


def has_rule(name: str, dtype: np.dtype) -> bool:
    """Whether `RULES` describes this primitive when its result has this dtype."""
    if name in _LOGICAL:
        return dtype.kind == "b"
    return name in (_EXACT_ON_INTEGERS if dtype.kind in "iu" else RULES)

"""JAX's elementwise primitives, in terms of the graph's few operations."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from jaxreg.convexity.proof.graph import Graph, Node, spell


def _unequal(g: Graph, u: Node, v: Node) -> Node:
    return g.apply("max", g.greater(u, v), g.greater(v, u))


def _power(g: Graph, u: Node, v: Node) -> Node:
    return g.apply("pow", u, v) if v.is_const else g.apply("exp", g.mul(v, g.apply("log", u)))


def _hyperbolic(g: Graph, u: Node, sign: int) -> Node:
    return g.mul(0.5, g.add(g.apply("exp", u), g.mul(sign, g.apply("exp", g.neg(u)))))


def _logistic(g: Graph, u: Node) -> Node:
    return g.div(1, g.add(1, g.apply("exp", g.neg(u))))


def _asin(g: Graph, u: Node) -> Node:
    return g.apply("atan", g.mul(u, g.apply("pow", g.sub(1, g.mul(u, u)), -0.5)))


def _multiply_add(g: Graph, u: Node, v: Node, w: Node) -> Node:
    return g.add(g.mul(u, v), w)


def _horner(g: Graph, u: Node, *ascending: Node) -> Node:
    return reduce(lambda total, coefficient: _multiply_add(g, total, u, coefficient), reversed(ascending))


def _cbrt(g: Graph, u: Node) -> Node:
    mirrored = g.neg(g.apply("pow", g.neg(u), 1 / 3))
    return g.apply("select", g.apply("step", g.neg(u)), mirrored, g.apply("pow", u, 1 / 3))


def _is_finite(g: Graph, u: Node) -> Node:
    g.assumed_finite.append(u)
    return g.const(np.ones(u.size))


def _select(g: Graph, which: Node, *cases: Node) -> Node:
    if len(cases) == 2:
        return g.apply("select", which, cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        result = g.apply("select", g.apply("step", g.add(which, -number)), case, result)
    return result


# For each primitive: how a report writes it, and what it means.
_RULES: dict[str, tuple[str, Callable[..., Node]]] = {
    "add": ("{} + {}", Graph.add),
    "add_any": ("{} + {}", Graph.add),
    "sub": ("{} - {}", Graph.sub),
    "mul": ("", Graph.mul),
    "div": ("{} / {}", Graph.div),
    "neg": ("-{}", Graph.neg),
    "min": ("min({}, {})", Graph.min),
    "max": ("", lambda g, u, v: g.apply("max", u, v)),
    "clamp": ("clip({1}, {0}, {2})", lambda g, low, u, high: g.min(g.apply("max", low, u), high)),
    "pow": ("{}^{}", _power),
    "square": ("", lambda g, u: g.mul(u, u)),
    "sqrt": ("sqrt({})", lambda g, u: g.apply("pow", u, 0.5)),
    "rsqrt": ("rsqrt({})", lambda g, u: g.apply("pow", u, -0.5)),
    "cbrt": ("cbrt({})", _cbrt),
    "exp2": ("2^{}", lambda g, u: g.apply("exp", g.mul(np.log(2), u))),
    "expm1": ("expm1({})", lambda g, u: g.add(g.apply("exp", u), -1)),
    "log1p": ("log1p({})", lambda g, u: g.apply("log", g.add(1, u))),
    "log2": ("log2({})", lambda g, u: g.mul(1 / np.log(2), g.apply("log", u))),
    "logistic": ("sigmoid({})", _logistic),
    "cosh": ("cosh({})", lambda g, u: _hyperbolic(g, u, 1)),
    "sinh": ("sinh({})", lambda g, u: _hyperbolic(g, u, -1)),
    "tanh": ("tanh({})", lambda g, u: g.add(g.mul(2, _logistic(g, g.mul(2, u))), -1)),
    "atanh": ("atanh({})", lambda g, u: g.mul(0.5, g.apply("log", g.div(g.add(1, u), g.sub(1, u))))),
    "acosh": (
        "acosh({})",
        lambda g, u: g.apply("log", g.add(u, g.apply("pow", g.add(g.mul(u, u), -1), 0.5))),
    ),
    "tan": ("tan({})", lambda g, u: g.div(g.apply("sin", u), g.apply("cos", u))),
    "asin": ("asin({})", _asin),
    "acos": ("acos({})", lambda g, u: g.sub(np.pi / 2, _asin(g, u))),
    "erfc": ("erfc({})", lambda g, u: g.sub(1, g.apply("erf", u))),
    "sign": ("sign({})", lambda g, u: g.sub(g.apply("step", u), g.apply("step", g.neg(u)))),
    "gt": ("{} > {}", Graph.greater),
    "lt": ("{} < {}", lambda g, u, v: g.greater(v, u)),
    "ge": ("{} >= {}", lambda g, u, v: g.sub(1, g.greater(v, u))),
    "le": ("{} <= {}", lambda g, u, v: g.sub(1, g.greater(u, v))),
    "ne": ("{} != {}", _unequal),
    "eq": ("{} == {}", lambda g, u, v: g.sub(1, _unequal(g, u, v))),
    "is_finite": ("", _is_finite),
    "select_n": ("", _select),
    "and": ("{} & {}", Graph.min),
    "or": ("{} | {}", lambda g, u, v: g.apply("max", u, v)),
    "not": ("~{}", lambda g, u: g.sub(1, u)),
    "fma": ("{} * {} + {}", _multiply_add),
    "fmuladd": ("{} * {} + {}", _multiply_add),
    "one_minus_square": ("1 - {}^2", lambda g, u: g.sub(1, g.mul(u, u))),
    "polynomial": ("polyval({})", _horner),
    "real": ("", lambda _, u: u),
}
_SAME = ("abs", "exp", "log", "sin", "cos", "atan", "asinh", "erf", "lgamma")
_LOGICAL = ("and", "or", "not")
# On integers the others round, which real arithmetic does not describe.
_EXACT_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "min", "max", "select_n", "clamp")


def has_rule(name: str, dtype: np.dtype) -> bool:
    """Whether `elementwise` describes this primitive when its result has this dtype."""
    if name in _LOGICAL:
        return dtype.kind == "b"
    if dtype.kind in "iu":
        return name in _EXACT_ON_INTEGERS
    return name in _RULES or name in _SAME


def elementwise(graph: Graph, name: str, *operands: Node) -> Node:
    if name in _SAME:
        return graph.apply(name, *operands)
    template, rule = _RULES[name]
    result = rule(graph, *operands)
    return spell(result, template, *operands) if template else result

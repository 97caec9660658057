"""How the user wrote each value, recorded while a program is read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.convexity.lowering.graph import Node
from jaxreg.convexity.lowering.tensors import Complex, Tensor, Value

COMPARISON, SUM, PRODUCT, POWER, ATOM = range(5)
"""How tightly an expression binds."""


@dataclass(frozen=True, eq=False)
class Expression:
    """`template` with its operands, each in brackets unless it binds as tightly as `needs` says."""

    template: str
    operands: tuple["Term", ...] = ()
    binds: int = ATOM
    needs: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Constant:
    """An array, and how the program computed it from others, if it did."""

    value: np.ndarray
    origin: Expression | None = None


Term = Expression | Constant | Node

# For each operator: its template, how tightly it binds, and how tightly its operands must.
_OPERATORS = {
    "add": ("{} + {}", SUM, (SUM, SUM)),
    "add_any": ("{} + {}", SUM, (SUM, SUM)),
    "sub": ("{} - {}", SUM, (SUM, PRODUCT)),
    "mul": ("{} * {}", PRODUCT, (PRODUCT, POWER)),
    "div": ("{} / {}", PRODUCT, (PRODUCT, POWER)),
    "matmul": ("{} @ {}", PRODUCT, (PRODUCT, POWER)),
    "neg": ("-{}", PRODUCT, (PRODUCT,)),
    "pow": ("{}^{}", POWER, (ATOM, ATOM)),
    "square": ("{}^2", POWER, (ATOM,)),
    "abs": ("|{}|", ATOM, ()),
    "not": ("~{}", POWER, (ATOM,)),
    "and": ("{} & {}", COMPARISON, (POWER, POWER)),
    "or": ("{} | {}", COMPARISON, (POWER, POWER)),
    **{
        name: (f"{{}} {sign} {{}}", COMPARISON, (SUM, SUM))
        for name, sign in {"gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
}
_FAMILIAR = {
    **{"logistic": "sigmoid", "lgamma": "gammaln", "bessel_i0e": "i0e", "bessel_i1e": "i1e"},
    **{"eigh": "eigvalsh", "svd": "svdvals", "max": "maximum", "min": "minimum"},
    **{"reduce_and": "all", "reduce_or": "any"},
}
_UNSEEN = {"convert_element_type", "squeeze"}


def operation(name: str, *operands: Term) -> Expression:
    """An operator, or else a call."""
    if name in _OPERATORS:
        template, binds, needs = _OPERATORS[name]
        return Expression(template, operands, binds, needs)
    return _call(_FAMILIAR.get(name, name), operands)


def suffixed(operand: Term, suffix: str, *inside: Term) -> Expression:
    return Expression("{}" + suffix, (operand, *inside), ATOM, (ATOM,))


def number(value: float) -> Constant:
    return Constant(np.asarray(value))


class Notation:
    """`spellings` has, for a node, the first expression that gave it and the shape that it had there."""

    def __init__(self) -> None:
        self.spellings: dict[Node, tuple[Term, tuple[int, ...]]] = {}
        # Each value is kept beside its term, so that its id is not used again.
        self._terms: dict[int, tuple[Value, Term]] = {}
        # A spelling may hold bare nodes. Only newer ones are spelled, so that none is written through itself.
        self._newest_bare = -1

    def term(self, value: Value) -> Term:
        if id(value) in self._terms:
            return self._terms[id(value)][1]
        if isinstance(value, Complex):
            return operation("complex", self.term(value.real), self.term(value.imag))
        if isinstance(value, Tensor):
            self._newest_bare = max(self._newest_bare, value.node.index)
            return value.node
        return Constant(value) if isinstance(value, np.ndarray) else Expression("key")

    def name(self, value: Value, term: Term, *, overrule: bool = False) -> None:
        """Unless told to `overrule` it, a node keeps the spelling that it has in this shape."""
        if isinstance(value, Tensor):
            spelling = self.spellings.get(value.node)
            if spelling and spelling[1] == value.shape and not overrule:
                term = spelling[0]
            elif (overrule or not spelling) and value.node.index > self._newest_bare:
                self.spellings[value.node] = term, value.shape
        elif isinstance(value, Complex):
            self.name(value.real, operation("real", term))
            self.name(value.imag, operation("imag", term))
        elif isinstance(value, np.ndarray) and isinstance(term, Expression):
            term = Constant(value, term)
        self._terms[id(value)] = value, term

    def record(self, eqn: Any, operands: list[Value], results: list[Value]) -> None:
        terms = [self.term(operand) for operand in operands]
        for position, result in enumerate(results):
            term = _written(eqn, terms)
            if len(results) > 1 and (eqn.primitive.name, position) not in (("eigh", 1), ("svd", 0)):
                term = suffixed(term, f"[{position}]")
            if not any(result is operand for operand in operands):
                self.name(result, term)


def _call(name: str, operands: Any, keywords: str = "") -> Expression:
    return Expression(f"{name}({', '.join('{}' for _ in operands)}{keywords})", tuple(operands))


def _written(eqn: Any, terms: list[Term]) -> Term:
    """An equation as NumPy would have it."""
    name, params = eqn.primitive.name, eqn.params
    before, after = eqn.invars[0].aval.shape if terms else (), eqn.outvars[0].aval.shape
    match name:
        case _ if name in _UNSEEN:
            return terms[0]
        case "broadcast_in_dim":
            kept = params["broadcast_dimensions"]
            if not kept or kept[0] == len(after) - len(before):
                return terms[0]
            return suffixed(terms[0], _index(":" if k in kept else "None" for k in range(len(after))))
        case "reshape" if params["dimensions"] is None:
            is_same = [n for n in before if n > 1] == [n for n in after if n > 1]
            return terms[0] if is_same else suffixed(terms[0], f".reshape({', '.join(map(str, after))})")
        case "transpose":
            return suffixed(terms[0], ".T" if len(after) == 2 else f".transpose{params['permutation']}")
        case "slice":
            steps = params["strides"] or [1] * len(before)
            ranges = map(range, params["start_indices"], params["limit_indices"], steps)
            return suffixed(terms[0], _index(map(_slice, ranges, before)))
        case "rev":
            return suffixed(
                terms[0], _index("::-1" if k in params["dimensions"] else ":" for k in range(len(after)))
            )
        case "gather" | "dynamic_slice" if len(before) == 1 and params["slice_sizes"] == (1,):
            return suffixed(terms[0], "[{}]", terms[1])
        case "mul" if terms[0] is terms[1]:
            return operation("square", terms[0])
        case "stack" if len(terms) == 1:
            return terms[0]
        case "integer_pow":
            return operation("pow", terms[0], number(params["y"]))
        case "select_n" if len(terms) == 3:
            return _call("where", (terms[0], terms[2], terms[1]))
        case "clamp":
            return _call("clip", (terms[1], terms[0], terms[2]))
        case "fft":
            return _call(params["fft_type"].name.lower(), terms)
        case "dot_general":
            return _product(eqn, *terms)
    axes = params.get("axes", [params[key] for key in ("axis", "dimension") if key in params])
    is_partial = 0 < len(axes) < len(before)
    keywords = f", axis={axes[0] if len(axes) == 1 else tuple(axes)}" if is_partial else ""
    keywords += "".join(
        f", {key}={params[key]}" for key in ("k", "reverse", "transpose_a") if params.get(key)
    )
    if keywords or name.startswith("reduce_"):
        return _call(_FAMILIAR.get(name, name.removeprefix("reduce_")), terms, keywords)
    return operation(name, *terms)


def _index(parts: Any) -> str:
    return f"[{', '.join(parts)}]"


def _slice(taken: range, length: int) -> str:
    if len(taken) == 1:
        return str(taken.start)
    start, stop = taken.start or "", "" if taken.stop == length else taken.stop
    return f"{start}:{stop}" + (f":{taken.step}" if taken.step > 1 else "")


def _product(eqn: Any, left: Term, right: Term) -> Expression:
    summed, batch = eqn.params["dimension_numbers"]
    ranks = [var.aval.ndim for var in eqn.invars]
    if len(summed[0]) == 1 and not batch[0] and max(ranks) <= 2:
        left = left if summed[0][0] == ranks[0] - 1 else suffixed(left, ".T")
        return operation("matmul", left, right if summed[1][0] == 0 else suffixed(right, ".T"))
    letters = [chr(ord("a") + k) for k in range(sum(ranks))]
    first, second = letters[: ranks[0]], letters[ranks[0] :]
    for own, other in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        second[other] = first[own]
    free = [letter for letter in first + second if (letter in first) != (letter in second)]
    result = [first[axis] for axis in batch[0]] + free
    return Expression(
        f"einsum('{''.join(first)},{''.join(second)}->{''.join(result)}', {{}}, {{}})", (left, right)
    )

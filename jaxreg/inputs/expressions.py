"""Evaluate the pieces of a formula, such as `log(x + 1)`, without running them as code.

The text is parsed into a syntax tree, and only columns, constants, arithmetic and a fixed list of transforms
have a meaning in it. So a formula from a file can do no more than one that was typed.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from jaxreg.features.functions import KNOWN
from jaxreg.inputs import bits, syntax, transforms
from jaxreg.inputs.categories import Categories, categories, may_be_rounded
from jaxreg.inputs.frames import Column, numeric
from jaxreg.inputs.labels import places_among

FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (1, fn) for name, fn in KNOWN.items()},
    **{name: (2, getattr(np, name)) for name in ("minimum", "maximum", "power", "hypot", "arctan2")},
    **{name: (3, getattr(np, name)) for name in ("where", "clip")},
}
"""Each with the number of its arguments."""
OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.Mod: np.mod, ast.FloorDiv: np.floor_divide},
    **{ast.USub: np.negative, ast.UAdd: np.positive, ast.Eq: np.equal, ast.NotEq: np.not_equal},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
}
_CALLABLE = {*FUNCTIONS, *transforms.LEARN, "I", "C", "Treatment", "contr.treatment"}
_INSTEAD = {
    "offset": "offset takes one argument and is a term of its own, as in y ~ x + offset(log(t)).",
    "cbind": "for successes among trials, write I(successes / trials) ~ x, with the trials as weights.",
    "Surv": "for censored times, write time + event ~ x, with loss=losses.weibull.",
    "factor": "for a category, write C(column).",
    "ordered": "for categories in an order, write C(column, levels=[...]).",
    "relevel": "to choose the reference, write C(column, Treatment('level')).",
    "ifelse": "write where(condition, a, b).",
    "pmin": "write minimum(a, b).",
    "pmax": "write maximum(a, b).",
    "te": "there are no smooths of two columns. Cross two splines, as in ns(a, df=4) * ns(b, df=4).",
}
"""What to write for calls that R's formulas have."""


@lru_cache(1024)
def inputs(text: str) -> tuple[str, ...]:
    """The columns that an expression reads. It is refused if it holds anything outside the fixed list."""

    def walk(node: ast.expr) -> list[str]:
        if isinstance(node, ast.Constant) or syntax.constant(node) is not None:
            return []
        if (name := syntax.column_name(node)) is not None:
            return [name]
        match node:
            case ast.Call(ast.Name("C"), [_, ast.Name() | ast.Attribute(), *_]):
                raise ValueError(f"In {text!r}, the only coding is C(column, Treatment('reference')).")
            case ast.Call(ast.Name("offset"), [inner], []) if node is tree:
                parts = [inner]
            case ast.Call(func, args, keywords) if syntax.callee(func) in _CALLABLE:
                parts = args + [keyword.value for keyword in keywords]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
                parts = [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
                parts = [operand]
            case _ if bits.is_operation(node):
                parts = bits.operands(node)
            case ast.List(items) | ast.Tuple(items):
                parts = items
            case _:
                raise ValueError(f"The formula's term {text!r} cannot be used: {_objection(node)}")
        return [name for part in parts for name in walk(part)]

    tree = syntax.parse(text)
    syntax.check_depth(text, tree)
    return tuple(dict.fromkeys(walk(tree)))


def is_offset(text: str) -> bool:
    """Whether it is `offset(...)`. That is refused if it holds more than an elementwise function."""
    tree = syntax.parse(text)
    if not (isinstance(tree, ast.Call) and syntax.callee(tree.func) == "offset"):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and syntax.callee(node.func) in (*transforms.LEARN, "C"):
            raise ValueError(
                f"The offset {text!r} must be a column, or an elementwise function of columns. "
                "Add it to the frame instead."
            )
    return True


def as_power(text: str) -> tuple[str, int] | None:
    """The column and exponent of `I(x**3)`; None for any other form."""
    match syntax.parse(text):
        case ast.Call(ast.Name("I"), [ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent)))], []):
            name = syntax.column_name(base)
            return (name, exponent) if name is not None and 0 < exponent <= 100 else None
    return None


class ExpressionValue:
    """An expression's value on some columns. Without `learned`, its transforms learn from these rows."""

    def __init__(
        self,
        text: str,
        columns: Mapping[str, Column],
        learned: Any = None,
        bitwise: bool = True,
        frequencies: np.ndarray | None = None,
    ) -> None:
        self.columns, self._given, self._bitwise = columns, learned, bitwise
        self._frequencies = frequencies
        self.learned: list[dict[str, Any]] = []
        if not inputs(text):
            raise ValueError(f"The formula's term {text!r} uses no column.")
        try:
            with np.errstate(all="ignore"):
                self.value = self._visit(syntax.parse(text))
        except (TypeError, ValueError, LookupError, OverflowError, RecursionError) as error:
            raise ValueError(f"In the formula's term {text!r}: {str(error).rstrip('.')}.") from error
        if not isinstance(self.value, np.ndarray | Categories):
            raise ValueError(f"The formula's term {text!r} does not give a column.")

    def _visit(self, node: ast.expr) -> Any:
        if (constant := syntax.constant(node)) is not None:
            return constant
        if (name := syntax.column_name(node)) is not None:
            return self.columns[name]
        if bits.is_operation(node):
            return bits.evaluate(node, self._bits)
        match node:
            case ast.Constant(value):
                return value
            case ast.Call(func, args, keywords):
                options = {str(keyword.arg): self._visit(keyword.value) for keyword in keywords}
                return self._call(syntax.callee(func), args, options)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str(label))]):
                return self._has_label(left, label) == isinstance(op, ast.Eq)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return OPERATORS[type(op)](self._number(left), self._number(right))
            case ast.UnaryOp(sign, operand):
                return OPERATORS[type(sign)](self._number(operand))
            case ast.List(items) | ast.Tuple(items):
                return [self._visit(item) for item in items]

    def _exact(self, node: ast.expr) -> np.ndarray:
        return np.asarray(numeric(syntax.column_name(node) or ast.unparse(node), self._visit(node)))

    def _number(self, node: ast.expr) -> np.ndarray:
        """In floating point, so that integer powers cannot wrap around."""
        return np.asarray(self._exact(node), np.float64)

    def _bits(self, node: ast.expr) -> np.ndarray:
        values = self._exact(node)
        if values.dtype.kind not in "fiub":
            raise ValueError(f"&, | and ~ take booleans or whole numbers of 64 bits, not {ast.unparse(node)}")
        return values if self._bitwise else values != 0

    def _has_label(self, node: ast.expr, label: str) -> np.ndarray:
        column = categories(self._visit(node))
        places = places_among(column.levels, [label])
        if self._given is None and 0 not in places:
            raise ValueError(f"no row has the label {label!r}")
        return np.array([*places, -1])[column.codes] == 0

    def _call(self, name: str, args: list[ast.expr], keywords: dict[str, Any]) -> Any:
        if name in FUNCTIONS:
            count, fn = FUNCTIONS[name]
            if len(args) != count or keywords:
                raise ValueError(f"{name} takes {count} argument{'s' * (count > 1)}")
            return fn(*map(self._number, args))
        if name in transforms.LEARN:
            x = self._number(args[0])
            if x.ndim != 1:
                raise ValueError(f"{name} takes one column")
            if self._given is not None:
                state = self._given[len(self.learned)]
            elif np.isfinite(x).all():
                sample = transforms.CountedValues(x, self._frequencies)
                state = transforms.LEARN[name](sample, *map(self._visit, args[1:]), **keywords)
            else:
                raise ValueError(f"{ast.unparse(args[0])} is not finite in row {np.argmin(np.isfinite(x))}")
            self.learned.append(state)
            return transforms.APPLY[state["kind"]](x, **{k: v for k, v in state.items() if k != "kind"})
        if name == "C":
            return _as_categories(ast.unparse(args[0]), *map(self._visit, args), **keywords)
        (only,) = [*map(self._visit, args), *keywords.values()] or [None]
        return only


def _as_categories(name: str, column: Column, /, reference: Any = None, levels: Any = None) -> Categories:
    rounded = isinstance(column, np.ndarray) and may_be_rounded(column)
    found = replace(categories(column), kind="rounded" if rounded else "asked", reference=reference)
    if levels is None:
        return found
    return replace(found, codes=found.recoded(levels, name), levels=tuple(levels), is_ordered=True)


def _objection(node: ast.expr) -> str:
    """Why a formula cannot hold this node, and what to write instead."""
    match node:
        case ast.BinOp(op=ast.BitXor()):
            return "write a power with **, as in I(x**2)."
        case ast.BoolOp() | ast.Compare(ops=[_, _, *_] | [ast.In() | ast.NotIn()]):
            return "join comparisons with & and |, each in brackets, as in I((x > 0) & (x < 1))."
        case ast.Call(ast.Name(name)) if name in _INSTEAD:
            return _INSTEAD[name]
    return (
        f"{ast.unparse(node)!r} is not allowed. A formula may use arithmetic, comparisons, I, C, Q, "
        f"{', '.join([*transforms.LEARN, *FUNCTIONS])}. For anything else, add a column to the frame, "
        "or use features.apply."
    )

"""`&`, `|` and `~` in a formula: on the bits of whole numbers, which for booleans is their logic.

The result depends on the values alone, since a column of booleans or integers may arrive as floats.
"""

import ast
from collections.abc import Callable

import numpy as np

from jaxreg.inputs.categories import may_be_rounded


def is_operation(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp | ast.UnaryOp) and isinstance(
        node.op, ast.BitAnd | ast.BitOr | ast.Invert
    )


def evaluate(node: ast.expr, value_of: Callable[[ast.expr], np.ndarray]) -> np.ndarray:
    """A run of these operators. `value_of` evaluates what they apply to. A missing value stays missing."""
    given = {operand: value_of(operand) for operand in operands(node)}
    if all(values.dtype == bool for values in given.values()):
        return _combined(node, given.__getitem__)
    words = {operand: _as_words(ast.unparse(operand), values) for operand, values in given.items()}
    result = _combined(node, words.__getitem__)
    is_complement = _combined(node, lambda _: np.array(False))
    if is_complement:
        # Every high bit is set, which nobody means: `~t` of 0 and 1 is a negation, and not -1 and -2.
        if any(word.max() > 1 for word in words.values()):
            raise ValueError(
                "~ flips every bit of an integer. Pick some, as in ~flags & 2, or compare, as in flags == 0"
            )
        result = result & np.uint64(1)
    if any(np.any(values < 0) for values in given.values()):
        result = result.astype(np.int64)
    gaps = sum(np.isnan(values) for values in given.values())
    return np.where(gaps, np.nan, result)


def operands(node: ast.expr) -> list[ast.expr]:
    """What a run of these operators applies to."""
    if not is_operation(node):
        return [node]
    children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return [operand for child in children for operand in operands(child)]


def _combined(node: ast.expr, value_of: Callable[[ast.expr], np.ndarray]) -> np.ndarray:
    match node:
        case ast.BinOp(left, ast.BitAnd(), right):
            return _combined(left, value_of) & _combined(right, value_of)
        case ast.BinOp(left, ast.BitOr(), right):
            return _combined(left, value_of) | _combined(right, value_of)
        case ast.UnaryOp(ast.Invert(), operand):
            return ~_combined(operand, value_of)
    return value_of(node)


def _as_words(name: str, values: np.ndarray) -> np.ndarray:
    """Whole numbers as 64 bits in two's complement, with zero for a missing one."""
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    values = np.where(np.isnan(values), 0, values)
    for value in values[(values % 1 != 0) | (abs(values) >= 2.0**64)][:1]:
        raise ValueError(f"&, | and ~ take booleans or whole numbers, but {name} has {value:g}")
    if values.ndim and may_be_rounded(values):
        raise ValueError(f"{name} has floats above 2**53, which have lost bits. Make it int64 without gaps")
    return np.where(values < 0, values.astype(np.int64).astype(np.uint64), values.astype(np.uint64))

"""The syntax tree of a formula's expression, and what its names stand for."""

import ast
import math
import re
from functools import lru_cache

from jaxreg.inputs import quoting

MAX_DEPTH = 250
"""Trees are walked by recursion, which Python limits."""
_CONSTANTS = {"pi": math.pi, "e": math.e}
_MODULE = re.compile(r"^(np|numpy|jnp|math)\.")


@lru_cache(1024)
def parse(text: str) -> ast.expr:
    try:
        return ast.parse(quoting.as_python(text).strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"The formula's term {text!r} is not an expression.") from error


def check_depth(text: str, tree: ast.expr) -> None:
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return
    raise ValueError(
        f"The formula's term {text[:40]}... nests over {MAX_DEPTH} operations. Add it to the frame instead."
    )


def column_name(node: ast.expr) -> str | None:
    """The column that `age`, `fixed.acidity` or `Q('any name')` reads; None for any other node."""
    match node:
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return _dotted(node)


def callee(node: ast.expr) -> str:
    """A function's name without its module: `log` for `np.log`."""
    return _MODULE.sub("", _dotted(node) or "")


def constant(node: ast.expr) -> float | None:
    """The value of `np.pi` or `math.e`. A bare `pi` is a column."""
    return _CONSTANTS.get(callee(node)) if isinstance(node, ast.Attribute) else None


def _dotted(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute) and (head := _dotted(node.value)) is not None:
        return f"{head}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None

"""The exact derivative of a formula's expression, such as `bs(log(x), df=5)`, in one of its columns."""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.features.functions import Spline
from jaxreg.features.slopes import STEPS, chained, partial_derivative, spline_slopes, summed
from jaxreg.inputs import bits, expressions, syntax, transforms
from jaxreg.inputs.design import Factor
from jaxreg.inputs.frames import NamedColumns
from jaxreg.inputs.smooths import Smooth


def factor_slopes(factor: Factor, table: NamedColumns, variable: str) -> np.ndarray | None:
    """A row for each of a numeric factor's columns. None if it changes with the variable only by jumps."""
    if isinstance(factor, Smooth):
        inner = factor_slopes(factor.inner, table, variable)
        return None if inner is None else chained(factor.basis.slopes(factor.argument(table)), inner)
    if not factor.is_expression:
        return np.ones((1, 1)) if factor.name == variable else None
    slopes = _Differentiated(factor, table, variable).slope(syntax.parse(factor.name))
    return None if slopes is None else np.atleast_2d(slopes)


class _Differentiated(expressions.ExpressionValue):
    """It keeps each node's value, from which the chain rule then works."""

    def __init__(self, factor: Factor, table: NamedColumns, variable: str) -> None:
        self.variable = variable
        self.values: dict[ast.expr, Any] = {}
        self.states: dict[ast.expr, dict[str, Any]] = {}
        super().__init__(factor.name, table.columns, factor.learned, factor.bitwise)

    def _visit(self, node: ast.expr) -> Any:
        if node not in self.values:
            self.values[node] = super()._visit(node)
            if isinstance(node, ast.Call) and syntax.callee(node.func) in transforms.LEARN:
                self.states[node] = self.learned[-1]
        return self.values[node]

    def slope(self, node: ast.expr) -> Any:
        if (name := syntax.column_name(node)) is not None:
            return 1.0 if name == self.variable else None
        if bits.is_operation(node):
            return None
        match node:
            case ast.BinOp(left, op, right):
                return self._elementwise(expressions.OPERATORS[type(op)], [left, right])
            case ast.UnaryOp(sign, operand):
                return self._elementwise(expressions.OPERATORS[type(sign)], [operand])
            case ast.Call(func, args, keywords):
                return self._of_call(node, syntax.callee(func), args + [k.value for k in keywords])
        return None

    def _of_call(self, node: ast.expr, name: str, args: list[ast.expr]) -> Any:
        if name == "where":
            return self._chosen([self._number(args[0]) != 0, True], args[1:])
        if name == "clip":
            x, low, high = map(self._number, args)
            return self._chosen([np.maximum(x, low) > high, x < low, True], args[::-1])
        if name in expressions.FUNCTIONS:
            return self._elementwise(expressions.FUNCTIONS[name][1], args)
        inner = None if name == "C" else self.slope(args[0])
        if inner is None or node not in self.states:
            return inner
        state = dict(self.states[node])
        outer = _TRANSFORM_SLOPES[state.pop("kind")](self._number(args[0]), **state)
        return None if outer is None else chained(outer, inner)

    def _elementwise(self, fn: Any, args: list[ast.expr]) -> Any:
        if fn in STEPS:
            return None
        values, slopes = list(map(self._number, args)), enumerate(map(self.slope, args))
        return summed(
            [chained(partial_derivative(fn, i, values), own) for i, own in slopes if own is not None]
        )

    def _chosen(self, conditions: list[Any], branches: list[ast.expr]) -> Any:
        """The slope of the first branch whose condition holds."""
        slopes = list(map(self.slope, branches))
        if all(slope is None for slope in slopes):
            return None
        return np.select(conditions, [0.0 if slope is None else slope for slope in slopes])


def _powers(x: np.ndarray, degree: int) -> np.ndarray:
    powers = np.arange(1, degree + 1)[:, None]
    return powers * x ** (powers - 1)


def _orthogonal(x: np.ndarray, first: float, steps: list[list[float]]) -> np.ndarray:
    """The three-term recurrence, differentiated."""
    columns = [first, *transforms.APPLY["orthogonal"](x, first, steps)]
    slopes, back = [np.zeros(len(x)), np.zeros(len(x))], 0.0
    for column, (shift, norm) in zip(columns, steps, strict=False):
        slopes.append((column + (x - shift) * slopes[-1] - back * slopes[-2]) / norm)
        back = norm
    return np.array(slopes[2:])


_TRANSFORM_SLOPES: dict[str, Callable[..., Any]] = {
    "scale": lambda x, mean, spread: 1 / spread,
    "powers": _powers,
    "orthogonal": _orthogonal,
    "bs": lambda x, knots, degree, skip: spline_slopes(Spline(tuple(knots), degree, skip), x),
    "natural": lambda x, knots: transforms.natural_splines(knots)(np.clip(x, knots[0], knots[-1]), 1),
}
"""The derivative of each of `transforms.APPLY`."""

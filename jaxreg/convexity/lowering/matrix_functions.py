"""Matrices that are functions of one symmetric matrix, so that their eigenvalues are functions of its own.

Sums, products, inverses and exponentials of `X` all share its eigenvectors. `A.T @ A` counts as the square
of a matrix whose eigenvalues are the singular values of `A`.
"""

import math

import numpy as np

from jaxreg.convexity.lowering.graph import Graph, MatrixFunction, Node, order_of, source_of


def descending(graph: Graph, kind: str, node: Node, rows: np.ndarray, count: int) -> Node:
    """For each row of lanes, its `count` largest entries, eigenvalues or singular values."""
    return graph.node("spectrum", [graph.take([node], rows)], len(rows) * count, (kind, rows.shape[1], count))


def function_of(graph: Graph, matrix: Node) -> MatrixFunction | None:
    """What a square matrix is a function of: at the least, itself, if it is plainly symmetric."""
    if matrix not in graph.matrix_functions:
        graph.matrix_functions[matrix] = None if matrix.is_const else _read(graph, matrix)
    return graph.matrix_functions[matrix]


def note_product(graph: Graph, product: Node, left: Node, right: Node, shape: tuple[int, int]) -> None:
    """Record a square `left @ right`, where `left` has this shape."""
    rows, columns = shape
    first, second = (function_of(graph, side) if rows == columns else None for side in (left, right))
    if first and second and first.base is second.base:
        values = graph.mul(first.values, second.values)
        graph.matrix_functions[product] = MatrixFunction(first.base, values, first.degree + second.degree)
    elif rows <= columns and graph.take([left], np.arange(left.size).reshape(shape).T) is right:
        singular = descending(graph, "svdvals", left, np.arange(left.size)[None], rows)
        graph.matrix_functions[product] = MatrixFunction(singular, graph.apply("pow", singular, 2), 2)


def note_applied(graph: Graph, result: Node, matrix: Node, op: str, *constants: float) -> Node:
    """Record that `result` applies `op` to the eigenvalues of `matrix`."""
    if inner := function_of(graph, matrix):
        values = graph.apply(op, inner.values, *constants)
        graph.matrix_functions[result] = MatrixFunction(inner.base, values, math.inf)
    return result


def _read(graph: Graph, matrix: Node) -> MatrixFunction | None:
    order = order_of(matrix)
    transposed = np.arange(matrix.size).reshape(order, order).T.ravel()
    source, lanes = source_of(matrix)
    if source is not matrix and source.size == matrix.size and np.array_equal(lanes, transposed):
        return function_of(graph, source)
    if matrix.op in ("add", "mul") and matrix.is_linear and (last := function_of(graph, matrix.args[1])):
        other = matrix.args[0]
        pattern = np.eye(order).ravel() if matrix.op == "add" else 1
        if other.is_const and np.all(other.data == other.data[0] * pattern):
            return last._replace(values=graph.apply(matrix.op, other.data[0], last.values))
        if (first := function_of(graph, other)) and first.base is last.base:
            return MatrixFunction(
                last.base, graph.add(first.values, last.values), max(first.degree, last.degree)
            )
    if graph.take([matrix], transposed) is not matrix:
        return None
    spectrum = descending(graph, "eigvalsh", matrix, np.arange(matrix.size)[None], order)
    return MatrixFunction(spectrum, spectrum, 1)

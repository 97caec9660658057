"""Spectra, determinants and linear systems, in terms of the graph."""

from typing import Any

import numpy as np

from jaxreg.convexity.lowering.graph import Graph, Node, order_of, rows_matrix, source_of
from jaxreg.convexity.lowering.matrix_functions import descending, function_of, note_applied
from jaxreg.convexity.lowering.tensors import Tensor, Value, grouped, node_of


def eigh(graph: Graph, eqn: Any, operand: Tensor) -> list[Node | None] | None:
    if len(operand.shape) != 2 or not eqn.params["sort_eigenvalues"]:
        return None
    order, rows = operand.shape[0], _mirrored(operand.lanes, eqn.params["lower"]).reshape(1, -1)
    if (function := function_of(graph, operand.node)) and function.degree > 1:
        values = descending(graph, "sorted", function.values, np.arange(order)[None], order)
    else:
        values = descending(graph, "eigvalsh", operand.node, rows, order)
    return [None, graph.take([values], np.arange(order)[::-1])]


def svd(graph: Graph, eqn: Any, operand: Tensor) -> list[Node] | None:
    if len(operand.shape) != 2:
        return None
    # With the short side first, the count of values fixes the shape, which the node does not hold.
    wide = operand.lanes if operand.shape[0] <= operand.shape[1] else operand.lanes.T
    return [descending(graph, "svdvals", operand.node, wide.reshape(1, -1), len(wide))]


def log_determinant(graph: Graph, matrix: Node) -> Node:
    """The determinant is the product of the pivots, or of the eigenvalues."""
    function, order = function_of(graph, matrix), order_of(matrix)
    factors = function.values if function and function.degree > 1 else graph.node("pivots", [matrix], order)
    return graph.sum_rows(graph.apply("log", factors), np.arange(order)[None])


def trace(graph: Graph, matrix: Node) -> Node:
    """The sum of the diagonal. That of a quadratic or an inverse has rules of its own, which say more."""
    function, order = function_of(graph, matrix), order_of(matrix)
    if function and function.degree > 2 and matrix.op != "inverse":
        return graph.sum_rows(function.values, np.arange(order)[None])
    return graph.sum_rows(matrix, np.arange(0, matrix.size, order + 1)[None])


def exponential(graph: Graph, matrix: Node) -> Node:
    return note_applied(graph, graph.node("opaque", [matrix], matrix.size, ("expm", None, 0)), matrix, "exp")


def cholesky(graph: Graph, eqn: Any, operand: Tensor) -> list[Node] | None:
    if len(operand.shape) != 2:
        return None
    return [_cholesky_factor(graph, graph.take([operand.node], _mirrored(operand.lanes, True)))]


def inverse(graph: Graph, matrix: Node) -> Node:
    return note_applied(graph, graph.node("inverse", [matrix], matrix.size), matrix, "pow", -1)


def solve(graph: Graph, matrix: Node, right: Node) -> Node:
    """`inv(matrix) @ right`, where `right` has a row for each of the matrix's."""
    if not right.is_const:
        return graph.node("solve", [matrix, right], right.size)
    order = order_of(matrix)
    lanes, weights = np.arange(matrix.size).reshape(order, 1, order), right.data.reshape(order, -1).T[None]
    entries, columns = (part.reshape(-1, order) for part in np.broadcast_arrays(weights, lanes))
    return graph.linear(rows_matrix(entries, columns, matrix.size), inverse(graph, matrix))


def solve_rows(graph: Graph, matrix: Node, rows: Node) -> Node:
    """`solve` for right sides and solutions that are rows, as under `vmap`."""
    columns = np.arange(rows.size).reshape(-1, order_of(matrix)).T.ravel()
    return graph.take([solve(graph, matrix, graph.take([rows], columns))], np.argsort(columns))


def product_with_inverse(graph: Graph, eqn: Any, *operands: Tensor) -> Node | None:
    """`inv(Y) @ B` or `B @ inv(Y)` as a solve. An inverse counts as defined only if it is symmetric."""
    summed, batch = eqn.params["dimension_numbers"]
    for side, operand in enumerate(operands):
        source, lanes = source_of(operand.node)
        if source.op != "inverse" or batch[side] or len(summed[side]) != 1:
            continue
        whole = np.arange(source.size).reshape(order_of(source), -1)
        if any(np.array_equal(lanes.reshape(operand.shape), each) for each in (whole, whole.T)):
            other = operands[1 - side]
            columns = grouped(other.lanes, summed[1 - side]).T
            solution = solve(graph, source.args[0], graph.take([other.node], columns))
            places = np.arange(solution.size).reshape(columns.shape)
            return graph.take([solution], places.T if side else places)
    return None


def triangular_solve(graph: Graph, eqn: Any, triangle: Tensor, right: Value) -> list[Node] | None:
    """Solving with a Cholesky factor whitens, and solving with its transpose then completes the solve."""
    params, order = eqn.params, triangle.shape[-1]
    lower = triangle.lanes if params["lower"] else triangle.lanes.swapaxes(-1, -2)
    matrix = _factored_matrix(graph, triangle.node, lower.reshape(-1, order, order))
    if matrix is None or params["unit_diagonal"]:
        return None
    whole = node_of(graph, right)
    lanes = np.arange(whole.size).reshape(right.shape)
    columns = np.moveaxis(lanes, -2 if params["left_side"] else -1, 0).ravel()
    given = graph.take([whole], columns)
    transposes = (not params["lower"]) + params["transpose_a"] + (not params["left_side"])
    if transposes % 2 == 0:
        solution = graph.node("whiten", [matrix, given], given.size)
    elif given.op == "whiten" and given.args[0] is matrix:
        solution = solve(graph, *given.args)
    else:
        return None
    return [graph.take([solution], np.argsort(columns))]


def _mirrored(lanes: np.ndarray, lower: bool) -> np.ndarray:
    """A symmetric matrix's lanes, from the one triangle that LAPACK reads."""
    return np.where(np.tri(lanes.shape[-1], dtype=bool) == lower, lanes, lanes.swapaxes(-1, -2))


def _cholesky_factor(graph: Graph, matrix: Node) -> Node:
    """Its diagonal holds the roots of the pivots. Above that, the primitive may leave anything."""
    order = order_of(matrix)
    diagonal = graph.apply("pow", graph.node("pivots", [matrix], order), 0.5)
    rest = graph.node("factor", [matrix], matrix.size)
    lanes = np.where(np.eye(order), np.arange(order), order + np.arange(matrix.size).reshape(order, order))
    return graph.take([diagonal, rest], lanes)


def _factored_matrix(graph: Graph, node: Node, lanes: np.ndarray) -> Node | None:
    """The matrix whose Cholesky factor is the lower triangle of each of these matrices of lanes."""
    rows, columns = np.tril_indices(lanes.shape[-1])
    corner = source_of(graph.take([node], lanes[0, -1, :1]))[0]
    if corner.op != "factor" or corner.size != lanes[0].size:
        return None
    places = np.tile(rows * lanes.shape[-1] + columns, len(lanes))
    factor = graph.take([_cholesky_factor(graph, corner.args[0])], places)
    return corner.args[0] if factor is graph.take([node], lanes[:, rows, columns]) else None

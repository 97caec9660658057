"""JAX's array primitives (moves, products, reductions, spectra) in terms of the graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering import linear_algebra, matrix_functions
from jaxreg.convexity.lowering.graph import MOST_LANES, Graph, Node, constant_lanes, rows_matrix
from jaxreg.convexity.lowering.tensors import Tensor, Value, grouped, node_of
from jaxreg.jaxprs import bind

_MOST_FACTORS = 4  # A longer product is the exponential of a sum, and so needs positive factors.
_MOST_BRANCHES = 16


def _broadcast_in_dim(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(ordered.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# JAX compiles each primitive that it runs, so the commonest are done in NumPy.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
}
# For each primitive that only moves entries about, the operands that hold entries and not positions.
MOVES: dict[str, Sequence[int] | None] = {
    **dict.fromkeys((*_IN_NUMPY, "rev", "pad", "split", "stack", "unstack", "tile")),
    **{"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "scatter": [0, 2]},
}


def evaluate(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Run a primitive on plain arrays."""
    if eqn.primitive.name in _IN_NUMPY and all(isinstance(u, np.ndarray) for u in operands):
        return [np.asarray(_IN_NUMPY[eqn.primitive.name](*operands, **eqn.params))]
    return [plain(result) for result in bind(eqn, operands)]


def plain(array: Any) -> Any:
    is_key = hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    return array if is_key else np.asarray(array)


def _move(graph: Graph, eqn: Any, *operands: Value) -> list[Node] | None:
    """Run the primitive on lane numbers, and see where they land."""
    moved = MOVES[eqn.primitive.name] or range(len(operands))
    numbered, parts, start = list(operands), [], 0
    for position in moved:
        parts.append(node_of(graph, operands[position]))
        numbered[position] = np.arange(start, start + parts[-1].size, dtype=float).reshape(
            operands[position].shape
        )
        start += parts[-1].size
    if any(isinstance(u, Tensor) for u in numbered):
        return None
    if "fill_value" in eqn.params:
        fill = eqn.params["fill_value"]
        parts.append(graph.const(np.nan if fill is None else fill))
        eqn = eqn.replace(params={**eqn.params, "fill_value": float(start)})
    return [graph.take(parts, lanes) for lanes in evaluate(eqn, numbered)]


def _dot(graph: Graph, eqn: Any, *operands: Value) -> list[Node]:
    if not all(isinstance(u, Tensor) for u in operands):
        return [_contraction(graph, eqn, *operands)]
    result = linear_algebra.product_with_inverse(graph, eqn, *operands) or _contraction(graph, eqn, *operands)
    (summed, batch), shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    if not batch[0] and len(shape) == 2 and shape[0] == shape[1] and all(len(u.shape) == 2 for u in operands):
        left, right = (grouped(u.lanes, axes) for u, axes in zip(operands, summed, strict=True))
        factors = graph.take([operands[0].node], left), graph.take([operands[1].node], right.T)
        matrix_functions.note_product(graph, result, *factors, left.shape)
    return [result]


def _contraction(graph: Graph, eqn: Any, *operands: Value) -> Node:
    summed, batch = eqn.params["dimension_numbers"]
    arrays = [u.lanes if isinstance(u, Tensor) else u for u in operands]
    left, right = (grouped(arrays[side], batch[side], summed[side]) for side in (0, 1))
    left, right = np.broadcast_arrays(left[:, :, None, :], right[:, None, :, :])
    if left.size > MOST_LANES:
        raise GiveUp("a matrix product is too large to follow")
    sides = [side.reshape(math.prod(side.shape[:-1]), side.shape[-1]) for side in (left, right)]
    for side, operand in enumerate(operands):
        if not isinstance(operands[1 - side], Tensor):
            matrix = rows_matrix(sides[1 - side].astype(float), sides[side], operand.node.size)
            # A zero weight drops an entry, but zero times NaN is not zero.
            graph.assumed_finite.append(operand.node)
            return graph.linear(matrix, operand.node)
    terms = graph.mul(*(graph.take([u.node], lanes) for u, lanes in zip(operands, sides, strict=True)))
    return graph.sum_rows(terms, np.arange(terms.size).reshape(sides[0].shape))


def _fold(graph: Graph, op: str, node: Node, rows: np.ndarray) -> Node:
    result = graph.take([node], rows[:, 0])
    for column in rows.T[1:]:
        result = graph.apply(op, result, graph.take([node], column))
    return result


def _extreme(graph: Graph, sign: int, node: Node, rows: np.ndarray) -> Node:
    """The largest (1) or the smallest (-1) of each row of lanes."""
    entries = graph.take([graph.mul(sign, node)], rows)
    return graph.mul(sign, graph.node("top", [entries], len(rows), ("sorted", rows.shape[1], 1)))


def _reduce(graph: Graph, eqn: Any, operand: Tensor) -> list[Node] | None:
    name, node = eqn.primitive.name.removeprefix("reduce_"), operand.node
    rows = grouped(operand.lanes, eqn.params["axes"])
    if name == "sum":
        return [graph.sum_rows(node, rows)]
    if name == "prod":
        if rows.shape[1] <= _MOST_FACTORS:
            return [_fold(graph, "mul", node, rows)]
        return [graph.by_continuity(graph.apply("exp", graph.sum_rows(graph.apply("log", node), rows)))]
    sign = 1 if name in ("max", "or") else -1
    # An entry that is masked with an infinity may as well repeat one that is not.
    masked = constant_lanes(node)[rows] == -sign * np.inf
    rows = np.where(masked, np.take_along_axis(rows, masked.argmin(axis=1)[:, None], axis=1), rows)
    return [_extreme(graph, sign, node, rows)]


def _position(graph: Graph, eqn: Any, operand: Tensor) -> list[Node] | None:
    """Where the first extreme entry is, which is how `jnp.select` and `jnp.piecewise` choose a branch."""
    rows = grouped(operand.lanes, eqn.params["axes"])
    if rows.shape[1] > _MOST_BRANCHES:
        return None
    signed = graph.mul(1 if eqn.primitive.name == "argmax" else -1, operand.node)
    best, position = graph.take([signed], rows[:, 0]), graph.const(np.zeros(len(rows)))
    for k in range(1, rows.shape[1]):
        entry = graph.take([signed], rows[:, k])
        position = graph.apply("select", graph.greater(entry, best), k, position)
        best = graph.apply("max", best, entry)
    return [position]


def _along(operand: Tensor, axis: int, count: int) -> np.ndarray:
    """Where the values that `grouped` lays out row by row belong in the result."""
    moved = np.moveaxis(operand.lanes, axis, -1)[..., :count].shape
    return np.moveaxis(np.arange(math.prod(moved)).reshape(moved), -1, axis)


def _sort(graph: Graph, eqn: Any, operand: Value, *others: Value) -> list[Node] | None:
    if others:
        return None
    axis = eqn.params.get("dimension", eqn.params.get("axis", -1)) % len(operand.shape)
    count = eqn.params.get("k", operand.shape[axis])
    values = matrix_functions.descending(graph, "sorted", operand.node, grouped(operand.lanes, [axis]), count)
    lanes = _along(operand, axis, count)
    return [graph.take([values], lanes if "k" in eqn.params else np.flip(lanes, axis))]


def _cumulative(graph: Graph, eqn: Any, operand: Tensor) -> list[Node]:
    axis, name = eqn.params["axis"], eqn.primitive.name
    length = operand.shape[axis]
    if operand.node.size * length > MOST_LANES:
        raise GiveUp("a running total is too long to follow")
    rows = np.repeat(grouped(operand.lanes, [axis]), length, axis=0)
    included = np.tile(
        np.tri(length).T if eqn.params["reverse"] else np.tri(length), (len(rows) // length, 1)
    )
    if name in ("cummax", "cummin"):
        sign, own = (1 if name == "cummax" else -1), grouped(operand.lanes, [axis]).reshape(-1, 1)
        result = _extreme(graph, sign, operand.node, np.where(included, rows, own))
    elif name == "cumsum":
        result = graph.linear(rows_matrix(included, rows, operand.node.size), operand.node)
    else:
        terms = graph.apply("exp", operand.node)
        result = graph.apply("log", graph.linear(rows_matrix(included, rows, terms.size), terms))
    return [graph.take([result], _along(operand, axis, length))]


def _by_jacobian(graph: Graph, eqn: Any, *operands: Value) -> list[Node] | None:
    """A primitive that is linear in the operands that vary."""
    varying = [k for k, u in enumerate(operands) if isinstance(u, Tensor)]
    size = eqn.outvars[0].aval.size
    if varying not in _LINEAR_IN[eqn.primitive.name] or any(
        operands[k].node.size * size > MOST_LANES for k in varying
    ):
        return None
    if eqn.outvars[0].aval.dtype.kind != "f":
        return None
    origin = [
        np.asarray(np.zeros(u.shape) if isinstance(u, Tensor) else u, var.aval.dtype)
        for u, var in zip(operands, eqn.invars, strict=True)
    ]
    result = graph.const(bind(eqn, origin)[0])
    for k in varying:
        jacobian = jax.jit(jax.jacfwd(lambda *xs: bind(eqn, xs)[0], argnums=k))(*origin)
        graph.assumed_finite.append(operands[k].node)
        result = graph.add(result, graph.linear(np.reshape(jacobian, (size, -1)), operands[k].node))
    return [result]


def _triangular_solve(graph: Graph, eqn: Any, triangle: Value, right: Value) -> list[Node] | None:
    rule = linear_algebra.triangular_solve if isinstance(triangle, Tensor) else _by_jacobian
    return rule(graph, eqn, triangle, right)


_LINEAR_IN = {
    "reduce_window_sum": [[0]],
    "scatter-add": [[0], [2], [0, 2]],
    "conv_general_dilated": [[0], [1]],
    "triangular_solve": [[1]],
}
# A rule gives a node for each result that it knows, in order, or None if it does not apply.
RULES: dict[str, Callable[..., Sequence[Node | None] | None]] = {
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(_LINEAR_IN, _by_jacobian),
    **dict.fromkeys(("cumsum", "cummax", "cummin", "cumlogsumexp"), _cumulative),
    **{f"reduce_{name}": _reduce for name in ("sum", "prod", "max", "min", "or", "and")},
    **{"dot_general": _dot, "argmax": _position, "argmin": _position, "sort": _sort, "top_k": _sort},
    **{"eigh": linear_algebra.eigh, "svd": linear_algebra.svd, "cholesky": linear_algebra.cholesky},
    "triangular_solve": _triangular_solve,
}

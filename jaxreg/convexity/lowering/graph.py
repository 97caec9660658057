"""Expression graphs over flat arrays, in which equal expressions are the same node.

Each entry of a node is a *lane*. Shapes are gone: whatever moves entries about is a `take`.
"""

import hashlib
import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxreg.convexity.algebra.polynomials import GiveUp

GAMMAS = ("lgamma", "digamma", "trigamma")
FUNCTIONS = (
    "exp",
    "log",
    "sin",
    "cos",
    "atan",
    "asinh",
    "erf",
    "log_ndtr",
    "log_i0",
    "bessel_ratio",
    *GAMMAS,
)
# `step(u)` is 1 where u > 0 and 0 elsewhere, and truth values are those numbers.
ELEMENTWISE = ("add", "mul", "pow", "abs", "max", "step", "select", *FUNCTIONS)
FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "pow": np.power,
    "abs": np.abs,
    "max": np.maximum,
    "step": lambda u: u > 0,
    "exp": np.exp,
    "log": np.log,
}
# At an infinite argument these are exact, too.
_LIMITS: dict[str, Callable[..., Any]] = {
    "erf": np.sign,
    "log_ndtr": lambda u: np.minimum(u, 0),
}
OF_DEFINITE_MATRICES = ("pivots", "factor", "inverse", "solve", "whiten")
MOST_LANES = 8_000_000
_MOST_NODES, _MOST_LANES_IN_ALL = 30_000, 60_000_000


@dataclass(eq=False, slots=True)
class Node:
    """`op` is one of `ELEMENTWISE`, or:

    - "input", the variable; "target", a number that does not vary with it; "const", the array `data`;
    - "take", the lanes `data` of its arguments laid end to end;
    - "linear", the matrix `data` times its argument;
    - "spectrum", the largest entries, eigenvalues or singular values in order; "top", their running sums;
    - of a positive definite `Y = L L'`: "pivots", the squares of the diagonal of `L`; "factor", `L`;
      "inverse"; and with a second argument `B`, "solve", `inv(Y) B`, and "whiten", `inv(L) B`;
    - "opaque", a primitive without a rule.
    """

    op: str
    args: tuple["Node", ...] = field(repr=False)
    size: int
    data: Any = field(repr=False)
    index: int
    varies: bool

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def is_linear(self) -> bool:
        """Whether it is a fixed linear function of its arguments."""
        return self.op in ("add", "take", "linear") or (self.op == "mul" and self.args[0].is_const)


class MatrixFunction(NamedTuple):
    """A matrix's eigenvalues, as a function of this `degree` of the spectrum `base` of another."""

    base: Node
    values: Node
    degree: float


def below(roots: Iterable[Node], descend: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and all that they are built from, arguments first."""
    seen = set(roots)
    heap, order = [(-node.index, node) for node in seen], []
    heapq.heapify(heap)
    while heap:
        _, node = heapq.heappop(heap)
        order.append(node)
        for arg in node.args if descend(node) else ():
            if arg not in seen:
                seen.add(arg)
                heapq.heappush(heap, (-arg.index, arg))
    return order[::-1]


def _fingerprint(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return hashlib.sha1(np.ascontiguousarray(data).data, usedforsecurity=False).digest()
    if scipy.sparse.issparse(data):
        return tuple(_fingerprint(part) for part in (data.data, data.indices, data.indptr))
    return data


class Graph:
    """Builds nodes. Where it takes a number in place of a node, that is a constant in every lane."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._taken: dict[Any, Node] = {}
        self._spread: dict[Node, Node] = {}
        self._lanes = 0
        self.ops: set[str] = set()
        # Nodes that a simplification took to be finite, and dropped. A proof must show that they are.
        self.assumed_finite: list[Node] = []
        # Nodes that stand for a function with a value on faces where they have only a limit, as 0 log 0 has.
        self.continued: set[Node] = set()
        self.matrix_functions: dict[Node, MatrixFunction | None] = {}

    def node(self, op: str, args: Sequence[Node], size: int, data: Any = None) -> Node:
        key = (op, tuple(arg.index for arg in args), size, _fingerprint(data))
        if key not in self._nodes:
            self._lanes += size
            self.ops.add(op)
            if len(self._nodes) > _MOST_NODES or self._lanes > _MOST_LANES_IN_ALL:
                raise GiveUp("the computation is too large to follow")
            varies = op == "input" or any(arg.varies for arg in args)
            self._nodes[key] = Node(op, tuple(args), size, data, len(self._nodes), varies)
        return self._nodes[key]

    def by_continuity(self, node: Node) -> Node:
        """Note that the user's function has a value at ends where this formula for it has only a limit."""
        for part in node.args if node.op == "take" else ():
            self.by_continuity(part)
        # A constant factor may be moved away from it.
        self.continued.update([node, *node.args[1:]] if node.op == "mul" and node.is_linear else [node])
        return node

    def rebuilt(self, node: Node, args: Sequence[Node]) -> Node:
        """An elementwise node on other arguments."""
        result = self.apply(node.op, *args)
        return self.by_continuity(result) if node in self.continued else result

    def const(self, values: Any) -> Node:
        flat = np.asarray(values, dtype=np.float64).ravel()
        return self.node("const", (), flat.size, flat)

    def apply(self, op: str, *operands: Node | float) -> Node:
        """An elementwise operation."""
        size = next(u.size for u in operands if isinstance(u, Node))
        args = [u if isinstance(u, Node) else self.const(np.full(size, u)) for u in operands]
        if op in FOLDS and all(arg.is_const for arg in args):
            values = FOLDS[op](*(arg.data for arg in args))
            # e^-800 is not zero: as zero it would turn logaddexp(x, -800) into a straight line.
            if op != "exp" or np.all(np.isinf(args[0].data) | (np.abs(args[0].data) < 700)):
                return self.const(values)
            return self.node(op, args, size)
        if op in _LIMITS and args[0].is_const and np.isinf(args[0].data).all():
            return self.const(_LIMITS[op](args[0].data))
        if op == "select" and args[0].is_const:
            return self.take([args[1], args[2]], np.arange(size) + size * (args[0].data == 0))
        if (split := self._without_constant_lanes(op, args)) is not None:
            return split
        if op in ("add", "mul", "max"):
            args.sort(key=lambda arg: (not arg.is_const, arg.index))
            if args[0].is_const and np.all(args[0].data == {"add": 0, "mul": 1, "max": -np.inf}[op]):
                return args[1]
            if op == "mul" and args[0] is args[1]:
                return self.apply("pow", args[0], 2)
            for scaled, other in (args, args[::-1]) if op == "mul" and not args[0].is_const else ():
                # Constant factors move outward, so that `0.5 * x * x` holds the square of `x`.
                if scaled.op == "mul" and scaled.args[0].is_const:
                    return self.mul(scaled.args[0], self.mul(scaled.args[1], other))
            if op == "mul" and args[0].is_const and _uniform_factor(args[1]) == -1:
                return self.mul(self.const(-args[0].data), args[1].args[1])
        if op == "pow" and np.all(args[1].data == 1):
            return args[0]
        return self.node(op, args, size)

    def _without_constant_lanes(self, op: str, args: list[Node]) -> Node | None:
        """Infinities pad a list of thresholds, or mask a log-sum-exp. Work on the other lanes apart."""
        is_mixed = any(arg.op == "take" and len(arg.args) > 1 for arg in args)
        if not (is_mixed or (op == "add" and any(arg.is_const for arg in args))):
            return None
        values = [constant_lanes(arg) for arg in args]
        is_constant = ~np.isnan(values).any(axis=0)
        if op == "add":
            is_constant |= np.isinf(values).any(axis=0)
        if not is_constant.any():
            return None
        fixed, live = np.flatnonzero(is_constant), np.flatnonzero(~is_constant)
        for arg, known in zip(args, values, strict=True):
            self.assumed_finite.append(self.take([arg], fixed[np.isnan(known[fixed])]))
        parts = [self.apply(op, *(self.const(np.where(np.isnan(v), 0.0, v)[fixed]) for v in values))]
        if len(live):
            parts.append(self.apply(op, *(self.take([arg], live) for arg in args)))
        return self.take(parts, np.argsort(np.append(fixed, live)))

    def add(self, u: Node | float, v: Node | float) -> Node:
        return self.apply("add", u, v)

    def mul(self, u: Node | float, v: Node | float) -> Node:
        return self.apply("mul", u, v)

    def neg(self, u: Node) -> Node:
        return self.mul(-1, u)

    def sub(self, u: Node | float, v: Node) -> Node:
        return self.add(u, self.neg(v))

    def div(self, u: Node | float, v: Node) -> Node:
        return self.mul(u, self.apply("pow", v, -1))

    def min(self, u: Node, v: Node) -> Node:
        return self.neg(self.apply("max", self.neg(u), self.neg(v)))

    def greater(self, u: Node, v: Node) -> Node:
        limit = u.data if u.is_const else -v.data if v.is_const else np.zeros(1)
        if u is v or np.isinf(limit).all():
            self.assumed_finite += [w for w in (u, v) if not w.is_const]
            return self.const(np.broadcast_to(u is not v and limit > 0, u.size))
        return self.apply("step", self.sub(u, v))

    def take(self, parts: Sequence[Node], lanes: Any) -> Node:
        """Lanes of `parts` laid end to end. It moves inward, so that `exp(x)[0]` is `exp(x[0])`."""
        lanes = np.asarray(lanes, dtype=np.int64).ravel()
        if not lanes.size or all(part.is_const for part in parts):
            return self.const(np.concatenate([part.data for part in parts])[lanes] if lanes.size else ())
        if len(parts) > 1:
            starts = np.cumsum([0, *(part.size for part in parts)])
            owners = np.searchsorted(starts, lanes, side="right") - 1
            used, renumbered = np.unique(owners, return_inverse=True)
            if len(used) == len(parts):
                return self.node("take", parts, lanes.size, lanes)
            kept = [parts[k] for k in used]
            offsets = np.cumsum([0, *(part.size for part in kept)])
            return self.take(kept, lanes - starts[owners] + offsets[renumbered])
        (node,) = parts
        if lanes.size == node.size and np.array_equal(lanes, np.arange(node.size)):
            return node
        if node.op == "take":
            return self.take(node.args, node.data[lanes])
        if node.op not in ELEMENTWISE or lanes.size > node.size:
            return self.node("take", parts, lanes.size, lanes)
        return self.take_inside(node, lanes)

    def take_inside(self, node: Node, lanes: np.ndarray) -> Node:
        """An elementwise node, rebuilt on the given lanes of its arguments."""
        key = (node.index, _fingerprint(lanes))
        if key not in self._taken:
            self._taken[key] = self.rebuilt(node, [self.take([arg], lanes) for arg in node.args])
        return self._taken[key]

    def spread(self, node: Node) -> Node:
        """The same elementwise expression, with broadcasts moved inward as far as they go."""
        if node not in self._spread:
            if node.op == "take" and len(node.args) == 1 and node.args[0].op in ELEMENTWISE:
                self._spread[node] = self.spread(self.take_inside(node.args[0], node.data))
            elif node.op in ELEMENTWISE:
                self._spread[node] = self.rebuilt(node, list(map(self.spread, node.args)))
        return self._spread.get(node, node)

    def linear(self, matrix: Any, node: Node) -> Node:
        matrix = scipy.sparse.csr_array(matrix, dtype=np.float64)
        if not np.isfinite(matrix.data).all():
            raise GiveUp("a matrix holds NaN or infinite entries")
        if node.is_const:
            return self.const(matrix @ node.data)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        if np.all(np.diff(matrix.indptr) == 1):
            return self.mul(self.const(matrix.data), self.take([node], matrix.indices))
        if (factor := _uniform_factor(node)) is not None:
            return self.mul(factor, self.linear(matrix, node.args[1]))
        return self.node("linear", [node], matrix.shape[0], matrix)

    def sum_rows(self, node: Node, lanes: np.ndarray) -> Node:
        """For each row of `lanes`, the sum of those lanes."""
        # A sum that masks all but one entry with zeros, as `jnp.diag` does, only picks that entry.
        live = constant_lanes(node)[lanes] != 0
        if np.all(live.sum(axis=1) == 1):
            return self.take([node], lanes[live])
        return self.linear(rows_matrix(np.ones(lanes.shape), lanes, node.size), node)


def rows_matrix(weights: np.ndarray, columns: np.ndarray, width: int) -> Any:
    """The sparse matrix whose row `i` has `weights[i]` in `columns[i]`."""
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    return scipy.sparse.csr_array((weights.flatten(), columns.flatten(), starts), (len(columns), width))


def source_of(node: Node) -> tuple[Node, np.ndarray]:
    """The node whose lanes these are, and which."""
    is_take = node.op == "take" and len(node.args) == 1
    return (node.args[0], node.data) if is_take else (node, np.arange(node.size))


def order_of(matrix: Node) -> int:
    return math.isqrt(matrix.size)


def _uniform_factor(node: Node) -> float | None:
    """`c`, if the node is `c * u` with the same `c` in every lane."""
    factors = node.args[0].data if node.op == "mul" and node.args[0].is_const else np.zeros(0)
    return factors[0] if factors.size and np.all(factors == factors[0]) else None


def constant_lanes(node: Node) -> np.ndarray:
    """The value of each lane that is plainly a constant, and NaN for the others."""
    if node.op == "take" and len(node.args) > 1:
        return np.concatenate([constant_lanes(part) for part in node.args])[node.data]
    return node.data if node.is_const else np.broadcast_to(np.nan, node.size)

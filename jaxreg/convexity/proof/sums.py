"""Linear combinations: a node as a weighted sum of its nonlinear parts, and the facts of such a sum."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.lowering.graph import MOST_LANES, Node, rows_matrix
from jaxreg.convexity.proof.facts import Facts, conclude, fixed, sum_exponents
from jaxreg.linalg.compensated import two_sum

# Next to larger terms that cancel, a term this much smaller could be lost in their rounding.
NEGLIGIBLE = 1e-6
# A sum this far below its terms has too few digits left for a constant, if a term far smaller still is in it.
_CANCELLED, _LOST = 1e-9, 1e-12


@dataclass(frozen=True)
class Sum:
    """`offset + sum(matrix @ node for node, matrix in terms.items())`, with sparse matrices."""

    offset: np.ndarray
    terms: dict[Node, Any]
    remainder: np.ndarray
    """What rounding took from `offset`."""

    def affine_part(self, variable: Node) -> Any:
        """The sparse `[A, b]` of the term in `variable` and the offset."""
        slope = self.terms.get(variable, scipy.sparse.csr_array((len(self.offset), variable.size)))
        return scipy.sparse.hstack([slope, scipy.sparse.csr_array(self.offset[:, None])], format="csr")


def dense(matrix: Any) -> np.ndarray:
    if matrix.shape[0] * matrix.shape[1] > 2 * MOST_LANES:
        raise GiveUp("a matrix is too large")
    return matrix.toarray()


def product(left: Any, right: Any) -> Any:
    """A product of sparse matrices, through BLAS when they are mostly full."""
    work = float(np.diff(right.indptr)[left.indices].sum())
    if work > 1e7:
        return scipy.sparse.csr_array(dense(left) @ dense(right))
    return left @ right


def _checked_product(left: Any, right: Any) -> Any:
    """A product in which no small term was lost between large ones that cancel."""
    net = product(left, right)
    spread = abs(left.data).max(initial=1.0) / _least(left) * abs(right.data).max(initial=1.0) / _least(right)
    if spread * left.shape[1] * _LOST < 1 or np.diff(left.indptr).max(initial=0) < 3:
        return net
    gross = product(abs(left), abs(right))
    cancelled = gross.multiply(_CANCELLED * gross > abs(net))
    # A sum of reciprocals is about that of the smallest term.
    if (
        cancelled.nnz
        and (_LOST * cancelled.multiply(product(_reciprocals(left), _reciprocals(right))) > 1).nnz
    ):
        raise GiveUp("large terms cancel beside a small one")
    return net


def _reciprocals(matrix: Any) -> Any:
    values = np.where(matrix.data != 0, 1 / np.abs(matrix.data), 0.0)
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def scale_rows(weights: np.ndarray, matrix: Any) -> Any:
    values = matrix.data * np.repeat(weights, np.diff(matrix.indptr))
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _matrices(node: Node) -> list[tuple[Node, Any]]:
    """A linear node's arguments, each with the matrix that multiplies it: None for the identity."""
    if node.op == "add":
        return [(arg, None) for arg in node.args]
    if node.op == "linear":
        return [(node.args[0], node.data)]
    if node.op == "mul":
        return [
            (node.args[1], rows_matrix(node.args[0].data[:, None], np.arange(node.size)[:, None], node.size))
        ]
    starts = np.cumsum([0, *(arg.size for arg in node.args)])
    chooser = rows_matrix(np.ones((node.size, 1)), node.data[:, None], starts[-1])
    if len(node.args) == 1:
        return [(node.args[0], chooser)]
    return [
        (arg, chooser[:, start : start + arg.size]) for arg, start in zip(node.args, starts, strict=False)
    ]


def _accumulate(parts: list[Any]) -> Any:
    """Add up weights. Those that cancel to within rounding, such as `t * (1 / t) - 1`, become zero."""
    if len(parts) == 1:
        return parts[0]
    net, gross = sum(parts[1:], parts[0]), sum((abs(part) for part in parts[1:]), abs(parts[0]))
    kept = abs(net) > 4 * EPS * gross
    cancelled = gross - gross.multiply(kept)
    for part in parts if len(parts) > 2 and cancelled.nnz else ():
        if (NEGLIGIBLE * cancelled.multiply(part != 0) > abs(part)).nnz:
            raise GiveUp("large terms cancel beside a small one")
    return scipy.sparse.csr_array(net.multiply(kept))


def expand(
    root: Node, equal: Callable[[Node], Node | None], whole: Callable[[Node], bool], budget: Budget
) -> Sum:
    """Pass weights down through linear nodes, and through `equal(node)`, but not into `whole` ones."""
    pending = {root: [scipy.sparse.eye_array(root.size, format="csr")]}
    heap, offset, remainder = [(-root.index, root)], np.zeros(root.size), np.zeros(root.size)
    reached: dict[Node, list[Any]] = {}
    while heap:
        budget.spend(2)
        _, node = heapq.heappop(heap)
        parts = pending.pop(node)
        if node.is_const:
            offset, error = two_sum(offset, _accumulate(parts) @ node.data)
            remainder += np.nan_to_num(error)
            continue
        same = None if whole(node) else equal(node)
        if same is None and (whole(node) or not node.is_linear):
            reached.setdefault(node, []).extend(parts)
            continue
        weights = _accumulate(parts)
        for arg, matrix in [(same, None)] if same else _matrices(node):
            passed = weights if matrix is None else _checked_product(weights, matrix)
            if matrix is not None and _least(weights) * _least(matrix) < 1e-300 and arg.op != "input":
                raise GiveUp("a weight underflows")
            if passed.nnz:
                if arg not in pending:
                    heapq.heappush(heap, (-arg.index, arg))
                pending.setdefault(arg, []).append(passed)
    terms = {node: _accumulate(parts).copy() for node, parts in reached.items()}
    for matrix in terms.values():
        matrix.eliminate_zeros()
        matrix.sort_indices()
        if not np.isfinite(matrix.data).all():
            raise GiveUp("a weight overflows")
    offset, remainder = two_sum(offset, remainder)
    return Sum(offset, {node: matrix for node, matrix in terms.items() if matrix.nnz}, remainder)


def _least(matrix: Any) -> float:
    return float(np.abs(matrix.data[matrix.data != 0]).min(initial=1.0))


def row_maximum(matrix: Any, values: np.ndarray) -> np.ndarray:
    """For each row, the largest of `values` over the columns that it uses."""
    padded = np.append(values[matrix.indices], -np.inf)
    return np.where(np.diff(matrix.indptr) > 0, np.maximum.reduceat(padded, matrix.indptr[:-1]), -np.inf)


def _short(values: np.ndarray) -> bool:
    """Whether these are multiples of 2^-10 below 2^10, so that sums of their products are exact."""
    head = values[np.isfinite(values)] * 1024
    return bool(np.all((head == np.round(head)) & (np.abs(head) <= 2**20)))


def weighted_sum(matrices: Sequence[Any], parts: Sequence[Facts], offset: np.ndarray | None = None) -> Facts:
    """The facts of `offset + sum(matrix @ part)`."""
    matrices, parts = list(matrices), list(parts)
    if offset is not None:
        matrices.append(scipy.sparse.eye_array(len(offset), format="csr"))
        parts.append(fixed(offset))
    matrix = matrices[0] if len(matrices) == 1 else scipy.sparse.hstack(matrices, format="csr")
    # With a column for each term and another for its negative, every weight is positive.
    width = matrix.shape[1]
    columns = matrix.indices + width * (matrix.data < 0)
    weights = scipy.sparse.csr_array(
        (np.abs(matrix.data), columns, matrix.indptr), (matrix.shape[0], 2 * width)
    )
    signed = [*parts, *(-part for part in parts)]
    u = Facts(*(np.concatenate(column) for column in zip(*(part.values() for part in signed), strict=True)))

    def some(mask: np.ndarray) -> np.ndarray:
        return weights @ mask.astype(float) > 0 if mask.any() else np.zeros(matrix.shape[0], dtype=bool)

    count = np.diff(matrix.indptr)
    exact = _short(u.lo) and count.max(initial=0) < 2**12 and _short(matrix.data)
    up, down = ~some(u.lo < 0), ~some(u.hi > 0)
    ends = []
    for end, floor in ((u.lo, up), (-u.hi, down)):
        error = 0.0 if exact else (count + 2) * EPS * (weights @ np.abs(end)) + 1e-300
        ends.append(np.fmax(weights @ end - error, np.where(floor, 0.0, -np.inf)))
    exponents = (np.inf, -np.inf)
    if np.any(up | down):
        exponents = sum_exponents(up | down, row_maximum(weights, u.alpha), -row_maximum(weights, -u.beta))
    return conclude(
        ~some(~u.defined),
        Interval(ends[0], -ends[1]),
        some(u.above) | ((ends[0] == 0) & up & some(u.positive)),
        some(u.below) | ((ends[1] == 0) & down & some(u.negative)),
        ~some(~u.convex),
        ~some(~u.concave),
        *exponents,
        ~some(~u.constant),
    )

"""A vector of predictions for each of any kind of rows, on the host."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxreg.penalties import Terms
from jaxreg.problem.linear import Problem
from jaxreg.problem.softmax import Softmax, hessian_from_pairs
from jaxreg.problem.vector import VectorProblem, vector_terms
from jaxreg.rows import Block, HostRows, Rows, add, collect, thrifty
from jaxreg.rows.host import even_spans
from jaxreg.rows.matrix import Matrix
from jaxreg.rows.products import Frame
from jaxreg.runtime import using_xla
from jaxreg.tracing import compiled
from jaxreg.vector_losses import VectorLoss

_CELLS = 2**21


class Geometry(NamedTuple):
    metric: np.ndarray


@dataclass(frozen=True)
class VectorRows:
    """The columns of a problem with one prediction, whose targets are row numbers in `targets`.

    That way samples, subsets and changes of basis carry targets of any shape along.
    """

    linear: Problem
    targets: np.ndarray
    loss: VectorLoss

    @cached_property
    def source(self) -> tuple[Rows, Frame]:
        """A few rows are standardised once, rather than at every pass."""
        rows, frame, size = self.linear.rows, self.linear.frame, self.linear.size
        if not rows.plain or self.linear.n_rows * size > _CELLS // 2:
            return rows, frame
        block = collect(rows)
        most = max(len(block.y) // 2 + 1, 2**16 // (self.loss.size or 1))
        design = block._replace(x=np.asfortranarray(frame.design(block.x)))
        return HostRows(design, min(most, 8192)), Frame(np.zeros(size), np.ones(size), False, False)

    def predictions(self, block: Block, frame: Frame, rows: np.ndarray) -> np.ndarray:
        """A row of them for each row of parameters. The block and frame must be `prepared`."""
        coef = rows[:, frame.intercept :] / frame.scale
        linear = (
            np.ascontiguousarray((block.x @ coef.T).T) if isinstance(block.x, Matrix) else coef @ block.x.T
        )
        if frame.intercept:
            linear += (rows[:, 0] - coef @ frame.center)[:, None]
        return linear

    def transposed(self, block: Block, frame: Frame, values: np.ndarray) -> np.ndarray:
        """`values @ design`, weighted."""
        values = values if block.weight is None else values * block.weight
        if not frame.intercept:
            return values @ block.x / frame.scale
        totals = values.sum(axis=1, keepdims=True)
        return np.hstack([totals, (values @ block.x - totals * frame.center) / frame.scale])

    def terms(self, block: Block, frame: Frame, rows: np.ndarray) -> "Softmax | _Autodiff":
        predictions, y = self.predictions(block, frame, rows), self.targets[block.y.astype(np.intp)]
        return (
            Softmax.of(predictions, y)
            if self.loss.is_multinomial
            else _Autodiff.of(self.loss, predictions, y)
        )

    def reduce(self, block_fn: Any, merge: Any = add) -> Any:
        """One pass of `block_fn(block, frame)`, on blocks whose terms are small enough to hold."""
        (rows, frame), count = self.source, self.loss.size or 1
        most = max(2 * _CELLS // count, 256) if self.loss.is_multinomial else _part_rows(count)

        @thrifty
        def in_parts(block: Block) -> Any:
            block, near = frame.prepared(block)
            if len(block.y) <= most:
                return block_fn(block, near)
            parts = (block.take(np.arange(span.start, span.stop)) for span in even_spans(len(block.y), most))
            return reduce(merge, (block_fn(part, near) for part in parts))

        return rows.reduce(in_parts, merge=merge)

    def sums(self, rows: np.ndarray, hessian: bool, kept: dict[int, Any] | None = None) -> tuple[Any, ...]:
        """What `VectorProblem.sums` gives. Each block's curvatures stay in `kept`, under its first row."""

        def of_block(block: Block, frame: Frame) -> tuple[Any, ...]:
            terms, weights = self.terms(block, frame, rows), block.weights
            if kept is not None:
                kept[int(block.y[0])] = terms._replace(values=None, slopes=None)  # type: ignore[arg-type]
            squares = np.einsum("ki,ki->i", terms.slopes, terms.slopes)
            totals = np.array([terms.values, abs(terms.values), squares, terms.curvatures]) @ weights
            matrix = hessian_blocks(terms, block, frame) if hessian else 0.0
            return totals, self.transposed(block, frame, terms.slopes), matrix

        totals, gradient, matrix = (part / self.linear.weight for part in self.reduce(of_block))
        return totals, gradient, matrix.reshape(rows.size, rows.size) if hessian else None


@dataclass(frozen=True)
class HostVectorProblem(VectorProblem):
    """With the attributes of a `Problem` that the evaluators and recorders of the host's solvers read."""

    table: Any
    """`VectorRows`."""

    @classmethod
    def on(cls, linear: Problem, targets: np.ndarray, loss: VectorLoss) -> "HostVectorProblem":
        table, l2 = VectorRows(linear, targets, loss), linear.penalty.l2
        if linear.columns.full or linear.size <= 1000:
            ridge = np.diag(l2)
        else:
            from scipy.sparse import diags_array

            ridge = diags_array(l2)
        shiftable = loss.is_multinomial or cls.is_shiftable(
            lambda probes, y: _Autodiff.of(loss, probes.T, y).slopes.T, loss, targets, l2
        )
        gauge = 1.0 * (shiftable & ~linear.penalty.constrained)
        return cls(table, loss, ridge, linear.penalty, gauge, shiftable)

    @property
    def constrained(self) -> bool:
        return self.table.linear.constrained

    @cached_property
    def penalty(self) -> Terms:
        return super().penalty

    @cached_property
    def penalty_hessian(self) -> np.ndarray:
        return super().penalty_hessian

    @cached_property
    def columns(self) -> Geometry:
        return Geometry(self.spread(self.table.linear.columns.metric))

    def sums(self, rows: np.ndarray, hessian: bool) -> tuple[Any, ...]:
        return self.table.sums(rows, hessian)

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.evaluate(point, hessian=False).gradient

    def keeps_falling(self, point: np.ndarray, direction: np.ndarray) -> bool:
        """Whether some row that the direction moves still slopes its way, and none, however light, rises."""
        rows, moves = (vector.reshape(self.count, -1) for vector in (point, direction))

        def signs(block: Block, frame: Frame) -> np.ndarray:
            change, here = self.table.predictions(block, frame, moves), self.table.terms(block, frame, rows)
            # Where a row's slopes sum to zero, only its changes relative to each other count.
            relative = abs(here.slopes.sum(axis=0)) <= 1e-12 * abs(here.slopes).sum(axis=0)
            change = change - relative * np.take_along_axis(change, abs(here.slopes).argmax(axis=0)[None], 0)
            change[abs(change) < 1e-6 * abs(moves).max()] = 0
            rates, moved = here.slopes * change, abs(change).max(axis=0) > 1e-3 * abs(moves).max()
            falls = (rates.sum(axis=0) < -1e-6 * abs(rates).sum(axis=0)) & moved
            rises = self.table.terms(block, frame, rows + 10 * moves).values > here.values + 1 + abs(
                here.values
            )
            return np.array([falls.any(), rises.any()])

        falls, rises = self.table.reduce(signs, np.logical_or)
        return bool(falls and not rises)


class _Autodiff(NamedTuple):
    """The terms of a user's loss, laid out as those of `Softmax`."""

    values: np.ndarray
    slopes: np.ndarray
    hessians: np.ndarray

    @classmethod
    def of(cls, loss: VectorLoss, predictions: np.ndarray, y: np.ndarray) -> "_Autodiff":
        # Padded, so that a new row count compiles nothing.
        rows = np.minimum(np.arange(max(_part_rows(len(predictions)), len(y))), len(y) - 1)
        padded = loss, predictions.T[rows], y[rows]
        with using_xla():
            return cls(*(np.asarray(part)[: len(y)].T for part in compiled(vector_terms, *padded)(*padded)))

    @property
    def curvatures(self) -> np.ndarray:
        return abs(np.einsum("kki->ki", self.hessians)).mean(axis=0)


def hessian_blocks(terms: Softmax | _Autodiff, block: Block, frame: Frame) -> np.ndarray:
    """With the products of predictions `k` and `m` at `[k, :, m, :]`."""
    weights, count, size = block.weights, len(terms.slopes), frame.intercept + len(frame.scale)
    closed = isinstance(terms, Softmax)
    if isinstance(terms, Softmax) and not isinstance(block.x, Matrix):
        return hessian_from_pairs(terms.pair_products(frame.design(block.x), weights))
    blocks = np.empty((count, size, count, size))
    for k, m in zip(*np.triu_indices(count, closed), strict=True):
        own = (
            terms.counts * terms.chances[k] * terms.chances[m]
            if isinstance(terms, Softmax)
            else terms.hessians[k, m]
        )
        blocks[k, :, m] = blocks[m, :, k] = frame.gram(block.x, own * weights)
    return hessian_from_pairs(blocks) if closed else blocks


def _part_rows(count: int) -> int:
    return int(np.clip(_CELLS // count**2, 16, 4096))

"""The objective of a linear model, in standard coordinates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.losses import Loss
from jaxreg.penalties import Penalty, Terms, terms
from jaxreg.problem.columns import Columns
from jaxreg.problem.derivatives import off_kinks, row_slopes, row_terms
from jaxreg.rows import Block, HostRows, Rows, collect, portable
from jaxreg.rows.products import Designed, Frame

_CACHED_CELLS = 2**19
Kept = dict[int, np.ndarray]
"""Where a pass on the host leaves each block's weighted curvatures, under the position of its first row."""


class Evaluation(NamedTuple):
    """An objective at one point, with the sizes that make tests on it free of units."""

    value: Array
    """The whole objective."""
    gradient: Array
    """Of all but the l1 term; likewise the Hessian."""
    hessian: Array
    """None where it was not asked for."""
    slope: Array
    """The root mean square of the rows' slopes."""
    curvature: Array
    """The mean size of the rows' curvatures."""
    size: Array
    """How large the numbers are that add up to a prediction."""
    rounding: Array
    """How far rounding may have moved the value."""
    slack: Array
    """For secant derivatives, their duality gap; otherwise zero."""


@dataclass(frozen=True)
class Problem:
    """`weighted mean of loss(prediction, y) + penalty`, over points in the columns' frame."""

    rows: Rows
    columns: Columns
    loss: Loss
    penalty: Terms
    constrained: bool
    """Whether any parameter has an l1 term or a bound."""
    n_rows: int
    weight: Array
    """The count and total weight of `rows`, which may be a sample of the rows that `columns` describes."""

    @classmethod
    def of(
        cls, columns: Columns, loss: Loss, penalty: Penalty | None = None, bounds: Any = None
    ) -> "Problem":
        """The problem with a penalty and bounds in the user's units."""
        xp, deviations = namespace(columns.deviations), columns.deviations
        if columns.intercept:
            deviations = xp.where(columns.spreads > columns.noise, deviations, 1)
        user = terms(penalty, bounds, deviations, columns.intercept)
        traced = bounds is not None or (penalty is not None and penalty.l1 is not None)
        return cls.with_terms(columns, loss, user, traced)

    @classmethod
    def with_terms(cls, columns: Columns, loss: Loss, user: Terms, may_constrain: bool = True) -> "Problem":
        """The problem with terms in the units of the columns as they are stored."""
        xp, scale = namespace(user.l1), columns.frame.padded(columns.frame.scale)
        constrained = may_constrain and (xp is not np or bool(user.constrained.any()))
        return cls(
            columns.rows, columns, loss, user.rescaled(scale), constrained, columns.n_rows, columns.weight
        )

    @property
    def frame(self) -> Frame:
        return self.columns.frame

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self.penalty.l1)

    @property
    def is_small(self) -> bool:
        """Whether the rows are few enough to copy, and to take exact Newton steps on from the start."""
        return isinstance(self.rows, HostRows) and self.rows.n_rows * self.size <= _CACHED_CELLS

    @property
    def at_hand(self) -> "Problem":
        """The problem on a stream's sample, which costs no pass; otherwise itself."""
        if (block := self.rows.sample) is None:
            return self
        return replace(self, rows=HostRows(block), n_rows=len(block.y), weight=block.weights.sum())

    @property
    def user_terms(self) -> Terms:
        """The penalty and bounds in the units of the columns as they are stored."""
        return self.penalty.rescaled(1 / self.frame.padded(self.frame.scale))

    def magnitude(self, point: Array) -> Array:
        """How large the numbers are that add up to a prediction at `point`."""
        xp = namespace(point)
        return xp.sqrt(point @ point + self.columns.survey.offset_squares / self.columns.weight)

    def evaluate(
        self, point: Array, width: Array | None = None, hessian: bool = True, kept: Kept | None = None
    ) -> Evaluation:
        """One pass over the rows. With a `width`, the derivatives are secants of that half-width."""
        (rows, frame), size = self._source, self.magnitude(point)
        sums, gradient, matrix = rows.reduce(_block_sums, frame, self.loss, point, size, width, hessian, kept)
        value, bulk, squares, curvature, slack = sums / self.weight
        slope, matrix = squares**0.5, matrix / self.weight if hessian else None
        rounding = 8 * epsilon(point) * (bulk + slope * size)
        bare = Evaluation(value, gradient / self.weight, matrix, slope, curvature, size, rounding, slack)
        return self.penalised(point, bare)

    def gradient(self, point: Array) -> Array:
        """`evaluate(point).gradient` alone, which for most losses is much cheaper."""
        rows, frame = self._source
        total = rows.reduce(_block_gradient, frame, self.loss, point, self.magnitude(point))
        return total / self.weight + self.penalty.l2 * point

    def penalised(self, point: Array, bare: Evaluation) -> Evaluation:
        """An evaluation of the loss alone, with the penalty added."""
        if self._is_unpenalised:
            return bare
        xp, charge = namespace(point), self.penalty.value(point)
        return bare._replace(
            value=bare.value + charge,
            gradient=bare.gradient + self.penalty.l2 * point,
            hessian=None if bare.hessian is None else bare.hessian + xp.diag(self.penalty.l2),
            rounding=bare.rounding + 8 * epsilon(point) * charge,
        )

    @cached_property
    def _is_unpenalised(self) -> bool:
        return namespace(self.penalty.l1) is np and not (self.penalty.l1.any() or self.penalty.l2.any())

    @cached_property
    def _source(self) -> tuple[Rows, Any]:
        """The rows and their products. A few rows are standardised once, rather than at every pass."""
        if not self.is_small:
            return self.rows, self.frame
        block = collect(self.rows)
        return HostRows(
            block._replace(x=self.frame.design(np.asfortranarray(block.x))), len(block.y)
        ), Designed()


@portable
def _block_sums(
    block: Block,
    frame: Frame,
    loss: Loss,
    point: Array,
    size: Array,
    width: Array | None,
    hessian: bool,
    kept: Kept | None,
) -> tuple[Array, Array, Array | None]:
    block, frame = frame.prepared(block)
    predictions = _predictions(block, frame, loss, point, size)
    values, slopes, curvatures, *slack = row_terms(loss, predictions, block.y, width)
    pulls = slopes
    if (weights := block.weight) is not None:
        values, pulls, curvatures, *slack = (part * weights for part in (values, slopes, curvatures, *slack))
    sums = [values.sum(), abs(values).sum(), pulls @ slopes, abs(curvatures).sum(), sum(map(np.sum, slack))]
    if kept is not None:
        kept[int(block.position(0))] = curvatures
    matrix = frame.gram(block.x, curvatures) if hessian else None
    return namespace(point).asarray(sums), frame.transposed(block.x, pulls), matrix


@portable
def _block_gradient(block: Block, frame: Frame, loss: Loss, point: Array, size: Array) -> Array:
    block, frame = frame.prepared(block)
    slopes = row_slopes(loss, _predictions(block, frame, loss, point, size), block.y)
    return frame.transposed(block.x, slopes if block.weight is None else slopes * block.weight)


def _predictions(block: Block, frame: Frame, loss: Loss, point: Array, size: Array) -> Array:
    predictions = frame.predict(block, point)
    return off_kinks(predictions, size) if loss.is_custom else predictions

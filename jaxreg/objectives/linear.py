"""The objective of a linear model, with one predictor or several, in standardised coordinates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.design.columns import Columns
from jaxreg.design.products import Design, ExplicitDesign
from jaxreg.design.reparam import Chain, PerPredictor, Reparam
from jaxreg.design.standardization import Standardization
from jaxreg.losses.base import Loss
from jaxreg.losses.derivatives import off_kinks
from jaxreg.losses.hessians import gram_of
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives.base import Evaluation
from jaxreg.penalties.arguments import as_penalty, regularizer_of
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.coefficients import Coefficients, Naming
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, HostRows, Rows, collect, traceable
from jaxreg.rows.base import OneBlock
from jaxreg.rows.host import MAX_ROWS, ShortBlocks

_CACHED_CELLS = 2**19  # A design of up to this size stays in the processor's cache.
ROUNDING_UNITS = 8
"""How many rounding errors a sum or a prediction is taken to hold."""
Curvatures = dict[int, Any]
"""Where a pass on the host leaves each block's weighted curvatures, under the position of its first row."""


class Parent(NamedTuple):
    """The problem that another one restates, and the change of coordinates that leads out to it."""

    problem: "LinearProblem"
    reparam: Reparam


@dataclass(frozen=True)
class LinearProblem:
    """`weighted mean of loss(predictions, y) + penalty(point)`.

    A point holds each predictor's parameters in turn, in the coordinates of `scaling`.
    """

    rows: Rows
    columns: Columns
    loss: Loss
    penalty: Regularizer
    constrained: bool
    """Whether any parameter has a nonsmooth term or a bound."""
    n_rows: int
    weight: Scalar
    """The count and total weight of `rows`, which may be a sample of the rows that `columns` describes."""
    parent: Parent | None = None
    has_minimum: bool = False
    """Whether an earlier fit has shown that it has one."""

    @classmethod
    def of(
        cls,
        columns: Columns,
        loss: Loss,
        penalty: Penalty | None = None,
        bounds: Any = None,
        naming: Naming | None = None,
    ) -> "LinearProblem":
        """The problem with a penalty and bounds as a user gives them."""
        coefficients = Coefficients.of(columns.penalty_scales, columns.intercept, naming)
        regularizer = regularizer_of(penalty, bounds, coefficients)
        may_constrain = bounds is not None or not as_penalty(penalty).is_quadratic
        return cls.with_penalty(columns, loss, regularizer, may_constrain)

    @classmethod
    def with_penalty(
        cls, columns: Columns, loss: Loss, user: Regularizer, may_constrain: bool = True
    ) -> "LinearProblem":
        """The problem with this penalty on each predictor, in the units of the columns as they are stored."""
        if loss.has_layout:
            raise ValueError(
                f"This needs predictors that all have the same columns, and {loss} loss has not."
            )
        is_traced = namespace(user.low) is not np
        constrained = may_constrain and (is_traced or bool(user.constrained.any()))
        penalty, rows = user.rescaled(columns.scaling.padded(columns.scaling.scale)), columns.rows
        if isinstance(loss, VectorLoss):
            penalty = penalty.tiled(loss.n_predictors)
            if not is_traced and (rows.sparse or loss.rows_per_block < min(columns.n_rows, MAX_ROWS)):
                rows = ShortBlocks(rows, loss.rows_per_block)
        return cls(rows, columns, loss, penalty, constrained, columns.n_rows, columns.weight)

    def reparameterized(
        self, reparam: Reparam, rows: Rows, penalty: Regularizer, full: bool = True
    ) -> "LinearProblem":
        """The same objective on other columns, standardised anew.

        `reparam` takes the parameters of those `rows` to one predictor's here. `penalty` is on the former.
        """
        inner = LinearProblem.with_penalty(Columns(rows, self.scaling.intercept, full), self.loss, penalty)
        parent = Parent(self, self.per_predictor(Chain(reparam, inner.scaling)))
        return replace(inner, parent=parent, has_minimum=self.has_minimum)

    @property
    def outermost(self) -> "LinearProblem":
        """The problem as it was first stated."""
        return self if self.parent is None else self.parent.problem.outermost

    def to_outermost(self, points: np.ndarray) -> np.ndarray:
        if self.parent is None:
            return points
        return self.parent.problem.to_outermost(self.parent.reparam.to_outer(points))

    @property
    def scaling(self) -> Standardization:
        """From one predictor's part of a point to the user's parameters."""
        return self.columns.scaling

    def per_predictor(self, reparam: Reparam) -> Reparam:
        """A change of one predictor's coordinates, applied to whole points."""
        return PerPredictor(reparam, self.loss.n_predictors) if self.loss.is_vector else reparam

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.penalty.size

    @property
    def width(self) -> int:
        """The number of parameters of one predictor."""
        return self.size // self.loss.n_predictors

    @property
    def places(self) -> np.ndarray:
        """Each parameter's place among those of one predictor."""
        return np.arange(self.size) % self.width

    @property
    def rank(self) -> int:
        """The number of independent columns, the intercept included."""
        return self.columns.rank

    @property
    def spreads(self) -> Array:
        """The root mean square of the standardised column of each of one predictor's coefficients."""
        return self.columns.spreads

    @property
    def noise(self) -> Array:
        """How well each of those columns is known."""
        return self.columns.noise

    def in_union(self, directions: np.ndarray) -> np.ndarray:
        """Columns that are changes of a point, by predictor and standardised parameter of `columns`."""
        return directions.reshape(self.loss.n_predictors, self.width, -1)

    def shaped(self, points: Array) -> Array:
        """Under a vector loss, with an axis for the predictors before the last."""
        if not self.loss.is_vector:
            return points
        return points.reshape(*points.shape[:-1], self.loss.n_predictors, self.width)

    def block_diagonal(self, matrix: Array) -> Array:
        """The matrix that acts on each predictor's parameters as this one does."""
        if not self.loss.is_vector:
            return matrix
        xp = namespace(matrix)
        return xp.kron(xp.eye(self.loss.n_predictors, dtype=matrix.dtype), matrix)

    @cached_property
    def metric(self) -> Array:
        """`step' metric step` is the mean squared change in the predictions."""
        return self.block_diagonal(self.columns.metric)

    @property
    def response_spread(self) -> Scalar:
        return self.columns.response_spread

    @property
    def units(self) -> np.ndarray:
        """The diagonal of `metric`, which needs no Gram matrix."""
        units = self.scaling.padded(self.columns.spreads**2)
        return namespace(units).tile(units, self.loss.n_predictors) if self.loss.is_vector else units

    @property
    def predictor_penalty(self) -> Regularizer:
        """The penalty on one predictor's parameters."""
        return self.penalty.take(slice(self.width)) if self.loss.is_vector else self.penalty

    @cached_property
    def column_penalty(self) -> Regularizer:
        """The same without the intercept: an entry for each column."""
        return self.penalty.take(slice(int(self.scaling.intercept), self.width))

    @property
    def user_penalty(self) -> Regularizer:
        """The penalty on one predictor, in the units of the columns as they are stored."""
        return self.predictor_penalty.rescaled(1 / self.scaling.padded(self.scaling.scale))

    @property
    def is_small(self) -> bool:
        """Whether the rows are few enough to copy, and to take exact Newton steps on from the start."""
        return isinstance(self.rows, HostRows) and self.rows.n_rows * self.width <= _CACHED_CELLS

    @property
    def at_hand(self) -> "LinearProblem":
        """The problem on a stream's sample, which costs no pass; otherwise itself."""
        if (block := self.rows.sample) is None:
            return self
        return replace(self, rows=HostRows(block), n_rows=len(block.y), weight=block.weights.sum())

    def predict(self, block: Block, point: Array) -> Array:
        """A block's linear predictions, offset included."""
        return self.scaling.predict(block, self.shaped(point))

    def row_sizes(self, slopes: np.ndarray, curvatures: Any) -> tuple[np.ndarray, np.ndarray]:
        """How steep and how curved each row's loss is, in the units of an `Evaluation`."""
        return row_sizes(slopes), abs(curvatures)

    def changes(self, block: Block, step: Array) -> Array:
        """How a step moves a block's predictions."""
        return self.scaling.design(block.x).matvec(self.shaped(step))

    @property
    def offset_size(self) -> Scalar:
        """The root mean square of the offsets."""
        return (self.columns.statistics.offset_squares / self.columns.weight) ** 0.5

    def magnitude(self, point: Array) -> Scalar:
        """How large the numbers are that add up to a prediction at `point`."""
        terms = point * (self.units > 0)  # A constant column is centred to zero, whatever its coefficient.
        return namespace(point).sqrt(terms @ terms + self.offset_size**2)

    def evaluate(
        self, point: Array, width: Scalar | None = None, hessian: bool = True, kept: Curvatures | None = None
    ) -> Evaluation:
        """One pass over the rows. With a `width`, the derivatives are secants of that half-width."""
        size = self.magnitude(point)
        sums, gradient, matrix = self._row_sums(point, size, width, hessian, kept)
        matrix = None if matrix is None else matrix / self.weight
        bare = evaluation_from_means(sums / self.weight, gradient.ravel() / self.weight, matrix, size)
        return self.penalized(point, bare)

    def _row_sums(
        self, point: Array, size: Scalar, width: Scalar | None, hessian: bool, kept: Curvatures | None
    ) -> tuple[Array, Array, Array | None]:
        rows, scaling = self.source
        return rows.reduce(_block_sums, scaling, self.loss, self.shaped(point), size, width, hessian, kept)

    def gradient(self, point: Array) -> Array:
        """`evaluate(point).gradient` alone, which for most losses is much cheaper."""
        rows, scaling = self.source
        total = rows.reduce(_block_gradient, scaling, self.loss, self.shaped(point), self.magnitude(point))
        return total.ravel() / self.weight + self.quadratic_times(point)

    def penalized(self, point: Array, bare: Evaluation) -> Evaluation:
        """An evaluation of the loss alone, with the penalty added."""
        if self._is_unpenalized:
            return bare
        gradient = self.quadratic_times(point)
        added = self.penalty.nonsmooth_value(point) + gradient @ point / 2
        # A softmax's value such as log(1 + tiny) is rounded as the 1 is.
        rounded = added + 1 if isinstance(self.loss, VectorLoss) and self.loss.is_multinomial else added
        return bare._replace(
            value=bare.value + added,
            gradient=bare.gradient + gradient,
            hessian=None if bare.hessian is None else bare.hessian + self.quadratic_hessian(),
            rounding=bare.rounding + ROUNDING_UNITS * epsilon(point) * rounded,
        )

    @cached_property
    def gauge(self) -> Array | None:
        """1 for each of a predictor's parameters that may change alike in all predictors at no cost.

        The objective gains the square of each such parameter's sum, which picks the minimum where that is 0.
        """
        if not isinstance(self.loss, VectorLoss):
            return None
        penalty = self.predictor_penalty
        return (self.loss.is_shift_invariant & ~penalty.constrained).astype(penalty.low.dtype)

    def quadratic_times(self, vector: Array) -> Array:
        """`quadratic_hessian() @ vector`. At a point, it is the gradient of those terms."""
        product = self.penalty.curvature * vector
        if self.gauge is None:
            return product
        means = self.shaped(vector).mean(axis=0) * self.gauge
        return product + namespace(vector).tile(means, self.loss.n_predictors)

    def quadratic_hessian(self) -> Array:
        """The Hessian of the penalty's quadratic part, and of the gauge."""
        xp, count = namespace(self.penalty.low), self.loss.n_predictors
        hessian = xp.diag(self.penalty.curvature)
        if self.gauge is None:
            return hessian
        return hessian + xp.tile(xp.diag(self.gauge / count), (count, count))

    @cached_property
    def _is_unpenalized(self) -> bool:
        is_known = namespace(self.penalty.low) is np and not self.loss.is_vector
        return is_known and not self.penalty.penalized.any()

    @cached_property
    def source(self) -> tuple[Rows, Any]:
        """Rows, and what makes their `Design`. A few rows are standardised once, not at each pass."""
        if not self.is_small:
            return self.rows, self.scaling
        block = collect(self.rows)
        matrix = self.scaling.matrix(np.asfortranarray(block.x))
        return OneBlock(block._replace(x=matrix)), _Unscaled


class _Unscaled:
    """In place of a `Standardization`, for columns that are the design matrix already."""

    design = ExplicitDesign


def evaluation_from_means(means: Array, gradient: Array, hessian: Array | None, size: Scalar) -> Evaluation:
    """From the rows' mean value, absolute value, squared slope and absolute curvature, and any slack."""
    value, absolute_value, squared_slope, curvature, *slack = means
    xp = namespace(means)
    slope = xp.sqrt(squared_slope)
    rounding = ROUNDING_UNITS * epsilon(means) * (absolute_value + slope * size)
    gap = slack[0] if slack else xp.zeros_like(slope)
    return Evaluation(value, gradient, hessian, slope, curvature, size, rounding, gap)


@traceable
def _block_sums(
    block: Block,
    scaling: Standardization,
    loss: Loss,
    point: Array,
    size: Scalar,
    width: Scalar | None,
    hessian: bool,
    kept: Curvatures | None,
) -> tuple[Array, Array, Array | None]:
    xp, design = namespace(point), scaling.design(block.x)
    predictions = _predictions(block, design, loss, point, size)
    values, slopes, curvatures, *slack = loss.derivatives(predictions, block.y, width)
    scores = slopes
    if block.weight is not None:
        values, curvatures, *slack = (part * block.weight for part in (values, curvatures, *slack))
        scores = _weighted(slopes, block.weight)
    sums = [
        values.sum(),
        abs(values).sum(),
        xp.vdot(scores, slopes),
        abs(curvatures).sum(),
        sum(map(np.sum, slack)),
    ]
    if kept is not None:
        kept[int(block.position(0))] = curvatures
    matrix = gram_of(design, curvatures) if hessian else None
    return xp.asarray(sums), design.rmatvec(scores), matrix


@traceable
def _block_gradient(block: Block, scaling: Standardization, loss: Loss, point: Array, size: Scalar) -> Array:
    design = scaling.design(block.x)
    slopes = loss.slopes_at(_predictions(block, design, loss, point, size), block.y)
    return design.rmatvec(slopes if block.weight is None else _weighted(slopes, block.weight))


def _predictions(block: Block, design: Design, loss: Loss, point: Array, size: Scalar) -> Array:
    predictions = block.plus_offset(design.matvec(point))
    return off_kinks(predictions, size) if loss.is_custom else predictions


def _weighted(slopes: Array, weights: Array) -> Array:
    return slopes * (weights if slopes.ndim == 1 else weights[None])


def row_sizes(slopes: np.ndarray) -> np.ndarray:
    """The length of each row's slope or change, for one predictor or several."""
    return abs(slopes) if slopes.ndim == 1 else np.linalg.norm(slopes, axis=0)

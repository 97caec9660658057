"""The objective of a linear model whose predictors each have a subset of the columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.backend import Array, Scalar
from jaxreg.design.columns import Columns
from jaxreg.design.layout import PredictorLayout, spans_of
from jaxreg.design.ragged import RaggedScaling, own_columns, with_offset
from jaxreg.design.reparam import Basis, Chain, Reparam
from jaxreg.losses import Loss, squared
from jaxreg.losses.predictors import BLOCK_CELLS, VectorLoss
from jaxreg.objectives.linear import Curvatures, LinearProblem, Parent
from jaxreg.objectives.ragged_naming import RaggedNaming
from jaxreg.penalties.arguments import as_penalty, regularizer_of
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.coefficients import Coefficients, Naming, Positions
from jaxreg.penalties.l1_l2 import ridge_regularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, Rows, sparse_safe
from jaxreg.rows.host import ShortBlocks

_CACHED_ROWS = 16384  # The derivatives of so many stay in the processor's cache.


@dataclass(frozen=True)
class RaggedProblem(LinearProblem):
    """Its `columns` are the union's. Points and the user's parameters are flat, as its loss's layout says.

    To a solver it is like a problem of one predictor: `scaling` and the penalty act on whole points.
    """

    loss: VectorLoss
    own_columns: Mapping[int, Columns] = field(kw_only=True)
    """For each predictor that has any."""

    @classmethod
    def of(
        cls,
        columns: Columns,
        loss: Any,
        penalty: Penalty | None = None,
        bounds: Any = None,
        naming: Naming | None = None,
    ) -> "RaggedProblem":
        """With a penalty and bounds on all predictors' coefficients as one vector."""
        layout, own = loss.layout, _own_columns(columns, loss.layout)
        coefficients = Coefficients(
            np.concatenate([np.zeros(0), *(part.penalty_scales for part in own.values())]),
            int(np.sum(~layout.is_coef)),
            RaggedNaming(layout, naming or Positions(layout.n_columns)),
        )
        # A penalty has all the intercepts first.
        order = np.argsort(np.argsort(layout.is_coef, kind="stable"))
        user = regularizer_of(penalty, bounds, coefficients).take(order)
        may_constrain = bounds is not None or not as_penalty(penalty).is_quadratic
        return cls.with_penalty(columns, loss, user, may_constrain)

    @classmethod
    def with_penalty(
        cls, columns: Columns, loss: Any, user: Regularizer, may_constrain: bool = True
    ) -> "RaggedProblem":
        """With this penalty on all the user's parameters."""
        own = _own_columns(columns, loss.layout)
        scaling = RaggedScaling(loss.layout, {k: part.scaling for k, part in own.items()}, loss.units)
        # The Hessian between two predictors takes a dense copy of the narrower one's columns.
        copied = max(sorted(predictor.size for predictor in loss.layout.predictors)[:-1], default=1)
        most = min(_CACHED_ROWS, loss.rows_per_block, BLOCK_CELLS // max(copied, 1))
        return cls(
            ShortBlocks(columns.rows, most),
            columns,
            loss,
            user.rescaled(scaling.scale),
            may_constrain and bool(user.constrained.any()),
            columns.n_rows,
            columns.weight,
            own_columns=own,
        )

    def on_bases(self, bases: Mapping[int, tuple[Basis, np.ndarray]]) -> "RaggedProblem":
        """On other columns for each of the `parts`, given as a basis and the l2 strengths in it."""
        layout, units = self.layout, self.scaling.units
        widths = [len(bases[k][1]) if k in bases else 0 for k in range(len(layout.predictors))]
        predictors = tuple(
            own._replace(columns=tuple(range(span.start, span.stop)))
            for own, span in zip(layout.predictors, spans_of(widths), strict=True)
        )
        new = replace(layout, predictors=predictors, n_columns=sum(widths))

        def in_bases(block: Block) -> Block:
            x = [
                self.own_columns[k].scaling.standardized(own_columns(block.x, layout, k)) @ basis.vectors
                for k, (basis, _) in bases.items()
            ]
            return block._replace(x=np.hstack(x))

        vectors, duals = np.zeros((2, layout.size, new.size))
        vectors[~layout.is_coef, ~new.is_coef] = duals[~layout.is_coef, ~new.is_coef] = 1
        ridge = np.zeros(new.size)
        for k, (basis, strengths) in bases.items():
            cells = np.ix_(layout.coefs_of(k), new.coefs_of(k))
            vectors[cells], duals[cells], ridge[new.coefs_of(k)] = basis.vectors, basis.duals, strengths
        own_units = units[new.owners]
        columns = Columns(self.rows.map(in_bases, new.n_columns), intercept=True)
        inner = self.with_penalty(
            columns, replace(self.loss, layout=new), ridge_regularizer(ridge / own_units**2)
        )
        reparam = Chain(Basis(vectors / own_units, duals * own_units, False), inner.scaling)
        return replace(inner, parent=Parent(self, reparam), has_minimum=self.has_minimum)

    def without_columns(self) -> "RaggedProblem":
        """The constant model."""
        predictors = tuple(own._replace(columns=()) for own in self.layout.predictors)
        layout = replace(self.layout, predictors=predictors, n_columns=0)
        no_penalty = ridge_regularizer(np.zeros(layout.size))
        return self.with_penalty(
            self.columns.subset(np.arange(0)), replace(self.loss, layout=layout), no_penalty
        )

    def in_units(self, units: np.ndarray) -> "RaggedProblem":
        """The same objective, with other units for the predictors."""
        ratios = (self.scaling.units / units)[self.layout.owners]
        return replace(self, loss=replace(self.loss, units=units), penalty=self.penalty.rescaled(ratios))

    @property
    def layout(self) -> PredictorLayout:
        assert self.loss.layout is not None
        return self.loss.layout

    @cached_property
    def scaling(self) -> RaggedScaling:  # type: ignore[override]
        parts = {k: part.scaling for k, part in self.own_columns.items()}
        return RaggedScaling(self.layout, parts, np.asarray(self.loss.units))

    @cached_property
    def parts(self) -> dict[int, LinearProblem]:
        """For each predictor with columns, those and their penalty as a problem of one predictor.

        An anchored predictor has an intercept here: see `without_anchor`.
        """
        parts, layout = {}, self.layout
        for k, columns in self.own_columns.items():
            places = np.flatnonzero(layout.owners == k)
            if layout.is_anchored and k == 0:
                places = np.append(np.argmin(layout.is_coef), places)
            penalty = self.penalty.take(places)
            is_constrained = self.constrained and bool(penalty.constrained.any())
            parts[k] = LinearProblem(
                columns.rows, columns, squared, penalty, is_constrained, columns.n_rows, columns.weight
            )
        return parts

    def without_anchor(self, k: int) -> slice:
        """Which parameters of one of the `parts` are in a point."""
        return slice(int(self.layout.is_anchored and k == 0), None)

    def part_of(self, point: np.ndarray, k: int) -> np.ndarray:
        """The point of one of the `parts`."""
        return np.append(np.zeros(self.without_anchor(k).start), point[self.layout.spans[k]])

    def joined(self, values: Mapping[int, np.ndarray], shared: Any) -> np.ndarray:
        """An entry for each parameter: from these for the `parts`, and `shared` for the others."""
        whole = np.full(self.size, shared)
        for k, own in values.items():
            whole[self.layout.spans[k]] = own[self.without_anchor(k)]
        return whole

    @cached_property
    def union(self) -> LinearProblem:
        if list(self.own_columns.values()) == [self.columns]:
            return next(iter(self.parts.values()))
        return LinearProblem.with_penalty(
            self.columns, squared, ridge_regularizer(np.zeros(1 + self.layout.n_columns))
        )

    @property
    def places(self) -> np.ndarray:
        return self.layout.places

    @property
    def rank(self) -> int:
        dependent = (part.rows.n_columns + part.intercept - part.rank for part in self.own_columns.values())
        return self.size - sum(dependent)

    @property
    def width(self) -> int:
        return self.size

    def per_predictor(self, reparam: Reparam) -> Reparam:
        return reparam

    def shaped(self, points: Array) -> Array:
        return points

    @property
    def spreads(self) -> Array:
        return np.sqrt(self.units)

    @property
    def noise(self) -> Array:
        return self.joined({k: own.scaling.padded(own.noise, 0) for k, own in self.own_columns.items()}, 0.0)

    def in_union(self, directions: np.ndarray) -> np.ndarray:
        layout, union = self.layout, self.columns.scaling
        tables = np.zeros((len(layout.predictors), 1 + layout.n_columns, directions.shape[1]))
        tables[layout.owners, layout.places] = directions
        for k, columns in self.own_columns.items():
            if not columns.intercept:
                # Its columns are not centred, and so have other scales than the union's.
                among = np.array(layout.predictors[k].columns)
                coef = tables[k, 1 + among] / columns.scaling.scale[:, None]
                tables[k, 0] = union.center[among] @ coef
                tables[k, 1 + among] = coef * union.scale[among, None]
        return tables * self.scaling.units[:, None, None]

    @cached_property
    def metric(self) -> Array:
        metric = np.eye(self.size)
        for k, columns in self.own_columns.items():
            span, own = self.layout.spans[k], self.without_anchor(k)
            metric[span, span] = columns.metric[own, own]
        return metric

    @property
    def response_spread(self) -> Scalar:
        return 1.0

    @property
    def units(self) -> np.ndarray:
        return self.metric.diagonal()

    @property
    def predictor_penalty(self) -> Regularizer:
        return self.penalty

    @property
    def column_penalty(self) -> Regularizer:
        return self.penalty

    @property
    def user_penalty(self) -> Regularizer:
        return self.penalty.rescaled(1 / self.scaling.scale)

    @property
    def is_small(self) -> bool:
        return False

    @property
    def gauge(self) -> None:
        return None

    @property
    def offset_size(self) -> Scalar:
        return super().offset_size / self.scaling.units[0]

    def row_sizes(self, slopes: np.ndarray, curvatures: Any) -> tuple[np.ndarray, np.ndarray]:
        squared_units = self.scaling.units**2
        return np.sqrt(squared_units @ slopes**2), squared_units @ curvatures.diagonal() / len(slopes)

    def gradient(self, point: Array) -> Array:
        return self.evaluate(point, hessian=False).gradient

    def _row_sums(
        self, point: Array, size: Scalar, width: Scalar | None, hessian: bool, kept: Curvatures | None
    ) -> tuple[Array, Array, Array | None]:
        return self.rows.reduce(_block_sums, self.scaling, self.loss, point, hessian)


def problem_class(loss: Loss) -> type[LinearProblem]:
    return RaggedProblem if loss.has_layout else LinearProblem


@sparse_safe
def _block_sums(
    block: Block, scaling: RaggedScaling, loss: VectorLoss, point: np.ndarray, hessian: bool
) -> tuple[Array, Array, Array | None]:
    """Slopes and curvatures are summed up in the predictors' units."""
    design, squared_units = scaling.design(block.x), scaling.units**2
    values, slopes, curvatures = loss.derivatives(with_offset(block, design.matvec(point)), block.y)
    scores = slopes
    if block.weight is not None:
        values, scores, curvatures = (part * block.weight for part in (values, slopes, curvatures))
    squares = np.vecdot(scores, slopes) @ squared_units
    curvature = curvatures.diagonal().sum(axis=1) @ squared_units / len(slopes)
    sums = np.array([values.sum(), abs(values).sum(), squares, curvature, 0])
    return sums, design.rmatvec(scores), design.gram(curvatures) if hessian else None


def _own_columns(union: Columns, layout: PredictorLayout) -> dict[int, Columns]:
    """They come from the union's sums, without a pass."""

    def of(k: int) -> Columns:
        among = layout.predictors[k].columns
        if among == tuple(range(layout.n_columns)) and layout.is_centered(k):
            return union
        pick = sparse_safe(lambda block: block._replace(x=own_columns(block.x, layout, k)))
        rows: Rows = union.rows.map(pick, len(among))
        statistics = union.statistics._replace(moments=union.statistics.moments.subset(np.array(among)))
        return Columns(rows, layout.is_centered(k), True, statistics)

    return {k: of(k) for k, predictor in enumerate(layout.predictors) if predictor.columns}

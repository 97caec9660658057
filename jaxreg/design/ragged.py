"""The products and the standardisation of several predictors that each have columns of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jaxreg.design.layout import PredictorLayout, by_predictor, spans_of
from jaxreg.design.products import Design
from jaxreg.design.standardization import Standardization
from jaxreg.rows.base import Block, Rows, sparse_safe


class RowMatrices(Protocol):
    """A symmetric matrix over the predictors for each row of data, such as its Hessian."""

    def row(self, k: int, /) -> np.ndarray:
        """The matrices' row `k`, by predictor and row of data."""

    def total(self) -> np.ndarray:
        """The matrices' sum."""


class WithoutIntercept(NamedTuple):
    """A design less its first column."""

    design: Design

    def matvec(self, point: np.ndarray) -> np.ndarray:
        return self.design.matvec(np.insert(point, 0, 0, axis=-1))

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        return self.design.rmatvec(values)[..., 1:]

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return self.design.gram(weights)[1:, 1:]

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        return self.design.gram_diagonal(weights)[1:]


class RaggedDesign:
    """One block's design for each predictor. A product costs only the columns that take part in it."""

    def __init__(
        self, designs: Mapping[int, Design], sizes: Sequence[int], units: np.ndarray, n_rows: int
    ) -> None:
        """`designs` are of the predictors that have columns. `units` multiply the predictions."""
        self.designs, self.sizes, self.units, self.n_rows = designs, sizes, units, n_rows
        self.spans = spans_of(sizes)
        self.shared = np.array([k for k, size in enumerate(sizes) if size and k not in designs], int)
        self.shared_places = np.array([self.spans[k].start for k in self.shared], int)
        self.factors = np.repeat(units, sizes)

    def matvec(self, point: np.ndarray) -> np.ndarray:
        """The predictions without an offset, with a row for each predictor."""
        point, predictions = point * self.factors, np.zeros((len(self.sizes), self.n_rows))
        predictions[self.shared] = point[self.shared_places, None]
        for k, design in self.designs.items():
            predictions[k] = design.matvec(point[self.spans[k]])
        return predictions

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `matvec`."""
        products = np.empty(len(self.factors))
        products[self.shared_places] = values.sum(axis=1)[self.shared]
        for k, design in self.designs.items():
            products[self.spans[k]] = design.rmatvec(values[k])
        return products * self.factors

    def gram(self, matrices: RowMatrices) -> np.ndarray:
        """`X[k]' diag(matrices[k, m]) X[m]` for each pair of predictors, as one matrix."""
        products, places = np.empty((len(self.factors),) * 2), self.shared_places
        products[np.ix_(places, places)] = matrices.total()[np.ix_(self.shared, self.shared)]
        narrower: list[int] = []
        for k in sorted(self.designs, key=self.sizes.__getitem__):
            design, span, weights = self.designs[k], self.spans[k], matrices.row(k)
            products[span, span] = design.gram(weights[k])
            if len(places):
                products[places, span] = design.rmatvec(weights[self.shared])
                products[span, places] = products[places, span].T
            for m in narrower:
                columns = self.designs[m].matvec(np.eye(self.sizes[m]))
                columns *= weights[m]
                products[self.spans[m], span] = design.rmatvec(columns)
                products[span, self.spans[m]] = products[self.spans[m], span].T
            narrower.append(k)
        return products * np.outer(self.factors, self.factors)


@dataclass(frozen=True)
class RaggedScaling:
    """The `Reparam` of whole points under which each predictor is standardised, and then given a unit.

    Units make the predictors comparable, as a mean of 1e9 and the logarithm of its scale otherwise are not.
    """

    layout: PredictorLayout
    parts: Mapping[int, Standardization]
    """For each predictor that has columns."""
    units: np.ndarray

    intercept: ClassVar[bool] = False
    """A solver takes a point for one predictor's, in which no parameter is set apart."""

    def padded(self, values: np.ndarray, first: float = 1.0) -> np.ndarray:
        return values

    def design(self, x: Any) -> RaggedDesign:
        """The products with these columns of the union."""
        designs = {k: part.design(own_columns(x, self.layout, k)) for k, part in self.parts.items()}
        sizes = [predictor.size for predictor in self.layout.predictors]
        if self.layout.is_anchored and 0 in designs:
            return RaggedDesign(designs | {0: WithoutIntercept(designs[0])}, sizes, self.units, x.shape[0])
        return RaggedDesign(designs, sizes, self.units, x.shape[0])

    def predict(self, block: Block, point: np.ndarray) -> np.ndarray:
        """The linear predictions, offset included."""
        return with_offset(block, self.design(block.x).matvec(point))

    @cached_property
    def scale(self) -> np.ndarray:
        """From each of the user's parameters to that of a point, the centring aside."""
        scale = np.ones(self.layout.size)
        scale[self.layout.is_coef] = np.concatenate([np.zeros(0), *(p.scale for p in self.parts.values())])
        return scale / self.units[self.layout.owners]

    def to_outer(self, points: np.ndarray) -> np.ndarray:
        params = points / self.scale
        params[..., ~self.layout.is_coef] -= params @ self._centers.T
        return params

    def to_inner(self, params: np.ndarray) -> np.ndarray:
        points = np.array(params, float)
        points[..., ~self.layout.is_coef] += params @ self._centers.T
        return points * self.scale

    def gradient_to_outer(self, gradients: np.ndarray) -> np.ndarray:
        gradients = gradients * self.scale
        return gradients + gradients[..., ~self.layout.is_coef] @ self._centers

    def gradient_to_inner(self, gradients: np.ndarray) -> np.ndarray:
        return (gradients - gradients[..., ~self.layout.is_coef] @ self._centers) / self.scale

    @cached_property
    def _centers(self) -> np.ndarray:
        """For each intercept, what the centring adds to it for each of the user's parameters."""
        layout = self.layout
        owners = layout.owners[~layout.is_coef]
        centers = np.zeros((len(owners), layout.size))
        for k, part in self.parts.items():
            coefs = layout.coefs_of(k)
            if layout.is_anchored and k == 0:
                centers[:, coefs] = -part.center  # Lowering all the others is the same as raising it.
            else:
                centers[np.ix_(owners == k, coefs)] = part.center
        return centers


def own_columns(x: Any, layout: PredictorLayout, k: int) -> Any:
    """One predictor's columns of the union's. Neighbouring ones of an array are not copied."""
    columns = layout.predictors[k].columns
    if columns == tuple(range(layout.n_columns)):
        return x
    if isinstance(x, np.ndarray) and columns == tuple(range(columns[0], columns[-1] + 1)):
        return x[:, columns[0] : columns[-1] + 1]
    return x[:, np.array(columns)]


def with_offset_columns(rows: Rows, count: int) -> Rows:
    """Rows whose offset, if they have one, has a column for each of `count` predictors."""
    widened = sparse_safe(lambda block: block._replace(offset=by_predictor(block.offset, count)))
    return rows.map(widened, rows.n_columns)


def with_offset(block: Block, predictions: np.ndarray) -> np.ndarray:
    """`Block.plus_offset` under a layout."""
    return block._replace(offset=by_predictor(block.offset, predictions.shape[-2])).plus_offset(predictions)

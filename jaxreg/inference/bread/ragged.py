"""The bread and the span of a fit whose predictors each have columns of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.design.layout import PredictorLayout
from jaxreg.design.products import Design
from jaxreg.design.ragged import RaggedDesign, RaggedScaling, WithoutIntercept, own_columns
from jaxreg.inference.bread.predictors import VectorOptimum
from jaxreg.inference.coordinates import Span, Whitened
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.rows import Block


@dataclass(frozen=True)
class RaggedWhitened:
    """`WhitenedPredictors`, where each predictor is whitened on its own."""

    problem: RaggedProblem
    each: Whitened
    """The union's, whose leverages serve all predictors."""
    parts: Mapping[int, Whitened]
    basis: np.ndarray
    """From these coordinates to standardised ones."""
    change: np.ndarray
    """From these coordinates to those of `design`."""

    @classmethod
    def of(cls, problem: RaggedProblem, union: Whitened) -> "RaggedWhitened":
        parts = {
            k: union if part is problem.union else Whitened.of(part) for k, part in problem.parts.items()
        }
        bases = [np.eye(predictor.size) for predictor in problem.layout.predictors]
        changes = list(bases)
        for k, part in parts.items():
            own = problem.without_anchor(k)
            bases[k] = part.basis[own, own]
            changes[k] = np.eye(bases[k].shape[1]) if part.delicate else bases[k]
        return cls(problem, union, parts, _block_diagonal(bases), _block_diagonal(changes))

    def then(self, change: np.ndarray) -> "RaggedWhitened":
        return replace(self, basis=self.basis @ change, change=self.change @ change)

    def design(self, block: Block) -> RaggedDesign:
        layout, designs = self.problem.layout, dict[int, Design]()
        sizes = [predictor.size for predictor in layout.predictors]
        for k, part in self.parts.items():
            is_anchored = layout.is_anchored and k == 0
            design = part.design(block._replace(x=own_columns(block.x, layout, k)))
            designs[k] = WithoutIntercept(design) if is_anchored else design
            sizes[k] = part.basis.shape[1] - is_anchored if part.delicate else sizes[k]
        return RaggedDesign(designs, sizes, self.problem.scaling.units, len(block.y))

    def sums(self, block: Block, slopes: np.ndarray) -> np.ndarray:
        return self.design(block).rmatvec(slopes) @ self.change

    def products(self, block: Block, matrices: Any) -> np.ndarray:
        return self.design(block).gram(matrices)

    def finish(self, products: np.ndarray) -> np.ndarray:
        return self.change.T @ products @ self.change

    def finish_alike(self, matrix: np.ndarray, products: np.ndarray) -> np.ndarray:
        each = self.mixing.reshape(len(matrix), self.each.basis.shape[1], -1)
        mixed = np.tensordot(matrix, self.each.finish(products) @ each, 1)
        return self.mixing.T @ mixed.reshape(self.mixing.shape)

    @cached_property
    def mixing(self) -> np.ndarray:
        """From these coordinates to each predictor's in `each`, end to end."""
        root = scipy.linalg.block_diag(1, self.problem.columns.factor.root)
        tables = root @ self.problem.in_union(self.basis)
        return np.concatenate(np.linalg.pinv(root @ self.each.basis) @ tables)


class RaggedOptimum(VectorOptimum):
    problem: RaggedProblem

    def sparingly(self, block_fn: Any) -> Any:
        is_delicate = any(part.delicate for part in self.coordinates.parts.values())
        return block_fn if is_delicate else self.whitened.sparingly(block_fn)

    def _loss_coordinates(self) -> RaggedWhitened:  # type: ignore[override]
        return RaggedWhitened.of(self.problem, self.whitened)

    def _flat_directions(self) -> np.ndarray:
        problem, nulls = self.problem, {}
        for k, part in problem.parts.items():
            unpenalized = np.flatnonzero(part.column_penalty.curvature == 0)
            nulls[k] = part.columns.dependence(unpenalized).null_space(part.rows.n_columns)
        return _joined_null(problem.layout, nulls)


@dataclass(frozen=True)
class RaggedSpan:
    """`Span` for whole points."""

    layout: PredictorLayout
    parts: Mapping[int, Span]
    units: np.ndarray

    @classmethod
    def of(cls, problem: RaggedProblem) -> "RaggedSpan":
        # Equalities may tie one predictor to another, and are left to the covariance.
        return cls(problem.layout, {k: Span.of(p) for k, p in problem.parts.items()}, problem.scaling.units)

    @cached_property
    def scaling(self) -> RaggedScaling:
        return RaggedScaling(self.layout, {k: part.scaling for k, part in self.parts.items()}, self.units)

    @cached_property
    def null(self) -> np.ndarray:
        """Directions of the point that change no prediction, as columns."""
        return _joined_null(self.layout, {k: part.null for k, part in self.parts.items()})

    def determines(self, contrasts: np.ndarray) -> np.ndarray:
        """For each row `c` of standardised contrasts, whether `c @ point` is unique."""
        layout, found = self.layout, np.ones(len(contrasts), bool)
        for k, part in self.parts.items():
            own = contrasts[:, layout.spans[k]]
            if layout.is_anchored and k == 0:
                own = np.column_stack([abs(contrasts[:, ~layout.is_coef]).sum(axis=1), own])
            found &= part.determines(own)
        return found

    def to_json(self) -> dict[str, Any]:
        return {"parts": [part.to_json() for part in self.parts.values()], "units": self.units.tolist()}

    @classmethod
    def from_json(cls, saved: dict[str, Any], layout: PredictorLayout) -> "RaggedSpan":
        sizes = {k: len(own.columns) for k, own in enumerate(layout.predictors) if own.columns}
        parts = {
            k: Span.from_json(part, layout.is_centered(k), size)
            for (k, size), part in zip(sizes.items(), saved["parts"], strict=True)
        }
        return cls(layout, parts, np.array(saved["units"], float).reshape(len(layout.predictors)))


def _joined_null(layout: PredictorLayout, nulls: Mapping[int, np.ndarray]) -> np.ndarray:
    """Directions of single predictors' coefficients, as directions of the point."""
    coefs = _block_diagonal(list(nulls.values()))
    null = np.zeros((layout.size, coefs.shape[1]))
    null[layout.is_coef] = coefs
    return null


def _block_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    return scipy.linalg.block_diag(np.zeros((0, 0)), *blocks)

"""The coordinates in which covariances are formed and kept.

A covariance in the user's units cancels to noise on timestamps or high powers. So sums over rows are taken
where the columns are orthonormal, and a covariance is kept as a square root in standardised coordinates.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import scipy.linalg

from jaxreg.design.products import Design, ExplicitDesign
from jaxreg.design.standardization import Standardization
from jaxreg.inference import equalities
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.host import even_spans
from jaxreg.rows.matrix import Matrix

T = TypeVar("T")

# Products of the plain columns lose about the digits of their inflation. Whitening the rows first loses
# half as many, but is dense work, so small problems keep 12 digits, and large ones 8.
_SMALL_WORK, _SMALL_INFLATION, _LARGE_INFLATION = 1e9, 1e4, 1e8
_OUTSIZE = 1e6
"""A row that outweighs nine in ten of the others by this much would cost their products six digits."""
_DENSE_CELLS = 2**22


@dataclass(frozen=True)
class Whitened:
    """Coordinates that lead by `basis` to standardised ones, and the `Design` whose rows `z` are in them."""

    scaling: Standardization
    basis: np.ndarray
    delicate: bool
    """Whether the columns are so nearly dependent that rows must be whitened before they are multiplied."""

    @classmethod
    def of(cls, problem: LinearProblem) -> "Whitened":
        """Independent directions of about unit size, which leave out those that the data cannot determine."""
        basis, scaling = whitening(problem), problem.scaling
        limit = _LARGE_INFLATION if problem.n_rows * problem.width**2 > _SMALL_WORK else _SMALL_INFLATION
        delicate = bool(np.einsum("ij,ij->", basis, basis) > limit + 8 * len(basis))
        return cls(scaling, scipy.linalg.block_diag(np.eye(int(scaling.intercept)), basis), delicate)

    def then(self, change: np.ndarray) -> "Whitened":
        return replace(self, basis=self.basis @ change)

    @cached_property
    def axes(self) -> np.ndarray:
        """For each standardised parameter, the unit vector whose product with a row is its influence."""
        return self.basis / np.maximum(lengths(self.basis), np.finfo(float).tiny)[:, None]

    @cached_property
    def influences(self) -> "Whitened":
        """Rows seen as their products with `axes`."""
        return self.then(self.axes.T)

    def sparingly(self, block_fn: T) -> T:
        """Mark a pass that never calls `rows` on a whole block as sparse-safe, where that makes it so."""
        return block_fn if self.delicate else sparse_safe(block_fn)

    def squared_lengths(self, block: Block) -> np.ndarray:
        """Each row's `z @ z`. Sparse rows pay for their speed with the digits that `products` loses."""
        if isinstance(block.x, Matrix) and not self.delicate:
            return self._quadratic_forms(self.scaling.standardized_lazily(block.x))
        z = self.rows(block)
        return np.einsum("ij,ij->i", z, z)

    def _quadratic_forms(self, x: Matrix) -> np.ndarray:
        """`squared_lengths` for standardised columns that must not be made dense."""
        form, first = self._form, int(self.scaling.intercept)
        lengths = x.quadratic_forms(form[first:, first:])
        return lengths + form[0, 0] + 2 * (x @ form[0, 1:]) if first else lengths

    @cached_property
    def _form(self) -> np.ndarray:
        return self.basis @ self.basis.T

    def rows(self, block: Block) -> np.ndarray:
        if self.delicate:
            return self.scaling.matrix(block.x) @ self.basis
        return self.scaling.design(block.x).matvec(self.basis.T).T

    def design(self, block: Block) -> Design:
        """Where the columns are not delicate, it is the standardised one, and `finish` applies the basis."""
        return ExplicitDesign(self.rows(block)) if self.delicate else self.scaling.design(block.x)

    def sums(self, block: Block, values: np.ndarray) -> np.ndarray:
        """`z' values`."""
        return self.scaling.design(block.x).rmatvec(values) @ self.basis

    def products(self, block: Block, weights: np.ndarray) -> np.ndarray:
        """A block's share of `z' diag(weights) z`. Add the shares up, then `finish` them."""
        design = self.design(block)
        if self.delicate or not isinstance(block.x, Matrix) or not len(heavy := _outsize(weights)):
            return design.gram(weights)
        light = weights.copy()
        light[heavy] = 0
        parts = (heavy[span] for span in even_spans(len(heavy), _DENSE_CELLS // len(self.basis) + 1))
        dense = sum(self.scaling.design(np.asarray(block.x[rows])).gram(weights[rows]) for rows in parts)
        return design.gram(light) + dense

    def finish(self, products: np.ndarray) -> np.ndarray:
        return products if self.delicate else self.basis.T @ products @ self.basis


def _outsize(weights: np.ndarray) -> np.ndarray:
    """The rows to make dense. Sparse rows are centred after their product, where these would cancel."""
    sizes = np.abs(weights)
    if sizes.max() <= _OUTSIZE * sizes.min():
        return np.zeros(0, int)
    return np.flatnonzero(sizes > _OUTSIZE * np.quantile(sizes[sizes > 0], 0.9, method="lower"))


@dataclass(frozen=True)
class Span:
    """Which combinations of the parameters the data determines."""

    scaling: Standardization
    null: np.ndarray
    """Directions of the standardised coefficients that change no prediction, as columns."""
    tolerance: float

    @classmethod
    def of(cls, problem: LinearProblem) -> "Span":
        columns, scaling = problem.columns, problem.scaling
        dependence = columns.dependence(np.flatnonzero(~problem.column_penalty.penalized))
        tolerance = max(1e-10, 4 * float(columns.noise[dependence.involved].max(initial=0.0)))
        null = equalities.within(
            problem.column_penalty.equalities(), dependence.null_space(len(scaling.scale))
        )
        return cls(scaling, null, tolerance)

    def determines(self, contrasts: np.ndarray) -> np.ndarray:
        """For each row `c` of one predictor's standardised contrasts, whether `c @ point` is unique."""
        level, slopes = np.split(contrasts, [int(self.scaling.intercept)], axis=1)
        size = (np.abs(slopes) + np.abs(level).sum(axis=1, keepdims=True)) @ np.abs(self.null)
        return np.all(np.abs(slopes @ self.null) <= self.tolerance * size, axis=1)

    def to_json(self) -> dict[str, Any]:
        center, scale = self.scaling.center.tolist(), self.scaling.scale.tolist()
        return {"center": center, "scale": scale, "null": self.null.tolist(), "tolerance": self.tolerance}

    @classmethod
    def from_json(cls, saved: dict[str, Any], intercept: bool, size: int) -> "Span":
        center, scale = (np.array(saved[name], float).reshape(size) for name in ("center", "scale"))
        return cls(
            Standardization(center, scale, intercept, intercept),
            as_rows(saved["null"], size),
            float(saved["tolerance"]),
        )


def as_rows(saved: Any, count: int) -> np.ndarray:
    """A matrix from the list of its `count` rows."""
    return np.array(saved, float).reshape(count, len(saved[0]) if count else 0)


def lengths(matrix: np.ndarray) -> np.ndarray:
    """The rows' Euclidean norms, in any units."""
    largest = np.abs(matrix).max(axis=1, initial=np.finfo(float).tiny)
    return largest * np.linalg.norm(matrix / largest[:, None], axis=1)


def square_root(matrix: np.ndarray) -> np.ndarray:
    """`L` with `L L' = matrix`, by Cholesky with pivoting, since few clusters leave it singular."""
    if not matrix.size:
        return matrix
    triangle, order, rank, _ = scipy.linalg.lapack.dpstrf(matrix, lower=True)
    # A perfect fit keeps one column of zeros, in which an aliased parameter can be marked.
    return np.tril(triangle)[np.argsort(order), : max(rank, 1)]

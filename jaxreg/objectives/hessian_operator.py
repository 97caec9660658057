"""A linear model's objective around one point, with a Hessian that is known by its products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.products import Design
from jaxreg.losses.derivatives import off_kinks
from jaxreg.objectives.linear import Curvatures, LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.base import add

_MOST_KEPT = 2**25  # Curvatures, which take 256 MB.
_FEW_MOVING = 0.4  # The share of the columns up to which a few products repay a copy.


class _Narrow(NamedTuple):
    """A copy of some columns."""

    used: np.ndarray
    """Which of a predictor's parameters it covers."""
    designs: dict[int, Design]
    """Each block's, under the position of its first row."""

    def serves(self, needed: np.ndarray) -> bool:
        """Whether it covers these, and not so many more that a new copy would pay."""
        return bool(np.all(needed <= self.used) and needed.sum() >= _FEW_MOVING * self.used.sum())


class HessianOperator:
    """An evaluation that keeps the rows' curvatures, unless they are streamed. Negative ones are flipped.

    With `formed`, the evaluation includes the Hessian as a matrix.
    """

    narrow: _Narrow | None = None
    """It does not depend on the point, so an operator at another may take it over."""

    def __init__(self, problem: LinearProblem, point: np.ndarray, formed: bool = False) -> None:
        self.problem, self.point, self.n_products = problem, point, 0
        is_too_many = problem.loss.is_vector and problem.n_rows * problem.loss.n_predictors > _MOST_KEPT
        self._kept: Curvatures | None = None if problem.rows.streamed or is_too_many else {}
        self.at = problem.evaluate(point, hessian=formed, kept=self._kept)
        self.value = self.at.value

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The Hessian's product with a vector: one pass, unless the Hessian is formed."""
        if self.at.hessian is not None:
            return self.at.hessian @ vector
        points = self.problem.shaped(vector)
        total = self._reduce(lambda block, design, curvatures: self._product(design, curvatures, points))
        return self._with_penalty(total, vector)

    def times_among(self, moving: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The same for a vector that is zero outside `moving`. The product is right only there.

        Where few columns move, it reads a copy of those alone.
        """
        problem, skip = self.problem, int(self.problem.scaling.intercept)
        used: np.ndarray = np.any(moving.reshape(-1, problem.width), axis=0)
        used[:skip] = True
        may_copy = problem.rows.plain and not problem.is_small and self.at.hessian is None
        if not may_copy or used.mean() > _FEW_MOVING:
            return self.times(vector)
        if self.narrow is None or not self.narrow.serves(used):
            self.narrow = _Narrow(used, {})
        used, designs = self.narrow
        among, points = np.flatnonzero(used[skip:]), problem.shaped(vector)[..., used]

        def product(block: Block, design: Design, curvatures: Any) -> np.ndarray:
            if (first := int(block.position(0))) not in designs:
                designs[first] = problem.scaling.subset(among).design(block.x[:, among])
            return self._product(designs[first], curvatures, points)

        total = np.zeros_like(problem.shaped(vector))
        total[..., used] = self._reduce(product)
        return self._with_penalty(total, vector)

    def _product(self, design: Design, curvatures: Any, points: np.ndarray) -> np.ndarray:
        changes = design.matvec(points)
        if self.problem.loss.is_vector:
            return design.rmatvec(curvatures.times(changes))
        changes *= abs(curvatures)
        return design.rmatvec(changes)

    def _with_penalty(self, total: np.ndarray, vector: np.ndarray) -> np.ndarray:
        self.n_products += 1
        return total.ravel() / self.problem.weight + self.problem.quadratic_times(vector)

    def diagonal(self) -> np.ndarray:
        """That of the loss's Hessian, as a mean over the predictors: one pass."""
        total = self._reduce(lambda block, design, curvatures: design.gram_diagonal(abs(curvatures)))
        return total / self.problem.weight

    def predictor_curvatures(self) -> np.ndarray:
        """Under a vector loss, the rows' mean curvature in each predictor."""
        total = self._reduce(lambda block, design, curvatures: curvatures.diagonal().sum(axis=1))
        return total / self.problem.weight

    def least_curvature(self) -> float:
        """The least of the rows' curvatures. The Hessian is at least this multiple of the Gram matrix."""

        def least(block: Block, design: Design, curvatures: Any) -> float:
            own = curvatures.least() if self.problem.loss.is_vector else curvatures
            return (own / block.weights).min()

        return self._reduce(least, min)

    def _reduce(self, block_fn: Callable[[Block, Design, Any], Any], merge: Any = add) -> Any:
        """One pass of `block_fn(block, design, weighted curvatures)`."""
        problem, (rows, scaling) = self.problem, self.problem.source

        @sparse_safe
        def with_curvatures(block: Block) -> Any:
            design = scaling.design(block.x)
            if self._kept:
                return block_fn(block, design, self._kept[int(block.position(0))])
            predictions = block.plus_offset(design.matvec(problem.shaped(self.point)))
            curvatures = problem.loss.derivatives(off_kinks(predictions, self.at.size), block.y)[2]
            return block_fn(block, design, curvatures * block.weights)

        return rows.reduce(with_curvatures, merge=merge)

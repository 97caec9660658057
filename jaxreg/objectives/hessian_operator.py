"""A linear model's objective around one point, with a Hessian that is known by its products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.design.products import Design
from jaxreg.losses.derivatives import off_kinks
from jaxreg.objectives.linear import Curvatures, LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.base import add

_MOST_KEPT = 2**25  # Curvatures, which take 256 MB.


class HessianOperator:
    """An evaluation that keeps the rows' curvatures, unless they are streamed. Negative ones are flipped.

    With `formed`, the evaluation includes the Hessian as a matrix.
    """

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
        problem = self.problem

        def product(block: Block, design: Design, curvatures: Any) -> np.ndarray:
            changes = design.matvec(problem.shaped(vector))
            if problem.loss.is_vector:
                return design.rmatvec(curvatures.times(changes))
            changes *= abs(curvatures)
            return design.rmatvec(changes)

        self.n_products += 1
        return self._reduce(product).ravel() / problem.weight + problem.quadratic_times(vector)

    def diagonal(self) -> np.ndarray:
        """That of the loss's Hessian, as a mean over the predictors: one pass."""
        total = self._reduce(lambda block, design, curvatures: design.gram_diagonal(abs(curvatures)))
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
            predictions = off_kinks(
                block.plus_offset(design.matvec(problem.shaped(self.point))), self.at.size
            )
            return block_fn(block, design, problem.loss.derivatives(predictions, block.y)[2] * block.weights)

        return rows.reduce(with_curvatures, merge=merge)

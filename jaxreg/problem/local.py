"""The objective around one point, with a Hessian that multiplies vectors without being formed."""

import numpy as np

from jaxreg.problem.derivatives import off_kinks, row_terms
from jaxreg.problem.linear import Kept, Problem
from jaxreg.rows import Block, thrifty
from jaxreg.rows.matrix import Matrix
from jaxreg.rows.products import Frame


class LocalModel:
    """An evaluation, whose rows' curvatures are kept unless the rows are streamed. Negative ones are flipped.

    With `formed`, the evaluation includes the Hessian as a matrix.
    """

    def __init__(self, problem: Problem, point: np.ndarray, formed: bool = False) -> None:
        self.problem, self.point, self.n_products = problem, point, 0
        self._kept: Kept | None = None if problem.rows.streamed else {}
        self.at = problem.evaluate(point, hessian=formed, kept=self._kept)
        self.value = self.at.value

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The Hessian's product with a vector: one pass, unless the Hessian is formed."""
        if self.at.hessian is not None:
            return self.at.hessian @ vector

        @thrifty
        def product(block: Block) -> np.ndarray:
            block, frame = self.problem.frame.prepared(block)
            changes = frame.predict(block._replace(offset=None), vector)
            changes *= abs(self._curvatures(block, frame))
            return frame.transposed(block.x, changes)

        self.n_products += 1
        return self.problem.rows.reduce(product) / self.problem.weight + self.problem.penalty.l2 * vector

    def diagonal(self) -> np.ndarray:
        """That of the loss's Hessian: one pass."""

        @thrifty
        def squares(block: Block) -> np.ndarray:
            curvatures, z = (
                abs(self._curvatures(block, self.problem.frame)),
                self.problem.frame.lightly(block.x),
            )
            sums = z.squares(curvatures) if isinstance(z, Matrix) else curvatures @ z**2
            return self.problem.frame.padded(np.maximum(sums, 0), curvatures.sum())

        return self.problem.rows.reduce(squares) / self.problem.weight

    def least_curvature(self) -> float:
        """The least of the rows' curvatures. The Hessian is at least this multiple of the Gram matrix."""

        @thrifty
        def least(block: Block) -> float:
            return (self._curvatures(*self.problem.frame.prepared(block)) / block.weights).min()

        return self.problem.rows.reduce(least, merge=min)

    def _curvatures(self, block: Block, frame: Frame) -> np.ndarray:
        """Times the weights."""
        if self._kept:
            return self._kept[int(block.position(0))]
        predictions = off_kinks(frame.predict(block, self.point), self.at.size)
        return row_terms(self.problem.loss, predictions, block.y)[2] * block.weights

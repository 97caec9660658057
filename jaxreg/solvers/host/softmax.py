"""Newton's method by conjugate gradients for multinomial loss, whose Hessian is soon very large."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.problem.vector_rows import HostVectorProblem
from jaxreg.rows import Block
from jaxreg.rows.products import Frame
from jaxreg.solvers.host.truncated import Truncated, Whitener
from jaxreg.solvers.skeleton import Solution

_KEPT = 2**25


class _Model:
    """An evaluation, with each row's probabilities kept for the Hessian's products if they are few."""

    def __init__(self, problem: HostVectorProblem, point: np.ndarray) -> None:
        self.problem, self.point = problem, point
        self._kept: dict[int, Any] | None = (
            {} if problem.table.linear.n_rows * problem.count <= _KEPT else None
        )
        self.at = problem.penalised(point, *problem.table.sums(self._rows(point), False, self._kept))

    def times(self, vector: np.ndarray) -> np.ndarray:
        table, rows = self.problem.table, self._rows(vector)

        def product(block: Block, frame: Frame) -> np.ndarray:
            terms: Any = (
                self._kept[int(block.y[0])]
                if self._kept
                else table.terms(block, frame, self._rows(self.point))
            )
            return table.transposed(block, frame, terms.times(table.predictions(block, frame, rows)))

        return (table.reduce(product) / table.linear.weight + self.problem.pull(rows)).ravel()

    def moved(self, point: np.ndarray) -> "_Model":
        return _Model(self.problem, point)

    def whitener(self, stiffness: float, moving: np.ndarray) -> Whitener:
        """From what each class's own Hessian would be if all rows had one curvature."""
        linear = self.problem.table.linear

        def by_row(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
            return lambda vector: change(self._rows(vector)).ravel()

        if not linear.columns.full:
            roots = np.sqrt(stiffness * linear.frame.padded(linear.columns.spreads**2) + linear.penalty.l2)
            return Whitener(by_row(lambda rows: rows / roots), by_row(lambda rows: rows / roots))
        inverse = triangular_inverse(cholesky(stiffness * linear.columns.metric + self.problem.ridge))
        return Whitener(by_row(lambda rows: rows @ inverse.T), by_row(lambda rows: rows @ inverse))

    def _rows(self, vector: np.ndarray) -> np.ndarray:
        return vector.reshape(self.problem.count, -1)


def by_products(
    problem: HostVectorProblem, start: np.ndarray, tol: float, max_steps: int, most_products: int
) -> Solution:
    """Stops early, with a failure, once a step needs more than `most_products`."""
    method = Truncated(None, tol, 1.0, most_products)
    return method.run(_Model(problem, start), max_steps, lambda _, step: not step.solved)[0]

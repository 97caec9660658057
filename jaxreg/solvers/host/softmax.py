"""Newton's method by conjugate gradients for multinomial loss, whose Hessian is soon very large."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.linalg.dense import cholesky, triangular_inverse
from jaxreg.problem.vector_rows import HostVectorProblem
from jaxreg.rows import Block
from jaxreg.rows.products import Frame
from jaxreg.solvers.host.conjugate import Whitener, newton_step
from jaxreg.solvers.skeleton import Solution, Visit, stacked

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

    def whitener(self, stiffness: float) -> Whitener:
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
    model: Any = _Model(problem, start)
    visits = [Visit(start, model.at.value, model.at.gradient)]
    for count in range(max_steps):
        at = model.at
        # Damping that fades with the gradient bounds the step where no row has curvature.
        damping = float(np.abs(at.gradient).max()) / 100
        stiffness = at.curvature + damping + EPS
        allowed = ((tol * at.slope) ** 2 + (8 * EPS * at.size * at.curvature) ** 2) / stiffness
        move, solved = newton_step(
            model, model.whitener(stiffness), damping / stiffness, allowed, most_products
        )
        decrement = -at.gradient @ move
        if solved and decrement <= allowed:
            visits.append(Visit(model.point + move, at.value, at.gradient + model.times(move)))
            return Solution(visits[-1].point, at.value, stacked(visits))
        for share in 0.4 ** np.arange(40 * (solved and decrement > 0)):
            new = _Model(problem, model.point + share * move)
            if new.at.value - at.value <= at.rounding - 1e-4 * share * decrement:
                break
        else:
            break
        model = new
        visits.append(Visit(model.point, model.at.value, model.at.gradient))
        progress.report("solving", count + 1)
    failure = (
        f"Newton's method by conjugate gradients had not converged after {len(visits) - 1} steps. "
        "Raise max_steps, or the penalty if it is very weak."
    )
    return Solution(model.point, model.at.value, stacked(visits), failure)

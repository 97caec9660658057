"""`Newton`, as users pass it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.solvers import plan
from jaxreg.solvers.base import CERTIFIED_TOLERANCE, Solution, Solver, Start, check_settings
from jaxreg.solvers.newton import cg, cholesky, dual, firth
from jaxreg.solvers.newton_step import default_tolerance
from jaxreg.solvers.plan import Algorithm

_ALGORITHMS: dict[Algorithm, Callable[[LinearProblem, Start | None, float, int], Solution]] = {
    Algorithm.GRAM: cholesky.minimize_on_gram,
    Algorithm.CHOLESKY: cholesky.minimize,
    Algorithm.CONJUGATE_GRADIENTS: cg.minimize,
    Algorithm.DUAL: dual.minimize,
    Algorithm.FIRTH: firth.minimize,
}


@dataclass(frozen=True)
class Newton(Solver):
    """Damped proximal Newton, for any loss, penalty and bounds. It moves to secants where a loss has kinks.

    `tol` bounds the cosine between the rows' slopes and the columns; the default is about 2e-9 in float64.

    >>> import jaxreg, optax
    >>> jaxreg.fit([1, 2, 3], [3, 5, 7], loss=optax.log_cosh, solver=Newton()).params.round(9)
    array([1., 2.])
    """

    max_steps: int = 10_000
    """The most trials, rejected ones included."""
    tol: float | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)

    def tolerance(self, like: np.ndarray) -> float:
        """`tol`, or the default for the array's dtype.

        :meta private:
        """
        return default_tolerance(like) if self.tol is None else self.tol

    @property
    def certified_tolerance(self) -> float:
        """A smoothed loss may end with a gap of 200 times `tol`.

        :meta private:
        """
        return max(CERTIFIED_TOLERANCE, 200 * (self.tol or 0))

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        tol = max(self.tolerance(problem.penalty.low), start.tol if start else 0)
        if problem.loss.has_layout and self.tol is None:
            # The lightest rows may have a parameter to themselves, which `flat_directions` would not refine.
            tol *= (problem.columns.statistics.lightest * problem.n_rows / problem.weight) ** 0.5
        algorithm, *fallback = plan.newton_algorithms(problem)
        solution = _ALGORITHMS[algorithm](problem, start, tol, self.max_steps)
        if not (solution.failed and fallback):
            return solution
        steps_left = self.max_steps - (len(solution.history.value) - 1)
        return _ALGORITHMS[fallback[0]](problem, Start(solution.point), tol, steps_left).after(solution)

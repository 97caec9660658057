"""`InteriorPoint`, as users pass it."""

from dataclasses import dataclass

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import CERTIFIED_TOLERANCE, Solution, Solver, Start, check_settings
from jaxreg.solvers.quantile.preprocessing import minimize_kinked


@dataclass(frozen=True)
class InteriorPoint(Solver):
    """A primal-dual interior point method, for absolute and quantile loss with any penalty and bounds.

    It ends on an exact vertex. `tol` bounds the duality gap, as a share of a typical residual; the default is
    about 1e-11 in float64.

    >>> import jaxreg
    >>> fit = jaxreg.fit([1, 2, 3, 4], [3, 5, 7, 0], loss=jaxreg.losses.quantile(0.9), solver=InteriorPoint())
    >>> fit.params.round(12), fit.gap < 1e-10
    (array([1., 2.]), True)
    """

    max_steps: int = 500
    """The most steps of one run of the method."""
    tol: float | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)

    def tolerance(self, like: np.ndarray) -> float:
        """`tol`, or the default for the array's dtype.

        :meta private:
        """
        return float(np.finfo(like.dtype).eps) ** 0.7 if self.tol is None else self.tol

    @property
    def certified_tolerance(self) -> float:
        """The method accepts a vertex whose gap is up to 100 times `tol`.

        :meta private:
        """
        return max(CERTIFIED_TOLERANCE, 100 * (self.tol or 0))

    def objection(self, problem: LinearProblem) -> str | None:
        if not problem.loss.slopes:
            return f"{problem.loss} loss"
        return None if problem.penalty.piecewise_linear else "this penalty"

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        return minimize_kinked(problem, start, self.tolerance(problem.penalty.low), self.max_steps)

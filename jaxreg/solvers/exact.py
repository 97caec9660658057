"""The solvers that go all the way to the optimum, as users choose them."""

from dataclasses import dataclass

import numpy as np

from jaxreg.problem import Problem
from jaxreg.problem.function import Function
from jaxreg.solvers.host.band import minimise_kinked
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.general import minimise_function
from jaxreg.solvers.host.reduction import reduced
from jaxreg.solvers.host.smooth import minimise_smooth
from jaxreg.solvers.newton import default_tolerance
from jaxreg.solvers.skeleton import Solution, Solver, Start, check_settings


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

    def run(self, problem: Problem, start: Start | None) -> Solution:
        def engine(problem: Problem, start: Start | None, lookout: Lookout) -> Solution:
            return minimise_smooth(
                problem, start, self.tolerance(problem.penalty.l1), self.max_steps, lookout
            )

        return reduced(problem, start, engine)

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        return minimise_function(function, start, self.tolerance(start), self.max_steps)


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

    def objection(self, problem: Problem) -> str | None:
        return None if problem.loss.slopes else f"{problem.loss} loss"

    def run(self, problem: Problem, start: Start | None) -> Solution:
        whole, tol = not problem.columns.full, self.tolerance(problem.penalty.l1)
        return reduced(
            problem, start, lambda inner, start, _: minimise_kinked(inner, start, tol, self.max_steps, whole)
        )

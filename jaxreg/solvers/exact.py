"""The solvers that go all the way to the optimum, as users choose them."""

from dataclasses import dataclass

import numpy as np

from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.function import MAX_DENSE, Derivatives, Function
from jaxreg.solvers.drivers import on_host
from jaxreg.solvers.host.band import minimise_kinked
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.host.reduction import reduced
from jaxreg.solvers.host.smooth import failure, minimise_smooth
from jaxreg.solvers.newton import NewtonMethod, NewtonState, default_tolerance
from jaxreg.solvers.skeleton import Solution, Solver, Start, Visit, check_settings, stacked


@dataclass(frozen=True)
class Newton(Solver):
    """Damped proximal Newton, for any loss, penalty and bounds. It moves to secants where a loss has kinks.

    `tol` bounds the cosine between the rows' slopes and the columns; the default is about 2e-9 in float64.

    >>> import jaxreg, optax
    >>> jaxreg.fit([1, 2, 3], [3, 5, 7], loss=optax.log_cosh, solver=Newton()).params.round(9)
    array([1., 2.])
    """

    max_steps: int = 10_000
    tol: float | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)

    def tolerance(self, like: np.ndarray) -> float:
        """`tol`, or the default for the array's dtype."""
        return default_tolerance(like) if self.tol is None else self.tol

    def run(self, problem: Problem, start: Start | None) -> Solution:
        def engine(problem: Problem, start: Start | None, lookout: Lookout) -> Solution:
            return minimise_smooth(
                problem, start, self.tolerance(problem.penalty.l1), self.max_steps, lookout
            )

        return reduced(problem, start, engine)

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        if len(start) > MAX_DENSE:
            raise ValueError(f"Newton takes up to {MAX_DENSE} parameters; pass solver=optax.lbfgs().")
        derivatives, eps = Derivatives(function, start), np.finfo(float).eps
        diagonal = np.abs(derivatives.hessian(start).diagonal())
        diagonal = np.where((diagonal > 0) & np.isfinite(diagonal), diagonal, 1)

        def evaluate(point: np.ndarray) -> Evaluation:
            (value, gradient), hessian = derivatives.value_and_gradient(point), derivatives.hessian(point)
            own, extent = np.abs(hessian.diagonal()), np.hypot(point, 1e-3 * start)
            curvature, energy = np.mean(own / diagonal), own @ extent**2 + 1e-6 * abs(value)
            rounding = 8 * eps * (abs(value) + np.abs(gradient) @ extent)
            size = np.sqrt(diagonal @ extent**2)
            return Evaluation(
                value, gradient, hessian, np.sqrt(curvature * energy), curvature, size, rounding, 0
            )

        def watch(state: NewtonState) -> None:
            if state.moved:
                visits.append(Visit(state.point, state.at.value, state.at.gradient))

        at, method = (
            evaluate(start),
            NewtonMethod(None, np.diag(diagonal), self.tolerance(start), patience=500),
        )
        visits = [Visit(start, at.value, at.gradient)]
        state = on_host(
            method,
            evaluate,
            method.init(start, at, 100 * (at.size + np.sqrt(abs(at.value)) or 1)),
            self.max_steps,
            watch,
        )
        return Solution(state.point, state.at.value, stacked(visits), failure(state))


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

    max_steps: int = 200
    tol: float | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)

    def tolerance(self, like: np.ndarray) -> float:
        """`tol`, or the default for the array's dtype."""
        return float(np.finfo(like.dtype).eps) ** 0.7 if self.tol is None else self.tol

    def objection(self, problem: Problem) -> str | None:
        return None if problem.loss.slopes else f"{problem.loss} loss"

    def run(self, problem: Problem, start: Start | None) -> Solution:
        whole, tol = not problem.columns.full, self.tolerance(problem.penalty.l1)
        return reduced(
            problem, start, lambda inner, start, _: minimise_kinked(inner, start, tol, self.max_steps, whole)
        )

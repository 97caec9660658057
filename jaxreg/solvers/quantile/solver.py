"""`InteriorPoint`, as users pass it: on all rows, on those near the plane, or failing that by smoothing."""

from dataclasses import dataclass, replace

import numpy as np

from jaxreg.backend import Array, epsilon
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.dense import solve_where
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.start import least_squares_point
from jaxreg.rows import Block, collect, traceable
from jaxreg.solvers.base import (
    CERTIFIED_TOLERANCE,
    Duality,
    Iterate,
    Solution,
    Solver,
    Start,
    Status,
    check_settings,
)
from jaxreg.solvers.drivers import Watch
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.plan import Algorithm, Plan, objection_to_interior_point, quantile_algorithm
from jaxreg.solvers.quantile.frisch_newton import InteriorState
from jaxreg.solvers.quantile.interior_point import GAP_MARGIN, Vertex, interior_point
from jaxreg.solvers.quantile.preprocessing import balance_of, moved, preprocessed, values

_NEARLY_ZERO, _TINY = 1e-9, 1e-70  # A plane's rounding, as a share of the targets and where they are zero.
_SMOOTHED_STEPS = 20  # For each one that the interior point method may take.
_VERTEX_RIDGE = 1e-10  # Where many points are minimisers, the rows on the plane are too few to fix it.
_ADVICE = {
    Status.STEP_LIMIT: "; raise max_steps.",
    Status.NO_PROGRESS: ", and rounding allows it no further step. Centre the columns, or raise tol.",
}


@dataclass(frozen=True)
class InteriorPoint(Solver):
    """A primal-dual interior point method, for absolute and quantile loss.

    It takes l1, l2 and bounds; in a fit to rows in memory, also the fused lasso and linear constraints.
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
        return epsilon(like) ** 0.7 if self.tol is None else self.tol

    @property
    def certified_tolerance(self) -> float:
        """The method accepts a vertex whose gap is somewhat above `tol`.

        :meta private:
        """
        return max(CERTIFIED_TOLERANCE, GAP_MARGIN * (self.tol or 0))

    def objection(self, problem: LinearProblem) -> str | None:
        return objection_to_interior_point(problem)

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        algorithm, count = quantile_algorithm(problem, balance_of(problem))
        if algorithm is Algorithm.SMOOTHING:
            return self._by_smoothing(problem, start)
        point = start.point if start else _first_guess(problem)
        found = (
            preprocessed(problem, point, count, self._solve) if count else self._on_all_rows(problem, point)
        )
        if isinstance(found, np.ndarray):
            return self._by_smoothing(problem, Start(found))
        vertex, history = found
        status, message = Status(int(vertex.status)), ""
        # Where the minimisers have no bound, the central path has none either, and the iterates run off.
        if status is Status.NO_PROGRESS and history.value[-1] > history.value[0]:
            return self._by_smoothing(problem, Start(point))
        # A constraint's multiplier has no bound that is known beforehand, so its kink may have been too flat.
        if status is Status.NO_PROGRESS and not problem.penalty.piecewise_linear:
            return self._by_smoothing(problem, Start(point))
        if status is not Status.STOPPED:
            message = (
                f"The interior point method stopped with a duality gap of {vertex.gap:.2g}{_ADVICE[status]}"
            )
        gradient = vertex.gradient + problem.quadratic_times(vertex.point)
        duality = Duality(float(vertex.gap), slopes=vertex.slopes, gradient=gradient)
        ran = Plan(algorithm=algorithm, sample_rows=count)
        return Solution(vertex.point, history.value[-1], history, status, message, duality=duality, plan=ran)

    def _solve(
        self,
        problem: LinearProblem,
        block: Block,
        start: np.ndarray,
        tol: float = 0,
        watch: Watch | None = None,
    ) -> Vertex:
        vertex = interior_point(problem, block, start, tol or self.tolerance(start), self.max_steps, watch)
        # A plane that is zero but for rounding must be exactly so, to meet the targets that are.
        if 0 < abs(vertex.point).sum() <= _NEARLY_ZERO * abs(block.response).max() + _TINY:
            return moved(problem, block, vertex, 0 * vertex.point)
        return vertex

    def _on_all_rows(self, problem: LinearProblem, start: np.ndarray) -> tuple[Vertex, Iterate]:
        block, points, gradients = collect(problem.rows), [], []

        def watch(state: InteriorState) -> None:
            points.append(state.origin + state.trial)
            gradients.append(state.gradient)

        vertex = self._solve(problem, block, start, watch=watch)
        # The start and the vertex have no duals of their own, so they show their neighbours' gradients.
        first, last = (gradients[0], gradients[-1]) if gradients else (np.nan * start,) * 2
        path = np.array([start, *points, vertex.point])
        return vertex, Iterate(path, values(problem, block, path), np.array([first, *gradients, last]))

    def _by_smoothing(self, problem: LinearProblem, start: Start | None) -> Solution:
        """Newton's method holds no rows. It ends near a vertex, which the rows within its last width fix."""
        found = Newton(_SMOOTHED_STEPS * self.max_steps).run(problem, start)
        if found.failed or not found.width or not problem.penalty.piecewise_linear:
            return found
        gram, gradient = problem.rows.reduce(_sums_near_plane, problem.scaling, found.point, found.width)
        gram[np.diag_indices_from(gram)] += _VERTEX_RIDGE * (gram.diagonal() + 1)
        point = found.point - solve_where(gram, gradient, problem.penalty.is_free(found.point))
        point = problem.penalty.project(point)
        value = problem.evaluate(point, found.width, hessian=False).value
        return replace(found, point=point, value=value, params=None) if value <= found.value else found


def _first_guess(problem: LinearProblem) -> np.ndarray:
    """The least-squares fit, unless a penalty is likely to keep the optimum far from it."""
    return problem.penalty.project(np.where(problem.penalty.penalized, 0, least_squares_point(problem)))


@traceable
def _sums_near_plane(
    block: Block, scaling: Standardization, point: Array, width: Array
) -> tuple[Array, Array]:
    """The normal equations of the rows within `width` of the plane."""
    design = scaling.design(block.x)
    residuals = design.matvec(point) - block.response
    near = ((abs(residuals) < width) & (block.weights > 0)).astype(residuals.dtype)
    return design.gram(near), design.rmatvec(near * residuals)

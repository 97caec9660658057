"""The settings that gradient descent and optax share, and the verdict on a run."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np

from jaxreg.backend import EPS
from jaxreg.problem import Problem, least_squares
from jaxreg.problem.function import Function
from jaxreg.runtime import using_xla
from jaxreg.solvers.exact import Newton
from jaxreg.solvers.first_order.general import function_walk
from jaxreg.solvers.first_order.linear import linear_walk
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod, Rule
from jaxreg.solvers.first_order.stretches import run_in_stretches
from jaxreg.solvers.first_order.surface import Walk
from jaxreg.solvers.host.opening import undefined_loss
from jaxreg.solvers.skeleton import DIVERGED, Solution, Solver, Start, Visit, check_settings

_TOLERANCE = 1e-9
_RESOLUTION = 1e-7  # Values cannot tell closer points apart, so a search on values alone stops near here.


@dataclass(frozen=True, kw_only=True)
class FirstOrderSolver(Solver):
    """The settings that `GradientDescent` and `Optax` share.

    >>> import jaxreg
    >>> jaxreg.solvers.GradientDescent(batch_size=32, seed=1).max_steps
    10000
    """

    max_steps: int = 10_000
    """The most updates."""
    tol: float = _TOLERANCE
    """The bound of the optimality test. With 0 the run never stops early."""
    batch_size: int | None = None
    """How many rows each update draws, with replacement; None uses all."""
    seed: int = 0
    """For drawing the batches."""
    standardize: bool | None = None
    """Whether the solver sees rescaled parameters and values. It does unless a `step_size` is given."""
    _has_minimum: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)
        if self.batch_size is not None and not (
            isinstance(self.batch_size, int | np.integer) and self.batch_size > 0
        ):
            raise ValueError(f"batch_size must be a whole number above zero, not {self.batch_size!r}.")

    @abstractmethod
    def rule(self, walk: Walk, batch_size: int | None) -> Rule:
        """The update for this walk.

        :meta private:
        """

    @property
    def rescales(self) -> bool:
        """Whether it works on standardised parameters.

        :meta private:
        """
        return self.standardize is not False

    @property
    def enough(self) -> float:
        """The distance that passes once the run has ended.

        :meta private:
        """
        return _RESOLUTION if self.tol in (0, _TOLERANCE) else self.tol

    def batch_for(self, walk: Walk) -> int | None:
        """`batch_size`, unless it covers all rows.

        :meta private:
        """
        return self.batch_size if self.batch_size and self.batch_size < walk.count_rows() else None

    def run(self, problem: Problem, start: Start | None) -> Solution:
        frame, batched = problem.frame, (self.batch_size or np.inf) < problem.n_rows
        walk = linear_walk(problem, frame, start and start.point, self.rescales, batched)
        found = self._walk(walk)
        if not self.rescales:
            trail = Visit(
                frame.from_user(found.trail.point),
                found.trail.value,
                frame.gradient_from_user(found.trail.gradient),
            )
            found = replace(found, point=frame.from_user(found.point), trail=trail, params=found.point)
        if not np.isfinite(found.trail.value[0]):
            raise undefined_loss(problem, found.trail.point[0])
        if problem.constrained:
            # Scaling there and back may leave a point a rounding error off its bound.
            point = problem.penalty.clip(found.point)
            for end in problem.penalty.kinks[1:]:
                point = np.where(np.isclose(point, end, rtol=4 * EPS, atol=0), end, point)
            found = replace(found, point=point)
        if problem.loss.is_squared and found.value < 1e-5 * problem.columns.response_spread**2:
            found = replace(found, value=least_squares.from_rows(problem, found.point, hessian=False).value)
        certain = self._has_minimum or problem.loss.family.attained
        if not certain and np.any(problem.penalty.l1 + problem.penalty.l2 == 0):
            # Gradients vanish on separated data too; only Newton's steps show that no minimum exists.
            Newton().run(problem, None)
        return found

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        return self._walk(function_walk(function, start, self.rescales))

    def _walk(self, walk: Walk) -> Solution:
        size, batches = self.batch_for(walk), None
        if size is not None:
            n_rows = walk.count_rows()
            # Reading all rows for the history must not cost far more than the batches themselves.
            most = 1 if walk.quadratic or n_rows <= 20_000 else min(n_rows // size, self.max_steps // 20) or 1
            per_step = max(count for count in range(1, most + 1) if self.max_steps % count == 0)
            batches = Batches(size, per_step, np.int64(n_rows), np.int64(self.seed))
        with using_xla():
            method = FirstOrderMethod(walk.surface, self.rule(walk, size), np.float64(self.tol), batches)
            state, trail, steps = run_in_stretches(method, walk, self.max_steps, type(self).__name__)
        best, taken = state.best, int(state.count) * (batches.per_step if batches else 1)
        rose = size is None and trail.value[-1] > trail.value[0] + 1e-9 * abs(trail.value[0])
        diverged = state.status == DIVERGED or rose
        return Solution(
            walk.surface.params(best.point),
            float(best.value * walk.surface.unit),
            trail,
            None
            if best.distance <= self.enough
            else self._failure(walk, diverged, taken, float(best.distance), size),
            expected=self.tol == 0 and not diverged,
            steps=steps,
        )

    def _failure(
        self, walk: Walk, diverged: bool, steps: int, distance: float, batch_size: int | None
    ) -> str:
        name = type(self).__name__
        if diverged:
            top = np.abs(walk.spectrum()).max()
            limit = (
                f" The largest stable step for gradient descent is 2/L = {2 / top:.4g}." if top > 0 else ""
            )
            return f"{name} diverged within {steps} steps; the result is its best point.{limit}"
        advice = (
            "Mini-batches add noise: let the step decay, or use all rows" if batch_size else "Raise max_steps"
        )
        return (
            f"{name} had not converged after {steps} steps (optimality {distance:.1e}, tol {self.tol:g}); "
            f"the result is its best point. {advice}, or leave solver out for an exact one."
        )

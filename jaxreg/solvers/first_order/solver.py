"""The settings that gradient descent and optax share, and their run on the host."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import jax
import numpy as np

from jaxreg.backend import EPS
from jaxreg.design.reparam import Basis, Reparam
from jaxreg.design.traced import Static, traceable_scaling
from jaxreg.objectives import LinearProblem, gram
from jaxreg.objectives.function import Function
from jaxreg.runtime import using_xla
from jaxreg.solvers.base import DIVERGED, Solution, Solver, Start, Status, check_settings
from jaxreg.solvers.first_order.function import function_setup
from jaxreg.solvers.first_order.linear import linear_setup
from jaxreg.solvers.first_order.method import NO_RISE, Batches, FirstOrderMethod, UpdateRule
from jaxreg.solvers.first_order.scaled import Setup
from jaxreg.solvers.first_order.stretches import run_in_stretches
from jaxreg.solvers.start import undefined_loss

_TOLERANCE = 1e-9
_RESOLUTION = 1e-7  # Values cannot tell closer points apart, so a search on values alone stops near here.
LEAST_MISFIT = 1e-5  # Below this share of the targets' variance, a value from the Gram matrix is rough.
_FEW_ROWS = 20_000  # So many can be read after every batch.
_FEWEST_RECORDS = 20  # In the history of a run on batches.
_MOST_FOR_THEORY = 200  # Parameters. The Hessian of more could take longer than the run.
_NOT_CERTIFIABLE = (
    "{name} ended after {steps} steps where the gradient is not zero; the result is its last point. This "
    "optimiser projects or decays the parameters, so it may have settled, but that cannot be certified. "
    "For a certified answer, leave solver out and pass bounds, constraints or a penalty."
)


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
    """Whether the solver sees rescaled parameters and values. By default `GradientDescent` does
    unless it has a `step_size`, and `Optax` does on linear models and curves."""

    takes_any_coordinates: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)
        size = self.batch_size
        if size is not None and not (isinstance(size, int | np.integer) and size > 0):
            raise ValueError(f"batch_size must be a whole number above zero, not {size!r}.")

    @abstractmethod
    def rule(self, setup: Setup, batch_size: int | None) -> UpdateRule:
        """The update for this run.

        :meta private:
        """

    @property
    def rescales(self) -> bool:
        """Whether it works on standardised parameters.

        :meta private:
        """
        return self.standardize is not False

    @property
    def final_tol(self) -> float:
        """The distance that passes once the run has ended.

        :meta private:
        """
        return _RESOLUTION if self.tol in (0, _TOLERANCE) else self.tol

    @property
    def certified_tolerance(self) -> float:
        """Its own test uses the curvature of a constant model, which may be far from that at the end.

        :meta private:
        """
        return 100 * self.final_tol

    def batch_for(self, setup: Setup) -> int | None:
        """`batch_size`, unless it covers all rows.

        :meta private:
        """
        return self.batch_size if self.batch_size and self.batch_size < setup.count_rows() else None

    def ends_on_last_point(self, setup: Setup) -> bool:
        """Whether its best point would mislead, as one from before a projection does.

        :meta private:
        """
        return False

    def set_up_problem(self, problem: LinearProblem, start: Start | None) -> Setup:
        """:meta private:"""
        to_user: Reparam
        if problem.loss.has_layout:
            identity, no_intercept = np.eye(problem.size), cast(bool, Static(False))
            to_user = Basis(
                problem.scaling.to_outer(identity).T, problem.scaling.to_inner(identity), no_intercept
            )
        else:
            center, scale, intercept, _ = problem.scaling
            to_user = traceable_scaling(center, scale, intercept)
        batched = (self.batch_size or np.inf) < problem.n_rows
        return linear_setup(problem, to_user, start and start.point, self.rescales, batched)

    def set_up_function(self, function: Function, start: np.ndarray) -> Setup:
        """:meta private:"""
        batched = self.batch_size is not None and self.batch_size < function.n_rows
        return function_setup(function, start, self.rescales_function(function, start), batched)

    def rescales_function(self, function: Function, start: np.ndarray) -> bool:
        """Whether it would work on a rescaled version of a user's own objective.

        :meta private:
        """
        return self.rescales

    def method(self, setup: Setup) -> FirstOrderMethod:
        """:meta private:"""
        size, batches = self.batch_for(setup), None
        if size is not None:
            n_rows = setup.count_rows()
            # Reading all rows for the history must not cost far more than the batches themselves.
            is_cheap = setup.quadratic or n_rows <= _FEW_ROWS
            most = 1 if is_cheap else max(min(n_rows // size, self.max_steps // _FEWEST_RECORDS), 1)
            per_step = max(count for count in range(1, most + 1) if self.max_steps % count == 0)
            batches = Batches(size, per_step, np.int64(n_rows), np.int64(self.seed))
        return FirstOrderMethod(setup.scaled, self.rule(setup, size), np.float64(self.tol), batches)

    def rate(self, setup: Setup, optimum: np.ndarray) -> float | None:
        """The factor by which a step shrinks the gap near this optimum, where theory gives one cheaply.

        :meta private:
        """
        if setup.spectrum_at is None or len(optimum) > _MOST_FOR_THEORY or setup.scaled.penalty is not None:
            return None
        if self.batch_for(setup) is not None:
            return None
        spectrum = setup.spectrum_at(optimum)
        # An error along a flat direction adds nothing to the gap.
        curvatures = spectrum[spectrum > EPS**0.75 * spectrum[-1]]
        factors = self.rule(setup, None).contractions(setup.scaled.unravel(setup.start), curvatures)
        return None if factors is None or not len(factors) else float(factors.max() ** 2)

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        found = self._descend(self.set_up_problem(problem, start))
        if not np.isfinite(found.history.value[0]):
            raise undefined_loss(problem, found.history.point[0])
        if problem.constrained:
            # Scaling there and back may leave a point a rounding error off its bound.
            point = problem.penalty.project(found.point)
            for end in (problem.penalty.low, problem.penalty.high):
                point = np.where(np.isclose(point, end, rtol=4 * EPS, atol=0), end, point)
            found = replace(found, point=point)
        if problem.loss.is_squared and found.value < LEAST_MISFIT * problem.columns.response_spread**2:
            found = replace(found, value=gram.from_rows(problem, found.point, hessian=False).value)
        return found

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        return self._descend(self.set_up_function(function, start))

    def _descend(self, setup: Setup) -> Solution:
        name, size = type(self).__name__, self.batch_for(setup)
        with using_xla():
            method = self.method(setup)
            state, history, steps = run_in_stretches(method, setup, self.max_steps, self.final_tol, name)
            if state.count == 0 and self.ends_on_last_point(setup):
                # A zero gradient at the start does not hold such an optimiser there.
                method = method._replace(tol=np.float64(0))
                state, history, steps = run_in_stretches(method, setup, self.max_steps, self.final_tol, name)
            best, last = jax.device_get((state.best, state.at))
            has_settled = best.distance <= self.final_tol and np.array_equal(best.point, last.point)
            ends_on_last = state.status != DIVERGED and not has_settled and self.ends_on_last_point(setup)
        best = last if ends_on_last else best
        taken = int(state.count) * (method.batches.per_step if method.batches else 1)
        rose = size is None and history.value[-1] > history.value[0] + NO_RISE * abs(history.value[0])
        diverged = state.status == DIVERGED or (rose and not ends_on_last)
        point, value = setup.scaled.params(best.point), float(best.value * setup.scaled.unit)
        found = Solution(
            point, value, history, steps=steps, params=best.point if setup.is_in_user_units else None
        )
        if best.distance <= self.final_tol:
            return found
        if diverged:
            status = Status.DIVERGENCE
        else:
            status = Status.FIXED_LENGTH if self.tol == 0 else Status.STEP_LIMIT
        if ends_on_last:
            return found.failing(status, _NOT_CERTIFIABLE.format(name=name, steps=taken))
        return found.failing(status, self._failure(setup, diverged, taken, float(best.distance), size))

    def _failure(
        self, setup: Setup, diverged: bool, steps: int, distance: float, batch_size: int | None
    ) -> str:
        name = type(self).__name__
        if diverged:
            top = np.abs(setup.spectrum()).max()
            message = f"{name} diverged within {steps} steps; the result is its best point."
            if top > 0:
                message += f" The largest stable step for gradient descent is 2/L = {2 / top:.4g}."
            return message
        advice = "Raise max_steps"
        if batch_size:
            advice = "Mini-batches add noise: let the step decay, or use all rows"
        return (
            f"{name} had not converged after {steps} steps (optimality {distance:.1e}, tol {self.tol:g}); "
            f"the result is its best point. {advice}, or leave solver out for an exact one."
        )

"""Run a first-order method as one compiled loop, in stretches short enough for Ctrl-C and a progress bar."""

import time
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg import progress
from jaxreg.backend import Array
from jaxreg.problem import Problem, least_squares
from jaxreg.problem.function import Function
from jaxreg.solvers.drivers import in_trace
from jaxreg.solvers.exact import Newton
from jaxreg.solvers.first_order.general import function_walk
from jaxreg.solvers.first_order.linear import linear_walk
from jaxreg.solvers.first_order.method import Batches, FirstOrderMethod, FirstOrderState, Rule
from jaxreg.solvers.first_order.surface import Surface, Walk
from jaxreg.solvers.host.smooth import undefined_loss
from jaxreg.solvers.skeleton import (
    CONVERGED,
    DIVERGED,
    RUNNING,
    Solution,
    Solver,
    Start,
    Visit,
    check_settings,
    stacked,
)
from jaxreg.tracing import specialised

_TOLERANCE = 1e-9
_RESOLUTION = 1e-7  # Values cannot tell closer points apart, so a search on values alone stops near here.
_HISTORY_CELLS = 2**25


@dataclass(frozen=True, kw_only=True)
class FirstOrderSolver(Solver):
    """The settings and the loop that `GradientDescent` and `Optax` share."""

    max_steps: int = 10_000
    tol: float = _TOLERANCE
    batch_size: int | None = None
    seed: int = 0
    standardize: bool | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)
        if self.batch_size is not None and not (
            isinstance(self.batch_size, int | np.integer) and self.batch_size > 0
        ):
            raise ValueError(f"batch_size must be a whole number above zero, not {self.batch_size!r}.")

    @abstractmethod
    def rule(self, walk: Walk, batch_size: int | None) -> Rule:
        """The update for this walk."""

    @property
    def rescales(self) -> bool:
        return self.standardize is not False

    def run(self, problem: Problem, start: Start | None) -> Solution:
        frame, batched = problem.frame, (self.batch_size or np.inf) < problem.n_rows
        walk = linear_walk(problem, start and start.point, self.rescales, batched)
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
            found = replace(found, point=problem.penalty.clip(found.point))
        if problem.loss.is_squared and found.value < 1e-5 * problem.columns.response_spread**2:
            found = replace(found, value=least_squares.from_rows(problem, found.point, hessian=False).value)
        if not problem.loss.family.attained and np.any(problem.penalty.l1 + problem.penalty.l2 == 0):
            # Gradients vanish on separated data too; only Newton's steps show that no minimum exists.
            Newton().run(problem, None)
        return found

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        return self._walk(function_walk(function, start, self.rescales))

    def _walk(self, walk: Walk) -> Solution:
        size = self.batch_size if self.batch_size and self.batch_size < walk.count_rows() else None
        n_rows = walk.count_rows() if size else 0
        # Reading all rows for the history must not cost far more than the batches themselves.
        per_step = (
            1
            if size is None or walk.quadratic or n_rows <= 20_000
            else min(n_rows // size, self.max_steps // 20) or 1
        )
        per_step = max(count for count in range(1, per_step + 1) if self.max_steps % count == 0)
        total, capacity = self.max_steps // per_step, int(np.clip(2**20 // len(walk.start), 1, 2048))
        keep_every = -(-(total + 1) * len(walk.start) // _HISTORY_CELLS)

        def method(surface: Surface, rule: Rule, tol: Array, *numbers: Array) -> FirstOrderMethod:
            return FirstOrderMethod(surface, rule, tol, Batches(size, per_step, *numbers) if size else None)

        def stretch(
            setup: tuple[Any, ...], state: FirstOrderState, limit: Array
        ) -> tuple[FirstOrderState, Visit]:
            stepper, surface = method(*setup), setup[0]

            def record(state: FirstOrderState) -> Visit:
                point, value, gradient, _ = state.at
                return Visit(
                    surface.origin + surface.scale * point,
                    value * surface.unit,
                    surface.steepest(point, gradient),
                )

            return in_trace(stepper, stepper.evaluate, state, limit, record, capacity)

        with jax.enable_x64(True):
            numbers = (np.float64(self.tol), np.int64(n_rows), np.int64(self.seed))
            setup = jax.device_put((walk.surface, self.rule(walk, size), *numbers))
            state = specialised(lambda setup, u: method(*setup).init(u), setup, walk.start)(setup, walk.start)
            advance = specialised(stretch, setup, state, np.int64(0))
            visits, steps, count, length = [], [], -1, 16 if not walk.quadratic or size else capacity
            while count < total and state.status == RUNNING:
                began, before = time.perf_counter(), count
                state, log = advance(setup, state, np.int64(min(count + min(length, capacity), total)))
                count = int(state.count)
                length = max(1, int(length * min(8, 0.2 / (time.perf_counter() - began))))
                numbered = np.arange(before + 1, count + 1)
                kept = np.flatnonzero(
                    (numbered % keep_every == 0)
                    & (np.isfinite(np.asarray(log.value)[: len(numbered)]) | (numbered == 0))
                )
                visits.append(Visit(*(np.asarray(part)[kept] for part in log)))
                steps.append(numbered[kept] * per_step)
                progress.report(type(self).__name__, count * per_step, self.max_steps)
                state = state._replace(status=np.asarray(state.status), best=jax.device_get(state.best))
                if walk.recheck is not None and (state.status != RUNNING or count == total):
                    surface, best = walk.recheck(state.best.point), state.best
                    distance = np.asarray(surface.distance(surface.steepest(best.point, best.gradient)))
                    again = state.status == CONVERGED and not distance <= self.tol
                    state = state._replace(
                        best=best._replace(distance=distance), status=state.status * (not again)
                    )
                    setup = (jax.device_put(surface), *setup[1:])

        surface, best, trail = walk.surface, state.best, stacked(visits)
        diverged = state.status == DIVERGED or (
            trail.value[-1] > trail.value[0] + 1e-9 * abs(trail.value[0]) and size is None
        )
        passed = best.distance <= (_RESOLUTION if self.tol in (0, _TOLERANCE) else self.tol)
        return Solution(
            surface.origin + surface.scale * best.point,
            float(best.value * surface.unit),
            trail,
            None if passed else self._failure(walk, diverged, count * per_step, float(best.distance), size),
            expected=self.tol == 0 and not diverged,
            steps=np.concatenate(steps),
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

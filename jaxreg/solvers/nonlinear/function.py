"""Newton's method for any smooth objective: with the whole Hessian, or with its products alone."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.linalg.krylov import conjugate_gradients, equilibrated
from jaxreg.objectives import Evaluation
from jaxreg.objectives.function import Derivatives, Function, rounding
from jaxreg.objectives.rewriting import STEEP
from jaxreg.solvers.base import RUNNING, Iterate, Solution, Status
from jaxreg.solvers.certify.local.functions import DENSE, FunctionTest
from jaxreg.solvers.certify.local.verdict import Verdict
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState
from jaxreg.solvers.nonlinear.kinks import narrowed, with_kinks
from jaxreg.solvers.nonlinear.marquardt import FIRST_STEP, MarquardtMethod
from jaxreg.solvers.nonlinear.monitor import Monitor
from jaxreg.solvers.nonlinear.restarts import joined, until_certified
from jaxreg.solvers.recording import outcome

_MOST_DESCENTS = 12
_STEPS_BEFORE_SMOOTHING = 50  # A minimum that lies on no kink is usually found by then.
_STEP_SHARE = 1e-3  # Of `tol`: ill-conditioning inflates the norm against which a step is measured.
_START_SHARE = 1e-3  # A parameter that passes near zero keeps this much of its first size,
_VALUE_SHARE = 1e-6  # and a point next to zero gets its scale from this much of the value.
_MOST_NORM = 1e12  # In values: the most that a distant point's squared norm counts for.
_LEAST_CURVATURE = 1e-3  # Of slope over size: a parameter with less moves by some times its size at first.
_MEMORY = 0.3  # A true Hessian's diagonal changes faster than Gauss-Newton's, so less of it is kept.
# Without the Hessian:
_EQUILIBRATE_EVERY = 10  # Steps. It costs up to a hundred products.
_FORCING = 1e-4, 0.1  # The least and the most residual that conjugate gradients may leave.
_UPHILL = 1e3  # In roundings: a rise that is surely real.
_PATIENCE = 200  # Rejections in a row.
_TINY = float(np.finfo(float).tiny)


def newton_on_function(
    function: Function, start: np.ndarray, tol: float, max_steps: int, is_restart: bool = False
) -> Solution:
    """One descent, in scales that are taken at `start`."""
    tol, derivatives = _STEP_SHARE * tol, Derivatives(function, start)
    test = FunctionTest(derivatives, tol)
    # A step into overflow is best refused at first, but the minimum may lie beyond it.
    if not (is_restart or function.primitives & STEEP or derivatives.is_singular(start)):
        derivatives = Derivatives(function, start, guards=False)

    def evaluate(point: np.ndarray) -> Iterate:
        return Iterate(point, *derivatives.value_and_gradient(point))

    first = evaluate(start)
    if len(start) <= DENSE:
        method: _Dense | _Subspace = _Dense(derivatives, first, tol, max_steps)
    else:
        method = _Subspace(derivatives, first, tol)
    monitor = Monitor(method, test, first)
    state = drive(monitor, evaluate, method.start, max_steps)
    # Where it can get no lower, it is for the optimality test to say whether that will do.
    status, message = monitor.ending or (outcome(state) if state.status == RUNNING else (Status.STOPPED, ""))
    return replace(monitor.solution(state.point), status=status, message=message)


def certified_minimum(function: Function, solution: Solution, tol: float, max_steps: int) -> Solution:
    """From the end of `newton_on_function`, the certified one."""

    def descend(verdict: Verdict, steps_left: int) -> Solution:
        return newton_on_function(function, verdict.lowest, tol, steps_left, is_restart=True)

    test = FunctionTest(Derivatives(function, solution.history.point[0]), _STEP_SHARE * tol)
    return until_certified(test, solution, descend, max_steps, _MOST_DESCENTS)


def newton_minimum(function: Function, start: np.ndarray, tol: float, max_steps: int) -> Solution:
    """The certified end of Newton's method. Where kinks defeat it, they are smoothed."""

    def unsmoothed(steps: int) -> Solution:
        return certified_minimum(function, newton_on_function(function, start, tol, steps), tol, steps)

    smoothings = with_kinks(function, start) if max_steps > _STEPS_BEFORE_SMOOTHING else None
    if smoothings is None:
        return unsmoothed(max_steps)
    first = unsmoothed(_STEPS_BEFORE_SMOOTHING)
    if first.converged:
        return first
    found = narrowed(function, smoothings, first, _STEP_SHARE * tol)
    return unsmoothed(max_steps) if found is None else joined(first, found)


def _evaluation(new: Iterate, diagonal: np.ndarray, first: Iterate) -> Evaluation:
    """With the sizes that a linear model would take from its rows, from the Hessian's `diagonal`.

    A descent then stops once Newton's step is tiny beside both the parameters and the values.
    """
    point, value, gradient = new
    squared_norm = diagonal @ np.hypot(point, _START_SHARE * first.point) ** 2
    squared_norm = min(squared_norm, _MOST_NORM * (abs(value) + abs(first.value - value)))
    slope = np.sqrt(squared_norm + _VALUE_SHARE * abs(value))
    size = np.sqrt(diagonal @ point**2)
    return Evaluation(value, gradient, None, slope, np.float64(1), size, rounding(*new), 0)


class _Dense:
    """Levenberg-Marquardt steps on the whole Hessian."""

    def __init__(self, derivatives: Derivatives, first: Iterate, tol: float, max_steps: int) -> None:
        self.derivatives, self.first = derivatives, first
        at = self._evaluation(first)
        least = _LEAST_CURVATURE * abs(at.gradient) / np.maximum(abs(first.point), 1)
        scales = np.maximum(abs(at.hessian.diagonal()), least)
        scales = np.where(scales > 0, scales, 1)
        patience = NewtonMethod.patience + max_steps // 2
        self.method = MarquardtMethod(None, np.diag(scales), tol, patience=patience, memory=_MEMORY)
        radius = FIRST_STEP * np.sqrt(at.gradient**2 @ (1 / scales))
        self.start = self.method.init(first.point, at, radius or 1)

    def step(self, state: NewtonState, new: Iterate) -> NewtonState:
        return self.method.step(state, self._evaluation(new))

    def _evaluation(self, new: Iterate) -> Evaluation:
        hessian = self.derivatives.hessian(new.point)
        return _evaluation(new, abs(hessian.diagonal()), self.first)._replace(hessian=hessian)


class _Subspace:
    """Newton's steps within a few directions: the gradient, the last step, and conjugate gradients'."""

    inner: NewtonState
    """In the coordinates of `basis`."""

    def __init__(self, derivatives: Derivatives, first: Iterate, tol: float) -> None:
        self.derivatives, self.first, self.tol = derivatives, first, tol
        self.rng, self.moves, self.steepest = np.random.default_rng(0), 0, _TINY
        self.roots = np.ones_like(first.point)
        """Of the Hessian's diagonal, roughly. The directions are orthonormal in parameters times these."""
        self.start = self._renewed(first, np.zeros_like(first.point), 1 / FIRST_STEP, 0)

    def step(self, state: NewtonState, new: Iterate) -> NewtonState:
        at = _evaluation(new, self.roots**2, self.first)
        # The Hessian is the old one, so it must not vouch for a step that went uphill.
        hessian = self.inner.at.hessian * (at.value <= state.at.value + _UPHILL * state.at.rounding)
        within = at._replace(gradient=at.gradient @ self.basis, hessian=hessian)
        self.inner = self.method.step(self.inner, within)
        if not self.inner.moved:
            return self._lifted(state.point, state.at)
        # The stopping test is valid only on fresh directions, so it waits for those.
        self.moves += 1
        renewed = self._renewed(new, new.point - state.point, self.inner.damping, self.inner.count)
        return renewed._replace(moved=True)

    def _renewed(self, here: Iterate, last_move: np.ndarray, damping: float, count: int) -> NewtonState:
        """The state with fresh directions at a point."""
        times = partial(self.derivatives.hessian_times, here.point)
        if self.moves % _EQUILIBRATE_EVERY == 0:
            self.roots = equilibrated(times, self.roots, self.rng)

        def scaled(vector: np.ndarray) -> np.ndarray:
            return times(vector / self.roots) / self.roots

        slope = here.gradient / self.roots
        self.steepest = max(self.steepest, float(np.linalg.norm(slope)))
        forcing = np.clip(np.sqrt(np.linalg.norm(slope) / self.steepest), *_FORCING)
        directions = [*conjugate_gradients(scaled, -slope, damping, forcing), slope, last_move * self.roots]
        columns = [direction for direction in directions if direction is not None and direction.any()]
        basis = np.linalg.qr(np.transpose(columns or [self.roots]))[0]
        hessian = basis.T @ np.transpose([scaled(column) for column in basis.T])
        self.basis = basis / self.roots[:, None]

        at = _evaluation(here, self.roots**2, self.first)
        within = at._replace(gradient=at.gradient @ self.basis, hessian=(hessian + hessian.T) / 2)
        radius = np.linalg.norm(within.gradient) / max(damping, _TINY) or 1
        self.method = NewtonMethod(None, np.eye(len(hessian)), self.tol, patience=_PATIENCE)
        self.inner = self.method.init(np.zeros(len(hessian)), within, radius)._replace(count=count)
        return self._lifted(here.point, at)

    def _lifted(self, origin: np.ndarray, at: Evaluation) -> NewtonState:
        """The state within the subspace, in the function's own parameters."""
        point, trial = (origin + self.basis @ within for within in (self.inner.point, self.inner.trial))
        return self.inner._replace(point=point, trial=trial, at=at)

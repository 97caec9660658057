"""Newton's method for any smooth objective: with the whole Hessian, or with its products alone."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.objectives import Evaluation
from jaxreg.objectives.function import Derivatives, Function
from jaxreg.objectives.rewriting import PIECEWISE, STEEP
from jaxreg.solvers.base import RUNNING, Iterate, Solution, Status, stacked
from jaxreg.solvers.certify.local.functions import DENSE, certify_function
from jaxreg.solvers.certify.local.messages import FADING, KINKED, UNBOUNDED, function_failure
from jaxreg.solvers.certify.local.verdict import Finding, Pursuit, Verdict
from jaxreg.solvers.drivers import on_host
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState
from jaxreg.solvers.nonlinear.krylov import conjugate_gradients, equilibrated
from jaxreg.solvers.nonlinear.marquardt import MarquardtMethod
from jaxreg.solvers.recording import outcome

_ABYSS = 1e100
_HISTORY_CELLS = 2**24
_MOST_DESCENTS = 12
_LOOK_EVERY = 50
_STEP_SHARE = 1e-3
"""Of `tol`. A step is measured against the parameters' whole effect, which ill-conditioning inflates."""


def newton_on_function(function: Function, start: np.ndarray, tol: float, max_steps: int) -> Solution:
    """Descend, and again from any lower point that the optimality test comes upon."""
    run = _Run(Derivatives(function, start), start, _STEP_SHARE * tol)
    point, trouble, flat = _pursued(run, max_steps)
    value, gradient = run.derivatives.value_and_gradient(point)
    if not np.array_equal(point, run.iterates[-1][1].point):
        run.record(point, value, gradient)
    steps, iterates = zip(*run.iterates, strict=True)
    found = Solution(point, value, stacked(iterates), steps=np.array(steps), flat=flat)
    return found.failing(Status.NOT_OPTIMAL, trouble) if trouble else found


def _pursued(run: "_Run", max_steps: int) -> tuple[np.ndarray, str | None, bool]:
    """The last point, why it is no minimum if it is none, and whether it is a flat one."""
    origin, pursuit = run.start, Pursuit()
    for descents in itertools.count(1):
        state = run.descend(origin, max_steps)
        if run.escape or (state.status == RUNNING and not run.spent):
            return state.point, run.escape or outcome(state._replace(count=run.count))[1], False
        point, verdict = run.certify(state.point)
        if pursuit.is_endless(verdict):
            plunged = state.at.value < -(_ABYSS**0.1) * (1 + abs(run.first))
            return point, UNBOUNDED if plunged else FADING, False
        if verdict.passed or np.array_equal(verdict.lowest, point):
            return point, function_failure(verdict), bool(verdict.finding == Finding.FLAT)
        if descents == _MOST_DESCENTS:
            break
        origin, pursuit = verdict.lowest, pursuit.after(point, verdict)
        run.count += 1
        run.record(origin, *run.derivatives.value_and_gradient(origin))
    if verdict.finding == Finding.SADDLE:
        # A saddle is left in one descent. What wears out so many is a valley.
        verdict = verdict._replace(finding=Finding.SHORT)
    return point, function_failure(verdict), False


class _Run:
    """The descents from one start, and their history."""

    def __init__(self, derivatives: Derivatives, start: np.ndarray, tol: float) -> None:
        self.derivatives, self.start, self.tol = derivatives, start, tol
        self.first, gradient = derivatives.value_and_gradient(start)
        self.iterates, self.count, self.moves, self.stride = (
            [(0, Iterate(start, self.first, gradient))],
            0,
            0,
            1,
        )
        self.looked, self.escape = (0, start, self.first), ""
        self.origin, self.height = start, self.first
        self.spent = False
        """Whether the last descent was stopped because its steps had ceased to gain anything."""
        self.tested_at = 0

    def descend(self, origin: np.ndarray, max_steps: int) -> NewtonState:
        """One descent, in scales that are taken afresh at `origin`."""
        self.origin, self.height = origin, self.derivatives.value_and_gradient(origin)[0]
        self.spent = False
        # A step into overflow is best refused at first, but the minimum may lie beyond it.
        derivatives = self.derivatives
        steep = bool(derivatives.function.primitives & STEEP)
        derivatives.mends = steep or self.count > 0 or derivatives.is_singular(origin)
        state = (self.dense if len(origin) <= DENSE else self.matrix_free)(origin, max_steps)
        derivatives.mends = True
        return state

    def certify(self, point: np.ndarray) -> tuple[np.ndarray, Verdict]:
        visited = np.array([visit.point for _, visit in self.iterates])
        return certify_function(self.derivatives, point, visited, self.tol)

    def record(self, point: np.ndarray, value: float, gradient: np.ndarray) -> None:
        """Keep the last point, and of the others every second one each time that they fill the memory."""
        if self.moves % self.stride:
            self.iterates.pop()
        self.moves += 1
        self.iterates.append((self.moves, Iterate(point, value, gradient)))
        if (
            len(self.iterates) * len(point) > _HISTORY_CELLS
            and len(self.iterates) % 2
            and len(self.iterates) > 4
        ):
            self.iterates, self.stride = self.iterates[::2], 2 * self.stride

    def going(self, state: NewtonState, max_steps: int) -> bool:
        """Whether to take another step. Now and then it looks whether more steps would be wasted."""
        point, value = state.point, state.at.value
        if value < -_ABYSS * (1 + abs(self.first)):
            self.escape = UNBOUNDED
        elif abs(point).max() > _ABYSS**0.5 * (1 + abs(self.start).max()) and self.count > 3 * _LOOK_EVERY:
            self.escape = FADING
        elif self.count >= self.looked[0] + _LOOK_EVERY:
            move, gain = point - self.looked[1], self.looked[2] - value
            self.looked = (self.count, point, value)
            falls = [value - self.derivatives.value_and_gradient(point + t * move)[0] for t in (1, 1e6, 1e30)]
            if falls[0] > 0 and falls[1] > 1e5 * falls[0] and falls[2] > 1e29 * falls[0]:
                self.escape = UNBOUNDED
            elif gain <= 1e-4 * min(abs(value), self.first - value) and self._straddles_kink():
                self.escape = KINKED
            elif gain <= state.at.rounding + EPS * (self.first - value):
                self.spent = not move.any() or self._is_on_asymptote(point)
        return bool(state.status == RUNNING and self.count < max_steps and not (self.escape or self.spent))

    def _is_on_asymptote(self, point: np.ndarray) -> bool:
        """Under a large constant, steps that gain nothing visible may still be on their way to a minimum."""
        if self.count < 2 * self.tested_at:
            return False
        self.tested_at = self.count
        return self.certify(point)[1].finding in (Finding.ASYMPTOTE, Finding.PLATEAU)

    def _straddles_kink(self) -> bool:
        """Whether the slope jumps within a few of the last steps.

        Bisection closes in on the sharpest turn. That of a smooth function shrinks with the interval.
        """
        if not self.derivatives.function.primitives & PIECEWISE:
            return False
        points = [visit.point for _, visit in self.iterates[-2:]]
        point, move = points[-1], 8 * (points[-1] - points[0])

        def slope(share: float) -> float:
            value, gradient = self.derivatives.value_and_gradient(point + share * move)
            return gradient @ move if np.isfinite(value) else np.nan

        low, high = -1.0, 1.0
        low_slope, high_slope = slope(low), slope(high)
        whole_turn = high_slope - low_slope
        if not whole_turn > 1e3 * abs(move @ self.derivatives.hessian_times(point, move)):
            return False
        for _ in range(40):
            middle = (low + high) / 2
            middle_slope = slope(middle)
            if middle_slope - low_slope > high_slope - middle_slope:
                high, high_slope = middle, middle_slope
            else:
                low, low_slope = middle, middle_slope
        return bool(high_slope - low_slope > whole_turn / 100)

    def evaluation(self, point: np.ndarray, diagonal: np.ndarray) -> Evaluation:
        """The value and gradient, with the sizes that a linear model would take from its rows.

        The descent then stops once Newton's step is tiny beside both the parameters and the values.
        """
        value, gradient = self.derivatives.value_and_gradient(point)
        extent = np.hypot(point, 1e-3 * self.origin)
        squares = abs(diagonal) @ extent**2
        energy = min(squares, 1e12 * (abs(value) + abs(self.height - value))) + 1e-6 * abs(value)
        rounding = 8 * EPS * (abs(value) + abs(gradient) @ abs(point))
        size = np.sqrt(abs(diagonal) @ point**2)
        return Evaluation(value, gradient, None, np.sqrt(energy), np.float64(1), size, rounding, 0)

    def dense(self, point: np.ndarray, max_steps: int) -> NewtonState:
        def evaluate(point: np.ndarray) -> Evaluation:
            hessian = self.derivatives.hessian(point)
            return self.evaluation(point, hessian.diagonal())._replace(hessian=hessian)

        def watch(state: NewtonState) -> None:
            if state.moved:
                self.record(state.point, state.at.value, state.at.gradient)

        at = evaluate(point)
        # A parameter with no curvature moves by some times its own size at first.
        scales = np.maximum(abs(np.diag(at.hessian)), abs(at.gradient) / np.maximum(abs(point), 1) / 1e3)
        scales = np.where(scales > 0, scales, 1)
        method = MarquardtMethod(None, np.diag(scales), self.tol, patience=max_steps // 2 + 60, memory=0.3)
        state = method.init(point, at, 30 * np.sqrt(at.gradient**2 @ (1 / scales)) or 1)._replace(
            count=self.count
        )
        while self.going(state, max_steps):
            state = on_host(method, evaluate, state, state.count + 1, watch)
            self.count += 1
        return state

    def matrix_free(self, point: np.ndarray, max_steps: int) -> NewtonState:
        """Each step is Newton's within a few directions, the chief of them from conjugate gradients."""
        rng, last, damping = np.random.default_rng(0), np.zeros_like(point), 1 / 30
        roots, steepest = np.ones_like(point), 0.0
        for turn in itertools.count():
            times = partial(self.derivatives.hessian_times, point)
            roots = roots if turn % 10 else equilibrated(times, roots, rng)
            at = self.evaluation(point, roots**2)
            slope = at.gradient / roots
            steepest = max(steepest, float(np.linalg.norm(slope)), 1e-300)

            def scaled(vector: np.ndarray, times: Callable = times, roots: np.ndarray = roots) -> np.ndarray:
                return times(vector / roots) / roots

            accuracy = np.clip(np.sqrt(np.linalg.norm(slope) / steepest), 1e-4, 0.1)
            directions = [*conjugate_gradients(scaled, -slope, damping, accuracy), slope, last * roots]
            basis = np.linalg.qr(
                np.transpose([d for d in directions if d is not None and d.any()] or [roots])
            )[0]
            hessian = basis.T @ np.transpose([scaled(column) for column in basis.T])
            state = self._within(
                point, basis / roots[:, None], at, (hessian + hessian.T) / 2, roots, damping, max_steps
            )
            last, damping = basis @ state.point / roots, state.damping
            point, state = point + last, state._replace(point=point + last)
            if state.moved:
                self.record(point, state.at.value, state.search)
            progress.report("solving", self.count)
            if not self.going(state, max_steps):
                break
        return state

    def _within(
        self,
        point: np.ndarray,
        basis: np.ndarray,
        at: Evaluation,
        hessian: np.ndarray,
        roots: np.ndarray,
        damping: float,
        max_steps: int,
    ) -> NewtonState:
        """One accepted step from `point` along the basis. `search` holds the whole gradient after it."""
        origin = np.zeros(len(hessian))
        method = NewtonMethod(None, np.eye(len(origin)), self.tol, patience=200)
        at = at._replace(gradient=at.gradient @ basis, hessian=hessian)
        state = method.init(origin, at, np.linalg.norm(at.gradient) / max(damping, 1e-300) or 1)
        while state.status == RUNNING and not state.moved and self.count < max_steps:
            new = self.evaluation(point + basis @ state.trial, roots**2)
            # The Hessian is the old one, so it must not vouch for a step that went uphill.
            stale = hessian * (new.value <= at.value + 1e3 * at.rounding)
            stepped = method.step(state, new._replace(gradient=new.gradient @ basis, hessian=stale))
            self.count += 1
            if stepped.moved:
                # The test is valid only on fresh directions, so it waits for those.
                return stepped._replace(point=state.trial, status=state.status, search=new.gradient)
            state = stepped
        return state

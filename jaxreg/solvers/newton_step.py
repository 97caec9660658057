"""Newton's method, proximal for l1 terms and bounds, and damped in the manner of Levenberg and Marquardt."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, Integer, Scalar, cond, epsilon, namespace, rarely, select
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives import Evaluation
from jaxreg.objectives.base import Objective
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import CONVERGED, RUNNING, STALLED

ARMIJO = 1e-4
"""The share of its predicted decrease that a step must achieve."""
FIRST_RADIUS = 100
"""The first step may be this many typical ones long."""
_SLOPE_AGREES, _CURVATURE_AGREES = 0.2, 0.3  # How far a quadratic model may miss, as shares.
_ROUNDING_RISE = 1e6  # In decrements: the most that a value may rise where the model holds.
_LEAST_SHRINK, _MOST_SHRINK = 0.7, 0.1  # Of a rejected step.
_BLIND_SHRINK = 0.3  # Where its slopes do not say how far.
_BROKEN_SUBPROBLEM = 1e6  # A squared KKT residual this far above the allowed one is no convergence.
_VISIBLE = 1e4  # A decrease of this many rounding errors is sure to be seen.
_FREE_STEP = 1e4  # The last step's squared length may be this many times the allowed one.


class NewtonState(NamedTuple):
    point: Array
    at: Evaluation
    trial: Array
    damping: Scalar
    residual: Scalar
    """The size of the KKT residual."""
    decrement: Scalar
    """The Newton decrement, squared: twice the decrease that the model predicts of the trial."""
    status: Integer
    count: Integer  # type: ignore[assignment]
    rejections: Integer
    moved: Integer
    """Whether the last trial was accepted."""
    search: Any = None
    """The state of a line search, in a method that has one."""


@dataclass(frozen=True)
class NewtonMethod:
    """Each trial minimises the quadratic model plus `damping * step' metric step / 2`.

    The optimality test compares the decrement with the rows' slopes: it asks that the slopes be orthogonal
    to the columns to within `tol`, which no change of units or offsets affects.
    """

    penalty: Regularizer | None
    """None where no parameter has a kink or a bound."""
    metric: Array
    tol: Scalar
    convex: bool = False
    """Whether the Hessian is known to be positive semi-definite."""
    patience: Integer = 60
    """How many rejections to bear."""
    _units: Array = field(init=False)
    """The metric's diagonal, with 1 for a parameter that changes no prediction."""

    def __post_init__(self) -> None:
        diagonal = self.metric.diagonal()
        object.__setattr__(self, "_units", diagonal + (diagonal == 0))

    def init(self, point: Array, at: Evaluation, radius: Scalar) -> NewtonState:
        """The first trial changes the predictions by about `radius` at most."""
        xp = namespace(point)
        zero, usable, residual = xp.zeros((), int)[()], is_finite(at), self._residual(point, at)
        state = NewtonState(
            point, at, point, residual / radius, residual, 0 * residual, zero + RUNNING, zero, zero, zero > 0
        )
        stalled = state._replace(status=zero + STALLED)
        return select(usable, self.propose(state), stalled) if xp is not np or usable else stalled

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        old, move = state.at, state.trial - state.point
        decrement, rise, slope_change = (
            state.decrement,
            new.value - old.value,
            (new.gradient - old.gradient) @ move,
        )
        passes_armijo = rise <= -ARMIJO * decrement
        # Where the values tie, the slopes at both ends show that the step did not overshoot.
        is_tied = (abs(rise) <= old.rounding) & (slope_change <= 1.5 * decrement)
        improved, finite = passes_armijo | is_tied, is_finite(new)

        def model_holds() -> Array:
            """Values can be all rounding, as in log(cosh(tiny)); a model true at both ends needs none."""
            curvature, new_curvature = move @ old.hessian @ move, move @ new.hessian @ move
            return (
                (abs(slope_change - curvature) < _SLOPE_AGREES * curvature)
                & (abs(new_curvature - curvature) < _CURVATURE_AGREES * curvature)
                & (rise <= _ROUNDING_RISE * decrement)
            )

        def stiffened() -> NewtonState:
            xp = namespace(move)
            shrink = xp.where(
                slope_change > decrement,
                xp.clip(decrement / slope_change, _MOST_SHRINK, _LEAST_SHRINK),
                xp.where(finite, _BLIND_SHRINK, _MOST_SHRINK),
            )
            damping = state.damping + decrement / (move @ self.metric @ move) * (1 / shrink - 1)
            return self.rejected(state, state.rejections >= self.patience)._replace(damping=damping)

        accepted = finite & cond(improved, lambda: improved, model_holds)
        return self.propose(cond(accepted, lambda: self.accepted(state, new, state.damping), stiffened))

    def accepted(self, state: NewtonState, new: Evaluation, damping: Scalar) -> NewtonState:
        """The state at the trial. The damping fades with the gradient, which keeps convergence quadratic."""
        residual = self._residual(state.trial, new)
        damping = damping * select(residual < state.residual, residual / state.residual, 1.0) / 4
        moved = state.moved | True
        return state._replace(
            point=state.trial, at=new, damping=damping, residual=residual, count=state.count + 1, moved=moved
        )

    def rejected(self, state: NewtonState, hopeless: Array) -> NewtonState:
        """The state after a wasted trial. Rounding can defeat every step from a point that is level."""
        is_stationary = (
            state.residual <= self.tol * state.at.slope + slope_noise(state.at) * len(state.point) ** 0.5
        )
        status = state.status + hopeless * select(is_stationary, CONVERGED, STALLED)
        return state._replace(
            status=status, moved=state.moved & False, count=state.count + 1, rejections=state.rejections + 1
        )

    def propose(self, state: NewtonState) -> NewtonState:
        """The state with its next trial, or with the optimality test passed."""
        xp, eps, point, at = namespace(state.point), epsilon(state.point), state.point, state.at
        stiffness, diagonal = at.curvature + state.damping, abs(at.hessian.diagonal())
        # The floors keep a singular Hessian, and directions that change no prediction, solvable.
        damping = select(stiffness > 0, state.damping + 4 * eps * at.curvature, 1.0)
        floor = diagonal + at.curvature * (diagonal == 0) * self._units
        floor = floor * (8 * eps * len(point) ** 0.5) + damping * eps**0.5 * self._units
        added = damping * self.metric + xp.diag(floor)
        matrix = at.hessian + added

        def convexified() -> tuple[Array, Array]:
            matrix = _flipped(at.hessian) + added
            return matrix, cholesky(matrix)

        if self.penalty is None or not self.convex:
            root = cholesky(matrix)
            matrix, root = rarely(~xp.isfinite(root[-1, -1]), convexified, (matrix, root))
        if self.penalty is None:
            trial = point - cholesky_solve(root, at.gradient)
            decrement = at.gradient @ (point - trial)
        else:
            trial = self.penalty.minimize_model(matrix, at.gradient, point)
            decrement = at.gradient @ (point - trial) + self.penalty.nonsmooth_change(trial, point)
            decrement = xp.maximum(decrement, (trial - point) @ matrix @ (trial - point))
        noise = slope_noise(at)
        allowed, move = (self.tol * at.slope) ** 2 + noise**2, trial - point
        # Where the Hessian is singular, a gradient of pure rounding can still ask for a long step.
        is_stationary = (decrement * stiffness <= allowed) | (state.residual <= noise * len(point) ** 0.5 / 4)
        if self.penalty is not None and not self.penalty.certifies_subproblems:
            # A subproblem that broke down stays where it was, which must not pass for convergence.
            is_stationary &= move.any() | (state.residual**2 <= _BROKEN_SUBPROBLEM * allowed)
        if not self.convex:
            stay = (trial, decrement, is_stationary)
            trial, decrement, is_stationary = rarely(
                is_stationary, lambda: self._leave_saddle(state, stay), stay
            )

        def finished() -> NewtonState:
            # The last step is free, unless it is long: then it runs along a flat direction, unchecked.
            length = (move @ self.metric @ move) ** 0.5
            short = ((length * stiffness) ** 2 <= _FREE_STEP * allowed) & (
                length <= self.longest_unchecked(at)
            )
            last, gradient = select(short, (trial, at.gradient + at.hessian @ move), (point, at.gradient))
            return going._replace(
                point=last, at=at._replace(gradient=gradient), status=0 * state.status + CONVERGED
            )

        status = select(
            is_stationary | (decrement > 0) & (decrement < np.inf), state.status, 0 * state.status + STALLED
        )
        going = state._replace(trial=trial, decrement=decrement, status=status)
        return cond(is_stationary, finished, lambda: going)

    def longest_unchecked(self, at: Evaluation) -> Scalar:
        """How far a last step may change the predictions."""
        # At a point next to zero, the rows' own steps give the scale.
        row_step = at.slope / (at.curvature + (at.curvature == 0))
        # On straight tails those are endless, but no step can be longer than it takes to lose the value.
        descent = abs(at.value) / (at.slope + (at.slope == 0))
        size = at.size + self.tol * namespace(at.gradient).minimum(row_step, 2 * descent)
        return (at.curvature > 0) * (self.tol + epsilon(at.gradient)) ** 0.5 * size

    def _leave_saddle(self, state: NewtonState, stay: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        """At a stationary point, a trial along the most negative curvature, if there is any."""
        xp, point, at = namespace(state.point), state.point, state.at
        free = xp.ones_like(point) if self.penalty is None else self.penalty.is_free(point)
        units = free / xp.sqrt(self._units)
        direction = units * xp.linalg.eigh(at.hessian * units[:, None] * units[None])[1][:, 0]
        # Beside a huge penalty the least eigenvalue is all rounding, but the Rayleigh quotient is not.
        least = direction @ at.hessian @ direction
        length = at.slope / (at.curvature + state.damping)
        # Where every row is stationary too, the first trial is just long enough to show in the value.
        visible = xp.sqrt(_VISIBLE * at.rounding / (abs(least) + (least == 0)))
        length = xp.maximum(length, visible * (state.rejections == 0))
        trial = point + length * direction
        trial = trial if self.penalty is None else self.penalty.project(trial)
        decrement = -least * length**2
        is_saddle = (least < -(epsilon(point) ** 0.5) * at.curvature) & (decrement > at.rounding)
        return select(is_saddle, (trial, decrement, ~is_saddle), stay)

    def _residual(self, point: Array, at: Evaluation) -> Array:
        slope = at.gradient if self.penalty is None else self.penalty.kkt_residual(point, at.gradient)
        return namespace(point).sqrt(slope @ (slope / self._units))


def newton_method(problem: Objective, tol: Scalar) -> NewtonMethod:
    """The method on a problem's exact derivatives."""
    penalty = problem.penalty if problem.constrained else None
    return NewtonMethod(penalty, problem.metric, tol, convex=bool(problem.loss.family.convex))


def default_tolerance(point: Array) -> float:
    """About 2e-9 in float64 and 2e-4 in float32; the last step roughly squares it."""
    return epsilon(point) ** 0.55


def is_finite(at: Evaluation) -> Array:
    """Whether an evaluation can be stepped from."""
    return namespace(at.gradient).isfinite(at.value + at.slope + at.gradient.sum() + at.hessian.sum())


def slope_noise(at: Evaluation) -> Scalar:
    """How far the rounding of its prediction moves a row's slope."""
    return 8 * epsilon(at.gradient) * at.size * at.curvature


def _flipped(matrix: Array) -> Array:
    """The matrix with its negative eigenvalues made positive, whatever the scales of its rows."""
    xp = namespace(matrix)
    scale = xp.sqrt(abs(matrix).max(axis=1, initial=0)) + xp.finfo(matrix.dtype).tiny ** 0.25
    values, vectors = xp.linalg.eigh(matrix / scale[:, None] / scale[None])
    vectors = vectors * scale[:, None]
    return (vectors * (abs(values) + 64 * epsilon(matrix) * abs(values).max())[None]) @ vectors.T

"""Newton's method, proximal for l1 terms and bounds, and damped in the manner of Levenberg and Marquardt."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxreg.backend import Array, cond, epsilon, namespace, select
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.linalg.quadratic import is_inside, least_subgradient, minimise_quadratic
from jaxreg.penalties import Terms
from jaxreg.problem import Evaluation
from jaxreg.solvers.skeleton import CONVERGED, RUNNING, STALLED


class NewtonState(NamedTuple):
    point: Array
    at: Evaluation
    trial: Array
    damping: Array
    decrement: Array
    """Twice the fall that the model expects of the trial."""
    status: Array
    count: Array  # type: ignore[assignment]
    rejections: Array
    moved: Array
    """Whether the last trial was accepted."""


@dataclass(frozen=True)
class NewtonMethod:
    """Each trial minimises the quadratic model plus `damping * step' metric step / 2`.

    The optimality test compares the decrement with the rows' slopes: it asks that the slopes be orthogonal
    to the columns to within `tol`, which no change of units or offsets affects.
    """

    penalty: Terms | None
    """None where no parameter has a kink or a bound."""
    metric: Array
    tol: Array
    convex: bool = False
    """Whether the Hessian is known to be positive semi-definite."""
    width: Array | None = None
    """The half-width of the evaluations' secants. Their values do not match their slopes."""
    patience: Array = 60
    """How many rejections to bear."""

    def init(self, point: Array, at: Evaluation, reach: Array) -> NewtonState:
        """The first trial changes the predictions by about `reach` at most."""
        xp = namespace(point)
        zero, usable = xp.zeros((), int), _is_finite(at)
        damping = self._push(point, at) / reach
        state = NewtonState(point, at, point, damping, 0 * damping, zero, zero, zero, xp.asarray(False))
        return cond(usable, lambda: self._propose(state), lambda: state._replace(status=zero + STALLED))

    def step(self, state: NewtonState, new: Evaluation) -> NewtonState:
        xp, old, move = namespace(state.point), state.at, state.trial - state.point
        fall, bend, rise = state.decrement, move @ old.hessian @ move, new.value - old.value
        turn = (new.gradient - old.gradient) @ move
        if self.width is None:
            improved = (rise <= -1e-4 * fall) | ((abs(rise) <= old.rounding) & (turn <= 1.5 * fall))
        else:
            improved = (turn <= 1.1 * fall) & (rise <= 2 * self.width * old.slope + old.rounding)
        # Values can be all rounding, as in log(cosh(tiny)); a model that holds at both ends needs none.
        holds = (abs(turn - bend) < 0.2 * bend) & (abs(move @ new.hessian @ move - bend) < 0.3 * bend)
        accepted = _is_finite(new) & (improved | (holds & (rise <= fall * 1e6)))

        eased = state.damping * xp.fmin(self._push(state.trial, new) / self._push(state.point, old), 1) / 4
        shrink = xp.where(turn > fall, xp.clip(fall / turn, 0.1, 0.7), xp.where(_is_finite(new), 0.3, 0.1))
        stiffened = state.damping + fall / (move @ self.metric @ move) * (1 / shrink - 1)
        point, at, damping = select(accepted, (state.trial, new, eased), (state.point, old, stiffened))
        counts = {"count": state.count + 1, "rejections": state.rejections + ~accepted}
        return self._propose(state._replace(point=point, at=at, damping=damping, moved=accepted, **counts))

    def _propose(self, state: NewtonState) -> NewtonState:
        xp, eps, point, at = namespace(state.point), epsilon(state.point), state.point, state.at
        stiffness = at.curvature + state.damping
        # The floors keep a singular Hessian, and directions that change no prediction, solvable.
        damping = xp.where(stiffness > 0, state.damping + 4 * eps * at.curvature, 1)
        floor = abs(at.hessian.diagonal()) * (8 * eps * len(point) ** 0.5) + damping * eps**0.5
        added = damping * self.metric + xp.diag(
            floor + 16 * eps * at.curvature * (at.hessian.diagonal() == 0)
        )
        matrix, root = at.hessian + added, cholesky(at.hessian + added)
        definite = xp.isfinite(root.sum())
        matrix = cond(definite, lambda: matrix, lambda: _flipped(at.hessian) + added)

        if self.penalty is None:
            trial = point - cholesky_solve(
                cond(definite, lambda: root, lambda: cholesky(matrix)), at.gradient
            )
            decrement = at.gradient @ (point - trial)
        else:
            trial = minimise_quadratic(matrix, at.gradient, point, *self.penalty.kinks)
            decrement = at.gradient @ (point - trial) + self.penalty.l1 @ (abs(point) - abs(trial))
        move = trial - point
        allowed = (self.tol * at.slope) ** 2 + (8 * eps * at.size * at.curvature) ** 2
        level = (move @ matrix @ move) * stiffness <= allowed
        decrement = xp.maximum(decrement, move @ matrix @ move)

        if not self.convex:
            stay = (trial, decrement, level)
            trial, decrement, level = cond(level, lambda: self._leave_saddle(state, stay), lambda: stay)
        # The last step is free, unless it is long: then it runs along a flat direction, unchecked.
        last = level & ((move @ self.metric @ move) * stiffness**2 <= 1e4 * allowed)
        point, gradient = select(last, (trial, at.gradient + at.hessian @ move), (point, at.gradient))
        hopeless = (state.rejections > self.patience) | ~xp.isfinite(decrement)
        status = xp.where(level, CONVERGED, xp.where(hopeless, STALLED, RUNNING)).astype(state.status.dtype)
        at = at._replace(gradient=gradient)
        return state._replace(point=point, at=at, trial=trial, decrement=decrement, status=status)

    def _leave_saddle(self, state: NewtonState, stay: tuple[Array, ...]) -> tuple[Array, ...]:
        """At a stationary point, a trial along the most negative curvature, if there is any."""
        xp, point, at = namespace(state.point), state.point, state.at
        free = xp.ones_like(point) if self.penalty is None else is_inside(point, *self.penalty.kinks)
        units = free / xp.sqrt(self.metric.diagonal() + epsilon(point))
        values, vectors = xp.linalg.eigh(at.hessian * units[:, None] * units[None])
        length = at.slope / (at.curvature + state.damping)
        trial = point + length * units * vectors[:, 0]
        trial = trial if self.penalty is None else self.penalty.clip(trial)
        fall = -values[0] * length**2
        is_saddle = (values[0] < -(epsilon(point) ** 0.5) * at.curvature) & (fall > at.rounding)
        return select(is_saddle, (trial, fall, ~is_saddle), stay)

    def _push(self, point: Array, at: Evaluation) -> Array:
        """The size of the least subgradient."""
        xp = namespace(point)
        slope = (
            at.gradient
            if self.penalty is None
            else least_subgradient(point, at.gradient, *self.penalty.kinks)
        )
        return xp.sqrt(slope @ (slope / (self.metric.diagonal() + epsilon(point))))


def default_tolerance(point: Array) -> float:
    """About 2e-9 in float64 and 2e-4 in float32; the last step roughly squares it."""
    return epsilon(point) ** 0.55


def _is_finite(at: Evaluation) -> Array:
    return namespace(at.gradient).isfinite(at.value + at.slope + at.gradient.sum() + at.hessian.sum())


def _flipped(matrix: Array) -> Array:
    """The matrix with its negative eigenvalues made positive, whatever the scales of its rows."""
    xp = namespace(matrix)
    scale = xp.sqrt(abs(matrix).max(axis=1, initial=0)) + xp.finfo(matrix.dtype).tiny ** 0.25
    values, vectors = xp.linalg.eigh(matrix / scale[:, None] / scale[None])
    vectors = vectors * scale[:, None]
    return (vectors * (abs(values) + 64 * epsilon(matrix) * abs(values).max())[None]) @ vectors.T

"""Minimise a quadratic plus a function with kinks, by following the minima of ever narrower smoothings.

It is a path-following method, as in Nesterov and Nemirovskii's barrier methods. Newton's steps centre a point
on the path. The path's tangent then predicts the next stage, and also its end at a width of zero, with an
error of the square of the width. A convex smoothing's gradient bounds how far that end is from the minimum.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array, Integer, Scalar, cond, epsilon, namespace, rarely, select, while_loop
from jaxreg.linalg.dense import cholesky
from jaxreg.smoothing import kernels
from jaxreg.smoothing.kernels import Kernels, Line, Local

_FIRST_LEVEL, _NARROWING = 1.0, 0.1
_WIDENING = 1e3
_CENTRED = 1e-3
"""Newton's decrement as a share of one site's bias, at a level of 1. It falls as the level's root."""
_INEXACT = 1e-7  # A gap of this share of the gain will do, since the caller will ask again.
_ROUNDING = 16  # In rounding units.
_TOLERABLE = 0.48  # As a power of the rounding unit: the gap that will do where rounding ends the stages.
_VANISHING = 1e-2  # A parameter whose path ends at less than this share of its size may be bound for zero.
_PROBE = 1e-3  # A relative change of the parameters, which shows what their rounding does to the value.
_LOST_PIVOT = 100  # In rounding units of the kinks' stiffness.
_LOST_CURVATURE = 1e-2  # That rounding, as a share of the quadratic's curvature.
_LOST_STEP = 1e3  # In widths.
_MOST_STAGES, _MOST_STEPS_PER_STAGE, _MOST_MISSES = 24, 80, 2


class Others(Protocol):
    """Further convex terms and constraints, which can solve their own subproblem."""

    @property
    def is_separable(self) -> bool: ...

    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array: ...

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar: ...

    def clip(self, points: Array) -> Array:
        """The nearest points within the bounds."""


class Candidate(NamedTuple):
    """A stage's estimate of the minimum."""

    point: Array
    gain: Scalar
    """By how much its exact objective is below that at the origin."""
    gap: Scalar
    """By how much it may be above the least."""
    center: Array
    widths: Array
    """The smoothed function's minimum, and the widths for which it is that."""


class _State(NamedTuple):
    point: Array
    level: Scalar
    """The widths, as a share of the first."""
    best: Candidate
    stages: Integer
    steps: Integer
    """In this stage."""
    misses: Integer
    """The stages since the gap last fell."""
    is_done: Integer


class Narrowing:
    """The objective `gradient @ d + d @ hessian @ d / 2 + function(x) + others(x)`, for `d = x - origin`."""

    def __init__(
        self,
        run: Kernels,
        others: Others,
        hessian: Array,
        gradient: Array,
        origin: Array,
        least_scale: float = 0,
    ) -> None:
        xp, eps = namespace(origin), epsilon(origin)
        self.others, self.hessian, self.gradient, self.origin = others, hessian, gradient, origin
        self.run = run
        self.first_value = self.run(kernels.exact, origin)
        self.stiffness = xp.median(hessian.diagonal())
        # The last term is what one parameter could gain, and gives a scale to an origin at zero.
        scale = abs(self.first_value) + abs(others.nonsmooth_change(0 * origin, origin))
        scale += abs(gradient) @ abs(origin) + (gradient**2).max() / (self.stiffness + (self.stiffness == 0))
        scale = xp.maximum(scale, least_scale)
        self.scale = scale + (scale == 0)
        shaken = origin * (1 + _PROBE * xp.cos(xp.arange(len(origin), dtype=origin.dtype) ** 2))
        sensitivity = abs(self.run(kernels.exact, others.clip(shaken)) - self.first_value) / _PROBE
        self.rounding = _ROUNDING * eps * (self.scale + xp.nan_to_num(sensitivity, posinf=0))
        self.tolerable = eps**_TOLERABLE * self.scale
        self.first_widths = self.run(kernels.calibrated, origin, self.scale)

    def minimizer(self) -> Array:
        """A lower point; the origin itself if that is shown to be the minimum; and otherwise NaN."""
        xp, best = namespace(self.origin), self.follow()
        is_certain = best.gap <= self.tolerable
        is_lower = best.gain > self.rounding + xp.where(is_certain, best.gap, 0)
        return xp.where(is_lower, best.point, xp.where(is_certain, self.origin, np.nan))

    def decrease(self) -> Scalar:
        """By how much the origin is above the minimum, beyond what can be resolved; NaN if not known."""
        xp, best = namespace(self.origin), self.follow()
        excess = xp.maximum(best.gain - self.tolerable - self.rounding, 0)
        return xp.where(best.gap <= self.tolerable + best.gain, excess, np.nan)

    def follow(self, last_level: float = np.inf) -> Candidate:
        """The best candidate. With a `last_level`, that of the first stage which is as narrow."""
        xp, origin = namespace(self.origin), self.origin
        zero, count = 0 * self.scale, xp.zeros((), int)[()]
        none = Candidate(origin, zero, zero + np.inf, origin, self.first_widths)
        first = _State(origin, zero + _FIRST_LEVEL, none, count, count, count, count > 0)

        def goes_on(state: _State) -> Array:
            return ~state.is_done & (state.stages < _MOST_STAGES)

        with np.errstate(all="ignore"):
            return while_loop(goes_on, lambda state: self._step(state, last_level), first).best

    def _step(self, state: _State, last_level: float) -> _State:
        """One Newton step, or from a centred point the step to the next stage."""
        xp, point, widths = namespace(state.point), state.point, state.level * self.first_widths
        at = self.run(kernels.local, point, widths)
        slope = self.gradient + self.hessian @ (point - self.origin)
        matrix, is_unresolved = self._newton_matrix(at)
        newton = self._model_minimizer(matrix, slope + at.gradient, point)
        decrement = (newton - point) @ matrix @ (newton - point)
        noise = (_ROUNDING * epsilon(point) * point) ** 2 @ matrix.diagonal()
        is_centered = (
            decrement <= _CENTRED * xp.minimum(state.level, 1) ** 0.5 * self._bias(state.level) + noise
        )
        is_lost = self._is_lost(at, is_unresolved, is_centered * abs(newton - point), state.level)
        is_stuck = is_lost | ~xp.isfinite(decrement) | (state.steps >= _MOST_STEPS_PER_STAGE)

        def next_stage() -> tuple[_State, Array]:
            end = self._model_minimizer(matrix, slope + at.gradient - at.drift, point)
            found = self._candidate(point, widths, at, end, decrement)
            found = found._replace(gap=xp.where(is_stuck | xp.isnan(found.gap), np.inf, found.gap))
            ahead = xp.where(found.gap < np.inf, end + _NARROWING * (newton - end), point)
            return self._concluded(state, found, is_lost, last_level), ahead

        ends_stage = is_centered | is_stuck
        new, target = rarely(ends_stage, next_stage, (state._replace(steps=state.steps + 1), newton))
        move = target - point
        linear = slope @ move + self.others.nonsmooth_change(point, target)
        ceiling = at.value + self.rounding + ends_stage * abs(at.bias)
        line = Line(point, move, linear, move @ self.hessian @ move, move @ matrix @ move, ceiling)

        def moved() -> _State:
            share = self.run(kernels.line_search, new.level * self.first_widths, line)
            reached = xp.where(share == 1, target, point + share * move)
            is_stalled = ~ends_stage & (reached == point).all()
            return new._replace(point=reached, steps=xp.where(is_stalled, _MOST_STEPS_PER_STAGE, new.steps))

        return cond(new.is_done | (new.point != point).any(), lambda: new, moved)

    def _concluded(self, state: _State, found: Candidate, is_lost: Array, last_level: float) -> _State:
        """The state at the start of the next stage."""
        xp, best = namespace(state.point), state.best
        # Where the function is not convex, a wide smoothing can lead to a higher minimum than the origin's.
        is_astray = found.gain < -2 * found.gap - self.tolerable
        is_better = ~is_astray & (found.gap < best.gap)
        is_narrow = state.level <= last_level
        is_better = xp.where(last_level < np.inf, found.gap < np.inf, is_better)
        is_uncertain = ~(best.gap < np.inf)
        best = select(is_better | (is_uncertain & (found.gain > best.gain)), found, best)

        is_solved = best.gap <= self.rounding + _INEXACT * best.gain
        misses = xp.where(is_better, 0, state.misses + 1)
        is_spent = (misses >= _MOST_MISSES) & (best.gap <= self.tolerable)
        is_done = (is_narrow & (is_solved | is_spent)) | (is_lost & ~is_uncertain)
        level = state.level * xp.where(is_lost, _WIDENING, _NARROWING).astype(state.point.dtype)
        point = xp.where(is_astray, self.origin, state.point)
        return _State(point, level, best, state.stages + 1, 0 * state.steps, misses, is_done)

    def _candidate(self, center: Array, widths: Array, at: Local, end: Array, decrement: Scalar) -> Candidate:
        def at_point(point: Array) -> Candidate:
            value, step, move = self.run(kernels.exact, point), point - self.origin, point - center
            rise = (self.gradient + self.hessian @ step / 2) @ step + (value - self.first_value)
            gain = -rise - self.others.nonsmooth_change(self.origin, point)
            # The smoothed function's tangent plane, taken at a width of zero, lies below the exact function.
            plane = at.value - at.bias + at.gradient @ move
            gap = abs(value - plane) + move @ self.hessian @ move / 2 + decrement
            return Candidate(point, gain, gap, center, widths)

        found = at_point(end)
        if not self.others.is_separable:
            return found
        is_vanishing = (abs(end) < _VANISHING * abs(center)) & (end != 0)

        def with_zeros() -> Candidate:
            sparse = at_point(self.others.clip(namespace(end).where(is_vanishing, 0, end)))
            return select(sparse.gain >= found.gain - self.rounding, sparse, found)

        return cond(is_vanishing.any(), with_zeros, lambda: found)

    def _newton_matrix(self, at: Local) -> tuple[Array, Array]:
        """A positive definite one, and the parameters whose pivots are lost beside the kinks' stiffness."""
        xp, eps = namespace(at.gradient), epsilon(at.gradient)
        matrix = self.hessian + at.hessian
        diagonal = abs(matrix.diagonal())
        matrix = matrix + xp.diag(4 * eps * len(diagonal) ** 0.5 * diagonal)

        def convexified() -> tuple[Array, Array]:
            units = xp.sqrt(diagonal + (diagonal == 0))
            values, vectors = xp.linalg.eigh(xp.nan_to_num(matrix / units / units[:, None]))
            vectors = vectors * units[:, None]
            flipped = vectors * (abs(values) + _ROUNDING * eps * abs(values).max()) @ vectors.T
            return flipped, cholesky(flipped).diagonal()

        pivots = cholesky(matrix).diagonal()
        matrix, pivots = rarely(xp.isnan(pivots.sum()), convexified, (matrix, pivots))
        return matrix, pivots**2 < _LOST_PIVOT * len(diagonal) ** 0.5 * eps * abs(at.hessian.diagonal())

    def _is_lost(self, at: Local, is_unresolved: Array, last_step: Array, level: Scalar) -> Array:
        """Whether rounding hides a curvature or slope along the kinks. A direction may be truly flat too."""
        xp, springs = namespace(last_step), abs(at.hessian.diagonal())
        own = xp.maximum(self.hessian.diagonal(), self.stiffness)
        hides_curvature = (epsilon(springs) * springs > _LOST_CURVATURE * own) & (own > 0)
        # A gradient that is all rounding moves a parameter by about the width of its kinks.
        hides_slope = last_step**2 * springs > _LOST_STEP**2 * self._bias(level)
        return (is_unresolved & (hides_curvature | hides_slope)).any()

    def _bias(self, level: Scalar) -> Scalar:
        """About what one width adds to the value: the weight of a barrier."""
        return level * self.scale / max(len(self.first_widths), 1)

    def _model_minimizer(self, matrix: Array, gradient: Array, point: Array) -> Array:
        xp = namespace(point)
        is_finite = xp.isfinite(matrix.sum() + gradient.sum())
        return cond(
            is_finite, lambda: self.others.minimize_model(matrix, gradient, point), lambda: np.nan * point
        )

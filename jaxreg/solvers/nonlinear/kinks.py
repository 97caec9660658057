"""A user's function with kinks: ever narrower smoothings lead to its minimum, and bound the gap to it."""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.backend import Array, Integer, Scalar, epsilon, namespace, while_loop
from jaxreg.linalg.dense import solve_where
from jaxreg.objectives.derivatives import MAX_DENSE
from jaxreg.objectives.differentiable import Smooth
from jaxreg.objectives.rewriting import PIECEWISE
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.smoothing import kernels
from jaxreg.smoothing.interpreter import Kinked
from jaxreg.smoothing.kernels import Kernels
from jaxreg.smoothing.narrowing import Narrowing

STEPS_BEFORE_SMOOTHING = 50
"""A minimum that lies on no kink is usually found by then."""
_MOST_ROUNDS = 12
# As powers of the rounding unit. In float64 they come to 1e-8 and 1e-6.
_CLOSE = 0.51  # The gap that counts as converged, as a share of the value.
_OF_DECREASE = 0.38  # Where the value tends to zero, this share of the whole decrease stands for it.


class Narrowed(NamedTuple):
    point: Array
    value: Scalar
    gain: Scalar
    """That of the last round."""
    gap: Scalar
    allowed: Scalar
    """The gap that counts as converged."""
    rounds: Integer

    @property
    def is_close(self) -> Array:
        return (self.gap <= self.allowed) & (abs(self.gain) <= self.allowed)


def may_have_kinks(function: Smooth, like: Array) -> bool:
    """Whether its operations could make one, and its Hessian is small enough to form."""
    return len(like) <= MAX_DENSE and bool(function.primitives & PIECEWISE) and not function.is_reverse_only


def smoothings_of(function: Smooth, penalty: Regularizer | None, like: Array) -> Kernels | None:
    """None if it has no kinks, or some that cannot be smoothed."""
    box = None if penalty is None else (penalty.low, penalty.high)
    kinked = Kinked.of(function, jax.ShapeDtypeStruct(like.shape, like.dtype), namespace(like) is np, box)
    sites = kinked.sites
    return Kernels(kinked) if sites.n_widths and not (sites.is_smooth or sites.unsmoothable) else None


def narrowed(smoothings: Kernels, penalty: Regularizer | None, point: Array, highest: Scalar) -> Narrowed:
    """Rounds of narrowing, until one gains nothing. `highest` is the value at the run's start."""
    xp, eps = namespace(point), epsilon(point)

    def value_at(point: Array) -> Scalar:
        return smoothings(kernels.exact, point) + (0 if penalty is None else penalty.value(point))

    def one_round(last: Narrowed) -> Narrowed:
        # Each round takes its scales anew, from a lower point.
        least_scale = eps**_OF_DECREASE * (highest - last.value)
        narrowing = narrowing_at(smoothings, penalty, last.point, least_scale)
        best = narrowing.follow()
        point = xp.where(best.gain > -narrowing.rounding, best.point, last.point)
        value = value_at(point)
        allowed = eps**_CLOSE * xp.maximum(abs(value), least_scale) + narrowing.rounding
        return Narrowed(point, value, best.gain, best.gap, allowed, last.rounds + 1)

    value = value_at(point)
    first = Narrowed(point, value, 0 * value + np.inf, 0 * value + np.inf, 0 * value, xp.zeros((), int)[()])
    return while_loop(
        lambda last: (last.gain > last.allowed) & (last.rounds < _MOST_ROUNDS), one_round, first
    )


def narrowing_at(
    smoothings: Kernels, penalty: Regularizer | None, point: Array, least_scale: Scalar = 0
) -> Narrowing:
    ridge = 0 * point if penalty is None else penalty.curvature
    others = _Nothing() if penalty is None else penalty
    return Narrowing(smoothings, others, namespace(point).diag(ridge), ridge * point, point, least_scale)


class _Nothing:
    """The `Others` of a problem without a penalty or bounds."""

    is_separable = True

    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        return point - solve_where(hessian, gradient, namespace(point).ones(len(point), bool))

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        return 0.0

    def clip(self, points: Array) -> Array:
        return points

"""Newton's trial from a function's quadratic model: damped until it is downhill, and within the penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, Integer, Scalar, epsilon
from jaxreg.linalg.dense import has_cholesky
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.nonlinear.curvature import Formed, Unformed

_STIFFENING = 4  # Of the damping, at each attempt that fails.
_MOST_ATTEMPTS = 200  # That stiffening then spans the range of float32.
_KEPT_GAIN = 0.5  # A step that keeps this share of its decrease when it is clipped is not solved again.
_FORCING = 1e-4, 0.1  # The least and the most residual that conjugate gradients may leave.


class Trial(NamedTuple):
    point: Array
    slope: Scalar
    curvature: Scalar
    """The model predicts that the value changes by `slope + curvature / 2`."""
    damping: Scalar
    held: Array | None
    """The parameters that the next attempt leaves where they are in `point`."""
    work: Integer
    """In Hessian products."""
    attempts: Integer
    is_found: Array


class QuadraticModel(NamedTuple):
    """The objective around a point."""

    point: Array
    value: Scalar
    gradient: Array
    residual: Array
    """The least-norm subgradient."""
    hessian: Formed | Unformed
    scales: Array
    """The damping's diagonal metric."""
    penalty: Regularizer | None

    def trial(self, damping: Scalar, is_due: Array) -> Trial:
        """With at least this damping. Unless it `is_due`, no work is done."""
        zero, none = 0 * self.value, jnp.zeros((), jnp.int32)
        first = Trial(self.point, zero, zero, damping, self._active_set(), none, none, ~is_due)

        def goes_on(last: Trial) -> Array:
            return ~last.is_found & (last.attempts < _MOST_ATTEMPTS)

        return jax.lax.while_loop(goes_on, self._attempt, first)

    def _attempt(self, last: Trial) -> Trial:
        last = last._replace(attempts=last.attempts + 1)
        if self.penalty is None:
            step, is_definite, work = self._solved(last.damping, None, -self.residual)
            new = self._at(last, self.point + step)._replace(work=last.work + work)
            return self._judged(new, is_definite)
        return self._projected(last) if self.penalty.piecewise_linear else self._proximal(last)

    def _projected(self, last: Trial) -> Trial:
        """Clipped to the box in which the penalty is linear. If that spoils it, those clipped are held."""
        assert self.penalty is not None and last.held is not None
        coupling = self.hessian.times(jnp.where(last.held, last.point - self.point, 0))
        right = jnp.where(last.held, 0, -self.residual - coupling)
        step, is_definite, work = self._solved(last.damping, ~last.held, right)
        target = jnp.where(last.held, last.point, self.point + step)
        new = self._at(last, jnp.clip(target, *self.penalty.face(self.point, self.residual)))
        new, is_clipped = new._replace(work=last.work + work), new.point != target
        is_spoilt = is_clipped.any() & (new.slope + new.curvature / 2 > -_KEPT_GAIN * (right @ step) / 2)
        judged, active = self._judged(new, is_definite), self._active_set()
        assert active is not None
        return judged._replace(
            point=jnp.where(is_spoilt | judged.is_found, new.point, self.point),
            damping=jnp.where(is_spoilt, last.damping, judged.damping),
            held=jnp.where(is_spoilt, last.held | is_clipped, active),
            is_found=judged.is_found & ~is_spoilt,
        )

    def _proximal(self, last: Trial) -> Trial:
        """The minimiser of the model plus a penalty that solves its own subproblems."""
        assert self.penalty is not None and isinstance(self.hessian, Formed)
        matrix = self.hessian.damped(last.damping, self.scales)
        is_definite = has_cholesky(matrix)
        matrix = jnp.where(is_definite, matrix, jnp.diag(self.scales))
        point = self.penalty.minimize_model(matrix, self.gradient, self.point)
        slope = self.gradient @ (point - self.point) + self.penalty.nonsmooth_change(self.point, point)
        new = self._at(last, point)._replace(slope=jnp.where(is_definite, slope, jnp.nan))
        return self._judged(new, is_definite)

    def _solved(self, damping: Scalar, free: Array | None, right: Array) -> tuple[Array, Array, Integer]:
        # Conjugate gradients are run ever further as the gradient fades, which keeps convergence fast.
        share = (self.residual**2 / self.scales).sum() / (self.scales @ self.point**2 + abs(self.value))
        accuracy = jnp.clip(share**0.25, *_FORCING)
        step, is_definite, work = self.hessian.solve(damping, self.scales, free, right, accuracy)
        return step, is_definite, jnp.asarray(work, jnp.int32)

    def _at(self, last: Trial, point: Array) -> Trial:
        move = point - self.point
        return last._replace(
            point=point, slope=self.residual @ move, curvature=move @ self.hessian.times(move)
        )

    def _judged(self, new: Trial, is_definite: Array) -> Trial:
        """It is found if the model falls, or if its minimum is the point itself."""
        falls = (new.slope < 0) & (new.slope + new.curvature / 2 < 0) & (new.slope > -jnp.inf)
        # A damping that barely outweighs a negative curvature would leave the step far too long.
        falls &= new.curvature >= -new.damping * (self.scales @ (new.point - self.point) ** 2) / 2
        is_found = falls | (is_definite & (new.point == self.point).all())
        stiffer = jnp.maximum(_STIFFENING * new.damping, epsilon(self.point))
        return new._replace(
            damping=jnp.where(is_found & is_definite, new.damping, stiffer), is_found=is_found
        )

    def _active_set(self) -> Array | None:
        """The parameters that a bound or an l1 term holds."""
        if self.penalty is None or not self.penalty.piecewise_linear:
            return None
        return ~self.penalty.is_free(self.point) & (self.residual == 0)

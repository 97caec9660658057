"""The `Regularizer` of penalties that are known by their values alone, plus any other."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.lax import stop_gradient

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import total
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.penalties.proximal import with_shape
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.terms import Terms
from jaxreg.smoothing import kernels
from jaxreg.smoothing.interpreter import Kinked
from jaxreg.smoothing.kernels import Kernels
from jaxreg.smoothing.narrowing import Narrowing

_BESIDE = 1e-3  # A share of a move: enough to pass a kink that the subproblem missed by its own error.
_TINY = 1e-30


def plain_regularizer(
    penalty: Any, coefficients: Coefficients, name: str, is_promised_convex: bool
) -> "PlainRegularizer":
    """That of a `Penalty`'s value, as it behaves at this moment. `name` is for messages."""
    is_on_host = namespace(coefficients.deviations) is np
    like = jax.ShapeDtypeStruct((coefficients.size,), coefficients.deviations.dtype)
    try:
        function = Kinked.of(with_shape(penalty, (), name), like, is_on_host)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name} could not be traced. Write it with jax.numpy, and with jnp.where in place of `if`."
        ) from error
    if hidden := function.sites.unsmoothable:
        way_out = "Use fit." if is_promised_convex else "Give fit its prox, in penalties.custom(fn, prox)."
        places = " and ".join(hidden)
        raise ValueError(f"{name} may have kinks inside {places}, which cannot be smoothed. {way_out}")
    terms = Terms.of(function, coefficients, penalty.standardize)
    unbounded = coefficients.per_parameter("", None, np.inf)
    found = PlainRegularizer.of(terms, box_regularizer(-unbounded, unbounded), is_promised_convex)
    if is_on_host and not np.isfinite(at_zero := found.nonsmooth_value(found.rest)):
        raise ValueError(f"{name} must be finite where all coefficients are zero, but there it is {at_zero}.")
    return found


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlainRegularizer(Regularizer):
    """Its nonsmooth term is that of `terms` plus that of `others`. Its subproblems smooth the former."""

    terms: Terms
    held: Regularizer
    """Read it as `others`, which has this one's bounds and curvature."""
    is_promised_convex: bool = field(default=False, metadata={"static": True})

    certifies_subproblems = True

    @classmethod
    def of(cls, terms: Terms, others: Regularizer, is_promised_convex: bool) -> "PlainRegularizer":
        return cls(others.curvature, others.low, others.high, terms, others, is_promised_convex)

    @cached_property
    def others(self) -> Regularizer:
        return self.held.with_bounds(self.low, self.high).with_curvature(self.curvature)

    def absorbing(self, other: Regularizer) -> Regularizer:
        if not isinstance(other, PlainRegularizer):
            return self._with(self.terms, total([self.others, other]))
        is_convex = self.is_promised_convex and other.is_promised_convex
        return self.of(self.terms + other.terms, total([self.others, other.others]), is_convex)

    # What it is.

    @property
    def is_separable(self) -> bool:
        return False

    @property
    def is_smooth(self) -> bool:
        return self.terms.is_smooth and self.others.is_smooth

    @property
    def is_convex(self) -> bool:
        return self.is_promised_convex and self.others.is_convex

    @property
    def threshold(self) -> Array:
        slopes = self._slopes(_TINY**0.5 * namespace(self.low).ones_like(self.low))
        return abs(slopes) + self.others.threshold

    @property
    def in_nonsmooth_term(self) -> Array:
        return self.others.in_nonsmooth_term | self.terms.reached

    @property
    def coercive(self) -> Array:
        return self.others.coercive

    @property
    def bounded(self) -> Array:
        return self.others.bounded

    # At a point.

    def nonsmooth_value(self, points: Array) -> Array:
        return self._values(points) + self.others.nonsmooth_value(points)

    def nonsmooth_change(self, before: Array, after: Array) -> Scalar:
        return self._values(after) - self._values(before) + self.others.nonsmooth_change(before, after)

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        return self._slopes(point + _BESIDE * toward) + self.others.nonsmooth_gradient(point, toward)

    def hessian(self, point: np.ndarray) -> np.ndarray:
        return self._run(kernels.exact_hessian, point) + self.others.hessian(point)

    def springs(self, hessian: Array, gradient: Array, point: Array) -> tuple[Array, Array]:
        """The widths of a fine smoothing, and how far its minimum is from the exact one."""
        fixed, model = self, (hessian, gradient, point)
        if namespace(point) is not np:
            fixed, model = stop_gradient((fixed, model))
        # Wider springs would give way, and narrower ones would round the Hessian away.
        found = fixed._narrowing(*model).follow(last_level=epsilon(point) ** 0.5)
        return found.widths, found.center - model[-1]

    def gradient_on_springs(self, point: Array, springs: tuple[Array, Array]) -> Array:
        return self._smoothed_slopes(point, springs) + self.others.nonsmooth_gradient(point)

    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        """Some subgradient. On a kink it is not the least, which only a subproblem can find."""
        return self.others.kkt_residual(point, gradient + self._slopes(point))

    # Subproblems.

    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        return self._narrowing(hessian, gradient, point).minimizer()

    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        xp = namespace(point)
        decrease = self._narrowing(xp.diag(stiffness), gradient, point).decrease()
        return xp.where(self.is_feasible(point), 2 * decrease, np.inf)

    def prox(self, point: Array, step: Array) -> Array:
        start, stiffness = self.project(point), 1 / step + 0 * point
        return self.minimize_model(namespace(point).diag(stiffness), stiffness * (start - point), start)

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> Any:
        raise NotImplementedError("It absorbs every other regularizer, and is never a part of one.")

    def multipliers(self, point: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
        stiffness = (abs(gradient).max() or 1) / (abs(point).max() or 1)
        springs = self.springs(stiffness * np.eye(self.size), gradient, point)
        return self.others.multipliers(point, gradient + self._smoothed_slopes(point, springs))

    # The bounds and constraints, which are the others'.

    def is_free(self, point: Array) -> Array:
        return self.others.is_free(point)

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        return self.others.face(point, residual)

    def project(self, points: Array) -> Array:
        return self.others.project(points)

    @property
    def has_constraints(self) -> bool:
        return self.others.has_constraints

    @property
    def has_inequalities(self) -> bool:
        return self.others.has_inequalities

    def is_feasible(self, point: Array) -> Array:
        return self.others.is_feasible(point)

    def allows(self, direction: np.ndarray) -> bool:
        return self.others.allows(direction)

    def equalities(self) -> np.ndarray:
        return self.others.equalities()

    def binding(self, point: np.ndarray) -> list[int]:
        return self.others.binding(point)

    def held_rows(self, point: Array) -> tuple[Array, Array] | None:
        return self.others.held_rows(point)

    # In other coordinates.

    def rescaled(self, scale: Array) -> "PlainRegularizer":
        return self._with(self.terms.rescaled(scale), self.others.rescaled(scale))

    def take(self, indices: Array) -> "PlainRegularizer":
        return self._with(self.terms.take(indices), self.others.take(indices))

    def tiled(self, count: int) -> "PlainRegularizer":
        return self._with(self.terms.tiled(count), self.others.tiled(count))

    def times(self, factor: Array) -> "PlainRegularizer":
        return self._with(self.terms.times(factor), self.others.times(factor))

    def _with(self, terms: Terms, others: Regularizer) -> "PlainRegularizer":
        return self.of(terms, others, self.is_promised_convex)

    def _narrowing(self, hessian: Array, gradient: Array, point: Array) -> Narrowing:
        return Narrowing(self._run, self.others, hessian, gradient, point)

    @cached_property
    def _run(self) -> Kernels:
        return Kernels(self.terms)

    def _values(self, points: Array) -> Array:
        if points.ndim == 1:
            return self._run(kernels.exact, points)
        return namespace(points).apply_along_axis(self._values, -1, points)

    def _slopes(self, point: Array) -> Array:
        return namespace(point).nan_to_num(self._run(kernels.exact_gradient, point), posinf=0, neginf=0)

    def _smoothed_slopes(self, point: Array, springs: tuple[Array, Array]) -> Array:
        widths, shift = springs
        return self._run(kernels.smoothed_gradient, point + shift, widths)

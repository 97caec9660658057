"""The `Regularizer` of any convex penalty that has a proximal map, such as a user's own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import EPS, Array, Scalar, namespace
from jaxreg.penalties import augmented_lagrangian
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.runtime import using_xla
from jaxreg.tracing import Program, compiled, trace

_STATIC = {"static": True}
_BESIDE = 1e-10  # A share of a point's size: enough to leave a kink, and too little to reach another.
_TINY = 1e-30
_RUNG = 100.0  # The ratio between steps that are tried, where one length cannot suit columns in all units.
_ROUNDING = 100 * EPS  # Of a penalty's value.
_WRONG_PROX = 1e-6  # A share of the proximal objective by which no other point may be lower.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Functions:
    """A penalty's value and proximal map, traced for one predictor's coefficients."""

    value: Program = field(metadata=_STATIC)
    prox: Program = field(metadata=_STATIC)
    size: int = field(metadata=_STATIC)
    is_separable: bool = field(metadata=_STATIC)
    value_constants: tuple[Array, ...]
    prox_constants: tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProximalRegularizer(Regularizer):
    """Its nonsmooth term is `factor * penalty(point / scale)`, summed over the predictors."""

    scale: Array
    factor: Array
    places: Array
    """Each parameter's place among the predictors' coefficients, or -1 for an intercept."""
    sources: Array
    """The inverse, with a row for each predictor: -1 for a coefficient that is held at zero."""
    functions: _Functions
    is_declared_smooth: bool = field(metadata=_STATIC)

    @classmethod
    def of(cls, penalty: Any, coefficients: Coefficients) -> "ProximalRegularizer":
        """The penalty as it behaves at this moment."""
        size, (deviations, intercept, _) = coefficients.size, coefficients
        high = np.full(intercept + size, np.inf)
        low = -high
        coef = jax.ShapeDtypeStruct((size,), deviations.dtype)
        step = coef if penalty.is_separable else jax.ShapeDtypeStruct((), deviations.dtype)
        name = type(penalty).__name__
        value, value_constants = trace(with_shape(penalty, (), f"{name}.__call__"), coef)
        prox, prox_constants = trace(with_shape(penalty.prox, (size,), f"{name}.prox"), coef, step)
        # A fit outlives this moment, and the user may write to these arrays later.
        constants = jax.tree.map(np.array, (value_constants, prox_constants))
        functions = _Functions(value, prox, size, bool(penalty.is_separable), *constants)
        _check(functions, name)
        scale = np.ones(len(low))
        if penalty.standardize:
            scale[intercept:] = 1 / np.where(deviations > 0, deviations, 1)
        places = np.arange(len(low)) - intercept
        sources = _sources(places, size)
        return cls(
            np.zeros(len(low)),
            low,
            high,
            scale,
            np.float64(1),
            places,
            sources,
            functions,
            bool(penalty.is_smooth),
        )

    @property
    def is_separable(self) -> bool:
        return self.functions.is_separable

    @property
    def is_smooth(self) -> bool:
        return self.is_declared_smooth

    def absorbing(self, other: Regularizer) -> Regularizer | None:
        is_box = other.piecewise_linear and not other.in_nonsmooth_term.any()
        return self.with_box_of(other) if is_box and (self.is_separable or not other.bounded.any()) else None

    def nonsmooth_value(self, points: Array) -> Array:
        if points.ndim > 1:
            return np.apply_along_axis(self.nonsmooth_value, -1, points)
        return self.factor * self._each(_value, self._coefficients(points)).sum()

    def prox(self, point: Array, step: Array) -> Array:
        """Unless the penalty is separable, `step` must be a multiple of `scale**2`."""
        moved = self._parameters(self._each(_prox, self._coefficients(point), self._own_steps(step)))
        return self.project(namespace(point).where(self.in_nonsmooth_term, moved * self.scale, point))

    def kkt_residual(self, point: Array, gradient: Array) -> Array:
        """The gradient mapping, which is zero where the least-norm subgradient is, and never longer."""
        xp = namespace(point)
        # A step that moves the point by about its own size loses no digits to the subtraction.
        size = xp.where(point.any(), abs(point).max(), 1)
        slope = abs(gradient).max() + abs(self.nonsmooth_change(0 * point, point)) / size
        residual = 0 * point
        for steps, suited in self._ladder(xp.ones_like(point) * size / (slope + _TINY)):
            residual = xp.where(
                suited, (point - self.prox(point - steps * gradient, steps)) / steps, residual
            )
        return residual

    def decrement(self, point: Array, gradient: Array, stiffness: Array) -> Scalar:
        gains, rounding = [0.0], _ROUNDING * abs(self.nonsmooth_value(point))
        for steps, _ in self._ladder(1 / stiffness):
            move = self.prox(point - steps * gradient, steps) - point
            decrease = -(gradient @ move + self.nonsmooth_change(point, point + move)) - rounding / 2
            curvature = move @ (stiffness * move)
            # These steps may overshoot in some parameters. By convexity, a share of the move gains its share.
            share = np.clip(decrease / (curvature + (curvature == 0)), 0, 1)
            gains.append(share * (2 * decrease - share * curvature))
        return np.max(gains)

    def minimize_model(self, hessian: Array, gradient: Array, point: Array) -> Array:
        splits = [augmented_lagrangian.Split(np.eye(self.size), self)]
        found = augmented_lagrangian.minimize(
            hessian, gradient, point, None, splits, lambda _, images: images[0]
        )
        return found.point

    def nonsmooth_gradient(self, point: Array, toward: Array = 0) -> Array:
        if np.any(toward):
            point = point + toward * (_BESIDE * abs(point).max() + _TINY) / np.max(abs(toward))
        gradient = self._parameters(self._each(_gradient, self._coefficients(point)))
        return np.nan_to_num(gradient) * self.factor / self.scale

    def hessian(self, point: np.ndarray) -> np.ndarray:
        own = self._matrix(self._each(_hessian, self._coefficients(point)))
        return super().hessian(point) + self.factor * own / np.outer(self.scale, self.scale)

    def is_free(self, point: Array) -> Array:
        """Its kinks are not known, so they are taken to be where they nearly always are, at zero."""
        is_off_kink = (point != 0) | ~self.in_nonsmooth_term | self.is_smooth
        return (point > self.low) & (point < self.high) & is_off_kink

    def face(self, point: Array, residual: Array) -> tuple[Array, Array]:
        return self.low, self.high

    @property
    def threshold(self) -> Array:
        return abs(self.nonsmooth_gradient(0 * self.scale, self.scale))

    @property
    def in_nonsmooth_term(self) -> Array:
        return self.places >= 0

    @property
    def coercive(self) -> Array:
        return self.curvature > 0

    def rescaled(self, scale: Array) -> "ProximalRegularizer":
        curvature = self.curvature / scale / scale
        return replace(
            self, curvature=curvature, low=self.low * scale, high=self.high * scale, scale=self.scale * scale
        )

    def take(self, indices: Array) -> "ProximalRegularizer":
        return self._rearranged(lambda part: part[indices], self.places[indices])

    def tiled(self, count: int) -> "ProximalRegularizer":
        places = self.places + np.outer(np.arange(count) * self.functions.size, self.in_nonsmooth_term)
        return self._rearranged(lambda part: np.tile(part, count), places.ravel())

    def times(self, factor: Array) -> "ProximalRegularizer":
        return replace(self, curvature=factor * self.curvature, factor=factor * self.factor)

    def _rearranged(self, fn: Callable[[Array], Array], places: np.ndarray) -> "ProximalRegularizer":
        parts: dict[str, Any] = {
            name: fn(getattr(self, name)) for name in ("curvature", "low", "high", "scale")
        }
        return replace(self, places=places, sources=_sources(places, self.functions.size), **parts)

    def _coefficients(self, point: Array) -> Array:
        """As the penalty takes them, with a row for each predictor."""
        return namespace(point).append(point / self.scale, 0)[self.sources]

    def _parameters(self, values: Array) -> Array:
        """Values for the coefficients, in the order of a point, with zero for an intercept."""
        return namespace(values).append(values.ravel(), 0)[self.places]

    def _matrix(self, blocks: np.ndarray) -> np.ndarray:
        """Likewise for each predictor's square matrix."""
        from scipy.linalg import block_diag

        return block_diag(*blocks, 0)[np.ix_(self.places, self.places)]

    def admissible(self, steps: Array) -> Array:
        """Steps for which `prox` is known, and that are as long as these for a typical column."""
        if self.is_separable:
            return steps
        xp, in_term = namespace(steps), self.in_nonsmooth_term
        common = xp.nanmedian(xp.where(in_term | ~in_term.any(), steps / self.scale**2, np.nan))
        return xp.where(in_term, common * self.scale**2, steps)

    def _ladder(self, wanted: Array) -> Iterator[tuple[Array, Array]]:
        """Admissible steps of all lengths that these call for, each with the parameters that it suits."""
        steps = self.admissible(wanted)
        if namespace(steps) is not np:
            yield steps, True  # In a trace, all coefficients have one scale.
            return
        rungs = np.round(np.log(wanted / steps) / np.log(_RUNG))
        for rung in np.unique(rungs):
            yield np.where(self.in_nonsmooth_term, steps * _RUNG**rung, steps), rungs == rung

    def _own_steps(self, step: Array) -> Array:
        """In the penalty's own units."""
        xp = namespace(self.scale)
        steps = xp.append(self.factor * step / self.scale**2, 0)[self.sources]
        return steps if self.is_separable else steps.max(axis=1, initial=0)

    def prox_jacobian(self, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """One element of the generalised Jacobian."""
        own = self._each(_prox_jacobian, self._coefficients(point), self._own_steps(steps))
        own = np.diag(self._parameters(own)) if self.is_separable else self._matrix(own)
        # At a kink, as in the norm of a group of zeros, autodiff gives NaN where the map is constant.
        jacobian = np.nan_to_num(own) * self.scale[:, None] / self.scale + np.diag(~self.in_nonsmooth_term)
        moved = self.prox(point, steps) if self.bounded.any() else point
        return jacobian * ((self.low < moved) & (moved < self.high))[:, None]

    def _each(self, fn: Callable[..., Array], *rows: Array) -> Array:
        """`fn(functions, *row)` for each predictor."""
        if any(namespace(part) is not np for part in rows):
            return jnp.stack([fn(self.functions, *row) for row in zip(*rows, strict=True)])
        with using_xla():
            run = compiled(fn, self.functions, *(part[0] for part in rows))
            return np.stack([run(self.functions, *row) for row in zip(*rows, strict=True)])


def _check(functions: _Functions, name: str) -> None:
    """Refuse a proximal map that does not minimise its objective at a few points, as if it forgot `step`."""
    probe = np.random.default_rng(0).standard_normal(functions.size)

    def run(fn: Callable[..., Array], *args: np.ndarray) -> np.ndarray:
        with using_xla():
            return np.asarray(compiled(fn, functions, *args)(functions, *args))

    def prox(coef: np.ndarray, step: float) -> np.ndarray:
        return run(_prox, coef, np.full(len(coef) if functions.is_separable else (), step))

    at_zero = run(_value, 0 * probe)
    if not np.isfinite(at_zero + prox(0 * probe, 1.0).sum()):
        raise ValueError(f"{name} and its prox must be finite where all coefficients are zero.")
    natural = np.nan_to_num(probe @ probe / abs(run(_value, probe) - at_zero), posinf=1) or 1
    for step in natural * np.array([0.03, 0.3, 3]):
        found = prox(probe, step)
        rivals = [
            0 * probe,
            probe,
            0.9 * found,
            0.9 * found + 0.1 * probe,
            prox(probe, step / 2),
            prox(probe, 2 * step),
        ]
        own, *others = (run(_value, x) + (x - probe) @ (x - probe) / (2 * step) for x in [found, *rivals])
        if not own <= min(others) + _WRONG_PROX * abs(min(others)) + EPS / step:
            raise ValueError(
                f"{name}.prox(coef, step) must return the x that minimises {name}(x) + |x - coef|**2 / "
                f"(2 step), but at a step of {step:.3g} another point is lower."
            )


def _sources(places: np.ndarray, size: int) -> np.ndarray:
    count = max(places.max(initial=0), 0) // max(size, 1) + 1
    sources = np.full(count * size, -1)
    sources[places[places >= 0]] = np.flatnonzero(places >= 0)
    return sources.reshape(count, size)


def with_shape(fn: Callable[..., Array], shape: tuple[int, ...], name: str) -> Callable[..., Array]:
    def checked(coef: Array, *args: Array) -> Array:
        result = jnp.asarray(fn(coef, *args), coef.dtype)
        if result.shape != shape:
            raise ValueError(f"{name} must return an array of shape {shape}, not {result.shape}.")
        return result

    return checked


def _value(functions: _Functions, coef: Array) -> Array:
    return functions.value(functions.value_constants, coef)


def _gradient(functions: _Functions, coef: Array) -> Array:
    return jax.grad(_value, 1)(functions, coef)


def _hessian(functions: _Functions, coef: Array) -> Array:
    return jax.hessian(_value, 1)(functions, coef)


def _prox(functions: _Functions, coef: Array, step: Array) -> Array:
    return functions.prox(functions.prox_constants, coef, step)


def _prox_jacobian(functions: _Functions, coef: Array, step: Array) -> Array:
    """Of a separable penalty, its diagonal."""
    if functions.is_separable:
        return jax.jvp(lambda coef: _prox(functions, coef, step), (coef,), (jnp.ones_like(coef),))[1]
    return jax.jacfwd(_prox, 1)(functions, coef, step)

"""The objective of a nonlinear model: at each point, that of a linear model whose design is the Jacobian."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, map_in_batches, namespace, rarely
from jaxreg.jaxprs import Traced
from jaxreg.losses import Loss, squared
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.objectives.rewriting import PIECEWISE, Response, primitives, response
from jaxreg.objectives.traced import Linearization, evaluation, terms_at
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.tracing import Program, compiled, trace

FEW = 6
"""Up to this many parameters, an evaluation stores no Jacobian."""
_BATCH_CELLS = 2**24
"""Each row or column of the Jacobian takes a copy of the model's largest array, so only some go at a time."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Curve:
    """A traced model with its data, as a function of the free parameters. A pytree."""

    model: Program = field(metadata={"static": True})
    constants: tuple[Array, ...]
    """The inputs, the fixed parameters, and whatever else the model closes over."""
    y: Array
    weights: Array | None
    stand_in: Array | None
    """A row whose target and prediction replace those of rows of weight zero, which may be NaN."""
    basis: Array | None = None
    origin: Array | None = None
    """With these, a point stands for the parameters `origin + basis @ point`."""
    origin_size: Array = 0.0
    """How large the numbers are that add up to a prediction at the origin."""
    singular: bool = field(default=False, metadata={"static": True})
    """Whether to take differences where autodiff gives no number, as for `sqrt(a * x)` at `x = 0`."""

    @property
    def shares(self) -> Array:
        if self.weights is None:
            return jnp.full_like(self.y, 1 / len(self.y))
        return self.weights / self.weights.sum()

    @property
    def targets(self) -> Array:
        return self._filled(self.y)

    @property
    def may_have_kinks(self) -> bool:
        return bool(primitives(self.model.jaxpr) & PIECEWISE)

    def predict(self, point: Array) -> Array:
        params = point if self.basis is None else self.origin + self.basis @ point
        return self._filled(self.model(self.constants, params))

    def columns(self, point: Array) -> tuple[Array, Any]:
        """The predictions, and their derivative in each parameter: a list if there are few, else an array."""
        units = np.eye(len(point), dtype=point.dtype)
        if self.model.reverse_only:
            predictions, columns = self._reverse_columns(point)
        else:
            predictions, along = jax.linearize(self.predict, point)
            columns = list(map(along, units)) if len(point) <= FEW else self._in_batches(along, units)
        if not self.singular:
            return predictions, columns
        exact = jnp.asarray(columns)

        def with_differences() -> Array:
            steps = epsilon(point) ** (1 / 3) * jnp.where(point == 0, 1, abs(point))[:, None]
            ahead, behind = (
                self._in_batches(self.predict, point[None] + side * steps * units) for side in (1, -1)
            )
            return jnp.where(jnp.isfinite(exact), exact, (ahead - behind) / (2 * steps))

        return predictions, rarely(~jnp.isfinite(exact.sum()), with_differences, exact)

    def linearized(self, point: Array) -> Linearization:
        """The Jacobian as a design, and the predictions as its offset."""
        predictions, columns = self.columns(point)
        return Linearization(jnp.asarray(columns), self.targets, self.shares, predictions)

    def _reverse_columns(self, point: Array) -> tuple[Array, Array]:
        predictions, pull_back = jax.vjp(self.predict, point)
        rows = jnp.arange(len(predictions))

        def gradient(row: Array) -> Array:
            return pull_back((rows == row).astype(predictions.dtype))[0]

        return predictions, self._in_batches(gradient, rows).T

    def _in_batches(self, fn: Callable[[Array], Array], rows: Array) -> Array:
        return map_in_batches(fn, rows, _BATCH_CELLS // Traced(self.model.jaxpr).footprint()[0])

    def _filled(self, values: Array) -> Array:
        return values if self.weights is None else jnp.where(self.weights > 0, values, values[self.stand_in])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CurveProblem:
    """An `Objective`: a curve, a loss and bounds. Its Hessian is Gauss-Newton's. A pytree."""

    curve: Curve
    loss: Loss
    penalty: Regularizer
    constrained: bool = field(metadata={"static": True})
    guards: bool = field(default=False, metadata={"static": True})
    """Whether the host turns to the `singular` curve where autodiff fails. If not, it steps back."""
    moving: Array | None = None
    """If given, the other parameters get no derivatives, which holds them still."""
    metric: Array = None
    """Each parameter's mean squared effect, as a diagonal matrix. `measured_at` sets this and the next."""
    response_spread: Array = None

    def evaluate(self, point: Array, width: Scalar | None = None, hessian: bool = True) -> Evaluation:
        if namespace(point) is jnp:
            at = _evaluate(point, self.curve, self.loss, width)
        else:
            at = self._remembered(self._on_host, point, width)
        if self.moving is None:
            return at
        both_moving = self.moving[None] & self.moving[:, None]
        return at._replace(gradient=at.gradient * self.moving, hessian=at.hessian * both_moving)

    def finite_at(self, point: np.ndarray, width: float | None = None) -> "CurveProblem":
        """This problem, with guards if autodiff fails at the point."""
        at = self.evaluate(point, width)
        return self if np.isfinite(at.gradient.sum() + at.hessian.sum()) else replace(self, guards=True)

    def measured_at(self, point: Array) -> "CurveProblem":
        design, y, shares, _ = self.table(point)
        xp, squares = namespace(point), design**2 @ shares
        spread = xp.sqrt(shares @ (y - shares @ y) ** 2)
        return replace(self, metric=xp.diag(xp.where(squares > 0, squares, 1)), response_spread=spread)

    def table(self, point: Array) -> Linearization:
        return _finite_table(point, self.curve)

    def gram(self, point: np.ndarray) -> np.ndarray:
        """Of the Jacobian's columns."""
        return self._remembered(lambda point: self.table(point).gram(1), point)

    def predict(self, point: Array) -> Array:
        return _run(_predict, point, self.curve)[0]

    def response(self, point: Array, direction: Array, generic: Array) -> Response:
        """How the value would vary along the direction, if nothing underflowed or saturated."""
        return Response(*_run(_response, point, self.curve, self.loss, direction, generic))

    def magnitude(self, point: Array) -> Scalar:
        return replace(self, loss=squared, guards=True).evaluate(point).size

    def _on_host(self, point: np.ndarray, width: float | None) -> Evaluation:
        at = Evaluation(*_run(_evaluate, point, self.curve, self.loss, width))
        if self.guards and np.isfinite(at.value) and not np.isfinite(at.gradient).all():
            return Evaluation(*_run(_evaluate, point, self._singular, self.loss, width))
        return at

    def _remembered(self, compute: Callable[..., Any], point: np.ndarray, *args: Any) -> Any:
        """The checks before and after a descent ask about the same points as it does."""
        last = vars(self).setdefault(f"_last {compute.__name__}", {})
        key = point.tobytes(), args
        if last.get("key") != key:
            last.update(key=key, result=compute(point, *args))
        return last["result"]

    @property
    def _singular(self) -> Curve:
        """The host compiles this form only once autodiff has failed at some point."""
        return replace(self.curve, singular=True)


def jacobian(fn: Callable[[Array], Array], point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A function's values, flat, and a row of derivatives for each. Call it in 64-bit mode."""
    program, constants = trace(lambda point: jnp.ravel(fn(point)).astype(point.dtype), point)
    (values,) = program.jaxpr.outvars
    if not values.aval.size:
        return np.zeros(0), np.zeros((0, len(point)))
    table = _finite_table(point, Curve(program, constants, np.zeros(values.aval.shape), None, None))
    return table.offset, table.design.T


def _finite_table(point: Array, curve: Curve) -> Linearization:
    """The host compiles the `singular` form only once autodiff has failed."""
    table = Linearization(*_run(_table, point, curve))
    if namespace(point) is np and not np.isfinite(table.design.sum()):
        return Linearization(*_run(_table, point, replace(curve, singular=True)))
    return table


def _evaluate(point: Array, curve: Curve, loss: Loss, width: Scalar | None) -> Evaluation:
    predictions, columns = curve.columns(point)
    terms = terms_at(loss, predictions, curve.targets, abs(predictions) + abs(curve.targets), width)
    shares = 1 / len(curve.y) if curve.weights is None else curve.shares
    at = evaluation(Linearization(columns, curve.targets, shares, predictions), terms, None)
    # A parameter's own rounding moves the predictions too.
    effects = jnp.where(at.curvature > 0, (abs(at.hessian.diagonal()) * point**2).sum() / at.curvature, 0)
    size = jnp.sqrt(at.size**2 + effects) + curve.origin_size
    rounding = at.rounding + ROUNDING_UNITS * epsilon(point) * at.slope * (size - at.size)
    return at._replace(size=size, rounding=rounding)


def _table(point: Array, curve: Curve) -> Linearization:
    return curve.linearized(point)


def _predict(point: Array, curve: Curve) -> tuple[Array, ...]:
    return (curve.predict(point),)


def _response(point: Array, curve: Curve, loss: Loss, direction: Array, generic: Array) -> Response:
    def value(point: Array) -> Array:
        return curve.shares @ loss(curve.predict(point), curve.targets)

    return response(value, point, direction, generic)


def _run(kernel: Callable[..., Any], point: Array, *args: Any) -> tuple[Array, ...]:
    """A kernel as it is in a trace; compiled, and giving NumPy, at a NumPy point."""
    if namespace(point) is jnp:
        return kernel(point, *args)
    return tuple(np.asarray(part)[()] for part in compiled(kernel, point, *args)(point, *args))

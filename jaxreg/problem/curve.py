"""The objective of a nonlinear model: at each point, that of a linear model whose design is the Jacobian."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.losses import Loss, squared
from jaxreg.penalties import Terms
from jaxreg.problem.linear import Evaluation
from jaxreg.problem.resident import Table, evaluation, terms_at
from jaxreg.tracing import Program, compiled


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
    """A row of positive weight. Rows of weight zero take its target and prediction, since theirs may be NaN."""
    basis: Array | None = None
    origin: Array | None = None
    """With these, a point stands for the parameters `origin + basis @ point`."""
    bulk: Array = 0.0
    """How large the numbers are that add up to a prediction at the origin."""

    @property
    def shares(self) -> Array:
        return (
            jnp.full_like(self.y, 1 / len(self.y))
            if self.weights is None
            else self.weights / self.weights.sum()
        )

    @property
    def targets(self) -> Array:
        return self._filled(self.y)

    def params(self, point: Array) -> Array:
        return point if self.basis is None else self.origin + self.basis @ point

    def predict(self, point: Array) -> Array:
        return self._filled(self.model(self.constants, self.params(point)))

    def linearised(self, point: Array) -> Table:
        """The Jacobian as a design, and the predictions as its offset."""
        if self.model.reverse_only:
            return Table(jax.jacrev(self.predict)(point).T, self.targets, self.shares, self.predict(point))
        predictions, slope_along = jax.linearize(self.predict, point)
        units = np.eye(len(point), dtype=point.dtype)
        return Table(jax.vmap(slope_along)(units), self.targets, self.shares, predictions)

    def _filled(self, values: Array) -> Array:
        return values if self.weights is None else jnp.where(self.weights > 0, values, values[self.stand_in])


class Spreads(NamedTuple):
    """What a solver reads of a linear model's `Columns`."""

    metric: Array
    """The mean square of each parameter's effect on the predictions, as a diagonal matrix."""
    response_spread: Array


@dataclass(frozen=True)
class CurveProblem:
    """A curve, a loss and bounds, with the parts of `Problem` that the Newton solvers use."""

    curve: Curve
    loss: Loss
    penalty: Terms
    constrained: bool
    columns: Spreads | None = None
    """As measured at some point, by `measured`."""

    def evaluate(self, point: Array, width: Array | None = None) -> Evaluation:
        return Evaluation(*_run(_evaluate, point, self.curve, self.loss, width))

    def table(self, point: Array) -> Table:
        return Table(*_run(_table, point, self.curve))

    def predict(self, point: Array) -> Array:
        return _run(_predict, point, self.curve)[0]

    def magnitude(self, point: Array) -> Array:
        return replace(self, loss=squared).evaluate(point).size

    def measured(self, point: Array) -> Spreads:
        design, y, shares, _ = self.table(point)
        xp, squares = namespace(point), design**2 @ shares
        return Spreads(xp.diag(xp.where(squares > 0, squares, 1)), xp.sqrt(shares @ (y - shares @ y) ** 2))


def _evaluate(point: Array, curve: Curve, loss: Loss, width: Array | None) -> tuple[Array, ...]:
    table = curve.linearised(point)
    # A parameter's own rounding moves the predictions too.
    levers = abs(point)
    size = jnp.sqrt(
        (table.shares * (abs(table.offset) + (levers[:, None] * abs(table.design)).sum(0)) ** 2).sum()
    )
    size += curve.bulk
    return evaluation(table, terms_at(loss, table.offset, table.y, size, width), size)


def _table(point: Array, curve: Curve) -> tuple[Array, ...]:
    return curve.linearised(point)


def _predict(point: Array, curve: Curve) -> tuple[Array, ...]:
    return (curve.predict(point),)


def _run(kernel: object, point: Array, *args: object) -> tuple[Array, ...]:
    """A kernel as it is in a trace; compiled, and giving NumPy, at a NumPy point."""
    assert callable(kernel)
    if namespace(point) is jnp:
        return kernel(point, *args)
    return tuple(np.asarray(part)[()] for part in compiled(kernel, point, *args)(point, *args))

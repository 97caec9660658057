"""What a loss is made of, and how a user's function becomes one. `losses` holds the built-in ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.tracing import Program, trace_loss


@dataclass(frozen=True)
class Targets:
    """The targets that a loss `accepts`, and their `description` for the message that refuses others.

    >>> Targets(lambda y: y > 0, "above zero").accepts(np.array([-1, 2]))
    array([False,  True])
    """

    accepts: Callable[[Array], Array]
    description: str


@dataclass(frozen=True)
class Family:
    """A loss's `name`, its `formula(prediction, target, *parameters)`, and what is known of it.

    >>> import jaxreg
    >>> logs = Family("log_normal", lambda p, y: (p - jnp.log(y)) ** 2 / 2, mean=np.exp, link=np.log)
    >>> jaxreg.fit([0, 1, 2], [1, 2, 4], loss=Loss(logs)).predict([3]).round(6)
    array([8.])
    """

    name: str
    formula: Callable[..., Array]
    mean: Callable[[Array], Array] | None = None
    """From the linear prediction to the target's scale; None for the identity."""
    link: Callable[[Array], Array] | None = None
    """The inverse of `mean`."""
    targets: Targets | None = None
    """None for any number."""
    convex: bool | None = True
    """Whether it is convex in the prediction; None when that is not known."""
    smooth: bool = True
    """Whether its curvature varies gently enough for Newton's method alone."""
    attained: bool = True
    """Whether the objective has a minimum on any data."""
    tuning: float | None = None
    """The usual threshold, in units of the residuals' scale."""
    slopes: Callable[..., tuple[Any, Any]] | None = None
    """For a loss made of two straight lines, from the parameters to the left and right slopes."""
    least_squares: bool = False
    """Whether the formula is `(prediction - target)**2 / 2`, which has a closed form."""


BINARY = Targets(lambda y: (y == 0) | (y == 1), "0 or 1 (or booleans)")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Loss:
    """A `family` with its `parameters`. They are pytree leaves, so a new value compiles nothing.

    >>> from jaxreg.losses import huber
    >>> huber(2.0), huber(2.0).parameters, float(huber(2.0)(5.0, 0.0))
    (huber(2), (2.0,), 8.0)
    """

    family: Family = field(metadata={"static": True})
    parameters: tuple[Any, ...] = ()

    def __call__(self, prediction: Array, target: Array) -> Array:
        if self.needs_scale:
            raise ValueError(f"{self} takes its threshold from the data in fit; here, pass the threshold.")
        return self.family.formula(prediction, target, *self.parameters)

    def __repr__(self) -> str:
        if self.is_custom or not (self.parameters or self.needs_scale):
            return self.family.name
        numbers = (f"{n:g}" if isinstance(n, float) else str(n) for n in self.parameters)
        return f"{self.family.name}({', '.join(numbers)})"

    def mean(self, linear: Array) -> Array:
        """Linear predictions on the target's scale.

        >>> from jaxreg.losses import logistic
        >>> logistic.mean(np.zeros(1))
        array([0.5])
        """
        return linear if self.family.mean is None else self.family.mean(linear)

    @property
    def is_binary(self) -> bool:
        """Whether its targets are 0 and 1."""
        return self.family.targets is BINARY

    @property
    def is_custom(self) -> bool:
        """Whether this wraps a user's function."""
        return isinstance(self.family.formula, _Elementwise)

    @property
    def is_squared(self) -> bool:
        """Whether this is least squares."""
        return self.family.least_squares

    @property
    def needs_scale(self) -> bool:
        """Whether its threshold is still to be estimated from the residuals."""
        return self.family.tuning is not None and not self.parameters

    @property
    def slopes(self) -> tuple[Any, Any] | None:
        """The left and right slopes of a loss made of two straight lines; otherwise None."""
        return self.family.slopes and self.family.slopes(*self.parameters)


@dataclass(frozen=True)
class _Elementwise:
    """A user's function of one row, applied to many."""

    program: Program
    function: Any = field(compare=False)

    def __call__(self, prediction: Array, target: Array, *constants: Array) -> Array:
        def one_row(p: Array, y: Array) -> Array:
            return self.program(constants, p, y)

        def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
            value, (by_p, by_y) = jax.value_and_grad(one_row, (0, 1))(*primals)
            return value, by_p * tangents[0] + by_y * tangents[1]

        forward = jax.custom_jvp(one_row)
        forward.defjvp(rule)
        return jnp.vectorize(forward if self.program.reverse_only else one_row)(prediction, target)


def as_loss(loss: Any, dtype: Any = np.float64) -> Loss:
    """A built-in loss as it is, or a user's function as it behaves at this moment."""
    if isinstance(loss, Loss):
        return loss
    if not callable(loss) or getattr(loss, "__module__", None) == "jaxreg.losses":
        hint = f"call it first, as in losses.{loss.__name__}(...)" if callable(loss) else "see jaxreg.losses"
        raise TypeError(f"loss must be a function loss(prediction, target), not {loss!r}; {hint}.")
    row = jax.ShapeDtypeStruct((), dtype)
    program, constants = trace_loss(loss, row, row)
    if any(eqn.params.get("axes") == () for eqn in program.jaxpr.eqns):
        raise ValueError(
            "loss must return one value per row, in the shape of its arguments, but it sums or averages "
            "over rows. Leave that to fit, or pass a whole objective to jaxreg.minimize."
        )
    name = getattr(loss, "__name__", "custom").replace("<lambda>", "custom")
    return Loss(
        Family(name, _Elementwise(program, loss), convex=None, smooth=False, attained=False), constants
    )

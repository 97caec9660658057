"""What a loss is made of, and how a user's function becomes one. `losses` holds the built-in ones."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.runtime import without_mesh
from jaxreg.snapshots import snapshot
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

    Nothing is assumed of it that its fields do not state. Its functions are read anew at each fit.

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
    convex: bool | None = None
    """Whether it is convex in the prediction; None when that is not known."""
    smooth: bool = False
    """Whether it is known that its curvature varies gently enough for Newton's method alone."""
    attained: bool = False
    """Whether it is known that the objective has a minimum on any data."""
    tuning: float | None = None
    """The usual threshold, in units of the residuals' scale."""
    slopes: Callable[..., tuple[Any, Any]] | None = None
    """For a loss made of two straight lines, from the parameters to the left and right slopes."""
    least_squares: bool = False
    """Whether the formula is `(prediction - target)**2 / 2`, which has a closed form."""

    @property
    def is_built_in(self) -> bool:
        """:meta private:"""
        return False


def _is_zero_or_one(y: Array) -> Array:
    return (y == 0) | (y == 1)


BINARY = Targets(_is_zero_or_one, "0 or 1 (or booleans)")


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
    constants: tuple[Array, ...] = ()
    """The arrays that a user's formula closes over, once it is traced.

    :meta private:
    """

    def __call__(self, prediction: Array, target: Array) -> Array:
        if self.needs_scale:
            raise ValueError(f"{self} takes its threshold from the data in fit; here, pass the threshold.")
        if isinstance(self.family.formula, _Elementwise):
            return self.family.formula(prediction, target, *self.parameters, constants=self.constants)
        return self.family.formula(prediction, target, *self.parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        plain = _untraced(self)
        return type(self), (plain.family, plain.parameters)

    def __repr__(self) -> str:
        if not (self.parameters or self.needs_scale):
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
        return self.family.targets == BINARY

    @property
    def is_custom(self) -> bool:
        """Whether its formula is a user's."""
        return not self.family.is_built_in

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
    """A user's function of one row, traced in one dtype, and applied to many rows."""

    program: Program
    dtype: np.dtype
    function: Any = field(compare=False)

    def __call__(self, prediction: Array, target: Array, *parameters: Any, constants: Any = ()) -> Array:
        if not self.runs_with(constants):
            return self.function(prediction, target, *parameters)

        def one_row(p: Array, y: Array) -> Array:
            return self.program(constants, p, y, parameters)

        def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
            value, (by_p, by_y) = jax.value_and_grad(one_row, (0, 1))(*primals)
            return value, by_p * tangents[0] + by_y * tangents[1]

        forward = jax.custom_jvp(one_row)
        forward.defjvp(rule)
        rows = jnp.asarray(prediction, self.dtype), jnp.asarray(target, self.dtype)
        return jnp.vectorize(forward if self.program.reverse_only else one_row)(*rows)

    def runs_with(self, constants: Any) -> bool:
        """A user may call a fit's loss or formula outside the 64-bit mode in which it was traced."""
        has_dtype = jax.dtypes.canonicalize_dtype(self.dtype) == self.dtype
        return has_dtype and len(constants) == len(self.program.jaxpr.constvars)


def as_loss(loss: Any, dtype: Any = None) -> Loss:
    """A built-in loss as it is, or a user's function or `Loss` as it behaves at this moment.

    `dtype` is given for use inside a JAX trace. Without it the loss is in float64, for a result to keep.
    """
    if not isinstance(loss, Loss):
        loss = Loss(_bare_family(loss))
    if type(loss).__call__ is not Loss.__call__:
        raise TypeError(
            f"{type(loss).__name__} overrides Loss.__call__, which the solvers would not use. "
            "Pass the formula as a plain function, or in a Family."
        )
    if loss.family.is_built_in:
        return loss
    row, formula = jax.ShapeDtypeStruct((), dtype or np.float64), loss.family.formula
    if isinstance(formula, _Elementwise) and formula.dtype == row.dtype and formula.runs_with(loss.constants):
        return loss
    family = _untraced(loss).family
    parameters = (1.0,) if loss.needs_scale else loss.parameters
    with without_mesh() if dtype is None else nullcontext():
        program, constants = trace_loss(family.formula, row, row, *parameters)
    if any(eqn.params.get("axes") == () for eqn in program.jaxpr.eqns):
        raise ValueError(
            "loss must return one value per row, in the shape of its arguments, but it sums or averages "
            "over rows. Leave that to fit, or pass a whole objective to jaxreg.minimize."
        )
    if dtype is None:
        formula = _Elementwise(program, row.dtype, snapshot(family.formula))
        family = replace(family, formula=formula, mean=snapshot(family.mean), link=snapshot(family.link))
    else:
        # The mean and the link may be NumPy's, and a trace can do without them.
        formula = _Elementwise(program, row.dtype, family.formula)
        family = replace(family, formula=formula, mean=None, link=None)
    targets = family.targets and replace(family.targets, accepts=snapshot(family.targets.accepts))
    family = replace(family, targets=targets, slopes=snapshot(family.slopes))
    return Loss(family, loss.parameters, constants)


def _untraced(loss: Loss) -> Loss:
    """The loss with its formula as a Python function, which unlike a traced one can be pickled."""
    formula = loss.family.formula
    if not isinstance(formula, _Elementwise):
        return loss
    return Loss(replace(loss.family, formula=formula.function), loss.parameters)


def _bare_family(function: Any) -> Family:
    is_factory = callable(function) and getattr(function, "__module__", None) == "jaxreg.losses"
    if is_factory or not callable(function):
        hint = f"call it first, as in losses.{function.__name__}(...)" if is_factory else "see jaxreg.losses"
        raise TypeError(f"loss must be a function loss(prediction, target), not {function!r}; {hint}.")
    return Family(getattr(function, "__name__", "custom").replace("<lambda>", "custom"), function)

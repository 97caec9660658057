"""`Loss`: a function of one row, with what is known of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar
from jaxreg.losses import derivatives
from jaxreg.tracing import Program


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
    log_density: Callable[..., np.ndarray] | None = None
    """For a family whose parameter can be estimated by likelihood: minus the formula, with its constant.

    :meta private:
    """
    uncorrected: "Family | None" = None
    """For a family that is fitted with Firth's correction, the same without it.

    :meta private:
    """

    @property
    def is_built_in(self) -> bool:
        """:meta private:"""
        return False


def _is_zero_or_one(y: Array) -> Array:
    return (y == 0) | (y == 1)


def _is_share(y: Array) -> Array:
    return (y >= 0) & (y <= 1)


BINARY = Targets(_is_zero_or_one, "0 or 1 (or booleans)")
SHARES = Targets(_is_share, "a share from 0 to 1 (successes over trials, with the trials as weights)")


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
    is_estimated: bool = field(default=False, compare=False, kw_only=True, metadata={"static": True})
    """Whether a fit found its parameter by maximum likelihood, which then counts among the fit's own.

    :meta private:
    """

    is_vector: ClassVar[bool] = False
    """Whether a row's prediction is a vector.

    :meta private:
    """

    def __call__(self, prediction: Array, target: Array) -> Array:
        if self.needs_estimate:
            wanted = "threshold" if self.needs_scale else "alpha"
            raise ValueError(f"{self} takes its {wanted} from the data in fit; here, pass the {wanted}.")
        if isinstance(self.family.formula, TracedFormula):
            return self.family.formula(prediction, target, *self.parameters, constants=self.constants)
        return self.family.formula(prediction, target, *self.parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        plain = self.untraced()
        return type(self), (plain.family, plain.parameters)

    def __repr__(self) -> str:
        if not (self.parameters or self.needs_estimate):
            return self.family.name
        numbers = (f"{n:g}" if isinstance(n, float) else str(n) for n in self.parameters)
        return f"{self.family.name}({', '.join(numbers)})"

    def derivatives(self, predictions: Array, targets: Array, width: Scalar | None = None) -> tuple[Any, ...]:
        """Each row's value, slope and curvature. With a `width` they are smoothed, and a slack follows them.

        :meta private:
        """
        return derivatives.row_terms(self, predictions, targets, width)

    def slopes_at(self, predictions: Array, targets: Array) -> Array:
        """The slopes of `derivatives` alone.

        :meta private:
        """
        return derivatives.row_slopes(self, predictions, targets)

    def untraced(self) -> "Loss":
        """With its formula as a Python function, which unlike a traced one can be pickled.

        :meta private:
        """
        formula = self.family.formula
        if not isinstance(formula, TracedFormula):
            return self
        return Loss(replace(self.family, formula=formula.function), self.parameters)

    @property
    def n_predictors(self) -> int:
        """How many linear predictions it takes for a row."""
        return 1

    @property
    def has_layout(self) -> bool:
        """Whether it has been told which columns each of its predictors has.

        :meta private:
        """
        return False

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
    def is_share(self) -> bool:
        """Whether its targets are shares of trials, from 0 to 1."""
        return self.family.targets == SHARES

    @property
    def is_firth(self) -> bool:
        """Whether a fit adds Firth's correction to it."""
        return self.family.uncorrected is not None

    @property
    def uncorrected(self) -> "Loss":
        """Without Firth's correction.

        :meta private:
        """
        return self if self.family.uncorrected is None else Loss(self.family.uncorrected)

    def refuse_if_only_for_fit(self, caller: str) -> None:
        """Raise if it needs more than a sum over the rows, and a threshold.

        :meta private:
        """
        if self.is_firth:
            raise ValueError(f"{caller} cannot allow for Firth's correction. Use losses.{self.uncorrected}.")
        if self.needs_estimate and not self.needs_scale:
            raise ValueError(
                f"{caller} does not estimate alpha. Pass one, as in losses.{self.family.name}(0.5)."
            )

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
    def needs_estimate(self) -> bool:
        """Whether its parameter, a threshold or alpha, is still to be estimated.

        :meta private:
        """
        return self.needs_scale or (self.family.log_density is not None and not self.parameters)

    def with_parameter(self, value: float) -> "Loss":
        """With this threshold or alpha.

        :meta private:
        """
        return replace(self, parameters=(float(value),))

    @property
    def slopes(self) -> tuple[Any, Any] | None:
        """The left and right slopes of a loss made of two straight lines; otherwise None."""
        return self.family.slopes and self.family.slopes(*self.parameters)


@dataclass(frozen=True)
class TracedFormula:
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

"""Losses: pure JAX functions `loss(prediction, target)` that give one value per row.

Any such function can be passed to `fit`. The built-in ones also carry a few facts, such as the targets that
they accept and their mean function. Below, `p` is the linear prediction, `y` the target and `r = p - y`.

>>> import jaxreg
>>> jaxreg.fit([1, 2, 3, 4, 5], [3, 5, 7, 9, 100], loss=jaxreg.losses.absolute).params.round(6)
array([1., 2.])
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.tracing import Program, trace
from jaxreg.vector_losses import multinomial, vector

__all__ = [
    "Loss",
    "absolute",
    "gamma",
    "huber",
    "log_cosh",
    "logistic",
    "multinomial",
    "negative_binomial",
    "poisson",
    "probit",
    "quantile",
    "squared",
    "tukey",
    "tweedie",
    "vector",
]


@dataclass(frozen=True)
class Targets:
    """The targets that a loss accepts."""

    accepts: Callable[[Array], Array]
    description: str


@dataclass(frozen=True)
class Family:
    """A loss's formula, `formula(prediction, target, *parameters)`, and what is known of it."""

    name: str
    formula: Callable[..., Array]
    mean: Callable[[Array], Array] | None = None
    """From the linear prediction to the target's scale; None for the identity."""
    link: Callable[[Array], Array] | None = None
    """The inverse of `mean`."""
    targets: Targets | None = None
    convex: bool | None = True
    """None when it is not known."""
    smooth: bool = True
    """Whether its curvature varies gently enough for Newton's method alone."""
    attained: bool = True
    """Whether the objective has a minimum on any data."""
    tuning: float | None = None
    """The usual threshold, in units of the residuals' scale."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A built-in family is recognised by identity, so a copy or a pickle must give the same object.
        return (
            (_built_in, (self.name,)) if _FAMILIES.get(self.name) is self else super().__reduce_ex__(protocol)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Loss:
    """A family with its numbers. The numbers are pytree leaves, so a new value compiles nothing.

    >>> huber(2.0), float(huber(2.0)(5.0, 0.0))
    (huber(2), 8.0)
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

    @property
    def is_custom(self) -> bool:
        """Whether this wraps a user's function."""
        return isinstance(self.family.formula, _Elementwise)

    @property
    def is_squared(self) -> bool:
        return self.family.formula is _squared

    @property
    def needs_scale(self) -> bool:
        """Whether its threshold is still to be estimated from the residuals."""
        return self.family.tuning is not None and not self.parameters

    @property
    def slopes(self) -> tuple[Any, Any] | None:
        """The left and right slopes of a loss made of two straight lines; otherwise None."""
        if self.family.formula is _quantile:
            return -self.parameters[0], 1 - self.parameters[0]
        return (-1.0, 1.0) if self.family.formula is _absolute else None


def _squared(p: Array, y: Array) -> Array:
    return (p - y) ** 2 / 2


def _absolute(p: Array, y: Array) -> Array:
    return jnp.abs(p - y)


def _quantile(p: Array, y: Array, level: Array) -> Array:
    return jnp.maximum((1 - level) * (p - y), -level * (p - y))


def _huber(p: Array, y: Array, delta: Array) -> Array:
    r = p - y
    return jnp.where(jnp.abs(r) <= delta, r**2 / 2, delta * (jnp.abs(r) - delta / 2))


def _tukey(p: Array, y: Array, c: Array) -> Array:
    u = jnp.minimum(((p - y) / c) ** 2, 1)
    return c**2 / 6 * u * (3 - 3 * u + u**2)


def _log_cosh(p: Array, y: Array) -> Array:
    # The far form cancels near zero, and the near form overflows far from it.
    r = p - y
    is_near = jnp.abs(r) < 1
    near = jnp.log1p(2 * jnp.sinh(jnp.where(is_near, r, 0) / 2) ** 2)
    return jnp.where(is_near, near, jnp.logaddexp(r, -r) - math.log(2))


@jax.custom_jvp
def _softplus(z: Array) -> Array:
    return jax.nn.softplus(z)


# JAX's own rule goes through the value, whose logarithm costs several times the slope.
_softplus.defjvps(lambda tangent, _, z: tangent * jax.nn.sigmoid(z))


def _logistic(p: Array, y: Array) -> Array:
    return _softplus((1 - 2 * y) * p)


def _probit(p: Array, y: Array) -> Array:
    return -jax.scipy.special.log_ndtr((2 * y - 1) * p)


def _poisson(p: Array, y: Array) -> Array:
    return jnp.exp(p) - y * p


def _gamma(p: Array, y: Array) -> Array:
    return y * jnp.exp(-p) + p


def _tweedie(p: Array, y: Array, power: Array) -> Array:
    # A zero target drops its term, which must not become zero times an overflow.
    falling = y * jnp.exp((1 - power) * jnp.where(y > 0, p, 0)) / (power - 1)
    return jnp.exp((2 - power) * p) / (2 - power) + falling


def _negative_binomial(p: Array, y: Array, alpha: Array) -> Array:
    return y * _softplus(-p - jnp.log(alpha)) + _softplus(p + jnp.log(alpha)) / alpha


def _special(name: str) -> Callable[[Array], Array]:
    def function(values: Array) -> Array:
        import scipy.special

        return getattr(scipy.special if namespace(values) is np else jax.scipy.special, name)(values)

    return function


_BINARY = Targets(lambda y: (y == 0) | (y == 1), "0 or 1 (or booleans)")
_COUNTS = Targets(lambda y: y >= 0, "zero or more")
_POSITIVE = Targets(lambda y: y > 0, "above zero")
_LOG_LINK: dict[str, Any] = {"mean": lambda p: namespace(p).exp(p), "link": lambda m: namespace(m).log(m)}
_LOGIT_LINK: dict[str, Any] = {
    "mean": lambda p: namespace(p).exp(-namespace(p).logaddexp(0, -p)),
    "link": lambda m: namespace(m).log(m / (1 - m)),
}

_QUANTILE = Family("quantile", _quantile, smooth=False)
_HUBER = Family("huber", _huber, smooth=False, tuning=1.345)
_TUKEY = Family("tukey", _tukey, convex=False, tuning=4.685)
_TWEEDIE = Family("tweedie", _tweedie, targets=_COUNTS, attained=False, **_LOG_LINK)
_NEGATIVE_BINOMIAL = replace(_TWEEDIE, name="negative_binomial", formula=_negative_binomial)

squared = Loss(Family("squared", _squared))
"""`r**2 / 2`: least squares, which estimates the mean."""
absolute = Loss(Family("absolute", _absolute, smooth=False))
"""`|r|`, which estimates the median."""
log_cosh = Loss(Family("log_cosh", _log_cosh, smooth=False))
"""`log(cosh(r))`: squared within about 1 of the target, absolute beyond."""
logistic = Loss(Family("logistic", _logistic, targets=_BINARY, attained=False, **_LOGIT_LINK))
"""`log(1 + exp(p)) - y p`, for targets 0 and 1."""
probit = Loss(Family("probit", _probit, _special("ndtr"), _special("ndtri"), _BINARY, attained=False))
"""`-log(Phi(p))` for a target of 1 and `-log(Phi(-p))` for 0."""
poisson = Loss(Family("poisson", _poisson, targets=_COUNTS, attained=False, **_LOG_LINK))
"""`exp(p) - y p`, for counts and rates."""
gamma = Loss(Family("gamma", _gamma, targets=_POSITIVE, **_LOG_LINK))
"""`y exp(-p) + p`, for positive amounts."""


_FAMILIES = {
    family.name: family
    for family in (
        *(loss.family for loss in (squared, absolute, log_cosh, logistic, probit, poisson, gamma)),
        *(_QUANTILE, _HUBER, _TUKEY, _TWEEDIE, _NEGATIVE_BINOMIAL),
    )
}


def _built_in(name: str) -> Family:
    return _FAMILIES[name]


def quantile(level: Any) -> Any:
    """`max((1 - level) r, -level r)`, which estimates that quantile of the target (Koenker and Bassett).

    Several levels give a tuple of losses, which `fit` takes in one call.

    >>> float(quantile(0.75)(0.0, 4.0))
    3.0
    """
    if not isinstance(level, jax.core.Tracer) and np.ndim(level) == 1:
        return tuple(quantile(one) for one in level)
    return Loss(_QUANTILE, (_number("quantile's level", level, below=1),))


def huber(delta: float | None = None) -> Loss:
    """`r**2 / 2` within `delta` of the target, and `delta (|r| - delta / 2)` beyond.

    `delta` is in the target's units. Left out, it is 1.345 times the residuals' scale,
    `median(|r|) / 0.6745`, re-estimated until it settles.

    >>> float(huber(1.0)(3.0, 0.0))
    2.5
    """
    return Loss(_HUBER, () if delta is None else (_number("huber's delta", delta),))


def tukey(c: float | None = None) -> Loss:
    """Tukey's biweight, `c**2 / 6 (1 - (1 - (r / c)**2)**3)`, which is flat beyond `c`.

    It is not convex: the fit starts from the absolute-loss fit, and finds a local minimum. Left out, `c` is
    4.685 times the residuals' scale, as in `huber`.

    >>> float(tukey(3.0)(100.0, 0.0))
    1.5
    """
    return Loss(_TUKEY, () if c is None else (_number("tukey's c", c),))


def tweedie(power: float = 1.5) -> Loss:
    """`exp((2 - power) p) / (2 - power) + y exp((1 - power) p) / (power - 1)`: variance `mean**power`.

    The power runs from 1 (`poisson`) to 2 (`gamma`); between them targets may be exactly zero.

    >>> float(tweedie(1.5)(0.0, 1.0))
    4.0
    """
    if not isinstance(power, jax.core.Tracer) and power in (1, 2):
        return poisson if power == 1 else gamma
    return Loss(_TWEEDIE, (_number("tweedie's power", power, above=1, below=2),))


def negative_binomial(alpha: float = 1.0) -> Loss:
    """The negative log-likelihood, up to a constant, of counts with variance `mean + alpha mean**2`.

    >>> round(float(negative_binomial(1.0)(0.0, 1.0)), 4)
    1.3863
    """
    return Loss(_NEGATIVE_BINOMIAL, (_number("negative_binomial's alpha", alpha),))


def _number(name: str, value: Any, above: float = 0, below: float = math.inf) -> Any:
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) or not above < value < below:
        raise ValueError(f"{name} must be one number between {above} and {below}, not {value!r}.")
    return float(value)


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
    if not callable(loss) or loss in (quantile, huber, tukey, tweedie, negative_binomial):
        hint = f"call it first, as in losses.{loss.__name__}(...)" if callable(loss) else "see jaxreg.losses"
        raise TypeError(f"loss must be a function loss(prediction, target), not {loss!r}; {hint}.")

    def one_row(p: Array, y: Array) -> Array:
        value = jnp.asarray(loss(p, y))
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"loss must return one real number per row, but for one row it returned {value.dtype} "
                f"of shape {value.shape}. Per-row factors belong in weights=."
            )
        return value.astype(dtype)

    row = jax.ShapeDtypeStruct((), dtype)
    try:
        program, constants = trace(one_row, row, row)
    except (TypeError, IndexError, ValueError) as error:
        error.add_note("loss(prediction, target) must work row by row, with jax.numpy and jnp.where.")
        raise
    if any(eqn.params.get("axes") == () for eqn in program.jaxpr.eqns):
        raise ValueError(
            "loss must return one value per row, in the shape of its arguments, but it sums or averages "
            "over rows. Leave that to fit, or pass a whole objective to jaxreg.minimize."
        )
    name = getattr(loss, "__name__", "custom")
    return Loss(
        Family(name, _Elementwise(program, loss), convex=None, smooth=False, attained=False), constants
    )

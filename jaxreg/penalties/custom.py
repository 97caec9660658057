"""A user's own penalty, written as a JAX function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxreg.backend import Array
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.plain import plain_regularizer
from jaxreg.penalties.regularizer import Regularizer


@dataclass(frozen=True)
class Custom(Penalty):
    """`fn(coef)`, whose kinks are found in its jaxpr."""

    fn: Callable[[Array], Array]
    standardize: bool = False

    def __call__(self, coef: Array) -> Array:
        return self.fn(coef)

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        return plain_regularizer(self, coefficients, "The penalty", is_promised_convex=False)

    @property
    def strengths(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class CustomWithProx(Penalty):
    """`fn(coef)`, with its proximal map."""

    fn: Callable[[Array], Array]
    proximal_map: Callable[[Array, Array], Array]
    standardize: bool = False

    def __call__(self, coef: Array) -> Array:
        return self.fn(coef)

    def prox(self, coef: Array, step: Array) -> Array:
        return self.proximal_map(coef, step)

    @property
    def strengths(self) -> dict[str, Any]:
        return {}


def custom(
    fn: Callable[[Array], Array],
    prox: Callable[[Array, Array], Array] | None = None,
    *,
    standardize: bool = False,
) -> Penalty:
    """The penalty `fn(coef)`, for any JAX function that is finite at zero. A bare `fn` means the same.

    It may have kinks: `abs`, `maximum`, `where`, norms, `max`, `sort` and the like. If it is convex the fit
    reaches the least objective, and otherwise a local minimum. Several predictors each pay it.

    Args:
        fn: Of the coefficients without the intercept; it returns one number.
        prox: `prox(coef, step)`, the `x` that minimises `fn(x) + |x - coef|**2 / (2 step)`. It promises that
            `fn` is convex, and serves for kinks that cannot be found, such as those of singular values.
        standardize: Whether `coef` means the coefficients of columns scaled to a standard deviation of 1.

    >>> import jax.numpy as jnp
    >>> import jaxreg
    >>> largest = custom(lambda coef: 2 * jnp.max(jnp.abs(coef)))
    >>> jaxreg.fit([[-1, -1], [-1, 1], [1, -1], [1, 1]], [-7, 1, -1, 7], penalty=largest).coef.round(6)
    array([2.5, 2.5])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function fn(coef), not {fn!r}.")
    if prox is None:
        return Custom(fn, standardize)
    if not callable(prox):
        raise TypeError(f"prox must be a function prox(coef, step), or None, not {prox!r}.")
    return CustomWithProx(fn, prox, standardize)


def is_plain_function(penalty: Any) -> bool:
    """Whether it can stand for `fn(coef)`. A maker of penalties that was not called, such as `l1`, cannot."""
    module = getattr(penalty, "__module__", None) or ""
    return callable(penalty) and not (isinstance(penalty, Penalty | type) or module.startswith("jaxreg."))

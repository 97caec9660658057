"""Penalties on the coefficients. The intercept is never penalised.

A strength is one number, or one per coefficient, and may be zero. It applies in the columns' own units, or
with `standardize=True` to the coefficients of columns scaled to a standard deviation of 1.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.backend import Array, namespace

__all__ = ["Penalty", "elastic_net", "l1", "l2"]


RESCUE_STRENGTH = 1e-4
"""The standardised l2 strength with which a caller that must have a prediction refits separated data."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Penalty:
    """`sum(l1 |coef| + l2 coef**2 / 2)`. The strengths `l1` and `l2` are None where absent.

    With `standardize`, `coef` means the coefficients of standardised columns, in a call too.

    >>> float(elastic_net(2.0, 0.5)(np.array([3.0])))
    7.5
    """

    l1: Array | None = None
    l2: Array | None = None
    standardize: bool = field(default=False, metadata={"static": True})

    def __call__(self, coef: Array) -> Array:
        lasso, ridge = (0 if part is None else part for part in (self.l1, self.l2))
        return (lasso * abs(coef) + ridge * coef**2 / 2).sum()


def l2(strength: Any, *, standardize: bool = False) -> Penalty:
    """The ridge penalty, `strength / 2 * sum(coef**2)`.

    >>> import jaxreg
    >>> jaxreg.fit([-1, 1], [-2, 2], penalty=l2(1.0)).coef
    array([1.])
    """
    return Penalty(None, _strength(strength), standardize)


def l1(strength: Any, *, standardize: bool = False) -> Penalty:
    """The lasso penalty, `strength * sum(|coef|)`, which sets weak coefficients to exactly zero.

    >>> import jaxreg
    >>> jaxreg.fit([[-1, 1], [1, 1], [-1, -1], [1, -1]], [-2, 2.5, -2, 2], penalty=l1(1.0)).coef
    array([1.125, 0.   ])
    """
    return Penalty(_strength(strength), None, standardize)


def elastic_net(strength: Any, l1_ratio: float = 0.5, *, standardize: bool = False) -> Penalty:
    """`l1(strength * l1_ratio)` plus `l2(strength * (1 - l1_ratio))`.

    >>> float(elastic_net(1.0, 0.25).l2)
    0.75
    """
    if not isinstance(l1_ratio, jax.core.Tracer) and not 0 <= l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be between 0 and 1, not {l1_ratio!r}.")
    strength = _strength(strength)
    return Penalty(strength * l1_ratio, strength * (1 - l1_ratio), standardize)


def _strength(strength: Any) -> Array:
    if isinstance(strength, jax.core.Tracer):
        return strength
    values = np.array(strength, dtype=np.float64)
    if values.ndim > 1 or not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(
            f"A penalty's strength must be finite and not negative, as one number or one per coefficient, "
            f"not {strength!r}."
        )
    return values[()]


class Terms(NamedTuple):
    """Every penalty and bound in the one form that solvers see: four numbers per parameter."""

    l1: Array
    l2: Array
    low: Array
    high: Array

    @property
    def constrained(self) -> Array:
        """Which parameters have a kink or a bound."""
        xp = namespace(self.l1)
        return (self.l1 > 0) | xp.isfinite(self.low) | xp.isfinite(self.high)

    @property
    def kinks(self) -> tuple[Array, Array, Array]:
        """The part that has no gradient."""
        return self.l1, self.low, self.high

    def value(self, point: Array) -> Array:
        return abs(point) @ self.l1 + (point * self.l2 * point).sum(axis=-1) / 2

    def clip(self, point: Array) -> Array:
        xp = namespace(self.l1)
        return xp.minimum(xp.maximum(point, self.low), self.high)

    def rescaled(self, scale: Array) -> "Terms":
        """The same terms for parameters multiplied by `scale`."""
        return Terms(self.l1 / scale, self.l2 / scale / scale, self.low * scale, self.high * scale)

    def take(self, indices: Array) -> "Terms":
        return Terms(*(part[indices] for part in self))


def check_penalty(penalty: Any) -> None:
    """Refuse anything but None or a penalty that its strengths describe, since solvers read those alone."""
    if not isinstance(penalty, Penalty | None):
        raise TypeError(f"penalty must come from jaxreg.penalties, as in penalties.l2(0.1), not {penalty!r}.")
    if penalty is not None and type(penalty).__call__ is not Penalty.__call__:
        raise TypeError(
            f"{type(penalty).__name__} overrides Penalty.__call__, but a fit reads only a penalty's l1 and "
            "l2 strengths. For another penalty, add it to jaxreg.objective(X, y) and call jaxreg.minimize."
        )


def is_by_position(penalty: Penalty | None, bounds: Any) -> bool:
    """Whether strengths or bounds are given for each coefficient, and so rest on one list of columns."""
    strengths: list[Any] = [penalty.l1, penalty.l2] if isinstance(penalty, Penalty) else []
    limits = list(bounds) if isinstance(bounds, tuple | list) else []
    return any(isinstance(item, tuple | list) or np.ndim(item) > 0 for item in strengths + limits)


def wants_every_level(penalty: Penalty | None, bounds: Any) -> bool:
    """Whether each level of a category gets a column. A penalty would spare one that had none."""
    if not isinstance(penalty, Penalty) or is_by_position(penalty, bounds):
        return False
    return bool(penalty.l1 or penalty.l2)


def terms(penalty: Penalty | None, bounds: Any, deviations: Array, intercept: bool) -> Terms:
    """The terms in the user's units, for columns with these standard deviations."""
    check_penalty(penalty)
    xp, size, penalty = namespace(deviations), len(deviations), penalty or Penalty()

    def per_parameter(name: str, values: Any, absent: float, factor: Array = 1) -> Array:
        if values is None:
            return xp.full(intercept + size, absent, deviations.dtype)
        if isinstance(values, tuple | list):
            values = [absent if value is None else value for value in values]
        values = xp.asarray(values, deviations.dtype)
        if values.shape not in ((), (size,)):
            raise ValueError(
                f"{name} has shape {values.shape}; pass one number, or {size}: one per coefficient."
            )
        values = xp.broadcast_to(values * factor, (size,))
        return xp.concatenate([xp.full(int(intercept), absent, deviations.dtype), values])

    unit = deviations if penalty.standardize else 1
    low, high = _sides(bounds, size)
    return Terms(
        per_parameter("The penalty's strength", penalty.l1, 0, unit),
        per_parameter("The penalty's strength", penalty.l2, 0, unit * unit),
        per_parameter("The lower bound", low, -np.inf),
        per_parameter("The upper bound", high, np.inf),
    )


def _sides(bounds: Any, size: int) -> tuple[Any, Any]:
    """The lower and the upper bounds on `size` coefficients, from `(low, high)` or SciPy's list of pairs."""
    if bounds is None:
        return None, None
    pairs = [item for item in bounds if _is_pair(item)] if isinstance(bounds, list) else []
    # Two pairs could be the two sides as well, so only tuples pass for SciPy's.
    if pairs and size == len(bounds) == 2 and not all(isinstance(item, tuple) for item in bounds):
        raise ValueError(
            f"bounds={bounds!r} can be read in two ways. Write a tuple (low, high), or a list with a tuple "
            "(low, high) for each coefficient."
        )
    if pairs and len(pairs) == len(bounds):
        if len(pairs) != size:
            raise ValueError(
                f"bounds must list a pair for each of {size} coefficients, and none for the intercept, "
                f"but it has {len(pairs)}."
            )
        return [low for low, _ in pairs], [high for _, high in pairs]
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            "bounds must be a pair (low, high), each None, a number or one per coefficient; or a list with "
            "a pair for each coefficient."
        )
    return bounds[0], bounds[1]


def _is_pair(item: Any) -> bool:
    return len(item) == 2 if isinstance(item, tuple | list) else np.shape(item) == (2,)

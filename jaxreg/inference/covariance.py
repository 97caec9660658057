"""A covariance of the parameters, with what intervals and tests need to know of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference.coordinates import as_rows, lengths
from jaxreg.inference.reference import (
    Reference,
    Support,
    VarianceComponent,
    clustered_reference,
    with_components,
)

KINDS = ("classical", "sandwich", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC")
_BIASED = (
    "The penalty biases the estimates, so intervals and tests around them would not hold; "
    "stderr() gives only their spread. For intervals, fit without the penalty."
)
MOST_BIAS = 0.25
"""In standard errors. With that much, a 95% interval still covers 94% of the time."""
MOST_REMAINDER = 0.5
"""Likewise, for a pessimistic bound on what the correction of a bias leaves."""


class NoErrorsError(ValueError):
    """Standard errors would mislead or do not exist; the message says why.

    >>> import jaxreg
    >>> try:
    ...     jaxreg.fit([1, 2, 3], [3, 5, 8], penalty=jaxreg.penalties.l1(0.1)).stderr()
    ... except NoErrorsError as error:
    ...     str(error).partition(":")[0]
    'An l1 penalty has no valid standard errors'
    """


class ErrorOptions(NamedTuple):
    """Which errors the user asked for, as in `Fit.stderr`."""

    kind: str | None
    groups: Any
    times: Any
    lags: int | None


@dataclass(frozen=True)
class Covariance:
    """`root @ root.T` is the covariance of the standardised point."""

    root: np.ndarray
    label: str
    dof: float
    """The conventional degrees of freedom of Student's t; infinite for the normal distribution."""
    residual_dof: float
    dispersion: float
    """The variance of a row of weight 1, as a multiple of what the loss assumes."""
    n_groups: int | None = None
    """The fewest clusters of any way, or the times of a series whose lags were given."""
    support: Support | None = None
    """None where `dof` serves every estimate."""
    unmeasured: tuple[int, ...] = ()
    """The user's parameters whose variance the residuals show only as rounding noise."""
    bias: np.ndarray | None = None
    """The standardised move that would undo a bias too large to correct, such as a penalty's; or None."""
    cause: str = _BIASED
    """With a `bias`, why there are no intervals."""
    correction: np.ndarray | None = None
    """The standardised move that takes a known bias out of intervals and tests."""
    components: tuple[VarianceComponent, ...] = ()
    """Those of random effects with so few levels that their variances are uncertain."""

    @property
    def is_biased(self) -> bool:
        """Whether an interval around the estimates would not cover."""
        return self.bias is not None

    @property
    def statistic(self) -> str:
        """The name of an estimate over its error."""
        return "t" if self.dof < np.inf or self.components else "z"

    def reference(self, contrasts: np.ndarray, jointly: bool = False) -> Reference:
        """For each row of standardised contrasts: alone, or as part of a test of them all."""
        reference = self._of_residuals(contrasts)
        if not self.components:
            return reference
        if jointly:
            # Whitened, all count alike, and a component's share of the test is the mean of theirs.
            triangle: Any = np.linalg.qr((contrasts @ self.root).T, mode="r")
            contrasts = np.linalg.pinv(triangle.T) @ contrasts
        errors = np.maximum(lengths(contrasts @ self.root), np.finfo(float).tiny)
        shares = np.array([lengths(contrasts @ one.root) / errors for one in self.components]) ** 2
        if jointly:
            shares = shares.mean(axis=1, keepdims=True)
        return with_components(reference, self.components, shares)

    def _of_residuals(self, contrasts: np.ndarray) -> Reference:
        if self.support is None:
            return Reference(self.dof)
        if self.n_groups is None:
            return self.support.reference(contrasts, self.dof)
        return clustered_reference(self.support, contrasts, self.dof)

    @classmethod
    def from_json(cls, saved: dict[str, Any], size: int) -> "Covariance":
        fields: dict[str, Any] = saved | {"root": as_rows(saved["root"], size)}
        fields["unmeasured"] = tuple(np.arange(size)[list(saved.get("unmeasured", ()))].tolist())
        if saved.get("support") is not None:
            fields["support"] = Support.from_json(saved["support"], size)
        fields["components"] = tuple(
            VarianceComponent.from_json(one, size) for one in saved.get("components", ())
        )
        for name in ("bias", "correction"):
            if saved.get(name) is not None:
                fields[name] = np.array(saved[name], float).reshape(size)
        return cls(**fields)


def checked_kind(kind: Any, groups: Any, times: Any = None, lags: Any = None) -> str | None:
    """The kind in its usual spelling; None for the loss's default."""
    is_series = times is not None or lags is not None
    if kind is None and not is_series:
        return None if groups is None else "cluster"
    kind = "HAC" if kind is None else kind
    found = {name.lower(): name for name in KINDS}.get(kind.lower()) if isinstance(kind, str) else None
    if found is None:
        hint = " A confidence level goes in level=." if isinstance(kind, float) else ""
        raise ValueError(f"kind must be one of {', '.join(map(repr, KINDS))} or None, not {kind!r}.{hint}")
    if found == "cluster" and groups is None:
        raise ValueError("kind='cluster' needs groups: one label per row, or a column's name.")
    if found != "cluster" and groups is not None:
        raise ValueError(f"groups are for kind='cluster'; {found} errors would ignore them.")
    if found != "HAC" and is_series:
        raise ValueError(f"times and lags are for kind='HAC'; {found} errors would ignore them.")
    is_count = isinstance(lags, int | np.integer) and not isinstance(lags, bool) and lags >= 0
    if lags is not None and not is_count:
        raise ValueError(f"lags must be a whole number from 0 up, not {lags!r}.")
    return found

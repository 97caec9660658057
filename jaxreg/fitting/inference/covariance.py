"""A covariance of the parameters, and the distribution that tests and intervals refer to."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxreg.fitting.inference.coordinates import as_rows

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster")


class NoErrorsError(ValueError):
    """Standard errors would mislead or do not exist; the message says why.

    >>> import jaxreg
    >>> try:
    ...     jaxreg.fit([1, 2, 3], [3, 5, 8], penalty=jaxreg.penalties.l1(0.1)).stderr()
    ... except NoErrorsError as error:
    ...     str(error).partition(":")[0]
    'An l1 penalty has no valid standard errors'
    """


@dataclass(frozen=True)
class Covariance:
    """`root @ root.T` is the covariance of the point in the columns' frame."""

    root: np.ndarray
    label: str
    dof: float
    """Of Student's t; infinite for the normal distribution."""
    residual_dof: float
    dispersion: float
    """The variance of a row of weight 1, as a multiple of what the loss assumes."""
    n_groups: int | None = None

    def critical(self, level: float) -> float:
        """How many standard errors an interval reaches to each side."""
        from scipy.special import ndtri, stdtrit

        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as in 0.95, not {level!r}.")
        tail = (1 - level) / 2
        return -float(stdtrit(self.dof, tail) if self.dof < np.inf else ndtri(tail))

    def p_values(self, ratios: np.ndarray) -> np.ndarray:
        """Two-sided, for estimates over their standard errors."""
        from scipy.special import ndtr, stdtr

        return 2 * (stdtr(self.dof, -np.abs(ratios)) if self.dof < np.inf else ndtr(-np.abs(ratios)))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"root": self.root.tolist()}

    @classmethod
    def from_json(cls, saved: dict[str, Any], size: int) -> "Covariance":
        fields: dict[str, Any] = saved | {"root": as_rows(saved["root"], size)}
        return cls(**fields)


def checked_kind(kind: Any, groups: Any) -> str | None:
    """The kind in its usual spelling; None for the loss's default."""
    if kind is None:
        return None if groups is None else "cluster"
    found = {name.lower(): name for name in KINDS}.get(kind.lower()) if isinstance(kind, str) else None
    if found is None:
        hint = " A confidence level goes in level=." if isinstance(kind, float) else ""
        raise ValueError(f"kind must be one of {', '.join(map(repr, KINDS))} or None, not {kind!r}.{hint}")
    if found == "cluster" and groups is None:
        raise ValueError("kind='cluster' needs groups: one label per row, or a column's name.")
    if found != "cluster" and groups is not None:
        raise ValueError(f"groups are for kind='cluster'; {found} errors would ignore them.")
    return found

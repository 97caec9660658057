"""`Result`: what every call that minimises on the host returns."""

from dataclasses import dataclass
from typing import Any

from jaxreg.fitting.parameters import Layout
from jaxreg.solvers.history import History

_MOST_SHOWN = 6


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The fields that all results share."""

    params: Any
    """The parameters at the minimum."""
    value: float
    """The objective at `params`."""
    converged: bool
    """Whether the optimality test passed."""
    message: str
    """How the solver ended, in words."""
    history: History
    """The objective and the parameters at each step."""


def shown_params(layout: Layout, params: Any) -> str:
    """The first few with their names, for a `repr`."""
    pairs = [f"{name}={value:.6g}" for name, value in zip(layout.names, layout.flat(params), strict=True)]
    return ", ".join(pairs if len(pairs) <= _MOST_SHOWN else [*pairs[:_MOST_SHOWN], "..."])

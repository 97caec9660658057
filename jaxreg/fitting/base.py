"""`Result`: what every call that minimises on the host returns."""

from dataclasses import dataclass
from typing import Any

from jaxreg.solvers.history import History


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

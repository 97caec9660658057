"""The `penalty` and `constraints` of a path, as a function of the strength."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxreg import penalties
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import with_constraints
from jaxreg.penalties.concave import FoldedConcave
from jaxreg.penalties.constraint import Constraint
from jaxreg.penalties.custom import custom, is_plain_function
from jaxreg.penalties.sums import Sum, parts_of

_PROPORTIONAL = penalties.l1, penalties.l2, penalties.elastic_net, penalties.group, penalties.fused
_EXPECTED = (
    "penalty must be a Penalty, or a function from a strength to one, such as penalties.l1. "
    "For a function of the coefficients, pass penalties.custom(fn)."
)


@dataclass(frozen=True)
class PenaltyFamily:
    """A penalty for each strength, under the same constraints."""

    maker: Callable[[float], Any]
    constraints: Any
    is_proportional: bool
    """Whether each is known to be its strength times one penalty."""

    @classmethod
    def of(cls, penalty: Any, constraints: Any) -> "PenaltyFamily":
        if isinstance(penalty, Penalty):
            return cls(partial(_strengthened, penalty), constraints, not is_concave(penalty))
        if not callable(penalty):
            raise TypeError(f"{_EXPECTED} It is {penalty!r}.")
        return cls(penalty, constraints, penalty in _PROPORTIONAL)

    def at(self, strength: float) -> Penalty:
        try:
            penalty = self.maker(strength)
        except (TypeError, IndexError, AttributeError) as error:
            error.add_note(_EXPECTED)
            raise
        if is_plain_function(penalty):
            penalty = custom(penalty)
        if not isinstance(penalty, Penalty):
            raise TypeError(f"{_EXPECTED} At a strength of {strength:g} it returned {penalty!r}.")
        return with_constraints(penalty, self.constraints)


def is_concave(penalty: Penalty) -> bool:
    """Whether it has an MCP or SCAD term."""
    return any(isinstance(part, FoldedConcave) for part in parts_of(penalty))


def without_constraints(penalty: Penalty) -> Penalty:
    parts = tuple(part for part in parts_of(penalty) if not isinstance(part, Constraint))
    if len(parts) == 1:
        return parts[0]
    return Sum(parts) if parts else Penalty()


def _strengthened(penalty: Penalty, factor: float) -> Penalty:
    """With its strengths multiplied. MCP's and SCAD's also move the knee, so they are no multiples."""
    if isinstance(penalty, Sum):
        return Sum(tuple(_strengthened(part, factor) for part in penalty.parts))
    if isinstance(penalty, FoldedConcave):
        return replace(penalty, strength=jax.tree.map(lambda own: own * factor, penalty.strength))
    return penalty.scaled(factor)

"""Sums and multiples of penalties."""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from jaxreg.backend import Array
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import total
from jaxreg.penalties.custom import custom, is_plain_function
from jaxreg.penalties.regularizer import Regularizer


def added(first: Penalty, second: Any) -> Penalty:
    """`first + second`. Zero is accepted, so that `sum` works."""
    if isinstance(second, int) and second == 0:
        return first
    if is_plain_function(second):
        second = custom(second)
    if not isinstance(second, Penalty):
        return NotImplemented
    return Sum((*parts_of(first), *parts_of(second)))


def parts_of(penalty: Penalty) -> tuple[Penalty, ...]:
    return penalty.parts if isinstance(penalty, Sum) else (penalty,)


@dataclass(frozen=True)
class Sum(Penalty):
    """Several penalties, each on its own scale."""

    parts: tuple[Penalty, ...]

    def __post_init__(self) -> None:
        vars(self)["standardize"] = any(part.standardize for part in self.parts)

    def __call__(self, coef: Array) -> Array:
        return reduce(operator.add, (part(coef) for part in self.parts))

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        return total([part.regularizer(coefficients) for part in self.parts])

    def scaled(self, factor: float) -> Penalty:
        return Sum(tuple(part.scaled(factor) for part in self.parts))

    @property
    def has_blocks(self) -> bool:
        return all(part.has_blocks for part in self.parts)

    @property
    def is_zero(self) -> bool:
        return all(part.is_zero for part in self.parts)

    @property
    def is_quadratic(self) -> bool:
        return all(part.is_quadratic for part in self.parts)

    @property
    def is_strictly_convex(self) -> bool:
        return any(part.is_strictly_convex for part in self.parts)

    @property
    def is_by_position(self) -> bool:
        return any(part.is_by_position for part in self.parts)

    @property
    def levelled(self) -> EveryLevel:
        reached = [part.levelled for part in self.parts if not part.is_zero]
        named = frozenset[str]().union(*(names for names in reached if isinstance(names, frozenset)))
        return True in reached or named or False

    @property
    def strengths(self) -> dict[str, Any]:
        return {f"{type(part).__name__} {k}": part.strengths for k, part in enumerate(self.parts)}


@dataclass(frozen=True)
class Multiple(Penalty):
    """`factor * penalty(coef)`."""

    penalty: Penalty
    factor: float

    def __post_init__(self) -> None:
        vars(self)["standardize"] = self.penalty.standardize

    def __call__(self, coef: Array) -> Array:
        return self.factor * self.penalty(coef)

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        return self.penalty.regularizer(coefficients).times(self.factor)

    @property
    def has_blocks(self) -> bool:
        return self.penalty.has_blocks

    @property
    def is_by_position(self) -> bool:
        return self.penalty.is_by_position

    @property
    def levelled(self) -> EveryLevel:
        return self.penalty.levelled

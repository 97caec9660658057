"""Expanded columns, each a product of powers of variables.

The variables are the input columns, then what functions and splines make of earlier products.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxreg.features.functions import Function, Spline
from jaxreg.linalg.exact import Pair, two_sum

Monomial: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a variable and its power, by variable."""


def product(*monomials: Monomial) -> Monomial:
    powers: Counter[int] = Counter()
    for monomial in monomials:
        powers.update(dict(monomial))
    return tuple(sorted(powers.items()))


def lowered(monomial: Monomial, variable: int) -> Monomial:
    """The monomial divided by one of its variables."""
    return tuple((v, p - (v == variable)) for v, p in monomial if (v, p) != (variable, 1))


def degree(monomial: Monomial) -> int:
    return sum(power for _, power in monomial)


def value(monomial: Monomial, variables: Any) -> np.ndarray:
    return np.prod([variables[v] ** power for v, power in monomial], axis=0)


class Derived(NamedTuple):
    """New variables, from one product of earlier ones."""

    transform: Function | Spline
    argument: Monomial
    probes: tuple[float, ...] = ()
    """Some values of the argument, at which a function that is passed to `load` can be recognised."""


class Step(NamedTuple):
    """`term = parent * (variable - node) * scale`."""

    term: Monomial
    parent: Monomial
    variable: int
    node: float
    scale: float


@dataclass(frozen=True)
class Expansion:
    """With `nodes`, a power `p` stands for the product of the first `p` factors `(x - node) * scale`."""

    names: tuple[str, ...]
    terms: tuple[Monomial, ...]
    derived: tuple[Derived, ...] = ()
    nodes: dict[int, list[tuple[float, float]]] = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[Step]:
        """Each term from a lower one, by one multiplication."""
        steps: dict[Monomial, Step] = {}
        for term in self.terms:
            while term and term not in steps:
                variable, power = term[-1]
                node = self.nodes[variable][power - 1] if variable in self.nodes else (0.0, 1.0)
                steps[term] = Step(term, lowered(term, variable), variable, *node)
                term = steps[term].parent
        return sorted(steps.values(), key=lambda step: degree(step.term))

    def variables(self, x: np.ndarray) -> list[np.ndarray]:
        """Each variable's values, for these rows of the input."""
        variables = list(np.ascontiguousarray(x.T, np.float64))
        for transform, argument, _ in self.derived:
            variables.extend(transform(value(argument, variables)))
        return variables

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The columns for these rows of the input."""
        variables, table = self.variables(x), np.empty((len(self.terms), len(x)))
        columns: dict[Monomial, np.ndarray | float] = {(): 1.0}
        factors: dict[tuple[int, int], np.ndarray] = {}
        places = dict(zip(self.terms, table, strict=True))
        for term, parent, variable, node, scale in self.steps:
            if term[-1] not in factors:
                plain = variable not in self.nodes
                factors[term[-1]] = variables[variable] if plain else (variables[variable] - node) * scale
            columns[term] = np.multiply(columns[parent], factors[term[-1]], out=places.get(term))
        return table.T

    def exactly(self, x: np.ndarray) -> Pair:
        """The columns, one to a row, in extra precision."""
        variables = self.variables(x)
        columns: dict[Monomial, Pair] = {(): Pair(np.ones(len(x)), np.zeros(len(x)))}
        for term, parent, variable, node, scale in self.steps:
            high, low = two_sum(variables[variable], np.array(-node))
            main = columns[parent].times(high * scale)
            columns[term] = Pair(main.high, main.low + columns[parent].high * low * scale)
        return Pair(*map(np.array, zip(*(columns[term] for term in self.terms), strict=True)))

"""Expanded columns, each a product of powers of variables.

The variables are the input columns, then what functions and splines make of earlier products.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxreg.features.functions import Function, Spline
from jaxreg.linalg.compensated import Pair, two_sum

Monomial: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a variable and its power, by variable."""

_MOST_FACTORS = 2_000_000  # Far above any polynomial within the limit on columns; it is for nested ones.


def product(*monomials: Monomial) -> Monomial:
    powers: dict[int, int] = {}
    for variable, power in chain(*monomials):
        powers[variable] = powers.get(variable, 0) + power
    return tuple(sorted(powers.items()))


def lowered(monomial: Monomial, variable: int) -> Monomial:
    """The monomial divided by one of its variables."""
    return tuple((v, p - (v == variable)) for v, p in monomial if (v, p) != (variable, 1))


def degree(monomial: Monomial) -> int:
    return sum(power for _, power in monomial)


def value(monomial: Monomial, variables: "Variables") -> np.ndarray:
    return reduce(
        np.multiply, (variables[v] if power == 1 else variables[v] ** power for v, power in monomial)
    )


class Derived(NamedTuple):
    """New variables, from one product of earlier ones."""

    transform: Function | Spline
    argument: Monomial
    probes: tuple[float, ...] = ()
    """Some values of the argument, at which a function that is passed to `load` can be recognised."""


class Variables(dict[int, np.ndarray]):
    """Each variable's values on some rows of the input, dense or SciPy sparse, computed when first needed."""

    def __init__(self, x: Any, derived: Sequence[Derived]) -> None:
        self.is_sparse, self.derived = hasattr(x, "tocsc"), derived
        self.x: Any = x.tocsc() if self.is_sparse else np.asarray(x)
        self.starts = list(accumulate((one.transform.width for one in derived), initial=x.shape[1]))

    def __missing__(self, variable: int) -> np.ndarray:
        if (which := bisect(self.starts, variable) - 1) >= 0:
            transform, argument, _ = self.derived[which]
            self.update(enumerate(transform(value(argument, self)), self.starts[which]))
        else:
            column = self.x[:, [variable]].toarray()[:, 0] if self.is_sparse else self.x[:, variable]
            self[variable] = np.ascontiguousarray(column, np.float64)
        return self[variable]


class Recurrence(NamedTuple):
    """`term = parent * (variable - node) * scale`."""

    term: Monomial
    parent: Monomial
    variable: int
    node: float
    scale: float


class Mixing(NamedTuple):
    """Combinations of the columns, `columns @ matrix`, on which a ridge penalty is still diagonal."""

    ridge: tuple[float, ...]
    """The strengths on the monomials' coefficients."""
    matrix: np.ndarray
    strengths: np.ndarray
    """The same penalty, on the combinations' coefficients."""
    exact: np.ndarray
    """`matrix` before rounding, as decimals."""


@dataclass(frozen=True)
class Expansion:
    """With `nodes`, a power `p` stands for the product of the first `p` factors `(x - node) * scale`."""

    names: tuple[str, ...]
    terms: tuple[Monomial, ...]
    derived: tuple[Derived, ...] = ()
    nodes: dict[int, list[tuple[float, float]]] = field(default_factory=dict)
    mixing: Mixing | None = None
    restraint: Any = field(default=None, compare=False)
    """The `Regularizer` on the monomials, where the working columns cannot carry its l1 terms or bounds."""

    def plain(self) -> "Expansion":
        """With the columns that `names` shows."""
        return replace(self, nodes={}, mixing=None, restraint=None)

    @cached_property
    def steps(self) -> list[Recurrence]:
        """Each term from a lower one, by one multiplication."""
        steps: dict[Monomial, Recurrence] = {}
        for term in self.terms:
            while term and term not in steps:
                variable, power = term[-1]
                node = self.nodes[variable][power - 1] if variable in self.nodes else (0.0, 1.0)
                steps[term] = Recurrence(term, lowered(term, variable), variable, *node)
                term = steps[term].parent
                if len(steps) * (len(term) + 8) > _MOST_FACTORS:
                    raise ValueError("The features' products have too many factors. Lower their degree.")
        return sorted(steps.values(), key=lambda step: degree(step.term))

    @np.errstate(all="ignore")
    def __call__(self, x: Any) -> np.ndarray:
        """The columns for these rows of the input."""
        variables, table = Variables(x, self.derived), np.empty((len(self.terms), x.shape[0]))
        columns: dict[Monomial, np.ndarray | float] = {(): 1.0}
        factors: dict[tuple[int, int], np.ndarray] = {}
        places = dict(zip(self.terms, table, strict=True))
        for term, parent, variable, node, scale in self.steps:
            if term[-1] not in factors:
                plain = variable not in self.nodes
                factors[term[-1]] = variables[variable] if plain else (variables[variable] - node) * scale
            columns[term] = np.multiply(columns[parent], factors[term[-1]], out=places.get(term))
        return table.T if self.mixing is None else table.T @ self.mixing.matrix

    def sparse(self, x: Any, spans: Iterable[slice]) -> Any:
        """The columns as CSR, from CSR input. Those that pass through, as indicators do, are never dense."""
        from scipy.sparse import csr_array, hstack, vstack

        if self.mixing is not None:
            return vstack([csr_array(self(x[span])) for span in spans], "csr")
        inputs: dict[Monomial, int] = {((j, 1),): j for j in range(x.shape[1]) if j not in self.nodes}
        passes = np.array([term in inputs for term in self.terms])
        others = replace(self, terms=tuple(term for term in self.terms if term not in inputs))
        made = vstack([csr_array(others(x[span])) for span in spans])
        both = hstack([made, x[:, [inputs[term] for term in self.terms if term in inputs]]], "csr")
        return both[:, np.argsort(np.argsort(passes, kind="stable"))]

    def exactly(self, x: np.ndarray) -> Pair:
        """The columns, one to a row, in extra precision."""
        variables = Variables(x, self.derived)
        columns: dict[Monomial, Pair] = {(): Pair(np.ones(len(x)), np.zeros(len(x)))}
        for term, parent, variable, node, scale in self.steps:
            high, low = two_sum(variables[variable], np.array(-node))
            main = columns[parent].times(high * scale)
            columns[term] = Pair(main.high, main.low + columns[parent].high * low * scale)
        return Pair(*map(np.array, zip(*(columns[term] for term in self.terms), strict=True)))

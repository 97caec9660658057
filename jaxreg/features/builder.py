"""The variables of an expansion while it is being made."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.features.expansion import Derived, Monomial, Variables, value
from jaxreg.features.functions import Function

_STEP = 16384  # Rows at a time, so that a sparse or lazy input is never made dense whole.


def as_list(columns: Any) -> list[Any]:
    return [columns] if np.ndim(columns) == 0 else list(columns)


def is_position(column: Any, count: int) -> bool:
    return (
        isinstance(column, int | np.integer)
        and not isinstance(column, bool)
        and -count <= int(column) < count
    )


class Builder:
    """`x` and `weights` are the rows to learn from, and `groups` gives each category's indicator columns."""

    def __init__(
        self, x: Any, weights: Any, names: Sequence[str], groups: dict[str, range], intercept: bool
    ) -> None:
        self.x, self.weights, self.names, self.groups = x, weights, list(names), groups
        self.inputs: list[Monomial] = [((j, 1),) for j in range(len(names))]
        self.derived: list[Derived] = []
        self.used: set[Monomial] = set()
        self.has_constant = intercept
        """Whether the columns so far span a constant."""
        self._taken = set(names)
        self._made: dict[Any, list[Monomial]] = {}
        self._category = {j: name for name, group in groups.items() if ":" not in name for j in group}

    def select(self, among: list[Monomial], columns: Any) -> list[Monomial]:
        """The columns with these names or positions; by default, all but indicators."""
        if columns is None:
            indicators = {self.inputs[j] for group in self.groups.values() for j in group}
            chosen = [term for term in among if term not in indicators or among is not self.inputs]
            if among and not chosen:
                raise ValueError("features found no numeric column to expand; name some in columns=.")
        else:
            named = {self.name(term): term for term in among}
            chosen = self.distinct(
                term for column in as_list(columns) for term in self._find(among, named, column)
            )
        self.used.update(chosen)
        return chosen

    def distinct(self, terms: Iterable[Monomial]) -> list[Monomial]:
        """Without repeats, or products of a category with itself, which are zero or repeat an indicator."""

        def is_new(term: Monomial) -> bool:
            own = [(self._category[v], power) for v, power in term if v in self._category]
            return len(dict(own)) == sum(power for _, power in own)

        return list(filter(is_new, dict.fromkeys(terms)))

    def name(self, term: Monomial) -> str:
        def power_of(name: str, power: int) -> str:
            if power == 1:
                return name
            return f"({name})^{power}" if ":" in name else f"{name}^{power}"

        return "*".join(power_of(self.names[v], power) for v, power in term)

    @np.errstate(all="ignore")
    def values(self, term: Monomial, most: int | None = None) -> np.ndarray:
        """A term's values on all rows, or on about `most` of them."""
        n_rows = self.x.shape[0]
        if most:
            spans = [slice(0, None, math.ceil(n_rows / most))]
        else:
            spans = [slice(start, start + _STEP) for start in range(0, n_rows, _STEP)]
        derived = self.derived if term[-1][0] >= len(self.inputs) else []
        return np.concatenate([value(term, Variables(self.x[span], derived)) for span in spans])

    def derive(self, derived: Derived, labels: list[str]) -> list[Monomial]:
        """Add variables, unless they are there already. Two different ones never share a name."""
        transform = derived.transform
        identity = id(transform.source) if isinstance(transform, Function) else transform
        key = (identity, derived.argument, *labels)
        if key in self._made:
            return self._made[key]
        primed = ([label + "'" * count for label in labels] for count in itertools.count())
        first, names = len(self.names), next(filter(self._taken.isdisjoint, primed))
        self.derived.append(derived)
        self.names += names
        self._taken.update(names)
        self._made[key] = [((variable, 1),) for variable in range(first, len(self.names))]
        return self._made[key]

    def _find(self, among: list[Monomial], named: dict[str, Monomial], column: Any) -> list[Monomial]:
        if isinstance(column, bool | np.bool_):
            raise TypeError("columns must hold names or positions, not booleans.")
        if is_position(column, len(among)):
            return [among[column]]
        if column in named:
            return [named[column]]
        if column in self.groups:
            return [self.inputs[j] for j in self.groups[column]]
        raise ValueError(
            f"features ask for column {column!r}, but the columns are {listed([*named] or [''])}."
        )

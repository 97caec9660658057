"""The columns of a fit by name: their own, or that of their term."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs.encoder import Encoder


@dataclass(frozen=True)
class ColumnNames:
    """A term is a category with its levels, a spline with its basis, a product of those, or one column."""

    encoder: Encoder

    @property
    def names(self) -> tuple[str, ...]:
        return self.encoder.names

    def columns_of(self, key: Any) -> np.ndarray:
        """The positions that a column's name or position, or a term's name, stands for."""
        count = len(self.names)
        if key in self._places or str(key) in self._places:
            return np.array([self._places[str(key)]])
        if isinstance(key, int | np.integer) and -count <= key < count:
            return np.array([key % count])
        if len(columns := self._term_columns(key)):
            return columns
        if str(key).lower() == "intercept":
            raise ValueError("The intercept takes no penalty, bound or constraint.")
        design = self.encoder.design
        known = [design.term_names(term)[0] for term in design.terms] if design else list(self.names)
        raise ValueError(f"There is no column or term {key!r}. There are {listed(known)}.")

    def term_numbers(self) -> np.ndarray:
        """For each column, a number that it shares with the others of its term."""
        expansion = self.encoder.expansion
        if expansion is None or expansion.names == self._unexpanded_names:
            return self.variable_terms[: len(self.names)]
        numbers: dict[Any, int] = {}
        keys = (tuple((self.variable_terms[v], power) for v, power in term) for term in expansion.terms)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)

    def has_reference(self, key: Any) -> bool:
        """Whether the key is a category whose first level has no column."""
        design = self.encoder.design
        if design is None or key in self._places:
            return False
        return any(
            key in design.term_names(term) and design.factors[i].levels is not None and not is_full
            for term in design.terms
            if len(term) == 1
            for i, is_full in term
        )

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.names)}

    @property
    def _unexpanded_names(self) -> tuple[str, ...]:
        return self.encoder.design.names if self.encoder.design else self.encoder.inputs

    @cached_property
    def variable_terms(self) -> np.ndarray:
        """The term of each column before features, and then of each variable that they derive."""
        design, expansion = self.encoder.design, self.encoder.expansion
        widths = np.diff(design.edges).tolist() if design else [1] * len(self.encoder.inputs)
        widths += [derived.transform.width for derived in expansion.derived] if expansion else []
        return np.repeat(np.arange(len(widths)), widths)

    def _term_columns(self, key: Any) -> np.ndarray:
        """Under features, those that are made of the term alone."""
        design, expansion = self.encoder.design, self.encoder.expansion
        variables = {j for j, name in enumerate(self._unexpanded_names) if name == key}
        if design is not None:
            for term, columns in design.spans:
                if key in design.term_names(term):
                    variables.update(columns)
        if expansion is None:
            return np.array(sorted(variables), int)
        start = len(self._unexpanded_names)
        for derived in expansion.derived:
            if all(v in variables for v, _ in derived.argument):
                variables.update(range(start, start + derived.transform.width))
            start += derived.transform.width
        return np.flatnonzero([all(v in variables for v, _ in term) for term in expansion.terms])

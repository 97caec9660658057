"""Terms over a table's columns, as a matrix: numbers, indicators of categories, and their products."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs import coding, expressions
from jaxreg.inputs.categories import Categories, categories, is_labels, refuse_if_disguised
from jaxreg.inputs.coding import Term
from jaxreg.inputs.frames import Column, NamedColumns, numeric
from jaxreg.inputs.labels import places_among
from jaxreg.inputs.model_matrix import TermEntries, model_matrix
from jaxreg.penalties.base import EveryLevel

MAX_COLUMNS = 1_000_000
MAX_CROSSED = 12
"""The most categories in one term. The coding visits every subset of them."""
_DENSE_COLUMNS, _DENSE_RATIO = 64, 6  # Up to this many columns, plus so many per entry, BLAS is faster.


@dataclass(frozen=True)
class Factor:
    """A column, or an expression of columns, with what the fitted rows showed of it."""

    name: str
    is_expression: bool = False
    levels: tuple[Any, ...] | None = None
    """For a category; the first is the reference."""
    width: int | None = None
    """For an expression that gives several columns."""
    is_flag: bool = False
    """Whether it is boolean. It then has `levels` only where a column of 0 and 1 would not do."""
    learned: tuple[dict[str, Any], ...] = ()
    bitwise: bool = True
    """False in a file of format 1, whose `&`, `|` and `~` took any number but zero for True."""

    is_penalized: ClassVar[bool] = False
    """Whether it is a smooth or a random effect, which keeps all its columns and spans no other term's."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return expressions.inputs(self.name) if self.is_expression else (self.name,)

    @property
    def is_discrete(self) -> bool:
        """Whether it is a category or a boolean."""
        return self.levels is not None or self.is_flag

    def learn(self, table: NamedColumns, frequencies: np.ndarray | None = None) -> tuple["Factor", Column]:
        """The factor with its transforms learned from these rows, and its value on them."""
        if not self.is_expression:
            return self, table.columns[self.name]
        evaluation = expressions.ExpressionValue(self.name, table.columns, frequencies=frequencies)
        width = len(evaluation.value) if getattr(evaluation.value, "ndim", 1) == 2 else None
        return replace(self, width=width, learned=tuple(evaluation.learned)), evaluation.value

    def value(self, table: NamedColumns) -> Column:
        if not self.is_expression:
            return table.columns[self.name]
        return expressions.ExpressionValue(self.name, table.columns, self.learned, self.bitwise).value

    def encoded(self, value: Column) -> np.ndarray:
        """Positions among the levels, or numbers with one column to a row."""
        if self.levels is not None:
            return categories(value).recoded(self.levels, self.name)
        numbers = np.atleast_2d(numeric(self.name, value))
        if len(numbers) != (self.width or 1):
            raise ValueError(f"The term {self.name!r} gives {len(numbers)} columns, not {self.width or 1}.")
        return numbers

    def held(self, table: NamedColumns) -> Any:
        """Its encoded value, or anything smaller that gives that for `[..., rows]`."""
        return self.encoded(self.value(table))

    def entries(self, encoded: np.ndarray, full: bool) -> tuple[np.ndarray, np.ndarray]:
        """The places among its columns, and the numbers, that each row has."""
        if self.levels is None:
            return np.arange(len(encoded))[:, None], encoded
        # The reference level has no column, so it writes a zero into the first.
        first = 0 if full else 1
        return np.maximum(encoded - first, 0)[None], (encoded >= first)[None]

    def codes(self, table: NamedColumns) -> np.ndarray:
        """For a category or a boolean, each row's position among the levels."""
        encoded = self.encoded(self.value(table))
        return encoded if self.levels is not None else (encoded[0] != 0).astype(np.intp)

    def labels(self, full: bool) -> list[str]:
        if self.is_flag and not full:
            return [self.name]
        if self.levels is None:
            return [self.name] if self.width is None else [f"{self.name}[{k + 1}]" for k in range(self.width)]
        if full:
            return [f"{self.name}[{level}]" for level in self.levels]
        return [f"{self.name}[T.{level}]" for level in self.levels[1:]]

    def size(self, full: bool) -> int:
        """How many columns it has, with its reference level if `full`."""
        if self.levels is None:
            return self.width or 1
        return len(self.levels) if full else len(self.levels) - 1


@dataclass(frozen=True)
class Terms:
    """The factors, each once, and the terms that are products of them."""

    factors: tuple[Factor, ...]
    terms: tuple[Term, ...]

    @classmethod
    def of(
        cls,
        terms: Sequence[Sequence[Factor]],
        table: NamedColumns,
        intercept: bool,
        position: Callable[[int], int],
        *,
        from_formula: bool,
        every_level: EveryLevel,
        frequencies: np.ndarray | None,
    ) -> "Terms":
        """The design with its levels and transforms learned from a table. `position` gives a row's number.

        Only in a formula is a boolean a category. With `every_level`, a category has a reference level only
        where the formula names one.
        """
        places = {factor: i for i, factor in enumerate(dict.fromkeys(itertools.chain(*terms)))}
        numbered = [[places[factor] for factor in term] for term in terms]
        learned = [factor.learn(table, frequencies) for factor in places]
        n_cases = None if frequencies is None else frequencies.sum()
        factors = [_described(factor, value, position, n_cases) for factor, value in learned]

        labelled = {i for i, f in enumerate(factors) if f.levels is not None and not f.is_penalized}
        flags = {i for i, factor in enumerate(factors) if factor.is_flag and from_formula}
        unreferenced = {i for i in labelled if learned[i][1].reference is None}

        def always_full(term: list[int]) -> set[int]:
            is_named = isinstance(every_level, frozenset) and every_level & set(_names(factors, term))
            if not (is_named or every_level is True):
                return set()
            # Beside an intercept, one column already treats True and False alike: only its sign differs.
            if intercept and len(term) == 1:
                return set(term) & unreferenced
            return set(term) & (unreferenced | flags)

        full = [always_full(term) for term in numbered]
        levelled_flags = coding.flags_without_margins(numbered, labelled, flags, intercept)
        levelled_flags |= flags.intersection(itertools.chain(*full))
        for i in levelled_flags:
            factors[i] = replace(factors[i], levels=(False, True))
        labelled |= levelled_flags

        n_crossed = max((len(labelled.intersection(term)) for term in numbered), default=0)
        if n_crossed > MAX_CROSSED:
            raise ValueError(f"A term crosses {n_crossed} categories, and the limit is {MAX_CROSSED}.")
        design = cls(tuple(factors), tuple(coding.parts(numbered, labelled, intercept, full)))
        if design.n_columns > MAX_COLUMNS:
            raise ValueError(
                f"The terms make {design.n_columns:,} columns, and the limit is {MAX_COLUMNS:,}."
            )
        return design

    def relearned(self, table: NamedColumns) -> "Terms":
        """With the same levels, and transforms learned from other rows."""
        return replace(self, factors=tuple(f.learn(table)[0] if f.learned else f for f in self.factors))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.inputs))

    @cached_property
    def edges(self) -> list[int]:
        """Where each term's columns start, and where the last one's end."""
        sizes = (math.prod(self.factors[i].size(full) for i, full in term) for term in self.terms)
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def n_columns(self) -> int:
        return self.edges[-1]

    @cached_property
    def spans(self) -> list[tuple[Term, range]]:
        """Each term with its columns."""
        return list(zip(self.terms, itertools.starmap(range, itertools.pairwise(self.edges)), strict=True))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Within a term, the first factor varies fastest."""
        labels = ([self.factors[i].labels(full) for i, full in reversed(term)] for term in self.terms)
        return tuple(":".join(reversed(parts)) for term in labels for parts in itertools.product(*term))

    @cached_property
    def is_sparse(self) -> bool:
        """A category has one entry in each row, however many levels it has."""
        entries = sum(math.prod(self.factors[i].width or 1 for i, _ in term) for term in self.terms)
        return self.n_columns > _DENSE_COLUMNS + _DENSE_RATIO * entries

    def term_names(self, term: Term) -> list[str]:
        """What a user may call a term, its own name first."""
        return _names(self.factors, [i for i, _ in term])

    @property
    def indicators(self) -> dict[str, range]:
        """The columns of each term that holds a category or a boolean."""
        return {
            ":".join(self.factors[i].name for i, _ in term): columns
            for term, columns in self.spans
            if any(self.factors[i].is_discrete for i, _ in term)
        }

    def columns_with(self, factors: Set[int]) -> np.ndarray:
        """Which columns belong to a term that has one of these factors."""
        chosen = [any(i in factors for i, _ in term) for term in self.terms]
        return np.repeat(np.array(chosen, bool), np.diff(self.edges))

    def reference_columns(self) -> np.ndarray:
        """Which columns stand for the first level of some category."""
        found = np.zeros(self.n_columns, bool)
        for term, columns in self.spans:
            stride = 1
            for i, full in term:
                size = self.factors[i].size(full)
                if full and self.factors[i].levels is not None:
                    found[columns.start : columns.stop] |= np.arange(len(columns)) // stride % size == 0
                stride *= size
        return found

    def cell(self, factors: Sequence[int], row: NamedColumns) -> str:
        """One row's levels of these categories and booleans, for a message."""
        chosen = [self.factors[i] for i in factors]
        levels = [(factor.levels or (False, True))[factor.codes(row)[0]] for factor in chosen]
        return " and ".join(
            f"{factor.name} = {level!r}" for factor, level in zip(chosen, levels, strict=True)
        )

    def monomials(self) -> list[tuple[int, int]]:
        """Each column as a power of a column: of itself, or for a term such as `I(x**3)`, of `x`."""
        powers = [(j, 1) for j in range(self.n_columns)]
        alone = [(self.factors[term[0].factor], columns) for term, columns in self.spans if len(term) == 1]
        places = {f.name: columns.start for f, columns in alone if f.levels is None and not f.is_expression}
        for factor, columns in alone:
            if factor.name.startswith("poly(") and factor.learned and factor.learned[-1]["kind"] == "powers":
                for exponent, column in enumerate(columns, 1):
                    powers[column] = columns.start, exponent
            elif factor.is_expression and (power := expressions.as_power(factor.name)):
                base, exponent = power
                if base in places:
                    powers[columns.start] = places[base], exponent
        return powers

    def matrix(self, table: NamedColumns) -> Any:
        """The columns for a table's rows."""
        values = [factor.held(table) for factor in self.factors]

        def entries_of(rows: Any) -> Iterator[TermEntries]:
            own = [value[..., rows] for value in values]
            return (self.entries(term, columns, own) for term, columns in self.spans if columns)

        return model_matrix((table.n_rows, self.n_columns), entries_of, self.is_sparse)

    def entries(self, term: Term, columns: range, values: Any) -> TermEntries:
        """The row-wise Kronecker product of a term's factors. `values[i]` is factor `i`, encoded."""
        places, numbers, stride = np.zeros((1, 1), np.intp), None, 1
        for i, full in term:
            factor = self.factors[i]
            own_places, own_numbers = factor.entries(values[i], full)
            places = own_places if stride == 1 else _crossed(np.add, own_places * stride, places)
            if numbers is None:
                numbers = own_numbers
            else:
                numbers = _crossed(np.multiply, own_numbers, numbers.astype(np.float64))
            stride *= factor.size(full)
        is_dense = all(self.factors[i].levels is None for i, _ in term)
        return TermEntries(columns, None if is_dense else places, np.asarray(numbers))


def _names(factors: Sequence[Factor], term: list[int]) -> list[str]:
    """A term's name, and the same with `C(region)` or `bs(age, df=5)` called by its column."""
    own = [factors[i] for i in term]
    plain = [factor.inputs[0] if len(factor.inputs) == 1 else factor.name for factor in own]
    return [":".join(factor.name for factor in own), ":".join(plain)]


def _crossed(operation: np.ufunc, slow: np.ndarray, fast: np.ndarray) -> np.ndarray:
    """The operation on every pair of rows."""
    pairs = operation(slow[:, None], fast[None])
    return pairs.reshape(len(slow) * len(fast), pairs.shape[-1])


def _described(
    factor: Factor, value: Column, position: Callable[[int], int], n_cases: float | None
) -> Factor:
    if not is_labels(value):
        return replace(factor, is_flag=isinstance(value, Categories) or bool(value.dtype == bool))
    refuse_if_disguised(factor.name, value, position, n_cases)
    levels = value.present
    if value.reference is None:
        return replace(factor, levels=levels)
    (place,) = places_among([value.reference], levels)
    if place < 0:
        raise ValueError(f"In {factor.name!r}, the reference must be one of {listed(levels)}.")
    return replace(factor, levels=(levels[place], *levels[:place], *levels[place + 1 :]))

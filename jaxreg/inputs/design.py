"""Terms over a table's columns, as a matrix: numbers, indicators of categories, and their products."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from jaxreg.errors import listed
from jaxreg.inputs import coding, expressions, lazy
from jaxreg.inputs.categories import Categories, categories, is_labels, refuse_if_disguised
from jaxreg.inputs.coding import FactorUse
from jaxreg.inputs.frames import Column, NamedColumns, numeric
from jaxreg.inputs.labels import places_among
from jaxreg.penalties.base import EveryLevel
from jaxreg.rows.sparse import SparseMatrix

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

    def codes(self, table: NamedColumns) -> np.ndarray:
        """For a category or a boolean, each row's position among the levels."""
        encoded = self.encoded(self.value(table))
        return encoded if self.levels is not None else (encoded[0] != 0).astype(np.intp)

    def labels(self, full: bool) -> list[str]:
        if self.is_flag and not full:
            return [self.name]
        if self.levels is not None:
            return [f"{self.name}[{'T.' * (not full)}{level}]" for level in self.levels[not full :]]
        return [self.name] if self.width is None else [f"{self.name}[{k + 1}]" for k in range(self.width)]

    def size(self, full: bool) -> int:
        return (self.width or 1) if self.levels is None else len(self.levels) - (not full)


@dataclass(frozen=True)
class Terms:
    factors: tuple[Factor, ...]
    terms: tuple[tuple[FactorUse, ...], ...]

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
        learned = [factor.learn(table, frequencies) for factor in places]
        n_cases = None if frequencies is None else frequencies.sum()
        factors = [_described(factor, value, position, n_cases) for factor, value in learned]
        numbered = [[places[factor] for factor in term] for term in terms]
        labelled = {
            i for i, factor in enumerate(factors) if factor.levels is not None and not factor.is_penalized
        }
        flags = {i for i, factor in enumerate(factors) if factor.is_flag and from_formula}
        unreferenced = {i for i in labelled if learned[i][1].reference is None}

        def always_full(term: list[int]) -> set[int]:
            is_named = isinstance(every_level, frozenset) and every_level & set(_names(factors, term))
            if not (is_named or every_level is True):
                return set()
            # Beside an intercept, one column already treats True and False alike: only its sign differs.
            return set(term) & (unreferenced if intercept and len(term) == 1 else unreferenced | flags)

        full = [always_full(term) for term in numbered]
        levelled_flags = coding.flags_without_margins(
            numbered, labelled, flags, intercept
        ) | flags & set().union(*full)
        for i in levelled_flags:
            factors[i] = replace(factors[i], levels=(False, True))
        labelled |= levelled_flags
        if (crossed := max((len(labelled.intersection(term)) for term in numbered), default=0)) > MAX_CROSSED:
            raise ValueError(f"A term crosses {crossed} categories, and the limit is {MAX_CROSSED}.")
        design = cls(tuple(factors), tuple(coding.parts(numbered, labelled, intercept, full)))
        if design.edges[-1] > MAX_COLUMNS:
            raise ValueError(
                f"The terms make {design.edges[-1]:,} columns, and the limit is {MAX_COLUMNS:,}."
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

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Within a term, the first factor varies fastest."""
        labels = ([self.factors[i].labels(full) for i, full in reversed(term)] for term in self.terms)
        return tuple(":".join(reversed(parts)) for term in labels for parts in itertools.product(*term))

    @cached_property
    def is_sparse(self) -> bool:
        """A category has one entry in each row, however many levels it has."""
        entries = sum(math.prod(self.factors[i].width or 1 for i, _ in term) for term in self.terms)
        return self.edges[-1] > _DENSE_COLUMNS + _DENSE_RATIO * entries

    def term_names(self, term: tuple[FactorUse, ...]) -> list[str]:
        """What a user may call a term, its own name first."""
        return _names(self.factors, [i for i, _ in term])

    @property
    def indicators(self) -> dict[str, range]:
        """The columns of each term that holds a category or a boolean."""
        return {
            ":".join(self.factors[i].name for i, _ in term): range(*span)
            for term, span in zip(self.terms, itertools.pairwise(self.edges), strict=True)
            if any(self.factors[i].levels is not None or self.factors[i].is_flag for i, _ in term)
        }

    def columns_with(self, factors: Set[int]) -> np.ndarray:
        """Which columns belong to a term that has one of these factors."""
        chosen = [any(i in factors for i, _ in term) for term in self.terms]
        return np.repeat(np.array(chosen, bool), np.diff(self.edges))

    def reference_columns(self) -> np.ndarray:
        """Which columns stand for the first level of some category."""
        found = np.zeros(self.edges[-1], bool)
        for term, (start, stop) in zip(self.terms, itertools.pairwise(self.edges), strict=True):
            stride = 1
            for i, full in term:
                size = self.factors[i].size(full)
                if full and self.factors[i].levels is not None:
                    found[start:stop] |= np.arange(stop - start) // stride % size == 0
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
        powers = [(j, 1) for j in range(self.edges[-1])]
        spans = zip(self.terms, self.edges, strict=False)
        alone = [(self.factors[term[0].factor], start) for term, start in spans if len(term) == 1]
        places = {f.name: start for f, start in alone if f.levels is None and not f.is_expression}
        for factor, start in alone:
            if factor.name.startswith("poly(") and factor.learned and factor.learned[-1]["kind"] == "powers":
                powers[start : start + factor.size(True)] = [(start, k + 1) for k in range(factor.size(True))]
            elif factor.is_expression and (power := expressions.as_power(factor.name)) and power[0] in places:
                powers[start] = places[power[0]], power[1]
        return powers

    def matrix(self, table: NamedColumns) -> Any:
        """The columns for a table's rows."""
        values = [factor.held(table) for factor in self.factors]

        def make(rows: Any) -> np.ndarray:
            count = len(range(table.n_rows)[rows]) if isinstance(rows, slice) else len(rows)
            block, along = np.empty((self.edges[-1], count)), np.arange(count)
            for start, stop, places, numbers in self.entries([value[..., rows] for value in values]):
                if places is None:
                    block[start:stop] = numbers
                else:
                    block[start:stop] = 0
                    block[start:stop].ravel()[places * count + along] = numbers
            return block.T

        def times(rows: slice, coef: np.ndarray) -> np.ndarray:
            total = np.zeros(len(range(table.n_rows)[rows]))
            for start, _, places, numbers in self.entries([value[..., rows] for value in values]):
                for k, own in enumerate(numbers):
                    total += own * coef[start + (k if places is None else places[k])]
            return total

        shape = table.n_rows, self.edges[-1]
        if not self.is_sparse:
            return lazy.matrix(shape, make, times=times)
        return lazy.matrix(
            shape,
            make,
            lambda: self._sparse(list(self.entries([value[..., :] for value in values])), shape),
            times,
            partial(self._halves, values, shape),
        )

    def _halves(self, values: list[np.ndarray], shape: tuple[int, int]) -> SparseMatrix:
        pieces = list(self.entries([value[..., :] for value in values]))
        full = [piece for piece in pieces if piece[2] is None]
        filled = np.array([j for start, stop, _, _ in full for j in range(start, stop)], int)
        panel = np.concatenate([np.zeros((0, shape[0]))] + [numbers for *_, numbers in full]).T
        cells = self._sparse([piece for piece in pieces if piece[2] is not None], shape)
        return replace(SparseMatrix.plain(cells), filled=filled, panel=panel)

    def _sparse(self, pieces: list[Any], shape: tuple[int, int]) -> Any:
        from scipy.sparse import csr_array

        count = sum(len(numbers) for *_, numbers in pieces)
        index = np.int32 if count * shape[0] < 2**31 else np.int64
        columns, cells = np.empty((shape[0], count), index), np.empty((shape[0], count))
        for span in lazy.spans(cells.shape):
            filled = 0
            for start, stop, places, numbers in pieces:
                own = span, slice(filled, filled := filled + len(numbers))
                columns[own] = np.arange(start, stop) if places is None else start + places[:, span].T
                cells[own] = numbers[:, span].T
        return csr_array(
            (cells.ravel(), columns.ravel(), np.arange(shape[0] + 1, dtype=index) * count), shape
        )

    def entries(self, values: list[np.ndarray]) -> Iterator[tuple[int, int, np.ndarray | None, np.ndarray]]:
        """For each term its span, then each row's numbers with their places in it; None if they fill it."""
        for term, (start, stop) in zip(self.terms, itertools.pairwise(self.edges), strict=True):
            if start == stop:
                continue
            places, numbers, stride = np.zeros((1, 1), np.intp), None, 1
            for i, full in term:
                factor, own = self.factors[i], values[i]
                if factor.levels is None:
                    at = np.arange(len(own))[:, None]
                else:
                    # The reference level has no column, so it writes a zero into the first.
                    at, own = np.maximum(own - (not full), 0)[None], (own >= (not full))[None]
                places = _crossed(np.add, at * stride, places) if stride > 1 else at
                numbers = own if numbers is None else _crossed(np.multiply, own, numbers.astype(np.float64))
                stride *= factor.size(full)
            filled = all(self.factors[i].levels is None for i, _ in term)
            yield start, stop, None if filled else places, np.asarray(numbers)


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

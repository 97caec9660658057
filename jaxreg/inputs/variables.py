"""A fit's original variables, and how its columns change when one of them does."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.features.expansion import Variables
from jaxreg.features.slopes import expanded_slopes
from jaxreg.inputs import expressions, syntax
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.frames import NamedColumns
from jaxreg.inputs.slopes import factor_slopes
from jaxreg.inputs.smooths import RandomEffect, Smooth


class Variable(NamedTuple):
    """An input; or a category that a formula makes of numbers, such as `I(age > 65)`."""

    name: str
    factors: tuple[int, ...] = ()
    """The design's factors that change with it."""
    category: Factor | None = None
    """With the levels, of which the first is the reference. None for a number."""
    is_input: bool = True
    column: int | None = None
    """For a number that is one of the fit's columns and enters no other, its position."""

    @property
    def levels(self) -> tuple[Any, ...]:
        return () if self.category is None else self.category.levels or (False, True)

    @property
    def labels(self) -> list[str]:
        """The names of its effects."""
        return [self.name] if self.category is None else self.category.labels(full=False)


def variables_of(encoder: Encoder, inputs: Any, left_out: Set[str]) -> list[Variable]:
    """In the order of the inputs. `inputs` shows which of them hold labels."""
    design, is_expanded = encoder.design, encoder.expansion is not None
    if design is None:
        return [Variable(name, column=None if is_expanded else j) for j, name in enumerate(encoder.inputs)]
    readers = defaultdict(list)
    for i, factor in enumerate(design.factors):
        for name in factor.inputs:
            if name not in left_out:
                readers[name].append(i)
    found, sole_columns = {}, {} if is_expanded else _sole_columns(design)
    in_offsets = {name for term in encoder.offsets for name in expressions.inputs(term)}
    for name, factors in readers.items():
        if all(isinstance(design.factors[i], RandomEffect) for i in factors):
            continue  # Its levels are noise to average over, and not values to compare.
        if category := _category(name, [design.factors[i] for i in factors], inputs.columns[name]):
            found[name] = Variable(name, tuple(factors), category)
            continue
        continuous = tuple(i for i in factors if not design.factors[i].is_discrete)
        if continuous:
            column = None if name in in_offsets else sole_columns.get(continuous)
            found[name] = Variable(name, continuous, column=column)
        for i in sorted(set(factors) - set(continuous)):
            factor = design.factors[i]
            found[factor.name] = Variable(factor.name, (i,), factor, is_input=False)
    return list(found.values())


def _category(name: str, factors: list[Factor], values: Any) -> Factor | None:
    """The factor whose levels are this input's own values, if it holds labels or is used as labels."""
    for factor in (factor for factor in factors if factor.is_discrete):
        if not factor.is_expression:
            return factor
        match syntax.parse(factor.name):
            case ast.Call(ast.Name("C"), [first, *_]) if syntax.column_name(first) == name:
                return factor
    if isinstance(values, Categories):
        are_dates = values.kind == "dates" and all(isinstance(factor, Smooth) for factor in factors)
        return None if are_dates else Factor(name, levels=categories(values).present)
    return Factor(name, is_flag=True) if values.dtype == bool else None


def _sole_columns(design: Terms) -> dict[tuple[int, ...], int]:
    """The column of each input that is a term, under its factor, unless it is in another term too."""
    uses = np.bincount([i for term in design.terms for i, _ in term], minlength=len(design.factors))
    return {
        (term[0].factor,): columns.start
        for term, columns in design.spans
        if len(term) == 1 and uses[term[0].factor] == 1 and not design.factors[term[0].factor].is_expression
    }


class Cells(NamedTuple):
    """Some entries of each row of a matrix. Both arrays have a column for each row, or one for all."""

    columns: np.ndarray
    numbers: np.ndarray

    def matvec(self, coef: np.ndarray) -> np.ndarray:
        """`coef @ X'`, for `coef` with a row for each predictor."""
        if self.columns.shape[1] == 1:
            return coef[:, self.columns[:, 0]] @ self.numbers
        return np.sum(coef[:, self.columns] * self.numbers, axis=1)

    def add_rmatvec(self, values: np.ndarray, total: np.ndarray) -> None:
        """Add `values @ X` to `total`."""
        if self.columns.shape[1] == 1:
            sums = values.sum(axis=1, keepdims=True) if self.numbers.shape[1] == 1 else values
            total[:, self.columns[:, 0]] += sums @ self.numbers.T
            return
        for own, into in zip(values, total, strict=True):
            products = np.broadcast_to(own * self.numbers, self.columns.shape)
            into += np.bincount(self.columns.ravel(), products.ravel(), len(into))


class Changes:
    """For some rows of the input, the columns' slopes in a number, and their values at a level."""

    def __init__(self, encoder: Encoder, inputs: Any) -> None:
        self.encoder, self.inputs = encoder, inputs
        self._values: dict[int, np.ndarray] = {}

    def slopes(self, variable: Variable) -> list[Cells]:
        """There are none where the columns change only by jumps."""
        design, expansion = self.encoder.design, self.encoder.expansion
        if design is None:
            cells = [Cells(np.array([[self.encoder.inputs.index(variable.name)]]), np.ones((1, 1)))]
        else:
            slopes = {
                i: factor_slopes(design.factors[i], self.inputs, variable.name) for i in variable.factors
            }
            # The product rule: one factor is differentiated at a time.
            cells = [part for i, own in slopes.items() if own is not None for part in self._cells({i: own})]
        if expansion is None or not cells:
            return cells
        dense = self._dense(cells)
        given = {
            int(j): dense[j] for j in np.unique(np.concatenate([part.columns.ravel() for part in cells]))
        }
        moving = expanded_slopes(expansion, self._variables, given)
        return [Cells(np.array([[j]]), own[None]) for j, own in moving.items()]

    def offset_slope(self, variable: Variable) -> Any:
        """That of the formula's offsets, which is zero unless they read the variable too."""
        slopes = (factor_slopes(offset, self.inputs, variable.name) for offset in self._offsets_of(variable))
        return sum(own[0] for own in slopes if own is not None)

    def offset_change(self, variable: Variable, place: int) -> Any:
        """How much they rise with every row put at the level in this place."""
        offsets = self._offsets_of(variable)
        return sum(self._at(offset, variable, place)[0] - offset.value(self.inputs) for offset in offsets)

    def columns_with(self, variable: Variable) -> np.ndarray:
        """Marks the columns that `at_level` gives."""
        if self.encoder.expansion is not None:
            return np.ones(len(self.encoder.names), bool)
        return self._design.columns_with(set(variable.factors))

    def at_level(self, variable: Variable, place: int) -> list[Cells]:
        """With every row put at the level in this place."""
        factors = self._design.factors
        cells = list(self._cells({i: self._at(factors[i], variable, place) for i in variable.factors}))
        if (expansion := self.encoder.expansion) is None:
            return cells
        is_set = self._design.columns_with(set(variable.factors))
        columns = expansion(np.where(is_set, self._dense(cells).T, self._variables.x))
        return [Cells(np.arange(columns.shape[1])[:, None], columns.T)]

    @property
    def _design(self) -> Terms:
        assert self.encoder.design is not None
        return self.encoder.design

    @cached_property
    def _variables(self) -> Variables:
        """Those of the expansion."""
        assert self.encoder.expansion is not None
        return Variables(np.asarray(self.encoder.unexpanded(self.inputs)), self.encoder.expansion.derived)

    def _offsets_of(self, variable: Variable) -> list[Factor]:
        offsets = (Factor(term, is_expression=True) for term in self.encoder.offsets)
        return [offset for offset in offsets if variable.name in offset.inputs]

    def _at(self, factor: Factor, variable: Variable, place: int) -> np.ndarray:
        """The factor at that level, encoded. One row stands for all where it reads no other input."""
        if factor is variable.category:
            return np.array([place]) if factor.levels is not None else np.full((1, 1), float(place))
        count = 1 if len(factor.inputs) == 1 else len(self.inputs)
        level = variable.levels[place]
        column = Categories(np.full(count, place), variable.levels)
        columns = self.inputs.columns | {
            variable.name: np.full(count, level) if type(level) is bool else column
        }
        return factor.encoded(factor.value(NamedColumns(columns, count)))

    def _cells(self, replaced: dict[int, np.ndarray]) -> Iterator[Cells]:
        """The terms that hold one of these factors, with these values in place of theirs."""
        design = self._design
        for term, columns in design.spans:
            if not columns or not any(i in replaced for i, _ in term):
                continue
            values = {i: replaced[i] if i in replaced else self._value(i) for i, _ in term}
            _, places, numbers = design.entries(term, columns, values)
            places = np.arange(len(columns))[:, None] if places is None else places
            yield Cells(columns.start + places, np.asarray(numbers, np.float64))

    def _value(self, i: int) -> np.ndarray:
        if i not in self._values:
            factor = self._design.factors[i]
            self._values[i] = factor.encoded(factor.value(self.inputs))
        return self._values[i]

    def _dense(self, cells: list[Cells]) -> np.ndarray:
        """With a row for each column of the design."""
        count, width = self._variables.x.shape
        matrix = np.zeros((width, count))
        for columns, numbers in cells:
            matrix[columns, np.arange(count)] += numbers
        return matrix

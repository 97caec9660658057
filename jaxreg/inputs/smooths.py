"""A formula's `s(x)` and `re(group)`: factors whose columns carry a ridge, of a strength to be learned."""

import ast
import datetime
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxreg.features.natural import Curves, NaturalBasis
from jaxreg.inputs import expressions, syntax
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.design import Factor, Terms
from jaxreg.inputs.frames import Column, NamedColumns, numeric
from jaxreg.inputs.labels import level_key, places_among

KNOTS = 20
"""The default. The penalty sets the flexibility, so the knots need only be more than enough."""
MOST_KNOTS = 1000
NESTING = "For nested groups, add a column with a label for each pair, and write re(outer) + re(pair)."
_USAGE = {"s": "s(x, k=20, by=g, increasing=True)", "re": "re(group)"}
_KEYWORDS = {"s": ("k", "by", "increasing", "decreasing"), "re": ()}
_EPOCH, _DAY = datetime.datetime(1970, 1, 1), 86400


class Call(NamedTuple):
    """The arguments of `s(...)` or `re(...)`."""

    function: str
    argument: Factor
    by: Factor | None = None
    n_knots: int = KNOTS
    direction: int = 0
    """1 for an increasing smooth, and -1 for a decreasing one."""


@dataclass(frozen=True)
class Smooth(Factor):
    """A natural cubic spline of one column."""

    is_penalized: ClassVar[bool] = True

    @property
    def call(self) -> Call:
        return _call(self.name)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.call.argument.inputs

    @cached_property
    def basis(self) -> NaturalBasis:
        state = self.learned[-1]
        return NaturalBasis(*(np.array(state[key], float) for key in ("knots", "coefficients", "roughness")))

    @property
    def inner(self) -> Factor:
        """What it is a function of."""
        return replace(self.call.argument, learned=self.learned[:-1])

    @property
    def is_dated(self) -> bool:
        """Whether its argument counts the days since 1970."""
        return bool(self.learned[-1].get("dated"))

    def learn(self, table: NamedColumns, frequencies: np.ndarray | None = None) -> tuple[Factor, Column]:
        argument, column = self.call.argument.learn(table, frequencies)
        x = self._numbers(column)
        try:
            if not np.isfinite(x).all():
                raise ValueError(f"{argument.name} is not finite in row {np.argmin(np.isfinite(x))}")
            basis = NaturalBasis.of(x, frequencies, self.call.n_knots)
        except ValueError as error:
            raise ValueError(f"In the formula's term {self.name!r}: {error}.") from None
        state: dict[str, Any] = {"kind": "smooth"} | {key: part.tolist() for key, part in vars(basis).items()}
        if isinstance(column, Categories) and column.kind == "dates":
            state["dated"] = int(level_key(column.levels[column.codes[0]])[0] != "seconds")
        return replace(self, width=len(basis.roughness), learned=(*argument.learned, state)), x

    def argument(self, table: NamedColumns) -> np.ndarray:
        """The numbers that it is a function of."""
        return self._numbers(self.inner.value(table))

    def value(self, table: NamedColumns) -> Column:
        return self.basis(self.argument(table))

    def held(self, table: NamedColumns) -> Curves:
        return self.basis.at(self.argument(table))

    def _numbers(self, column: Column) -> np.ndarray:
        if isinstance(column, Categories) and (column.kind == "dates" or (self.learned and self.is_dated)):
            return np.array([*(_days(self.name, level) for level in column.levels), np.nan])[column.codes]
        x = np.asarray(numeric(self.call.argument.name, column), np.float64)
        if x.ndim != 1:
            raise ValueError(f"In the formula's term {self.name!r}: s takes one column.")
        return x


@dataclass(frozen=True)
class RandomEffect(Factor):
    """An indicator for every level. A level that the fit has not seen has none, so its effect is zero."""

    is_penalized: ClassVar[bool] = True

    @property
    def inputs(self) -> tuple[str, ...]:
        return _call(self.name).argument.inputs

    def learn(self, table: NamedColumns, frequencies: np.ndarray | None = None) -> tuple[Factor, Column]:
        return self, self.value(table)

    def value(self, table: NamedColumns) -> Column:
        return _as_category(_call(self.name).argument).value(table)

    def encoded(self, value: Column) -> np.ndarray:
        column = categories(value)
        places = np.array([*places_among(column.levels, self.levels or ()), -1])
        is_unseen = (places[:-1] < 0) & (column.counts > 0)
        if is_unseen.any():
            self._refuse_retyped([column.levels[i] for i in np.flatnonzero(is_unseen)])
        return np.maximum(places, -1)[column.codes]

    def _refuse_retyped(self, unseen: list[Any]) -> None:
        """A level that was fitted as 7 and comes back as "7", or the reverse, would lose its effect."""
        known = {_as_number(level): level for level in self.levels or ()}
        for label in unseen:
            level = known.get(_as_number(label), label)
            if isinstance(level, str) != isinstance(label, str):
                raise ValueError(
                    f"{self.name} has the level {level!r}, but the new rows have {label!r}. "
                    "Give the column the type that it had at the fit."
                )


class Ridge(NamedTuple):
    """Columns that share one strength: a smooth, the smooth of one level, or a random effect."""

    term: int
    """Its place among the design's terms."""
    factor: Factor
    crossed: tuple[str, ...]
    """The names of the other factors' columns that it is multiplied by."""
    columns: np.ndarray

    @property
    def name(self) -> str:
        return ":".join([self.factor.name, *self.crossed])

    @property
    def roughness(self) -> np.ndarray:
        """Each column's multiple of the strength."""
        return self.factor.basis.roughness if isinstance(self.factor, Smooth) else np.ones(len(self.columns))

    @property
    def direction(self) -> int:
        return _call(self.factor.name).direction

    def multiples(self, design: Terms, table: NamedColumns) -> np.ndarray:
        """Each row's product of the columns that it is `crossed` with."""
        others = tuple(
            use for use in design.terms[self.term] if design.factors[use.factor] is not self.factor
        )
        if not others:
            return np.ones(table.n_rows)
        alone = replace(design, terms=(others,))
        return alone.matrix(table) @ (np.array(alone.names) == ":".join(self.crossed)).astype(float)


def kind_of(expression: str) -> type[Factor]:
    """The class of the factor that an expression stands for."""
    match syntax.parse(expression):
        case ast.Call(ast.Name("s")):
            return Smooth
        case ast.Call(ast.Name("re")):
            return RandomEffect
    return Factor


def with_by(terms: Sequence[tuple[Factor, ...]]) -> list[tuple[Factor, ...]]:
    """With each `s(x, by=g)` as `g + s(x):g`. A smooth is centred, so `g` gives each curve its own level."""
    found: list[tuple[Factor, ...]] = []
    for term in terms:
        penalized = [factor for factor in term if factor.is_penalized]
        if len(penalized) > 1:
            raise ValueError(
                f"The term {':'.join(f.name for f in term)!r} crosses two smooths or random effects, "
                "which is not supported."
            )
        if penalized and (by := _call(penalized[0].name).by) is not None:
            if len(term) > 1:
                raise ValueError(f"{penalized[0].name!r} has by=, so it must be a term of its own.")
            if not any(_gives_levels(other, by) for other in terms):
                found.append((by,))
            term = (*term, by)
        found.append(term)
    return list(dict.fromkeys(found))


def ridges(design: Terms | None) -> list[Ridge]:
    """In the order of their columns."""
    if design is None or not any(factor.is_penalized for factor in design.factors):
        return []
    return [ridge for term in range(len(design.terms)) for ridge in _ridges_of(design, term)]


def ridges_called(design: Terms | None, name: str) -> list[Ridge]:
    """By their own name, their factor's, or else their column's. Spaces in a name do not count."""
    found, wanted = ridges(design), str(name).replace(" ", "")
    return (
        [ridge for ridge in found if ridge.name.replace(" ", "") == wanted]
        or [ridge for ridge in found if ridge.factor.name.replace(" ", "") == wanted]
        or [ridge for ridge in found if ridge.factor.inputs == (name,)]
    )


def as_days(design: Terms | None, table: NamedColumns) -> dict[str, np.ndarray]:
    """The columns of dates that only smooths read, as the numbers which they take in their place."""
    factors = design.factors if design else ()
    others = {name for factor in factors if not isinstance(factor, Smooth) for name in factor.inputs}
    dated = (factor for factor in factors if isinstance(factor, Smooth) and factor.is_dated)
    return {factor.inputs[0]: factor.argument(table) for factor in dated if factor.inputs[0] not in others}


def _ridges_of(design: Terms, term: int) -> Iterator[Ridge]:
    """One for each column of the factors that the penalised one is crossed with."""
    uses = [(design.factors[i], full) for i, full in design.terms[term]]
    for axis, (factor, _) in enumerate(uses):
        if not factor.is_penalized:
            continue
        sizes = [other.size(full) for other, full in uses]
        columns = np.arange(*design.edges[term : term + 2]).reshape(sizes, order="F")
        others = [other.labels(full) for other, full in uses if other is not factor]
        each = np.moveaxis(columns, axis, -1).reshape(-1, sizes[axis])
        for labels, own in zip(itertools.product(*others), each, strict=True):
            yield Ridge(term, factor, labels, own)


def _gives_levels(term: tuple[Factor, ...], by: Factor) -> bool:
    """Whether the term is `g`, `C(g)` or `re(g)`."""
    if len(term) > 1 or term[0].inputs != by.inputs:
        return False
    return term[0] == by or isinstance(term[0], RandomEffect) or term[0].name.startswith("C(")


def _as_category(factor: Factor) -> Factor:
    return Factor(f"C({factor.name})" if factor.is_expression else f"C(Q({factor.name!r}))", True)


def _as_number(level: Any) -> Any:
    """The whole number that a text spells; any other level as it is."""
    return int(level) if isinstance(level, str) and level.isdecimal() else level


def _days(name: str, level: str) -> float:
    """A date as the days since 1970, or a duration in days."""
    match level_key(level):
        case (datetime.datetime() as moment, fraction):
            return ((moment - _EPOCH).total_seconds() + float(fraction)) / _DAY
        case ("seconds", seconds):
            return float(seconds) / _DAY
    if level == "NaT":
        return np.nan
    raise ValueError(f"{name!r} cannot tell when {level!r} is. Convert the column to numbers.")


@lru_cache(1024)
def _call(name: str) -> Call:
    node = syntax.parse(name)
    assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    function, keywords = node.func.id, {str(keyword.arg): keyword.value for keyword in node.keywords}
    if len(node.args) != 1 or not set(keywords) <= set(_KEYWORDS[function]):
        raise ValueError(
            f"The formula's term {name!r} cannot be used: {function} takes one column, and at most the "
            f"keywords of {_USAGE[function]}."
        )

    def constant(key: str, default: Any) -> Any:
        return getattr(keywords[key], "value", None) if key in keywords else default

    n_knots, rises, falls = constant("k", KNOTS), constant("increasing", False), constant("decreasing", False)
    if type(n_knots) not in (int, float) or not 3 <= n_knots <= MOST_KNOTS or n_knots % 1:
        raise ValueError(f"In {name!r}, k must be a whole number from 3 to {MOST_KNOTS}.")
    if not (isinstance(rises, bool) and isinstance(falls, bool)) or (rises and falls):
        raise ValueError(f"In {name!r}, give increasing=True or decreasing=True, and not both.")
    if function == "re" and _crosses_columns(node.args[0]):
        raise ValueError(f"The formula's term {name!r} would be arithmetic on the labels. {NESTING}")
    by = _factor(keywords["by"]) if "by" in keywords else None
    return Call(function, _factor(node.args[0]), by, int(n_knots), rises - falls)


def _crosses_columns(node: ast.expr) -> bool:
    """Whether it is only columns and operators, as in lme4's `school/class`."""
    if not isinstance(node, ast.BinOp):
        return False
    return all(syntax.column_name(side) or _crosses_columns(side) for side in (node.left, node.right))


def _factor(node: ast.expr) -> Factor:
    """A column, by its name in quotes or not, or an expression."""
    text = ast.unparse(node)
    match node:
        case ast.Constant(str(name)):
            return Factor(name)
        case ast.Name() | ast.Attribute() | ast.Call(ast.Name("Q")) if len(expressions.inputs(text)) == 1:
            return Factor(expressions.inputs(text)[0])
    return Factor(text, is_expression=True)

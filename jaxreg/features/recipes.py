"""What users ask for, and the expansion that it makes of given columns."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.errors import whole
from jaxreg.features.builder import Builder, as_list, is_position
from jaxreg.features.expansion import Derived, Expansion, Monomial, product
from jaxreg.features.functions import Function, Spline, knots

MAX_COLUMNS = 20_000
"""The most columns that features may make.

>>> MAX_COLUMNS
20000
"""
MAX_SPLINE_DEGREE = 1000  # A row costs its square.
_COUNTED_DEGREES = 100  # Past these the count of columns is far over the limit, and slow to work out.
_PROBES = 16  # The values by which a saved fit knows a user's function again.


@dataclass(frozen=True, eq=False)
class Features:
    """A recipe for columns, for `fit(features=...)`. Combine them with `+`, `*` and `then`.

    >>> log_then_square = apply(np.log).then(polynomial(2))
    >>> log_then_square + polynomial(1, columns="age") * identity("sex")
    (apply(log).then(polynomial(2)) + (polynomial(1, columns='age') * identity(columns='sex')))
    """

    kind: str
    """:meta private:"""
    arguments: tuple[Any, ...]
    """:meta private:"""
    columns: Any = None
    """:meta private:"""

    def __add__(self, other: Any) -> "Features":
        return Features("+", (self, as_features(other)))

    def __radd__(self, other: Any) -> "Features":
        return as_features(other) + self

    def __mul__(self, other: Any) -> "Features":
        return Features("*", (self, as_features(other)))

    def __rmul__(self, other: Any) -> "Features":
        return as_features(other) * self

    def then(self, other: Any) -> "Features":
        """`other`, applied to the columns that this makes.

        >>> import jaxreg
        >>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=apply(np.log).then(polynomial(2))).names
        ['intercept', 'log(x0)', 'log(x0)^2']
        """
        return Features("then", (self, as_features(other)))

    def __repr__(self) -> str:
        if self.kind in ("+", "*"):
            return "(" + f" {self.kind} ".join(map(repr, self.arguments)) + ")"
        if self.kind == "then":
            return "{!r}.then({!r})".format(*self.arguments)
        shown = [getattr(part, "__name__", repr(part)) for part in self.arguments if part is not None]
        return f"{self.kind}({', '.join(shown + [f'columns={self.columns!r}'] * (self.columns is not None))})"

    @property
    def functions(self) -> list[Callable[[Any], Any]]:
        """The functions that it applies.

        :meta private:
        """
        inner = [fn for part in self.arguments if isinstance(part, Features) for fn in part.functions]
        return [self.arguments[0]] if self.kind == "apply" else inner

    @property
    def chosen(self) -> list[Any]:
        """The names and positions in its `columns`, and in those of its parts.

        :meta private:
        """
        inner = [column for part in self.arguments if isinstance(part, Features) for column in part.chosen]
        return inner if self.columns is None else as_list(self.columns)

    def by_name(self, names: Sequence[str]) -> "Features":
        """The same recipe, with these names in place of positions among the input columns.

        :meta private:
        """
        if self.kind == "then":
            return self.arguments[0].by_name(names).then(self.arguments[1])
        if self.kind in ("+", "*"):
            return replace(self, arguments=tuple(part.by_name(names) for part in self.arguments))
        if self.columns is None:
            return self
        columns = [names[column] if is_position(column, len(names)) else column for column in self.chosen]
        return replace(self, columns=columns)

    def terms(self, builder: Builder, among: list[Monomial]) -> list[Monomial]:
        """The columns that it makes of `among`.

        :meta private:
        """
        if self.kind == "then":
            return self.arguments[1].terms(builder, self.arguments[0].terms(builder, among))
        if self.kind in ("+", "*"):
            parts = [part.terms(builder, among) for part in self.arguments]
            if self.kind == "+":
                return builder.distinct(itertools.chain(*parts))
            _refuse_if_many(self, math.prod(map(len, parts)))
            return builder.distinct(itertools.starmap(product, itertools.product(*parts)))
        chosen = builder.select(among, self.columns)
        return builder.distinct(_MAKERS[self.kind](self, builder, chosen, *self.arguments))


def polynomial(degree: int, columns: Any = None) -> Features:
    """Every monomial of the columns from degree 1 up to `degree`, in order of degree. Degree 0 gives none.

    >>> import jaxreg
    >>> jaxreg.fit([0, 1, 2, 3], [1, 6, 17, 34], features=polynomial(2)).params
    array([1., 2., 3.])
    """
    return Features("polynomial", (whole("degree", degree),), columns)


def crosses(degree: int = 2, columns: Any = None) -> Features:
    """The columns, and the products of up to `degree` different ones. No column is raised to a power.

    >>> import jaxreg
    >>> jaxreg.fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 0, 5], features=crosses()).names
    ['intercept', 'x0', 'x1', 'x0*x1']
    """
    return Features("crosses", (whole("degree", degree),), columns)


def identity(columns: Any = None) -> Features:
    """The columns as they are: to keep them beside a function of them, or to multiply by them.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 3], [1, 0, 2], features=identity() + np.log).names
    ['intercept', 'x0', 'log(x0)']
    """
    return Features("identity", (), columns)


def apply(function: Callable[[Any], Any], columns: Any = None, name: str | None = None) -> Features:
    """An elementwise JAX function, or NumPy ufunc, of each column, computed in float64.

    >>> import jaxreg
    >>> jaxreg.fit([1, 2, 4], [8, 4, 2], features=apply(lambda x: 1 / x, name="inverse")).names
    ['intercept', 'inverse(x0)']
    """
    if not callable(function):
        raise TypeError(f"apply takes a function, such as jnp.sin, not {function!r}.")
    return Features("apply", (function, name), columns)


def splines(knots: Any = 5, degree: int = 3, columns: Any = None) -> Features:
    """B-splines of each column. `knots` lists the interior knots, or counts them; they then lie at quantiles.

    Each column gives `knots + degree` columns, and the intercept completes the basis. Without an intercept
    the first column gives one more. Beyond the fitted range, the end pieces continue.

    >>> import jaxreg
    >>> tent = jaxreg.fit([0, 1, 2, 3, 4], [0, 1, 2, 1, 0], features=splines([2], degree=1))
    >>> tent.predict([1.5, 2.5]).round(9)
    array([1.5, 1.5])
    """
    knots = whole("knots", knots) if np.ndim(knots) == 0 else [float(knot) for knot in knots]
    if whole("degree", degree) > MAX_SPLINE_DEGREE:
        raise ValueError(
            f"A spline's degree is {degree:,}, and the limit is {MAX_SPLINE_DEGREE:,}; 3 is usual."
        )
    return Features("splines", (knots, int(degree)), columns)


def as_features(features: Any) -> Features:
    """A recipe from a recipe, a function, or a list of these."""
    if isinstance(features, Features):
        return features
    if isinstance(features, list | tuple):
        return Features("+", tuple(map(as_features, features)))
    if any(features is maker for maker in (polynomial, crosses, identity, apply, splines)):
        raise TypeError(f"Call it first, as in features.{features.__name__}(...).")
    if not callable(features):
        raise TypeError(
            f"features must come from jaxreg.features, as polynomial(3) does, not be {features!r}."
        )
    return apply(features)


def expand(
    features: Any, x: Any, weights: Any, names: Sequence[str], groups: dict[str, range], intercept: bool
) -> Expansion:
    """What `features` make of the named columns `x`. `groups` gives each category's indicator columns."""
    recipe, builder = as_features(features), Builder(x, weights, names, groups, intercept)
    terms = recipe.terms(builder, builder.inputs)
    terms += [term for term in builder.inputs if term not in builder.used]
    _refuse_if_many(recipe, len(terms))
    return Expansion(tuple(map(builder.name, terms)), tuple(terms), tuple(builder.derived))


def _powers(recipe: Features, builder: Builder, chosen: list[Monomial], top: int) -> Iterable[Monomial]:
    """Each product is a lower one times a column that comes no earlier; for crosses, one that comes later."""
    count, skip = len(chosen), int(recipe.kind == "crosses")
    counted = min(top, count, _COUNTED_DEGREES)
    if recipe.kind == "crosses":
        total = sum(math.comb(count, size) for size in range(1, counted + 1))
    else:
        total = math.comb(count + top, counted) - 1
    _refuse_if_many(recipe, total)
    level: list[tuple[Monomial, int]] = [((), 0)]
    for _ in range(min(top, total)):
        level = [(product(term, chosen[i]), i + skip) for term, first in level for i in range(first, count)]
        yield from (term for term, _ in level)


def _applied(_: Features, builder: Builder, chosen: list[Monomial], fn: Any, name: Any) -> Iterable[Monomial]:
    function = Function(fn, name)
    for term in chosen:
        probes = () if function.known else tuple(builder.values(term, most=_PROBES).tolist())
        yield from builder.derive(Derived(function, term, probes), [f"{function.name}({builder.name(term)})"])


def _splines(
    recipe: Features, builder: Builder, chosen: list[Monomial], inner: Any, degree: int
) -> Iterable[Monomial]:
    _refuse_if_many(recipe, len(chosen) * ((inner if isinstance(inner, int) else len(inner)) + degree))
    for term in chosen:
        name, values, at = builder.name(term), builder.values(term), inner
        low, high = values.min(), values.max()
        if isinstance(inner, int):
            # This kind of quantile treats an integer weight as repeated rows.
            shares = np.linspace(0, 1, inner + 2)[1:-1]
            # Without weights, one sort is quicker than selecting each knot.
            values = np.sort(values) if builder.weights is None else values
            at = np.quantile(values, shares, method="inverted_cdf", weights=builder.weights)
        elif outside := [knot for knot in inner if not low <= knot <= high]:
            raise ValueError(f"The knot {outside[0]} lies outside {name!r}, which runs from {low} to {high}.")
        spline = Spline(knots(name, at, low, high), degree, int(builder.has_constant))
        builder.has_constant = True
        yield from builder.derive(
            Derived(spline, term), [f"spline({name})[{k + 1}]" for k in range(spline.width)]
        )


_MAKERS: dict[str, Callable[..., Iterable[Monomial]]] = {
    "polynomial": _powers,
    "crosses": _powers,
    "identity": lambda recipe, builder, chosen: chosen,
    "apply": _applied,
    "splines": _splines,
}


def _refuse_if_many(recipe: Features, count: int) -> None:
    if count > MAX_COLUMNS:
        shown = f"{count:,}" if count < 10**30 else f"over 1e{int(math.log10(count))}"
        raise ValueError(
            f"{recipe} would make {shown} columns, and the limit is {MAX_COLUMNS:,}. "
            "Lower the degree, or expand fewer columns."
        )

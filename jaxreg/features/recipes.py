"""What users ask for, and the expansion that it makes of given columns."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.features.expansion import Derived, Expansion, Monomial, product, value
from jaxreg.features.functions import Function, Spline, knots

MAX_COLUMNS = 20_000
"""The most columns that features may make."""


class Builder:
    """The variables so far, over the rows that features may learn from."""

    def __init__(self, x: Any, weights: Any, names: Sequence[str], groups: dict[str, range]) -> None:
        self.x, self.weights, self.names, self.groups = x, weights, list(names), groups
        self.inputs: list[Monomial] = [((j, 1),) for j in range(len(names))]
        self.derived: list[Derived] = []
        self.used: set[Monomial] = set()
        self.has_constant = True
        """Whether the columns so far span a constant."""

    def select(self, among: list[Monomial], columns: Any) -> list[Monomial]:
        """The columns with these names or positions; by default, all but indicators."""
        if columns is None:
            indicators = {self.inputs[j] for group in self.groups.values() for j in group}
            chosen = [term for term in among if term not in indicators or among is not self.inputs]
            if among and not chosen:
                raise ValueError("features found no numeric column to expand; name some in columns=.")
        else:
            columns = [columns] if np.ndim(columns) == 0 else columns
            chosen = list(dict.fromkeys(term for column in columns for term in self._find(among, column)))
        self.used.update(chosen)
        return chosen

    def name(self, term: Monomial) -> str:
        return "*".join(self.names[v] + f"^{power}" * (power > 1) for v, power in term)

    @np.errstate(all="ignore")
    def values(self, term: Monomial, most: int | None = None) -> np.ndarray:
        """A term's values on all rows, or on `most` of them."""
        so_far, n_rows = Expansion((), (), tuple(self.derived)), self.x.shape[0]
        if most is None and len(term) == 1 and term[0][0] < len(self.inputs) and type(self.x) is np.ndarray:
            return self.x[:, term[0][0]].astype(np.float64) ** term[0][1]
        spans = [slice(0, None, -(-n_rows // most))] if most else _spans(n_rows)
        return np.concatenate([value(term, so_far.variables(self.x[span])) for span in spans])

    def derive(self, derived: Derived, labels: list[str]) -> list[Monomial]:
        """Add variables. Two different ones never share a name."""
        first, taken = len(self.names), set(self.names)
        self.derived.append(derived)
        primes = next(n for n in itertools.count() if not any(label + "'" * n in taken for label in labels))
        self.names += [label + "'" * primes for label in labels]
        return [((variable, 1),) for variable in range(first, len(self.names))]

    def _find(self, among: list[Monomial], column: Any) -> list[Monomial]:
        names = [self.name(term) for term in among]
        if not isinstance(column, str) and -len(among) <= _whole("A column's position", column, None) < len(
            among
        ):
            return [among[column]]
        if column in names:
            return [among[names.index(column)]]
        if column in self.groups:
            return [self.inputs[j] for j in self.groups[column]]
        raise ValueError(f"features ask for column {column!r}, but the columns are {listed(names)}.")


@dataclass(frozen=True, eq=False)
class Features:
    """A recipe for columns, for `fit(features=...)`. Combine them with `+`, `*` and `then`.

    >>> log_then_square = apply(np.log).then(polynomial(2))
    >>> log_then_square + polynomial(1, columns="age") * identity("sex")
    (apply(log).then(polynomial(2)) + (polynomial(1, columns='age') * identity(columns='sex')))
    """

    kind: str
    arguments: tuple[Any, ...]
    columns: Any = None

    def __add__(self, other: Any) -> "Features":
        return Features("+", (self, as_features(other)))

    def __radd__(self, other: Any) -> "Features":
        return as_features(other) + self

    def __mul__(self, other: Any) -> "Features":
        return Features("*", (self, as_features(other)))

    def __rmul__(self, other: Any) -> "Features":
        return as_features(other) * self

    def then(self, other: Any) -> "Features":
        """`other`, applied to the columns that this makes."""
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
        """The functions that it applies."""
        inner = [fn for part in self.arguments if isinstance(part, Features) for fn in part.functions]
        return [self.arguments[0]] if self.kind == "apply" else inner

    def terms(self, builder: Builder, among: list[Monomial]) -> list[Monomial]:
        """The columns that it makes of `among`."""
        if self.kind == "then":
            return self.arguments[1].terms(builder, self.arguments[0].terms(builder, among))
        if self.kind in ("+", "*"):
            parts = [part.terms(builder, among) for part in self.arguments]
            if self.kind == "+":
                return list(dict.fromkeys(itertools.chain(*parts)))
            _refuse_if_many(self, math.prod(map(len, parts)))
            return list(dict.fromkeys(itertools.starmap(product, itertools.product(*parts))))
        chosen = builder.select(among, self.columns)
        return list(dict.fromkeys(_MAKERS[self.kind](self, builder, chosen, *self.arguments)))


def polynomial(degree: int, columns: Any = None) -> Features:
    """Every monomial of the columns from degree 1 up to `degree`, in order of degree. Degree 0 gives none.

    >>> import jaxreg
    >>> jaxreg.fit([0, 1, 2, 3], [1, 6, 17, 34], features=polynomial(2)).params
    array([1., 2., 3.])
    """
    return Features("polynomial", (_whole("degree", degree),), columns)


def crosses(degree: int = 2, columns: Any = None) -> Features:
    """The columns, and the products of up to `degree` different ones. No column is raised to a power.

    >>> import jaxreg
    >>> jaxreg.fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 0, 5], features=crosses()).names
    ['intercept', 'x0', 'x1', 'x0*x1']
    """
    return Features("crosses", (_whole("degree", degree),), columns)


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
    knots = _whole("knots", knots) if np.ndim(knots) == 0 else [float(knot) for knot in knots]
    return Features("splines", (knots, _whole("degree", degree)), columns)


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
    recipe, builder = as_features(features), Builder(x, weights, names, groups)
    builder.has_constant = intercept
    terms = recipe.terms(builder, builder.inputs)
    terms += [term for term in builder.inputs if term not in builder.used]
    _refuse_if_many(recipe, len(terms))
    return Expansion(tuple(map(builder.name, terms)), tuple(terms), tuple(builder.derived))


def _powers(recipe: Features, builder: Builder, chosen: list[Monomial], top: int) -> Iterable[Monomial]:
    if recipe.kind == "polynomial":
        choose: Any = itertools.combinations_with_replacement
        _refuse_if_many(recipe, math.comb(len(chosen) + top, top) - 1)
    else:
        choose, top = itertools.combinations, min(top, len(chosen))
        _refuse_if_many(recipe, sum(math.comb(len(chosen), size) for size in range(1, top + 1)))
    return (product(*factors) for size in range(1, top + 1) for factors in choose(chosen, size))


def _applied(_: Features, builder: Builder, chosen: list[Monomial], fn: Any, name: Any) -> Iterable[Monomial]:
    function = Function(fn, name)
    for term in chosen:
        probes = () if function.known else tuple(builder.values(term, most=16).tolist())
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
        shown = f"{count:,}" if count < 10**30 else f"about 1e{math.log10(count):.0f}"
        raise ValueError(
            f"{recipe} would make {shown} columns, and the limit is {MAX_COLUMNS:,}. "
            "Lower the degree, or expand fewer columns."
        )


def _whole(name: str, number: Any, least: int | None = 0) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {number!r}.")
    if least is not None and number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}.")
    return operator.index(number)


def _spans(n_rows: int) -> list[slice]:
    return [slice(start, start + 16384) for start in range(0, n_rows, 16384)]

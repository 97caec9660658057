"""Sums of products of powers, with exact rational coefficients.

The factors are variables, or functions of other such sums. Terms that cancel do so exactly, which
interval arithmetic alone cannot see: the second derivative of `log(1 + e^x)` reduces to a single term.
"""

import math
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cached_property, reduce

from jaxreg.convexity.algebra.intervals import ENCLOSURES, Interval

Number = int | Fraction
_MOST_TERMS = 250


class GiveUp(Exception):
    """The proof has outgrown its budget, or met something for which it has no rule."""


class Undefined(GiveUp):
    """An expression has no finite value somewhere that it needs one."""


# Any of these ends one line of argument, and leaves the others to be tried.
DEAD_ENDS = (GiveUp, RecursionError, OverflowError, ZeroDivisionError)


class Symbol(str):
    """A factor, spelled canonically so that equal factors are equal strings.

    `kind` is "variable", "parameter", "base" (a sum under a power) or a function's name. Only a factor that
    is `positive` everywhere may carry a negative or fractional exponent.
    """

    kind: str
    arg: "Poly"
    positive: bool
    variables: frozenset["Symbol"]

    @classmethod
    def free(cls, name: str, kind: str, positive: bool) -> "Symbol":
        symbol = cls(name)
        symbol.kind, symbol.positive, symbol.variables = kind, positive, frozenset([symbol])
        return symbol

    @classmethod
    def applied(cls, kind: str, arg: "Poly") -> "Symbol":
        if len(arg.text) > 3000:
            raise GiveUp("the expression is too deeply nested")
        symbol = cls(f"{kind}({arg.text})")
        symbol.kind, symbol.arg, symbol.variables = kind, arg, arg.variables
        symbol.positive = kind in _POSITIVE
        return symbol

    @property
    def is_free(self) -> bool:
        return self.kind in ("variable", "parameter")


Monomial = tuple[tuple[Symbol, Number], ...]


def _times(left: Monomial, right: Iterable[tuple[Symbol, Number]]) -> Monomial:
    exponents = dict(left)
    for symbol, exponent in right:
        total = exponents.get(symbol, 0) + exponent
        exponents[symbol] = int(total) if total.denominator == 1 else total
    return tuple(sorted(factor for factor in exponents.items() if factor[1]))


class Poly:
    """A sum of monomials. Treat it as immutable."""

    def __init__(self, terms: Iterable[tuple[Monomial, Number]] = ()) -> None:
        totals: dict[Monomial, Number] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        self.terms = {monomial: total for monomial, total in totals.items() if total}
        if len(self.terms) > _MOST_TERMS:
            raise GiveUp("the expression has too many terms")

    @classmethod
    def of(cls, value: "Poly | Symbol | Number", exponent: Number = 1) -> "Poly":
        if isinstance(value, Symbol):
            return cls([(_times((), [(value, exponent)]), 1)])
        return value if isinstance(value, Poly) else cls([((), value)])

    @cached_property
    def text(self) -> str:
        terms = sorted(self.terms.items())
        return "+".join("*".join([str(c), *(f"{s}^{e}" for s, e in m)]) for m, c in terms)

    @cached_property
    def symbols(self) -> list[Symbol]:
        return sorted({symbol for monomial in self.terms for symbol, _ in monomial})

    @cached_property
    def variables(self) -> frozenset[Symbol]:
        return frozenset().union(*(symbol.variables for symbol in self.symbols))

    @property
    def number(self) -> Fraction | None:
        """The value, if this is a plain rational number."""
        return None if self.symbols else Fraction(self.terms.get((), 0))

    def __add__(self, other: "Poly | Number") -> "Poly":
        return Poly([*self.terms.items(), *Poly.of(other).terms.items()])

    def __neg__(self) -> "Poly":
        return Poly((monomial, -coefficient) for monomial, coefficient in self.terms.items())

    def __sub__(self, other: "Poly | Number") -> "Poly":
        return self + -Poly.of(other)

    def __mul__(self, other: "Poly | Number") -> "Poly":
        factor = Poly.of(other).terms
        if len(self.terms) * len(factor) > 5 * _MOST_TERMS:
            raise GiveUp("a product has too many terms")
        return Poly((_times(m, n), c * d) for m, c in self.terms.items() for n, d in factor.items())

    def by_powers(self, symbol: Symbol) -> dict[Number, "Poly"]:
        """The coefficient of each power of `symbol`."""
        groups: dict[Number, list[tuple[Monomial, Number]]] = {}
        for monomial, coefficient in self.terms.items():
            rest = tuple(factor for factor in monomial if factor[0] != symbol)
            groups.setdefault(dict(monomial).get(symbol, 0), []).append((rest, coefficient))
        return {exponent: Poly(terms) for exponent, terms in groups.items()}

    def over(self, monomial: Monomial) -> "Poly":
        inverse = [(symbol, -exponent) for symbol, exponent in monomial]
        return Poly((_times(m, inverse), c) for m, c in self.terms.items())

    def common_factor(self) -> Monomial:
        """The least power of each positive symbol."""
        exponents = [dict(monomial) for monomial in self.terms]
        return _times((), [(s, min(e.get(s, 0) for e in exponents)) for s in self.symbols if s.positive])

    @cached_property
    def reduced(self) -> "Poly":
        """An expression of the same sign, with denominators cleared and whole powers multiplied out."""
        poly = self.over(self.common_factor())
        for symbol in sorted(poly.symbols, key=len, reverse=True):
            if symbol.kind == "base" and max(powers := poly.by_powers(symbol)) >= 1:
                parts = (c * power(symbol.arg, e // 1) * Poly.of(symbol, e % 1) for e, c in powers.items())
                return total(parts).reduced
        return poly

    def derivative(self, variable: Symbol) -> "Poly":
        parts = []
        for symbol in self.symbols:
            if variable in symbol.variables:
                outer = total(c * Poly.of(symbol, e - 1) * e for e, c in self.by_powers(symbol).items() if e)
                parts.append(
                    outer if symbol.is_free else outer * _slope(symbol) * symbol.arg.derivative(variable)
                )
        return total(parts)

    def enclose(self, known: dict[Symbol, Interval]) -> Interval:
        """Bounds on the values. `known` holds the variables' intervals, and gains those of other symbols."""
        terms = []
        for coefficient, factors in self._products:
            parts = [] if coefficient == 1 and factors else [Interval.around(coefficient)]
            for symbol, exponent in factors:
                if symbol not in known:
                    inner = symbol.arg.enclose(known)
                    known[symbol] = (
                        inner.at_least(0) if symbol.kind == "base" else ENCLOSURES[symbol.kind](inner)
                    )
                parts.append(known[symbol] if exponent == 1 else known[symbol] ** float(exponent))
            terms.append(reduce(operator.mul, parts))
        return reduce(operator.add, terms or [Interval.around(0)])

    @cached_property
    def _products(self) -> list[tuple[Number, list[tuple[Symbol, Number]]]]:
        """The terms, each with one exponential of its summed exponents, which overflows far later."""
        products = []
        for monomial, coefficient in self.terms.items():
            growth = total(symbol.arg * exponent for symbol, exponent in monomial if symbol.kind == "exp")
            factors = [factor for factor in monomial if factor[0].kind != "exp"]
            factors += [(Symbol.applied("exp", growth), 1)] if growth.terms else []
            products.append((coefficient, factors))
        return products


def total(parts: Iterable[Poly]) -> Poly:
    return Poly(term for part in parts for term in part.terms.items())


def exact(value: float, slack: float = 0.0) -> Fraction:
    """A float as a fraction: the simple one that rounds to it, such as 1/10, where there is one."""
    if not math.isfinite(value):
        raise Undefined("a constant is not finite")
    simple = Fraction(value).limit_denominator(1000)
    return simple if abs(float(simple) - value) <= slack * abs(value) else Fraction(value)


def _factorize(poly: Poly) -> list[tuple[Symbol, Number]]:
    """A positive expression as powers of positive symbols, so that `1 + e^x` and `2 + 2e^-x` share one."""
    common = poly.common_factor()
    rest = poly.over(common)
    scale = abs(Fraction(rest.terms[min(rest.terms)]))
    bases = [Poly.of(scale), rest * (1 / scale)]
    if bases[1].number == -1:
        raise Undefined("a power or logarithm of a negative number")
    return [*common, *((Symbol.applied("base", base), 1) for base in bases if base.number != 1)]


def power(poly: Poly, exponent: Number) -> Poly:
    """Unless the exponent is a whole number, zero or more, `poly` must be positive or exactly zero."""
    if abs(Fraction(exponent)) > (64 if len(poly.terms) == 1 else 16):
        raise GiveUp("a power is too high")
    result = Poly.of(1)
    if exponent >= 0 and exponent.denominator == 1:
        for _ in range(int(exponent)):
            result = result * poly
        return result
    if not poly.terms:
        if exponent < 0:
            raise Undefined("a division by zero")
        return poly
    for symbol, inner in _factorize(poly):
        number = symbol.arg.number if symbol.kind == "base" else None
        result = result * (
            Poly.of(symbol, inner * exponent) if number is None else _root(symbol, number, inner * exponent)
        )
    return result


def _root(symbol: Symbol, number: Fraction, exponent: Number) -> Poly:
    """A power of a number, as a number where that is exact."""
    if exponent.denominator == 1:
        return Poly.of(number**exponent.numerator)
    if exponent.denominator <= 16:
        root = exact(float(number) ** (1 / exponent.denominator), slack=1e-15)
        if root**exponent.denominator == number:
            return Poly.of(root**exponent.numerator)
    return Poly.of(symbol, exponent)


def exp(poly: Poly) -> Poly:
    result = Poly.of(1)
    for monomial, coefficient in poly.terms.items():
        if len(monomial) == 1 and monomial[0][0].kind == "log" and monomial[0][1] == 1:
            result = result * power(monomial[0][0].arg, coefficient)
        else:
            result = result * Poly.of(Symbol.applied("exp", Poly([(monomial, 1)])), coefficient)
    return result


def log(poly: Poly) -> Poly:
    """`poly` must be positive."""
    if not poly.terms:
        raise Undefined("the logarithm of zero")

    def of(symbol: Symbol) -> Poly:
        if symbol.kind == "exp":
            return symbol.arg
        if symbol.kind == "base" and (number := symbol.arg.number):
            return _log_of_integer(number.numerator) - _log_of_integer(number.denominator)
        return Poly.of(Symbol.applied("log", symbol.arg if symbol.kind == "base" else Poly.of(symbol)))

    return total(of(symbol) * exponent for symbol, exponent in _factorize(poly))


def _log_of_integer(number: int) -> Poly:
    """Small primes come out, so that log 2 + log 3 cancels log 6."""
    for prime in (2, 3, 5, 7):
        if number % prime == 0 and prime < number < 2**20:
            return _log_of_integer(prime) + _log_of_integer(number // prime)
    return Poly.of(0 if number == 1 else Symbol.applied("log", Poly.of(number)))


def apply(name: str, poly: Poly) -> Poly:
    """The function `name` of `poly`."""
    if name in ("exp", "log"):
        return exp(poly) if name == "exp" else log(poly)
    if name in NEEDS_POSITIVE and not poly.terms:
        raise Undefined(f"{name} of zero")
    if name == "trigamma":
        return power(poly, -1) + (apply("gamma_rest", poly) + Fraction(1, 2)) * power(poly, -2)
    if name in _PARITY:
        if not poly.terms:
            return Poly.of(int(name == "cos"))
        if poly.terms[max(poly.terms)] < 0:
            return apply(name, -poly) * _PARITY[name]
    return Poly.of(Symbol.applied(name, poly))


def substitute(poly: Poly, variable: Symbol, value: Poly, is_positive: Callable[[Poly], bool]) -> Poly:
    """`poly` at `variable = value`. What is under a root or a logarithm must then pass `is_positive`."""

    def factor(symbol: Symbol, exponent: Number) -> Poly:
        if variable not in symbol.variables:
            return Poly.of(symbol, exponent)
        if symbol.is_free:
            return power(value, exponent)
        inner = substitute(symbol.arg, variable, value, is_positive)
        if symbol.kind == "exp":
            return exp(inner * exponent)
        if symbol.kind in ("base", *NEEDS_POSITIVE) and inner.terms and not is_positive(inner):
            raise Undefined("a limit could not be taken")
        return power(inner if symbol.kind == "base" else apply(symbol.kind, inner), exponent)

    terms = []
    for monomial, coefficient in poly.terms.items():
        # As u tends to zero, so does u^a log(u)^k.
        vanishes = not value.terms and dict(monomial).get(variable, 0) > 0
        kept = [f for f in monomial if not (vanishes and f[0] == Symbol.applied("log", Poly.of(variable)))]
        terms.append(math.prod((factor(*f) for f in kept), start=Poly.of(coefficient)))
    return total(terms)


# "mills" is the inverse Mills ratio pdf / cdf, whose slope lies strictly between -1 and 0.
# "bessel_ratio" is I1 / I0. Its slope, the variance of a von Mises cosine, lies between 0 and 1/2, and
# falls away from zero.
# "gamma_rest" is u^2 trigamma(u) - u - 1/2. It is the Laplace transform of the second derivative of
# t / (1 - e^-t), which lies between 0 and 1/6, so its derivatives alternate in sign.
_GAMMA_RESTS = ("gamma_rest", "gamma_rest_fall", "gamma_rest_bend")
_POSITIVE = ("exp", "base", "mills", "mills_fall", "bessel_ratio_rise", "bessel_ratio_bend", *_GAMMA_RESTS)
NEEDS_POSITIVE = ("log", "lgamma", "digamma", "trigamma", *_GAMMA_RESTS)
_PARITY = {"sin": -1, "cos": 1, "atan": -1, "asinh": -1, "erf": -1, "log_i0": 1, "bessel_ratio": -1}
_SLOPES: dict[str, Callable[[Poly], Poly]] = {
    "base": lambda _: Poly.of(1),
    "exp": exp,
    "log": lambda u: power(u, -1),
    "sin": lambda u: apply("cos", u),
    "cos": lambda u: -apply("sin", u),
    "atan": lambda u: power(u * u + 1, -1),
    "asinh": lambda u: power(u * u + 1, Fraction(-1, 2)),
    "erf": lambda u: exp(-u * u) * Fraction(2 / math.sqrt(math.pi)),
    "log_ndtr": lambda u: apply("mills", u),
    "mills": lambda u: -apply("mills_fall", u),
    "lgamma": lambda u: apply("digamma", u),
    "digamma": lambda u: apply("trigamma", u),
    "gamma_rest": lambda u: -apply("gamma_rest_fall", u),
    "gamma_rest_fall": lambda u: -apply("gamma_rest_bend", u),
    "log_i0": lambda u: apply("bessel_ratio", u),
    "bessel_ratio": lambda u: apply("bessel_ratio_rise", u),
    "bessel_ratio_rise": lambda u: -u * apply("bessel_ratio_bend", u),
}


def _slope(symbol: Symbol) -> Poly:
    if symbol.kind not in _SLOPES:
        raise GiveUp(f"no derivative of {symbol.kind} is known")
    return _SLOPES[symbol.kind](symbol.arg)

"""Exact limits at infinity."""

import math
from fractions import Fraction

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import Poly, Symbol, log, substitute, total
from jaxreg.convexity.algebra.signs import Region

_FAR = Interval(np.float64(1e100), np.float64(np.inf))
_UNDERFLOWS = 1e-300


def limit_at_infinity(region: Region, poly: Poly, variable: Symbol) -> Poly:
    """The limit as `variable` grows without bound. Raises `GiveUp` if it is not plain."""

    def far_out(part: Poly) -> Interval:
        return region.enclose(part, region.intervals() | {variable: _FAR})

    def factor(symbol: Symbol, exponent: int | Fraction) -> Poly:
        if symbol.kind == "erf" and far_out(symbol.arg).lo > math.sqrt(_FAR.lo):
            return Poly.of(1)
        return Poly.of(symbol, exponent)

    terms = []
    for monomial, coefficient in poly.terms.items():
        decaying = tuple(pair for pair in monomial if variable in pair[0].variables)
        if abs(far_out(Poly([(decaying, 1)]))).hi > _UNDERFLOWS:
            terms.append(math.prod((factor(*pair) for pair in monomial), start=Poly.of(coefficient)))
    # With s = exp(-u), infinity comes to zero.
    s = Symbol.free("s", "variable", positive=True)
    in_s = substitute(total(terms), variable, -log(Poly.of(s)), lambda _: True)
    return region.narrowed(s, Fraction(0), Fraction(1)).at(in_s, s, Fraction(0))

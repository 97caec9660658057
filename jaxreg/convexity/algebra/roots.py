"""Where an expression in one variable reaches zero."""

from fractions import Fraction

import numpy as np

from jaxreg.convexity.algebra.bisection import FIRST_CUTS, middle, subdivided
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import Poly, Symbol
from jaxreg.convexity.algebra.signs import Region, simplest


def grid(region: Region, variable: Symbol) -> np.ndarray:
    """Ascending points inside the variable's range, at every scale."""
    whole = region.intervals()[variable]
    lo, hi = subdivided(((whole.lo, whole.hi),), FIRST_CUTS)
    ladder = 2.0 ** np.arange(-60, 61)
    points = np.unique(np.concatenate([middle(lo, hi).ravel(), whole.lo + ladder, whole.hi - ladder]))
    return points[(points > np.nextafter(whole.lo, np.inf)) & (points < np.nextafter(whole.hi, -np.inf))]


def linear_root(poly: Poly, variable: Symbol) -> Poly | None:
    """The root of `a * variable + b` for a number `a`, where `b` may hold parameters."""
    parts = poly.by_powers(variable)
    slope, rest = parts.get(1, Poly()).number, parts.get(0, Poly())
    if slope and set(parts) <= {0, 1} and variable not in rest.variables:
        return rest * (-1 / slope)
    return None


def find_root(
    region: Region, poly: Poly, variable: Symbol, touching: bool = True
) -> tuple[Fraction, Fraction] | None:
    """A root twice over if it is rational, or else two numbers a few roundings apart that hold one."""
    poly = poly.reduced
    if (line := linear_root(poly, variable)) is not None and (root := line.number) is not None:
        lo, hi = region.bounds[variable]
        return (root, root) if lo < root < hi else None
    points, bracket = grid(region, variable), None
    for _ in range(9):
        values = region.enclose(poly, {variable: Interval(points, points)})
        signs = np.broadcast_to((values.lo > 0) * 1 - (values.hi < 0), points.shape)
        points, signs = points[signs != 0], signs[signs != 0]
        changes = np.flatnonzero(np.diff(signs))
        if not len(changes):
            break
        bracket = Fraction(points[changes[0]]), Fraction(points[changes[0] + 1])
        points = np.linspace(float(bracket[0]), float(bracket[1]), 129)
    changed = bracket is not None
    if bracket is None and touching:
        bracket = find_root(region, poly.derivative(variable), variable, touching=False)
    if bracket is None:
        return None
    root = simplest(*bracket)
    if not region.at(poly, variable, root).reduced.terms:
        return root, root
    return bracket if changed and bracket[1] - bracket[0] <= 1e-14 * abs(bracket[1]) else None

"""Functions of one variable with branches: cut into smooth stretches, and checked where those meet."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.limits import limit_at_infinity
from jaxreg.convexity.algebra.polynomials import GiveUp, Poly, Symbol, Undefined, exact
from jaxreg.convexity.algebra.roots import find_root, grid, linear_root
from jaxreg.convexity.algebra.signs import Budget, End, Region

# `sign(poly, strict)` picks a branch: 1, -1, or 0 for an expression that is exactly zero.
Signs = Callable[[Poly, bool], int]
Formula = Callable[[Poly, Signs], Poly]

# Each stretch lies on one side of zero, and is written in the distance from zero.
U = Symbol.free("u", "variable", positive=True)


class _Cut(Exception):
    def __init__(self, left: Fraction, right: Fraction) -> None:
        self.left, self.right = left, right


class _Shift(Exception):
    def __init__(self, origin: Poly) -> None:
        self.origin = origin


@dataclass(frozen=True)
class Stretch:
    """The function for `t = side * u`, with `u` in `region`."""

    side: int
    region: Region
    value: Poly

    @cached_property
    def slope(self) -> Poly:
        return self.value.derivative(U) * self.side

    @cached_property
    def curvature(self) -> Poly:
        return self.slope.derivative(U) * self.side

    @property
    def ends(self) -> list[End]:
        return sorted(self.side * end for end in self.region.bounds[U])


class Piecewise:
    """A function shown to be defined and continuous between two ends. Raises `GiveUp` otherwise.

    `attained` says of each end whether the function must be defined there too. Where it need not be and
    yet is, it must still be continuous.
    """

    def __init__(
        self,
        formula: Formula,
        ends: tuple[End, End],
        attained: tuple[bool, bool],
        parameters: Mapping[Symbol, tuple[End, End]],
        budget: Budget,
    ) -> None:
        self._formula, self._parameters = formula, Region(parameters, budget)
        self._shifted = False
        self.least_curvature = cache(self._least_curvature)
        try:
            self.stretches = self._cut(*ends)
        except _Shift as shift:
            # A branch point that moves with the parameters stands still when it is made the origin.
            origin, self._shifted = shift.origin, True
            self._formula = lambda t, signs: formula(t + origin, signs)
            self.stretches = self._cut(-math.inf, math.inf)
        for stretch, side in ((self.stretches[0], 0), (self.stretches[-1], 1)):
            self._check_end(stretch, stretch.ends[side], attained[side])
        self.kinks = [self._join(a, b) for a, b in itertools.pairwise(self.stretches)]

    def bends(self, sign: int) -> bool:
        """Whether it is convex (1) or concave (-1)."""
        return all(kink in (0, sign) for kink in self.kinks) and self._always(lambda s: s.curvature * sign)

    def rises(self, sign: int, position: int) -> bool:
        """Whether it rises (1) or falls (-1). `position` is that of its one variable."""
        return self._always(lambda s: s.slope * sign)

    def keeps(self, sign: int) -> bool:
        return self._always(lambda s: s.value * sign)

    def never_straight(self) -> bool:
        """Each stretch is analytic, so it has no straight part if it curves at one point."""

        def curves(stretch: Stretch) -> bool:
            region, points = stretch.region, grid(stretch.region, U)
            known = region.intervals() | {U: Interval(points, points)}
            bounds = region.enclose(stretch.curvature.reduced, known)
            return bool(np.any(abs(bounds).lo > 0)) or bool(region.sign(stretch.curvature))

        return all(curves(stretch) for stretch in self.stretches)

    def _least_curvature(self, sign: int) -> float:
        """A number that `sign * f''` never falls below, kinks included: guessed from a grid, then proved."""
        if any(kink not in (0, sign) for kink in self.kinks):
            return -math.inf
        seen = math.inf
        for stretch in self.stretches:
            whole, points = stretch.region.intervals(), grid(stretch.region, U)
            for pick in (lambda b: b.lo, lambda b: b.hi) if self._parameters.bounds else (lambda b: b.lo,):
                known = {s: Interval(pick(b), pick(b)) for s, b in whole.items()}
                known[U] = Interval(points, points)
                seen = min(seen, np.min(stretch.region.enclose(stretch.curvature * sign, known).hi))
        if not abs(seen) < 1e12:
            return -math.inf
        rounded = float(f"{seen:.3g}") if abs(seen) > 1e-12 else 0.0
        for bound in dict.fromkeys((rounded, float(f"{rounded - 0.02 * abs(rounded):.3g}"))):
            if self._always(lambda s, bound=bound: s.curvature * sign - exact(bound)):  # type: ignore[misc]
                return bound
        return -math.inf

    def direction_if_log_concave(self) -> int:
        """1 if it rises and -1 if it falls, with a slope whose size is positive and log-concave. Else 0."""
        if any(kink != 0 for kink in self.kinks):
            return 0
        sign = self.stretches[0].region.sign(self.stretches[0].slope) or 0
        for stretch in self.stretches:
            third = stretch.curvature.derivative(U) * stretch.side
            if not stretch.region.nonnegative(stretch.slope * sign, strict=True):
                return 0
            if not stretch.region.nonnegative(stretch.curvature * stretch.curvature - stretch.slope * third):
                return 0
        for left, right in itertools.pairwise(self.stretches):
            near, far = sorted(abs(Fraction(end)) for end in (left.ends[1], right.ends[0]))
            if self._compare(left.curvature, right.curvature, near, far) not in (0, -sign):
                return 0
        return sign

    def limit(self, side: int) -> Fraction | None:
        """The limit at plus (1) or minus (-1) infinity, if that is an end and the limit is rational."""
        stretch = self.stretches[-1 if side > 0 else 0]
        if side * math.inf not in stretch.ends:
            return None
        return limit_at_infinity(stretch.region, stretch.value, U).number

    @property
    def key(self) -> Hashable:
        """Equal for two that are the same function. One with parameters is like no other."""
        if self._parameters.bounds:
            return self
        return tuple((*stretch.ends, stretch.value.text) for stretch in self.stretches)

    def doubts(self) -> list[float]:
        """Values of the variable at which a proof failed, and the branch points."""
        if self._shifted:
            return []
        failed = [s.side * point[U] for s in self.stretches for point in s.region.doubts if U in point]
        return failed + [float(stretch.ends[0]) for stretch in self.stretches[1:]]

    def _always(self, expression: Callable[[Stretch], Poly]) -> bool:
        return all(stretch.region.nonnegative(expression(stretch)) for stretch in self.stretches)

    def _cut(self, lo: End, hi: End) -> list[Stretch]:
        pending: list[tuple[int, End, End]] = [
            (-1, max(-hi, Fraction(0)), -lo),
            (1, max(lo, Fraction(0)), hi),
        ]
        stretches = []
        while pending:
            side, near, far = pending.pop()
            if near >= far:
                continue
            region = self._parameters.narrowed(U, near, far)
            try:
                stretches.append(
                    Stretch(side, region, self._formula(Poly.of(U) * side, self._signs(region, side)))
                )
            except _Cut as cut:
                pending += [(side, near, cut.left), (side, cut.right, far)]
            if len(stretches) + len(pending) > 32:
                raise GiveUp("there are too many branches") from None
        if not stretches:
            raise GiveUp("the range is a single point")
        return sorted(stretches, key=lambda stretch: stretch.ends[0])

    def _signs(self, region: Region, side: int) -> Signs:
        def sign(poly: Poly, strict: bool) -> int:
            if (known := region.sign(poly, strict)) is not None:
                return known
            if poly.reduced.variables == {U}:
                if root := find_root(region, poly, U):
                    raise _Cut(*root)
            elif not self._shifted and (origin := linear_root(poly.reduced, U)) is not None:
                raise _Shift(origin * side)
            raise GiveUp("a branch point could not be located")

        return sign

    def _at_joint(self, side: int, near: Fraction, far: Fraction) -> Poly:
        """The branch that applies exactly at a branch point, which lies between `near` and `far`."""
        region = self._parameters.narrowed(U, near, far)

        def sign(poly: Poly, strict: bool) -> int:
            if any(symbol.kind == "parameter" for symbol in poly.variables):
                if near != far or (known := region.sign(poly, strict)) is None:
                    raise GiveUp("a branch depends on the data")
                return known
            bounds = region.enclose(poly.reduced)
            return int(bounds.lo > 0) - int(bounds.hi < 0)

        return self._formula((Poly.of(near) if near == far else Poly.of(U)) * side, sign)

    def _check_end(self, stretch: Stretch, end: End, attained: bool) -> None:
        if not isinstance(end, Fraction):
            return
        try:
            value = self._at_joint(stretch.side, abs(end), abs(end))
        except Undefined:
            if attained:
                raise
            return
        if self._compare(stretch.value, value, abs(end), abs(end)) != 0:
            raise GiveUp("it jumps at the end of its range")

    def _join(self, left: Stretch, right: Stretch) -> int | None:
        """The sign of the step in slope."""
        near, far = sorted(abs(Fraction(end)) for end in (left.ends[1], right.ends[0]))
        joint = self._at_joint(right.side, near, far)
        if any(self._compare(left.value, value, near, far) != 0 for value in (joint, right.value)):
            raise GiveUp("it jumps")
        return self._compare(left.slope, right.slope, near, far)

    def _compare(self, first: Poly, second: Poly, near: Fraction, far: Fraction) -> int | None:
        """The sign of `second - first` at a branch point: zero if only the constants' rounding parts them."""
        region = self._parameters.narrowed(U, near, far)
        values = [region.at(poly, U, near) for poly in (first, second)]
        difference = values[1] - values[0]
        drift = 0.0
        if near != far:
            drift = float(far - near) * sum(abs(region.enclose(p.derivative(U))).hi for p in (first, second))
            if not math.isfinite(drift):
                raise GiveUp("it is not smooth up to a branch point")
        if difference.variables or not difference.reduced.terms:
            return region.sign(difference, strict=False)
        terms = sum(abs(region.enclose(Poly([term]))).lo for term in (second - first).terms.items())
        size = max(abs(region.enclose(value)).lo for value in values)
        bounds = region.enclose(difference)
        if abs(bounds).hi <= 64 * EPS * min(terms, size) + drift:
            return 0
        return 1 if bounds.lo > drift else -1 if bounds.hi < -drift else None

"""Proofs that an expression keeps one sign on a box."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from jaxreg.convexity.algebra.bisection import Cover, clusters, cover
from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import GiveUp, Poly, Symbol, log, substitute

End = Fraction | float


@dataclass
class Budget:
    """Work left, counted in operations and not in seconds, so that a verdict is the same on any machine."""

    left: float
    parent: "Budget | None" = None

    def spend(self, amount: float) -> None:
        self.left -= amount
        if self.parent:
            self.parent.spend(amount)
        if self.left < 0:
            raise GiveUp("the budget ran out")


@dataclass
class Region:
    """A box that is open in its variables and closed in its parameters.

    Every expression given to it must be smooth there. `doubts` gathers points at which a proof failed.
    """

    bounds: Mapping[Symbol, tuple[End, End]]
    budget: Budget
    doubts: list[dict[Symbol, float]] = field(default_factory=list)

    def narrowed(self, variable: Symbol, lo: End, hi: End) -> "Region":
        return Region({**self.bounds, variable: (lo, hi)}, self.budget)

    def intervals(self) -> dict[Symbol, Interval]:
        around = Interval.around
        return {s: Interval(around(lo).lo, around(hi).hi) for s, (lo, hi) in self.bounds.items()}

    def enclose(self, poly: Poly, known: dict[Symbol, Interval] | None = None) -> Interval:
        known = self.intervals() if known is None else known
        before, boxes = len(known), max((np.size(known[s].lo) for s in poly.variables), default=1)
        bounds = poly.enclose(known)
        operations = sum(len(monomial) + 1 for monomial in poly.terms) + 4 * (len(known) - before)
        self.budget.spend(operations * (1 + boxes / 400))
        return bounds

    def cover(
        self, variables: list[Symbol], test: Callable[[dict[Symbol, Interval]], tuple[np.ndarray, np.ndarray]]
    ) -> Cover:
        """Bisect in `variables` until `test`, which is given their intervals, holds everywhere."""
        whole = self.intervals()
        remainder = cover(
            lambda lo, hi: test({s: Interval(lo[:, i], hi[:, i]) for i, s in enumerate(variables)}),
            tuple((whole[s].lo, whole[s].hi) for s in variables),
        )
        if not remainder.complete:
            point = remainder.counterexample
            point = remainder.lo[0] / 2 + remainder.hi[0] / 2 if point is None else point
            self.doubts.append(dict(zip(variables, point.tolist(), strict=True)))
        return remainder

    def sign(self, poly: Poly, strict: bool = True) -> int | None:
        """1 or -1 if that is the sign throughout, 0 if `poly` is identically zero, otherwise None."""
        if not poly.reduced.terms:
            return 0
        for test in (self._termwise, self.nonnegative):
            for sign in (1, -1):
                if test(poly.reduced * sign, strict):
                    return sign
        return None

    def nonnegative(self, poly: Poly, strict: bool = False, depth: int = 4) -> bool:
        """Whether `poly >= 0`, or `poly > 0` if `strict`, is proved. False says nothing."""
        self.budget.spend(len(poly.terms) + 2 * len(poly.reduced.terms))
        poly = poly.reduced
        if self._termwise(poly, strict):
            return True
        variables = sorted(poly.variables)
        if not variables:
            return bool(self.enclose(poly).lo > 0)
        if depth and self._by_algebra(poly, strict, depth - 1):
            return True
        remainder = self._bisect(poly, variables, strict)
        if remainder.complete or remainder.counterexample is not None or not depth:
            return remainder.complete
        if len(variables) > 1:
            return any(self._by_slope(poly, v, strict, min(depth - 1, 1)) for v in variables)
        left = clusters(remainder)
        return len(left) <= 4 and all(self._on_cluster(poly, *ends, strict, depth - 1) for ends in left)

    def at(self, poly: Poly, variable: Symbol, value: Fraction) -> Poly:
        """The limit of `poly` as `variable` tends to `value`. Raises `Undefined` if it is not plain."""
        self.budget.spend(len(poly.terms))
        return substitute(poly, variable, Poly.of(value), lambda inner: self.sign(inner) == 1)

    def _termwise(self, poly: Poly, strict: bool) -> bool:
        """No term is negative, and for a strict sign one is positive."""
        some_positive = False
        for monomial, coefficient in poly.terms.items():
            sign = 1 if coefficient > 0 else -1
            for symbol, exponent in monomial:
                if not symbol.positive and exponent % 2:
                    bounds = self.enclose(Poly.of(symbol))
                    sign *= 1 if bounds.lo >= 0 else -1 if bounds.hi <= 0 else 0
            if sign <= 0:
                return False
            some_positive |= all(symbol.positive for symbol, _ in monomial)
        return some_positive or not strict

    def _by_algebra(self, poly: Poly, strict: bool, depth: int) -> bool:
        """Rules that are exact where intervals are not: at a double root, and far out."""
        for symbol in poly.symbols:
            parts = poly.by_powers(symbol)
            top = max(parts)
            low, high = parts.get(0, Poly()), parts[top]
            nested = any(symbol in other.variables for other in poly.symbols if other != symbol)
            if symbol.kind == "parameter" and top == 1 and set(parts) <= {0, 1} and not nested:
                ends = self.bounds[symbol]
                if all(isinstance(end, Fraction) for end in ends):
                    return all(
                        self.nonnegative(low + high * Fraction(end), strict, depth + 1) for end in ends
                    )
            if (
                len(parts) == 3
                and all(e in parts for e in (0, Fraction(top) / 2))
                and (symbol.positive or top % 2 == 0)
            ):
                # a s^2 + b s + c >= 0 when a, c >= 0 and b^2 <= 4ac.
                half = parts[Fraction(top) / 2]
                if all(self._termwise(p.reduced, strict) for p in (high, low, high * low * 4 - half * half)):
                    return True
            if symbol.kind == "base" and set(parts) == {0, Fraction(1, 2)}:
                # a + b sqrt(s) has the sign of its larger term, which squares decide.
                excess = high * high * symbol.arg - low * low
                for larger, margin in ((high, excess), (low, -excess)):
                    if self._termwise(larger.reduced, strict) and self.nonnegative(
                        margin, strict, min(depth, 1)
                    ):
                        return True
        return False

    def _bisect(self, poly: Poly, variables: list[Symbol], strict: bool) -> Cover:
        # Far out or near zero one term dominates. Dividing by it turns inf - inf into 1 - 0.
        leaders = [tuple(f for f in m if f[0].positive) for m, c in sorted(poly.terms.items()) if c > 0]
        leaders = [m for m in dict.fromkeys(leaders) if m]
        forms = [
            poly,
            *(poly.over(m) for m in (leaders if len(leaders) <= 4 else leaders[:1] + leaders[-3:])),
        ]

        def test(known: dict[Symbol, Interval]) -> tuple[np.ndarray, np.ndarray]:
            holds = fails = np.zeros(len(known[variables[0]].lo), dtype=bool)
            for form in forms:
                bounds = self.enclose(form, known)
                holds = holds | (bounds.lo > 0 if strict else bounds.lo >= 0)
                fails = fails | (bounds.hi < 0)
                if holds.all() or fails.any():
                    break
            return holds, fails

        return self.cover(variables, test)

    def _on_cluster(self, poly: Poly, start: float, stop: float, strict: bool, depth: int) -> bool:
        (variable,) = poly.variables
        lo, hi = self.bounds[variable]
        lo, hi = max(lo, _end(start)), min(hi, _end(stop))
        if self.narrowed(variable, lo, hi)._by_slope(poly, variable, strict, depth):
            return True
        if not (isinstance(lo, Fraction) and isinstance(hi, Fraction)):
            return self._on_tail(poly, variable, lo, strict, depth)
        # A zero that is only touched is nearly always at a simple number.
        touch = simplest(lo, hi)
        sides = self.narrowed(variable, lo, touch), self.narrowed(variable, touch, hi)
        return (
            lo < touch < hi
            and self.nonnegative(self.at(poly, variable, touch), strict, 0)
            and all(side._by_slope(poly, variable, strict, depth) for side in sides)
        )

    def _on_tail(self, poly: Poly, variable: Symbol, start: End, strict: bool, depth: int) -> bool:
        """Bring infinity to zero with `s = exp(-u)`, where a limit can be taken."""
        lo = self.bounds[variable][0]
        if depth < 2 or not -9 < lo < 500:
            return False
        # The two parts overlap, so that rounding `exp` leaves no gap between them.
        pivot = max(math.floor(lo) + 2, min(math.floor(start) - 1, 8))
        s = Symbol.free("s", "variable", positive=True)
        far = Region({s: (Fraction(0), Fraction(math.exp(0.5 - pivot)))}, self.budget)
        near = self.narrowed(variable, start, Fraction(pivot))
        in_s = substitute(poly, variable, -log(Poly.of(s)), lambda _: True)
        return far.nonnegative(in_s, strict, depth) and (
            pivot <= start or near.nonnegative(poly, strict, depth)
        )

    def _by_slope(self, poly: Poly, variable: Symbol, strict: bool, depth: int) -> bool:
        """It starts from zero or more at one end, and rises away from that end."""
        for end, inward in zip(self.bounds[variable], (1, -1), strict=True):
            if not isinstance(end, Fraction):
                continue
            try:
                start, slope = self.at(poly, variable, end), poly.derivative(variable) * inward
            except GiveUp:
                continue
            if self.nonnegative(start, strict, depth):
                if self.nonnegative(slope, False, depth):
                    return True
            elif strict and variable.kind == "variable" and self.nonnegative(start, False, depth):
                return self.nonnegative(slope, True, depth)
        return False


def _end(value: float) -> End:
    return Fraction(value) if math.isfinite(value) else value


def simplest(lo: Fraction, hi: Fraction) -> Fraction:
    """The fraction in [lo, hi] with the smallest denominator."""
    if lo <= 0 <= hi:
        return Fraction(0)
    whole = math.floor(lo)
    if whole == lo or whole + 1 <= hi:
        return Fraction(math.ceil(lo))
    return whole + 1 / simplest(1 / (hi - whole), 1 / (lo - whole))

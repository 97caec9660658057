"""An elementwise part of a graph, as an exact formula in a few of its nodes."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.algebra import polynomials
from jaxreg.convexity.algebra.piecewise import Piecewise, Signs
from jaxreg.convexity.algebra.polynomials import GiveUp, Poly, Symbol, Undefined, exact
from jaxreg.convexity.algebra.signs import Budget, End, Region
from jaxreg.convexity.algebra.smooth import Smooth
from jaxreg.convexity.lowering.graph import FOLDS, Node, below
from jaxreg.convexity.proof.facts import Facts


def _end(value: float) -> End:
    return exact(value) if math.isfinite(value) else float(value)


def _may_switch_at_an_end(u: Facts) -> bool:
    """Whether `u > 0` may differ between an end and the points beside it. An affine `u` is zero only once."""
    return not np.all((u.lo > 0) | (u.hi <= 0) | (u.affine & (u.lo < 0)))


def _is_a_length(node: Node) -> bool:
    """Whether it is the root of a sum, whose zero has no minus sign."""
    return (
        node.op == "pow" and node.args[0].op in ("linear", "add") and bool(np.all(node.args[1].data == 0.5))
    )


class Formula:
    """`root` as a function of `leaves`. Data that differ from lane to lane become parameters with a range.

    With `degree`, the one leaf is read as that power of the variable, as a sum of squares is of a norm.
    Nodes that are `continued` have a value at ends where their formula has none.
    """

    def __init__(
        self,
        root: Node,
        leaves: Sequence[Node],
        facts: Callable[[Node], Facts],
        continued: set[Node],
        degree: float,
    ) -> None:
        self.root, self.leaves, self.degree, self._facts = root, list(leaves), degree, facts

        def inside(node: Node) -> bool:
            return node not in leaves and (node.varies or node.op in ("add", "mul"))

        nodes = below([root], inside)
        self._data = [node for node in nodes if not node.varies and not inside(node)]
        self.has_branches = any(node.op == "step" and inside(node) for node in nodes)
        if not all(facts(node).defined.all() for node in self._data if not node.is_const):
            raise GiveUp("the data may be undefined")
        # An end where the formula is undefined counts as open. That must not hide a jump.
        may_jump = any(
            n.op == "step" and inside(n) and _may_switch_at_an_end(facts(n.args[0])) for n in nodes
        )
        self._closed = {node for node in nodes if may_jump and node in continued and inside(node)}
        if self._closed and not all(facts(leaf).affine.all() for leaf in leaves):
            raise GiveUp("it may jump where a logarithm inside it is infinite")

    def kinds_of_lane(self) -> list[np.ndarray]:
        """The lanes, grouped so that each group has the same ranges and data."""
        ends = [
            end
            for node in (*self.leaves, *self._data)
            for end in (self._facts(node).lo, self._facts(node).hi)
        ]
        differing = [end for end in ends if np.any(end != end[0])]
        if not differing:
            return [np.arange(self.root.size)]
        _, kinds, counts = np.unique(np.array(differing).T, axis=0, return_inverse=True, return_counts=True)
        return np.split(np.argsort(kinds.ravel(), kind="stable"), np.cumsum(counts)[:-1])

    def on(self, lanes: np.ndarray, budget: Budget, everywhere: bool = False) -> Piecewise | Smooth:
        """One function that covers all these lanes, and if `everywhere` all values of the leaves."""
        data, parameters = self._parameters(lanes)
        ranges = [(-math.inf, math.inf) if everywhere else self._range(leaf, lanes) for leaf in self.leaves]
        attained = [
            (not u.above[lanes].all(), not u.below[lanes].all()) for u in map(self._facts, self.leaves)
        ]

        def value(variables: Sequence[Poly], signs: Signs) -> Poly:
            try:
                return self._translate(
                    self.root, data | dict(zip(self.leaves, variables, strict=True)), signs
                )
            except Undefined:
                if parameters or len(variables) > 1 or variables[0].terms or not _is_a_length(self.leaves[0]):
                    raise
                return Poly.of(exact(self._at_zero(lanes[0])))

        if self.degree != 1:
            degree, ends = exact(self.degree, 4 * EPS), (Fraction(0), math.inf)
            return Piecewise(
                lambda t, s: value([polynomials.power(t, degree)], s), ends, (True, True), parameters, budget
            )
        if len(self.leaves) == 1:
            return Piecewise(lambda t, signs: value([t], signs), ranges[0], attained[0], parameters, budget)
        reaches_an_end = any(
            hit and math.isfinite(end)
            for pair in zip(ranges, attained, strict=True)
            for end, hit in zip(*pair, strict=True)
        )
        if reaches_an_end and (self.has_branches or not self._facts(self.root).defined.all()):
            raise GiveUp("it may be undefined or jump at an end of a range")
        variables = [Symbol.free(f"v{k}", "variable", lo >= 0) for k, (lo, _) in enumerate(ranges)]
        region = Region(parameters | dict(zip(variables, ranges, strict=True)), budget)

        def without_switching(values: Sequence[Poly], region: Region) -> Poly:
            def sign(poly: Poly, strict: bool) -> int:
                if (known := region.sign(poly, strict)) is None:
                    raise GiveUp("a branch switches inside the box")
                return known

            return value(values, sign)

        smooth = Smooth(without_switching([Poly.of(v) for v in variables], region), variables, region)
        if self.has_branches:
            smooth.check_faces(without_switching)
        return smooth

    def _translate(self, node: Node, known: dict[Node, Poly], sign: Signs) -> Poly:
        """Follow the branches that `sign` picks, and check that each operation on the way is defined."""
        if node not in known:
            if node.is_const:
                raise Undefined("a constant is not finite")
            try:
                known[node] = _operate(node, lambda k: self._translate(node.args[k], known, sign), sign)
            except Undefined as error:
                if node in self._closed:
                    raise GiveUp("it may jump where a logarithm inside it is undefined") from error
                raise
        return known[node]

    def _at_zero(self, lane: int) -> float:
        """The value by the rules of floats, under which `min(1, 1 / norm)` is 1 where the norm is 0."""
        values: dict[Node, Any] = {self.leaves[0]: np.float64(0)}
        for node in below([self.root], lambda node: node not in self.leaves):
            if node.is_const:
                values[node] = node.data[lane]
            elif node not in values:
                is_exact = node.op in ("add", "mul", "pow", "abs", "max")
                values[node] = FOLDS[node.op](*map(values.get, node.args)) if is_exact else np.nan
        return float(values[self.root])

    def _range(self, node: Node, lanes: np.ndarray) -> tuple[End, End]:
        known = self._facts(node)
        return _end(known.lo[lanes].min()), _end(known.hi[lanes].max())

    def _parameters(self, lanes: np.ndarray) -> tuple[dict[Node, Poly], dict[Symbol, tuple[End, End]]]:
        values: dict[Node, Poly] = {}
        bounds: dict[Symbol, tuple[End, End]] = {}
        for node in self._data:
            if node.is_const and not np.isfinite(node.data[lanes]).all():
                if np.isfinite(node.data[lanes]).any():
                    raise GiveUp("some data are not finite")
                continue
            lo, hi = self._range(node, lanes)
            twins = (n for n in values if n.is_const and node.is_const and np.array_equal(n.data, -node.data))
            if lo == hi:
                values[node] = Poly.of(Fraction(lo))
            elif twin := next(twins, None):
                values[node] = -values[twin]
            else:
                side = -1 if hi < 0 else 1
                symbol = Symbol.free(f"c{len(bounds)}", "parameter", lo > 0 or hi < 0)
                values[node], bounds[symbol] = Poly.of(symbol) * side, (-hi, -lo) if side < 0 else (lo, hi)
        return values, bounds


def _operate(node: Node, arg: Callable[[int], Poly], sign: Signs) -> Poly:
    match node.op:
        case "add":
            return arg(0) + arg(1)
        case "mul":
            return arg(0) * arg(1)
        case "abs":
            return arg(0) * sign(arg(0), False)
        case "max":
            return arg(0) if sign(arg(0) - arg(1), False) >= 0 else arg(1)
        case "step":
            return Poly.of(int(sign(arg(0), True) > 0))
        case "select":
            if arg(0).number is None:
                return arg(0) * arg(1) + (-arg(0) + 1) * arg(2)
            return arg(1) if arg(0).number else arg(2)
        case "pow":
            if (number := arg(1).number) is None:
                raise GiveUp("an exponent differs from lane to lane")
            exponent = exact(float(number), 4 * EPS)
            whole = exponent.denominator == 1
            side = 1 if whole and exponent >= 0 else sign(arg(0), True)
            if side < 0 and not whole:
                raise Undefined("a fractional power of a negative number")
            return polynomials.power(arg(0) * side, exponent) * (-1 if side < 0 and exponent % 2 else 1)
    if node.op in polynomials.NEEDS_POSITIVE and sign(arg(0), True) <= 0:
        raise Undefined(f"{node.op} of a number that is not positive")
    return polynomials.apply(node.op, arg(0))

"""Carries facts through a graph, and calls on stronger methods where the rules leave a node unsettled."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxreg.convexity.algebra.piecewise import Piecewise
from jaxreg.convexity.algebra.polynomials import DEAD_ENDS
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.lowering.graph import ELEMENTWISE, FUNCTIONS, OF_DEFINITE_MATRICES, Graph, Node, below
from jaxreg.convexity.proof import facts as rules
from jaxreg.convexity.proof import matrices, sums
from jaxreg.convexity.proof.facts import Facts, conclude, fixed
from jaxreg.convexity.proof.pieces import Piece, Pieces


@dataclass(frozen=True)
class Finding:
    """New facts, the reason for them, and the nodes that they rest on.

    A reason may hold `{shape}` for "convex" or "concave", and `{0}` for the first premise.
    """

    facts: Facts
    reason: str | Piece
    premises: list[Node]
    is_about_sign: bool = False
    supposing: "Prover | None" = None
    """The prover that settled the node as a function of other variables, if one did."""


Method = Callable[["Prover", Node], Finding | None]


class Rulebook(NamedTuple):
    """The identities and methods, which call the prover in their turn."""

    equal: Callable[["Prover", Node], Node | None]
    methods: Callable[["Prover", Node], Iterable[Method]]


class Setting(NamedTuple):
    """What all the provers of one function share."""

    graph: Graph
    goal: Node
    feasible: FeasibleSet
    rulebook: Rulebook


class Prover:
    """`given` holds the facts of the input, and of any target. Only a `thorough` prover differentiates."""

    def __init__(self, setting: Setting, given: Mapping[Node, Facts], budget: Budget, thorough: bool) -> None:
        self._setting, self.given, self.budget, self.thorough = setting, given, budget, thorough
        self.graph, self.goal, self.feasible, self._rulebook = setting
        self.input = next(node for node in given if node.op == "input")
        self.pieces = Pieces(self.graph, self._with_best_range, budget)
        # For each node that took more than its own rule to settle, what did.
        self.findings: dict[Node, Finding] = {}
        self._facts = dict(given)
        self._refined = set(given) - {self.input}
        self._trusted: set[Node] = set()
        self.equal: Callable[[Node], Node | None] = cache(self._equal)
        self.affine_map: Callable[[Node], Any] = cache(self._affine_map)
        self.scalar_piece: Callable[[Node], tuple[Any, Piecewise] | None] = cache(self._scalar_piece)
        self._is_definite: Callable[[Node], bool] = cache(self._stays_definite)

    def supposing(self, given: Mapping[Node, Facts]) -> "Prover":
        """A fresh prover that takes these facts for granted."""
        return Prover(self._setting, {**self.given, **given}, self.budget, self.thorough)

    def facts(self, node: Node) -> Facts:
        """What is known so far. A sum is refined by whatever uses it, since only then is it complete."""
        for pending in below([node], lambda n: n not in self._facts) if node not in self._facts else ():
            if pending not in self._facts:
                self._facts[pending] = self._rule(pending)
                if not pending.is_linear:
                    self.best(pending)
        return self._facts[node]

    def best(self, node: Node) -> Facts:
        """The facts after every method has been tried."""
        self.facts(node)
        if node not in self._refined and node.varies:
            self._refined.add(node)
            for method in self._rulebook.methods(self, node):
                with suppress(*DEAD_ENDS):
                    if finding := method(self, node):
                        self._record(node, finding)
        return self._facts[node]

    def is_finite(self, node: Node) -> bool:
        """Whether that is shown without trusting the targets: a loss that tests for NaN may expect some."""
        return bool(self.facts(node).defined.all()) and not (
            self._trusted and self._trusted & {*below([node])}
        )

    def expand(self, node: Node, keep_proved: bool = True) -> sums.Sum:
        """A node as a weighted sum of nonlinear ones. One that was proved as a whole may stay whole."""
        self.facts(node)

        def whole(part: Node) -> bool:
            return part in self.given or (
                keep_proved and part in self.findings and isinstance(self.findings[part].reason, Piece)
            )

        return sums.expand(node, self.equal, whole, self.budget)

    def _record(self, node: Node, finding: Finding) -> None:
        before, known = self._facts[node], finding.facts
        self._facts[node] = rules.both(before, known)
        gained = (known.convex & ~before.convex) | (known.concave & ~before.concave)
        if finding.is_about_sign:
            gained = known.nonzero & ~before.nonzero
        if finding.supposing:
            gained = gained | (known.alpha < before.alpha) | (known.beta > before.beta)
        if gained.any():
            self.findings[node] = finding

    def _rule(self, node: Node) -> Facts:
        if node.is_const:
            return fixed(node.data)
        look = self.facts if node.is_linear and node.op in ELEMENTWISE else self.best
        args = [look(arg) for arg in node.args]
        if node.op in rules.RULES:
            known = rules.RULES[node.op](*args)
        elif node.op in FUNCTIONS:
            known = rules.function(node.op, args[0])
        elif node.op == "take":
            known = rules.take(args, node.data)
        elif node.op == "linear":
            known = sums.weighted_sum([node.data], [self._with_sign(node.args[0])])
        elif node.op == "top":
            known = matrices.sums_of_largest(node, args[0])
        elif node.op == "spectrum":
            is_definite = node.data[0] == "eigvalsh" and self._is_definite(node.args[0])
            known = matrices.spectrum(node, args[0], is_definite)
        elif node.op in OF_DEFINITE_MATRICES:
            is_defined = self._is_definite(node.args[0]) and bool(args[-1].defined.all())
            known = matrices.of_definite_matrix(node, is_defined)
        else:
            known = conclude(False, rules.whole_line(node.size))
        if node.varies or not any(part.op == "target" for part in below([node])):
            return known
        # What depends on the target alone is some number, finite for the targets that the data hold.
        if not known.defined.all():
            self._trusted.add(node)
        return conclude(True, known.range, known.above, known.below, constant=True)

    def _with_sign(self, node: Node) -> Facts:
        """Intervals lose the sign of a term like `log(cosh(u))`, which a sum cannot recover."""
        known = self.facts(node)
        if self.thorough and known.convex.all() and not known.affine.all() and np.any(known.lo < 0):
            with suppress(*DEAD_ENDS):
                if (scalar := self.pieces.of_one_affine(node)) and scalar[1].keeps(1):
                    return rules.learn(known, bounds=known.range.at_least(0))
        return known

    def _with_best_range(self, node: Node) -> Facts:
        """Constraints, or terms that cancel, can narrow the range of an affine node."""
        known = self.facts(node)
        return self.best(node) if known.affine.all() else known

    def _stays_definite(self, matrix: Node) -> bool:
        known = self.best(matrix)
        with suppress(*DEAD_ENDS):
            if known.affine.all() and (coefficients := self.affine_map(matrix)) is not None:
                return matrices.is_a_cone(coefficients, self.feasible) or matrices.stays_definite(
                    sums.dense(coefficients), known.range, self.feasible
                )
        return False

    def _equal(self, node: Node) -> Node | None:
        same = None if node in self.given else self._rulebook.equal(self, node)
        return None if same is node else same

    def _affine_map(self, node: Node) -> Any:
        """The sparse matrix `[A, b]` of a node that is `A x + b`."""
        total = self.expand(node)
        return None if set(total.terms) - {self.input} else total.affine_part(self.input)

    def _scalar_piece(self, node: Node) -> tuple[Any, Piecewise] | None:
        """A node as `g(A x + b)`: the affine map, and `g`."""
        with suppress(*DEAD_ENDS):
            scalar = self.pieces.of_one_affine(node)
            if scalar and (matrix := self.affine_map(scalar[0])) is not None:
                return matrix, scalar[1]
        return None

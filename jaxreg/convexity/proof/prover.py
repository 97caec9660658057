"""Carries facts through a graph, and calls on stronger methods where the rules leave a node unsettled."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import scipy

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.piecewise import Piecewise
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.proof import facts as rules
from jaxreg.convexity.proof import matrices, sums
from jaxreg.convexity.proof.combinations import Combination
from jaxreg.convexity.proof.facts import Facts, conclude, learn
from jaxreg.convexity.proof.graph import ELEMENTWISE, FUNCTIONS, Graph, Node, below
from jaxreg.convexity.proof.identities import equal_node
from jaxreg.convexity.proof.pieces import Piece, Pieces

_MOST_FORMS = 400


class Prover:
    """`ranges` holds the input's box and any target's range. Only a `thorough` prover differentiates."""

    def __init__(self, graph: Graph, ranges: Mapping[Node, Interval], budget: Budget, thorough: bool) -> None:
        self.graph, self.ranges, self.budget, self.thorough = graph, ranges, budget, thorough
        self.input = next(node for node in ranges if node.op == "input")
        self.pieces = Pieces(graph, self.facts, budget)
        # For each node that more than its own rule settled: the argument, and the nodes that it rests on.
        self.arguments: dict[Node, tuple[str | Piece, list[Node]]] = {}
        self._facts: dict[Node, Facts] = {}
        self._refined: set[Node] = set()
        self._tried: set[Node] = set()
        self.equal: Callable[[Node], Node | None] = cache(lambda node: equal_node(self, node))
        self.affine_map: Callable[[Node], Any] = cache(self._affine_map)
        self.scalar_piece: Callable[[Node], tuple[Any, Piecewise] | None] = cache(self._scalar_piece)

    def facts(self, node: Node) -> Facts:
        """What is known so far. Sums are left to be refined by whatever uses them, when they are complete."""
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
            for method in (self._by_identity, self._by_sum, self._by_root, self._by_monomial, self._by_piece):
                if self._facts[node].settled and method != self._by_identity:
                    break
                with suppress(GiveUp):
                    method(node)
        return self._facts[node]

    def expand(self, node: Node) -> sums.Sum:
        """A node as a weighted sum of nonlinear ones. One that was proved as a whole stays whole."""
        self.facts(node)

        def whole(part: Node) -> bool:
            return isinstance(self.arguments.get(part, (None,))[0], Piece)

        total = sums.expand(node, self.equal, whole)
        self.budget.spend(5 * len(total.terms))
        return total

    def _rule(self, node: Node) -> Facts:
        if node.is_const:
            return conclude(np.isfinite(node.data), Interval(node.data, node.data))
        if node in self.ranges:
            return conclude(
                True, self.ranges[node], node.varies, node.varies, True, True, constant=not node.varies
            )
        look = self.facts if node.op == "add" or (node.op == "mul" and node.is_linear) else self.best
        args = [look(arg) for arg in node.args]
        if node.op in rules.RULES:
            known = rules.RULES[node.op](*args)
        elif node.op in FUNCTIONS:
            known = rules.function(node.op, args[0])
        elif node.op == "take":
            known = rules.take(args, node.data)
        elif node.op == "linear":
            known = sums.weighted_sum([node.data], args)
        elif node.op == "top":
            known = matrices.sums_of_largest(node, args[0])
        elif node.op in ("logdets", "inverse"):
            known = matrices.of_definite_matrix(node, self._is_definite(node.args[0]))
        else:
            known = conclude(False, rules.whole_line(node.size))
        # What depends on the target alone is some number, finite for the targets that the data hold.
        return known if node.varies else conclude(True, known.range, known.above, known.below, constant=True)

    def _is_definite(self, matrix: Node) -> bool:
        known = self.best(matrix)
        with suppress(GiveUp):
            if known.affine.all() and (coefficients := self.affine_map(matrix)) is not None:
                return matrices.stays_definite(sums.dense(coefficients), known.range, self.ranges[self.input])
        return False

    def _affine_map(self, node: Node) -> Any:
        """The sparse matrix `[A, b]` of a node that is `A x + b`."""
        total = self.expand(node)
        if set(total.terms) - {self.input}:
            return None
        slope = total.terms.get(self.input, scipy.sparse.csr_array((node.size, self.input.size)))
        return scipy.sparse.hstack([slope, scipy.sparse.csr_array(total.offset[:, None])], format="csr")

    def _scalar_piece(self, node: Node) -> tuple[Any, Piecewise] | None:
        """A node as `g(A x + b)`: the affine map, and `g`."""
        with suppress(GiveUp):
            if (found := self.pieces.of_one_affine(node)) and (
                matrix := self.affine_map(found[0])
            ) is not None:
                return matrix, found[1]
        return None

    def _add(self, node: Node, known: Facts, argument: str | Piece, premises: list[Node]) -> None:
        before, self._facts[node] = self._facts[node], rules.both(self._facts[node], known)
        if np.any((known.convex & ~before.convex) | (known.concave & ~before.concave)):
            self.arguments[node] = argument, premises

    def _by_identity(self, node: Node) -> None:
        if same := self.equal(node):
            self._add(node, self.facts(same), "it is the same as a simpler expression", [same])

    def _by_sum(self, node: Node) -> None:
        if (
            not (node.is_linear or self.equal(node) or node.op == "mul")
            or not self._facts[node].defined.all()
        ):
            return
        total = self.expand(node)
        if node not in total.terms:
            parts = [self.facts(term) for term in total.terms]
            known = sums.weighted_sum(list(total.terms.values()), parts, total.offset)
            self._add(node, known, "once its terms are collected, each is", list(total.terms))
        known = self._facts[node]
        lanes = np.flatnonzero(~(known.convex | known.concave))
        # Many lanes at once are for the elementwise methods; here each lane is a problem of its own.
        if (
            not len(lanes)
            or len(lanes) > _MOST_FORMS
            or (node.size > 1 and node.op in ELEMENTWISE and self.thorough and self._by_piece(node))
        ):
            return
        signs, argument = np.zeros(node.size), None
        for lane in lanes:
            combination = Combination(self, total, lane)
            if node in total.terms and not combination.quadratic:
                return
            self.budget.spend(20)
            for sign in (1, -1):
                if argument := combination.argument(sign):
                    signs[lane] = sign
                    break
            else:
                return
        settled = [term for term in total.terms if self.facts(term).settled]
        self._add(node, learn(known, convex=signs > 0, concave=signs < 0), str(argument), settled)

    def _by_root(self, node: Node) -> None:
        """A quadratic that is never negative is a squared norm, whatever its terms look like."""
        if (
            node.op != "pow"
            or node.size > _MOST_FORMS
            or np.all(node.args[1].data >= 1)
            and np.all(self.facts(node.args[0]).lo >= 0)
        ):
            return
        base = node.args[0]
        total = self.expand(base)
        if all(Combination(self, total, lane).is_sum_of_squares() for lane in range(base.size)):
            squared = learn(self.facts(base), bounds=rules.whole_line(base.size).at_least(0), alpha=0.5)
            known = rules.power(squared, self.facts(node.args[1]))
            self._add(node, known, "a positive semi-definite quadratic is the square of a norm", [])

    def _by_monomial(self, node: Node) -> None:
        """The exponential of a sum of logarithms is a product of powers."""
        if node.op != "exp" or not self._facts[node].defined.all():
            return
        terms = self.expand(node.args[0]).terms
        if not terms or any(term.op != "log" for term in terms):
            return
        entries = [matrix.tocoo() for matrix in terms.values()]
        factors = [rules.take([self.facts(t.args[0])], e.col) for t, e in zip(terms, entries, strict=True)]
        exponents = [rules.power_exponents(u, e.data) for u, e in zip(factors, entries, strict=True)]
        alphas, betas = (np.concatenate(column) for column in zip(*exponents, strict=True))
        rows = np.concatenate([e.row for e in entries])
        alpha, beta = (
            rules.product_exponent(alphas, rows, node.size),
            -rules.product_exponent(-betas, rows, node.size),
        )
        known = learn(self._facts[node], alpha=alpha, beta=beta)
        self._add(node, known, "it is a product of powers, like a geometric mean", [t.args[0] for t in terms])

    def _by_piece(self, node: Node) -> bool:
        if not self.thorough or node.op not in ELEMENTWISE or node.op == "step" or node in self._tried:
            return False
        self._tried.add(node)
        spread = self.graph.spread(node)
        if spread is not node:
            # Its rules may be asked for, but it is not to be examined a second time.
            self._tried.add(spread)
        if (piece := self.pieces.analyse(node)) is None:
            return False
        line = rules.whole_line(node.size)
        bounds = Interval(np.where(1 in piece.keeps, 0.0, line.lo), np.where(-1 in piece.keeps, 0.0, line.hi))
        self._add(
            node,
            conclude(True, bounds, convex=1 in piece.bends, concave=-1 in piece.bends),
            piece,
            piece.leaves,
        )
        return bool(piece.bends)

"""Sums that are convex although some of their terms are not."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering.graph import ELEMENTWISE, Node, below
from jaxreg.convexity.proof.pieces import MOST_VARIABLES, frontiers
from jaxreg.convexity.proof.prover import Prover
from jaxreg.convexity.proof.quadratics import Form, Products, factors
from jaxreg.convexity.proof.sums import Sum

_MOST_CURVED_TERMS, _MOST_SCALAR_TERMS = 12, 64
Weights = dict[Node, np.ndarray]


class Combination:
    """One lane of a `Sum`: a weight for each lane of each term."""

    def __init__(self, prover: Prover, weights: Weights, offset: float) -> None:
        self.prover, self.offset = prover, offset
        self.weights = {term: row for term, row in weights.items() if row.any()}
        self.curved = [
            term for term in self.weights if not prover.facts(term).affine[self.weights[term] != 0].all()
        ]
        self.quadratic = {term: products for term in self.curved if (products := self._products(term))}

    @classmethod
    def of(cls, prover: Prover, total: Sum, lane: int = 0) -> "Combination":
        weights = {term: matrix[[lane]].toarray()[0] for term, matrix in total.terms.items()}
        return cls(prover, weights, total.offset[lane])

    def without(self, used: Weights) -> "Combination":
        """What is left when these weights are taken away."""
        left = dict(self.weights)
        for term, row in used.items():
            rest = left.get(term, 0) - row
            left[term] = np.where(np.abs(rest) > 8 * EPS * np.abs(row), rest, 0.0)
        return Combination(self.prover, left, self.offset)

    @cached_property
    def quadratic_form(self) -> Form:
        return self.form(self.quadratic.values())

    def wrong(self, sign: int, terms: list[Node]) -> list[Node]:
        """The terms that are not convex (1) or concave (-1) by themselves."""

        def fits(term: Node) -> bool:
            known, weights = self.prover.facts(term), sign * self.weights[term]
            return bool(np.all(((weights <= 0) | known.convex) & ((weights >= 0) | known.concave)))

        return [term for term in terms if not fits(term)]

    def argument(self, sign: int) -> str | None:
        """Why the sum is convex (1) or concave (-1), if that can be shown."""
        word = "positive" if sign > 0 else "negative"
        if not self.wrong(sign, self.curved):
            return "each term, with its sign, is {shape}"
        others = [term for term in self.curved if term not in self.quadratic]
        has_form = bool(self.quadratic) and self.quadratic_form.is_semidefinite(sign)
        if has_form and not self.wrong(sign, others):
            where = " along the equality constraints" if self.prover.feasible.normals.size else ""
            rest = ", and each other term, with its sign, is {shape}" if others else ""
            return f"the quadratic terms make a form that is {word} semi-definite{where}{rest}"
        if not self.prover.thorough:
            return None
        for terms in ([others] if has_form else []) + [self.curved]:
            if all(self._bends_together(group, sign) for group in self._groups(terms)):
                return f"terms in the same variables, taken together, have {word} semi-definite Hessians"
        if self.prover.input.size <= MOST_VARIABLES and self._bends_together(self.curved, sign, unroll=True):
            return f"its Hessian is {word} semi-definite throughout"
        floor = self.curvature_floor(sign)
        if floor is not None and self.form(floor).is_semidefinite():
            return f"bounds on its terms' second derivatives add up to a {word} semi-definite matrix"
        return None

    def is_sum_of_squares(self) -> bool:
        """Whether it is a quadratic that is never negative, and so the square of a norm."""
        variable = self.prover.input
        if not self.quadratic or set(self.weights) - {variable} != set(self.quadratic):
            return False
        linear = np.append(self.weights.get(variable, np.zeros(variable.size)), self.offset)
        one = np.arange(variable.size + 1) == variable.size
        rest = Products(np.ones(1), *(scipy.sparse.csr_array(row[None] * 1.0) for row in (linear, one)))
        return Form([*self.quadratic.values(), rest]).is_semidefinite()

    def curvature_floor(self, sign: int) -> list[Products] | None:
        """A quadratic whose Hessian is nowhere above that of `sign` times the sum."""
        floor = [Products(sign * p.weights, p.left, p.right) for p in self.quadratic.values()]
        others = [term for term in self.curved if term not in self.quadratic]
        for term in others:
            bound = self._floor_of(term, sign) if len(others) <= _MOST_CURVED_TERMS else None
            if bound is not None:
                floor.append(bound)
            elif self.wrong(sign, [term]):
                return None
        return floor

    def _floor_of(self, term: Node, sign: int) -> Products | None:
        weights = sign * self.weights[term]
        if (scalar := self.prover.scalar_piece(term)) is None:
            return None
        matrix, function = scalar
        least = np.zeros(len(weights))
        for side in (1, -1):
            if np.any(side * weights > 0):
                try:
                    least[side * weights > 0] = function.least_curvature(side)
                except GiveUp:
                    return None
        return Products(np.abs(weights) * least / 2, matrix, matrix) if np.isfinite(least).all() else None

    def form(self, parts: Iterable[Products]) -> Form:
        """The purely quadratic part: each affine map's last column holds its constants."""
        self.prover.budget.spend(50)
        size = self.prover.input.size
        nothing = scipy.sparse.csr_array((1, size))
        trimmed = [Products(np.zeros(1), nothing, nothing)]
        for part in parts:
            left = part.left[:, :size]
            trimmed.append(
                Products(part.weights, left, left if part.right is part.left else part.right[:, :size])
            )
        return Form(trimmed, self.prover.feasible)

    def _products(self, term: Node) -> Products | None:
        pair = factors(term)
        if pair is None or not all(self.prover.facts(factor).affine.all() for factor in pair):
            return None
        left, right = map(self.prover.affine_map, pair)
        return None if left is None or right is None else Products(self.weights[term], left, right)

    def _groups(self, terms: list[Node]) -> list[list[Node]]:
        """Terms that share a variable, directly or through other terms."""
        groups: list[tuple[set[Node], list[Node]]] = []
        for term in terms:
            leaves = set([[term], *frontiers(self.prover.graph.spread(term))][-1])
            touching = [group for group in groups if group[0] & leaves]
            groups = [group for group in groups if not group[0] & leaves]
            groups.append(
                (leaves.union(*(g[0] for g in touching)), [*(t for g in touching for t in g[1]), term])
            )
        return [members for _, members in groups]

    def _bends_together(self, terms: list[Node], sign: int, unroll: bool = False) -> bool:
        wrong, graph = self.wrong(sign, terms), self.prover.graph
        if not wrong:
            return True
        smooth = [
            t
            for t in terms
            if t in wrong or not any(n.op in ("abs", "max", "step", "top") for n in below([t]))
        ]
        for chosen in dict.fromkeys(map(tuple, (wrong, smooth, terms))):
            parts = [graph.mul(graph.const(self.weights[term]), term) for term in chosen]
            if unroll:
                parts = list(self._scalars(chosen))
            elif len(chosen) == 1:
                continue
            whole = parts[0]
            for part in parts[1:]:
                whole = graph.add(whole, part)
            piece = self.prover.pieces.analyse(whole) if len(parts) <= _MOST_SCALAR_TERMS else None
            if piece and sign in piece.bends:
                return True
        return False

    def _scalars(self, terms: tuple[Node, ...]) -> Iterator[Node]:
        lanes = [(term, lane) for term in terms for lane in np.flatnonzero(self.weights[term]).tolist()]
        for term, lane in lanes[: _MOST_SCALAR_TERMS + 1]:
            yield self.prover.graph.mul(self.weights[term][lane], self._unrolled(term, lane))

    def _unrolled(self, node: Node, lane: int) -> Node:
        """One lane as an elementwise expression in single entries of the input, where that is short."""
        graph = self.prover.graph
        self.prover.pieces.budget.spend(1)
        if node.op == "take":
            starts = np.cumsum([0, *(part.size for part in node.args)])
            owner = np.searchsorted(starts, node.data[lane], side="right") - 1
            return self._unrolled(node.args[owner], node.data[lane] - starts[owner])
        if node.op in ELEMENTWISE:
            return graph.rebuilt(node, [self._unrolled(arg, lane) for arg in node.args])
        if node.op != "linear" or node.data[[lane]].nnz > _MOST_SCALAR_TERMS:
            return graph.take([node], [lane])
        row, result = node.data[[lane]], graph.const(0.0)
        for weight, column in zip(row.data, row.indices, strict=True):
            result = graph.add(result, graph.mul(weight, self._unrolled(node.args[0], column)))
        return result

"""The methods that are tried, in turn, on a node that its own rule leaves unsettled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.proof import facts as rules
from jaxreg.convexity.proof.combinations import Combination
from jaxreg.convexity.proof.facts import Facts, conclude, learn, whole_line
from jaxreg.convexity.proof.graph import ELEMENTWISE, Node, below
from jaxreg.convexity.proof.pieces import Piece
from jaxreg.convexity.proof.sums import weighted_sum

if TYPE_CHECKING:
    from jaxreg.convexity.proof.prover import Prover

_MOST_FORMS = 400


@dataclass(frozen=True)
class Finding:
    """New facts, the reason for them, and the nodes that they rest on."""

    facts: Facts
    reason: str | Piece
    premises: list[Node]


def methods(node: Node, is_goal: bool) -> list[Callable[["Prover", Node], Finding | None]]:
    """An identity can add to the facts of a settled node too, so it always comes first."""
    if node.is_linear:
        return [by_identity, by_collecting, by_derivatives, by_combining]
    special = {
        "mul": [by_combining, by_perspective],
        "pow": [by_root, by_magnitude],
        "exp": [by_monomial],
        "log": [by_normal_tail],
    }
    # Combining can unroll the whole function into single variables, which is worth doing only once.
    last = [by_combining] if is_goal and node.op != "mul" else []
    return [by_identity, by_collecting, *special.get(node.op, []), by_derivatives, *last]


def by_identity(prover: "Prover", node: Node) -> Finding | None:
    same = prover.equal(node)
    return Finding(prover.facts(same), "it equals a simpler expression that is", [same]) if same else None


def by_collecting(prover: "Prover", node: Node) -> Finding | None:
    """Terms may cancel, as the maximum in a stable log-sum-exp does."""
    if not (node.is_linear or prover.equal(node)) or not prover.facts(node).defined.all():
        return None
    total = prover.expand(node)
    known = weighted_sum(
        list(total.terms.values()), [prover.facts(term) for term in total.terms], total.offset
    )
    return Finding(known, "when like terms are collected, each of them is", list(total.terms))


def by_combining(prover: "Prover", node: Node) -> Finding | None:
    """Each lane of a sum is a problem of its own."""
    known = prover.facts(node)
    lanes = np.flatnonzero(~(known.convex | known.concave)).tolist()
    if len(lanes) > _MOST_FORMS or not known.defined.all():
        return None
    total, signs, reason = prover.expand(node), np.zeros(node.size), ""
    for lane in lanes:
        prover.budget.spend(20)
        combination = Combination(prover, total, lane)
        if node in total.terms and not (combination.quadratic or node is prover.goal):
            return None
        arguments = ((sign, why) for sign in (1, -1) if (why := combination.argument(sign)))
        signs[lane], reason = next(arguments, (0, ""))
        if not reason:
            return None
    premises = [term for term in total.terms if prover.facts(term).settled]
    return Finding(learn(known, convex=signs > 0, concave=signs < 0), reason, premises)


def by_root(prover: "Prover", node: Node) -> Finding | None:
    """A quadratic that is never negative is a squared norm, whatever its terms look like."""
    base, exponent = node.args
    if node.size > _MOST_FORMS:
        return None
    total = prover.expand(base)
    if not all(Combination(prover, total, lane).is_sum_of_squares() for lane in range(base.size)):
        return None
    square = learn(prover.facts(base), bounds=whole_line(base.size).at_least(0), alpha=0.5)
    reason = "a positive semi-definite quadratic is the square of a norm"
    return Finding(rules.power(square, prover.facts(exponent)), reason, [])


def by_magnitude(prover: "Prover", node: Node) -> Finding | None:
    """An even power sees only its base's size, which may be convex when the base is not: `x - clip(x)`."""
    base, exponent = node.args
    if not prover.thorough or prover.facts(base).settled or np.any(exponent.data % 2 != 0):
        return None
    if not any(part.op in ("abs", "max", "step") for part in below([base])):
        return None
    size = prover.graph.apply("abs", base)
    known = rules.power(prover.best(size), prover.facts(exponent))
    return Finding(known, "it is a power of a convex function that is never negative", [size])


def by_normal_tail(prover: "Prover", node: Node) -> Finding | None:
    """However `c (1 + erf(k t))` is spelled, its logarithm is concave, as intervals cannot show far out."""
    (inner,) = node.args
    if not prover.thorough or not any(part.op == "erf" for part in below([inner])):
        return None
    if (scalar := prover.pieces.of_one_affine(inner)) is None or not scalar[1].is_normal_tail():
        return None
    known = conclude(True, whole_line(node.size), concave=True)
    return Finding(known, "it is the logarithm of a normal tail probability", [])


def by_monomial(prover: "Prover", node: Node) -> Finding | None:
    """The exponential of a sum of logarithms is a product of powers."""
    terms = prover.expand(node.args[0]).terms
    if not terms or any(term.op != "log" for term in terms):
        return None
    bases, entries = [term.args[0] for term in terms], [matrix.tocoo() for matrix in terms.values()]
    factors = [
        (rules.take([prover.facts(u)], entry.col), entry.data)
        for u, entry in zip(bases, entries, strict=True)
    ]
    alphas, betas = np.hstack([rules.power_exponents(*factor) for factor in factors])
    alpha, beta = rules.product_exponents(alphas, betas, np.concatenate([e.row for e in entries]), node.size)
    known = learn(prover.facts(node), alpha=alpha, beta=beta)
    return Finding(known, "it is a product of powers, like a geometric mean", bases)


def by_perspective(prover: "Prover", node: Node) -> Finding | None:
    """`t g(u / t)` bends as `g` does, for affine `u` and a positive affine number `t`."""
    for scale, inner in (node.args, node.args[::-1]):
        if ratios := _ratios(prover, scale, inner):
            # With the input marked undefined, any use of it outside the ratios stops the proof.
            given = {prover.input: conclude(False, whole_line(prover.input.size))}
            given |= {ratio: _as_variable(prover.facts(ratio)) for ratio in ratios}
            of_ratios = prover.supposing(given).best(inner)
            known = conclude(
                of_ratios.defined, whole_line(node.size), convex=of_ratios.convex, concave=of_ratios.concave
            )
            return Finding(known, "it is the perspective t g(u / t) of a function g that is", [])
    return None


def _as_variable(known: Facts) -> Facts:
    return conclude(known.defined, known.range, known.above, known.below, convex=True, concave=True)


def _ratios(prover: "Prover", scale: Node, inner: Node) -> list[Node]:
    """The outermost nodes in `inner` that are an affine node divided by `scale`."""
    known = prover.facts(scale)
    if not np.all(known.affine & known.positive) or (matrix := prover.affine_map(scale)) is None:
        return []

    def is_scale(node: Node) -> bool:
        other = prover.affine_map(node) if prover.facts(node).affine.all() else None
        return other is not None and not (other != matrix[np.zeros(node.size, dtype=int)]).nnz

    def is_reciprocal(node: Node) -> bool:
        return node.op == "pow" and bool(np.all(node.args[1].data == -1)) and is_scale(node.args[0])

    def is_ratio(node: Node) -> bool:
        pairs = (node.args, node.args[::-1]) if node.op == "mul" else ()
        return is_reciprocal(node) or any(is_reciprocal(v) and prover.facts(u).affine.all() for u, v in pairs)

    return list(filter(is_ratio, below([inner], lambda node: not is_ratio(node)))) if is_scale(scale) else []


def by_derivatives(prover: "Prover", node: Node) -> Finding | None:
    if not prover.thorough or node.op not in ELEMENTWISE or node.op == "step":
        return None
    if (piece := prover.pieces.analyse(node)) is None:
        return None
    line = whole_line(node.size)
    bounds = Interval(np.where(1 in piece.keeps, 0.0, line.lo), np.where(-1 in piece.keeps, 0.0, line.hi))
    return Finding(
        conclude(True, bounds, convex=1 in piece.bends, concave=-1 in piece.bends), piece, piece.leaves
    )

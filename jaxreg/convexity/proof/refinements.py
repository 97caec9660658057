"""The methods that are tried, in turn, on a node that its own rule leaves unsettled."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import DEAD_ENDS
from jaxreg.convexity.lowering.graph import ELEMENTWISE, OF_DEFINITE_MATRICES, Node, below
from jaxreg.convexity.proof import facts as rules
from jaxreg.convexity.proof import groups, ranges
from jaxreg.convexity.proof.combinations import Combination
from jaxreg.convexity.proof.densities import by_log_concave_density
from jaxreg.convexity.proof.facts import Facts, conclude, learn, whole_line
from jaxreg.convexity.proof.prover import Finding, Method, Prover
from jaxreg.convexity.proof.sums import weighted_sum
from jaxreg.convexity.proof.symmetry import by_symmetry

_MOST_FORMS = 400


def methods(prover: Prover, node: Node) -> Iterator[Method]:
    """The first few can narrow the range of a settled node too. The others are tried until it is settled."""
    yield by_identity
    if prover.thorough and node.op == "add" and prover.facts(node).settled:
        yield by_collecting
    yield by_constraints
    special: dict[str, list[Method]] = {
        "mul": [by_combining, by_perspective],
        "pow": [by_root, by_magnitude],
        "exp": [by_monomial],
        "log": [by_log_concave_density],
    }
    own = [] if node.is_linear else special.get(node.op, [])
    # Combining can unroll the whole function into single variables, which is worth doing only for the goal.
    last = [by_combining] if node.is_linear or (node is prover.goal and node.op != "mul") else []
    for method in (by_collecting, by_symmetry, *own, by_derivatives, *last):
        if not prover.facts(node).settled:
            yield method


def by_identity(prover: Prover, node: Node) -> Finding | None:
    same = prover.equal(node)
    if same is None:
        return None
    reason = (
        "they are differences of the sums of the k largest"
        if node.op == "spectrum"
        else "on this domain it equals {0}"
    )
    return Finding(prover.best(same), reason, [same])


def by_constraints(prover: Prover, node: Node) -> Finding | None:
    """The range of an affine function, which the constraints may narrow."""
    if prover.feasible.is_box or not prover.facts(node).affine.all():
        return None
    if (coefficients := prover.affine_map(node)) is None:
        return None
    known = ranges.of_affine(prover.feasible, coefficients, prover.budget, prover.thorough)
    return Finding(
        known, "that follows from the constraints, except on their boundary", [], is_about_sign=True
    )


def by_collecting(prover: Prover, node: Node) -> Finding | None:
    """Terms may cancel, as the maximum in a stable log-sum-exp does."""
    if not (node.is_linear or prover.equal(node)) or not prover.facts(node).defined.all():
        return None
    total = prover.expand(node)
    known = weighted_sum(
        list(total.terms.values()), [prover.facts(term) for term in total.terms], total.offset
    )
    return Finding(known, "when like terms are collected, each, with its sign, is {shape}", list(total.terms))


def by_combining(prover: Prover, node: Node) -> Finding | None:
    """Each lane of a sum is a problem of its own."""
    known = prover.facts(node)
    lanes = np.flatnonzero(~(known.convex | known.concave)).tolist()
    if len(lanes) > _MOST_FORMS or not known.defined.all():
        return None
    total, signs, reason = prover.expand(node), np.zeros(node.size), ""
    for lane in lanes:
        prover.budget.spend(20)
        combination = Combination.of(prover, total, lane)
        # A product alone is a sum of one term, which is worth a look as a quadratic or a matrix fraction.
        is_fraction = not prover.graph.ops.isdisjoint(("solve", "whiten"))
        if node in total.terms and not (combination.quadratic or is_fraction or node is prover.goal):
            return None
        arguments = ((sign, why) for sign in (1, -1) if (why := _argument(combination, sign)))
        signs[lane], reason = next(arguments, (0, ""))
        if not reason:
            return None
    # A term that a theorem covers needs no steps, but the matrix in it must be definite.
    premises = [term for term in total.terms if prover.facts(term).settled]
    premises += [part for part in below(total.terms) if part.op in OF_DEFINITE_MATRICES]
    return Finding(learn(known, convex=signs > 0, concave=signs < 0), reason, premises)


def _argument(total: Combination, sign: int) -> str | None:
    """Why a sum is convex (1) or concave (-1), once the terms that theorems cover are set aside."""
    reasons, rest = [], total
    for rule in groups.RULES:
        with suppress(*DEAD_ENDS):
            for group in list(rule(rest, sign)) if rest.wrong(sign, rest.curved) else ():
                reasons.append(group.reason)
                rest = rest.without(group.weights)
    if not reasons or (last := rest.argument(sign)) is None:
        return total.argument(sign)
    return "; ".join(dict.fromkeys(reasons)) + (f"; and of the rest, {last}" if rest.curved else "")


def by_root(prover: Prover, node: Node) -> Finding | None:
    """A quadratic that is never negative is a squared norm, whatever its terms look like."""
    base, exponent = node.args
    if node.size > _MOST_FORMS:
        return None
    total = prover.expand(base)
    if not all(Combination.of(prover, total, lane).is_sum_of_squares() for lane in range(base.size)):
        return None
    square = learn(prover.facts(base), bounds=whole_line(base.size).at_least(0), alpha=0.5)
    reason = "a quadratic that is never negative is the squared norm of an affine function"
    return Finding(rules.power(square, prover.facts(exponent)), reason, [])


def by_magnitude(prover: Prover, node: Node) -> Finding | None:
    """An even power sees only its base's size, which may be convex when the base is not: `x - clip(x)`."""
    base, exponent = node.args
    if not prover.thorough or np.any(exponent.data % 2 != 0):
        return None
    if not any(part.op in ("abs", "max", "step") for part in below([base])):
        return None
    size = prover.graph.apply("abs", base)
    known = rules.power(prover.best(size), prover.facts(exponent))
    return Finding(known, "it is a power of {0}", [size])


def by_monomial(prover: Prover, node: Node) -> Finding | None:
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
    return Finding(
        known,
        "it is a product of powers, for which Hölder's inequality gives that, as for a geometric mean",
        bases,
    )


def by_perspective(prover: Prover, node: Node) -> Finding | None:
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
            return Finding(
                known, "it is the perspective t g(u / t) of a {shape} function g, with u and t > 0 affine", []
            )
    return None


def _as_variable(known: Facts) -> Facts:
    return conclude(known.defined, known.range, known.above, known.below, convex=True, concave=True)


def _ratios(prover: Prover, scale: Node, inner: Node) -> list[Node]:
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


def by_derivatives(prover: Prover, node: Node) -> Finding | None:
    if not prover.thorough or node.op not in ELEMENTWISE or node.op == "step":
        return None
    if (piece := prover.pieces.analyse(node)) is None:
        return None
    line = whole_line(node.size)
    bounds = Interval(np.where(1 in piece.keeps, 0.0, line.lo), np.where(-1 in piece.keeps, 0.0, line.hi))
    return Finding(
        conclude(True, bounds, convex=1 in piece.bends, concave=-1 in piece.bends), piece, piece.leaves
    )

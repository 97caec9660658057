"""Squared lengths of vectors that are not affine, such as the step from a point to its projection."""

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.lowering.graph import ELEMENTWISE, Node, below
from jaxreg.convexity.proof.prover import Prover
from jaxreg.convexity.proof.sums import Sum

_ROUNDING = 8 * EPS


def squared_length(prover: Prover, node: Node) -> Node | None:
    """A sum of squares that are not convex one by one, as a function of fewer quantities."""
    vector = _squared(node.args[0])
    is_plain_sum = node.size == 1 and node.data.nnz == node.args[0].size and np.all(node.data.data == 1)
    if vector is None or not is_plain_sum or prover.facts(node.args[0]).settled:
        return None
    return _of_a_multiple(prover, node, vector) or _along_one_direction(prover, node, vector)


def _along_one_direction(prover: Prover, node: Node, vector: Node) -> Node | None:
    """Pythagoras: if `v` is affine but for `t(l) d`, split it across and along `d`.

    The part along `d` is then a function of the number `l` alone, if its affine part is.
    """
    graph, total = prover.graph, prover.expand(vector)
    curved = [term for term in total.terms if term is not prover.input]
    if len(curved) != 1 or curved[0].size != 1 or not prover.facts(vector).defined.all():
        return None
    scalar, affine = prover.pieces.of_one_affine(curved[0]), total.affine_part(prover.input).toarray()
    if scalar is None or (level := prover.affine_map(scalar[0])) is None:
        return None
    if not total.affine_part(prover.input).count_nonzero():
        return None
    direction, level = total.terms[curved[0]].toarray()[:, 0], level.toarray()[0]
    square = direction @ direction
    along = direction @ affine / square
    ratio = along[:-1] @ level[:-1] / (level[:-1] @ level[:-1])
    if not np.all(
        np.abs(along - ratio * level)[:-1] <= _ROUNDING * (np.abs(direction) @ np.abs(affine))[:-1] / square
    ):
        return None
    # A ratio within rounding of 1 in size is that, or a flat stretch would get a slope.
    ratio = np.sign(ratio) if abs(abs(ratio) - 1) <= _ROUNDING else ratio
    shift = along[-1] - ratio * level[-1]
    shift = 0.0 if abs(shift) <= _ROUNDING * abs(along[-1]) else shift
    rest = affine - np.outer(direction, along)
    across = graph.add(graph.linear(rest[:, :-1], prover.input), graph.const(rest[:, -1]))
    excess = graph.add(graph.add(graph.mul(ratio, scalar[0]), shift), curved[0])
    squares = graph.linear(node.data, graph.apply("pow", across, 2))
    return graph.add(squares, graph.mul(square, graph.apply("pow", excess, 2)))


def _of_a_multiple(prover: Prover, node: Node, vector: Node) -> Node | None:
    """`sum((s u)^2) = (|s| norm(u))^2` for a number `s` and an affine `u`. `s` may depend on the norm."""
    graph = prover.graph
    for u in filter(None, map(_squared, below([vector]))):
        is_candidate = (
            u.size == vector.size and prover.facts(u).affine.all() and prover.affine_map(u) is not None
        )
        if is_candidate and (multiple := _multiple(prover, vector, u)):
            norm = graph.apply("pow", graph.linear(node.data, graph.apply("pow", u, 2)), 0.5)
            return graph.apply("pow", graph.mul(graph.apply("abs", multiple), norm), 2)
    return None


def _squared(node: Node) -> Node | None:
    return node.args[0] if node.op == "pow" and np.all(node.args[1].data == 2) else None


def _multiple(prover: Prover, node: Node, u: Node) -> Node | None:
    """The number `s` for which `node = s u`."""
    graph, total = prover.graph, prover.expand(node)
    parts = [part for part in below([node], lambda part: part.is_linear) if not part.is_linear]
    if not all(part in total.terms or prover.facts(part).defined.all() for part in parts):
        return None
    if (ratio := _ratio(prover, total, u)) is None:
        return None
    result = graph.const(ratio)
    for term, weights in total.terms.items():
        if term is prover.input:
            continue
        weight = weights.data[0]
        if term.size != u.size or (weights != weight * scipy.sparse.eye_array(u.size)).nnz:
            return None
        if (multiple := _multiple_of_term(prover, term, u)) is None:
            return None
        result = graph.add(result, graph.mul(weight, multiple))
    return result


def _multiple_of_term(prover: Prover, term: Node, u: Node) -> Node | None:
    """A product with a number, or a choice by one truth value, of other multiples."""
    orders = {"mul": [term.args, term.args[::-1]], "select": [term.args]}.get(term.op, [])
    for number, *vectors in orders:
        if _is_one_number(number):
            multiples = [found for vector in vectors if (found := _multiple(prover, vector, u))]
            if len(multiples) == len(vectors):
                return prover.graph.apply(term.op, prover.graph.take([number], [0]), *multiples)
    return None


def _ratio(prover: Prover, total: Sum, u: Node) -> float | None:
    """That of the affine part of a sum to `u`."""
    own, other = total.affine_part(prover.input), prover.affine_map(u)
    ratio = own.multiply(other).sum() / other.multiply(other).sum()
    is_multiple = np.isfinite(ratio) and not (abs(own - ratio * other) > _ROUNDING * abs(own)).nnz
    return float(ratio) if is_multiple else None


def _is_one_number(node: Node) -> bool:
    """Whether all its lanes are plainly the same."""
    parts = below([node], lambda part: part.op in ELEMENTWISE)
    sources = [part for part in parts if part.op not in ELEMENTWISE]
    return all(part.op in ("const", "take") and np.all(part.data == part.data[0]) for part in sources)

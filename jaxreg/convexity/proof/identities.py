"""Other ways to write a node, which hold because of what is known about its arguments."""

from collections.abc import Callable

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.lowering.graph import Node, below, constant_lanes, rows_matrix
from jaxreg.convexity.proof import radial
from jaxreg.convexity.proof.facts import conclude
from jaxreg.convexity.proof.prover import Prover


def equal_node(prover: Prover, node: Node) -> Node | None:
    """A plainer node with the same values, if there is one."""
    if not node.varies or node.op not in _IDENTITIES:
        return None
    # A branch that is not taken need not be defined, and `radial` looks into branches.
    if node.op not in ("select", "linear", "pow") and not all(
        prover.facts(u).defined.all() for u in node.args
    ):
        return None
    return _IDENTITIES[node.op](prover, node)


def guarded_branch(node: Node) -> Node | None:
    """One branch of a `where`, if the other is a guard: infinite, or NaN."""
    for branch, other in (node.args[1:], node.args[:0:-1]):
        if np.isinf(constant_lanes(other)).any() or (other.is_const and np.isnan(other.data).any()):
            return branch
    return None


def _select(prover: Prover, node: Node) -> Node | None:
    """The one branch that is taken. A face on which a guard is taken is no part of the domain."""
    which, branch = prover.facts(node.args[0]), guarded_branch(node)
    others = [arg for arg in node.args[1:] if arg is not branch]
    if branch and all(other.is_const and not np.isfinite(other.data).any() for other in others):
        inside = {}
        for step in (part for part in below(node.args[:1]) if part.op == "step"):
            u = prover.facts(step.args[0])
            inside[step] = conclude(u.defined, Interval(1.0 * u.positive, 1.0 * (u.hi > 0)))
        inner = prover.supposing(inside).facts(node.args[0])
        if np.all(inner.lo > 0 if branch is node.args[1] else inner.hi < 1):
            return branch
    return node.args[1] if np.all(which.lo > 0) else node.args[2] if np.all(which.hi < 1) else None


def _absolute(prover: Prover, node: Node) -> Node | None:
    u = prover.facts(node.args[0])
    return (
        node.args[0] if np.all(u.lo >= 0) else prover.graph.neg(node.args[0]) if np.all(u.hi <= 0) else None
    )


def _maximum(prover: Prover, node: Node) -> Node | None:
    u, v = map(prover.facts, node.args)
    return node.args[0] if np.all(u.lo >= v.hi) else node.args[1] if np.all(v.lo >= u.hi) else None


def _power(prover: Prover, node: Node) -> Node | None:
    graph, (base, exponent) = prover.graph, node.args
    if base.op == "linear" and (same := prover.equal(base)):
        return graph.apply("pow", same, exponent)
    if not prover.facts(base).defined.all():
        return None
    if base.op == "abs" and np.all(exponent.data % 2 == 0):
        return graph.apply("pow", base.args[0], exponent)
    if base.op == "pow" and np.all(prover.facts(base.args[0]).lo >= 0):
        return graph.apply("pow", base.args[0], graph.mul(base.args[1], exponent))
    return None


def _spectrum(prover: Prover, node: Node) -> Node:
    """Sorted values are the differences of their running sums, which are convex."""
    lanes = np.arange(node.size)[:, None]
    is_later = lanes % node.data[2] > 0
    weights = np.hstack([np.ones(lanes.shape), -1.0 * is_later])
    columns = np.hstack([lanes, lanes - is_later])
    sums = prover.graph.node("top", node.args, node.size, node.data)
    return prover.graph.linear(rows_matrix(weights, columns, node.size), sums)


def _logarithm(prover: Prover, whole: Node) -> Node | None:
    graph, (node,) = prover.graph, whole.args
    if not prover.facts(node).positive.all():
        return None

    def log(u: Node) -> Node:
        return graph.apply("log", u)

    if same := prover.equal(node):
        return log(same)
    if node.op == "exp":
        return node.args[0]
    positive = [prover.facts(arg).positive.all() for arg in node.args]
    if node.op == "mul" and all(positive):
        return graph.add(*map(log, node.args))
    if node.op == "pow" and positive[0]:
        return graph.mul(node.args[1], log(node.args[0]))
    if node.op == "take" and positive == [True] and node.args[0].op != "input":
        return graph.take([log(node.args[0])], node.data)
    if node.is_linear and np.any(prover.facts(node).alpha > 0):
        return _without_shift(prover, node)
    return None


def _collected(prover: Prover, node: Node) -> Node:
    graph, total = prover.graph, prover.expand(node)
    result = graph.const(total.offset)
    for term, weights in total.terms.items():
        result = graph.add(result, graph.linear(weights, term))
    return result


def _without_shift(prover: Prover, node: Node) -> Node | None:
    """`log(sum(exp(a)))` is `log(sum(exp(a + s))) - s` for any `s`: choose one that undoes a max."""
    graph, total = prover.graph, prover.expand(node)
    if total.offset.any() or not total.terms or any(term.op != "exp" for term in total.terms):
        return None
    first = min(total.terms, key=lambda term: term.index)
    rows = total.terms[first]
    if not np.diff(rows.indptr).all():
        return None
    shift = graph.const(np.zeros(node.size))
    for part, weights in prover.expand(first.args[0]).terms.items():
        if part.op in ("top", "max") and np.all(weights.data < 0):
            shift = graph.add(shift, graph.linear(-weights[rows.indices[rows.indptr[:-1]]], part))
    if shift.is_const:
        return None
    result = graph.const(np.zeros(node.size))
    for term, weights in total.terms.items():
        owners = np.repeat(np.arange(node.size), np.diff(weights.indptr))
        exponent = graph.add(graph.take(term.args, weights.indices), graph.take([shift], owners))
        exponent = _collected(prover, exponent)
        gather = rows_matrix(weights.data[:, None], owners[:, None], node.size).T
        result = graph.add(result, graph.linear(gather, graph.apply("exp", exponent)))
    return graph.sub(graph.apply("log", result), shift)


_IDENTITIES: dict[str, Callable[[Prover, Node], Node | None]] = {
    "select": _select,
    "abs": _absolute,
    "max": _maximum,
    "pow": _power,
    "log": _logarithm,
    "spectrum": _spectrum,
    "linear": radial.squared_length,
}

"""Other ways to write a node, which hold because of what is known about its arguments."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.convexity.proof.graph import Node, rows_matrix

if TYPE_CHECKING:
    from jaxreg.convexity.proof.prover import Prover


def equal_node(prover: "Prover", node: Node) -> Node | None:
    """A plainer node with the same values, if there is one."""
    if not node.varies or node.op not in ("select", "abs", "max", "pow", "log"):
        return None
    graph, known = prover.graph, [prover.facts(arg) for arg in node.args]
    u, first = known[0], node.args[0]
    if node.op == "select":
        return node.args[1] if np.all(u.lo > 0) else node.args[2] if np.all(u.hi < 1) else None
    if not all(arg.defined.all() for arg in known):
        return None
    if node.op == "abs":
        return first if np.all(u.lo >= 0) else graph.neg(first) if np.all(u.hi <= 0) else None
    if node.op == "max":
        return first if np.all(u.lo >= known[1].hi) else node.args[1] if np.all(known[1].lo >= u.hi) else None
    if node.op == "log":
        return _logarithm(prover, first) if u.positive.all() else None
    if first.op == "abs" and np.all(node.args[1].data % 2 == 0):
        return graph.apply("pow", first.args[0], node.args[1])
    if first.op == "pow" and np.all(prover.facts(first.args[0]).lo >= 0):
        return graph.apply("pow", first.args[0], graph.mul(first.args[1], node.args[1]))
    return None


def _logarithm(prover: "Prover", node: Node) -> Node | None:
    graph = prover.graph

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


def _collected(prover: "Prover", node: Node) -> Node:
    graph, total = prover.graph, prover.expand(node)
    result = graph.const(total.offset)
    for term, weights in total.terms.items():
        result = graph.add(result, graph.linear(weights, term))
    return result


def _without_shift(prover: "Prover", node: Node) -> Node | None:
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

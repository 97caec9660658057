"""A proof, or the place where it stopped, in words."""

from collections.abc import Iterator

import numpy as np

from jaxreg.convexity.lowering.graph import OF_DEFINITE_MATRICES, Node, below, source_of
from jaxreg.convexity.lowering.notation import Term, number, operation
from jaxreg.convexity.proof.facts import Facts
from jaxreg.convexity.proof.pieces import Piece
from jaxreg.convexity.proof.prover import Prover
from jaxreg.convexity.proof.writer import Writer

_OF_DEFINITE = {
    "pivots": " Its pivots, whose product is its determinant, are Schur complements and so concave.",
    "inverse": " Each diagonal entry of its inverse is 1 over a concave Schur complement, and so convex.",
}
# Why a power of a node is convex or concave, by the node's operation.
_WHY_GRADED = {
    "mul": "by Hölder's inequality",
    "exp": "by the form of its exponent",
    "max": "as a maximum of such functions",
    "top": "as a maximum of such functions",
}
_OF_SPECTRA = {
    "sorted": "The sum of the k largest of some convex functions is convex, as a maximum of their sums.",
    "eigvalsh": (
        "The sum of the k largest eigenvalues of an affine matrix is convex (Ky Fan), and their total is "
        "affine. So the largest is convex, and the smallest concave."
    ),
    "svdvals": "The sum of the k largest singular values of an affine matrix is a norm (Ky Fan), so convex.",
}


def steps(prover: Prover, writer: Writer) -> list[str]:
    """The proof's steps, from the inside out."""
    lines: list[str] = []
    for node in _needed(prover, prover.goal):
        finding, sentences = prover.findings.get(node), []
        if finding and (inner := finding.supposing):
            sentences = [f"In the values themselves, {_step(inner, writer, u)}" for u in _needed(inner, node)]
        sentences.append(_step(prover, writer, node))
        lines += [*(f"Let {definition}." for definition in writer.definitions()), *sentences]
    return list(dict.fromkeys(lines))


def _needed(prover: Prover, goal: Node) -> Iterator[Node]:
    """The nodes that deserve a step, each after those that it rests on."""
    seen, stack = set(prover.given) - {goal}, [(goal, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            known, finding = prover.facts(node), prover.findings.get(node)
            is_plain = (node.is_linear and not finding) or known.affine.all() or not known.settled
            is_about_sign = finding and finding.is_about_sign and known.nonzero.all()
            if node is goal or node.op in OF_DEFINITE_MATRICES or is_about_sign or not is_plain:
                stack.append((node, True))
            premises = () if known.affine.all() else finding.premises if finding else node.args
            stack += [(premise, False) for premise in reversed(premises)]


def _shape(known: Facts) -> str:
    if known.affine.all():
        return "affine"
    if known.convex.all() or known.concave.all():
        return "convex" if known.convex.all() else "concave"
    return "convex or concave, entry by entry"


def _sign(known: Facts) -> str:
    return "non-negative " if np.all(known.lo >= 0) else "non-positive " if np.all(known.hi <= 0) else ""


def _step(prover: Prover, writer: Writer, node: Node) -> str:
    if node.op in OF_DEFINITE_MATRICES:
        matrix = writer.text(node.args[0])
        return f"{matrix} is affine, symmetric and positive definite here.{_OF_DEFINITE.get(node.op, '')}"
    if node.op == "top" and node.data != ("sorted", node.data[1], 1):
        return _OF_SPECTRA[node.data[0]]
    known, finding = prover.facts(node), prover.findings.get(node)
    text, shape = writer.text(node), _shape(known)
    if finding is None and shape == "affine":
        return f"{text} is affine."
    if finding is None:
        return f"{text} is {shape}: {_by_rule(prover, writer, node)}."
    if isinstance(finding.reason, Piece):
        return f"{text} is {shape}: {_by_derivatives(prover, writer, finding.reason, shape)}."
    if finding.is_about_sign and known.nonzero.all():
        shape = "positive" if known.positive.all() else "negative" if known.negative.all() else "nowhere zero"
    premises = [writer.text(premise) for premise in finding.premises] if "{0}" in finding.reason else []
    return f"{text} is {shape}: {finding.reason.format(*premises, shape=shape)}."


def _by_derivatives(prover: Prover, writer: Writer, piece: Piece, shape: str) -> str:
    variables = " and ".join(writer.text(_power(leaf, 1 / piece.degree)) for leaf in piece.leaves)
    never = {"convex": "negative", "concave": "positive"}.get(shape, "other than zero")
    if len(piece.leaves) > 1:
        text = f"no eigenvalue of its Hessian in {variables} is {never}"
    else:
        text = f"its second derivative in {variables} is never {never}"
        text += ", and value and slope fit where its branches meet" if piece.has_joints else ""
    if piece.degree != 1:
        return f"{text}; and it is monotone in that, which is convex by Minkowski's inequality"
    for leaf in piece.leaves:
        if (inner := _shape(prover.facts(leaf))) != "affine":
            moves = "never falls" if inner == shape else "never rises"
            text += f"; and it {moves} with {writer.text(leaf)}, which is {inner}"
    return text


def _by_rule(prover: Prover, writer: Writer, node: Node) -> str:
    shape, args = _shape(prover.facts(node)), [prover.facts(arg) for arg in node.args]
    is_of_affine = args[0].affine.all()
    inner = "an affine function" if is_of_affine else f"a function that is {_shape(args[0])}"
    match node.op:
        case "mul" if args[0].constant.all() or args[1].constant.all():
            factor, other = args if args[0].constant.all() else args[::-1]
            return f"a {_sign(factor)}multiple of a function that is {_shape(other)}"
        case "mul":
            grades = (_grade(prover, writer, factor, node) for factor in node.args)
            return f"by Hölder's inequality, since {' and '.join(grades)}"
        case "take":
            return "it picks entries that are"
        case "add" | "linear":
            return f"each term, with its sign, is {shape}"
        case "pow" if is_of_affine or _composes(args[0], node.args[1].data, shape):
            power = f"t^{node.args[1].data[0]:.6g}" if np.ptp(node.args[1].data) == 0 else "each power of t"
            return f"{power} is {shape}{'' if is_of_affine else ' and monotone'} on the range of {inner}"
        case "log" if shape == "concave" and args[0].concave.all():
            return f"log of {inner}"
        case "pow" | "log":
            return _by_grade(prover, writer, node)
        case "max" | "top" if shape == "convex":
            return "a maximum of convex functions"
        case "max" | "select":
            return f"the branch taken does not change, and is {shape}"
        case "abs" if not is_of_affine:
            return f"its argument is {_shape(args[0])} and keeps its sign"
        case "exp" | "abs":
            return f"{node.op} of {inner}"
        case "log_i0":
            return f"log(i0(t)) is even and convex, here of {inner}"
    return f"{node.op} is {shape} and rises, here of {inner}"


def _composes(base: Facts, exponent: np.ndarray, shape: str) -> bool:
    """Whether the usual rule for a composition explains the curvature of a power."""
    size_is_convex = base.affine | np.where(base.lo >= 0, base.convex, base.concave & (base.hi <= 0))
    size_is_concave = np.where(base.lo >= 0, base.concave, base.convex & (base.hi <= 0))
    if shape == "concave":
        return bool(np.all(size_is_concave & (exponent > 0) & (exponent <= 1)))
    return bool(np.all(np.where(exponent < 0, size_is_concave, size_is_convex & (exponent >= 1))))


def _by_grade(prover: Prover, writer: Writer, node: Node) -> str:
    """A power or a logarithm that is explained by another power of its argument."""
    base = node.args[0]
    exponent = _exponent(prover, base, node)
    why = _why_graded(prover, base, exponent, _graded_shape(prover, base, node))
    if np.allclose(exponent, node.args[1].data if node.op == "pow" else 0):
        return why
    shape = _shape(prover.facts(node))
    return f"{_grade(prover, writer, base, node)} ({why}), and this is a monotone {shape} function of that"


def _why_graded(prover: Prover, node: Node, exponent: float, shape: str) -> str:
    """Why this power of a node has this shape."""
    finding = prover.findings.get(node)
    if finding and finding.supposing:
        in_values = _why_graded(finding.supposing, node, exponent, shape)
        return f"{in_values} in the values themselves, and by symmetry that carries over (Davis, Lewis)"
    if same := prover.equal(node):
        return _why_graded(prover, same, exponent, shape)
    if source_of(node)[0] is not node or (node.op == "mul" and node.is_linear):
        return _why_graded(prover, node.args[-1], exponent, shape)
    if not node.is_linear:
        return _WHY_GRADED.get(node.op, "as a power of a convex or concave function")
    if exponent == 0:
        return "a sum of log-convex functions is log-convex"
    theorem = "Minkowski's inequality" if shape == "convex" else "the reverse of Minkowski's inequality"
    return f"by {theorem}, since the power {exponent:.6g} of each term is {shape}"


def _needs_alpha(prover: Prover, user: Node) -> bool:
    """Whether a node took its curvature from the exponent `alpha` of its arguments, and not from `beta`."""
    known = prover.facts(user)
    size_is_convex = bool(known.convex.all()) == bool(user.op == "log" or np.all(known.lo >= 0))
    return size_is_convex != bool(user.op == "pow" and np.all(user.args[1].data < 0))


def _exponent(prover: Prover, argument: Node, user: Node) -> float:
    known = prover.facts(argument)
    return float(known.alpha.max() if _needs_alpha(prover, user) else known.beta.min())


def _graded_shape(prover: Prover, argument: Node, user: Node) -> str:
    return "convex" if _needs_alpha(prover, user) == (_exponent(prover, argument, user) >= 0) else "concave"


def _grade(prover: Prover, writer: Writer, argument: Node, user: Node) -> str:
    """The statement about a power of `argument` on which `user` rests."""
    exponent = _exponent(prover, argument, user)
    if not np.isfinite(exponent):
        return f"each entry of {writer.text(argument)} has a convex or concave power"
    size = argument if np.all(prover.facts(argument).lo >= 0) else operation("abs", argument)
    power = operation("log", size) if exponent == 0 else _power(size, exponent)
    return f"{writer.text(power)} is {_graded_shape(prover, argument, user)}"


def _power(term: Term, exponent: float) -> Term:
    return term if exponent == 1 else operation("pow", term, number(exponent))


def obstacle(prover: Prover, writer: Writer) -> str:
    """The innermost operation that kept the goal from being proved."""
    goal, assumed = prover.goal, prover.graph.assumed_finite
    if undefined := [root for root in (goal, *assumed) if not prover.facts(root).defined.all()]:
        nodes = below(undefined[:1], lambda node: not prover.facts(node).defined.all())
        first = next(node for node in nodes if not prover.facts(node).defined.all())
        if first.op == "opaque":
            return f"there is no rule for the primitive '{first.data[0]}', as it is used here"
        if first.is_const:
            return "the function may take a value that is not finite"
        if first.op in OF_DEFINITE_MATRICES:
            return f"{writer.text(first.args[0])} was not shown to be affine, symmetric and positive definite"
        return f"{writer.text(first)} was not shown to be defined on the whole domain"
    if doubtful := [root for root in assumed if not prover.is_finite(root)]:
        return f"{writer.text(doubtful[0])} was not shown to be finite for every target"
    if prover.facts(goal).concave.all():
        return f"{writer.text(goal)} is concave"
    nodes = below([goal], lambda node: not prover.facts(node).settled)
    unsettled = [node for node in nodes if not prover.facts(node).settled]
    expected = ("step", "spectrum", *OF_DEFINITE_MATRICES)
    curved = (node for node in unsettled if not node.is_linear and node.op not in expected)
    first = next(curved, unsettled[-1] if unsettled else goal)
    spent = ", and the budget ran out" if prover.budget.left < 0 else ""
    return f"the curvature of {writer.text(first)} could not be settled{spent}"

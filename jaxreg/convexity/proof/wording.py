"""A proof, or the place where it stopped, in words."""

import numpy as np

from jaxreg.convexity.proof.facts import Facts
from jaxreg.convexity.proof.graph import FUNCTIONS, Node, below
from jaxreg.convexity.proof.pieces import Piece
from jaxreg.convexity.proof.prover import Prover

_WIDTH, _MOST_STEPS = 72, 8
_TEMPLATES = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "pow": "{}^{}",
    "abs": "|{}|",
    "max": "max({}, {})",
    "step": "{} > 0",
    "select": "where({}, {}, {})",
    "top": "largest({})",
    "logdets": "logdet({})",
    "inverse": "inv({})",
    **{name: name + "({})" for name in FUNCTIONS},
}
_PRECEDENCE = (("+", 1), ("-", 1), ("*", 2), ("/", 2), ("@", 2))


def formula(node: Node, name: str) -> str:
    """A node as mathematics, with as much of its depth as fits. Arrays of data are `A` and `c`."""
    texts = (_write(node, name, depth)[0] for depth in range(9, 0, -1))
    return next((text for text in texts if len(text) <= _WIDTH), _write(node, name, 1)[0])


def _write(node: Node, name: str, depth: int) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    if node.op in ("input", "target"):
        return (name if node.varies else "y"), 4
    if node.is_const:
        uniform = node.size and np.all(node.data == node.data[0])
        return (f"{node.data[0] + 0:.4g}", 4) if uniform else ("c", 4)
    if node.op == "take" and not node.spelling:
        if len(node.args) > 1:
            return "[...]", 4
        text, binds = _write(node.args[0], name, depth)
        return text + _subscript(node), binds
    if depth == 0:
        return "...", 4
    template, operands = node.spelling or _spelling(node)
    binds = next(
        (rank for symbol, rank in _PRECEDENCE if f" {symbol} " in template), 0 if " {" in template else 3
    )
    binds = 4 if template.endswith((")", "|")) else 2 if template.startswith("-") else binds
    texts = []
    for position, operand in enumerate(operands):
        text, inner = _write(operand, name, depth - 1)
        strict = (
            binds == 3 or (position == 1 and (" - " in template or " / " in template)) or " @ " in template
        )
        texts.append(f"({text})" if binds < 4 and inner < binds + strict else text)
    return template.format(*texts).replace("+ -", "- ").replace("- -", "+ "), binds


def _spelling(node: Node) -> tuple[str, tuple[Node, ...]]:
    if node.op == "linear":
        return "sum({})" if np.all(node.data.data == 1) else "A @ {}", node.args
    if node.op == "opaque":
        return f"{node.data[0]}({', '.join('{}' for _ in node.args)})", node.args
    if node.op == "mul" and node.is_linear and np.all(node.args[0].data == -1):
        return "-{}", node.args[1:]
    return _TEMPLATES[node.op], node.args


def _subscript(node: Node) -> str:
    lanes = np.unique(node.data)
    if node.args[0].op != "input" or len(lanes) == node.args[0].size:
        return ""
    if len(lanes) == 1:
        return f"[{lanes[0]}]"
    return f"[{lanes[0]}:{lanes[-1] + 1}]" if np.all(np.diff(lanes) == 1) else "[...]"


def _shape(known: Facts) -> str:
    if known.affine.all():
        return "affine"
    return "convex" if known.convex.all() else "concave" if known.concave.all() else "convex or concave"


def _by_derivatives(prover: Prover, piece: Piece, shape: str, name: str) -> str:
    variables = " and ".join(formula(leaf, name) for leaf in piece.leaves)
    never = "negative" if shape == "convex" else "positive"
    if len(piece.leaves) > 1:
        text = f"its Hessian in {variables} has no {never} eigenvalue"
    else:
        text = f"its second derivative in {variables} is never {never}"
        text += ", and value and slope fit where its branches meet" if piece.has_joints else ""
    monotone = not all(prover.facts(leaf).affine.all() for leaf in piece.leaves)
    return text + (", and it is monotone in that" if monotone else "")


def _by_rule(prover: Prover, node: Node, shape: str) -> str:
    args = [prover.facts(arg) for arg in node.args]
    inner = "an affine function" if args[0].affine.all() else f"a {_shape(args[0])} function"
    if node.is_linear:
        if node.op == "mul":
            sign = "negative " if args[0].negative.all() else "positive " if args[0].positive.all() else ""
            return f"a {sign}multiple of a {_shape(args[1])} function"
        return f"a sum of {shape} terms"
    match node.op:
        case "pow" if shape == "convex" and 0 < node.args[1].data.min() < 1:
            return "a norm of convex functions"
        case "pow" if not args[0].settled:
            return "a product of powers, like x^2 / y or sqrt(x y)"
        case "pow":
            return f"a power of {inner}, and that power is {shape} on its range"
        case "log" if shape == "convex":
            return "the logarithm of a log-convex function, such as a sum of exponentials"
        case "log" if not args[0].concave.all():
            return "the logarithm of a log-concave function"
        case "mul" if not any(arg.constant.all() for arg in args):
            return "a product of powers, like x^2 / y or sqrt(x y)"
        case "mul":
            return f"a {shape} function times a number of known sign"
        case "max" | "top":
            return "a maximum of convex functions"
        case "logdets" | "inverse":
            return "the matrix is affine, and positive definite on the box"
        case "select":
            return f"the branch taken does not change, and is {shape}"
    return f"{node.op} of {inner}"


def steps(prover: Prover, root: Node, name: str) -> list[str]:
    """The proof's steps, from the inside out."""
    lines: list[str] = []
    seen: set[Node] = set()
    stack = [(root, False)]
    while stack:
        node, ready = stack.pop()
        known = prover.facts(node)
        finding = prover.findings.get(node)
        argument, premises = (finding.reason, finding.premises) if finding else (None, node.args)
        if ready:
            shape = _shape(known)
            if isinstance(argument, Piece):
                argument = _by_derivatives(prover, argument, shape, name)
            lines.append(f"{formula(node, name)} is {shape}: {argument or _by_rule(prover, node, shape)}.")
        elif node not in seen and not known.affine.all():
            seen.add(node)
            if known.settled and (node is root or argument or not node.is_linear) and node.op != "take":
                stack.append((node, True))
            stack += [(premise, False) for premise in reversed(premises)]
    lines = list(dict.fromkeys(lines)) or [f"{formula(root, name)} is {_shape(prover.facts(root))}."]
    if len(lines) > _MOST_STEPS:
        return [*lines[:4], f"({len(lines) - 7} more steps)", *lines[-3:]]
    return lines


def obstacle(prover: Prover, roots: list[Node], name: str) -> str:
    """The innermost operation that kept the first root from being proved."""
    undefined = [root for root in roots if not prover.facts(root).defined.all()]
    if undefined:
        nodes = below(undefined[:1], lambda node: not prover.facts(node).defined.all())
        first = next(node for node in nodes if not prover.facts(node).defined.all())
        if first.op == "opaque":
            return f"there is no rule for the primitive '{first.data[0]}'"
        if first.is_const:
            return "the function may take a value that is not finite"
        if first.op in ("logdets", "inverse"):
            return f"the matrix in {formula(first, name)} was not shown to be symmetric and positive definite"
        return f"{formula(first, name)} was not shown to be defined on the whole box"
    if doubtful := [root for root in roots[1:] if not prover.is_finite(root)]:
        return f"{formula(doubtful[0], name)} was not shown to be finite for every target"
    if prover.facts(roots[0]).concave.all():
        return f"{formula(roots[0], name)} is concave"
    nodes = below(roots[:1], lambda node: not prover.facts(node).settled)
    unsettled = [node for node in nodes if not prover.facts(node).settled]
    curved = (node for node in unsettled if not node.is_linear and node.op != "step")
    first = next(curved, unsettled[0] if unsettled else roots[0])
    spent = ", and the budget ran out" if prover.budget.left < 0 else ""
    return f"the curvature of {formula(first, name)} could not be settled{spent}"

"""One attempt to prove a traced function convex."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import DEAD_ENDS, GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.lowering.graph import Graph, Node, below
from jaxreg.convexity.lowering.interpreter import Lowering
from jaxreg.convexity.lowering.notation import Expression, Notation
from jaxreg.convexity.lowering.tensors import Tensor, Value, node_of
from jaxreg.convexity.names import Names
from jaxreg.convexity.proof import identities, refinements, wording
from jaxreg.convexity.proof.constants import Constants, constants_of
from jaxreg.convexity.proof.facts import Facts, conclude
from jaxreg.convexity.proof.prover import Prover, Rulebook, Setting
from jaxreg.convexity.proof.writer import Writer
from jaxreg.jaxprs import Traced

# Each unit is about one interval operation on a small array.
_BUDGET, _BUDGET_FOR_CONSTANTS = 60_000, 15_000
_MOST_DOUBTS = 24
_RULEBOOK = Rulebook(identities.equal_node, refinements.methods)
Target = tuple[np.ndarray, np.ndarray]
"""The least and the greatest value of a second argument, in its shape."""


@dataclass(frozen=True)
class Attempt:
    """The steps of a proof, or what stopped it and the planes `a @ x = b` near which it failed."""

    steps: tuple[str, ...] = ()
    obstacle: str | None = None
    doubts: tuple[tuple[np.ndarray, float], ...] = ()
    constants: Constants = field(default_factory=Constants)

    @property
    def proved(self) -> bool:
        return self.obstacle is None


def prove(
    program: Traced,
    feasible: FeasibleSet,
    names: Names | None = None,
    target: Target | None = None,
    *,
    infinities_count: bool = False,
) -> Attempt:
    """Try to prove each entry of `program(x)` convex, or of `program(x, y)` for every `y` within `target`.

    Unless `infinities_count`, a face on which it is not finite is left out. Call it with 64-bit mode on.
    """
    if program.is_stateful:
        return Attempt(obstacle="there is no rule for mutable arrays")
    graph, notation, names = Graph(), Notation(), names or Names()
    operands, given = _inputs(graph, notation, names, feasible, target)
    try:
        with np.errstate(all="ignore"):
            root = node_of(graph, Lowering(graph, notation).run(program, operands)[0])
            setting = Setting(graph, root, feasible, _RULEBOOK)
            return _attempt(setting, given, Writer(notation, names), infinities_count)
    except GiveUp as reason:
        return Attempt(obstacle=str(reason))
    except DEAD_ENDS:
        return Attempt(obstacle="the expression is too deep, or its numbers too large")


def _inputs(
    graph: Graph, notation: Notation, names: Names, feasible: FeasibleSet, target: Target | None
) -> tuple[list[Value], dict[Node, Facts]]:
    """The program's operands, and what is known of them."""
    variable = graph.node("input", (), feasible.size)
    box = Interval(feasible.low, feasible.high)
    given = {variable: conclude(True, box, above=True, below=True, convex=True, concave=True)}
    for name, places in names.leaves.items():
        leaf = graph.take([variable, graph.const(names.fixed)], places)
        notation.name(Tensor(leaf, places.shape), Expression(name.replace("{", "{{").replace("}", "}}")))
    operands: list[Value] = [Tensor(variable, (feasible.size,))]
    if target is not None and np.array_equal(*target):
        operands.append(np.asarray(target[0]))
    elif target is not None:
        datum = graph.node("target", (), target[0].size)
        operands.append(Tensor(datum, target[0].shape))
        notation.name(operands[-1], Expression("y"))
        given[datum] = conclude(
            True, Interval(*(np.ravel(end).astype(float) for end in target)), constant=True
        )
    return operands, given


def _attempt(setting: Setting, given: dict[Node, Facts], writer: Writer, infinities_count: bool) -> Attempt:
    root, assumed = setting.goal, setting.graph.assumed_finite
    # The rules alone are quick and give the plainer proof, so they go first.
    for thorough in (False, True):
        prover = Prover(setting, given, Budget(_BUDGET), thorough)
        if prover.best(root).convex.all() and all(map(prover.is_finite, assumed)):
            if guard := _hidden_guard(prover, root, infinities_count):
                return Attempt(obstacle=writer.whole(f"{writer.text(guard)} may jump on the boundary"))
            steps = tuple(wording.steps(prover, writer))
            prover.budget.left = _BUDGET_FOR_CONSTANTS
            return Attempt(steps, constants=constants_of(prover, root))
    return Attempt(obstacle=writer.whole(wording.obstacle(prover, writer)), doubts=_planes(prover))


def _hidden_guard(prover: Prover, root: Node, infinities_count: bool) -> Node | None:
    """A `where` that may be infinite on a face, inside an operation that can make that value finite again."""
    absorbing = [
        node for node in below([root]) if not (node.is_linear or node.op in ("mul", "log", "abs", "select"))
    ]
    for node in below([root] if infinities_count else absorbing):
        if node.op == "select" and node.args[0].varies and identities.guarded_branch(node):
            which = prover.facts(node.args[0])
            if np.any(which.lo < which.hi):
                return node
    return None


def _planes(prover: Prover) -> tuple[tuple[np.ndarray, float], ...]:
    prover.budget.left = _BUDGET_FOR_CONSTANTS
    planes = []
    with suppress(*DEAD_ENDS):
        for node, value in list(dict.fromkeys(reversed(prover.pieces.doubts)))[:_MOST_DOUBTS]:
            if (
                math.isfinite(value)
                and prover.facts(node).affine.all()
                and (matrix := prover.affine_map(node)) is not None
            ):
                rows = matrix[np.unique(np.linspace(0, node.size - 1, 3).astype(int))].toarray()
                planes += [(row[:-1], value - row[-1]) for row in rows if row[:-1].any()]
    return tuple(planes)

"""Where the rules fail on an elementwise piece: choose what to call its variables, and differentiate."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from jaxreg.convexity.algebra.piecewise import Piecewise
from jaxreg.convexity.algebra.polynomials import DEAD_ENDS, GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.algebra.smooth import Smooth
from jaxreg.convexity.lowering.graph import ELEMENTWISE, Graph, Node
from jaxreg.convexity.proof.facts import Facts
from jaxreg.convexity.proof.formulas import Formula

MOST_VARIABLES = 6
_MOST_NODES, _MOST_KINDS_OF_LANE, _BUDGET_PER_TRY = 500, 100, 8000


@dataclass
class Piece:
    """What holds in every lane. 1 is convex, or never negative; -1 is concave, or never positive."""

    leaves: list[Node]
    bends: set[int] = field(default_factory=lambda: {1, -1})
    keeps: set[int] = field(default_factory=lambda: {1, -1})
    has_joints: bool = False
    degree: float = 1.0
    """The variable is this root of the one leaf."""


def frontiers(root: Node) -> Iterator[list[Node]]:
    """Ever deeper sets of nodes through which alone `root` depends on the input."""
    frontier = {root}
    for _ in range(_MOST_NODES):
        inner = [node for node in frontier if node.op in ELEMENTWISE]
        if not inner:
            return
        last = max(inner, key=lambda node: node.index)
        frontier = (frontier - {last}) | {arg for arg in last.args if arg.varies}
        yield sorted(frontier, key=lambda node: node.index)


class Pieces:
    """`doubts` gathers, for the search, the values of nodes at which a proof failed."""

    def __init__(self, graph: Graph, facts: Callable[[Node], Facts], budget: Budget) -> None:
        self.graph, self.facts, self.budget = graph, facts, budget
        self.doubts: list[tuple[Node, float]] = []
        self._results: dict[Node, Piece | None] = {}

    def analyse(self, node: Node) -> Piece | None:
        """The first reading that settles the curvature, or else one that shows the node to be defined."""
        root = self.graph.spread(node)
        if root not in self._results:
            self._results[root] = None
            for leaves, degree in self._readings(root):
                with suppress(*DEAD_ENDS):
                    piece = self._results[root] = self._examine(self._formula(root, leaves, degree))
                    if piece.bends:
                        break
        return self._results[root]

    def of_one_affine(self, node: Node, everywhere: bool = False) -> tuple[Node, Piecewise] | None:
        """The node as one scalar function of an affine node: on that node's range, or on the whole line."""
        root = self.graph.spread(node)
        for leaves in frontiers(root):
            if (
                len(leaves) == 1
                and self.facts(leaves[0]).affine.all()
                and leaves[0].is_linear | (leaves[0].op == "input")
            ):
                function = self._formula(root, leaves).on(np.arange(root.size), self._allowance(), everywhere)
                return (leaves[0], function) if isinstance(function, Piecewise) else None
        return None

    def _formula(self, root: Node, leaves: list[Node], degree: float = 1.0) -> Formula:
        return Formula(root, leaves, self.facts, self.graph.continued, degree)

    def _allowance(self) -> Budget:
        self.budget.spend(20)
        return Budget(_BUDGET_PER_TRY, self.budget)

    def _readings(self, root: Node) -> list[tuple[list[Node], float]]:
        single: list[tuple[list[Node], float]] = []
        several = []
        for leaves in frontiers(root):
            if len(leaves) > MOST_VARIABLES or not all(self.facts(leaf).settled for leaf in leaves):
                continue
            if len(leaves) > 1:
                several.append(leaves)
                continue
            known = self.facts(leaves[0])
            if known.affine.all():
                return [*single[:2], (leaves, 1.0)]
            single.append((leaves, 1.0))
            if np.all(known.lo >= 0) and 0 < known.alpha.max() < 1:
                single.append((leaves, 1 / known.alpha.max()))
        affine = [leaves for leaves in several if all(self.facts(leaf).affine.all() for leaf in leaves)]
        chosen = dict.fromkeys(map(tuple, [*affine[:1], *several[-1:], *several[:1]]))
        return [*single[:5], *((list(leaves), 1.0) for leaves in chosen)]

    def _examine(self, formula: Formula) -> Piece:
        kinds = formula.kinds_of_lane()
        known = self.facts(formula.root)
        signed = np.all(known.lo >= 0) or np.all(known.hi <= 0)
        # One kind of lane, with numbers for its data, rules out most hopes cheaply.
        first = self._narrow(Piece(formula.leaves, keeps=set() if signed else {1, -1}), formula, kinds[0])
        if len(kinds) == 1:
            return first
        if not first.bends and known.defined.all():
            raise GiveUp("nothing is to be learned")
        try:
            together = self._narrow(first, formula, np.arange(formula.root.size))
            if together.bends or not first.bends or len(kinds) > _MOST_KINDS_OF_LANE:
                return together
        except DEAD_ENDS:
            if len(kinds) > _MOST_KINDS_OF_LANE:
                raise
        for lanes in kinds[1:]:
            first = self._narrow(first, formula, lanes)
            if not first.bends:
                raise GiveUp("the lanes do not all bend the same way")
        return first

    def _narrow(self, piece: Piece, formula: Formula, lanes: np.ndarray) -> Piece:
        """Keep those of the piece's claims that hold on these lanes too."""
        function = formula.on(lanes, self._allowance())
        bends = {sign for sign in piece.bends if _holds(self._bends, function, formula, sign)}
        keeps = {sign for sign in piece.keeps if _holds(function.keeps, sign)}
        if isinstance(function, Piecewise) and not bends and formula.degree == 1:
            self.doubts += [(formula.leaves[0], value) for value in function.doubts()]
        joints = (
            piece.has_joints
            or formula.has_branches
            or (isinstance(function, Piecewise) and len(function.stretches) > 2)
        )
        return Piece(formula.leaves, bends, keeps, joints, formula.degree)

    def _bends(self, function: Piecewise | Smooth, formula: Formula, sign: int) -> bool:
        """A convex function stays so if it rises in its convex arguments and falls in its concave ones."""
        for position, known in enumerate(map(self.facts, formula.leaves)):
            if known.affine.all():
                continue
            if not (known.convex.all() or known.concave.all()):
                return False
            direction = sign if known.convex.all() or formula.degree != 1 else -sign
            if not function.rises(direction, position):
                return False
        return function.bends(sign)


def _holds(claim: Callable[..., bool], *arguments: object) -> bool:
    try:
        return claim(*arguments)
    except DEAD_ENDS:
        return False

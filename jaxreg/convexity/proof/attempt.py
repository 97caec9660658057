"""One attempt to prove a traced function convex, and the constants that follow if it succeeds."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import DEAD_ENDS, GiveUp
from jaxreg.convexity.algebra.signs import Budget
from jaxreg.convexity.proof import wording
from jaxreg.convexity.proof.arrays import Tensor, node_of
from jaxreg.convexity.proof.combinations import Combination
from jaxreg.convexity.proof.facts import Facts, conclude
from jaxreg.convexity.proof.graph import Graph, Node
from jaxreg.convexity.proof.lowering import Lowering
from jaxreg.convexity.proof.prover import Prover
from jaxreg.convexity.proof.quadratics import Products
from jaxreg.convexity.spectra import eigenvalues
from jaxreg.jaxprs import Traced

# Each unit is about one interval operation on a small array.
_BUDGET, _BUDGET_FOR_CONSTANTS = 60_000, 15_000
_MOST_VARIABLES_FOR_CONSTANTS = 2000


@dataclass(frozen=True)
class Constants:
    """What is established beyond convexity. None means that it is not."""

    strict: bool | None = None
    strong_convexity: float | None = None
    smoothness: float | None = None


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
    low: np.ndarray,
    high: np.ndarray,
    target: tuple[float, float] | None = None,
    name: str = "x",
) -> Attempt:
    """Try to prove `program(x)` convex on a box, or `program(x, y)` convex in `x` for every `y` in `target`.

    Call it with 64-bit mode on.
    """
    graph = Graph()
    variable = graph.node("input", (), len(low))
    given = {variable: conclude(True, Interval(low, high), above=True, below=True, convex=True, concave=True)}
    operands: list[Tensor | np.ndarray] = [Tensor(variable, (len(low),))]
    if target is not None and target[0] == target[1]:
        operands.append(np.asarray(target[0]))
    elif target is not None:
        operands.append(Tensor(datum := graph.node("target", (), 1), ()))
        given[datum] = conclude(True, Interval(np.array(target[:1]), np.array(target[1:])), constant=True)
    try:
        with np.errstate(all="ignore"):
            root = node_of(graph, Lowering(graph).run(program, operands)[0])
            return _attempt(graph, given, root, name)
    except GiveUp as reason:
        return Attempt(obstacle=str(reason))
    except DEAD_ENDS:
        return Attempt(obstacle="the expression is too deep, or its numbers too large")


def _attempt(graph: Graph, given: dict[Node, Facts], root: Node, name: str) -> Attempt:
    # The rules alone are quick and give the plainer proof, so they go first.
    for thorough in (False, True):
        prover = Prover(graph, root, given, Budget(_BUDGET), thorough)
        if prover.best(root).convex.all() and all(map(prover.is_finite, graph.assumed_finite)):
            return Attempt(tuple(wording.steps(prover, root, name)), constants=_constants(prover, root))
    return Attempt(
        obstacle=wording.obstacle(prover, [root, *graph.assumed_finite], name), doubts=_planes(prover)
    )


def _planes(prover: Prover) -> tuple[tuple[np.ndarray, float], ...]:
    prover.budget.left = _BUDGET_FOR_CONSTANTS
    planes = []
    with suppress(*DEAD_ENDS):
        for node, value in list(dict.fromkeys(reversed(prover.pieces.doubts)))[:24]:
            if (
                math.isfinite(value)
                and prover.facts(node).affine.all()
                and (matrix := prover.affine_map(node)) is not None
            ):
                rows = matrix[np.unique(np.linspace(0, node.size - 1, 3).astype(int))].toarray()
                planes += [(row[:-1], value - row[-1]) for row in rows if row[:-1].any()]
    return tuple(planes)


def _constants(prover: Prover, root: Node) -> Constants:
    """Bound the Hessian from below and above by constant matrices, term by term."""
    size = prover.input.size
    if size > _MOST_VARIABLES_FOR_CONSTANTS:
        return Constants()
    prover.budget.left = _BUDGET_FOR_CONSTANTS
    try:
        combination = Combination(prover, prover.expand(root))
        floor, ceiling = combination.curvature_floor(1), combination.curvature_floor(-1)
        smoothness = strong = None
        if ceiling is not None:
            top = -2 * np.linalg.eigvalsh(combination.form(ceiling).matrix).min(initial=0.0)
            smoothness = _rounded(top, math.ceil)
        if floor is not None and (form := combination.form(floor)).is_definite(size):
            strong = _rounded(2 * eigenvalues(form.matrix)[0], math.floor) or None
        if strong:
            return Constants(True, strong, smoothness)
        if len(combination.curved) == len(combination.quadratic):
            return Constants(combination.quadratic_form.is_strict(size), None, smoothness)
        return Constants(_is_strict(prover, root, combination) or None, None, smoothness)
    except DEAD_ENDS:
        return Constants()


def _is_strict(prover: Prover, root: Node, combination: Combination) -> bool:
    """Every direction moves the argument of some term that has no straight part."""
    if prover.input.size == 1 and (whole := prover.pieces.of_one_affine(root)):
        return _moves(prover, whole[0]) and whole[1].never_straight()
    others = [term for term in combination.curved if term not in combination.quadratic]
    parts = list(combination.quadratic.values())
    if combination.wrong(1, others) or not combination.quadratic_form.is_semidefinite():
        return False
    for term in others[:12]:
        if (scalar := prover.scalar_piece(term)) and scalar[1].never_straight():
            parts.append(Products(np.abs(combination.weights[term]), scalar[0], scalar[0]))
    return combination.form(parts).is_definite(prover.input.size)


def _moves(prover: Prover, node: Node) -> bool:
    """Whether an affine node surely changes with the one variable."""
    slopes = prover.expand(node).terms
    return prover.input in slopes and all(term is prover.input or not term.varies for term in slopes)


def _rounded(value: float, direction: Callable[[float], int]) -> float:
    """Six digits, rounded the safe way unless the value is that number to within rounding."""
    if value <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) - 5)
    nearest = round(value / unit)
    return float(f"{(nearest if abs(value / unit - nearest) < 1e-7 else direction(value / unit)) * unit:.6g}")

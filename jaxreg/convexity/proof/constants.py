"""What follows beyond convexity: strictness, and bounds on the curvature."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxreg.convexity.algebra.polynomials import DEAD_ENDS
from jaxreg.convexity.lowering.graph import Node
from jaxreg.convexity.proof.combinations import Combination
from jaxreg.convexity.proof.prover import Prover
from jaxreg.convexity.proof.quadratics import Products

_MOST_VARIABLES, _MOST_STRICT_TERMS = 2000, 12
_DIGITS = 6
_SAME_NUMBER = 1e-6  # Of the last digit: 1e-12 of the value, or less.


@dataclass(frozen=True)
class Constants:
    """None means that it is not established."""

    strict: bool | None = None
    strong_convexity: float | None = None
    smoothness: float | None = None


def constants_of(prover: Prover, root: Node) -> Constants:
    """Bound the Hessian from below and above by constant matrices, term by term."""
    if prover.input.size > _MOST_VARIABLES or root.size > 1:
        return Constants()
    try:
        total = Combination.of(prover, prover.expand(root))
        floor, ceiling = total.curvature_floor(1), total.curvature_floor(-1)
        smoothness = None if ceiling is None else _rounded(-2 * total.form(ceiling).least_value(), math.ceil)
        if floor is not None and (strong := _rounded(2 * total.form(floor).least_value(), math.floor)):
            return Constants(True, strong, smoothness)
        if len(total.curved) == len(total.quadratic):
            return Constants(total.quadratic_form.is_strict(), None, smoothness)
        return Constants(_is_strict(prover, root, total) or None, None, smoothness)
    except DEAD_ENDS:
        return Constants()


def _is_strict(prover: Prover, root: Node, total: Combination) -> bool:
    """Every direction moves the argument of some term that has no straight part."""
    if prover.input.size == 1 and (whole := prover.pieces.of_one_affine(root)):
        return _moves(prover, whole[0]) and whole[1].never_straight()
    others = [term for term in total.curved if term not in total.quadratic]
    parts = list(total.quadratic.values())
    if total.wrong(1, others) or not total.quadratic_form.is_semidefinite():
        return False
    for term in others[:_MOST_STRICT_TERMS]:
        if (scalar := prover.scalar_piece(term)) and scalar[1].never_straight():
            parts.append(Products(np.abs(total.weights[term]), scalar[0], scalar[0]))
    return total.form(parts).is_definite()


def _moves(prover: Prover, node: Node) -> bool:
    """Whether an affine node surely changes with the one variable."""
    slopes = prover.expand(node).terms
    return prover.input in slopes and all(term is prover.input or not term.varies for term in slopes)


def _rounded(value: float, direction: Callable[[float], int]) -> float:
    """Rounded the safe way, unless the value is that number to within rounding."""
    if value <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) + 1 - _DIGITS)
    nearest = round(value / unit)
    count = nearest if abs(value / unit - nearest) < _SAME_NUMBER else direction(value / unit)
    return float(f"{count * unit:.{_DIGITS}g}")

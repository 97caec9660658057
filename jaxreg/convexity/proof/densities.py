"""Logarithms of probabilities, as in censored and ordinal models.

If a density is log-concave, so is its integral from `a` to `b`, jointly in both (Prékopa's theorem; Pratt,
1981). Either end may be infinite.
"""

from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxreg.convexity.algebra.piecewise import Piecewise
from jaxreg.convexity.algebra.polynomials import GiveUp
from jaxreg.convexity.lowering.graph import Node, below
from jaxreg.convexity.proof.facts import conclude, whole_line
from jaxreg.convexity.proof.prover import Finding, Prover
from jaxreg.convexity.proof.sums import Sum

_MOST_TERMS = 32


class _Entries(NamedTuple):
    """In each of the sum's `lanes`, `weights * F(arguments[places])`, for the distribution `kinds`."""

    lanes: np.ndarray
    weights: np.ndarray
    places: np.ndarray
    kinds: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Entries":
        return _Entries(*(column[chosen] for column in self))


def by_log_concave_density(prover: Prover, node: Node) -> Finding | None:
    """`log(F(b) - F(a))` is concave, for affine `a < b` and an `F` whose slope is log-concave."""
    (probability,) = node.args
    known = prover.facts(probability)
    if not prover.thorough or not known.defined.all():
        return None
    total = prover.expand(probability, keep_proved=False)
    counts = sum((np.diff(matrix.indptr) for matrix in total.terms.values()), np.zeros(node.size, int))
    if not 0 < len(total.terms) <= _MOST_TERMS or counts.max() > 2:
        return None
    # A lone term is left to its derivatives, unless it holds an erf, whose tail intervals cannot resolve.
    if counts.max() < 2 and not any(part.op == "erf" for part in below([probability])):
        return None

    functions, arguments, entries = _read(prover, total)
    directions = np.array([function.direction_if_log_concave() for function in functions])
    if not directions.all() or not np.all(known.positive[counts == 0]):
        return None
    rises = directions[entries.kinds] * entries.weights > 0
    is_paired = counts[entries.lanes] == 2
    upper, lower = entries.take(is_paired & rises), entries.take(is_paired & ~rises)
    if not _are_intervals(prover, total, arguments, upper, lower):
        return None
    if not _are_tails(total, functions, entries.take(~is_paired), rises[~is_paired]):
        return None
    reason = (
        "it is the logarithm of an integral of a log-concave density, over an interval with affine ends "
        "(Prékopa's theorem)"
    )
    return Finding(conclude(True, whole_line(node.size), concave=True), reason, [])


def _read(prover: Prover, total: Sum) -> tuple[list[Piecewise], list[Node], _Entries]:
    """The distinct functions, each term's affine argument, and the entries in the order of their lanes."""
    functions: dict[object, Piecewise] = {}
    arguments, parts, start = [], defaultdict(list), 0
    for term, weights in total.terms.items():
        if (scalar := prover.pieces.of_one_affine(term, everywhere=True)) is None:
            raise GiveUp("a term is no function of one affine argument")
        argument, function = scalar
        functions.setdefault(function.key, function)
        entry = weights.tocoo()
        kinds = np.full(entry.nnz, list(functions).index(function.key))
        for name, column in zip(
            _Entries._fields, (entry.row, entry.data, start + entry.col, kinds), strict=True
        ):
            parts[name].append(column)
        arguments.append(argument)
        start += argument.size
    entries = _Entries(*map(np.concatenate, parts.values()))
    return list(functions.values()), arguments, entries.take(np.argsort(entries.lanes, kind="stable"))


def _are_intervals(
    prover: Prover, total: Sum, arguments: list[Node], upper: _Entries, lower: _Entries
) -> bool:
    """Each lane is `c (F(b) - F(a))` with `c F` rising, and `b > a`."""
    if not (np.array_equal(upper.lanes, lower.lanes) and np.array_equal(upper.kinds, lower.kinds)):
        return False
    if np.any(upper.weights != -lower.weights) or np.any(total.offset[upper.lanes] != 0):
        return False
    if not len(upper.lanes):
        return True
    graph = prover.graph
    width = graph.sub(graph.take(arguments, upper.places), graph.take(arguments, lower.places))
    return not total.remainder[upper.lanes].any() and bool(prover.best(width).positive.all())


def _are_tails(total: Sum, functions: list[Piecewise], entries: _Entries, rises: np.ndarray) -> bool:
    """Each lane is `c (F(b) - F(a))` for an infinite `a`. Any shift, however small, would bend it."""
    offsets = total.offset[entries.lanes], total.remainder[entries.lanes]
    cases = np.unique(np.column_stack([entries.kinds, rises, entries.weights, *offsets]), axis=0)
    for kind, is_rising, weight, offset, remainder in cases.tolist():
        limit = functions[int(kind)].limit(-1 if is_rising else 1)
        if limit is None or Fraction(weight) * limit + Fraction(offset) + Fraction(remainder) != 0:
            return False
    return True

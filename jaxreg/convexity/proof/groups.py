"""Terms of a sum that are convex together, by a theorem, although some of them are not alone.

Each rule takes a sum and a sign, 1 for convex and -1 for concave, and gives the weights that it accounts for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxreg.backend import EPS
from jaxreg.convexity.algebra.piecewise import Piecewise, U
from jaxreg.convexity.algebra.polynomials import GiveUp, Poly
from jaxreg.convexity.algebra.signs import Region
from jaxreg.convexity.lowering.graph import Node, order_of, source_of
from jaxreg.convexity.proof.combinations import Combination, Weights
from jaxreg.convexity.proof.quadratics import factors
from jaxreg.convexity.proof.sums import dense
from jaxreg.convexity.proof.symmetry import by_symmetry, spectrum_under
from jaxreg.convexity.spectra import is_positive_semidefinite

_ROUNDING = 64 * EPS
_MOST_TERMS = 24


class Group(NamedTuple):
    weights: Weights
    reason: str


def products_with_sums(total: Combination, sign: int) -> Iterator[Group]:
    """`u * sum(v)` is `sum(u * v)`, whose terms may then pair with those of another sum."""
    prover, graph = total.prover, total.prover.graph
    for term in total.wrong(sign, total.curved) if prover.thorough else ():
        pair = term.args if term.op == "mul" and term.size == 1 else ()
        for factor, other in (pair, pair[::-1]) if pair else ():
            if other.is_linear and not prover.facts(other).affine.all() and prover.facts(factor).affine.all():
                inner, weight = prover.expand(other), total.weights[term]
                used = {term: weight}
                for part, row in inner.terms.items():
                    product = graph.mul(graph.take([factor], np.zeros(part.size)), part)
                    used[product] = -weight * row.toarray()[0]
                # What is left out is `inner.offset * factor`, which is affine.
                yield Group(used, "a product with a sum is multiplied out")


def traces_of_inverses(total: Combination, sign: int) -> Iterator[Group]:
    """`trace(W inv(Y))` is a sum of matrix fractions `v' inv(Y) v`, if `W` is positive semi-definite."""
    for term, weights in total.weights.items():
        if term.op == "inverse" and is_positive_semidefinite(sign * weights.reshape(order_of(term), -1)):
            yield Group({term: weights}, "trace(W inv(Y)) is convex in Y for a positive semi-definite W")


def matrix_fractions(total: Combination, sign: int) -> Iterator[Group]:
    """`b' inv(Y) b` is convex in `b` and `Y` together: by a Schur complement, its epigraph is convex."""
    products = defaultdict(list)
    for term in total.curved:
        pair = factors(term) or ()
        for factor, other in dict.fromkeys([pair, pair[::-1]]) if pair else ():
            source, lanes = source_of(factor)
            if source.op in ("solve", "whiten"):
                products[source].append((term, lanes, other))
    for source, parts in products.items():
        test = _is_squared_length if source.op == "whiten" else _is_product_with_right_side
        weighted = [(sign * total.weights[term], lanes, other) for term, lanes, other in parts]
        if total.prover.best(source.args[1]).affine.all() and test(total, source, weighted):
            reason = "the matrix fraction b' inv(Y) b is convex in b and a positive definite Y together"
            yield Group({term: total.weights[term] for term, _, _ in parts}, reason)


def _is_squared_length(total: Combination, whitened: Node, parts: list[Any]) -> bool:
    """The terms are the squares of `inv(L) B`, with one weight down each column."""
    weights = np.zeros(whitened.size)
    for own, lanes, other in parts:
        if source_of(other)[0] is not whitened or not np.array_equal(source_of(other)[1], lanes):
            return False
        weights += np.bincount(lanes, own, whitened.size)
    columns = weights.reshape(order_of(whitened.args[0]), -1)
    return bool(np.all(columns == columns[0]) and np.all(columns >= 0))


def _is_product_with_right_side(total: Combination, solution: Node, parts: list[Any]) -> bool:
    """Each column of `inv(Y) B` is multiplied by a positive multiple of that column of `B`."""
    prover, order = total.prover, order_of(solution.args[0])
    right = prover.affine_map(solution.args[1])
    left = scipy.sparse.csr_array((solution.size, prover.input.size + 1))
    for weights, lanes, other in parts:
        if right is None or not prover.best(other).affine.all() or prover.affine_map(other) is None:
            return False
        gather = scipy.sparse.csr_array(
            (weights, (lanes, np.arange(other.size))), (solution.size, other.size)
        )
        left = left + gather @ prover.affine_map(other)
    columns = np.arange(solution.size) % (solution.size // order)
    products, squares = (np.bincount(columns, side.multiply(right).sum(axis=1)) for side in (left, right))
    multiples = products / np.where(squares > 0, squares, 1.0)
    expected = scipy.sparse.diags_array(multiples[columns]) @ right
    return bool(np.all(multiples >= 0)) and not (abs(left - expected) > _ROUNDING * abs(expected)).nnz


def spectral_functions(total: Combination, sign: int) -> Iterator[Group]:
    """The terms that depend on one spectrum alone, as one symmetric function of it."""
    terms = defaultdict(list)
    for term in total.curved:
        if spectrum := spectrum_under(total.prover, term):
            terms[spectrum].append(term)
    graph = total.prover.graph
    for members in terms.values():
        whole = graph.const(0.0)
        for term in members:
            whole = graph.add(whole, graph.linear(total.weights[term][None], term))
        finding = by_symmetry(total.prover, whole)
        if finding and (finding.facts.convex if sign > 0 else finding.facts.concave).all():
            reason = str(finding.reason).replace("it is", "the terms in one spectrum make", 1)
            yield Group({term: total.weights[term] for term in members}, reason)


def parts_less_their_sum(total: Combination, sign: int) -> Iterator[Group]:
    """`sum(g(a)) - g(sum(a))` is convex for positive `a`, if `u g''(u)` is positive and never rises.

    By Cauchy and Schwarz, `g''(s) ds^2 <= s g''(s) sum(da^2 / a) <= sum(g''(a) da^2)` for `s = sum(a)`.
    With `g = gammaln` it is the log-partition function of a beta or a Dirichlet distribution.
    """
    prover, families = total.prover, defaultdict(list)
    if not prover.thorough or len(total.curved) > _MOST_TERMS:
        return
    for term in total.curved:
        if (scalar := prover.scalar_piece(term)) and (found := _falling_curvature(scalar[1])):
            families[found[0].text].append((term, sign * found[1], scalar[0]))
    for members in families.values():
        weights = np.concatenate([factor * total.weights[term] for term, factor, _ in members])
        if weights.min() >= 0 or weights.max() <= 0:
            continue
        arguments = scipy.sparse.vstack([matrix for _, _, matrix in members], format="csr")
        sizes = [term.size for term, _, _ in members]
        if (used := _cover_sums(total, arguments, weights, sizes)) is not None:
            shares = zip(members, np.split(used, np.cumsum(sizes)[:-1]), strict=True)
            reason = (
                "sum(g(a)) - g(sum(a)) is convex for positive a if u g''(u) is positive and never rises "
                "(by the Cauchy-Schwarz inequality)"
            )
            yield Group({term: share / factor for (term, factor, _), share in shares}, reason)


def _falling_curvature(function: Piecewise) -> tuple[Poly, float] | None:
    """The second derivative as `factor * k(u)`, if `u k(u)` is positive and never rises for all `u > 0`."""
    stretch = function.stretches[0]
    curvature = stretch.curvature
    is_plain = all(s == U or (not s.is_free and s.arg.terms == Poly.of(U).terms) for s in curvature.symbols)
    if len(function.stretches) > 1 or stretch.side < 0 or not curvature.terms or not is_plain:
        return None
    half_line = Region({U: (Fraction(0), np.inf)}, stretch.region.budget)
    if any(s.kind == "log" for s in curvature.symbols) or not (sign := half_line.sign(curvature)):
        return None
    factor = sign * abs(Fraction(curvature.terms[min(curvature.terms)]))
    unit = curvature * (1 / factor)
    return (unit, float(factor)) if half_line.nonnegative(-(unit * Poly.of(U)).derivative(U)) else None


def _cover_sums(
    total: Combination, arguments: Any, weights: np.ndarray, sizes: list[int]
) -> np.ndarray | None:
    """The weights that go into `sum(g(a)) - g(sum(a))`, if each negative one is that of such a sum."""
    used, parts = np.minimum(weights, 0), np.flatnonzero(weights > 0)
    rows, pattern = dense(arguments), (arguments[parts] != 0)[:, :-1]
    for lane in np.flatnonzero(weights < 0).tolist():
        total.prover.budget.spend(4)
        # Terms of one size are one for each row of data. Otherwise a part has no variable that its sum lacks.
        aligned = parts[(parts % sizes[0] == lane % sizes[0]) & (len(set(sizes)) == 1)]
        choices = (aligned, parts[pattern @ (rows[lane, :-1] == 0).astype(float) == 0])
        chosen = next((found for each in choices if len(found := _parts_of(rows, lane, each))), None)
        if chosen is None:
            return None
        used[chosen] -= weights[lane]
    return _pooled(rows, weights, used)


def _parts_of(rows: np.ndarray, lane: int, candidates: np.ndarray) -> np.ndarray:
    """Candidates whose rows add up to that of `lane`, or to less by a constant. There may be none."""
    if not len(candidates):
        return candidates
    candidates = candidates[np.unique(rows[candidates], axis=0, return_index=True)[1]]
    try:
        chosen = candidates[scipy.optimize.nnls(rows[candidates, :-1].T, rows[lane, :-1])[0] > 0.5]
    except RuntimeError as error:
        raise GiveUp("the parts of a sum were not found") from error
    excess = rows[lane] - rows[chosen].sum(axis=0)
    rounding = _ROUNDING * np.abs(rows[chosen]).sum(axis=0)
    adds_up = np.all(np.abs(excess[:-1]) <= rounding[:-1]) and excess[-1] >= -rounding[-1]
    return chosen if adds_up else chosen[:0]


def _pooled(rows: np.ndarray, weights: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Lanes with one argument are one term, so what is asked of them is shared out by their weights."""
    kinds = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    asked, held = (np.bincount(kinds, np.maximum(each, 0))[kinds] for each in (used, weights))
    return np.where(weights > 0, weights * asked / held, used)


RULES: tuple[Callable[[Combination, int], Iterator[Group]], ...] = (
    products_with_sums,
    traces_of_inverses,
    matrix_fractions,
    spectral_functions,
    parts_less_their_sum,
)

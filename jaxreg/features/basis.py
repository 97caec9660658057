"""A well-conditioned basis for polynomial columns, and the way back to monomials.

Powers of `x` are nearly parallel. The Newton products `(x - z1)(x - z2)...(x - zp)` span the same columns,
and with each node at the data point where the product so far is largest (Leja's order) they are the factor L
of a pivoted LU factorisation. That suits any spread of the data, and products alone never cancel.
"""

import decimal
from collections import defaultdict
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.features.expansion import Expansion, Monomial, Variables, degree, lowered, product
from jaxreg.linalg.dense import power_of_two

_MOST_COLUMNS, _MOST_DEGREE = 2500, 100  # The way back is a dense square matrix.
_FEW_COLUMNS = (
    300  # With more columns than this and than rows, the shortest answer costs too much to map back.
)
_SAMPLE = 2048
_DIGITS = decimal.Context(prec=60)


def conditioned(expansion: Expansion, x: Any, intercept: bool) -> Expansion:
    """The expansion with nodes from the input `x`, for each variable where they keep the columns' span."""
    terms = expansion.terms
    if (
        len(terms) > min(_MOST_COLUMNS, max(x.shape[0], _FEW_COLUMNS))
        or not 1 < max(map(degree, terms), default=0) <= _MOST_DEGREE
    ):
        return expansion
    present = {*terms, ()} if intercept else set(terms)
    top: dict[int, int] = defaultdict(int)
    fixed, mixed = top.copy(), set()
    for term in terms:
        for variable, power in term:
            top[variable] = max(top[variable], power)
            mixed.update([variable] * (degree(term) > 1))
            # A node brings in the next lower power, so where that is absent the node must be zero.
            if lowered(term, variable) not in present:
                fixed[variable] = max(fixed[variable], power)
    free = sorted(variable for variable in mixed if top[variable] > fixed[variable])
    samples = _candidates(expansion, x, free)
    return replace(expansion, nodes={v: _leja(samples[v], top[v], fixed[v]) for v in free})


def _candidates(expansion: Expansion, x: Any, among: list[int]) -> dict[int, np.ndarray]:
    """Values of each variable: some from all over, and the extremes, which would dominate if left out."""
    found: dict[int, list[np.ndarray]] = {variable: [] for variable in among}
    n_rows, step = x.shape[0], max(2**19 // max(x.shape[1], 1), 4096)
    for start in range(0, n_rows if among else 0, step):
        variables = Variables(x[start : start + step], expansion.derived)
        for variable in among:
            values = np.sort(variables[variable])
            found[variable] += [values[:32], values[:: 1 + n_rows // _SAMPLE], values[-32:]]
    joined = {variable: np.concatenate(parts) for variable, parts in found.items()}
    return {variable: np.unique(values[np.isfinite(values)]) for variable, values in joined.items()}


def _leja(values: np.ndarray, count: int, zeros: int) -> list[tuple[float, float]]:
    """Nodes, of which the first `zeros` are zero, with powers of two that keep each product near 1."""
    values = values if len(values) else np.zeros(1)
    nodes, so_far, middle = [], np.ones(len(values)), values[len(values) // 2]
    for power in range(count):
        # With more powers than distinct values the product vanishes, and any node will do.
        node = 0.0 if power < zeros else values[np.abs(so_far).argmax()] if power and so_far.any() else middle
        so_far = so_far * (values - node)
        scale = 1 / power_of_two(np.abs(so_far if so_far.any() else values - node).max())
        so_far *= scale
        nodes.append((float(node), float(scale)))
    return nodes


class Conversion:
    """Between the parameters of an expansion with nodes and those of its monomials."""

    def __init__(self, expansion: Expansion, intercept: bool) -> None:
        terms: list[Monomial] = [()] * intercept + list(expansion.terms)
        polynomials: dict[Monomial, dict[Monomial, Decimal]] = {(): {(): Decimal(1)}}
        with decimal.localcontext(_DIGITS):
            for term, parent, variable, node, scale in expansion.steps:
                own = polynomials.setdefault(term, defaultdict(Decimal))
                for monomial, coefficient in polynomials[parent].items():
                    scaled = coefficient * Decimal(scale)
                    own[product(monomial, ((variable, 1),))] += scaled
                    if node:
                        own[monomial] -= scaled * Decimal(node)
        place = {term: i for i, term in enumerate(terms)}
        self._entries = [(place[m], place[term], c) for term in terms for m, c in polynomials[term].items()]
        self._order = np.argsort([degree(term) for term in terms], kind="stable")
        self.matrix = np.zeros((len(terms), len(terms)))
        """`monomial parameters = matrix @ working parameters`."""
        for row, column, coefficient in self._entries:
            self.matrix[row, column] = coefficient

    def exactly(self, *parts: np.ndarray) -> np.ndarray:
        """`matrix @ sum(parts)`, rounded only at the end."""
        totals = [Decimal(0)] * len(self.matrix)
        with decimal.localcontext(_DIGITS):
            params = [sum(map(Decimal, column)) for column in np.transpose(parts).tolist()]
            for row, column, coefficient in self._entries:
                totals[row] += coefficient * params[column]
        return np.array(totals, np.float64)

    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        """`inverse(matrix) @ right`. In order of degree, the matrix is a triangle."""
        order, solution = self._order, np.empty_like(right)
        triangle = self.matrix[np.ix_(order, order)]
        solution[order] = scipy.linalg.solve_triangular(
            triangle, right[order], transposed, check_finite=False
        )
        return solution

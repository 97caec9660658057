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

from jaxreg.features.expansion import Expansion, Mixing, Monomial, Variables, degree, lowered, product
from jaxreg.features.functions import Spline
from jaxreg.linalg import decimals
from jaxreg.linalg.dense import power_of_two

MOST_COLUMNS, MOST_DEGREE = 2500, 100  # The way back is a dense square matrix.
_FEW_COLUMNS = 300  # Past this and the number of rows, the shortest answer costs too much to map back.
FEW_MIXED, MOST_MIXED = 100, 250  # Mixing takes the cube of this many decimal operations.
_SAMPLE, _EXTREMES = 2048, 32  # The candidates for nodes: values from all over, and from each end.
_CELLS, _FEWEST_ROWS = 2**19, 4096  # How much of the input is read at a time.
_FLOAT_RANGE = 1300  # Twice the decades that float64 spans; no usable coefficients and strengths span more.
_DIGITS = decimal.Context(prec=60)
_MANY_DIGITS = 5  # Nodes that save more are worth mixing `MOST_MIXED` columns for.

Entries = list[tuple[int, int, Decimal]]
"""A sparse matrix: each entry's row, column and value."""


def conditioned(expansion: Expansion, x: Any, intercept: bool) -> Expansion:
    """The expansion with nodes from the input `x`, for each variable where they keep the columns' span."""
    terms = expansion.terms
    most_columns = min(MOST_COLUMNS, max(x.shape[0], _FEW_COLUMNS))
    if len(terms) > most_columns or not 1 < max(map(degree, terms), default=0) <= MOST_DEGREE:
        return expansion
    present = {*terms, ()} if intercept else set(terms)
    top: dict[int, int] = defaultdict(int)
    fixed: dict[int, int] = defaultdict(int)
    multiplied = {variable for term in terms if degree(term) > 1 for variable, _ in term}
    for term in terms:
        for variable, power in term:
            top[variable] = max(top[variable], power)
            # A node brings in the next lower power, so where that is absent the node must be zero.
            if lowered(term, variable) not in present:
                fixed[variable] = max(fixed[variable], power)
    # B-splines are well conditioned as they are, and a node would tie together columns that share no rows.
    local = [False] * x.shape[1]
    for transform, _, _ in expansion.derived:
        local += [isinstance(transform, Spline)] * transform.width
    free = sorted(v for v in multiplied if top[v] > fixed[v] and not local[v])
    samples = _candidates(expansion, x, free)
    return replace(expansion, nodes={v: _leja(samples[v], top[v], fixed[v]) for v in free})


def is_possible(expansion: Expansion) -> bool:
    """Whether `conditioned` could have given these nodes. Others may bring in countless monomials."""
    terms, present = expansion.terms, {(), *expansion.terms}
    if len(terms) > MOST_COLUMNS or max(map(degree, terms), default=0) > MOST_DEGREE:
        return False
    return all(
        power <= len(nodes) and (not nodes[power - 1][0] or lowered(term, variable) in present)
        for term in terms
        for variable, power in term
        if (nodes := expansion.nodes.get(variable)) is not None
    )


def _candidates(expansion: Expansion, x: Any, among: list[int]) -> dict[int, np.ndarray]:
    """Values of each variable: some from all over, and the extremes, which would dominate if left out."""
    found: dict[int, list[np.ndarray]] = {variable: [] for variable in among}
    n_rows, step = x.shape[0], max(_CELLS // max(x.shape[1], 1), _FEWEST_ROWS)
    for start in range(0, n_rows if among else 0, step):
        variables = Variables(x[start : start + step], expansion.derived)
        for variable in among:
            values = variables[variable]
            some = values[:: 1 + n_rows // _SAMPLE].copy()
            beyond = np.sort(values[(values < some.min()) | (values > some.max())])
            found[variable] += [
                some,
                beyond[:_EXTREMES],
                beyond[:: 1 + len(beyond) // (2 * _EXTREMES)],
                beyond[-_EXTREMES:],
            ]
    joined = {variable: np.concatenate(parts) for variable, parts in found.items()}
    return {variable: np.unique(values[np.isfinite(values)]) for variable, values in joined.items()}


def _leja(values: np.ndarray, count: int, zeros: int) -> list[tuple[float, float]]:
    """Nodes, of which the first `zeros` are zero, with powers of two that keep each product near 1."""
    values = values if len(values) else np.zeros(1)
    nodes, so_far, middle = [], np.ones(len(values)), values[len(values) // 2]
    for power in range(count):
        if power < zeros:
            node = 0.0
        elif power and so_far.any():
            node = values[np.abs(so_far).argmax()]
        else:
            node = middle  # The first; or with more powers than distinct values, any will do.
        so_far = so_far * (values - node)
        scale = 1 / power_of_two(np.abs(so_far if so_far.any() else values - node).max())
        so_far *= scale
        nodes.append((float(node), float(scale)))
    return nodes


def mixed(expansion: Expansion, ridge: np.ndarray) -> Expansion:
    """An expansion with nodes, recombined so that a ridge penalty on its monomials stays diagonal."""
    expansion, size = _affordable(expansion), len(ridge)
    entries = _entries(expansion, list(expansion.terms))
    exponents = [coefficient.adjusted() for _, _, coefficient in entries if coefficient]
    spread = max(exponents) - min(exponents) + int(np.ptp(np.log10(ridge[ridge > 0])))
    monomials = _filled(entries, size, Decimal(0))
    matrix, rounded, strengths = np.full((size, size), Decimal(0)), np.zeros((size, size)), np.zeros(size)
    with decimal.localcontext(decimal.Context(prec=_DIGITS.prec + 2 * min(spread, _FLOAT_RANGE))):
        for family in _families(expansion):
            block = np.ix_(family, family)
            matrix[block], strengths[family] = _diagonalized(monomials[block], ridge[family])
            rounded[block] = matrix[block]
    return replace(expansion, mixing=Mixing(tuple(ridge.tolist()), rounded, strengths, matrix))


def _diagonalized(monomials: np.ndarray, ridge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combinations, and the ridge's strengths on them.

    The penalty is a quadratic form in the working coefficients. Eliminating its largest diagonal entry first
    keeps every multiplier within 1, so that the combinations are about as well conditioned as the columns.
    """
    form = decimals.product(monomials.T * decimals.of(ridge), monomials)
    matrix = decimals.of(np.eye(len(ridge)))
    strengths, rest = np.zeros(len(ridge)), list(range(len(ridge)))
    for _ in range(np.count_nonzero(ridge)):
        pivot = rest.pop(form.diagonal()[rest].argmax())
        strengths[pivot], shares = form[pivot, pivot], form[pivot, rest] / form[pivot, pivot]
        used = np.flatnonzero(matrix[:, pivot])
        matrix[used[:, None], rest] -= np.outer(matrix[used, pivot], shares)
        form[np.ix_(rest, rest)] -= np.outer(form[rest, pivot], shares)
    return matrix, strengths


def _families(expansion: Expansion) -> list[list[int]]:
    """The terms that nodes tie together: those that differ only in the variables with nodes."""
    families = defaultdict(list)
    for j, term in enumerate(expansion.terms):
        families[tuple(pair for pair in term if pair[0] not in expansion.nodes)].append(j)
    return list(families.values())


def _affordable(expansion: Expansion) -> Expansion:
    """Without the nodes that matter least, where mixing would otherwise take long."""

    def digits_saved(variable: int) -> float:
        middle, scale = expansion.nodes[variable][0]
        return (len(expansion.nodes[variable]) - 1) * np.log10(4 + 4 * abs(middle * scale))

    for variable in sorted(expansion.nodes, key=digits_saved):
        most = MOST_MIXED if digits_saved(variable) > _MANY_DIGITS else FEW_MIXED
        if sum(len(family) ** 3 for family in _families(expansion)) > most**3:
            expansion = replace(expansion, nodes={v: n for v, n in expansion.nodes.items() if v != variable})
    return expansion


def _filled(entries: Entries, size: int, zero: float | Decimal) -> np.ndarray:
    matrix = np.full((size, size), zero)
    for row, column, coefficient in entries:
        matrix[row, column] = coefficient
    return matrix


def _entries(expansion: Expansion, terms: list[Monomial]) -> Entries:
    """Each term's coefficients on the monomials, by position in `terms`, with the nodes multiplied out."""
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
    return [(place[m], place[term], c) for term in terms for m, c in polynomials[term].items() if m in place]


class Conversion:
    """The `Reparam` from the parameters of an expansion with nodes out to those of its monomials."""

    def __init__(self, expansion: Expansion, intercept: bool) -> None:
        terms: list[Monomial] = [()] * intercept + list(expansion.terms)
        self._entries = _entries(expansion, terms)
        self.matrix = _filled(self._entries, len(terms), 0.0)
        """`monomial parameters = matrix @ working parameters`."""
        if not (np.isfinite(self.matrix).all() and self.matrix.diagonal().all()):
            raise ValueError(
                "The monomials' coefficients pass the range of float64. Rescale x, or lower the degree."
            )
        # Before any mixing, and in order of degree, the matrix is a triangle.
        self._order = np.argsort([degree(term) for term in terms], kind="stable")
        self._triangle = self.matrix[np.ix_(self._order, self._order)]
        self._mixing = None
        if expansion.mixing is not None:
            self._mixing = scipy.linalg.block_diag(np.eye(int(intercept)), expansion.mixing.matrix)
            self._entries = _times_mixing(self._entries, expansion.mixing.exact, int(intercept))
            self.matrix = _filled(self._entries, len(terms), 0.0)

    def to_outer(self, points: np.ndarray) -> np.ndarray:
        return points @ self.matrix.T

    def to_inner(self, points: np.ndarray) -> np.ndarray:
        unmixed = self._solve_triangle(points, transposed=False)
        return unmixed if self._mixing is None else _solve_rows(self._mixing, unmixed)

    def gradient_to_inner(self, gradients: np.ndarray) -> np.ndarray:
        return gradients @ self.matrix

    def gradient_to_outer(self, gradients: np.ndarray) -> np.ndarray:
        unmixed = gradients if self._mixing is None else _solve_rows(self._mixing.T, gradients)
        return self._solve_triangle(unmixed, transposed=True)

    def to_outer_exactly(self, *parts: np.ndarray) -> np.ndarray:
        """`to_outer(sum(parts))`, rounded only at the end."""
        with decimal.localcontext(_DIGITS):
            working = decimals.of(np.array(parts)).sum(axis=0).T
            totals = np.full(working.shape, Decimal(0))
            for row, column, coefficient in self._entries:
                totals[row] += coefficient * working[column]
        return totals.T.astype(np.float64, order="C")

    def inverse(self) -> np.ndarray:
        """Of `matrix`, in decimals. It is for an expansion without mixing."""
        with decimal.localcontext(_DIGITS):
            return decimals.inverse(_filled(self._entries, len(self.matrix), Decimal(0)))

    def _solve_triangle(self, points: np.ndarray, transposed: bool) -> np.ndarray:
        rows = points.reshape(-1, len(self._order))[:, self._order]
        solution = scipy.linalg.solve_triangular(self._triangle, rows.T, transposed, check_finite=False)
        return solution[np.argsort(self._order)].T.reshape(points.shape)


def _solve_rows(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrix, points.reshape(-1, len(matrix)).T).T.reshape(points.shape)


def _times_mixing(entries: Entries, mixing: np.ndarray, skip: int) -> Entries:
    """The product's terms cancel, so none is rounded."""
    totals: dict[tuple[int, int], Decimal] = defaultdict(Decimal)
    shares = [[(0, 1)]] * skip + [[(skip + int(j), row[j]) for j in np.flatnonzero(row)] for row in mixing]
    with decimal.localcontext(prec=decimal.MAX_PREC):
        for row, column, coefficient in entries:
            for place, share in shares[column]:
                totals[row, place] += coefficient * share
    return [(row, column, total) for (row, column), total in totals.items()]

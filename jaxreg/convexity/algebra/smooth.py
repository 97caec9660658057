"""Functions of a few variables without branches: their Hessian is semi-definite, or it is not shown to be."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from jaxreg.convexity.algebra.intervals import Interval
from jaxreg.convexity.algebra.polynomials import GiveUp, Poly, Symbol, Undefined, total
from jaxreg.convexity.algebra.signs import Region
from jaxreg.convexity.spectra import equilibrate

_MOST_FOR_MINORS = 4


@dataclass(frozen=True)
class Smooth:
    """An expression that is smooth on `region`."""

    value: Poly
    variables: list[Symbol]
    region: Region

    @cached_property
    def gradient(self) -> list[Poly]:
        return [self.value.derivative(variable) for variable in self.variables]

    @cached_property
    def hessian(self) -> list[list[Poly]]:
        return [[slope.derivative(variable) for variable in self.variables] for slope in self.gradient]

    def rises(self, sign: int, position: int) -> bool:
        return self.region.nonnegative(self.gradient[position] * sign)

    def keeps(self, sign: int) -> bool:
        return self.region.nonnegative(self.value * sign, depth=0)

    def check_faces(self, formula: Callable[[list[Poly], Region], Poly]) -> None:
        """Where `formula` is finite on a face of the box, it must take the limit from inside."""
        choices = [
            [None, *(e for e in self.region.bounds[v] if isinstance(e, Fraction))] for v in self.variables
        ]
        for face in itertools.islice(itertools.product(*choices), 1, None):
            pairs = list(zip(self.variables, face, strict=True))
            try:
                value = formula([Poly.of(v if end is None else end) for v, end in pairs], self.region)
            except Undefined:
                continue
            fixed = [(variable, end) for variable, end in pairs if end is not None]
            if not any(self._tends_to(value, order) for order in itertools.permutations(fixed)):
                raise GiveUp("it jumps on a face of the box")

    def _tends_to(self, value: Poly, ends: Iterable[tuple[Symbol, Fraction]]) -> bool:
        limit = self.value
        try:
            for variable, end in ends:
                limit = self.region.at(limit, variable, end)
        except Undefined:
            return False
        return not (limit - value).reduced.terms

    def bends(self, sign: int) -> bool:
        """Whether it is convex (1) or concave (-1)."""
        matrix = [[entry * sign for entry in row] for row in self.hessian]
        if not all(self.region.nonnegative(row[i]) for i, row in enumerate(matrix)):
            return False
        size = len(matrix)
        bounded = all(math.isfinite(end) for ends in self.region.bounds.values() for end in ends)
        if size > 2 and bounded and self._by_bisection(matrix):
            return True
        # A symmetric matrix is semi-definite exactly when no principal minor is negative.
        subsets = (s for k in range(2, size + 1) for s in itertools.combinations(range(size), k))
        return size <= _MOST_FOR_MINORS and all(
            self.region.nonnegative(_minor(matrix, s, s)) for s in subsets
        )

    def _by_bisection(self, matrix: list[list[Poly]]) -> bool:
        def test(known: dict[Symbol, Interval]) -> tuple[np.ndarray, np.ndarray]:
            shape = (len(known[self.variables[0]].lo), len(matrix), len(matrix))
            lo, hi = np.empty(shape), np.empty(shape)
            for i, j in itertools.combinations_with_replacement(range(len(matrix)), 2):
                bounds = self.region.enclose(matrix[i][j], known)
                lo[:, i, j] = lo[:, j, i] = bounds.lo
                hi[:, i, j] = hi[:, j, i] = bounds.hi
            least, most = least_eigenvalue_bounds(lo, hi)
            return least > 0, most < 0

        return self.region.cover(sorted(self.region.bounds), test).complete


def least_eigenvalue_bounds(lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds with the sign of the least eigenvalue of any symmetric matrix between `lo` and `hi` (Weyl)."""
    center, scale = equilibrate(lo / 2 + hi / 2)
    radius = (hi / 2 - lo / 2) / scale[..., :, None] / scale[..., None, :]
    finite = np.isfinite(center + radius).all(axis=(-2, -1))
    values, spread = (np.linalg.eigvalsh(np.where(finite[..., None, None], m, 0.0)) for m in (center, radius))
    margin = np.where(finite, spread[..., -1] * (1 + 1e-12) + 1e-12 * np.abs(values).max(axis=-1), np.inf)
    return values[..., 0] - margin, values[..., 0] + margin


def _minor(matrix: list[list[Poly]], rows: tuple[int, ...], columns: tuple[int, ...]) -> Poly:
    if len(rows) == 1:
        return matrix[rows[0]][columns[0]]
    return total(
        matrix[rows[0]][column] * _minor(matrix, rows[1:], columns[:k] + columns[k + 1 :]) * (-1) ** k
        for k, column in enumerate(columns)
    )

"""What one pass over the rows shows of the columns: their centres, scales and geometry."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS, Array, epsilon, namespace
from jaxreg.design.products import bordered
from jaxreg.design.sparse_factor import sparse_factor
from jaxreg.design.standardization import Standardization
from jaxreg.design.statistics import SufficientStatistics, block_statistics, is_out_of_range, rescaled_moments
from jaxreg.linalg.dense import cholesky, power_of_two, triangular_inverse
from jaxreg.linalg.rank import Dependence, dependence
from jaxreg.rows import Block, Rows, collect, sparse_safe, traceable

MAX_COLUMNS = 20_000
"""The widest square matrix that a solver may form: 3.2 GB."""
_DENSE_CELLS = 2**22  # Up to here, sparse rows may as well be made dense.
_DISTANT = 1e3  # In scales. Taking a farther centre off after a product would cancel too many digits.
_SUM_ROUNDING = 64  # In rounding units.
_NOISE_SHARE = 0.01  # The most of any direction's variance that may be the columns' noise.
_CONDITION_LIMIT = 1e10  # Beyond it, the Gram matrix has too few digits left to rely on.


class Compression(NamedTuple):
    """A few rows with the same least-squares objective as all: `|root @ coef - target|**2 + rest`."""

    root: np.ndarray
    target: np.ndarray
    rest: float


class Columns:
    """The columns in standard coordinates. With `full=False`, their Gram matrix waits until it is needed."""

    _last_subset: "tuple[np.ndarray, Columns] | None" = None
    _last_independent: np.ndarray | None = None

    def __init__(
        self, rows: Rows, intercept: bool, full: bool = True, statistics: SufficientStatistics | None = None
    ) -> None:
        self.rows, self.intercept, self.full = rows, intercept, full
        self.statistics = statistics or rows.reduce(block_statistics, full, merge=SufficientStatistics.merge)
        moments = self.statistics.moments
        xp, unit = namespace(moments.shift), None
        if xp is np and is_out_of_range(moments):
            moments, unit = rescaled_moments(rows, moments, full)
        self.n_rows, self.weight = moments.count, moments.weight
        # These vectors hold the columns, then the response.
        mean = moments.origin + moments.shift
        deviation = xp.sqrt(xp.maximum(moments.squares, 0) / self.weight)
        center = mean if intercept else xp.zeros_like(mean)
        spread = deviation if intercept else xp.hypot(mean, deviation)
        scale = power_of_two(spread)
        self._moments, self._scale = moments, scale
        self._residue = ((moments.origin - center) + moments.shift) / scale
        levers = xp.abs(center / scale)[:-1]
        self.spreads = (spread / scale)[:-1]
        """Each standardised column's root mean square: between 1/2 and 1, or 0."""
        # Float32 data counts as exact, as it does once `fit` has widened it: centring loses none of it.
        self.noise = 2 * float(EPS) * levers * (self.spreads > 0) + _SUM_ROUNDING * epsilon(mean)
        """How well each standardised column is known, given the rounding of the data and of our sums."""

        distant = xp is not np or unit is not None or bool((levers > _DISTANT).any())
        if unit is not None:
            center, scale, deviation, spread = center * unit, scale * unit, deviation * unit, spread * unit
        self.scaling = Standardization(center[:-1], scale[:-1], intercept, distant)
        self.deviations = deviation[:-1]
        self.response_center, self.response_spread, self._response_scale = center[-1], spread[-1], scale[-1]
        self.residues, self.response_residue = self._residue[:-1], self._residue[-1] * scale[-1]
        """The means of the standardised columns and the centred response: what rounded centres leave."""

    @property
    def stays_sparse(self) -> bool:
        """Whether the rows are sparse, and too many to treat as dense even in one pass."""
        return self.rows.sparse and self.n_rows * self.rows.n_columns > _DENSE_CELLS

    @property
    def penalty_scales(self) -> Array:
        """What a standardised penalty takes for the deviations: 1 for a column that the intercept absorbs."""
        if not self.intercept:
            return self.deviations
        return namespace(self.deviations).where(self.spreads > self.noise, self.deviations, 1)

    @cached_property
    def gram(self) -> Array:
        """The standardised columns' weighted mean products."""
        if self._moments.scatter is None:
            refuse_if_too_wide(self.rows.n_columns)
            return Columns(self.rows, self.intercept).gram
        scale, residue = self._scale[:-1], self._residue[:-1]
        products = self._moments.scatter / (self.weight * scale)[:, None]
        products /= scale[None]
        products += residue[:, None] * residue[None]
        return products

    @cached_property
    def cross(self) -> Array:
        """Their weighted mean products with the centred response."""
        scale, residue = self._scale, self._residue
        products = self._moments.cross / (self.weight * scale[-1]) / scale[:-1] + residue[:-1] * residue[-1]
        return products * self._response_scale

    @cached_property
    def metric(self) -> Array:
        """`gram` with the intercept: `step' metric step` is the mean squared change in prediction."""
        return bordered(1, self._residue[:-1], self.gram) if self.intercept else self.gram

    @cached_property
    def whitener(self) -> np.ndarray | None:
        """The triangle `W` with `W W' = inverse(gram)`, or None where the Gram matrix cannot be trusted."""
        return _trusted_inverse(self._cholesky, self.noise) if self.full else None

    def are_independent(self, among: np.ndarray) -> bool:
        """Whether the Gram matrix, if there is one, shows that these columns are far from dependent."""
        if self.whitener is not None or not len(among):
            return True
        if not self.full or len(among) == self.rows.n_columns:
            return False
        # A finished fit asks about its columns in use more than once.
        if self._last_independent is None or not np.isin(among, self._last_independent).all():
            root = cholesky(self.gram.take(among, 0).take(among, 1))
            if _trusted_inverse(root, self.noise[among]) is None:
                return False
            self._last_independent = among
        return True

    @cached_property
    def factor(self) -> Compression:
        """By Cholesky where that is accurate, and otherwise by a second pass of stacked QR."""
        if self.whitener is not None:
            target = self.cross @ self.whitener
            return Compression(self._cholesky, target, max(self.response_spread**2 - target @ target, 0.0))
        refuse_if_too_wide(min(self.n_rows, self.rows.n_columns))
        if self.stays_sparse and self.n_rows > self.rows.n_columns:
            stacked = sparse_factor(self.rows, self.scaling, self.metric, self.response_center, self.weight)
        elif self.n_rows <= self.rows.n_columns:
            stacked = _weighted(collect(self.rows), self.scaling, self.response_center, self.weight)
        else:
            stacked = self.rows.reduce(
                _block_triangle, self.scaling, self.response_center, self.weight, merge=_triangle
            )
        if self.intercept:
            # A rounded centre leaves a trace of the intercept in every column; project it out.
            ones = stacked[:, 0] / np.linalg.norm(stacked[:, 0])
            stacked = stacked[:, 1:] - np.outer(ones, ones @ stacked[:, 1:])
        return Compression(stacked[:, :-1], stacked[:, -1], 0.0)

    def dependence(self, among: np.ndarray) -> Dependence:
        """How the columns with these indices depend on each other and on the intercept."""
        if self.are_independent(among):
            return Dependence(among, among[:0], np.zeros((len(among), 0)))
        if len(among) == self.rows.n_columns:
            return self._dependence
        if not self.full and "factor" not in vars(self) and len(among) < self.n_rows:
            found = self.subset(among).dependence(np.arange(len(among)))
            return found._replace(kept=among[found.kept], dropped=among[found.dropped])
        return dependence(self.factor.root, self.noise, among)

    def with_target(self, rows: Rows, statistics: SufficientStatistics) -> "Columns":
        """The same columns beside another target, sharing what has been worked out from them alone."""
        other = Columns(rows, self.intercept, self.full, statistics)
        shared = ("gram", "metric", "whitener", "_cholesky", "_dependence")
        vars(other).update({name: value for name, value in vars(self).items() if name in shared})
        return other

    def subset(self, among: np.ndarray) -> "Columns":
        """The columns with these indices alone."""
        # A finished fit asks for its columns in use more than once.
        if self._last_subset is None or not np.array_equal(among, self._last_subset[0]):
            refuse_if_too_wide(len(among))
            pick = sparse_safe(lambda block: block._replace(x=block.x[:, among]))
            self._last_subset = among, Columns(self.rows.map(pick, len(among)), self.intercept)
        return self._last_subset[1]

    @property
    def rank(self) -> int:
        """The number of independent columns, the intercept included."""
        return self.intercept + len(self.dependence(np.arange(self.rows.n_columns)).kept)

    @cached_property
    def _dependence(self) -> Dependence:
        return dependence(self.factor.root, self.noise, np.arange(self.rows.n_columns))

    @cached_property
    def _cholesky(self) -> np.ndarray:
        return cholesky(self.gram)


def _trusted_inverse(root: np.ndarray, noise: np.ndarray) -> np.ndarray | None:
    """The inverse of a Gram matrix's Cholesky factor, unless rounding or the columns' noise may decide it."""
    if not np.all(root.diagonal() ** 2 * _CONDITION_LIMIT > 1):
        return None
    inverse = triangular_inverse(root)
    inverse.flags.writeable = False
    inflation = np.einsum("ij,ij->i", inverse, inverse)
    is_clear = np.all(inflation * noise**2 * len(inverse) < _NOISE_SHARE)
    return inverse if is_clear and inflation.sum() < _CONDITION_LIMIT else None


def _weighted(block: Block, scaling: Standardization, center: Array, weight: Array) -> Array:
    xp = namespace(block.y)
    table = xp.column_stack([scaling.matrix(block.x), block.response - center])
    table *= xp.sqrt(block.weights / weight)[:, None]
    return table


def refuse_if_too_wide(size: int) -> None:
    """Stop before a square matrix of this size is allocated."""
    if size > MAX_COLUMNS:
        raise ValueError(
            f"This fit needs a matrix over {size:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Use fewer columns, or an l1 penalty strong enough to keep fewer."
        )


@traceable
def _block_triangle(block: Block, scaling: Standardization, center: Array, weight: Array) -> Array:
    return _triangle(_weighted(block, scaling, center, weight))


def _triangle(*tables: Array) -> Array:
    """The `R` of the tables' QR, one below the other. In a trace it is always square."""
    xp, width = namespace(tables[0]), tables[0].shape[1]
    table = xp.vstack(tables) if len(tables) > 1 else tables[0]
    if xp is not np:
        return xp.linalg.qr(xp.pad(table, ((0, max(width - len(table), 0)), (0, 0))), mode="r")
    return scipy.linalg.qr(table, mode="raw", overwrite_a=True, check_finite=False)[1]

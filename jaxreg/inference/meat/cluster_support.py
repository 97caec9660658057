"""How much of each parameter's variance the clusters' residuals can show, and on how many clusters it rests.

Rows are seen in coordinates `z` where the Hessian is the identity. A cluster's own part of it is `A`, the sum
of `information * z z'` over its rows. Of the variance along a unit vector `a` the cluster supplies `a'A a`,
and the fit absorbs `|A a|^2` (Bell and McCaffrey, 2002).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.inference.bread.cases import Cases, positions
from jaxreg.inference.coordinates import Whitened, lengths, square_root
from jaxreg.inference.meat import clusters
from jaxreg.inference.reference import LEAST_RETAINED, Reference, Support
from jaxreg.rows import Block, Rows

_MUCH_LEVERAGE = 0.05
"""A cluster's `A` is formed if it has more leverage than this beyond its mean's. The others leave 20 degrees
of freedom however that lies, so they share what is left of each variance in proportion to it."""
_LEAST_WITH_EFFECT = 1.1 * LEAST_RETAINED
_MOST_MISSES = 0.15
"""Common effects count where a conventional 95% interval would miss this often, by a pessimistic bound."""
_TALLEST = 4
"""A root is made square once it has this many times more rows than columns."""
_CELLS = 2**24
"""Held at a time in the roots of such clusters."""
_TINY = np.finfo(float).tiny

Roots = dict[int, np.ndarray]
"""For each cluster's code, an `F` with `F'F = A`."""


class _Parts(NamedTuple):
    """For each cluster and parameter, in units of the parameter's variance under independent rows."""

    shares: np.ndarray
    """What the cluster supplies of that variance."""
    own: np.ndarray
    """What its squared score is expected to show of it."""
    common: np.ndarray
    """What that is expected to show of the clusters' common effects."""
    total: np.ndarray
    """For each parameter, the variance with those effects."""


@dataclass(frozen=True)
class ClusteredDesign:
    rows: Rows
    codes: np.ndarray
    """Each row's cluster, by position."""
    whitened: Whitened
    information: Callable[[Block], np.ndarray]
    """Each row's weight times its curvature."""

    @classmethod
    def of(cls, cases: Cases, codes: np.ndarray) -> "ClusteredDesign":
        """That of least squares."""
        return cls(cases.rows, codes, cases.whitened, lambda block: block.weights / cases.problem.weight)

    def tables(self, z: np.ndarray, information: np.ndarray) -> list[clusters.Weighted]:
        """What `support` needs summed within clusters. A caller can add them to a pass of its own."""
        leverages = information * np.einsum("ij,ij->i", z, z)
        ones = np.ones(len(z))
        return [(ones, np.column_stack([ones, information, leverages])), (information, z)]

    def sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The codes and sums that `support` takes, by a pass for them alone."""

        def of_block(block: Block) -> clusters.Totals:
            tables = self.tables(self.whitened.rows(block), self.information(block))
            return clusters.totals(self.codes[positions(block)], *tables)

        return clusters.sums(self.rows.reduce(of_block, merge=clusters.merge))

    def support(self, groups: np.ndarray, sums: np.ndarray, factor: float, shared: float = 0.0) -> Support:
        """`factor` is the correction that the covariance has had.

        `shared` is the variance of an effect that a cluster's rows have in common, over that of a row of
        unit information. It makes large clusters count for more (Imbens and Kolesar, 2016).
        """
        shares, own, common, total = self._parts(groups, sums, shared)
        retained, dof = factor * own.sum(axis=0), _dof(own, shares)

        # A common effect is only estimated, so it may widen an interval but not take it away.
        least = np.clip(retained, _TINY, _LEAST_WITH_EFFECT)
        retained_with_effect = np.maximum(factor * np.sum(own + common, axis=0) / total, least)
        with_effect = Reference(_dof(own + common, shares + common), retained_with_effect**-0.5)
        matters = with_effect.p_values(Reference(len(groups) - 1).critical(0.95)) > _MOST_MISSES
        return Support(
            lengths(self.whitened.basis) ** 2,
            np.where(matters, retained_with_effect, retained),
            np.where(matters, with_effect.dof, dof),
        )

    def _parts(self, groups: np.ndarray, sums: np.ndarray, shared: float) -> _Parts:
        axes, size = self.whitened.axes, self.whitened.basis.shape[1]
        counts, information, leverage, z_sums = np.split(sums, [1, 2, 3], axis=1)
        effects = shared * z_sums.T @ z_sums

        # First as if each cluster's rows were all at their mean.
        means = z_sums / np.sqrt(np.maximum(information, _TINY))
        mean_leverage = np.sum(means**2, axis=1, keepdims=True)
        shares = (means @ axes.T) ** 2
        own = shares * (1 - mean_leverage)
        spilled = _forms(effects, means.T)[:, None]
        common = shares * (shared * information * (1 - 2 * mean_leverage) + spilled)
        total = 1 + shared * np.sum(shares * information, axis=0)

        inner_leverage = np.maximum(leverage - mean_leverage, 0)
        heavy = np.flatnonzero(inner_leverage > _MUCH_LEVERAGE)
        for place, root in self._each_root(groups, heavy, np.minimum(counts[heavy, 0], _TALLEST * size)):
            influences, effect = root @ axes.T, axes @ z_sums[place]
            shares[place] = np.sum(influences**2, axis=0)
            own[place] = shares[place] - _forms(root @ root.T, influences)
            left = effect - 2 * (root @ z_sums[place]) @ influences
            common[place] = shared * effect * left + _forms(root @ effects @ root.T, influences)

        inner_leverage[heavy] = 0
        within = np.maximum(1 - shares.sum(axis=0), 0) * inner_leverage / max(inner_leverage.sum(), _TINY)
        own += within * (1 - within)
        return _Parts(shares + within, np.maximum(own, 0), np.maximum(common, 0), total)

    def _each_root(
        self, groups: np.ndarray, places: np.ndarray, ranks: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these places among `groups` with its cluster's root, in as few passes as memory allows."""
        passes = np.cumsum(ranks) * self.whitened.basis.shape[1] // _CELLS
        for number in np.unique(passes):
            some = places[passes == number]
            roots = self.rows.reduce(self._roots, groups[some], merge=_merged)
            yield from ((place, _compressed(roots[groups[place]], 1)) for place in some)

    def _roots(self, block: Block, groups: np.ndarray) -> Roots:
        codes = self.codes[positions(block)]
        rows = np.flatnonzero(np.isin(codes, groups))
        if not len(rows):
            return {}
        rows = rows[np.argsort(codes[rows], kind="stable")]
        part = block.take(rows)
        z = self.whitened.rows(part) * np.sqrt(self.information(part))[:, None]
        present, starts = np.unique(codes[rows], return_index=True)
        return dict(zip(present.tolist(), map(_compressed, np.split(z, starts[1:])), strict=True))


def shared_variance(sums: np.ndarray, slopes: np.ndarray, squares: np.ndarray) -> float:
    """`shared`, by moments, from the clusters' sums of `tables`, of weighted slopes and of their squares."""
    information = sums[:, 1]
    used = information > 0
    if not squares.sum() > 0 or not used.any():
        return 0.0
    covariances = (slopes**2 - squares)[used] / information[used] ** 2
    return max(float(covariances.mean() * information.sum() / squares.sum()), 0.0)


def _dof(kept: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Satterthwaite's ratio, with the same bound on the pairs of clusters as for single rows."""
    return np.maximum(kept.sum(axis=0) ** 2 / np.maximum(np.sum(kept * shares, axis=0), _TINY), 1)


def _forms(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each column's quadratic form."""
    return np.sum(columns * (matrix @ columns), axis=0)


def _merged(first: Roots, second: Roots) -> Roots:
    both = {
        code: _compressed(np.vstack([first[code], second[code]])) for code in first.keys() & second.keys()
    }
    return first | second | both


def _compressed(root: np.ndarray, tallest: int = _TALLEST) -> np.ndarray:
    return root if len(root) <= tallest * root.shape[1] else square_root(root.T @ root).T

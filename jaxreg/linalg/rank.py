"""Which columns depend on which, and the shortest coefficients that predict the same."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from jaxreg.backend import Array
from jaxreg.linalg.dense import cholesky_solve, has_cholesky, triangular_inverse

_MANY_COLUMNS = 300  # From here, column pivoting costs several times a Cholesky factor.
_CLEAR = 1e-6  # The least share of the longest column's square that the earlier ones must leave of another.
_CORRECTIONS = 3  # Each gains six digits or more.
_MOST_REFITS = 16  # Each costs a factorisation.
_CLEAR_OF_LIMITS = 1e-7  # As a share of itself, how far inside an entry must lie to make up for others.
_ROUNDING = 1e-13  # Of an orthonormal basis's entries.
_METRIC_FLOOR = 1e-12  # It keeps the metric of dependent columns definite.


class Dependence(NamedTuple):
    """`columns[:, dropped] = columns[:, kept] @ relation` up to rounding, with `kept` independent."""

    kept: np.ndarray
    dropped: np.ndarray
    relation: np.ndarray

    @property
    def involved(self) -> np.ndarray:
        """The columns that take part in some dependence."""
        return np.sort(np.concatenate([self.kept[self.relation.any(axis=1)], self.dropped]))

    def shift(self, change: np.ndarray) -> np.ndarray:
        """The change in the kept coefficients alone that moves the predictions as `change` does."""
        return change[self.kept] + self.relation @ change[self.dropped]

    def rescaled(self, scale: np.ndarray) -> "Dependence":
        """The same dependence among the columns multiplied by `scale`."""
        return self._replace(relation=self.relation * scale[self.dropped] / scale[self.kept, None])

    def row_space(self, size: int) -> np.ndarray:
        """An orthonormal basis of the coefficient vectors that are shortest for their predictions."""
        tied = self.relation.any(axis=1)
        basis = np.zeros((size, len(self.kept)))
        basis[self.kept, np.arange(len(self.kept))] = 1
        if tied.any():
            rows = np.concatenate([self.kept[tied], self.dropped])
            span = np.vstack([np.eye(tied.sum()), self.relation[tied].T])
            # Householder QR keeps small rows accurate when they come last (Cox and Higham, 1998).
            order = np.argsort(-np.abs(span).max(axis=1))
            q = scipy.linalg.qr(span[order], mode="economic", pivoting=True, check_finite=False)[0]
            basis[np.ix_(rows[order], tied)] = q
        return basis

    def null_space(self, size: int) -> np.ndarray:
        """A basis of the coefficient vectors that predict zero."""
        basis = np.zeros((size, len(self.dropped)))
        basis[self.dropped, np.arange(len(self.dropped))] = 1
        basis[self.kept] = -self.relation
        return basis

    def shortest(self, coef: np.ndarray, low: Array, high: Array) -> np.ndarray:
        """The shortest vector within the limits that predicts as `coef` does."""
        among, best = self.involved, coef.copy()
        tied = self.relation.any(axis=1)
        kept, dropped = np.searchsorted(among, self.kept[tied]), np.searchsorted(among, self.dropped)
        low, high = (np.broadcast_to(limit, coef.shape)[among] for limit in (low, high))
        best[among] = Dependence(kept, dropped, self.relation[tied])._shortest(coef[among], low, high)
        return best

    def _shortest(self, coef: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The same where every column is involved."""
        size = len(coef)
        basis = self.row_space(size)
        best = basis @ (basis.T @ coef)
        if np.any(best < low) or np.any(best > high):
            best += least_move(np.linalg.qr(self.null_space(size))[0], low - best, high - best)
        # Recover the kept entries from the dropped ones, so that rounding cannot reach the predictions.
        best[self.kept] -= self.shift(best - coef)
        if np.all((low <= best) & (best <= high)):
            return best
        # Entries that this pushed past a limit go back to it, and those with room make up for them.
        best = np.clip(best, low, high)
        slack = _CLEAR_OF_LIMITS * np.abs(best)
        roomy = (low + slack < best) & (best < high - slack)
        effects = np.zeros((len(self.kept), size))
        effects[:, self.kept], effects[:, self.dropped] = np.eye(len(self.kept)), self.relation
        best[roomy] -= np.linalg.lstsq(effects[:, roomy], self.shift(best - coef))[0]
        return np.clip(best, low, high)


def dependence(root: np.ndarray, noise: np.ndarray, columns: np.ndarray) -> Dependence:
    """The dependence among `columns` of `root`. A column is only known to within its `noise`."""
    if not len(columns):
        return Dependence(columns, columns, np.zeros((0, 0)))
    noise = noise[columns]
    triangle, order = _pivoted_triangle(root[:, columns] / noise)
    rank = int(np.sum(np.abs(np.diag(triangle)) > np.sqrt(len(columns))))
    inverse = triangular_inverse(triangle[:rank, :rank])
    relation = inverse @ triangle[:rank, rank:]
    # An entry that noise alone could produce is zero; kept, it would tie in a column of very different units.
    uncertainty = np.outer(np.linalg.norm(inverse, axis=1), np.hypot(1, np.linalg.norm(relation, axis=0)))
    cleaned = np.where(np.abs(relation) > uncertainty, relation, 0)
    basis, allowed = triangle[:rank, :rank], 4 * np.sqrt(len(noise))
    harmless = np.linalg.norm(basis @ (relation - cleaned), axis=0) <= allowed
    for j in np.flatnonzero(~harmless & cleaned.any(axis=0))[:_MOST_REFITS]:
        # Among nearly dependent columns the errors offset each other, so the entries that stay must adjust.
        stay, column = np.flatnonzero(cleaned[:, j]), triangle[:rank, rank + j]
        q, r = scipy.linalg.qr(basis[:, stay], mode="economic", check_finite=False)
        cleaned[stay, j] = scipy.linalg.solve_triangular(r, column @ q, check_finite=False)
        harmless[j] = np.linalg.norm(basis @ cleaned[:, j] - column) <= allowed
    relation = np.where(harmless, cleaned, relation) * noise[order[rank:]] / noise[order[:rank], None]
    return Dependence(columns[order[:rank]], columns[order[rank:]], relation)


def _pivoted_triangle(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The triangle and the order of a QR with column pivoting.

    That is slow, so of many columns the clearly independent ones go by Cholesky. What they leave of the
    others is computed from the table itself, by the corrected seminormal equations (Björck, 1987).
    """
    pivoted_qr = partial(scipy.linalg.qr, mode="r", pivoting=True, check_finite=False)
    if not _MANY_COLUMNS <= table.shape[1] <= len(table):
        return pivoted_qr(table)
    gram = table.T @ table
    factor, order, rank, _ = lapack.dpstrf(gram, tol=_CLEAR * gram.diagonal().max())
    clear, others, root = order[:rank] - 1, order[rank:] - 1, np.triu(factor[:rank, :rank])
    if not len(others):
        return root, clear
    basis, remainders, relation = table[:, clear], table[:, others], np.zeros((rank, len(others)))
    for _ in range(_CORRECTIONS):
        relation += cholesky_solve(root, basis.T @ remainders)
        remainders = table[:, others] - basis @ relation
    rest, within = pivoted_qr(remainders)
    below = np.zeros((len(others), rank))
    triangle = np.block([[root, root @ relation[:, within]], [below, rest[: len(others)]]])
    return triangle, np.append(clear, others[within])


def least_move(basis: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The shortest `basis @ t` within the limits: Lawson and Hanson's least-distance programme."""
    from scipy.optimize import nnls

    normals, needed = np.vstack([basis, -basis]), np.concatenate([low, -high])
    binding = np.isfinite(needed) & (np.abs(normals).max(axis=1) > _ROUNDING)
    unit = max(needed.max(), np.finfo(float).tiny)
    system = np.vstack([normals[binding].T, needed[binding] / unit - _ROUNDING / 10])
    target = np.eye(len(system))[-1]
    residual = system @ nnls(system, target, maxiter=100 * system.shape[1])[0] - target
    return basis @ residual[:-1] * (-unit / residual[-1])


def flat_part(hessian: np.ndarray, metric: np.ndarray, least: float, free: np.ndarray) -> np.ndarray | None:
    """The projection on the directions among the `free` unknowns with less than this curvature, if any."""
    metric = metric.compress(free, 0).compress(free, 1) + _METRIC_FLOOR * np.eye(free.sum())
    excess = hessian.compress(free, 0).compress(free, 1) - least * metric
    if has_cholesky(excess) or not np.isfinite(excess.sum()):
        return None
    values, vectors = scipy.linalg.eigh(excess, metric)
    projection, flat = np.zeros_like(hessian), vectors[:, values <= 0]
    projection[np.ix_(free, free)] = flat @ (flat.T @ metric)
    return projection

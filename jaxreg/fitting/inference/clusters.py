"""The rows' scores, summed within clusters block by block (Liang and Zeger, 1986)."""

import numpy as np

from jaxreg.fitting.inference.coordinates import Whitened, lengths
from jaxreg.fitting.inference.covariance import NoErrorsError
from jaxreg.fitting.inference.reference import Support

Totals = list[tuple[np.ndarray, np.ndarray]]
"""Parts, each with distinct codes and the sum of each one's scores."""
Weighted = tuple[np.ndarray, np.ndarray]
"""A weight for each row, and a table of the rows."""


def totals(codes: np.ndarray, *tables: Weighted) -> Totals:
    """The clusters' weighted sums of each table, side by side."""
    from scipy.sparse import csc_array

    groups, index = np.unique(codes, return_inverse=True)
    starts, shape = np.arange(len(index) + 1), (len(groups), len(index))
    found = [csc_array((weights, index, starts), shape) @ table for weights, table in tables]
    return [(groups, np.hstack(found))]


def merge(first: Totals, second: Totals) -> Totals:
    # Joining only when the parts have doubled keeps time linear, and memory in step with the clusters.
    parts = first + second
    return _joined(parts) if sum(len(codes) for codes, _ in parts) > 2 * len(parts[0][0]) else parts


def sums(parts: Totals) -> np.ndarray:
    """A row for each cluster."""
    [(groups, scores)] = _joined(parts)
    if len(groups) < 2:
        raise NoErrorsError("groups puts every row in one cluster; clustered errors need at least two.")
    return scores


def correction(n_groups: int, n_rows: int, residual_dof: float) -> float:
    """The usual factor on a clustered covariance, for small samples."""
    return n_groups / (n_groups - 1) * (n_rows - 1) / residual_dof


def design_tables(whitened: Whitened, z: np.ndarray, information: np.ndarray) -> list[Weighted]:
    """What `support` needs summed within clusters, for rows `z` in coordinates where the Hessian is 1."""
    squared_influences = z @ whitened.axes.T
    squared_influences **= 2
    return [(information, table) for table in (np.ones((len(z), 1)), z, squared_influences)]


def support(whitened: Whitened, design_sums: np.ndarray, factor: float) -> Support:
    """From the clusters' sums of `design_tables`. `factor` is the correction that the covariance has had.

    A cluster's share of a parameter's variance comes from its mean and from the contrasts within it. The fit
    absorbs the first by the mean's leverage, and the second by at least that part's own size.
    """
    information, z_sums, shares = np.split(design_sums, [1, 1 + whitened.basis.shape[1]], axis=1)
    means = z_sums / np.sqrt(np.maximum(information, np.finfo(float).tiny))
    mean_leverage = np.sum(means**2, axis=1, keepdims=True)
    between = (means @ whitened.axes.T) ** 2
    within = shares - between
    kept = np.maximum(between * (1 - mean_leverage) + within * (1 - within), 0)
    retained = kept.sum(axis=0)
    # Satterthwaite's ratio, with the same bound on the pairs of clusters as for single rows.
    dof = retained**2 / np.maximum(np.sum(kept * shares, axis=0), np.finfo(float).tiny)
    return Support(lengths(whitened.basis) ** 2, factor * retained, np.maximum(dof, 1))


def _joined(parts: Totals) -> Totals:
    codes, table = map(np.concatenate, zip(*parts, strict=True))
    return totals(codes, (np.ones(len(codes)), table))

"""The rows' scores, summed within clusters block by block (Liang and Zeger, 1986)."""

import numpy as np

from jaxreg.inference.covariance import NoErrorsError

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
    return [(groups, np.hstack(found) if len(found) > 1 else found[0])]


def merge(first: Totals, second: Totals) -> Totals:
    # Joining only when the parts have doubled keeps time linear, and memory in step with the clusters.
    parts = first + second
    return joined(parts) if sum(len(codes) for codes, _ in parts) > 2 * len(parts[0][0]) else parts


def sums(parts: Totals) -> tuple[np.ndarray, np.ndarray]:
    """The clusters' codes, and a row of sums for each."""
    [(groups, scores)] = joined(parts)
    if len(groups) < 2:
        raise NoErrorsError("groups puts every row in one cluster; clustered errors need at least two.")
    return groups, scores


def correction(n_groups: int, n_rows: int, residual_dof: float) -> float:
    """The usual factor on a clustered covariance, for small samples."""
    return n_groups / (n_groups - 1) * (n_rows - 1) / residual_dof


def meat(scores: np.ndarray, n_rows: int, residual_dof: float) -> np.ndarray:
    """From a row of summed scores for each cluster."""
    return scores.T @ scores * correction(len(scores), n_rows, residual_dof)


def joined(parts: Totals) -> Totals:
    if len(parts) == 1:
        return parts
    codes, table = map(np.concatenate, zip(*parts, strict=True))
    return totals(codes, (np.ones(len(codes)), table))

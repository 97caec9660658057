"""The rows' scores, summed within clusters block by block (Liang and Zeger, 1986)."""

import numpy as np

Totals = list[tuple[np.ndarray, np.ndarray]]
"""Parts, each with distinct codes and the sum of each one's scores."""


def totals(codes: np.ndarray, scores: np.ndarray) -> Totals:
    from scipy.sparse import csc_array

    groups, index = np.unique(codes, return_inverse=True)
    members = csc_array((np.ones(len(index)), index, np.arange(len(index) + 1)), (len(groups), len(index)))
    return [(groups, members @ scores)]


def merge(first: Totals, second: Totals) -> Totals:
    # Joining only when the parts have doubled keeps time linear, and memory in step with the clusters.
    parts = first + second
    return _joined(parts) if sum(len(codes) for codes, _ in parts) > 2 * len(parts[0][0]) else parts


def meat(parts: Totals, n_rows: int, residual_dof: float) -> tuple[np.ndarray, int]:
    """The totals' squares, with the usual correction for small samples, and the number of clusters."""
    [(groups, scores)] = _joined(parts)
    if (count := len(groups)) < 2:
        raise ValueError("groups puts every row in one cluster; clustered errors need at least two.")
    return scores.T @ scores * (count / (count - 1) * (n_rows - 1) / residual_dof), count


def _joined(parts: Totals) -> Totals:
    return totals(*map(np.concatenate, zip(*parts, strict=True)))

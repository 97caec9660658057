"""Put a point exactly on a face of a polyhedron: ties and zeros to the last bit, other rows to rounding."""

from typing import Any

import numpy as np

from jaxreg.backend import EPS

_REFINEMENTS = 2  # The second takes off the rounding of the first.
_DEPENDENT = 1e-14  # Rows of unit length with a smaller singular value say the same.


def nearest_on_face(
    point: np.ndarray, is_fixed: np.ndarray, rows: Any, targets: np.ndarray, metric: np.ndarray
) -> np.ndarray:
    """The nearest point with `rows @ x = targets` that keeps the fixed entries, in a diagonal metric."""
    point, is_fixed = point.copy(), is_fixed.copy()
    row, column = rows.nonzero()
    entries, counts = rows[row, column] if len(row) else np.zeros(0), np.bincount(row, minlength=len(targets))

    alone = counts[row] == 1
    point[column[alone]], is_fixed[column[alone]] = targets[row[alone]] / entries[alone], True
    is_tie = (counts == 2) & (targets == 0)
    paired = is_tie[row]
    leaders, ratios, closes_cycle = _tied(len(point), column[paired].tolist(), entries[paired].tolist())

    # Each set of tied entries is one unknown: that of its leader.
    weights = np.bincount(leaders, metric * ratios**2, len(point))
    is_free = weights > 0
    values = np.bincount(leaders, metric * ratios * (point - ratios * point[leaders]), len(point))
    values = point + values / np.where(is_free, weights, 1)
    values[leaders[is_fixed]], is_free[leaders[is_fixed]] = (point / ratios)[is_fixed], False

    is_general = counts > 1
    is_general[is_tie] = closes_cycle
    if is_general.any() and is_free.any():
        general = rows[np.flatnonzero(is_general)]
        general = general if isinstance(general, np.ndarray) else general.toarray()
        reduced = np.zeros_like(general)
        np.add.at(reduced.T, leaders, (general * ratios).T)
        units = weights[is_free] ** -0.5
        reduced = reduced[:, is_free] * units
        lengths = np.linalg.norm((general * ratios * is_free[leaders]) / np.sqrt(weights[leaders]), axis=1)
        lengths += lengths == 0
        inverse = np.linalg.pinv(reduced / lengths[:, None], _DEPENDENT)
        before = values[is_free]
        for _ in range(_REFINEMENTS):
            misses = general @ (ratios * values[leaders]) - targets[is_general]
            values[is_free] -= units * (inverse @ (misses / lengths))
        # Where the rows meet only at zero, what rounding leaves of the point would lie outside some of them.
        after = values[is_free]
        is_cancelled = abs(after) / units <= EPS * np.linalg.norm((after - before) / units)
        values[is_free] = np.where(is_cancelled & reduced.any(axis=0), 0, after)
    return ratios * values[leaders]


def _tied(size: int, columns: list[int], entries: list[float]) -> tuple[np.ndarray, np.ndarray, list[bool]]:
    """Union-find over ties `a x[i] + b x[j] = 0`, listed in pairs, so that `x = ratios * x[leaders]`.

    It also says which ties joined nothing new.
    """
    leaders, ratios, closes_cycle = list(range(size)), [1.0] * size, []
    members = {j: [j] for j in columns}
    for i, j, a, b in zip(columns[::2], columns[1::2], entries[::2], entries[1::2], strict=True):
        closes_cycle.append(leaders[i] == leaders[j])
        if closes_cycle[-1]:
            continue
        if len(members[leaders[i]]) < len(members[leaders[j]]):
            i, j, a, b = j, i, b, a
        factor, joining = -a * ratios[i] / (b * ratios[j]), members.pop(leaders[j])
        members[leaders[i]] += joining
        for k in joining:
            leaders[k], ratios[k] = leaders[i], factor * ratios[k]
    return np.array(leaders, int), np.array(ratios), closes_cycle

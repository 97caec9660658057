"""The directions in which estimates can vary under linear equality constraints."""

import numpy as np
import scipy.linalg

_INDEPENDENT = 1e-11  # Of rows and directions of unit length: a smaller singular value is rounding.


def split(
    equalities: np.ndarray, directions: np.ndarray, terms: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A pseudo-inverse of `equalities @ directions`, and an orthonormal basis of its null space.

    `terms` are the sizes of what was added up to make `directions`.
    """
    sizes = np.linalg.norm(abs(equalities) @ abs(directions if terms is None else terms), axis=1)
    sizes += sizes == 0
    left, values, right = scipy.linalg.svd(equalities @ directions / sizes[:, None])
    rank = np.count_nonzero(values > _INDEPENDENT)
    return right[:rank].T / values[:rank] @ left[:, :rank].T / sizes, right[rank:].T


def within(equalities: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The combinations of these columns that break no equality."""
    return (
        directions @ split(equalities, directions)[1] if len(equalities) and directions.size else directions
    )


def fixed(equalities: np.ndarray) -> np.ndarray:
    """Which parameters the equalities leave no freedom."""
    widths = abs(equalities).max(axis=0)
    free = split(equalities / (widths + (widths == 0)), np.eye(len(widths)))[1]
    return np.linalg.norm(free, axis=1) < _INDEPENDENT

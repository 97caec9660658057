"""Linear algebra with a symmetric matrix that is known only by its products, and may be indefinite."""

from collections.abc import Callable

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]

_MOST_PRODUCTS, _PRODUCTS_PER_UNKNOWN = 2000, 5  # Rounding can need several times the exact method's steps.
_PROBES = 8  # For each estimate of the rows' lengths.
_POWERS = [0.5] * 8 + [0.2] * 4  # Of those estimates, by sweep. The last sweeps average their noise out.
_NOISY_DEVIATION, _NOISY_RANGE = 0.6, 5  # What noise alone gives the logarithms of equal lengths.


def conjugate_gradients(
    times: Product, right: np.ndarray, shift: float, accuracy: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """An approximate `x` with `(H + shift) x = right`, and any direction of negative curvature met.

    It stops at the first such direction (Steihaug, 1983). SciPy's `cg` steps along it, uphill, and does not
    reveal it; yet that direction is what leaves a saddle, and what shows that a point is one.
    """
    solution, residual, direction = np.zeros_like(right), right, right
    squares = first = right @ right
    for _ in range(min(_PRODUCTS_PER_UNKNOWN * len(right), _MOST_PRODUCTS)):
        if squares <= accuracy**2 * first:
            break
        product = times(direction) + shift * direction
        if not direction @ product > 0:
            return solution, direction
        step = squares / (direction @ product)
        solution, residual = solution + step * direction, residual - step * product
        squares, before = residual @ residual, squares
        direction = residual + squares / before * direction
    return solution, None


def equilibrated(times: Product, roots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scales under which every row has a length near 1, from random products (Ruiz, 2001)."""
    for sweep, power in enumerate(_POWERS):
        probes = (rng.random(len(roots)) - 0.5 for _ in range(_PROBES))  # Their variance is 1 / 12.
        lengths = np.sqrt(12 / _PROBES * sum((times(probe / roots) / roots) ** 2 for probe in probes))
        known = np.isfinite(lengths) & (lengths > 0)
        if not known.any():
            break
        logs = np.log(lengths[known])
        if sweep == 0 and logs.std() < _NOISY_DEVIATION and np.ptp(logs) < _NOISY_RANGE:
            return roots * np.exp(logs.mean() / 2)
        roots = roots * np.where(known, lengths, np.exp(logs.mean())) ** power
    return roots

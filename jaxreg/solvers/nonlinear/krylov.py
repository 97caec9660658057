"""Linear algebra with a Hessian that is known only by its products."""

from collections.abc import Callable

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]


def conjugate_gradients(
    times: Product, right: np.ndarray, shift: float, accuracy: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """An approximate `x` with `(H + shift) x = right`, and any direction of negative curvature met."""
    solution, residual, direction = np.zeros_like(right), right, right
    squares = first = right @ right
    for _ in range(min(5 * len(right), 2000)):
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
    """Scales under which every row of the Hessian has a length near 1, from random products (Ruiz, 2001)."""
    for turn in range(12):
        probes = (rng.random(len(roots)) - 0.5 for _ in range(8))
        lengths = np.sqrt(1.5 * sum((times(probe / roots) / roots) ** 2 for probe in probes))
        known = np.isfinite(lengths) & (lengths > 0)
        if not known.any():
            break
        logs = np.log(lengths[known])
        # The estimates are noisy, so rows that differ little are better treated alike.
        if not turn and logs.std() < 0.6 and np.ptp(logs) < 5:
            return roots * np.exp(logs.mean() / 2)
        roots = roots * np.where(known, lengths, np.exp(logs.mean())) ** (0.5 if turn < 8 else 0.2)
    return roots

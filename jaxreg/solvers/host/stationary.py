"""What kind of point an objective has where its gradient is zero."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.problem.function import Derivatives

DENSE = 100
"""The most parameters for which Newton's method forms the Hessian, at one product for each."""
Product = Callable[[np.ndarray], np.ndarray]

SADDLE = "The gradient is zero, but at a saddle point, not a minimum. Leave solver out."
UNBOUNDED = "The objective falls without bound, so it has no minimum. Check its sign."
FADING = (
    "The objective keeps falling, ever more slowly, so it has no minimum along this path (as when classes "
    "are separated). Add a penalty, or start elsewhere."
)


class Stationary(NamedTuple):
    kind: str
    """One of "minimum", "flat" (the value stays the same along some direction), "saddle" and "unknown"."""
    failure: str | None = None
    lower: np.ndarray | None = None
    """At a saddle, a point nearby with a lower value."""


def examine(derivatives: Derivatives, point: np.ndarray, start: np.ndarray) -> Stationary:
    """Judge by the Hessian, and by values nearby along the directions where it has no clear curvature."""
    value, gradient = derivatives.value_and_gradient(point)
    if not np.isfinite(1e10 * (gradient @ gradient)):
        return Stationary("unknown", UNBOUNDED)
    weak, roots = _weak_directions(derivatives, point, start)
    if not weak.size:
        return Stationary("minimum")
    # A parameter that starts at zero has no size of its own, so it takes one from the others.
    borrowed = np.minimum((roots * abs(start)).max() / roots, 1) if start.any() else 1
    extent = np.maximum(abs(point), np.where(start == 0, borrowed, abs(start)))
    travel = weak @ (((point - start) * roots) @ weak)
    mixed = weak @ np.random.default_rng(0).standard_normal((weak.shape[1], 4 * (weak.shape[1] > 1)))
    rounding = 1e-14 * (abs(value) + abs(gradient) @ extent)
    flat, signs = False, np.random.default_rng(0).standard_normal(len(point))
    for direction in [travel, *weak.T[:6], *mixed.T][not travel.any() :]:
        move = direction / roots / abs(direction / roots / extent).max()
        if fades(derivatives, point, 0.3 * move, value + rounding):
            return Stationary("unknown", FADING)
        size = abs(point) + abs(move)
        noise = 1e-24 * abs(derivatives.hessian_times(point, size * signs)) @ size
        for side in (move, -move):
            for length in (1e-6, 1e-4, 1e-2, 1e-1):
                trial = point + length * side
                there = derivatives.value_and_gradient(trial)[0]
                # A convex function stays above its tangent, however much of a slope is left.
                if there < value + 2 * min(gradient @ side * length, 0) - rounding - noise:
                    return Stationary("saddle", SADDLE, trial)
                if not there <= value + rounding + noise:
                    break
            else:
                flat = True
    return Stationary("flat" if flat else "minimum")


def _weak_directions(
    derivatives: Derivatives, point: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Orthonormal directions of negative or faint curvature, in units of that here or at the start."""
    if len(point) <= DENSE:
        hessian, before = (
            np.nan_to_num(derivatives.hessian(at), posinf=0, neginf=0) for at in (point, start)
        )
        roots = np.sqrt(np.maximum(abs(hessian.diagonal()), abs(before.diagonal())))
        roots = np.where(roots > 0, roots, 1)
        values, vectors = np.linalg.eigh(hessian / np.outer(roots, roots))
        return vectors[:, values < 1e-6], roots
    rng, (here, there) = (
        np.random.default_rng(0),
        (partial(derivatives.hessian_times, at) for at in (point, start)),
    )
    roots = np.maximum(*(equilibrated(times, np.ones_like(point), rng) for times in (here, there)))

    def scaled(vector: np.ndarray) -> np.ndarray:
        return here(vector / roots) / roots

    # From a random right side, conjugate gradients meet any negative curvature (Royer, O'Neill and Wright,
    # 2020). If there is none, their solution leans towards the faintest.
    solution, downward = conjugate_gradients(
        scaled, rng.standard_normal(len(point)), 1e-12, 1e-3 / len(point)
    )
    direction = solution if downward is None else downward
    direction = direction / np.linalg.norm(direction)
    return direction[:, None][:, : int(direction @ scaled(direction) < 1e-6)], roots


def fades(
    derivatives: Derivatives, point: np.ndarray, move: np.ndarray, ceiling: float, far: float = 10
) -> bool:
    """Whether the slope along a line dies away without ever turning."""
    values, gradients = zip(
        *(derivatives.value_and_gradient(point + t * move) for t in (-1, 0, 1, far)), strict=True
    )
    behind, here, ahead, _ = np.array(gradients) @ move
    # A slope of exactly zero has underflowed if the one behind is minute; otherwise it is a true floor.
    sloping = here < 0 or (here == 0 and behind > -1e-50)
    return bool(behind < 1e3 * min(here, -abs(ahead)) and sloping and np.max(values[2:]) <= ceiling)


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

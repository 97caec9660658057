"""Chords that break Jensen's inequality by more than rounding."""

from dataclasses import dataclass

import numpy as np

from jaxreg.backend import EPS
from jaxreg.convexity.search.probes import Probes
from jaxreg.convexity.search.sampling import Sampler, rounded
from jaxreg.linalg.compensated import two_sum

_RUNS = 8


@dataclass(frozen=True)
class Violation:
    """The function is `values` at `a`, half way, and at `b`."""

    a: np.ndarray
    b: np.ndarray
    values: np.ndarray

    @property
    def merit(self) -> float:
        return float(_merit(self.a, self.b, self.values))


def _gap(values: np.ndarray) -> np.ndarray:
    return values[1] - (0.5 * values[0] + 0.5 * values[2])


def _merit(a: np.ndarray, b: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Highest for a violation that is plain, in relative and absolute terms, at points of everyday size."""
    plainness = np.clip(_gap(values) / (np.abs(values).sum(axis=0) + 1e-3), 1e-300, 0.05)
    size = np.maximum(np.abs(a), np.abs(b)).max(axis=-1, initial=1e-300)
    return np.log10(plainness) - 0.2 * np.abs(np.log10(size))


def _stands_out(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values).all(axis=0) & (_gap(values) > 32 * EPS * np.abs(values).sum(axis=0) + 1e-280)


def along(
    probes: Probes, sampler: Sampler, a: np.ndarray, b: np.ndarray
) -> tuple[Violation | None, np.ndarray]:
    """Test each chord, its halves and its middle. Also gives the points where the function is not finite."""
    center = 0.5 * a + 0.5 * b
    points = np.array([a, 0.5 * a + 0.5 * center, center, 0.5 * center + 0.5 * b, b])
    values = probes.values(points.reshape(-1, sampler.size)).reshape(5, -1)
    triples = np.array([[0, 2, 4], [0, 1, 2], [1, 2, 3], [2, 3, 4]]).T
    kinds, chords = np.nonzero(_stands_out(values[triples]))
    starts, stops = points[triples[0, kinds], chords], points[triples[2, kinds], chords]
    order = np.argsort(-_merit(starts, stops, values[triples[:, kinds], chords]))
    # Rounding can fill the top of the list, so the rest is sampled too.
    most = int(np.clip(probes.allowance // 200, 2, 64))
    order = np.concatenate([order[:most], sampler.rng.permutation(order[most:])[: 2 * most]])
    found = confirm(probes, sampler, starts[order], stops[order])
    return (found[0] if found else None), points[~np.isfinite(values)]


def confirm(
    probes: Probes, sampler: Sampler, a: np.ndarray, b: np.ndarray, ranked: bool = True
) -> list[Violation]:
    """The chords whose violation at the midpoint survives rounding, in the function or of that point."""
    if not len(a):
        return []
    points = np.array([a, 0.5 * a + 0.5 * b, b])
    values = probes.values(points.reshape(-1, a.shape[1])).reshape(3, -1)
    kept = _stands_out(values)
    points, values = points[:, kept], values[:, kept]
    if not kept.any():
        return []
    flat = points.reshape(-1, a.shape[1])
    noise = (
        np.abs(probes.disturbed_values(flat, _RUNS).reshape(_RUNS, 3, -1) - values).max(axis=0).sum(axis=0)
    )
    # A constant is rounded alike at all three points, so only its effect on the gap counts.
    others = probes.values_with_other_constants(flat, _RUNS).reshape(_RUNS, 3, -1)
    noise = noise + np.abs(_gap(others.swapaxes(0, 1)) - _gap(values)).max(axis=0)
    for nearby in sampler.beside(flat):
        noise = noise + np.abs(probes.values(nearby).reshape(3, -1) - values).max(axis=0)
    # The true midpoint may lie between two floats, on either side of a jump or along a steep slope.
    missed = two_sum(0.5 * points[0], 0.5 * points[2]).low
    beyond = np.where(missed == 0, points[1], np.nextafter(points[1], np.copysign(np.inf, missed)))
    for nudged in (
        beyond,
        np.where(missed > 0, beyond, points[1]),
        np.where(np.arange(a.shape[1]) % 2, beyond, points[1]),
    ):
        noise = noise + np.abs(probes.values(nudged) - values[1])
    order = np.argsort(-_merit(points[0], points[2], values)) if ranked else range(values.shape[1])
    return [
        Violation(points[0, i], points[2, i], values[:, i]) for i in order if _gap(values)[i] > 4 * noise[i]
    ]


def tidy(probes: Probes, sampler: Sampler, found: Violation) -> Violation:
    """A nearby chord that shows the violation more plainly, with ends that are short to print."""
    center, half = 0.5 * found.a + 0.5 * found.b, 0.5 * found.b - 0.5 * found.a
    factors = np.geomspace(1 / 64, 4096, int(np.clip(probes.allowance // 20, 4, 37)))[:, None]
    shrinks = (
        10.0
        ** -np.arange(0, max(1, np.log10(np.abs(center).max() + 1) + 1), max(1, 16 // len(factors)))[:, None]
    )
    centers = np.concatenate([np.broadcast_to(center, (len(factors), len(center))), shrinks * center])
    halves = np.concatenate([factors, shrinks]) * half
    other, _ = along(probes, sampler, sampler.clip(centers - halves), sampler.clip(centers + halves))
    if other and other.merit > found.merit:
        found = other
    length = np.abs(found.b - found.a).max()
    a, b = (
        sampler.clip(np.array([rounded(end, digits, length) for digits in (1, 2, 3)]))
        for end in (found.a, found.b)
    )
    return next(
        (v for v in confirm(probes, sampler, a, b, ranked=False) if v.merit > found.merit - 0.3), found
    )


def undefined_among(probes: Probes, sampler: Sampler, points: np.ndarray) -> np.ndarray | None:
    """A point inside the box where the function has no finite value, and not merely through rounding."""
    points = points[sampler.is_interior(points)]
    if not len(points):
        return None
    points = points[np.argsort(np.abs(np.log10(np.abs(points).max(axis=1) + 1e-3)))[:3]]
    points = np.concatenate([rounded(points, 1, np.abs(points).max(axis=1, keepdims=True)), points])
    values = np.vstack(
        [*map(probes.values, [points, *sampler.beside(points)]), probes.disturbed_values(points, 3 * _RUNS)]
    )
    certain = ~np.isfinite(values).any(axis=0) & sampler.is_interior(points)
    return points[np.argmax(certain)] if certain.any() else None

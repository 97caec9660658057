"""Points and chords in a feasible set, at every scale."""

import numpy as np

from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.search.retraction import contains, retract

_SHAKES = 3
_CLEAR = 1e-6  # The share of a constraint's terms within which a point counts as on its boundary.


class Sampler:
    def __init__(self, feasible: FeasibleSet, seed: int) -> None:
        self.feasible, self.rng = feasible, np.random.default_rng(seed)
        self.low, self.high, self.size = feasible.low, feasible.high, feasible.size

    def clip(self, points: np.ndarray) -> np.ndarray:
        """Points of the set: these, or others near them."""
        return retract(self.feasible, points)

    def beside(self, points: np.ndarray) -> list[np.ndarray]:
        """Points that meet the equalities as nearly as these do, which is only to rounding."""
        if not self.feasible.normals.size:
            return []
        size = self.feasible.equalities.rounding.max()
        shakes = [size * self.rng.uniform(-1, 1, points.shape) for _ in range(_SHAKES)]
        return [points * (1 + side * shake) for shake in shakes for side in (1, -1)]

    def is_interior(self, points: np.ndarray) -> np.ndarray:
        is_off_bounds = np.all((points > self.low) & (points < self.high), axis=-1)
        return is_off_bounds & contains(self.feasible, points, _CLEAR)

    def points(self, count: int, faces: bool = True) -> np.ndarray:
        """Quasi-random points in windows about the origin and the box's ends. The first have scale 1."""
        rng, shape = self.rng, (count, self.size)
        kind = (np.arange(count) % 10)[:, None]
        exponents = np.where(kind < 4, rng.uniform(-0.5, 1.5, (count, 1)), rng.uniform(-8, 12, (count, 1)))
        exponents = np.where(kind == 9, rng.uniform(-6, 6, shape), exponents)
        exponents[:1] = 0
        bounded = np.isfinite(self.low) & np.isfinite(self.high)
        scales = np.where(bounded & np.isin(kind, (0, 1, 2, 4)), np.inf, 10.0**exponents)
        ends = np.where(rng.random(shape) < 0.5, self.low, self.high)
        origin = np.clip(0, self.low, self.high)
        centers = np.where(np.isin(kind, (3, 5, 8)) & np.isfinite(ends), ends, origin)
        fractions = self._fractions(count)
        near, far = np.maximum(centers - scales, self.low), np.minimum(centers + scales, self.high)
        points = near * (1 - fractions) + far * fractions
        if faces:
            on_center = (rng.random((count, 1)) < 0.2) & (
                rng.random(shape) < rng.uniform(0.3, 1.2, (count, 1))
            )
            points = np.where(on_center, centers, points)
        if self.feasible.is_box:
            return self.clip(points)
        # The square favours the boundary, where functions are at their most curved.
        return retract(self.feasible, points, 1 - rng.random(count) ** 2)

    def directions(self, count: int) -> np.ndarray:
        """A mixture of dense, diagonal, sparse and coordinate directions, with a largest entry of 1."""
        rng, shape = self.rng, (count, self.size)
        kind = rng.integers(4, size=(count, 1))
        directions = rng.normal(size=shape)
        directions = np.where(kind == 1, np.sign(directions), directions)
        kept = (kind < 2) | ((kind == 2) & (rng.random(shape) < 1.5 / self.size))
        kept[np.arange(count), rng.integers(self.size, size=count)] = True
        return unit(self.feasible.along(directions * kept))

    def chords(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Half join two points of one scale; the rest are shorter, in assorted directions."""
        centers = self.points(count)
        lengths = self.reach(centers) * 10.0 ** self.rng.uniform(-4, 0.5, (count, 1))
        steps = lengths * self.directions(count)
        long = self.rng.random((count, 1)) < 0.4
        others = np.roll(centers, 10, axis=0)
        return self.clip(np.where(long, centers, centers - steps)), self.clip(
            np.where(long, others, centers + steps)
        )

    def ladders(
        self, centers: np.ndarray, directions: np.ndarray, rungs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Through each centre, chords of every length."""
        exponents = np.linspace(-9, 4, rungs) if rungs > 12 else np.linspace(-5, 1.5, rungs)
        steps = 10.0 ** exponents[:, None, None] * self.reach(centers) * unit(self.feasible.along(directions))
        # A jump shows only to a chord whose midpoint is clear of it, on its upper side.
        middles = centers + steps * np.resize([0, 0.125, -0.125], (rungs, 1, 1))
        return self.clip(middles - steps).reshape(-1, self.size), self.clip(middles + steps).reshape(
            -1, self.size
        )

    def reach(self, points: np.ndarray) -> np.ndarray:
        """A length in keeping with each point's size and with the box."""
        sizes = np.abs(points).max(axis=-1, keepdims=True)
        return np.minimum(np.where(sizes > 1e-9, sizes, 1.0), np.max(self.high - self.low))

    def _fractions(self, count: int) -> np.ndarray:
        """Roberts's additive sequence in a few dimensions. In many it is no better than chance."""
        if self.size > 8:
            return self.rng.random((count, self.size))
        root = 2.0
        for _ in range(40):
            root = (1 + root) ** (1 / (self.size + 1))
        steps = root ** -np.arange(1.0, self.size + 1)
        return (self.rng.random(self.size) + np.arange(count)[:, None] * steps) % 1


def unit(directions: np.ndarray) -> np.ndarray:
    largest = np.abs(directions).max(axis=-1, keepdims=True)
    return np.nan_to_num(directions / np.where(largest > 0, largest, 1.0))


def rounded(values: np.ndarray, digits: int, scale: np.ndarray | float) -> np.ndarray:
    """Round to `digits` figures of `scale`."""
    places = digits - 1 - np.floor(np.log10(np.maximum(scale, 1e-250)))
    up, down = 10.0 ** np.maximum(places, 0), 10.0 ** np.maximum(-places, 0)
    return np.round(values * up / down) * down / up + 0.0

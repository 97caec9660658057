"""The stages of the search, from cheap to thorough. Each has a fixed budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from jaxreg.convexity.feasible import FeasibleSet
from jaxreg.convexity.search import curvature, witnesses
from jaxreg.convexity.search.curvature import Curvatures
from jaxreg.convexity.search.probes import Probes
from jaxreg.convexity.search.sampling import Sampler, rounded
from jaxreg.convexity.search.witnesses import Violation
from jaxreg.jaxprs import Traced

T = TypeVar("T")
Chords = tuple[np.ndarray, np.ndarray]
_NEWTON_STEPS, _DESCENT_STEPS = 30, 6


class Search:
    """Keeps what has been seen. Use it with 64-bit mode on, and NumPy's floating-point warnings off."""

    def __init__(self, program: Traced, feasible: FeasibleSet, seed: int) -> None:
        self.probes, self.sampler = Probes(program, feasible.size), Sampler(feasible, seed)
        self.chords, self.hessians, self.min_eigenvalue = 0, 0, np.nan
        self._not_finite = [np.empty((0, feasible.size))]
        self._rungs = int(np.clip(self.probes.allowance // 100, 6, 28))

    def glance(self) -> Violation | None:
        """Enough to refute most functions that are not convex. A long program's Hessian can wait."""
        share = self.probes.allowance // 10
        points = self.sampler.points(self._affordable(share, 64), faces=False)
        bends = None if self.probes.is_long else self._measure(points)
        return self._first_violation([self._across(bends, 4), self.sampler.chords(min(share // 5, 800) + 2)])

    def scour(self, planes: Sequence[tuple[np.ndarray, float]]) -> Violation | None:
        """Everything else, starting with the planes `a @ x = b` near which a proof failed."""
        return self._first_violation(self._thorough_chords(planes))

    def near(self, center: np.ndarray, directions: np.ndarray) -> Violation | None:
        """Chords of every length through one point."""
        centers = np.broadcast_to(center, directions.shape)
        return self._first_violation([self.sampler.ladders(centers, directions, self._rungs)])

    def undefined_at(self) -> np.ndarray | None:
        return witnesses.undefined_among(self.probes, self.sampler, np.concatenate(self._not_finite))

    def _first_violation(self, stages: Iterable[Chords]) -> Violation | None:
        for a, b in stages:
            if len(a):
                self.chords += len(a)
                found, not_finite = witnesses.along(self.probes, self.sampler, a, b)
                self._not_finite.append(not_finite)
                if found:
                    return witnesses.tidy(self.probes, self.sampler, found)
        return None

    def _thorough_chords(self, planes: Sequence[tuple[np.ndarray, float]]) -> Iterator[Chords]:
        sampler, allowance = self.sampler, self.probes.allowance
        ladders = max(2, allowance // (5 * self._rungs))
        if planes:
            normals, heights = (np.array(column[:ladders]) for column in zip(*planes, strict=True))
            yield sampler.ladders(
                self._project(sampler.points(len(heights), faces=False), normals, heights),
                normals,
                self._rungs,
            )
        bends = self._measure(sampler.points(self._affordable(allowance, 2000), faces=False))
        yield self._across(bends, ladders // 4)
        if switches := self._with_derivatives(self._switch_points):
            centers, normals = switches
            yield sampler.ladders(centers[:ladders], normals[:ladders], self._rungs)
            nearby = sampler.clip(centers + 1e-6 * sampler.reach(centers) * sampler.directions(len(centers)))
            yield self._across(self._measure(nearby[: self._affordable(allowance // 2, 256)]), ladders // 4)
        # A product with a large matrix costs about as much for one point as for eight.
        for _ in range(self._affordable(allowance // 8, _DESCENT_STEPS)):
            if bends and len(bends.points):
                starts = bends.lowest(self._affordable(allowance // _DESCENT_STEPS, 16))
                bends = self._measure(curvature.downhill(self.probes, sampler, starts, min(self._rungs, 10)))
                yield self._across(bends, ladders // 12)
        # Lanczos can miss a small negative eigenvalue beside many large ones, which the whole Hessian shows.
        if bends and curvature.MOST_FOR_HESSIANS < sampler.size <= min(allowance, 2000):
            whole = curvature.by_hessian(self.probes, sampler.feasible, sampler.points(1, faces=False))
            yield self._across(self._note(whole), 1)
        yield sampler.chords(allowance // 5)

    def _affordable(self, evaluations: int, most: int) -> int:
        return int(np.clip(evaluations // curvature.cost(self.sampler.size), 1, most))

    def _measure(self, points: np.ndarray) -> Curvatures | None:
        bends = self._with_derivatives(lambda: curvature.measure(self.probes, self.sampler, points))
        return bends and self._note(bends)

    def _with_derivatives(self, work: Callable[[], T]) -> T | None:
        try:
            return work() if self.probes.differentiable else None
        except (ValueError, NotImplementedError):  # JAX cannot differentiate a while loop or a callback.
            return None

    def _note(self, bends: Curvatures) -> Curvatures:
        self.hessians += len(bends.points)
        self.min_eigenvalue = float(np.fmin.reduce(bends.eigenvalues, initial=self.min_eigenvalue))
        return bends

    def _across(self, bends: Curvatures | None, count: int) -> Chords:
        """Chords in the directions of least curvature."""
        if bends is None:
            return np.empty((0, self.sampler.size)), np.empty((0, self.sampler.size))
        worst = bends.lowest(max(count, 1))
        return self.sampler.ladders(worst.points, worst.directions, self._rungs)

    def _project(self, points: np.ndarray, normals: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Move each point toward its plane `normal @ x = height`, as far as the box allows."""
        excess = (points * normals).sum(axis=1) - heights
        steps = np.nan_to_num(normals * (excess / (normals**2).sum(axis=1))[:, None], posinf=0, neginf=0)
        return self.sampler.clip(points - steps)

    def _switch_points(self) -> Chords:
        """Newton's method on quantities inside the function, to land on its kinks, jumps and narrow bumps."""
        sampler, count = self.sampler, int(np.clip(self.probes.allowance // (2 * _NEWTON_STEPS), 2, 256))
        points, normals = sampler.points(count, faces=False), sampler.directions(count)
        choices = np.column_stack([sampler.rng.permutation(count) / count, sampler.rng.random(count)])
        for _ in range(_NEWTON_STEPS):
            found = np.nan_to_num(self.probes.switches(points, choices), posinf=0, neginf=0)
            normals = np.where(found[:, :-1].any(axis=1, keepdims=True), found[:, :-1], normals)
            points = self._project(points, found[:, :-1], (points * found[:, :-1]).sum(axis=1) - found[:, -1])
        return sampler.clip(rounded(points, 15, np.abs(points))), normals

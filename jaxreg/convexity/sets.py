"""A search for two members of a set whose segment leaves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.domain import Box, Layout, resolve
from jaxreg.convexity.report import NOT_CONVEX, UNKNOWN, paragraphs, show
from jaxreg.convexity.search.sampling import Sampler
from jaxreg.runtime import using_xla
from jaxreg.tracing import specialised

_BATCH, _ROUNDS, _BISECTIONS = 2048, 4, 14
_MOST_VARIABLES = 2**17  # The search holds hundreds of points, several times over.


@dataclass(frozen=True, eq=False, repr=False)
class SetReport:
    """The result of `check_set`. A search cannot prove a set convex, so the verdict is never "convex".

    >>> check_set(lambda x: abs(x) <= 1, Box(-2, 2)).verdict
    'unknown'
    """

    verdict: str
    """Either "not convex" or "unknown"."""
    witness: tuple[Any, Any, float] | None
    """`(a, b, t)`, where `a` and `b` are members and `t*a + (1-t)*b` is not."""
    members: int
    """How many members were found."""
    segments: int
    """How many segments between them were tested."""

    def __repr__(self) -> str:
        if self.witness:
            a, b = map(show, self.witness[:2])
            return paragraphs(
                "not convex: a segment leaves the set.",
                [f"It holds {a} and {b}, but not the point half way."],
            )
        if self.members < 2:
            return paragraphs(
                "unknown: too few members were found.", ["Try a box that fits the set more closely."]
            )
        return paragraphs(
            "unknown: no segment left the set.",
            [f"{self.segments:,} segments between {self.members:,} members were tested."],
        )


def check_set(
    contains: Callable[[Any], Any], box: Box | None = None, *, like: Any = None, seed: int = 0
) -> SetReport:
    """Look, within a box, for two points that satisfy `contains` while their midpoint does not.

    `contains` gives one truth value for one point. It may be plain Python, though JAX is searched faster.

    >>> check_set(lambda x: x @ x >= 1, Box(-2, 2), like=np.zeros(2)).verdict
    'not convex'
    """
    if not callable(contains):
        raise TypeError(f"contains must be a function, not {type(contains).__name__}.")
    low, high, layout = resolve(box, like, _MOST_VARIABLES)
    sampler, segments = Sampler(low, high, seed), 0
    with using_xla(), np.errstate(all="ignore"):
        inside, batch = _vectorised(contains, layout)
        points = sampler.points(_ROUNDS * batch)
        verdicts = inside(points)
        members, outside = points[verdicts], points[~verdicts]

        def some(pool: np.ndarray, count: int) -> np.ndarray:
            return pool[sampler.rng.integers(len(pool), size=count)]

        for _ in range(_ROUNDS if len(members) else 0):
            a, b = some(members, batch), some(members, batch)
            if len(outside):
                # A shallow dent shows only between members that are near the boundary and near each other.
                start, stop = some(members, batch // 8), some(outside, batch // 8)
                aside = (
                    sampler.reach(stop)
                    * 10 ** sampler.rng.uniform(-3, 0, (len(stop), 1))
                    * sampler.directions(len(stop))
                )
                edges = [_to_boundary(inside, start, end) for end in (stop, sampler.clip(stop + aside))]
                a, b = np.concatenate([a, edges[0]]), np.concatenate([b, edges[1]])
                members = np.concatenate([members, *edges])
            segments += len(a)
            left = ~inside(0.5 * a + 0.5 * b)
            if (ends := _clearest(inside, sampler, a[left], b[left])) is not None:
                first, second = map(layout.unflatten, ends)
                return SetReport(NOT_CONVEX, (first, second, 0.5), len(members), segments)
    return SetReport(UNKNOWN, None, len(members), segments)


def _vectorised(
    contains: Callable[[Any], Any], layout: Layout
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """`contains` for rows of flat points, and how many it can afford at a time."""

    def one(point: Any, xp: Any) -> Any:
        answer = xp.asarray(contains(layout.unflatten(point)))
        if answer.size != 1 or answer.dtype != bool:
            raise ValueError(
                f"contains must return one truth value, not {answer.dtype} of shape {answer.shape}."
            )
        return answer.reshape(())

    batch = max(64, min(_BATCH, 2**19 // layout.size))
    try:
        compiled = specialised(jax.vmap(lambda point: one(point, jnp)), np.zeros((batch, layout.size)))
    except TypeError:
        return lambda points: np.array([one(point, np) for point in points], dtype=bool), batch // 4

    def inside(points: np.ndarray) -> np.ndarray:
        padded = np.resize(points, (-(-len(points) // batch), batch, layout.size))
        return np.array([compiled(block) for block in padded], dtype=bool).ravel()[: len(points)]

    return inside, batch


def _to_boundary(
    inside: Callable[[np.ndarray], np.ndarray], members: np.ndarray, others: np.ndarray
) -> np.ndarray:
    for _ in range(_BISECTIONS):
        middle = 0.5 * members + 0.5 * others
        held = inside(middle)[:, None]
        members, others = np.where(held, middle, members), np.where(held, others, middle)
    return members


def _clearest(
    inside: Callable[[np.ndarray], np.ndarray], sampler: Sampler, a: np.ndarray, b: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """A pair about 1 apart whose three answers survive a small disturbance, and so are not rounding."""
    order = np.argsort(np.abs(np.log10(np.abs(a - b).max(axis=1, initial=0))))[:64]
    a, b = a[order], b[order]
    sure = np.ones(len(a), dtype=bool)
    for points, member in ((a, True), (b, True), (0.5 * a + 0.5 * b, False)):
        for shake in 1e-10 * sampler.rng.uniform(-1, 1, (4, *points.shape)):
            sure &= (inside(points * (1 + shake)) == member) & (inside(points * (1 - shake)) == member)
    return (a[np.argmax(sure)], b[np.argmax(sure)]) if sure.any() else None

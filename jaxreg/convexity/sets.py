"""Whether a set is convex: a proof from its inequalities, or two members whose segment leaves it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.convexity.domain import Box, Layout, resolve
from jaxreg.convexity.names import Names
from jaxreg.convexity.report import CONVEX, NOT_CONVEX, UNKNOWN, abridged, paragraphs, show
from jaxreg.convexity.search.sampling import Sampler
from jaxreg.convexity.variables import Variables
from jaxreg.jaxprs import traced
from jaxreg.runtime import using_xla
from jaxreg.tracing import specialized

_BATCH, _ROUNDS, _BISECTIONS = 2048, 4, 14
_MOST_VARIABLES = 2**17  # The search holds hundreds of points, several times over.


@dataclass(frozen=True, eq=False, repr=False)
class SetReport:
    """The result of `check_set`.

    >>> check_set(lambda x: abs(x) <= 1, Box(-2, 2)).verdict
    'convex'
    """

    verdict: str
    """Either "convex" (proved), "not convex" (with a witness) or "unknown"."""
    witness: tuple[Any, Any, float] | None
    """`(a, b, t)`, where `a` and `b` are members and `t*a + (1-t)*b` is not."""
    members: int
    """How many members were found."""
    segments: int
    """How many segments between them were tested."""
    steps: tuple[str, ...] = ()
    """The proof."""

    def __repr__(self) -> str:
        if self.verdict == CONVEX:
            return paragraphs("convex: proved.", abridged(self.steps))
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
    contains: Callable[[Any], Any],
    box: Box | None = None,
    *,
    like: Any = None,
    constraints: Any = None,
    seed: int = 0,
) -> SetReport:
    """Prove convex the part of a box where `contains` holds, or find two members whose midpoint is none.

    `contains` gives one truth value for one point. A proof needs JAX code that joins tests such as
    `convex <= concave` by `&` and `all`. Plain Python is only searched. `constraints` are as in `check`.

    >>> check_set(lambda x: x @ x >= 1, Box(-2, 2), like=np.zeros(2)).verdict
    'not convex'
    """
    if not callable(contains):
        raise TypeError(f"contains must be a function, not {type(contains).__name__}.")
    low, high, layout = resolve(box, like, _MOST_VARIABLES)
    variables = Variables.under(constraints, low, high, layout)
    sampler, segments = Sampler(variables.feasible, seed), 0
    with using_xla(), np.errstate(all="ignore"):
        test = partial(_test, contains, layout, variables)
        inside, batch = _vectorised(test, sampler.size)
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
                first, second = (layout.unflatten(variables.input_at(end)) for end in ends)
                return SetReport(NOT_CONVEX, (first, second, 0.5), len(members), segments)
        steps = _proof(test, variables, Names.of(contains, (), layout, variables))
    return SetReport(CONVEX if steps else UNKNOWN, None, len(members), segments, steps)


def _test(contains: Callable[[Any], Any], layout: Layout, variables: Variables, xp: Any, point: Any) -> Any:
    answer = xp.asarray(contains(layout.unflatten(variables.input_at(point))))
    if answer.size != 1 or answer.dtype != bool:
        raise ValueError(f"contains must return one truth value, not {answer.dtype} of shape {answer.shape}.")
    return answer.reshape(())


def _proof(test: Callable[[Any, Any], Any], variables: Variables, names: Names) -> tuple[str, ...]:
    """The steps, or none."""
    from jaxreg.convexity.algebra.polynomials import GiveUp
    from jaxreg.convexity.predicates import excesses
    from jaxreg.convexity.proof.attempt import prove

    shape = (variables.feasible.size,)
    try:
        program = traced(partial(excesses, traced(partial(test, jnp), shape)), shape)
    except (TypeError, GiveUp):  # It is plain Python, or no conjunction.
        return ()
    attempt = prove(program, variables.feasible, names, infinities_count=True)
    conclusion = "So the set is an intersection of sublevel sets of convex functions."
    return (*attempt.steps, conclusion) if attempt.proved else ()


def _vectorised(test: Callable[[Any, Any], Any], size: int) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """The test for rows of points, and how many it can afford at a time."""
    batch = max(64, min(_BATCH, 2**19 // size))
    try:
        compiled = specialized(jax.vmap(partial(test, jnp)), np.zeros((batch, size)))
    except TypeError:
        return lambda points: np.array([test(np, point) for point in points], dtype=bool), batch // 4

    def inside(points: np.ndarray) -> np.ndarray:
        padded = np.resize(points, (-(-len(points) // batch), batch, size))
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

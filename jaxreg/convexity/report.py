"""What a check found, and how it reads."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

CONVEX, NOT_CONVEX, UNKNOWN = "convex", "not convex", "unknown"
_MOST_STEPS, _MOST_SHOWN = 60, 16


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `check`. Print it for the proof, the chord, or what was tried.

    >>> from jaxreg.convexity import Box, check
    >>> report = check(lambda x: 3 * x**2, Box())
    >>> report.verdict, report.strict, report.strong_convexity, report.smoothness
    ('convex', True, 6.0, 6.0)
    """

    verdict: str
    """Either "convex" (proved), "not convex" (with a witness) or "unknown"."""
    witness: tuple[Any, Any, float] | None = None
    """`(a, b, t)` with `fn(t*a + (1-t)*b) > t*fn(a) + (1-t)*fn(b)`, in the shape of the input."""
    witness_values: tuple[float, float, float] | None = None
    """The function at `a`, at the point between, and at `b`."""
    min_eigenvalue: float = np.nan
    """The least eigenvalue of the Hessian that was seen; NaN if `hessians` is zero.

    It is negative only with a witness: without one, a negative eigenvalue may be rounding and counts as 0.
    """
    steps: tuple[str, ...] = ()
    """The proof, from the inside out."""
    strict: bool | None = None
    """Whether it is strictly convex; None if that is not established."""
    strong_convexity: float | None = None
    """A positive number that no eigenvalue of the Hessian falls below."""
    smoothness: float | None = None
    """A Lipschitz constant of the gradient."""
    obstacle: str | None = None
    """What stopped the proof."""
    undefined_at: Any = None
    """A point inside the domain at which the function has no finite value."""
    chords: int = 0
    """How many chords were tested."""
    hessians: int = 0
    """At how many points the curvature was measured."""
    function: Callable[[Any], Any] | None = None
    """The function with its `args` filled in, for plots."""

    def __repr__(self) -> str:
        if self.verdict == CONVEX:
            return paragraphs("convex: proved.", [*abridged(self.steps), *self._constants()])
        lines = []
        if self.witness and self.witness_values:
            head = "not convex: the function passes above one of its chords."
            lines += describe_chord(self.witness, self.witness_values)
        else:
            head = "unknown: neither proved nor refuted."
            lines.append(f"The proof stopped because {self.obstacle}.")
            guided = f", guided by the Hessian at {self.hessians:,} points" if self.hessians else ""
            lines.append(f"No violation was found on {self.chords:,} chords{guided}.")
        if self.undefined_at is not None:
            lines.insert(0, f"It is undefined on part of the domain, as at {show(self.undefined_at)}.")
        return paragraphs(head, lines)

    def plot(self, ax: Any = None) -> Any:
        """Draw the function along its violating chord, and return the axes. Needs matplotlib.

        >>> import matplotlib.figure
        >>> from jaxreg.convexity import check
        >>> check(lambda x: -abs(x), like=0.0).plot(matplotlib.figure.Figure().subplots()).get_xlabel()
        'x'
        """
        from jaxreg.plots.convexity import plot_chord

        return plot_chord(self, ax=ax)

    def _constants(self) -> list[str]:
        lines = []
        if self.strong_convexity:
            lines.append(f"It is strongly convex, with curvature at least {self.strong_convexity:g}.")
        elif self.strict is not None:
            lines.append(
                "It is strictly convex."
                if self.strict
                else "It is not strictly convex: it is straight in some direction."
            )
        if self.smoothness is not None:
            lines.append(f"It is smooth, with curvature at most {self.smoothness:g}.")
        return lines


def abridged(steps: tuple[str, ...]) -> tuple[str, ...]:
    """The steps, or the end of a proof that is too long to read on a screen."""
    if len(steps) <= _MOST_STEPS:
        return steps
    return (f"(The first {len(steps) - _MOST_STEPS:,} steps are in `steps`.)", *steps[-_MOST_STEPS:])


def paragraphs(head: str, lines: Iterable[str]) -> str:
    wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ") for line in lines)
    return "\n".join([head, *wrapped])


def show(point: Any, other: Any = None) -> str:
    """A point in the shape that the user gave, briefly. A long array shows where it differs from `other`."""

    class Text(str):
        __repr__ = str.__str__

    def leaf(array: Any, rival: Any) -> Text:
        if np.size(array) > _MOST_SHOWN and 0 < len(places := np.argwhere(array != rival)) <= 4:
            entries = (f"{array[tuple(place)]:.12g} at {place.tolist()}" for place in places)
            return Text(f"[..., {', '.join(entries)}, ...]")
        text = np.array2string(
            np.asarray(array),
            threshold=_MOST_SHOWN,
            separator=", ",
            formatter={"float_kind": "{:.12g}".format},
        )
        return Text(" ".join(text.split()))

    return repr(jax.tree.map(leaf, point, point if other is None else other))


def describe_chord(witness: tuple[Any, Any, float], values: tuple[float, float, float]) -> list[str]:
    a, b, _ = witness
    chord = 0.5 * values[0] + 0.5 * values[2]
    gap = values[1] - chord
    digits = int(np.clip(3 + np.log10(max(map(abs, values)) / gap), 4, 17))
    return [
        f"At a = {show(a, b)} it is {values[0]:.{digits}g},"
        f" and at b = {show(b, a)} it is {values[2]:.{digits}g}.",
        f"Half way it is {values[1]:.{digits}g}, which is {gap:.3g} above the chord's {chord:.{digits}g}.",
    ]

"""Named parameters: any pytree of numbers, as one vector and back."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.errors import listed
from jaxreg.inputs import arrays


def as_arrays(name: str, tree: Any) -> Any:
    """The pytree with an array for each leaf and each list of numbers. Tracers stay as they are."""
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.core.Tracer) else arrays.numbers(name, leaf),
        tree,
        is_leaf=is_numbers,
    )


def is_numbers(node: Any) -> bool:
    """Whether this is a list that stands for an array."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(isinstance(item, int | float | np.number) or is_numbers(item) for item in node)
    )


def named_leaves(name: str, tree: Any) -> dict[str, Any]:
    """Each leaf under the name by which a message calls it, such as `x['dose']`."""
    pairs = jax.tree.flatten_with_path(tree, is_leaf=is_numbers)[0]
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in pairs}


def _is_pair(item: Any) -> bool:
    return len(item) == 2 if isinstance(item, tuple | list) else getattr(item, "shape", None) == (2,)


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


@dataclass(frozen=True)
class Layout:
    """The structure of the parameters."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    paths: tuple[str, ...]

    @classmethod
    def of(cls, params: Any) -> "Layout":
        pairs, tree = jax.tree.flatten_with_path(params)
        return cls(tree, tuple(leaf.shape for _, leaf in pairs), tuple(_dotted(path) for path, _ in pairs))

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each leaf's numbers start, and where the last one's end."""
        return np.cumsum([0, *map(math.prod, self.shapes)])

    @cached_property
    def _leaves(self) -> dict[str, int]:
        return {path: leaf for leaf, path in enumerate(self.paths)}

    @cached_property
    def names(self) -> list[str]:
        """One per number, such as `rate`, `peak.width` or `heights[2]`."""
        return [
            re.sub(r"^(\d+)", r"params[\1]", path or "params") + (str(list(index)) if index else "")
            for path, shape in zip(self.paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def flat(self, params: Any) -> Array:
        leaves = jax.tree.leaves(params)
        xp = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        return xp.concatenate([xp.ravel(leaf) for leaf in leaves] or [np.zeros(0)])

    def structured(self, points: Array) -> Any:
        """Vectors along the last axis, as pytrees whose leaves have the other axes first."""
        xp = namespace(points)
        parts = [points] if len(self.shapes) == 1 else xp.split(points, self.edges[1:-1], axis=-1)
        leaves = [
            part.reshape(points.shape[:-1] + shape) for part, shape in zip(parts, self.shapes, strict=True)
        ]
        return self.tree.unflatten([leaf[()] for leaf in leaves] if xp is np else leaves)

    def spread(self, argument: str, given: Any, absent: float) -> Array:
        """A value for each number, from one for all, a pytree like the parameters, or a dict of some."""
        pairs = jax.tree.flatten_with_path(given, is_leaf=lambda node: node is None)[0]
        values: Array = np.full(self.edges[-1], absent, float)
        covered = 0
        for path, value in pairs:
            places = self.places(argument, name := _dotted(path))
            covered += len(places)
            if not isinstance(value, jax.core.Tracer):
                value = arrays.numbers(argument, absent if value is None else value)
            value = value.ravel()
            if len(value) not in (1, len(places)):
                subject = name or "start"
                raise ValueError(f"{argument} has {len(value)} numbers for the {len(places)} of {subject}.")
            if namespace(value) is np and namespace(values) is np:
                values[places] = value
            else:
                values = jnp.asarray(values).at[places].set(value)
        if isinstance(given, list | tuple) and covered != self.edges[-1]:
            raise ValueError(
                f"{argument} must have an entry for each of {listed(self.names)}; None leaves one open."
            )
        return values

    def places(self, argument: str, name: str) -> np.ndarray:
        """The positions of the numbers that a name covers. `heights.2` is `heights[2]`."""
        if not name:
            return np.arange(self.edges[-1])
        if (leaf := self._leaves.get(name)) is not None:
            return np.arange(*self.edges[leaf : leaf + 2])
        names, numbered = self.names, not self.paths or not self.paths[0][:1].strip("0123456789")

        def plain(text: str) -> str:
            text = text.replace(", ", ".").replace("[", ".").replace("]", "") + "."
            return text.removeprefix("params.") if numbered else text

        found = [i for i, own in enumerate(names) if plain(own).startswith(plain(name))]
        if not found:
            raise ValueError(f"{argument} names {name!r}, but the parameters are {listed(self.names)}.")
        return np.array(found)

    def columns_of(self, key: Any) -> np.ndarray:
        """The positions that a name or a position stands for. With the next two, it makes this a `Naming`."""
        size = int(self.edges[-1])
        if isinstance(key, int | np.integer) and -size <= key < size:
            return np.array([key % size])
        return self.places("A penalty or constraint", str(key))

    def term_numbers(self) -> np.ndarray:
        """Each leaf is a term."""
        return np.repeat(np.arange(len(self.shapes)), np.diff(self.edges))

    def has_reference(self, key: Any) -> bool:
        return False

    def bounds(self, bounds: Any) -> tuple[Array, Array]:
        """From a tuple `(low, high)`, a dict with such a pair for some names, or SciPy's list of pairs."""
        if isinstance(bounds, list) and bounds and all(map(_is_pair, bounds)):
            bounds = self._by_name(bounds)
        pairs = bounds.values() if isinstance(bounds, Mapping) else [bounds]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError(
                "bounds must be a tuple (low, high), a list of pairs, or a dict of pairs such as "
                '{"rate": (0, None)}.'
            )
        if isinstance(bounds, Mapping):
            bounds = [{name: pair[side] for name, pair in bounds.items()} for side in (0, 1)]
        return self.spread("bounds", bounds[0], -np.inf), self.spread("bounds", bounds[1], np.inf)

    def _by_name(self, pairs: list[Any]) -> dict[str, Any]:
        """A pair for each number in turn, as a dict."""
        way_out = "Write a tuple (low, high), or a dict of pairs."
        if not all(path.replace(".", "").isdigit() for path in self.paths if path) and len(self.names) > 1:
            raise ValueError(f"A list of pairs does not say which name each is for. {way_out}")
        if len(pairs) != len(self.names):
            raise ValueError(
                f"bounds lists {len(pairs)} pairs, but there are {len(self.names)} parameters. {way_out}"
            )
        # Two pairs could be the two sides as well, so only tuples pass for SciPy's.
        if len(pairs) == 2 and not all(isinstance(pair, tuple) for pair in pairs):
            raise ValueError(
                f"bounds={pairs!r} can be read in two ways. Write a tuple (low, high), or a list with a "
                "tuple (low, high) for each parameter."
            )
        return dict(zip(self.names, map(tuple, pairs), strict=True))

    def chosen(self, argument: str, given: Any) -> np.ndarray:
        """Which numbers are meant by a name or position, a list of them, or a pytree of booleans."""
        leaves = list(given) if isinstance(given, set | frozenset) else jax.tree.leaves(given)
        if all(np.asarray(leaf).dtype == bool for leaf in leaves) and leaves:
            return self.spread(argument, given, 0) > 0
        if isinstance(given, Mapping) or not all(isinstance(leaf, str | int | np.integer) for leaf in leaves):
            raise TypeError(f'{argument} must list names, as in ["rate"]; the values come from start.')
        mask = np.zeros(self.edges[-1], bool)
        for name in leaves:
            mask[self.places(argument, str(name))] = True
        return mask


@dataclass(frozen=True)
class Unknowns:
    """Which parameters are fitted, from where and within what bounds."""

    layout: Layout
    start: Array
    """All parameters, flat."""
    free: np.ndarray
    """The positions of those that are fitted; `low` and `high` are theirs."""
    low: Array
    high: Array
    bounded: bool

    @classmethod
    def of(cls, layout: Layout, start: Any, fixed: Any, bounds: Any) -> "Unknowns":
        start, (low, high) = layout.flat(start), layout.bounds((None, None) if bounds is None else bounds)
        held = np.zeros(len(start), bool) if fixed is None else layout.chosen("fixed", fixed)
        if namespace(start) is np:
            start = start.astype(np.float64)
            for j in np.flatnonzero(~np.isfinite(start))[:1]:
                raise ValueError(f"start must be finite, but {layout.names[j]!r} is {start[j]}.")
        if namespace(low) is np and namespace(high) is np:
            for j in np.flatnonzero(~(low <= high) | (low == np.inf) | (high == -np.inf))[:1]:
                raise ValueError(f"bounds leave no value for {layout.names[j]!r}; low must not exceed high.")
            pinned = (low == high) & ~held
            if pinned.any():
                start, held = namespace(start).where(pinned, low, start), held | pinned
        if held.all():
            raise ValueError(
                "start must hold at least one number that is not fixed, or pinned by its bounds."
            )
        free = np.flatnonzero(~held)
        return cls(layout, start, free, low[free], high[free], bounds is not None)

    @property
    def names(self) -> list[str]:
        """Of the free parameters."""
        names = self.layout.names
        return [names[j] for j in self.free]

    def params(self, points: Array, rest: Array | None = None) -> Any:
        """Free values, along the last axis, in the user's structure. Fixed ones take `rest`, or the start."""
        xp, size = namespace(points), len(self.start)
        if len(self.free) < size:
            rest = xp.asarray(self.start if rest is None else rest, points.dtype)
            order = np.arange(size)
            order[self.free] = size + np.arange(len(self.free))
            held = xp.broadcast_to(rest, (*points.shape[:-1], size))
            points = xp.concatenate([held, points], axis=-1)[..., order]
        return self.layout.structured(points)

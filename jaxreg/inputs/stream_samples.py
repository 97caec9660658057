"""A few rows that show what a whole stream would teach an encoder: every level, the ranges, and a sample."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.design import Factor
from jaxreg.inputs.frames import Column, NamedColumns, stacked
from jaxreg.inputs.sources import Source

_ROWS, _CELLS = 2**16, 2**22  # A sample's limits: enough to place knots, and 32 MB.
_MOST_PARTS = 1000  # Each batch's sample has an overhead, however few its rows.
_MOST_CLASSES = 2**16  # More are measurements, whose tally would grow with the stream.


class _Reservoir:
    """Sampling by uniform keys: the rows whose keys are below `rate` are an even sample of all so far.

    The rate only falls, so no row needs a key above it, and only the drawn rows take a random number.
    """

    def __init__(self, size: int) -> None:
        self.size, self.seen, self.random = size, 0, np.random.default_rng(0)

    @property
    def rate(self) -> float:
        return min(self.size / max(self.seen, 1), 1.0)

    def keys(self, count: int) -> np.ndarray:
        """Those of this many more rows; 1 for a row that is not drawn."""
        self.seen += count
        drawn = self.random.choice(count, self.random.binomial(count, self.rate), replace=False)
        keys = np.ones(count)
        keys[np.sort(drawn)] = self.rate * self.random.random(len(drawn))
        return keys


class StreamSample(NamedTuple):
    source: Source
    keys: np.ndarray
    """Each row's key in the reservoir; 1 for a row that is kept for what it holds."""
    seen: int


class ClassTally(NamedTuple):
    """The classes of some rows, with their total weights."""

    labels: Categories
    """Each level once."""
    totals: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, labels: Categories, weights: np.ndarray | None, n_rows: int) -> "ClassTally":
        count = len(labels.levels)
        if count > _MOST_CLASSES:
            raise ValueError(f"y must hold labels, but it has over {_MOST_CLASSES:,} different values.")
        return cls(replace(labels, codes=np.arange(count)), np.bincount(labels.codes, weights, count), n_rows)

    def merge(self, other: "ClassTally") -> "ClassTally":
        first, second = self.labels.levels[0], other.labels.levels[0]
        if isinstance(first, str) != isinstance(second, str):
            raise ValueError(f"y holds both {first!r} and {second!r}. Tell the reader the column's type.")
        if "ordered" in (self.labels.kind, other.labels.kind) and self.labels.levels != other.labels.levels:
            raise ValueError("An ordinal y must declare the same categories, in one order, in every batch.")
        labels = _joined("y", [self.labels, other.labels])
        return ClassTally.of(labels, np.append(self.totals, other.totals), self.n_rows + other.n_rows)


def needs_sample(source: Source) -> bool:
    """Whether the columns depend on the rows: through levels, learned transforms, or a polynomial's basis."""
    if not isinstance(source.inputs, NamedColumns):
        return False
    found = list(_learned(source))
    if len(found) < len(_factors(source)):
        return True  # This batch alone could not teach some transform.
    if any(factor.learned or isinstance(value, Categories) for factor, value in found):
        return True
    return any(power > 2 for _, power in source.design(True).monomials())


def sample_of(sources: Iterable[Source]) -> StreamSample | None:
    """One pass. None if there are no rows."""
    parts: list[StreamSample] = []
    reservoir, count, limit = None, 0, 0
    for source in sources:
        reservoir = reservoir or _Reservoir(_size(source))
        keys = reservoir.keys(len(source.y))
        parts.append(_thinned(StreamSample(source, keys, len(keys)), reservoir.rate))
        count += len(parts[-1].keys)
        if count > limit or len(parts) > _MOST_PARTS:
            parts = [merged(parts)]
            count = len(parts[0].keys)
            limit = 2 * max(count, reservoir.size)
    return merged(parts) if parts else None


def merged(parts: list[StreamSample]) -> StreamSample:
    """What was found in several runs of rows, as if they had been one."""
    sources, seen = [part.source for part in parts], sum(part.seen for part in parts)
    first, count = sources[0], sum(len(part.keys) for part in parts)
    if any(set(source.names) != set(first.names) for source in sources):
        raise ValueError("X must have the same columns on every process.")
    if all(isinstance(source.inputs, np.ndarray) and source.names == first.names for source in sources):
        inputs: Any = np.concatenate([source.inputs for source in sources])
    else:
        tables = [_by_name(source) for source in sources]
        inputs = NamedColumns(
            {name: _joined(name, [own[name] for own in tables]) for name in first.names}, count
        )
        inputs = inputs if isinstance(first.inputs, NamedColumns) else np.asarray(stacked(inputs))
    weights = None if first.weights is None else np.concatenate([source.weights for source in sources])
    frequencies = None if first.frequencies is None else np.concatenate([s.frequencies for s in sources])
    source = replace(first, inputs=inputs, y=np.zeros(count), weights=weights, frequencies=frequencies)
    keys = np.concatenate([part.keys for part in parts])
    return _thinned(StreamSample(source, keys, seen), min(_size(first) / seen, 1))


def _by_name(source: Source) -> dict[str, Column]:
    inputs = source.inputs
    return (
        inputs.columns if isinstance(inputs, NamedColumns) else dict(zip(source.names, inputs.T, strict=True))
    )


def _size(source: Source) -> int:
    return min(_ROWS, _CELLS // (len(source.names) + 1))


def _thinned(found: StreamSample, rate: float) -> StreamSample:
    """A copy of the rows whose keys are below the rate, and of those that show a level or an extreme."""
    source = found.source
    if isinstance(source.inputs, NamedColumns):
        values = [*source.inputs.columns.values(), *(v for f, v in _learned(source) if f.is_expression)]
    else:
        values = [np.asarray(source.inputs).T]
    chosen = found.keys < rate
    for value in values:
        if isinstance(value, Categories):
            witnesses = np.full(len(value.levels) + 1, -1)
            witnesses[value.codes] = np.arange(len(value))
            chosen[witnesses[witnesses >= 0]] = True
        else:
            chosen[value.argmin(axis=-1)] = chosen[value.argmax(axis=-1)] = True
    few = source.take(np.flatnonzero(chosen))
    inputs = few.inputs if isinstance(few.inputs, NamedColumns) else np.asarray(few.inputs)
    bare = replace(few, inputs=inputs, offset=None, sheet=None, kept=None, companions={}, indexes={})
    return StreamSample(bare, found.keys[chosen], found.seen)


def _factors(source: Source) -> list[Factor]:
    return list(dict.fromkeys(factor for term in source.terms for factor in term))


def _learned(source: Source) -> Iterator[tuple[Factor, Column]]:
    for factor in _factors(source):
        # One batch may have too few values for a transform. A real fault shows later, on all rows.
        with suppress(ValueError):
            yield factor.learn(source.inputs)


def _joined(name: str, parts: list[Column]) -> Column:
    if not any(isinstance(part, Categories) for part in parts):
        return np.concatenate(parts)
    if not all(isinstance(part, Categories) for part in parts):
        raise ValueError(f"Column {name!r} holds numbers on some processes and labels on others.")
    # Batches may spell one date in several units. The first spelling names the level.
    spellings: dict[Any, Any] = {}
    levels = united(
        [tuple(spellings.setdefault(part.key(level), level) for level in part.levels) for part in parts]
    )
    codes = np.concatenate([categories(part).recoded(levels, name) for part in parts])
    return replace(parts[0], codes=codes, levels=levels)


def united(lists: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Levels in the order that all lists share, or else sorted."""
    if all(levels == lists[0] for levels in lists):
        return lists[0]
    return tuple(sorted(set().union(*lists), key=lambda level: (isinstance(level, str), level)))

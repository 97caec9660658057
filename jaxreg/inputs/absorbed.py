"""The factors after a formula's `|`, whose effects are absorbed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.indicators import compacted
from jaxreg.inputs import quoting
from jaxreg.inputs.categories import Categories, are_too_many, categories, may_be_rounded
from jaxreg.inputs.frames import Column
from jaxreg.inputs.labels import places_among

_COLUMN = re.compile(r"(C\(\s*)?(?:`(?P<quoted>[^`]*)`|(?P<bare>[^\W\d][\w.]*))(?(1)\s*\))")


def has_bar(formula: Any) -> bool:
    """Whether it is a formula with absorbed factors."""
    return isinstance(formula, str) and "|" in formula and len(quoting.split(formula, "|")) > 1


def split_formula(formula: str) -> tuple[str, dict[str, tuple[str, ...]]]:
    """The part before the bar, and the columns that each factor after it crosses."""
    head, tail, *more = quoting.split(formula, "|")
    if more or "~" not in head:
        raise ValueError(f"Absorbed factors follow one bar, as in 'y ~ a | firm + year', not {formula!r}.")
    factors: dict[frozenset[str], tuple[str, tuple[str, ...]]] = {}
    for term in quoting.split(tail, "+"):
        parts = [_COLUMN.fullmatch(part) for part in quoting.split(term, "^:")]
        if not all(parts):
            raise ValueError(
                f"After the bar in {formula!r}, {term!r} is not a column, nor columns crossed as in "
                "firm^year. Add it to the frame, or put a name with spaces or symbols in backticks."
            )
        columns = tuple(dict.fromkeys(part["bare"] or part["quoted"] for part in parts if part))
        name = (":" if len(quoting.split(term, ":")) > 1 else "^").join(columns)
        factors.setdefault(frozenset(columns), (name, columns))
    return head, dict(factors.values())


def labels_of(name: str, column: Column) -> Categories:
    """A column as a factor's labels, unless it cannot be meant so."""
    labels = categories(column)
    if isinstance(column, Categories) or column.dtype.kind != "f":
        return labels
    if may_be_rounded(column):
        raise ValueError(
            f"Column {name!r} has labels above 2**53, which floats can merge. Make it text, or int64."
        )
    if are_too_many(len(labels.levels), len(column)) and np.any(column % 1 > 0):
        raise ValueError(
            f"Column {name!r} is after the bar, but looks like measurements: it has {len(labels.levels):,} "
            f"different values in {len(column):,} rows. Only factors are absorbed; put it before the bar."
        )
    return labels


@dataclass(frozen=True)
class AbsorbedFactor:
    """A column of labels, or several that are crossed. Its levels are the cells that have a row."""

    name: str
    labels: dict[str, tuple[Any, ...]]
    """Those of each column."""
    cells: np.ndarray
    """For each column, each level's place among its labels."""

    @classmethod
    def of(cls, name: str, columns: Mapping[str, Categories]) -> tuple["AbsorbedFactor", np.ndarray]:
        """The factor, and each row's level."""
        labels = {key: column.levels for key, column in columns.items()}
        cells, codes = _crossed([column.codes for column in columns.values()], labels)
        return cls(name, labels, cells), codes

    @property
    def n_levels(self) -> int:
        return self.cells.shape[1]

    def among(self, codes: np.ndarray) -> tuple["AbsorbedFactor", np.ndarray]:
        """With the levels of these rows alone, and their new codes."""
        used, codes = compacted(codes, self.n_levels)
        return replace(self, cells=self.cells[:, used]), codes

    @cached_property
    def levels(self) -> list[Any]:
        """Labels, or tuples of them for crossed columns."""
        parts = [
            [labels[place] for place in places]
            for labels, places in zip(self.labels.values(), self.cells.tolist(), strict=True)
        ]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    def pruned(self) -> "AbsorbedFactor":
        """Without the labels that no level has, such as those of rows that were dropped."""
        labels, cells = {}, []
        for (key, own), places in zip(self.labels.items(), self.cells, strict=True):
            used, new_places = compacted(places, len(own))
            labels[key] = own if len(used) == len(own) else tuple(own[place] for place in used.tolist())
            cells.append(new_places)
        return replace(self, labels=labels, cells=np.array(cells))

    def codes(self, columns: Mapping[str, Categories]) -> np.ndarray:
        """Each new row's level; -1 where it is none of these."""
        places = np.array(list(self._places(columns)))
        # Crossing the known cells together with the new rows gives both the same numbers.
        cells, both = _crossed(np.hstack([self.cells, np.maximum(places, 0)]), self.labels)
        count = self.cells.shape[1]
        level_of_cell = np.full(cells.shape[1], -1)
        level_of_cell[both[:count]] = np.arange(count)
        return np.where(places.min(axis=0) < 0, -1, level_of_cell[both[count:]])

    def level_in(self, columns: Mapping[str, Categories], row: int) -> Any:
        """What a new row holds, for a message."""
        labels = tuple(columns[key].levels[columns[key].codes[row]] for key in self.labels)
        return labels[0] if len(labels) == 1 else labels

    def _places(self, columns: Mapping[str, Categories]) -> Iterator[np.ndarray]:
        for key, labels in self.labels.items():
            column = columns[key]
            is_same = column.levels == labels
            yield (
                column.codes if is_same else np.array(places_among(column.levels, labels), int)[column.codes]
            )


def _crossed(
    places: Sequence[np.ndarray] | np.ndarray, labels: Mapping[str, tuple[Any, ...]]
) -> tuple[np.ndarray, np.ndarray]:
    """The combinations of the columns' places that occur, in order, and each row's."""
    first, *others = map(len, labels.values())
    keys, codes = compacted(places[0], first)
    cells = keys[None]
    for own, size in zip(places[1:], others, strict=True):
        keys, codes = compacted(codes * size + own, cells.shape[1] * size)
        cells = np.vstack([cells[:, keys // size], keys % size])
    return cells, codes.astype(np.intp, copy=False)

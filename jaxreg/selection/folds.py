"""From the `folds` argument to training and held-out rows, cut into parts that folds can share."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxreg.design.statistics import SufficientStatistics, block_statistics
from jaxreg.inputs import arrays
from jaxreg.inputs.data import Data
from jaxreg.losses import Loss
from jaxreg.objectives import Columns
from jaxreg.rows import Block, Rows, View, add, sparse_safe
from jaxreg.rows.threads import parallel_map
from jaxreg.selection.splits import Pair, group_folds, k_fold, time_folds

T = TypeVar("T")

_TRAIN, _TEST = 1, 2
_MOST_PARTS = 21  # Each keeps a Gram matrix, and each fold merges nearly all of them.


@dataclass(frozen=True)
class Scheme:
    """What decides the folds. `rows` are the positions that may be used."""

    rows: np.ndarray
    folds: Any
    seed: int
    groups: np.ndarray | None
    times: np.ndarray | None
    classes: np.ndarray | None

    @property
    def leaves_one_out(self) -> bool:
        return isinstance(self.folds, str) and self.folds == "loo"

    def pairs(self, data: Data) -> list[Pair]:
        """Each fold's positions in `data`. Leaving out one row at a time is not listed this way."""
        # A `PredefinedSplit` ignores the rows that it is shown, so it is a list of positions like any other.
        rows, folds = self.rows, self.folds.split() if hasattr(self.folds, "test_fold") else self.folds
        groups, times, classes = (
            None if v is None else v[rows] for v in (self.groups, self.times, self.classes)
        )
        if hasattr(folds, "get_n_splits"):
            # A splitter knows time only as the order of the rows.
            rows = rows if times is None else rows[np.argsort(times, kind="stable")]
            return [
                (rows[a], rows[b]) for a, b in folds.split(np.zeros((len(rows), 1)), data.y[rows], groups)
            ]
        if isinstance(folds, Iterable) and not isinstance(folds, str):
            return _given(folds, data, rows)
        if not isinstance(folds, int | np.integer):
            raise ValueError(
                f"folds must be a whole number, a list of (train, held_out) row positions, a scikit-learn "
                f"splitter or, except in a learning curve, 'loo', not {folds!r}."
            )
        if groups is not None:
            pairs = group_folds(groups, int(folds), seed=self.seed)
        elif times is not None:
            pairs = time_folds(times, int(folds))
        else:
            pairs = k_fold(len(rows), int(folds), seed=self.seed, stratify=classes)
        return pairs if len(rows) == len(data.y) else [(rows[a], rows[b]) for a, b in pairs]


def _given(folds: Iterable[Any], data: Data, rows: np.ndarray) -> list[Pair]:
    """The user's own folds, whose positions count the rows as they were passed."""
    origins, n_given = rows if data.kept is None else data.kept[rows], data.resident.n_given
    # A row that was passed is here once, or never, or once for each case that its frequency counts.
    counts, by_origin = np.bincount(origins, minlength=n_given), rows[np.argsort(origins, kind="stable")]
    ends = np.cumsum(counts)

    def cases(side: np.ndarray) -> np.ndarray:
        own = counts[side]
        return by_origin[np.repeat(ends[side] - np.cumsum(own), own) + np.arange(own.sum())]

    pairs = []
    for number, pair in enumerate(folds):
        sides = [np.asarray(side) for side in pair] if isinstance(pair, tuple | list) else []
        sides = [np.flatnonzero(s) if s.dtype == bool and s.shape == (n_given,) else s for s in sides]
        if len(sides) != 2 or any(s.ndim != 1 or (s.size and s.dtype.kind not in "iu") for s in sides):
            raise TypeError(f"Fold {number} must be a pair (train, held_out) of row positions.")
        if any(s.size and not 0 <= s.min() <= s.max() < n_given for s in sides):
            raise ValueError(f"Fold {number} has a position outside 0 to {n_given - 1}.")
        for row in sides[1][np.isin(sides[1], sides[0])][:1]:
            raise ValueError(f"Fold {number} both trains on row {row} and holds it out.")
        train, test = (cases(s.astype(int)) for s in sides)
        if not (len(train) and len(test)):
            raise ValueError(f"Fold {number} has no usable {'held-out' if len(train) else 'training'} rows.")
        pairs.append((train, test))
    if not pairs:
        raise ValueError("folds is empty.")
    return pairs


class Part:
    """Rows that every fold uses all or none of, copied together so that passes over them are fast."""

    def __init__(self, data: Data, positions: np.ndarray) -> None:
        self.data, self.positions = data, positions
        self.statistics: SufficientStatistics | None = None

    def summarized(self, loss: Loss, full: bool = True) -> SufficientStatistics:
        """The sums of one pass, made once; if `full`, with the Gram matrix."""

        @sparse_safe
        def checked(block: Block) -> SufficientStatistics:
            arrays.check_targets(block, loss)
            return block_statistics(block, full)

        if self.statistics is None or (full and self.statistics.moments.scatter is None):
            self.statistics = self.data.rows.reduce(checked, merge=SufficientStatistics.merge)
            if not np.isfinite(self.statistics.moments.squares.sum()):
                self.data.check_finite()
        return self.statistics


class Fold(NamedTuple):
    train: list[Part]
    test: list[Part]
    """Empty for the fit to all rows."""
    source: Data
    pair: Pair

    def training_data(self) -> Data:
        """The training rows in one piece."""
        if len(self.train) == 1:
            return self.train[0].data
        positions, source = self.pair[0], self.source
        return source if len(positions) == len(source.y) else source.take(positions, like=source.encoder)


def columns_of(parts: list[Part], loss: Loss, full: bool = True) -> Columns:
    """The columns on the rows of several parts, from their sums alone."""
    sums = [part.summarized(loss, full) for part in parts]
    statistics = functools.reduce(SufficientStatistics.merge, sums)
    rows = _Chained([part.data.rows for part in parts])
    return Columns(rows, parts[0].data.intercept, full, statistics)


def relearned(data: Data, rows: np.ndarray) -> Data:
    """Some rows, with their own knots and centres. A ridge's basis stays, since the penalties refer to it."""
    expansion = data.encoder.expansion
    return data.take(rows, like=data.encoder if expansion and expansion.mixing else None)


def fold_batches(data: Data, pairs: Iterable[Pair], conditioned: bool, share: bool) -> Iterator[list[Fold]]:
    """The folds in order, in groups that `share` parts. With `conditioned`, columns may change basis."""
    share = share and not data.encoder.learns
    shared = _shared_parts(pairs, len(data.y)) if share and isinstance(pairs, list) else None
    if shared is None:
        for train, test in pairs:
            # Knots, centres and the like are learned from the training rows, and applied to the others.
            learned = data if np.array_equal(train, np.arange(len(data.y))) else relearned(data, train)
            learned = learned.conditioned() if conditioned else learned
            held = [Part(data.take(test, like=learned.encoder), test)] if len(test) else []
            yield [Fold([Part(learned, train)], held, learned, (train, test))]
        return

    def cut(label: int) -> Part:
        positions = np.flatnonzero(labels == label)
        own = data if len(positions) == len(labels) else data.take(positions, like=data.encoder)
        return Part(own, positions)

    (labels, roles), data = shared, data.conditioned() if conditioned else data
    used = roles.any(axis=0)
    with parallel_map(cut, np.flatnonzero(used).tolist()) as made:
        parts = np.array(list(made))
    yield [
        Fold(list(parts[role == _TRAIN]), list(parts[role == _TEST]), data, pair)
        for role, pair in zip(roles[:, used], pairs, strict=True)
    ]


def _shared_parts(pairs: list[Pair], n_rows: int) -> tuple[np.ndarray, np.ndarray] | None:
    """A label per row, equal where every fold treats rows alike, and each fold's role for each label.

    None where there would be many labels, or a fold repeats rows.
    """
    labels, roles = np.zeros(n_rows, np.uint8), np.zeros((0, 1), int)
    for train, test in pairs:
        role = np.zeros(n_rows, np.uint8)
        role[train], role[test] = _TRAIN, _TEST
        if np.count_nonzero(role) < len(train) + len(test):
            return None
        refined = 3 * labels + role
        seen = np.array([code for code in range(3 * roles.shape[1]) if (refined == code).any()])
        if len(seen) > _MOST_PARTS:
            return None
        labels = np.searchsorted(seen, np.arange(256)).astype(np.uint8).take(refined)
        roles = np.vstack([roles[:, seen // 3], seen % 3])
    return labels, roles


class _Chained(View):
    def __init__(self, pieces: list[Rows]) -> None:
        super().__init__(pieces[0])
        self.pieces = pieces
        *self.starts, self.n_rows = itertools.accumulate((piece.n_rows or 0 for piece in pieces), initial=0)

    def reduce(self, block_fn: Callable[..., T], *args: Any, merge: Callable[[T, T], T] = add) -> T:
        def of_piece(piece: Rows, start: int) -> T:
            renumber = sparse_safe(lambda block: block._replace(first=block.first + start))
            return piece.map(renumber, piece.n_columns).reduce(block_fn, *args, merge=merge)

        return functools.reduce(merge, map(of_piece, self.pieces, self.starts))

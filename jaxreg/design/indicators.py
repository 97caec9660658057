"""`Indicators`: the matrix `D` that has a column for each level of each absorbed factor."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.layout import spans_of
from jaxreg.design.strips import Strips

_COUNTED_RANGE = 4  # Keys that range over this many times their number are quicker to count than to sort.


def compacted(keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, which lie in `range(size)`, and each key's place among them."""
    if size > _COUNTED_RANGE * len(keys):
        return np.unique(keys, return_inverse=True)
    is_present = np.zeros(size, bool)
    is_present[keys] = True
    if is_present.all():
        return np.arange(size), keys
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[keys]


class Indicators:
    """Effects are a vector, or columns, with the levels of one factor after those of another."""

    def __init__(self, codes: Sequence[np.ndarray]) -> None:
        """For each factor, each row's level. Every level up to the highest has a row."""
        self.codes, self.n_rows = tuple(codes), len(codes[0])
        self.sizes = [int(own.max()) + 1 for own in codes]
        self.n_levels, self.spans = sum(self.sizes), spans_of(self.sizes)
        self.by_size = sorted(range(len(codes)), key=lambda factor: -self.sizes[factor])
        """The factors, from that with the most levels to that with the fewest."""
        self._index_type = np.int32 if self.n_rows * len(codes) < 2**31 else np.int64

    def matvec(self, effects: np.ndarray) -> np.ndarray:
        """`D effects`: each row's sum of its levels' effects."""
        return self.matrix.matvec(effects)

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        """`D' values`: each level's sum over its rows."""
        return self.matrix.rmatvec(values)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each level's rows."""
        return np.concatenate([np.bincount(codes) for codes in self.codes]).astype(float)

    def sorted(self) -> tuple[np.ndarray | None, "Indicators"]:
        """The order of the rows by the largest factor, or None if they are in it, and the indicators then."""
        from scipy.sparse import csr_array

        codes = self.codes[self.by_size[0]]
        if np.all(codes[1:] >= codes[:-1]):
            return None, self
        starts = np.arange(self.n_rows + 1, dtype=self._index_type)
        # Transposing a sparse matrix is a counting sort.
        by_level = csr_array((np.ones(self.n_rows, bool), codes.astype(self._index_type), starts)).tocsc()
        order = by_level.indices.astype(np.intp)
        return order, Indicators([own.take(order) for own in self.codes])

    @cached_property
    def mobility(self) -> float:
        """The share of `sorted` rows that keep their level of the largest factor, and change the next's."""
        first, second = (self.codes[factor] for factor in self.by_size[:2])
        return np.count_nonzero((first[1:] == first[:-1]) & (second[1:] != second[:-1])) / self.n_rows

    def crossed(self, weights: np.ndarray) -> Strips:
        """The rows of `D' diag(weights) D` for the largest factor, less its own columns. It must be `sorted`.

        An entry is held once for each row that adds to it, since merging them costs as much as ten products.
        """
        (indices, starts), count = self._by_largest, len(self.codes) - 1

        def entries(run: slice) -> np.ndarray:
            return np.repeat(weights[run.start // count : run.stop // count], count)

        return Strips(indices, starts, len(self.rest), entries)

    def among_rest(self, weights: np.ndarray) -> Any:
        """The block of `D' diag(weights) D` for the other factors, less its diagonal."""
        from scipy.sparse import csr_array

        size = self.n_levels - max(self.sizes)
        upper = csr_array((size, size))
        for cell_of_row, cells in self._pairs_of_rest:
            upper += csr_array((np.bincount(cell_of_row, weights), cells), (size, size))
        return upper + upper.T

    @cached_property
    def rest(self) -> np.ndarray:
        """The levels of all factors but the largest."""
        return np.delete(np.arange(self.n_levels), self.spans[self.by_size[0]])

    def components(self, first: int, second: int, forward: Any = ..., backward: Any = ...) -> np.ndarray:
        """A label for each level of one factor and then of another, the same where each leads to the other.

        The `forward` rows lead from their level of the first factor to that of the second, and the `backward`
        ones the other way. By default all rows lead both ways.
        """
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        left, right = self.codes[first], self.codes[second] + self.sizes[first]
        ends = np.append(left[forward], right[backward]), np.append(right[forward], left[backward])
        size = self.sizes[first] + self.sizes[second]
        graph = coo_array((np.ones(len(ends[0])), ends), (size, size))
        return connected_components(graph, connection="strong")[1]

    def singletons(self, is_repeated: np.ndarray | None = None) -> np.ndarray:
        """Which rows are alone in a level, or are so once other such rows are set aside (Correia, 2015).

        A row that `is_repeated` stands for several, and so is never alone.
        """
        counts = self.counts.copy() if is_repeated is None else self.rmatvec(1.0 + is_repeated)
        is_single, lone = np.zeros(self.n_rows, bool), np.flatnonzero(counts == 1)
        if not len(lone):
            return is_single
        # The sum of a level's row numbers names its last row, so a round costs only the rows that it removes.
        sums = self.rmatvec(np.arange(self.n_rows, dtype=float))
        while len(lone):
            rows = np.unique(sums[lone]).astype(np.intp)
            is_single[rows], levels = True, self._levels[rows]
            np.subtract.at(counts, levels, 1)
            np.subtract.at(sums, levels, rows[:, None])
            lone = levels[counts[levels] == 1]
        return is_single

    @cached_property
    def _levels(self) -> np.ndarray:
        """Each row's place among the effects, for each factor."""
        levels = np.empty((self.n_rows, len(self.codes)), self._index_type)
        for factor, (codes, span) in enumerate(zip(self.codes, self.spans, strict=True)):
            np.add(codes, span.start, out=levels[:, factor], casting="unsafe")
        return levels

    @cached_property
    def matrix(self) -> Strips:
        starts = np.arange(0, self._levels.size + 1, len(self.codes), dtype=self._index_type)
        return Strips(self._levels.ravel(), starts, self.n_levels, lambda run: np.ones(run.stop - run.start))

    @cached_property
    def _starts_in_rest(self) -> dict[int, int]:
        """For each factor but the largest, the place of its first level in `rest`."""
        return {k: int(np.searchsorted(self.rest, self.spans[k].start)) for k in self.by_size[1:]}

    @cached_property
    def _by_largest(self) -> tuple[np.ndarray, np.ndarray]:
        """The layout of `crossed`, in compressed row format."""
        indices = np.empty((self.n_rows, len(self.codes) - 1), self._index_type)
        for column, (factor, start) in enumerate(self._starts_in_rest.items()):
            np.add(self.codes[factor], start, out=indices[:, column], casting="unsafe")
        ends = np.cumsum(self.counts[self.spans[self.by_size[0]]]) * indices.shape[1]
        return indices.ravel(), np.append(0, ends).astype(self._index_type)

    @cached_property
    def _pairs_of_rest(self) -> list[tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        """For each pair of the other factors: each row's cell, and each cell's two places in `rest`."""
        pairs, starts = [], self._starts_in_rest
        for first, second in itertools.combinations(starts, 2):
            width = self.sizes[second]
            keys, cells = compacted(self.codes[first] * width + self.codes[second], self.sizes[first] * width)
            pairs.append((cells, (keys // width + starts[first], keys % width + starts[second])))
        return pairs

"""A user's batches, read into rows whose faults are named by batch."""

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.alignment import check_aligned
from jaxreg.errors import listed
from jaxreg.inputs import arrays, frames
from jaxreg.inputs.categories import Categories, is_labels
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import is_formula
from jaxreg.inputs.missing import Dropped, drops_rows, unmasked
from jaxreg.inputs.sources import Source, source_of
from jaxreg.rows import Block, held

_REOPEN = "open_batches must return a fresh iterable with the same rows at every call"
_NONE_DROPPED = Dropped()
_MARKED_ROWS = 64  # The targets of so many rows in a batch show another order, at no cost to a pass.


class _Reading(NamedTuple):
    n_given: int
    mark: bytes
    """A few targets, by which another order of the rows shows."""
    dropped: Dropped = _NONE_DROPPED
    rows: Any = None
    """A `Source` or a `Block`. None for a batch with nothing to fit, which is no fault of the stream."""
    frequencies: np.ndarray | None = None
    """One for each given row, if any row counts."""


class Batches:
    """Reads `open_batches()` once per pass. A row's position counts all rows that the batches hold."""

    def __init__(
        self,
        open_batches: Callable[[], Iterable[Any]],
        formula: Any,
        weights: Any,
        offset: Any,
        frequencies: Any,
        missing: str,
        targets: str,
        streamed: bool = True,
    ) -> None:
        self.open_batches, self.formula, self.drops_rows = open_batches, formula, drops_rows(missing)
        self.targets = targets
        """As `source_of` takes it."""
        self.classes: tuple[Any, ...] | None = None
        """Those of the whole stream. Set them before reading `blocks` of labels."""
        self.streamed = streamed
        """False for the one batch of a process's own arrays, which has no number."""
        self._keywords = {"weights": weights, "offset": offset, "frequencies": frequencies}
        self.extras = {
            name: arrays.numbers(name, self._unmasked(values)) if _is_vector(values) else values
            for name, values in self._keywords.items()
        }
        self.passes, self.starts, self.dropped = 0, [0], Dropped()
        self.n_given: int | None = None
        self.lasting = False
        """Whether this pass's batches all exist at once, so that none can share another's buffer."""
        self.frequencies = None if frequencies is None else np.zeros(0)
        """By position, once a pass has ended."""
        self.in_order = frequencies is not None
        """Whether a pass must keep the first one's order, because values were matched to rows by position."""
        self._order = 0
        self._first: Any = None
        self._labelled: set[str] | None = None
        self._begun: Iterator[Any] | None = None

    def first(self) -> Source | None:
        """The first batch that has rows. The pass that this begins is taken up by the next one."""
        rest, position = self._open(), 0
        skipped: list[Any] = []
        for number, batch in enumerate(rest):
            reading = self._named(number, partial(self._reading, None, False), batch, position)
            if reading.rows is not None:
                self._begun = itertools.chain(_drained([*skipped, batch]), rest)
                return reading.rows
            skipped.append(reading)  # Not the batch itself, whose buffer may be used again.
            position += reading.n_given
        return None

    def sources(self, encoder: Encoder | None, transformed: bool) -> Iterator[tuple[int, Source]]:
        """One pass: each batch's first position and its rows. With `transformed`, gaps are sought at once."""
        return ((self.starts[-2], rows) for rows in self._pass(partial(self._reading, encoder, transformed)))

    def blocks(self, encoder: Encoder) -> Iterator[Block]:
        """One pass, as the encoder's columns."""
        transformed = (encoder.design or encoder.expansion) is not None
        known = None

        def read(batch: Any, first: int) -> _Reading:
            nonlocal known
            form = _form(batch)
            # Bare arrays of a form that came through unchanged before need no second look.
            if form and form == known and (len(batch) < 3 or batch[2] is None or _are_weights(batch[2])):
                return _Reading(len(batch[1]), _mark(batch[1]), rows=Block(*batch, first=first))
            reading = self._reading(encoder, transformed, batch, first)
            if reading.rows is None:
                return reading
            source = reading.rows.with_classes(self.classes)
            block = Block(encoder.matrix(source.inputs), source.y, source.weights, source.offset)
            if form and not self.drops_rows and all(map(operator.is_, block, Block(*batch))):
                known = form
            return reading._replace(rows=block._replace(first=first, kept=source.kept))

        return self._pass(read)

    def place(self, position: int) -> str:
        """A row, for a message that goes on from "row"."""
        number = bisect.bisect_right(self.starts, position) - 1
        row = position - self.starts[number]
        return f"{row} of batch {number}" if self.streamed else str(row)

    def _open(self) -> Iterator[Any]:
        self.passes += 1
        batches = self.open_batches()
        if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
            raise TypeError(f"open_batches must return an iterable of batches, not {type(batches).__name__}.")
        self.lasting = isinstance(batches, list | tuple | type(iter([])))
        return iter(batches)

    def _pass(self, read: Callable[[Any, int], _Reading]) -> Iterator[Any]:
        """The rows that `read` makes of each batch, given its first position."""
        batches, self._begun = self._begun or self._open(), None
        self.starts, order, gaps, counts = [0], 0, [np.zeros(0, int)], Counter[str]()
        frequencies = [np.zeros(0)]
        for batch in batches:
            first, number = self.starts[-1], len(self.starts) - 1
            own = batch if isinstance(batch, _Reading) else self._named(number, read, batch, first)
            self.starts.append(first + own.n_given)
            order = hash((order, own.mark))
            if own.dropped:
                gaps.append(first + own.dropped.rows)
                counts.update(own.dropped.counts)
            if self.frequencies is not None and self.n_given is None:
                frequencies.append(np.zeros(own.n_given) if own.frequencies is None else own.frequencies)
            if own.rows is not None:
                yield own.rows
            del batch, own  # Otherwise two batches would be in memory while the next is made.
        if self.n_given is None:
            self.n_given, self._order = self.starts[-1], order
            self.dropped = Dropped(np.concatenate(gaps), dict(counts))
            if self.frequencies is not None:
                self.frequencies = np.concatenate(frequencies)
        self._check_pass(self.starts[-1], order)

    def _check_pass(self, count: int, order: int) -> None:
        if count != self.n_given:
            found = f"{count:,} rows" if count else "nothing, as if exhausted"
            raise ValueError(
                f"The data has changed: {self.n_given:,} rows came first, then {found}; {_REOPEN}."
            )
        if self.in_order and order != self._order:
            raise ValueError(
                "groups and frequencies go by position, so every pass must give the same batches."
            )
        for name, values in self.extras.items():
            if _is_vector(values) and len(values) != count:
                raise ValueError(f"{name} has {len(values)} rows, but the batches have {count}.")

    def _source(self, batch: Any, first: int, encoder: Encoder | None) -> Source | None:
        if self.formula is not None:
            batch = (self.formula, batch)
        if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
            raise TypeError(
                "A batch must be (X, y), (X, y, weights) or (X, y, weights, offset), "
                f"not {type(batch).__name__}"
                + (f" of length {len(batch)}." if isinstance(batch, tuple | list) else ".")
            )
        X, y, *own = map(self._unmasked, batch)
        count = _length(y if is_formula(X) else X)
        if count == 0 and (is_formula(X) or isinstance(y, str) or not len(y)):
            return None
        extras = []
        for (name, shared), given in itertools.zip_longest(self.extras.items(), own):
            if shared is not None and given is not None:
                raise ValueError(f"{name} comes both in the batch and as a keyword.")
            if _is_vector(shared):
                given = shared[first : first + (count or 0)]
            extras.append(shared if given is None else given)
        source = source_of(X, y, extras[0], extras[1], self.targets, encoder, frequencies=extras[2])
        self._check_alike(source)
        check_batch_aligned(self._keywords, first, source)
        return source

    def _unmasked(self, values: Any) -> Any:
        return unmasked(values) if self.drops_rows else values

    def _check_alike(self, source: Source) -> None:
        layout = (source.has_weights, source.has_offset, source.formula and source.formula.text)
        names = source.names if source.sheet is None or source.formula else source.sheet.names
        if self._first is None:
            self._first = layout, names, source.classes
        wanted, first, classes = self._first
        if layout != wanted:
            raise ValueError("Every batch must have the same formula, and weights or an offset if any has.")
        if names != first and set(names) != set(first):
            raise ValueError(f"X has the columns {listed(names)}, but began with {listed(first)}.")
        if set(source.classes or ()) != set(classes or ()):
            now, then = (listed(each or [source.target]) for each in (source.classes, classes))
            raise ValueError(f"y has the columns {now}, but began with {then}.")

    def _check_labels(self, source: Source) -> None:
        columns = source.inputs.columns if isinstance(source.inputs, frames.NamedColumns) else {}
        labelled = {name for name, values in columns.items() if is_labels(values)}
        self._labelled = labelled if self._labelled is None else self._labelled
        for name in sorted(labelled ^ self._labelled):
            now, then = ("labels", "numbers") if name in labelled else ("numbers", "labels")
            raise ValueError(
                f"Column {name!r} holds {now}, but began with {then}. Tell the reader the column's type."
            )

    def _reading(self, encoder: Encoder | None, transformed: bool, batch: Any, first: int) -> _Reading:
        source = self._source(batch, first, encoder)
        if source is None:
            return _Reading(0, b"")
        transformed = transformed or isinstance(source.inputs, frames.NamedColumns)
        dropped = source.gaps() if self.drops_rows or transformed else source.dropped
        if not self.drops_rows:
            dropped.refuse()
        reading = _Reading(source.n_given, _mark(source.y), dropped)
        if len(dropped) == source.n_given:
            return reading
        source = source.complete() if dropped else source
        if source.weights is not None and not source.weights.any():
            return reading
        if encoder is None:
            self._check_labels(source)
        # Neither a level nor a class is learned from a row of weight zero.
        if transformed or isinstance(source.y, Categories):
            source = source.of_positive_weight()
        source = source.checked()
        if source.frequencies is None:
            return reading._replace(rows=source)
        frequencies = np.zeros(source.n_given)
        frequencies[slice(None) if source.kept is None else source.kept] = source.frequencies
        return reading._replace(rows=source, frequencies=frequencies)

    def _named(self, number: int, read: Callable[[Any, int], _Reading], batch: Any, first: int) -> _Reading:
        """`read(batch, first)`, with the batch's number on any fault."""
        try:
            return read(batch, first)
        except (ValueError, TypeError) as error:
            if not self.streamed:
                raise
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"In batch {number}: {error}") from error


def check_batch_aligned(arguments: Mapping[str, Any], first: int, source: Source) -> None:
    """`check_aligned` for one batch, and its part of arguments that have a value for each row of all."""
    rows = slice(first, first + source.n_given)
    parts = {name: values.iloc[rows] for name, values in arguments.items() if hasattr(values, "iloc")}
    check_aligned(parts, source.indexes)


def _is_vector(values: Any) -> bool:
    return values is not None and not isinstance(values, str) and np.ndim(values) > 0


def _length(X: Any) -> int | None:
    if frames.is_frame(X) and not hasattr(X, "shape"):
        return frames.Sheet(X).n_rows
    kept = X if type(X) is np.ndarray else held("X", X)
    shape = getattr(X if kept is None else kept, "shape", None)
    return shape[0] if shape else len(X) if isinstance(X, list | tuple) else None


def _form(batch: Any) -> list[Any] | None:
    """The dtypes and widths of a batch of bare arrays that have the same rows; None for any other batch."""
    if not isinstance(batch, tuple | list) or not batch or type(batch[0]) is not np.ndarray:
        return None
    rows, form = batch[0].shape[:1], []
    for part in batch:
        if part is not None and (type(part) is not np.ndarray or part.shape[:1] != rows):
            return None
        form.append(None if part is None else (part.dtype, part.shape[1:]))
    return form if rows > (0,) else None


def _are_weights(values: np.ndarray) -> bool:
    return values.min() >= 0 and 0 < values.max() < np.inf


def _mark(y: frames.Column) -> bytes:
    y = y.codes if isinstance(y, Categories) else y
    return y[:: 1 + len(y) // _MARKED_ROWS].tobytes()


def _drained(items: list[Any]) -> Iterator[Any]:
    """The items, of which none is held once it has been given."""
    while items:
        yield items.pop(0)

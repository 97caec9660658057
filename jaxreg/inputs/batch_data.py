"""`Data` whose rows are not all at hand."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.inputs import frames
from jaxreg.inputs.batches import Batches, check_batch_aligned
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.data import Data
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.sources import named
from jaxreg.inputs.stream_samples import united
from jaxreg.rows import Rows, sparse_safe
from jaxreg.rows.processes import exchange, shared_faults


@dataclass(frozen=True)
class BatchData(Data):
    """Rows that came in batches, or of which other processes hold some."""

    batches: Batches = field(kw_only=True)
    target: str = field(kw_only=True)
    shared: bool = field(kw_only=True)
    model: Data = field(kw_only=True)
    """The few rows that taught the encoder."""
    rows_for: Callable[[Encoder], Rows] = field(kw_only=True)

    @property
    def frequencies(self) -> np.ndarray | None:
        return self.batches.frequencies

    @property
    def classes(self) -> tuple[Any, ...] | None:
        return self.batches.classes

    @property
    def weights_column(self) -> str | None:
        return self.model.weights_column

    def count_cases(self, n_rows: int) -> int:
        if self.frequencies is None:
            return n_rows
        own = int(self.frequencies.sum())
        return sum(exchange(own, "counting the cases")) if self.shared else own

    def conditioned(self, *args: Any, **options: Any) -> "BatchData":
        return self._like(self.model.conditioned(*args, **options))

    def plain(self) -> "BatchData":
        return self._like(self.model.plain())

    def padded(self, start: Any) -> Any:
        return self.model.padded(start)

    def _like(self, model: Data) -> "BatchData":
        if model is self.model:
            return self
        return replace(self, model=model, encoder=model.encoder, rows=self.rows_for(model.encoder))

    @property
    def _described(self) -> tuple[Any, str]:
        return self.batches.place, self.target

    def check_finite(self) -> None:
        self.rows.reduce(sparse_safe(lambda block: self.check_block(block)))

    def groups(self, values: Any, name: str = "groups") -> np.ndarray:
        """An integer for each position, from a column's name or a label for each row of all batches."""
        if not self.shared:
            return self._labels(values, name).codes
        with shared_faults():
            labels = self._labels(values, name)
        return labels.recoded(united(exchange(labels.levels, name)), name)

    def times(self, values: Any) -> np.ndarray:
        return self._labels(values, "times").in_order_of_time().codes

    def _labels(self, values: Any, name: str) -> Categories:
        batches = self.batches
        batches.in_order = True
        if isinstance(values, str):
            places: dict[Any, int] = {}
            spellings: dict[Any, Any] = {}
            codes, kind = np.zeros(batches.n_given or 0, np.intp), "text"
            for first, source in batches.sources(self.encoder, False):
                own = categories(named(source.sheet, values, name, True))
                known = [places.setdefault(own.key(level), len(places)) for level in own.levels]
                spellings.update(zip(known, own.levels, strict=True))
                codes[first : first + len(own)] = np.array([*known, -1])[own.codes]
                kind = own.kind
            labels = Categories(codes, tuple(spellings.values()), kind)
        else:
            if hasattr(values, "iloc") and self.encoder.by_name:
                for first, source in batches.sources(self.encoder, False):
                    check_batch_aligned({name: values}, first, source)
            labels = categories(frames.column(name, values, True))
        if len(labels) != batches.n_given:
            raise ValueError(f"{name} has {len(labels)} rows, but the batches have {batches.n_given}.")
        if len(gaps := np.setdiff1d(np.flatnonzero(labels.codes < 0), batches.dropped.rows)):
            raise ValueError(f"{name} is missing in row {batches.place(gaps[0])}.")
        return replace(labels, codes=np.maximum(labels.codes, 0))

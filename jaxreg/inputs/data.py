"""A fit's data arguments, read into rows with names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.features import basis
from jaxreg.features.expansion import Expansion
from jaxreg.features.recipes import as_features, expand
from jaxreg.inputs import arrays, frames
from jaxreg.inputs.categories import Categories, categories
from jaxreg.inputs.design import Terms
from jaxreg.inputs.encoder import Encoder
from jaxreg.inputs.formula_lists import JointTerms
from jaxreg.inputs.missing import drops_rows, unmasked
from jaxreg.inputs.naming import ColumnNames
from jaxreg.inputs.sources import Source, source_of
from jaxreg.losses import Loss
from jaxreg.penalties.base import EveryLevel
from jaxreg.rows import Block, Rows, rows_of
from jaxreg.rows.sparse import SparseRows

_MOST_REPEATED_CELLS = 2**27  # Beyond those given: a gigabyte, and folds make a second copy.
_NUMBERS_BESIDE_A_ROW = 8  # Its target, weight and offset, and its position in each fold.


@dataclass(frozen=True)
class Data:
    """Rows are numbered from 0 after any are dropped; `kept` leads back to the user's numbers."""

    rows: Rows
    encoder: Encoder
    has_offset: bool
    """Whether one was given. A formula's own are in the encoder."""
    intercept: bool = True
    source: Source | None = None
    """None for a stream."""
    features: Any = None
    device: Any = None
    every_level: EveryLevel = False
    """Whether categories have a column for their first level too, as a penalty needs."""

    @property
    def naming(self) -> ColumnNames:
        return ColumnNames(self.encoder)

    @property
    def resident(self) -> Source:
        if self.source is None:
            raise ValueError("This needs the rows in memory, and they came in batches.")
        return self.source

    @property
    def y(self) -> np.ndarray:
        return self.resident.y

    @property
    def weights(self) -> np.ndarray | None:
        return self.resident.weights

    @property
    def frequencies(self) -> np.ndarray | None:
        """By the rows' positions."""
        return self.resident.frequencies

    @property
    def weights_column(self) -> str | None:
        return self.resident.weights_column

    def count_cases(self, n_rows: int) -> int:
        """What `n_rows`, the rows of positive weight, would be if each were repeated by its frequency."""
        return n_rows if self.frequencies is None else int(self.frequencies.sum())

    @property
    def offset(self) -> np.ndarray | None:
        return self.resident.offset

    @property
    def kept(self) -> np.ndarray | None:
        """Each row's position among the rows of the input; None if all are here, in order."""
        return self.resident.kept

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels that `y` counts through, or the names of its columns."""
        return self.resident.classes

    @property
    def has_labels(self) -> bool:
        """Whether `y` holds places among `classes`."""
        return self.classes is not None and self.y.ndim == 1

    def take(self, indices: Any, like: Encoder | None = None) -> "Data":
        """Some rows, with the same levels, and knots and centres learned from these rows or as in `like`."""
        indices = np.asarray(indices)
        source = self.resident.take(np.flatnonzero(indices) if indices.dtype == bool else indices)
        encoder = like or self.encoder.plain()
        if like is None and encoder.learns:
            design = encoder.design and encoder.design.relearned(source.inputs)
            encoder = _expanded(replace(encoder, design=design), source, self.features, self.intercept)
        return self._with(source, encoder)

    def with_columns(self, features: Any, every_level: EveryLevel) -> "Data":
        """The same rows under other features, and with or without reference levels."""
        every_level = bool(self.encoder.categories) and every_level
        if features is None and self.features is None and every_level == self.every_level:
            return self
        source, encoder = self.resident.of_positive_weight(), self.encoder
        if every_level or self.every_level:
            design, features, every_level = _design(source, self.intercept, features, every_level)
            encoder = replace(encoder, design=design)
        encoder = _expanded(encoder, source, features, self.intercept)
        return replace(self._with(source, encoder), features=features, every_level=every_level)

    def padded(self, start: Any) -> Any:
        """A start that has no entries for reference levels, with zeros for them. Any other stays as it is."""
        if start is None or not self.every_level:
            return start
        params, names = arrays.numbers("start", start), self.encoder.parameter_names(self.intercept)
        if params.shape[-1:] in ((), (len(names),)):
            return start
        given = self.with_columns(self.features, False).encoder.parameter_names(self.intercept)
        if params.shape[-1] != len(given):
            return start
        places = {name.replace("[T.", "["): j for j, name in enumerate(given)}
        sources = np.array([places.get(name.replace("[True]", ""), places.get(name, -1)) for name in names])
        return np.where(sources >= 0, params[..., sources], 0.0)

    def reweighted(self, weights: np.ndarray) -> "Data":
        """The same columns, with other weights for the rows of positive weight."""
        source = replace(self.resident.of_positive_weight(), weights=weights, frequencies=None)
        return self._with(source.of_positive_weight(), self.encoder)

    def repeated(self) -> "Data":
        """With a row for each of the cases that the frequencies count, so that folds can part them."""
        if self.frequencies is None:
            return self
        n_rows, n_cases, width = len(self.y), int(self.frequencies.sum()), self.rows.n_columns
        if isinstance(self.rows, SparseRows):
            width = self.rows.data.x.cells.nnz // n_rows
        if (n_cases - n_rows) * (width + _NUMBERS_BESIDE_A_ROW) > _MOST_REPEATED_CELLS:
            raise ValueError(
                f"Folds part the cases that frequencies count, and {n_cases:,} cases are too many to hold. "
                "Pass them as weights=, which keeps a row's cases in one fold."
            )
        source = self.resident.take(np.repeat(np.arange(n_rows), self.frequencies.astype(np.intp)))
        weights = source.weights / source.frequencies if source.has_weights else None
        return self._with(replace(source, weights=weights, frequencies=None), self.encoder)

    def with_target(self, y: np.ndarray, name: str | None = None) -> "Data":
        """The same rows with another target."""
        return self._with(replace(self.resident, y=y, target=name or self.resident.target), self.encoder)

    def conditioned(self, ridge: np.ndarray | None = None) -> "Data":
        """With polynomials in a well-conditioned basis, to which no penalty but `ridge` carries over."""
        if self.encoder.expansion is None or self.source is None:
            return self
        x = self.encoder.learnable(self.source.inputs)
        expansion = basis.conditioned(self.encoder.expansion, x, self.intercept)
        if not expansion.nodes:
            return self
        expansion = expansion if ridge is None else basis.mixed(expansion, ridge)
        return self._with(self.source, replace(self.encoder, expansion=expansion))

    def plain(self) -> "Data":
        """The inverse of `conditioned`."""
        return self._with(self.resident, self.encoder.plain())

    def groups(self, values: Any, name: str = "groups") -> np.ndarray:
        """Labels, from a column's name or an array, as the integers from 0 in their sorted order."""
        return self._codes(categories(self.resident.aligned(values, name)), name)

    def times(self, values: Any) -> np.ndarray:
        """Numbers or dates, from a column's name or an array, as integers that rise with them."""
        found = categories(self.resident.aligned(values, "times"))
        return self._codes(found.in_order_of_time(), "times")

    def _codes(self, found: Categories, name: str) -> np.ndarray:
        gaps = found.codes < 0 if self.weights is None else (found.codes < 0) & (self.weights > 0)
        if gaps.any():
            raise ValueError(f"{name} is missing in row {self.resident.position(gaps.argmax())}.")
        return np.maximum(np.cumsum(found.counts > 0) - 1, 0)[found.codes]

    def check_finite(self) -> None:
        """Name what is missing or infinite. This is a pass, so call it once the sums have shown a fault."""
        if self.encoder.by_name:
            self.resident.gaps().refuse()
        arrays.check_finite(self.rows, self.encoder.names, *self._described)

    def check_block(self, block: Block) -> None:
        """`check_finite` for one block, which takes no pass."""
        arrays.check_finite(rows_of(block), self.encoder.names, *self._described)

    def check_targets(self, block: Block, loss: Loss) -> None:
        """Name the first of a block's targets that the loss does not accept."""
        arrays.check_targets(block, loss, *self._described)

    @property
    def _described(self) -> tuple[Any, str]:
        """How a message names a row and the target."""
        return self.resident.position, self.resident.target

    def _with(self, source: Source, encoder: Encoder) -> "Data":
        rows = _rows(source, encoder.matrix(source.inputs))
        return replace(self, rows=rows, encoder=encoder, source=source)


def read(
    X: Any,
    y: Any,
    weights: Any = None,
    offset: Any = None,
    *,
    intercept: bool = True,
    features: Any = None,
    missing: str = "raise",
    device: Any = None,
    targets: str = "one",
    aside: Any = None,
    frequencies: Any = None,
    every_level: EveryLevel = False,
) -> Data:
    """The rows of a fit, from `(X, y)` or `(formula, frame)`. For `targets`, see `source_of`."""
    if missing == "drop":
        X, y, weights, offset, frequencies = map(unmasked, (X, y, weights, offset, frequencies))
    source = source_of(X, y, weights, offset, targets, aside=aside, frequencies=frequencies)
    return encoded(source, intercept, features, missing, device, every_level)


def encoded(
    source: Source,
    intercept: bool,
    features: Any,
    missing: str = "raise",
    device: Any = None,
    every_level: EveryLevel = False,
) -> Data:
    """A source's rows, with the encoder that they teach."""
    intercept = bool(intercept) and (source.formula is None or source.formula.intercept)
    intercept = intercept or source.has_thresholds
    labelled = isinstance(source.inputs, frames.NamedColumns)
    source = _cleaned(source, missing, labelled or features is not None)
    design = None
    if labelled:
        design, features, every_level = _design(source, intercept, features, every_level)
    by_name, ordered = source.sheet is not None, source.formula is None
    encoder = Encoder(source.names, by_name, design, ordered=ordered, offsets=source.offset_terms)
    encoder = _expanded(encoder, source, features, intercept) if labelled or features is not None else encoder
    rows = _rows(source, encoder.matrix(source.inputs))
    every_level = bool(encoder.categories) and every_level
    return Data(rows, encoder, source.has_offset, intercept, source, features, device, every_level)


def read_like(
    encoder: Encoder,
    X: Any,
    y: Any,
    weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    targets: str = "one",
    classes: tuple[Any, ...] | None = None,
    frequencies: Any = None,
) -> Data:
    """New rows, with an earlier fit's columns and `classes`. Of a formula, only the target is used."""
    if missing == "drop":
        X, y, weights, offset, frequencies = map(unmasked, (X, y, weights, offset, frequencies))
    source = source_of(X, y, weights, offset, targets, encoder, frequencies=frequencies)
    source = _cleaned(source, missing, encoder.design is not None, classes)
    return Data(_rows(source, encoder.matrix(source.inputs)), encoder, offset is not None, source=source)


def _cleaned(
    source: Source, missing: str, transformed: bool, classes: tuple[Any, ...] | None = None
) -> Source:
    """Plain numbers are not searched for gaps here, since the fit's first pass shows if there are any."""
    if drops_rows(missing):
        source = source.complete()
    elif transformed:
        source.gaps().refuse()
    return (source.of_positive_weight() if transformed else source).checked().with_classes(classes)


def _design(
    source: Source, intercept: bool, features: Any, every_level: EveryLevel
) -> tuple[Terms, Any, EveryLevel]:
    """The design, the features as they apply to it, and whether it has every level after all.

    Features count the columns as they are without a penalty. One that picks `zone[T.west]` needs a reference.
    """
    if not every_level or features is None or not (recipe := as_features(features)).chosen:
        return source.design(intercept, every_level), features, every_level
    design = source.design(intercept)
    recipe = recipe.by_name(design.names)
    if any("[T." in str(column) for column in recipe.chosen):
        return design, features, False
    return source.design(intercept, every_level), recipe, every_level


def _expanded(encoder: Encoder, source: Source, features: Any, intercept: bool) -> Encoder:
    encoder = replace(encoder, expansion=None)
    if features is None:
        return replace(encoder, expansion=_written_polynomial(encoder.design) if encoder.design else None)
    if isinstance(encoder.design, JointTerms):
        raise ValueError("features cannot be used with a list of formulas. Write the terms in each formula.")
    x, groups = encoder.learnable(source.inputs), encoder.design.indicators if encoder.design else {}
    return replace(encoder, expansion=expand(features, x, source.weights, encoder.names, groups, intercept))


def _written_polynomial(design: Terms) -> Expansion | None:
    """A formula's cubes and higher powers as an expansion, so that they get its basis and accuracy."""
    powers = design.monomials()
    if len(set(powers)) < len(powers) or all(power < 3 for _, power in powers):
        return None
    return Expansion(design.names, tuple((pair,) for pair in powers))


def _rows(source: Source, x: Any) -> Rows:
    return rows_of(Block(x, source.y, source.weights, source.offset))

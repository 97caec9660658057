"""How a fit's input becomes columns, so that `predict` can do the same."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.features.expansion import Expansion
from jaxreg.features.functions import Spline
from jaxreg.inputs import arrays, frames, lazy, missing, offsets
from jaxreg.inputs.design import Terms
from jaxreg.rows import Block, HostRows

_EXPANDED_WIDTH = 64  # About so many columns are made dense beside a sparse design's indicators.


@dataclass(frozen=True)
class Encoder:
    """The input's columns, then a design where there are categories or a formula, then features."""

    inputs: tuple[str, ...]
    by_name: bool = False
    """Whether the input was a frame."""
    design: Terms | None = None
    expansion: Expansion | None = None
    ordered: bool = True
    """Whether the user gave the inputs in this order, so that an array may stand for them."""
    null_direction: np.ndarray | None = field(default=None, compare=False)
    """In a fit's encoder: parameters whose prediction is over 1 in size where a row is not estimable."""
    offsets: tuple[str, ...] = ()
    """A formula's terms `offset(...)`. Their columns are among `inputs`."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        """One per coefficient."""
        last = self.expansion or self.design
        return self.inputs if last is None else last.names

    def parameter_names(self, intercept: bool) -> list[str]:
        """`names`, after a name for the intercept that no column has."""
        own = "intercept"
        while own in self.names:
            own = f"({own})"
        return [own] * intercept + list(self.names)

    @property
    def learns(self) -> bool:
        """Whether the columns depend on which rows were fitted, as a spline's knots do."""
        factors = self.design.factors if self.design else ()
        derived = self.expansion.derived if self.expansion else ()
        has_splines = any(isinstance(one.transform, Spline) for one in derived)
        return has_splines or self.has_smooths or any(factor.learned for factor in factors)

    @property
    def has_smooths(self) -> bool:
        """Whether a term is a smooth or a random effect, whose penalty is learned from the rows."""
        return self.design is not None and any(factor.is_penalized for factor in self.design.factors)

    @property
    def is_conditioned(self) -> bool:
        """Whether polynomial columns are in a working basis, and not the monomials that `names` shows."""
        return self.expansion is not None and bool(self.expansion.nodes)

    def plain(self) -> "Encoder":
        """With the columns that `names` shows."""
        return replace(self, expansion=self.expansion and self.expansion.plain(), null_direction=None)

    @cached_property
    def categories(self) -> tuple[int, ...]:
        """Which of the design's factors are categories. A boolean is one only in a formula.

        A random effect is not among them, since it has a prediction for every level.
        """
        factors = self.design.factors if self.design else ()
        plain = ((i, f) for i, f in enumerate(factors) if not f.is_penalized)
        return tuple(i for i, f in plain if f.levels is not None or (f.is_flag and not self.ordered))

    @property
    def category_terms(self) -> list[tuple[int, ...]]:
        """The combinations of categories that the terms have."""
        terms = self.design.terms if self.design else ()
        combinations = (tuple(i for i, _ in term if i in self.categories) for term in terms)
        return list(dict.fromkeys(filter(None, combinations)))

    def category_columns(self) -> np.ndarray:
        """Which columns depend on a category."""
        return self._built_on(lambda design: design.columns_with(set(self.categories)))

    def reference_columns(self) -> np.ndarray:
        """Which columns stand for the first level of some category."""
        return self._built_on(Terms.reference_columns)

    def __call__(self, X: Any) -> Any:
        """New input as the columns that were fitted: an array, or a `Lazy` where that would be large."""
        inputs = self.read(X)
        # A comparison or a category would turn a gap into a number, which nothing later could tell.
        if self.design is not None or (self.expansion is not None and self.expansion.derived):
            self.refuse_missing(inputs)
        return self.matrix(inputs)

    def linear(self, X: Any, x: Any, params: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
        """The predictions of each column of `params` for `x = self(X)`, which must be finite.

        The formula's offsets are added to `offset`.
        """
        if offset is not None and offset.ndim == 2:
            arrays.check_offset_shape(offset, params.shape[1:])
        if self.offsets:
            offset = offsets.added(self.offsets, self.read(X), offset)
        linear = lazy.linear(x, params, offset)
        if not np.isfinite(linear).all():
            if self.by_name:
                inputs = self.read(X)
                self.refuse_missing(inputs)
                offsets.check_finite(self.offsets, inputs)
            arrays.check_finite(HostRows(Block(x, np.zeros(len(linear)), None, offset)), self.names)
        self.refuse_inestimable(x, lambda: self.read(X))
        return linear

    def refuse_inestimable(
        self, x: Any, inputs: Callable[[], Any], position: Callable[[Any], int] = int
    ) -> None:
        """Name the first row of `x = self.matrix(inputs())` whose prediction the fitted rows leave open."""
        if self.null_direction is None or self.design is None:
            return
        rows = np.flatnonzero(np.abs(lazy.linear(x, self.null_direction)) > 1)
        if not len(rows):
            return
        moved = self.null_direction[-len(self.names) :] != 0
        involved = [
            i
            for i in self.categories
            if moved[self._built_on(partial(Terms.columns_with, factors={i}))].any()
        ]
        raise ValueError(
            f"The fitted rows do not determine a prediction for row {position(rows[0])}, where "
            f"{self.design.cell(involved, inputs()[rows[:1]])}: none of them is in that cell, or those that "
            "are cannot tell its coefficients apart. Drop such rows, simplify the terms, or add a penalty "
            "such as penalties.l2(0.01)."
        )

    def read(self, X: Any, sheet: frames.Sheet | None = None) -> Any:
        """New input as the fit's own was held: a table for a design, and otherwise a matrix.

        `sheet` is that of `X`, if it is at hand.
        """
        if self.by_name and (sheet := sheet or self._sheet(X)) is not None:
            return sheet.matrix(self.inputs) if self.design is None else sheet.table(self.inputs)
        if not self.ordered and len(self.inputs) != 1:
            raise TypeError(
                f"This fit has a formula, so pass a frame or a dict with {listed(self.inputs or [''])}."
            )
        X = [X] if np.isscalar(X) else X
        if self.design is None or frames.is_frame(X):
            x = arrays.matrix("X", X)
        else:
            x = np.asarray(X, object if isinstance(X, list | tuple) else None)
            x = x.reshape(len(x), math.prod(x.shape[1:]))
        if x.shape[1] != len(self.inputs):
            hint = " For one row, pass [row]." if np.ndim(X) == 1 else ""
            raise ValueError(f"X has {x.shape[1]} columns, but the fit has {len(self.inputs)}.{hint}")
        if self.design is None:
            return x
        return frames.Sheet(dict(zip(self.inputs, np.asarray(x).T, strict=True))).table(self.inputs)

    def unexpanded(self, inputs: Any) -> Any:
        """The columns that features start from."""
        return inputs if self.design is None else self.design.matrix(inputs)

    def learnable(self, inputs: Any) -> Any:
        """The same, in the form from which single columns are quickest to read."""
        x = self.unexpanded(inputs)
        return x.sparse() if isinstance(x, lazy.Lazy) and x.sparse is not None else x

    def matrix(self, inputs: Any) -> Any:
        """The columns for input that has been read."""
        x, expansion = self.unexpanded(inputs), self.expansion
        if expansion is None:
            return x
        shape = x.shape[0], len(self.names)

        def sparse() -> Any:
            return expansion.sparse(x.sparse(), lazy.spans((shape[0], _EXPANDED_WIDTH)))

        mostly_zeros = isinstance(x, lazy.Lazy) and x.sparse is not None
        expanded = lazy.Lazy(shape, lambda rows: expansion(x[rows]), sparse if mostly_zeros else None)
        return expanded.made_if_small()

    def refuse_missing(self, inputs: Any) -> None:
        missing.find(inputs, self.inputs, {}).refuse("Fill or drop those rows.")

    def _built_on(self, marked: Callable[[Terms], np.ndarray]) -> np.ndarray:
        """Which columns have a factor among the marked columns of the design."""
        if self.design is None:
            return np.zeros(len(self.names), bool)
        mask = marked(self.design)
        if self.expansion is None:
            return mask
        variables = set(np.flatnonzero(mask).tolist())
        return np.array([any(v in variables for v, _ in term) for term in self.expansion.terms], bool)

    def _sheet(self, X: Any) -> frames.Sheet | None:
        """`X` by name, if it has names."""
        if not frames.is_series(X):
            return frames.Sheet(X) if frames.is_frame(X) else None
        # A row of a pandas frame is a series indexed by the column names.
        may_be_row = hasattr(X, "iloc") and X.index.dtype.kind == "O"
        if may_be_row and (len(self.inputs) > 1 or X.index.isin(self.inputs).any()):
            return frames.Sheet(X.to_dict())
        name = frames.series_name(X)
        return frames.Sheet({name: X}) if name and len(self.inputs) == 1 else None

"""How a fit's input becomes columns, so that `predict` can do the same."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.errors import listed
from jaxreg.features.expansion import Expansion
from jaxreg.features.functions import Spline
from jaxreg.inputs import arrays, frames, lazy, missing
from jaxreg.inputs.design import Design
from jaxreg.rows import Block, HostRows


@dataclass(frozen=True)
class Encoder:
    """The input's columns, then a design where there are categories or a formula, then features."""

    inputs: tuple[str, ...]
    by_name: bool = False
    """Whether the input was a frame."""
    design: Design | None = None
    expansion: Expansion | None = None
    ordered: bool = True
    """Whether the user gave the inputs in this order, so that an array may stand for them."""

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
        splines = self.expansion and any(isinstance(d.transform, Spline) for d in self.expansion.derived)
        return bool(splines or (self.design and any(factor.learned for factor in self.design.factors)))

    @property
    def is_conditioned(self) -> bool:
        """Whether polynomial columns are in a working basis, and not the monomials that `names` shows."""
        return self.expansion is not None and bool(self.expansion.nodes)

    def plain(self) -> "Encoder":
        """With the columns that `names` shows."""
        return replace(self, expansion=self.expansion and self.expansion.plain())

    def __call__(self, X: Any) -> Any:
        """New input as the columns that were fitted: an array, or a `Lazy` where that would be large."""
        inputs = self.read(X)
        # A comparison or a category would turn a gap into a number, which nothing later could tell.
        if self.design is not None or (self.expansion is not None and self.expansion.derived):
            self.refuse_missing(inputs)
        return self.matrix(inputs)

    def linear(self, X: Any, x: Any, params: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
        """The predictions of each column of `params` for `x = self(X)`, which must be finite."""
        linear = lazy.linear(x, params, offset)
        if not np.isfinite(linear).all():
            if self.by_name:
                self.refuse_missing(self.read(X))
            arrays.check_finite(HostRows(Block(x, np.zeros(len(linear)), None, offset)), self.names)
        return linear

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
            return expansion.sparse(x.sparse(), lazy.spans((shape[0], 64)))

        mostly_zeros = isinstance(x, lazy.Lazy) and x.sparse is not None
        return lazy.matrix(shape, lambda rows: expansion(x[rows]), sparse if mostly_zeros else None)

    def refuse_missing(self, inputs: Any) -> None:
        missing.find(inputs, self.inputs, {}).refuse("Fill or drop those rows.")

    def _sheet(self, X: Any) -> frames.Sheet | None:
        if frames.is_series(X):
            # A row of a pandas frame is a series indexed by the column names.
            if (
                hasattr(X, "iloc")
                and X.index.dtype.kind == "O"
                and (len(self.inputs) > 1 or X.index.isin(self.inputs).any())
            ):
                return frames.Sheet(X.to_dict())
            name = getattr(X, "name", None)
            return (
                frames.Sheet({name: X}) if isinstance(name, str) and name and len(self.inputs) == 1 else None
            )
        return frames.Sheet(X) if frames.is_frame(X) else None

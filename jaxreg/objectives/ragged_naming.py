"""How a penalty, bounds or a result find coefficients by name where each predictor has its own columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.layout import PredictorLayout
from jaxreg.errors import listed
from jaxreg.penalties.coefficients import Naming, Positions


class RaggedNaming(NamedTuple):
    """The `Naming` of all predictors' coefficients. A key without a prefix is the first predictor's."""

    layout: PredictorLayout
    union: Naming

    @property
    def names(self) -> Sequence[str]:
        return [str(name) for name in np.array(self.layout.names(self.union.names))[self.layout.is_coef]]

    def columns_of(self, key: Any) -> np.ndarray:
        names, layout = self.names, self.layout
        if key in names:
            return np.array([names.index(key)])
        if isinstance(key, int | np.integer):
            return Positions(len(names)).columns_of(key)
        k, own = self._split(key)
        is_chosen = np.isin(layout.places - 1, self.union.columns_of(own)) & (layout.owners == k)
        if not is_chosen.any():
            raise ValueError(f"There is no column or term {key!r}. There are {listed(names)}.")
        return np.flatnonzero(is_chosen[layout.is_coef])

    def term_numbers(self) -> np.ndarray:
        layout = self.layout
        terms = self.union.term_numbers()[layout.places[layout.is_coef] - 1]
        return np.unique(terms + layout.n_columns * layout.owners[layout.is_coef], return_inverse=True)[1]

    def has_reference(self, key: Any) -> bool:
        return self.union.has_reference(self._split(key)[1])

    def _split(self, key: Any) -> tuple[int, Any]:
        """The predictor that a key is for, and the key without its prefix."""
        for k, prefix in enumerate(self.layout.prefixes(self.union.names)):
            if k and isinstance(key, str) and key.startswith(prefix):
                return k, key.removeprefix(prefix)
        return 0, key

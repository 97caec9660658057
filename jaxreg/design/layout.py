"""Which columns each of several predictors has, where they do not all have the same."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace

_INTERCEPT = "intercept"


class Predictor(NamedTuple):
    """One without columns is a parameter that all rows share."""

    label: str
    columns: tuple[int, ...]
    """Their places in the union of all predictors' columns."""
    intercept: bool

    @property
    def size(self) -> int:
        return self.intercept + len(self.columns)


@dataclass(frozen=True)
class PredictorLayout:
    """The parameters lie end to end, by predictor: its intercept, if it has one, then its coefficients.

    Their *table* has a row for each predictor, with the intercept and then all the union's columns. It is
    zero where a predictor has no parameter.
    """

    predictors: tuple[Predictor, ...]
    n_columns: int
    """Of the union."""
    is_anchored: bool = False
    """Whether the first predictor has no intercept because the others' stand for it, as thresholds do."""

    @cached_property
    def spans(self) -> list[slice]:
        """Each predictor's parameters."""
        return spans_of([predictor.size for predictor in self.predictors])

    @property
    def size(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def owners(self) -> np.ndarray:
        """Each parameter's row in the table."""
        return np.repeat(np.arange(len(self.predictors)), [predictor.size for predictor in self.predictors])

    @cached_property
    def places(self) -> np.ndarray:
        """Each parameter's column in the table."""
        each = ([0] * own.intercept + [1 + j for j in own.columns] for own in self.predictors)
        return np.array(list(itertools.chain(*each)), int)

    @cached_property
    def is_coef(self) -> np.ndarray:
        """Which parameters are not intercepts."""
        return self.places > 0

    def coefs_of(self, k: int) -> np.ndarray:
        """Which parameters are one predictor's coefficients."""
        return self.is_coef & (self.owners == k)

    def is_centered(self, k: int) -> bool:
        """Whether some intercept takes up the means of this predictor's columns."""
        return self.predictors[k].intercept or (self.is_anchored and k == 0)

    def table(self, params: Array) -> Array:
        """From parameters along the last axis, in NumPy or JAX."""
        xp = namespace(params)
        sources = np.full((len(self.predictors), 1 + self.n_columns), self.size)
        sources[self.owners, self.places] = np.arange(self.size)
        zeros = xp.zeros((*params.shape[:-1], 1), params.dtype)
        return xp.concatenate([params, zeros], axis=-1)[..., sources]

    def flat(self, tables: Array) -> Array:
        """The inverse of `table`."""
        return tables[..., self.owners, self.places]

    def prefixes(self, columns: Sequence[str]) -> list[str]:
        """What stands before each predictor's names: nothing for the first, and for the others its label."""
        prefixes = [""]
        for label, *_ in self.predictors[1:]:
            # An interaction's name has a colon too.
            while any(name.startswith(f"{label}:") for name in columns):
                label = f"({label})"
            prefixes.append(f"{label}:")
        return prefixes

    def names(self, columns: Sequence[str], intercept: str = _INTERCEPT) -> list[str]:
        """One for each parameter, from those of the union's columns. A threshold goes by its label alone."""
        names = []
        for prefix, own in zip(self.prefixes(columns), self.predictors, strict=True):
            if self.is_anchored and prefix and not own.columns:
                names.append(prefix[:-1])
            else:
                names += [prefix + name for name in [intercept] * own.intercept]
                names += [prefix + columns[j] for j in own.columns]
        return names


def spans_of(sizes: Sequence[int]) -> list[slice]:
    """Of runs with these lengths, end to end."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def by_predictor(offset: Any, count: int) -> Any:
    """An offset with a column for each predictor. A single column is the first one's; None stays None."""
    if offset is None or offset.ndim == 2:
        return offset
    columns = np.zeros((count, len(offset)))
    columns[0] = offset
    return columns.T

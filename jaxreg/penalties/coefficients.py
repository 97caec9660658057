"""What a penalty knows of the coefficients: how many they are, their columns' spreads, and their names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced, namespace


class Naming(Protocol):
    """The names of the columns, and of the terms that they belong to."""

    @property
    def names(self) -> Sequence[str]: ...

    def columns_of(self, key: Any) -> np.ndarray:
        """The positions that a column's name or position, or a term's name, stands for."""

    def term_numbers(self) -> np.ndarray:
        """For each column, a number that it shares with the others of its term."""

    def has_reference(self, key: Any) -> bool:
        """Whether the key is a category whose first level has no column."""


class Positions(NamedTuple):
    """The `Naming` of bare arrays, in which each column is a term."""

    count: int  # type: ignore[assignment]

    @property
    def names(self) -> Sequence[str]:
        return [f"x{j}" for j in range(self.count)]

    def columns_of(self, key: Any) -> np.ndarray:
        if isinstance(key, int | np.integer) and -self.count <= key < self.count:
            return np.array([key % self.count])
        if key in self.names:
            return np.array([self.names.index(key)])
        raise ValueError(f"There is no column {key!r}; the positions run from 0 to {self.count - 1}.")

    def term_numbers(self) -> np.ndarray:
        return np.arange(self.count)

    def has_reference(self, key: Any) -> bool:
        return False


class Coefficients(NamedTuple):
    """One predictor's coefficients. Its parameters are these, after the intercept if there is one."""

    deviations: Array
    """The columns' standard deviations. In a trace, they are a JAX array in the caller's dtype."""
    intercept: int
    """How many parameters come before them: 0 or 1, or under a layout all predictors' intercepts."""
    naming: Naming

    @classmethod
    def of(cls, deviations: Array, intercept: bool, naming: Naming | None = None) -> "Coefficients":
        return cls(deviations, bool(intercept), naming or Positions(len(deviations)))

    @property
    def size(self) -> int:
        return len(self.deviations)

    def columns(self, names: Any) -> np.ndarray:
        """The positions of a term, of a tuple of columns and terms in that order, or for None of all."""
        if names is None:
            return np.arange(self.size)
        keys = names if isinstance(names, tuple) else [names]
        columns = np.concatenate([np.zeros(0, int), *map(self.naming.columns_of, keys)])
        if len(np.unique(columns)) < len(columns):
            raise ValueError(f"{list(keys)!r} names a column twice.")
        return columns

    def padded(self, values: Array, fill: float) -> Array:
        """A value for each parameter, given one for each coefficient and the intercept's."""
        xp = namespace(values)
        return xp.concatenate([xp.full(int(self.intercept), fill, values.dtype), values])

    def per_parameter(self, name: str, values: Any, absent: float, factor: Array = 1) -> Array:
        """One number, one per coefficient or a dict by name, times `factor`. All else is `absent`."""
        xp, dtype = namespace(self.deviations), self.deviations.dtype
        if values is None:
            return xp.full(self.intercept + self.size, absent, dtype)
        if isinstance(values, Mapping):
            values = self._by_name(name, values, absent)
        if isinstance(values, tuple | list):
            values = [absent if value is None else value for value in values]
        values = xp.asarray(values, dtype)
        if values.shape not in ((), (self.size,)):
            raise ValueError(
                f"{name} has shape {values.shape}; pass one number, or {self.size}: one per coefficient."
            )
        return self.padded(xp.broadcast_to(values * factor, (self.size,)), absent)

    def _by_name(self, name: str, values: Mapping[Any, Any], absent: float) -> Array:
        """A column's own entry overrides that of its term."""
        xp = namespace(self.deviations)
        columns = {key: self.naming.columns_of(key) for key in values}
        entries, sources = [absent], np.zeros(self.size, int)
        for key in sorted(values, key=lambda key: -len(columns[key])):
            if np.ndim(values[key]):
                raise ValueError(f"{name} for {key!r} must be one number, not {values[key]!r}.")
            sources[columns[key]] = len(entries)
            entries.append(absent if values[key] is None else values[key])
        return xp.asarray(entries, self.deviations.dtype)[sources]


def outside_a_fit(coef: Any, numbers: Any) -> tuple[Array, Coefficients]:
    """The coefficients as floats, traced if any of these numbers is, without names or an intercept."""
    xp = jnp if is_traced(numbers) else namespace(coef)
    coef = xp.asarray(coef) * 1.0
    return coef, Coefficients.of(xp.ones(coef.shape[-1], coef.dtype), intercept=False)

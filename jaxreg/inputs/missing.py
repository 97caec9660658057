"""Find missing values, to refuse them or to report that their rows were dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxreg.inputs import lazy
from jaxreg.inputs.categories import Categories
from jaxreg.inputs.frames import Column, NamedColumns


@dataclass(frozen=True)
class Dropped:
    """The rows that `missing="drop"` left out, or that absorbed effects fit perfectly. `len` counts them.

    >>> import jaxreg
    >>> dropped = jaxreg.fit([1, 2, 3, 4], [2, np.nan, 6, 8], missing="drop").dropped
    >>> dropped.rows, dropped.counts
    (array([1]), {'y': 1})
    """

    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Their positions in the input."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The number of missing values in each column that has any."""
    n_separated: int = 0
    """How many had no minimum under absorbed effects, as a group of counts that are all zero has none."""
    levels: Mapping[str, int] = field(default_factory=dict)
    """For each absorbed factor, how many of its levels went with those."""

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        if not len(self):
            return "No rows were dropped."
        lost = "".join(f", with {n} level{'s' * (n > 1)} of {name!r}" for name, n in self.levels.items())
        causes = {
            f"with missing values: {self.tally}": len(self) - self.n_separated,
            f"that the absorbed effects fit perfectly in the limit{lost}": self.n_separated,
        }
        return " ".join(f"Dropped {n} row{'s' * (n > 1)} {cause}." for cause, n in causes.items() if n)

    @property
    def tally(self) -> str:
        """:meta private:"""
        shown = [f"{count} in {name!r}" for name, count in self.counts.items()]
        return ", ".join(shown[:20] + [f"and more in {len(shown) - 20} other columns"] * (len(shown) > 20))

    def refuse(self, way_out: str = 'Fill them, or pass missing="drop" to leave those rows out.') -> None:
        """Raise, if there are any.

        :meta private:
        """
        if len(self):
            found = f"{self.tally}; the first is in row {self.rows[0]}"
            raise ValueError(f"Values are missing (NaN or null): {found}. {way_out}")


def find(inputs: Any, names: Sequence[str], others: Mapping[str, Column], among: Any = None) -> Dropped:
    """The missing values of a table, or a matrix with these column names, and of other columns."""
    if isinstance(inputs, NamedColumns):
        masks = {name: _mask(values) for name, values in inputs.columns.items()}
    else:
        masks = _matrix_masks(inputs, names)
    masks |= {name: _mask(values) for name, values in others.items() if values is not None}
    found = {
        name: mask if among is None else mask & among for name, mask in masks.items() if mask is not None
    }
    counts = {name: int(count) for name, mask in found.items() if (count := np.count_nonzero(mask))}
    return Dropped(np.flatnonzero(np.any(list(found.values()), axis=0)), counts) if counts else Dropped()


def drops_rows(missing: str) -> bool:
    """What the keyword `missing` asks for."""
    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}.")
    return missing == "drop"


def unmasked(values: Any) -> Any:
    """A masked array with NaN in its gaps; anything else as it is."""
    return np.where(values.mask, np.nan, values) if isinstance(values, np.ma.MaskedArray) else values


def _mask(values: Column) -> np.ndarray | None:
    if isinstance(values, Categories):
        return values.codes < 0 if values.codes.min(initial=0) < 0 else None
    if values.dtype.kind in "iub" or not np.isnan(values.min(initial=0)):
        return None
    return np.isnan(values).reshape(len(values), -1).any(axis=1)


@np.errstate(all="ignore")
def _matrix_masks(x: Any, names: Sequence[str]) -> dict[str, np.ndarray | None]:
    masks: dict[Any, np.ndarray] = {}
    if x.dtype.kind in "iub":
        return {}
    # Only a row whose sum is NaN can hold one, and a sum is quick however the matrix is held.
    suspects = np.flatnonzero(np.isnan(x @ np.ones(x.shape[1], x.dtype)))
    for span in lazy.spans((len(suspects), x.shape[1])) if len(suspects) else ():
        gaps = np.isnan(np.asarray(x[suspects[span]]))
        for j in np.flatnonzero(gaps.any(axis=0)):
            if j not in masks:
                masks[j] = np.zeros(x.shape[0], bool)
            masks[j][suspects[span]] = gaps[:, j]
    return {names[j]: masks[j] for j in sorted(masks)}

"""Standardised sparse columns as a pytree, for a compiled loop. Autodiff gives the transposed product."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.design.standardization import Standardization
from jaxreg.design.traced import RowMajorDesign


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedSparseDesign:
    """Scaled non-zeros in row order. The intercept and columns far from zero are a dense `panel`."""

    values: Array
    columns: Array
    rows: Array | None
    """None where `values` and `columns` have a row for each row, padded with zeros."""
    edges: Array
    """Where each row's non-zeros begin."""
    levels: Array
    """What centring takes from each column outside the panel."""
    panel: RowMajorDesign
    in_panel: Array
    longest: int = field(metadata={"static": True})
    """No row has more non-zeros."""

    @classmethod
    def of(cls, cells: Any, scaling: Standardization) -> "TracedSparseDesign":
        """From a SciPy CSR array, which it overwrites."""
        # Centring after the product would cancel digits in these, and most of their cells are not zero.
        is_far = abs(scaling.center) > scaling.scale
        panel = scaling.subset(is_far).matrix(cells[:, is_far].toarray())
        cells.data = np.where(is_far[cells.indices], 0, cells.data / scaling.scale[cells.indices])
        cells.eliminate_zeros()
        lengths, skip = np.diff(cells.indptr), int(scaling.intercept)
        rows = np.repeat(np.arange(len(lengths), dtype=cells.indices.dtype), lengths)
        padding = (0, rounded_up(cells.nnz + 1) - cells.nnz)
        return cls(
            np.pad(cells.data, padding),
            np.pad(cells.indices + skip, padding),
            np.pad(rows, padding, constant_values=len(lengths) - 1),
            cells.indptr,
            np.pad(np.where(is_far, 0, scaling.center / scaling.scale), (skip, 0)),
            RowMajorDesign(panel),
            np.flatnonzero(scaling.padded(is_far)),
            1 << int(lengths.max()).bit_length(),
        )

    def matvec(self, point: Array) -> Array:
        products = self.values * point[..., self.columns]
        if self.rows is None:
            sums = products.sum(axis=-1)
        else:
            sums = jax.ops.segment_sum(products.T, self.rows, len(self.edges) - 1, indices_are_sorted=True).T
        return sums + self.panel.matvec(point[..., self.in_panel]) - (point @ self.levels)[..., None]

    def take(self, rows: Array) -> "TracedSparseDesign":
        """The rows with these indices."""
        places = self.edges[rows][:, None] + jnp.arange(self.longest)[None]
        values = jnp.where(places < self.edges[rows + 1][:, None], self.values[places], 0)
        return replace(
            self, values=values, columns=self.columns[places], rows=None, panel=self.panel.take(rows)
        )


def rounded_up(count: int) -> int:
    """By up to an eighth, so that similar counts share one compiled loop."""
    return count + -count % max(256, 1 << max(count.bit_length() - 4, 0))

"""Sums and Euclidean norms over the groups of a vector's entries, for NumPy and JAX arrays alike."""

import jax
import numpy as np

from jaxreg.backend import Array, namespace


class Partition:
    """A group for each entry, numbered from 0. It is hashable, so that it can be static in a pytree."""

    def __init__(self, labels: np.ndarray) -> None:
        distinct, self.numbers = np.unique(labels, return_inverse=True)
        self.count = len(distinct)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partition) and np.array_equal(self.numbers, other.numbers)

    def __hash__(self) -> int:
        return hash(self.numbers.tobytes())

    def __repr__(self) -> str:
        return f"<{self.count} groups of {len(self.numbers)} entries>"

    def sums(self, values: Array) -> Array:
        """One for each group, along the last axis."""
        if namespace(values) is not np:
            return jax.ops.segment_sum(values.T, self.numbers, self.count).T
        if values.ndim > 1:
            return np.apply_along_axis(self.sums, -1, values)
        return np.bincount(self.numbers, values, self.count).astype(values.dtype, copy=False)

    def norms(self, values: Array) -> Array:
        """Likewise. No square overflows, and at a group of zeros all derivatives are zero rather than NaN."""
        xp, sizes = namespace(values), self.sums(abs(values))
        is_zero = sizes == 0
        squares = self.sums((values / (sizes + is_zero)[..., self.numbers]) ** 2)
        return xp.where(is_zero, 0, sizes * xp.sqrt(squares + is_zero))

    def normalized(self, values: Array) -> Array:
        """With each group scaled to a norm of 1, unless it is zero."""
        norms = self.norms(values)[self.numbers]
        return namespace(values).where(norms > 0, values / (norms + (norms == 0)), 0)

    def norm_changes(self, before: Array, move: Array) -> Array:
        """`norms(before + move) - norms(before)`, with the digits of a small move."""
        after = before + move
        total = (self.norms(before) + self.norms(after))[self.numbers]
        return self.sums(move * ((before + after) / (total + (total == 0))))

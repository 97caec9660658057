"""Sums and products to about 27 digits, each held as an unevaluated pair `high + low`.

Matrix products use the splitting of Ozaki, Ogita, Oishi and Rump (2012): slices so short that BLAS
multiplies and adds them without rounding.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.dense import power_of_two

_BITS = 18  # Two slices' product has 36 bits, which leaves room to add 2**16 of them exactly.


class Pair(NamedTuple):
    high: np.ndarray
    low: Array

    def plus(self, other: "Pair") -> "Pair":
        total = two_sum(self.high, other.high)
        return two_sum(total.high, total.low + self.low + other.low)

    def times(self, factor: np.ndarray) -> "Pair":
        product = two_product(self.high, factor)
        return Pair(product.high, product.low + self.low * factor)


def two_sum(a: np.ndarray, b: np.ndarray) -> Pair:
    """`a + b` and its rounding error (Knuth)."""
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def two_product(a: np.ndarray, b: np.ndarray) -> Pair:
    """`a * b` and its rounding error (Dekker)."""
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    return Pair(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)


def slices(values: np.ndarray) -> np.ndarray:
    """Three arrays that add up to `values`, whose sizes must be at most 1; the first two are short."""
    parts = np.empty((3, *values.shape))
    for part, shift in zip(parts, (1.5 * 2.0 ** (52 - _BITS), 1.5 * 2.0 ** (52 - 2 * _BITS)), strict=False):
        np.add(values, shift, out=part)
        part -= shift
        values = np.subtract(values, part, out=parts[2])
    return parts


def product(matrix_slices: np.ndarray, vector: Pair) -> Pair:
    """`matrix @ vector`, from the matrix's `slices`."""
    unit = power_of_two(np.abs(vector.high).max(initial=0.0))
    parts = slices(vector.high / unit)
    parts[2] += vector.low / unit
    first, second, third = parts @ matrix_slices.transpose(0, 2, 1)
    total = two_sum(first[0], first[1] + second[0])
    rest = first[2] + second[1] + second[2] + third.sum(axis=0)
    return Pair(total.high * unit, (total.low + rest) * unit)


def _halves(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stretched = values * (2.0**27 + 1)
    high = stretched - (stretched - values)
    return high, values - high

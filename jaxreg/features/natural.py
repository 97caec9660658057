"""Natural cubic splines, in a basis where their roughness, the integral of `f''(x)**2`, is a ridge.

It is Demmler and Reinsch's (1975) basis: a straight line, then ever more wiggly curves, all centred and
orthonormal over the rows. So every solver and every error that takes an l2 penalty takes a smooth.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS
from jaxreg.features.functions import Spline, de_boor
from jaxreg.features.slopes import spline_slopes
from jaxreg.rows.host import even_spans
from jaxreg.rows.threads import parallel_map

_DEGREE = 3
_CACHED_ROWS = 2**13  # De Boor's recurrence on so many stays in the processor's cache.
_SAME = 64 * EPS  # Values that are relatively nearer differ by rounding alone, as 0.1 + 0.2 and 0.3 do.
_JITTER = 1e-10  # On the Gram matrix's diagonal, for knots so near that the rows cannot tell them apart.


@dataclass(frozen=True, eq=False)
class NaturalBasis:
    """One curve fewer than it has knots. Beyond the ends each is a straight line."""

    knots: np.ndarray
    coefficients: np.ndarray
    """Those of the cubic B-splines, with a row for each curve."""
    roughness: np.ndarray
    """Each curve's, rising from 0 for the line and 1 for the next."""

    @classmethod
    def of(cls, x: np.ndarray, frequencies: np.ndarray | None, n_knots: int) -> "NaturalBasis":
        """With knots at quantiles of the distinct values, and no more of them than there are values."""
        values, counts = _tallied(x, frequencies)
        is_new = np.diff(values) > _SAME * np.abs(values[1:])
        distinct = values[np.append(True, is_new)]
        if len(distinct) < 2:
            raise ValueError(f"a smooth needs values that vary, but all are {values[0]:g}")
        ranks = np.linspace(0, len(distinct) - 1, min(n_knots, len(distinct)))
        below = np.minimum(ranks.astype(int), len(distinct) - 2)
        knots = distinct[below] + (ranks - below) * (distinct[below + 1] - distinct[below])
        knots[-1] = values[-1]
        return cls(knots, *_diagonalized(knots, _gram(knots, values, counts / counts.sum())))

    @cached_property
    def splines(self) -> Spline:
        return Spline(tuple(self.knots), _DEGREE, skip=0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The curves at `x`, one to a row."""
        return self.at(x)[..., :]

    @np.errstate(all="ignore")
    def at(self, x: np.ndarray) -> "Curves":
        knots, pieces, values = self.knots, np.empty(len(x), np.int16), np.empty((_DEGREE + 1, len(x)))

        def fill(span: slice) -> None:
            pieces[span], values[:, span] = self.splines.local(np.clip(x[span], knots[0], knots[-1]))

        with parallel_map(fill, even_spans(len(x), _CACHED_ROWS)) as done:
            list(done)
        # At an end one B-spline is 1, and only it and its neighbour have a slope.
        for end, inner, beyond in ((0, 1, x < knots[0]), (-1, -2, x > knots[-1])):
            values[inner, beyond] = _DEGREE * (x[beyond] - knots[end]) / (knots[inner] - knots[end])
            values[end, beyond] -= values[inner, beyond]
        return Curves(self, pieces, values)

    def slopes(self, x: np.ndarray) -> np.ndarray:
        """The curves' derivatives."""
        return self.coefficients @ spline_slopes(self.splines, np.clip(x, self.knots[0], self.knots[-1]))

    @property
    def rises(self) -> np.ndarray:
        """A spline never falls if none of the entries of `rises @ coef` is negative."""
        rises = np.diff(self.coefficients[:, _free(len(self.knots))]).T
        return rises / np.linalg.norm(rises, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Curves:
    """A basis at many rows, held as four numbers for each. `curves[..., rows]` makes those columns."""

    basis: NaturalBasis
    pieces: np.ndarray
    values: np.ndarray

    @np.errstate(all="ignore")
    def __getitem__(self, key: tuple[Any, Any]) -> np.ndarray:
        return self.basis.coefficients @ self.basis.splines.scattered(self.pieces[key], self.values[key])


def _tallied(x: np.ndarray, frequencies: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if frequencies is None:
        return np.unique(x, return_counts=True)
    values, places = np.unique(x, return_inverse=True)
    return values, np.bincount(places, frequencies)


def _gram(knots: np.ndarray, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The B-splines' mean products, over sorted values."""
    padded, gram = np.pad(knots, _DEGREE, mode="edge"), np.zeros((len(knots) + 2,) * 2)
    edges = np.append(values.searchsorted(knots[:-1]), len(values))
    for piece in range(len(knots) - 1):
        rows, own = slice(edges[piece], edges[piece + 1]), slice(piece, piece + _DEGREE + 1)
        splines = de_boor(padded[piece + 1 : piece + 2 * _DEGREE + 1, None], values[rows])
        gram[own, own] += (splines * shares[rows]) @ splines.T
    return gram


def _free(n_knots: int) -> np.ndarray:
    """The B-splines whose coefficients a natural spline may choose: all but the second from each end."""
    return np.delete(np.arange(n_knots + 2), [1, n_knots])


def _diagonalized(knots: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `coefficients` and `roughness`, from the B-splines' Gram matrix."""
    widths = np.diff(knots) / (knots[-1] - knots[0])
    # A straight line has Greville's abscissae as its coefficients, and these are their steps.
    steps = np.convolve(widths, np.ones(_DEGREE)) / _DEGREE
    line, free = np.append(0, np.cumsum(steps)), _free(len(knots))
    # With no curvature at an end, the three coefficients there lie on a line.
    natural = np.array([np.interp(line, line[free], unit) for unit in np.eye(len(free))]).T
    means = gram.sum(axis=0)
    line -= means @ line
    line /= np.sqrt(line @ gram @ line)
    if len(knots) == 2:
        return line[None], np.zeros(1)

    products = natural.T @ gram @ natural
    root = scipy.linalg.cholesky(products + _JITTER * np.diag(products.diagonal()))
    straight = root @ np.column_stack([np.ones(len(free)), line[free]])
    curved = natural @ scipy.linalg.solve_triangular(root, scipy.linalg.qr(straight)[0][:, 2:])
    _, sizes, rotation = scipy.linalg.svd(_roughness_root(curved, widths, steps), lapack_driver="gesvd")
    curves = (rotation @ curved.T)[::-1]
    curves -= (curves @ means)[:, None]
    curves *= np.where(curves[:, -1:] < 0, -1, 1)
    sizes = np.maximum(sizes[::-1], EPS * sizes[0])
    return np.vstack([line, curves]), np.append(0, (sizes / sizes[0]) ** 2)


def _roughness_root(coefficients: np.ndarray, widths: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For natural splines as columns, the `R` for which `R' R` holds the integrals of `f'' g''`."""
    slopes = np.diff(coefficients, axis=0) / steps[:, None]
    pairs = widths[:-1] + widths[1:]
    # A second derivative is linear between its values at the inner knots.
    curvatures = 2 * np.diff(slopes, axis=0)[1:-1] / pairs[:, None]
    mass = np.diag(pairs / 3) + np.diag(widths[1:-1] / 6, 1)
    return scipy.linalg.cholesky(mass) @ curvatures

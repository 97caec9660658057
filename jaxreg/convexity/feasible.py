"""The set on which a function is checked: a box, cut by linear constraints and positive definite cones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxreg.backend import EPS

ROUNDING = 64 * EPS
"""The share of a sum's terms to which multipliers from a linear programme make them cancel."""
_ROOMY = 1e-3  # A guess with this share of each face's terms to spare saves a linear programme.
_MOST_ROUNDS = 200  # Each finds equalities in disguise, or cuts off a matrix that is not definite.
_ALONG_THE_PLANE = 1e-10  # A share of a row's squared length, far above the rounding of a projection.


class Rows(NamedTuple):
    """A sparse matrix, and a number for each of its rows."""

    matrix: Any
    limits: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Rows":
        return cls(scipy.sparse.csr_array((0, size)), np.zeros(0))

    @classmethod
    def stacked(cls, parts: Sequence["Rows"]) -> "Rows":
        matrices, limits = zip(*parts, strict=True)
        return cls(scipy.sparse.vstack(matrices, format="csr"), np.concatenate(limits))

    @classmethod
    def between(cls, matrix: Any, low: np.ndarray, high: np.ndarray) -> "Rows":
        """`low <= matrix @ x <= high` as upper limits alone, without the infinite ones."""
        both = cls.stacked([cls(-matrix, -low), cls(matrix, high)])
        return both.take(np.isfinite(both.limits))

    def take(self, mask: np.ndarray) -> "Rows":
        return Rows(self.matrix[np.flatnonzero(mask)], self.limits[mask])

    @property
    def rounding(self) -> np.ndarray:
        """The share of each row's terms by which rounding may move its sum."""
        return EPS * (8 + np.sqrt(np.diff(self.matrix.indptr)))

    def slack(self, points: np.ndarray) -> np.ndarray:
        """How far each row is below its limit, as a share of its terms. Points are rows."""
        terms = np.abs(self.limits) + (abs(self.matrix) @ np.abs(points).T).T
        return (self.limits - (self.matrix @ points.T).T) / np.where(terms > 0, terms, 1.0)


@dataclass(frozen=True, eq=False)
class FeasibleSet:
    """Its *interior* is where no bound or inequality holds as an equality. That is never empty."""

    low: np.ndarray
    high: np.ndarray
    inequalities: Rows
    """`matrix @ x <= limits`."""
    equalities: Rows
    cones: tuple[np.ndarray, ...]
    """For each positive definite matrix, the variable at each of its entries."""
    center: np.ndarray
    """A point of the interior. A plain box needs none, and has zeros."""

    @classmethod
    def box(cls, low: np.ndarray, high: np.ndarray) -> "FeasibleSet":
        return cls(low, high, Rows.none(len(low)), Rows.none(len(low)), (), np.zeros(len(low)))

    @classmethod
    def everywhere(cls, size: int) -> "FeasibleSet":
        return cls.box(np.full(size, -np.inf), np.full(size, np.inf))

    @classmethod
    def of(
        cls,
        low: np.ndarray,
        high: np.ndarray,
        matrix: Any,
        ends: tuple[np.ndarray, np.ndarray],
        cones: Sequence[np.ndarray] = (),
    ) -> "FeasibleSet":
        """The part of a box where `matrix @ x` is between `ends`. Raises a ValueError if it is empty."""
        matrix, is_equality = scipy.sparse.csr_array(matrix), ends[0] == ends[1]
        others = np.flatnonzero(~is_equality)
        inequalities = Rows.between(matrix[others], ends[0][others], ends[1][others])
        equalities = Rows(matrix, ends[0]).take(is_equality)
        for row in np.flatnonzero(abs(inequalities.matrix).sum(axis=1) == 0):
            # A row of zeros that holds has no interior to find.
            inequalities.limits[row] = 1.0 if inequalities.limits[row] >= 0 else -1.0
        found = cls(low, high, inequalities, equalities, tuple(cones), np.zeros(len(low)))
        return found if found.is_box and np.all(low < high) else _with_interior(found)

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def is_box(self) -> bool:
        return not (len(self.inequalities.limits) or len(self.equalities.limits) or self.cones)

    @cached_property
    def faces(self) -> Rows:
        """The inequalities, and then the bounds."""
        identity = scipy.sparse.eye_array(self.size, format="csr")
        return Rows.stacked([self.inequalities, Rows.between(identity, self.low, self.high)])

    @cached_property
    def lengths(self) -> np.ndarray:
        """How far the input moves when a variable moves by 1. One off a matrix's diagonal is two entries."""
        counts = sum((np.bincount(cone.ravel(), minlength=self.size) for cone in self.cones), 0 * self.center)
        return np.sqrt(np.maximum(counts, 1))

    @cached_property
    def normals(self) -> np.ndarray:
        """Orthonormal columns that span the equalities' rows, in variables multiplied by `lengths`."""
        if not len(self.equalities.limits):
            return np.zeros((self.size, 0))
        rows = self.equalities.matrix.toarray() / self.lengths
        sizes = np.linalg.norm(rows, axis=1, keepdims=True)
        return scipy.linalg.orth((rows / np.where(sizes > 0, sizes, 1.0)).T)

    @property
    def dimension(self) -> int:
        return self.size - self.normals.shape[1]

    @cached_property
    def tangents(self) -> np.ndarray:
        """Columns that span the directions in which a point can move, and are orthonormal in the input."""
        basis = scipy.linalg.null_space(self.normals.T) if self.normals.size else np.eye(self.size)
        return basis / self.lengths[:, None]

    def along(self, steps: np.ndarray) -> np.ndarray:
        """The nearest steps that keep the equalities. They are rows."""
        if not self.normals.size:
            return steps
        return steps - (steps * self.lengths) @ self.normals @ self.normals.T / self.lengths

    def varies(self, slopes: Any) -> np.ndarray:
        """For each row of a sparse matrix, whether its product with `x` surely changes within the set."""
        scaled = slopes @ scipy.sparse.diags_array(1 / self.lengths)
        squares = scaled.multiply(scaled).sum(axis=1)
        return squares - ((scaled @ self.normals) ** 2).sum(axis=1) > _ALONG_THE_PLANE * squares


def _with_interior(given: FeasibleSet) -> FeasibleSet:
    """The same set, with a centre, and with each inequality that can only hold as an equality made one."""
    guess = _on_equalities(given, _middle(given))
    meets_equalities = np.all(np.abs(given.equalities.slack(guess)) <= given.equalities.rounding)
    if meets_equalities and np.all(given.faces.slack(guess) > _ROOMY) and not _cuts(given, guess):
        return replace(given, center=guess)
    cuts = Rows.none(given.size)
    for _ in range(_MOST_ROUNDS):
        faces, count = Rows.stacked([given.faces, cuts]), len(given.faces.limits)
        center, multipliers = _chebyshev_center(faces, given.equalities)
        center = _on_equalities(given, center)
        if np.all(faces.slack(center) > ROUNDING):
            if not (new_cuts := _cuts(given, center)):
                return replace(given, center=center)
            cuts = Rows.stacked([cuts, *new_cuts])
            continue
        is_tight = _tight(faces, given.equalities, multipliers)
        if not is_tight.any() or is_tight[count:].any():
            break
        given = _with_equalities(given, is_tight[:count])
    raise ValueError("The box and the constraints leave no point, or no room that rounding would not hide.")


def _middle(given: FeasibleSet) -> np.ndarray:
    """The middle of the box. Where that has one end, it is a unit away from that."""
    point = np.clip(0, given.low + 1, given.high - 1)
    is_bounded = np.isfinite(given.low) & np.isfinite(given.high)
    point[is_bounded] = given.low[is_bounded] / 2 + given.high[is_bounded] / 2
    return point


def _on_equalities(given: FeasibleSet, point: np.ndarray) -> np.ndarray:
    """The nearest point that meets them. The second step corrects the rounding of the first."""
    matrix, limits = given.equalities
    for _ in range(2 if len(limits) else 0):
        point = point + np.linalg.lstsq(matrix.toarray(), limits - matrix @ point)[0]
    return point


def _chebyshev_center(faces: Rows, equalities: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The point farthest from every face, up to a distance like the limits', and the rows' multipliers."""
    rows = Rows.stacked([faces, equalities])
    count, size = len(faces.limits), faces.matrix.shape[1]
    # The solver's tolerances are absolute, so the rows and a typical limit get a size of 1.
    lengths = np.sqrt(rows.matrix.multiply(rows.matrix).sum(axis=1))
    lengths += lengths == 0
    limits = rows.limits / lengths
    unit = np.median(np.abs(limits[limits != 0])) if limits.any() else 1.0
    distance = 1.0 * (np.arange(len(limits)) < count)[:, None]
    matrix = scipy.sparse.hstack([scipy.sparse.diags_array(1 / lengths) @ rows.matrix, distance], "csr")
    found = scipy.optimize.linprog(
        -1.0 * (np.arange(size + 1) == size),
        matrix[:count],
        limits[:count] / unit,
        matrix[count:],
        limits[count:] / unit,
        bounds=[(None, None)] * size + [(None, 1)],
    )
    if not found.success:
        raise ValueError("The equalities among the constraints cannot all hold.")
    return found.x[:-1] * unit, -np.append(found.ineqlin.marginals, found.eqlin.marginals) / lengths


def _tight(faces: Rows, equalities: Rows, multipliers: np.ndarray) -> np.ndarray:
    """If these multiples of the rows add up to `0 <= 0`, each face among them holds as an equality."""
    rows = Rows.stacked([faces, equalities])
    whole = scipy.sparse.hstack([rows.matrix, rows.limits[:, None]], "csr")
    cancels = np.all(np.abs(multipliers @ whole) <= ROUNDING * (np.abs(multipliers) @ abs(whole)))
    shares = (multipliers * abs(rows.matrix).sum(axis=1))[: len(faces.limits)]
    return cancels & (shares > np.sqrt(EPS))


def _with_equalities(given: FeasibleSet, is_tight: np.ndarray) -> FeasibleSet:
    """With these `faces` as equalities."""
    count = len(given.inequalities.limits)
    is_pinned = abs(given.faces.take(is_tight & (np.arange(len(is_tight)) >= count)).matrix).sum(axis=0) > 0
    return replace(
        given,
        low=np.where(is_pinned, -np.inf, given.low),
        high=np.where(is_pinned, np.inf, given.high),
        inequalities=given.inequalities.take(~is_tight[:count]),
        equalities=Rows.stacked([given.equalities, given.faces.take(is_tight)]),
    )


def _cuts(given: FeasibleSet, point: np.ndarray) -> list[Rows]:
    """`v' X v >= 0` for each direction `v` in which a matrix is not definite at the point."""
    cuts = []
    for cone in given.cones:
        values, vectors = np.linalg.eigh(point[cone])
        for v in vectors.T[values <= np.sqrt(EPS) * values[-1]]:
            row = np.bincount(cone.ravel(), np.outer(v, v).ravel(), given.size)
            cuts.append(Rows(scipy.sparse.csr_array(-row[None]), np.zeros(1)))
    return cuts

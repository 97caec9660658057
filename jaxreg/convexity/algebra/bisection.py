"""Covering a box with smaller ones until an interval test holds on each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

FIRST_CUTS = 7
_ROUNDS, _FEWEST, _MOST = 14, 96, 3000


@dataclass(frozen=True)
class Cover:
    """The boxes on which the test did not succeed, one per row, and a point at which it fails, if any."""

    lo: np.ndarray
    hi: np.ndarray
    counterexample: np.ndarray | None = None

    @property
    def complete(self) -> bool:
        return not len(self.lo)


def middle(lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """Where to cut: at zero, then by magnitude, so that a half-line is soon covered at every scale."""
    near, far = np.minimum(np.abs(lo), np.abs(hi)), np.maximum(np.abs(lo), np.abs(hi))
    by_scale = np.minimum(np.sqrt(np.maximum(near, 1 / 16)) * np.sqrt(far), np.maximum(4 * near, 1.0))
    cut = np.where(far > 16 * np.maximum(near, 1.0), by_scale, near / 2 + far / 2)
    return np.where((lo < 0) & (hi > 0), 0.0, np.where(hi > 0, cut, -cut))


def _halve(lo: np.ndarray, hi: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    upper_lo, lower_hi = lo.copy(), hi.copy()
    cut = np.clip(middle(lo[:, axis], hi[:, axis]), lo[:, axis], hi[:, axis])
    upper_lo[:, axis] = lower_hi[:, axis] = np.nan_to_num(cut)
    return np.concatenate([lo, upper_lo]), np.concatenate([lower_hi, hi])


@lru_cache(256)
def subdivided(ends: tuple[tuple[float, float], ...], cuts: int) -> tuple[np.ndarray, np.ndarray]:
    """A box, halved along each axis in turn. Most proofs start from the same few."""
    lo, hi = np.array(ends).T[:, None]
    for cut in range(cuts):
        lo, hi = _halve(lo, hi, cut % len(ends))
    return lo, hi


def cover(
    test: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    ends: tuple[tuple[float, float], ...],
) -> Cover:
    """`test(lo, hi)` says for each box whether the claim surely holds on it, and whether it surely fails."""
    (lo, hi), cuts, wanted = subdivided(ends, FIRST_CUTS), FIRST_CUTS, 0
    # With one variable, what stays open is an end or a touching zero, which more cuts would not close.
    for _ in range(_ROUNDS if len(ends) > 1 else 4):
        while len(lo) < wanted:
            lo, hi = _halve(lo, hi, cuts % len(ends))
            cuts += 1
        centers = np.nan_to_num(middle(lo, hi))
        holds, fails = test(np.concatenate([lo, centers]), np.concatenate([hi, centers]))
        open_, refuted = ~holds[: len(lo)], fails[len(lo) :]
        lo, hi = lo[open_], hi[open_]
        if refuted.any() and len(lo):
            points = centers[refuted]
            return Cover(lo, hi, points[np.argmin(np.abs(points).sum(axis=1))])
        if not 0 < len(lo) <= _MOST:
            break
        wanted = max(_FEWEST, len(lo) + 1)
    return Cover(lo, hi)


def clusters(remainder: Cover) -> list[tuple[float, float]]:
    """The open boxes of a cover in one variable, with neighbours joined."""
    merged: list[tuple[float, float]] = []
    for lo, hi in sorted(zip(remainder.lo[:, 0].tolist(), remainder.hi[:, 0].tolist(), strict=True)):
        if merged and lo <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(hi, merged[-1][1]))
        else:
            merged.append((lo, hi))
    return merged

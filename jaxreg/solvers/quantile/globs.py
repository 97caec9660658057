"""The rows near a plane, with those on either side as two globs: their weighted means."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.subsample import leverage
from jaxreg.rows import Block
from jaxreg.rows.host import joined
from jaxreg.solvers.quantile.interior_point import slopes_of
from jaxreg.solvers.quantile.ties import Ties, distinct, on_plane, residuals, rounding

_NEARLY_FULL = 0.8  # Rows that take more of the room when merged would soon have to be merged again.
_FEWEST_CROSSINGS = 3  # Of a sample's rows, from which to judge how many of all cross.
_JUST_PAST = 1.001


class _Split(NamedTuple):
    kept: list[Block]
    n_kept: int
    sides: np.ndarray
    """For either glob, its rows' weighted sums: of the centred columns, of the response, and of 1."""
    ties: np.ndarray | float


@dataclass(frozen=True)
class Band:
    """The rows within `limit` of the plane of `center`, and those that one of the `tried` planes crossed."""

    problem: LinearProblem
    center: np.ndarray
    limit: float
    whitener: np.ndarray | None = None
    """Where given, it measures leverage, which widens the band."""
    repeats: bool = False
    """Whether rows come in so many copies that they are worth merging."""
    ties: Ties | None = None
    tried: tuple[np.ndarray, ...] = ()

    def gathered(self, room: float) -> Block | None:
        """One pass: the band's rows and the globs of all others, or None if the former exceed `room`.

        Their objective is nowhere above the true one.
        """
        scaling = self.problem.scaling

        def split(block: Block) -> _Split:
            sides, tied = self._sides(block)
            weights = np.array([sides > 0, sides < 0]) * block.weights
            columns = scaling.design(block.x).rmatvec(weights)[:, scaling.intercept :] * scaling.scale
            sums = np.column_stack([columns, weights @ block.response, weights.sum(axis=1)])
            kept = self._merged([block.take(np.flatnonzero((sides == 0) & ~tied))])
            ties = 0.0 if self.ties is None else self.ties.sums(block.take(np.flatnonzero(tied)))
            return _Split([kept], len(kept.y), sums, ties)

        def merge(a: _Split, b: _Split) -> _Split:
            kept, n_kept = a.kept + b.kept, a.n_kept + b.n_kept
            if self.repeats and n_kept > room >= max(a.n_kept, b.n_kept):
                kept = [self._merged(kept)]
                if len(kept[0].y) < _NEARLY_FULL * room:
                    n_kept = len(kept[0].y)
            return _Split(kept if n_kept <= room else [], n_kept, a.sides + b.sides, a.ties + b.ties)

        kept, n_kept, sums, ties = self.problem.rows.reduce(split, merge=merge)
        if n_kept > room:
            return None
        sums = sums[sums[:, -1] > 0]
        means = sums[:, :-1] / sums[:, -1:] + np.append(scaling.center, 0)
        tied = [] if self.ties is None else [self.ties.globs(np.asarray(ties))]
        return joined([self._merged(kept), Block(means[:, :-1], means[:, -1], sums[:, -1]), *tied])

    def crossings(self, point: np.ndarray) -> tuple[float, int]:
        """One pass: at most how much of the value at `point` the globs hid, and how many rows left theirs."""
        if self.ties is None and self.limit == np.inf:
            return 0.0, 0
        problem, (left, right), noise = self.problem, slopes_of(self.problem), rounding(self.problem, point)

        def sums(block: Block) -> np.ndarray:
            # Only a row whose prediction moved by the band's half-width can have crossed it.
            suspects = abs(problem.changes(block, point - self.center)) > self.limit
            if self.ties is not None:
                suspects |= on_plane(problem, block, self.ties.point) & ~on_plane(problem, block, point)
            block = block.take(np.flatnonzero(suspects))
            (sides, tied), after = self._sides(block), residuals(problem, block, point)
            wrong = np.where(tied, abs(after), np.maximum(-sides * after, 0))
            allowed = np.where(tied, 10 * noise, noise / 10)  # Ties began up to `noise` off the plane.
            return np.array([(right - left) * (block.weights @ wrong), np.count_nonzero(wrong > allowed)])

        excess, n_crossed = problem.rows.reduce(sums)
        return excess / problem.weight, int(n_crossed)

    def short_of(
        self, point: np.ndarray, sample: Block, costs: np.ndarray, count: float
    ) -> np.ndarray | None:
        """The plane on the way to `point` that about `count` globbed rows cross. None if fewer cross at all.

        It goes by a sample, each of whose rows stands for `costs` rows.
        """
        before, after = residuals(self.problem, sample, self.center), residuals(self.problem, sample, point)
        crossing = np.flatnonzero(self._sides(sample)[0] * after < -rounding(self.problem, point))
        shares = before[crossing] / (before - after)[crossing]
        order = np.argsort(shares)
        last = max(int(np.searchsorted(np.cumsum(costs[crossing][order]), count)), _FEWEST_CROSSINGS)
        if last >= len(order):
            return None
        return self.center + _JUST_PAST * shares[order[last]] * (point - self.center)

    def _sides(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The signs of the residuals that are globbed by their sign, else 0; and the rows globbed as ties."""
        central, limit = residuals(self.problem, block, self.center), self.limit
        if self.whitener is not None:
            limit = limit * np.sqrt(np.maximum(leverage(self.problem, block, self.whitener), 1))
        sides = (central > limit).astype(float) - (central < -limit)
        tied = np.zeros(len(sides), bool) if self.ties is None else self.ties.among(block) & (sides == 0)
        for point in self.tried:
            sides[sides * residuals(self.problem, block, point) < 0] = 0
            tied &= tied.any() and on_plane(self.problem, block, point)
        return sides, tied

    def _merged(self, blocks: list[Block]) -> Block:
        block = joined(blocks)
        return distinct(block)[0] if self.repeats else Block(block.x, block.response, block.weights)

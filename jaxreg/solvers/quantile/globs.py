"""The rows near a plane, with those on either side of them lumped into two (Portnoy and Koenker, 1997)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.objectives.subsample import leverage
from jaxreg.rows import Block
from jaxreg.rows.host import joined
from jaxreg.solvers.quantile.ties import Ties, distinct, on_plane, residuals


class _Split(NamedTuple):
    kept: list[Block]
    count: int  # type: ignore[assignment]
    sides: np.ndarray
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
        """One pass: the band's rows and the lumps of all others, or None if the former exceed `room`.

        Their objective is nowhere above the true one.
        """
        scaling = self.problem.scaling

        def split(block: Block) -> _Split:
            sides, tied = self._sides(block)
            shares = np.array([sides > 0, sides < 0]) * block.weights
            totals = shares.sum(axis=1)
            sums = scaling.design(block.x).rmatvec(shares)[:, scaling.intercept :] * scaling.scale
            kept = self._merged([block.take(np.flatnonzero((sides == 0) & ~tied))])
            ties = 0.0 if self.ties is None else self.ties.sums(block.take(np.flatnonzero(tied)))
            return _Split([kept], len(kept.y), np.column_stack([sums, shares @ block.response, totals]), ties)

        def merge(a: _Split, b: _Split) -> _Split:
            kept, count = a.kept + b.kept, a.count + b.count
            if self.repeats and count > room >= max(a.count, b.count):
                kept = [self._merged(kept)]
                count = len(kept[0].y) if len(kept[0].y) < 0.8 * room else count
            return _Split(kept if count <= room else [], count, a.sides + b.sides, a.ties + b.ties)

        kept, count, sums, ties = self.problem.rows.reduce(split, merge=merge)
        if count > room:
            return None
        sums = sums[sums[:, -1] > 0]
        means = sums[:, :-1] / sums[:, -1:] + np.append(scaling.center, 0)
        lumps = [] if self.ties is None else [self.ties.lumps(np.asarray(ties))]
        return joined([self._merged(kept), Block(means[:, :-1], means[:, -1], sums[:, -1]), *lumps])

    def crossings(self, point: np.ndarray) -> tuple[float, int]:
        """One pass: at most how much of the value at `point` the lumps hid, and how many rows left theirs."""
        problem, (left, right) = self.problem, self.problem.loss.slopes or (0, 0)
        rounding = 1e-14 * problem.magnitude(point)

        def sums(block: Block) -> np.ndarray:
            moves = abs(problem.scaling.predict(block._replace(offset=None), point - self.center))
            # Only a row whose prediction moved by the band's half-width can have crossed it.
            suspects = moves > self.limit
            if self.ties is not None:
                suspects |= on_plane(problem, block, self.ties.point) & ~on_plane(problem, block, point)
            block = block.take(np.flatnonzero(suspects))
            (sides, tied), misses = self._sides(block), residuals(self.problem, block, point)
            wrong = np.where(tied, abs(misses), np.maximum(-sides * misses, 0))
            crossed = np.count_nonzero(wrong > rounding * np.where(tied, 100, 1))  # Ties began a little off.
            return np.array([(right - left) * (block.weights @ wrong), crossed])

        excess, crossed = problem.rows.reduce(sums)
        return excess / problem.weight, int(crossed)

    def short_of(self, point: np.ndarray, drawn: Block, costs: np.ndarray, count: float) -> np.ndarray | None:
        """The plane on the way to `point` that about `count` lumped rows cross. None if fewer cross at all.

        It goes by a sample, each of whose rows stands for `costs` rows.
        """
        before, after = residuals(self.problem, drawn, self.center), residuals(self.problem, drawn, point)
        crossing = np.flatnonzero(self._sides(drawn)[0] * after < -1e-13 * self.problem.magnitude(point))
        shares = before[crossing] / (before - after)[crossing]
        order = np.argsort(shares)
        last = max(int(np.searchsorted(np.cumsum(costs[crossing][order]), count)), 3)
        if last >= len(order):
            return None
        return self.center + 1.001 * shares[order[last]] * (point - self.center)

    def _sides(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The signs of the residuals that are lumped by their sign, else 0; and the rows lumped as ties."""
        misses, limit = residuals(self.problem, block, self.center), self.limit
        if self.whitener is not None:
            limit = limit * np.sqrt(np.maximum(leverage(self.problem, block, self.whitener), 1))
        sides = (misses > limit).astype(float) - (misses < -limit)
        tied = np.zeros(len(sides), bool) if self.ties is None else self.ties.among(block) & (sides == 0)
        for point in self.tried:
            sides[sides * residuals(self.problem, block, point) < 0] = 0
            tied &= tied.any() and on_plane(self.problem, block, point)
        return sides, tied

    def _merged(self, blocks: list[Block]) -> Block:
        block = joined(blocks)
        return distinct(block)[0] if self.repeats else Block(block.x, block.response, block.weights)

"""The null space of a subset of the rows: the directions along which those keep their predictions."""

from collections.abc import Callable

import numpy as np

from jaxreg.design.columns import Columns
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, sparse_safe

_CHEAP_GRAM = 100  # Columns.


def held_null_space(
    problem: LinearProblem, is_held: Callable[[Block], np.ndarray], among: np.ndarray
) -> np.ndarray | None:
    """Unit vectors, as rows, that span them among these columns and the intercept; None if no row is held.

    `is_held` marks a block's chosen rows. Their weights play no part.
    """
    # If a sample's held rows leave no direction, nor do all.
    few = None if problem.rows.sample is None else held_null_space(problem.at_hand, is_held, among)
    if few is not None and not len(few):
        return few
    scaling, skip = problem.scaling, int(problem.scaling.intercept)
    anchors = problem.rows.reduce(
        sparse_safe(lambda block: _first(block, is_held)), merge=lambda a, b: a or b
    )
    if not anchors:
        return None

    @sparse_safe
    def held(block: Block) -> Block:
        rows = np.flatnonzero(is_held(block))
        # Merges cannot take empty blocks, so one without a held row becomes a copy of one.
        x = block.x[rows] if len(rows) else anchors[0][None]
        return Block(x if len(among) == x.shape[1] else x[:, among], np.zeros(len(x)))

    rest = Columns(
        problem.rows.map(held, len(among)),
        scaling.intercept,
        problem.columns.full or len(among) < _CHEAP_GRAM,
    )
    null = rest.dependence(np.arange(len(among))).null_space(len(among)).T
    basis = np.zeros((len(null), problem.width))
    basis[:, np.append(np.arange(skip), among + skip)] = rest.scaling.to_outer(
        np.pad(null, ((0, 0), (skip, 0)))
    )
    basis = scaling.to_inner(basis)
    return basis / np.linalg.norm(basis, axis=1)[:, None]


def _first(block: Block, is_held: Callable[[Block], np.ndarray]) -> list[np.ndarray]:
    return list(np.asarray(block.x[np.flatnonzero(is_held(block))[:1]]))

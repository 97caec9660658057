"""The null space of a subset of the rows: the directions along which those keep their predictions."""

from collections.abc import Callable

import numpy as np

from jaxreg.design.columns import Columns
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, sparse_safe
from jaxreg.rows.base import rows_where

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
    held = rows_where(problem.rows, is_held)
    if held is None:
        return None

    @sparse_safe
    def unweighted(block: Block) -> Block:
        x = block.x if len(among) == block.x.shape[1] else block.x[:, among]
        return Block(x, np.zeros(len(x)))

    scaling, skip = problem.scaling, int(problem.scaling.intercept)
    forms_gram = problem.columns.full or len(among) < _CHEAP_GRAM
    columns = Columns(held.map(unweighted, len(among)), scaling.intercept, forms_gram)
    null = columns.dependence(np.arange(len(among))).null_space(len(among)).T
    params = columns.scaling.to_outer(np.pad(null, ((0, 0), (skip, 0))))
    basis = np.zeros((len(null), problem.width))
    basis[:, np.append(np.arange(skip), among + skip)] = params
    basis = scaling.to_inner(basis)
    return basis / np.linalg.norm(basis, axis=1)[:, None]

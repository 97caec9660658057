"""Many effects fit equally well. This picks one set, and finds which new rows depend on the pick."""

import numpy as np

from jaxreg.design.elimination import Elimination
from jaxreg.design.indicators import Indicators
from jaxreg.solvers.absorbed.solver import Absorbed

_ESTIMABLE = 1e-6  # A random null vector of unit entries moves an estimable row by less, and others by more.


def with_reference_levels(indicators: Indicators, effects: np.ndarray) -> np.ndarray:
    """With 0 for each later factor's first level, in each component that it forms with the first factor."""
    effects, first = effects.copy(), indicators.spans[0]
    for factor, span in enumerate(indicators.spans[1:], 1):
        of_first, own = np.split(indicators.components(0, factor), [indicators.sizes[0]])
        references = effects[span][np.unique(own, return_index=True)[1]]
        effects[first] += references[of_first]
        effects[span] -= references[own]
    return effects


def null_direction(found: Absorbed) -> tuple[np.ndarray, np.ndarray]:
    """Effects and coefficients that move no fitted row, and any row that is not estimable by over 1.

    A row is orthogonal to every null vector if it is to a random sum of them, as in Freivalds' check.
    """
    indicators, columns = found.problem.indicators, found.minimum.problem.columns
    count = len(found.minimum.params)
    random = np.random.default_rng(0)
    effects = random.normal(size=(indicators.n_levels, 1))
    elimination = Elimination(indicators, None, found.stage)
    effects -= elimination.partial_out(indicators.matvec(effects)).effects

    null = columns.dependence(np.arange(count)).null_space(count) / columns.scaling.scale[:, None]
    sizes, spreads = found.problem.column_sizes
    lengths = (spreads + _ESTIMABLE * sizes) @ abs(null)
    coef = null @ (random.uniform(1, 2, len(lengths)) / np.where(lengths > 0, lengths, 1))
    return (effects[:, 0] - found.column_effects @ coef) / _ESTIMABLE, coef / _ESTIMABLE

"""The group lassos of a path, as the terms that `linalg/group_splitting.py` minimises together."""

from collections.abc import Sequence

import numpy as np

from jaxreg.linalg.group_splitting import GroupTerms
from jaxreg.penalties.group_lasso import GroupRegularizer
from jaxreg.penalties.regularizer import Regularizer

_PROPORTIONAL = 1e-13  # Weights that differ by this share from multiples of each other do so by rounding.


def group_terms(penalties: Sequence[Regularizer]) -> GroupTerms | None:
    """None unless their group norms are multiples of the first's, and they have no bounds."""
    own = [each for each in penalties if isinstance(each, GroupRegularizer) and not each.bounded.any()]
    if len(own) < len(penalties) or not own[0].weights.any():
        return None
    weights = np.array([penalty.weights for penalty in own])
    factors = weights.sum(axis=1) / weights[0].sum()
    if not np.allclose(weights, np.outer(factors, weights[0]), rtol=_PROPORTIONAL, atol=0):
        return None
    return GroupTerms(own[0].groups, weights[0], factors, np.array([penalty.l1 for penalty in own]))

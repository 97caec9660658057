"""What the `penalty=` and `bounds=` of a call mean together."""

from typing import Any

import numpy as np

from jaxreg.backend import Array
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.bounds import limits
from jaxreg.penalties.l1_l2 import ElasticNet
from jaxreg.penalties.regularizer import Regularizer

_NO_PENALTY = ElasticNet()


def as_penalty(penalty: Any) -> Penalty:
    """The user's penalty, or for None one that is zero."""
    if not isinstance(penalty, Penalty | None):
        raise TypeError(f"penalty must come from jaxreg.penalties, as in penalties.l2(0.1), not {penalty!r}.")
    return _NO_PENALTY if penalty is None else penalty


def regularizer_of(penalty: Penalty | None, bounds: Any, deviations: Array, intercept: bool) -> Regularizer:
    """In the user's units, for columns with these standard deviations."""
    return as_penalty(penalty).regularizer(deviations, *limits(bounds, deviations, intercept))


def is_by_position(penalty: Penalty | None, bounds: Any) -> bool:
    """Whether strengths or bounds are given for each coefficient, and so rest on one list of columns."""
    sides = bounds if isinstance(bounds, tuple | list) else ()
    has_lists = any(isinstance(side, tuple | list) or np.ndim(side) > 0 for side in sides)
    return has_lists or as_penalty(penalty).is_by_position


def wants_every_level(penalty: Penalty | None, bounds: Any) -> bool:
    """Whether each level of a category gets a column. A penalty would spare one that had none."""
    return not (as_penalty(penalty).is_zero or is_by_position(penalty, bounds))

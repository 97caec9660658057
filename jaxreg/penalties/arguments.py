"""What the `penalty=` and `bounds=` of a call mean together."""

from typing import Any

import numpy as np

from jaxreg.backend import namespace
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.bounds import are_by_position, limits
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import total
from jaxreg.penalties.constraint import Constraint, check_feasible
from jaxreg.penalties.custom import custom, is_plain_function
from jaxreg.penalties.l1_l2 import ElasticNet, box_regularizer, l2
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.sums import Sum, parts_of

_NO_PENALTY = ElasticNet()


def as_penalty(penalty: Any) -> Penalty:
    """The user's penalty, or for None one that is zero."""
    if is_plain_function(penalty):
        return custom(penalty)
    if not isinstance(penalty, Penalty | None):
        raise TypeError(
            "penalty must come from jaxreg.penalties, as in penalties.l2(0.1), or be a function of the "
            f"coefficients, not {penalty!r}."
        )
    return _NO_PENALTY if penalty is None else penalty


def with_constraints(penalty: Any, constraints: Any) -> Any:
    """One penalty that holds both. From here on, constraints need no argument of their own."""
    if constraints is None:
        return penalty
    constraints = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
    for constraint in constraints:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                "constraints must come from jaxreg.constraints, as in [constraints.simplex()], "
                f"not {constraint!r}."
            )
    return Sum((*parts_of(as_penalty(penalty)), *constraints)) if constraints else penalty


def regularizer_of(penalty: Penalty | None, bounds: Any, coefficients: Coefficients) -> Regularizer:
    """In the user's units."""
    penalty = as_penalty(penalty)
    constraints = [part for part in parts_of(penalty) if isinstance(part, Constraint)]
    if constraints and namespace(coefficients.deviations) is np:
        check_feasible(constraints, *limits(bounds, coefficients), coefficients)
    own = penalty.regularizer(coefficients)
    return own if bounds is None else total([own, box_regularizer(*limits(bounds, coefficients))])


def with_ridge(penalty: Penalty | None, strength: float) -> Penalty:
    """Plus an l2 penalty, on standardised columns if this one is zero, and otherwise on its own scale."""
    penalty = as_penalty(penalty)
    if penalty.is_zero:
        return l2(strength, standardize=True)
    return penalty + l2(strength, standardize=penalty.standardize)


def is_by_position(penalty: Penalty | None, bounds: Any) -> bool:
    """Whether strengths or bounds are given for each coefficient, and so rest on one list of columns."""
    return are_by_position(bounds) or as_penalty(penalty).is_by_position


def wants_every_level(penalty: Penalty | None, bounds: Any) -> EveryLevel:
    """Which categories get a column for each level. A penalty would spare one that had none."""
    penalty = as_penalty(penalty)
    return not (penalty.is_zero or is_by_position(penalty, bounds)) and penalty.levelled

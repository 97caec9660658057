"""The fused lasso, and the differences between neighbours that monotone constraints use too."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import Composite, total
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.penalties.strengths import checked_strength, is_absent, is_by_position


def fused(strength: Any) -> Penalty:
    """The fused lasso, `strength * sum(|coef[j + 1] - coef[j]|)`, which makes neighbours exactly equal.

    `strength` is one number, or one for each difference. A dict by term fuses the levels within each term,
    where a reference level counts as zero.

    >>> import jaxreg
    >>> jaxreg.fit(np.eye(4), [1, 1.5, 5, 5.5], penalty=fused(0.25), intercept=False).coef
    array([1.75, 1.75, 4.75, 4.75])
    """
    return Fused(checked_strength(strength))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fused(Penalty):
    strength: Any

    def __call__(self, coef: Array) -> Array:
        if isinstance(self.strength, Mapping):
            raise TypeError("A penalty with strengths by name has a value only within a fit.")
        return (self.strength * abs(coef[1:] - coef[:-1])).sum()

    def regularizer(self, coefficients: Coefficients) -> Regularizer:
        by_term = self.strength if isinstance(self.strength, Mapping) else {None: self.strength}
        parts = [_within(coefficients, term, strength) for term, strength in by_term.items()]
        return total([Composite.empty(coefficients), *parts])

    def scaled(self, factor: Array) -> Penalty:
        return replace(self, strength=jax.tree.map(lambda strength: strength * factor, self.strength))

    @property
    def is_zero(self) -> bool:
        return is_absent(self.strength)

    @property
    def is_by_position(self) -> bool:
        return not isinstance(self.strength, Mapping) or is_by_position(self.strength)

    @property
    def levelled(self) -> EveryLevel:
        return False


def _within(coefficients: Coefficients, term: Any, strength: Any) -> Composite:
    xp, dtype = namespace(coefficients.deviations), coefficients.deviations.dtype
    matrix = differences(coefficients, term)
    count = matrix.shape[0]
    if np.shape(strength) not in ((), (count,)):
        shape = np.shape(strength)
        raise ValueError(
            f"fused's strength has shape {shape}; pass a number, or {count} for its differences."
        )
    zeros = xp.zeros(count, dtype)
    rows = ElasticNetRegularizer(zeros, zeros - np.inf, zeros + np.inf, zeros + xp.asarray(strength, dtype))
    return Composite.on_rows(coefficients, matrix, rows)


def differences(coefficients: Coefficients, names: Any) -> Any:
    """The sparse matrix of each chosen coefficient less the one before. A reference level counts as zero."""
    from scipy.sparse import eye_array

    chosen = eye_array(coefficients.size, format="csr")[coefficients.columns(names)]
    count = chosen.shape[0]
    steps = (eye_array(count) - eye_array(count, k=-min(count, 1))).tocsr() @ chosen
    has_reference = isinstance(names, str) and coefficients.naming.has_reference(names)
    return steps if has_reference else steps[1:]

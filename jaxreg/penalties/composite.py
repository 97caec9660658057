"""The sum of regularizers."""

from jaxreg.penalties.regularizer import Regularizer


def total(parts: list[Regularizer]) -> Regularizer:
    """The sum, held by one of the parts."""
    first, *others = parts
    for other in others:
        merged = first.absorbing(other) or other.absorbing(first)
        if merged is None:
            raise ValueError("A penalty that is not separable cannot be combined with bounds.")
        first = merged
    return first

"""Losses whose prediction is a vector, with a row of coefficients for each entry. `losses` exports them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.snapshots import snapshot
from jaxreg.tracing import trace_loss

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class VectorLoss:
    """A function `loss(prediction, target)` of one row, whose prediction has `size` entries.

    >>> round(float(multinomial(jnp.zeros(4), 2)), 4)
    1.3863
    """

    name: str = field(metadata=_STATIC)
    """How results and messages call it."""
    formula: Callable[..., Array] = field(metadata=_STATIC)
    """:meta private:"""
    size: int | None = field(default=None, metadata=_STATIC)
    """None for one entry per class, or per column of `y`."""
    constants: tuple[Array, ...] | None = None
    """What the formula closes over, once it is traced.

    :meta private:
    """

    def __call__(self, prediction: Array, target: Array) -> Array:
        if not jnp.ndim(prediction):
            raise ValueError(
                f"{self} loss takes a vector of predictions for each row; only fit and solve do."
            )
        if self.constants is None:
            return self.formula(prediction, target)
        return self.formula(self.constants, prediction, target)

    def __repr__(self) -> str:
        return self.name

    @property
    def is_multinomial(self) -> bool:
        """:meta private:"""
        return self.formula is _multinomial

    def frozen(self) -> "VectorLoss":
        """With a user's function as it is at this moment, for a result to keep.

        :meta private:
        """
        return replace(self, formula=snapshot(self.formula))

    def settled(self, size: int, targets: Array, dtype: Any) -> "VectorLoss":
        """With its size known, and a user's function as it behaves at this moment.

        :meta private:
        """
        if self.is_multinomial:
            return replace(self, size=size)
        row = jax.ShapeDtypeStruct((size,), dtype), jax.ShapeDtypeStruct(targets.shape[1:], targets.dtype)
        program, constants = trace_loss(self.formula if self.constants is None else self, *row)
        return VectorLoss(self.name, program, size, constants)


def _multinomial(p: Array, y: Array) -> Array:
    if jnp.ndim(y) == jnp.ndim(p):
        return -jnp.sum(y * jax.nn.log_softmax(p), axis=-1)
    # Margins over the true class keep the digits of a slope near zero, which `softmax - 1` would lose.
    true = jnp.expand_dims(y, -1) == jnp.arange(p.shape[-1]).reshape((1,) * jnp.ndim(y) + (-1,))
    return jax.nn.logsumexp(jnp.where(true, 0, p - jnp.sum(true * p, axis=-1, keepdims=True)), axis=-1)


multinomial = VectorLoss("multinomial", _multinomial)
"""`log(sum(exp(p))) - p[y]`: multi-class logistic regression. `y` holds labels, or a count for each class.

>>> import jaxreg
>>> jaxreg.fit([0, 0, 0, 1, 1, 1], list("aababb"), loss=multinomial).classify([1]).tolist()
['b']
"""


def vector(loss: Callable[[Array, Array], Array], size: int | None = None) -> VectorLoss:
    """Mark a smooth function `loss(prediction, target)` of one row as taking a vector of predictions.

    With a `size`, the target is the row's entry, or row, of `y`. Without, there is one prediction for each
    column of a 2-D `y`, or for each distinct label in a 1-D `y`, whose place in sorted order is the target.

    >>> import jaxreg
    >>> normal = vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
    >>> jaxreg.fit([0, 0, 1, 1], [-1, 1, 4, 6], loss=normal).coef.ravel().round(6) + 0
    array([5., 0.])
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function loss(prediction, target), not {loss!r}.")
    if size is not None and not (isinstance(size, int | np.integer) and size > 0):
        raise ValueError(f"size must be a whole number above zero, not {size!r}.")
    if isinstance(loss, VectorLoss):
        return replace(loss, size=size)
    return VectorLoss(getattr(loss, "__name__", "custom"), loss, size)
